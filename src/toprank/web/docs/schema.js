// Renders JSON Schemas as lists of fields. A nested object is rendered when it is expanded.

import { h } from "../shared/dom.js";
import { stringify } from "../toprank.js";

const CONSTRAINT_LABELS = {
  default: "default",
  minimum: "at least",
  maximum: "at most",
  maxLength: "max length",
  maxItems: "max items",
};

const getSchemaName = (reference) => reference.split("/").at(-1);

/** Wraps the parts of `text` between backticks in <code> elements. */
export const renderInlineCode = (text = "") =>
  text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

function formatType(schema) {
  if (schema.$ref) return getSchemaName(schema.$ref);
  if (schema.enum) return schema.enum.map((value) => stringify(value)).join(" | ");
  if (schema.anyOf) return [...new Set(schema.anyOf.map(formatType))].join(" | ");
  if (schema.items) return `list of ${formatType(schema.items)}`;
  return schema.format === "date-time" ? "time" : [schema.type ?? "any"].flat().join(" | ");
}

/** Returns `schema` and, recursively, its `anyOf`, `items` and `additionalProperties` subschemas. */
function flattenSchema(schema) {
  const children = [schema.anyOf, schema.items, schema.additionalProperties].flat().filter(Boolean);
  return [schema, ...children.flatMap(flattenSchema)];
}

function renderField({ name, schema, required }, schemas) {
  const subschemas = flattenSchema(schema);
  const constraints = subschemas.flatMap((subschema) =>
    Object.entries(CONSTRAINT_LABELS)
      .filter(([key]) => subschema[key] != null)
      .map(([key, label]) => `${label} ${stringify(subschema[key])}`),
  );
  const nestedDetails = subschemas
    .filter((subschema) => subschema.$ref)
    .map((subschema) => {
      const ontoggle = () =>
        details.children.length === 1 && details.append(renderSchema(subschema, schemas));
      const details = h("details", { ontoggle }, h("summary", `Fields of ${getSchemaName(subschema.$ref)}`));
      return details;
    });
  return h(
    "div",
    h("dt", h("code", name), required && h("span.chip", "required")),
    h(
      "dd",
      h("span.muted", [formatType(schema), ...constraints].join(" · ")),
      subschemas.map((subschema) => subschema.description && h("p", renderInlineCode(subschema.description))),
      nestedDetails,
    ),
  );
}

export const renderFieldList = (fields, schemas) =>
  h(
    "dl",
    fields.map((field) => renderField(field, schemas)),
  );

export function renderSchema(schema, schemas) {
  const {
    properties,
    required = [],
    description,
  } = schema.$ref ? schemas[getSchemaName(schema.$ref)] : schema;
  if (!properties) return h("code", formatType(schema));
  const fields = Object.entries(properties).map(([name, propertySchema]) => ({
    name,
    schema: propertySchema,
    required: required.includes(name),
  }));
  return h(
    "div",
    description && h("p.muted", renderInlineCode(description)),
    renderFieldList(fields, schemas),
  );
}
