// /docs: renders the OpenAPI document.

import { h, setChildren } from "../shared/dom.js";
import { Client } from "../toprank.js";
import { renderFieldList, renderInlineCode, renderSchema } from "./schema.js";

const METHOD_VARIANTS = { get: "accent", post: "success", put: "warning", patch: "warning", delete: "error" };

document.documentElement.dataset.theme = localStorage.getItem("toprank-theme") ?? "";
const openApiDocument = await new Client(new URL("..", import.meta.url)).request("GET", "/openapi.json");
const schemas = openApiDocument.components.schemas;

function renderContent(title, mediaTypes = {}) {
  const schemaElements = Object.entries(mediaTypes).map(([type, { schema }]) =>
    schema ? renderSchema(schema, schemas) : h("code", type),
  );
  return [h("h3", title), schemaElements.length ? schemaElements : h("p.muted", "No body.")];
}

function renderOperation(
  method,
  path,
  { operationId, summary, description, parameters, requestBody, responses },
) {
  const queryParameters = parameters.filter((parameter) => parameter.in === "query");
  const statusResponses = Object.entries(responses).filter(([status]) => status !== "default");
  return h(
    "details.card",
    { id: operationId },
    h(
      "summary",
      h(`span.chip.${METHOD_VARIANTS[method]}`, method.toUpperCase()),
      h("code", path),
      h("span.muted", renderInlineCode(summary)),
    ),
    h(
      "div.operation",
      description.split("\n\n").map((paragraph) => h("p", renderInlineCode(paragraph))),
      queryParameters.length > 0 && [h("h3", "Query"), renderFieldList(queryParameters, schemas)],
      requestBody && renderContent("Body", requestBody.content),
      statusResponses.map(([status, response]) => renderContent(`Response ${status}`, response.content)),
    ),
  );
}

const sections = new Map();
for (const [path, methods] of Object.entries(openApiDocument.paths)) {
  for (const [method, operation] of Object.entries(methods)) {
    const [tag] = operation.tags;
    if (!sections.has(tag)) sections.set(tag, h("section", { id: `tag-${tag}` }, h("h2", tag)));
    sections.get(tag).append(renderOperation(method, path, operation));
  }
}

function filterOperations({ target }) {
  for (const section of sections.values()) {
    const operations = [...section.querySelectorAll("details.card")];
    for (const operation of operations)
      operation.hidden = !operation.firstChild.textContent.toLowerCase().includes(target.value.toLowerCase());
    section.hidden = operations.every((operation) => operation.hidden);
  }
}

setChildren(
  document.body,
  h(
    "nav",
    h("a.brand", { href: "./" }, "toprank"),
    [...sections.keys()].map((tag) => h("a", { href: `#tag-${tag}` }, tag)),
  ),
  h(
    "main.stack",
    h("h1", "API reference"),
    h(
      "p.muted",
      `Version ${openApiDocument.info.version}. `,
      renderInlineCode("Send a key or token as `Authorization: Bearer KEY`. "),
      h("a", { href: "openapi.json" }, "openapi.json"),
      " has all this for programs.",
    ),
    h("input", {
      type: "search",
      placeholder: "Filter calls",
      "aria-label": "Filter calls",
      oninput: filterOperations,
    }),
    [...sections.values()],
    h(
      "section",
      h("h2", "Refusals"),
      h("div.card.operation", renderSchema(schemas.ProblemDocument, schemas)),
    ),
  ),
);
const linkedOperation = document.getElementById(location.hash.slice(1));
linkedOperation?.toggleAttribute("open", true);
linkedOperation?.scrollIntoView();
