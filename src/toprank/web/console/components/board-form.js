// The inputs of a board's definition. A control is { element, read() }.

import { h } from "../../shared/dom.js";
import { formatWindowLabel } from "../../shared/format.js";
import { renderCard } from "./elements.js";
import { parseCommaList, renderField, renderInput, renderSelect } from "./forms.js";

const BUILT_IN_WINDOWS = ["all", "hourly", "daily", "weekly", "monthly", "yearly"];
const ORDER_LABELS = { desc: "Highest first", asc: "Lowest first" };
const DEFAULT_BOARD = {
  decimals: 0,
  tiebreakers: [],
  windows: ["all"],
  timezone: "UTC",
  grace_seconds: 60,
  segments: [],
  shards: 1,
};

const createControl = (label, element, hint, read) => ({
  element: renderField(label, element, hint),
  read: () => read(element),
});
const createTextControl = (label, value, hint, attributes) =>
  createControl(label, renderInput({ value, ...attributes }), hint, (input) => input.value.trim() || null);
const createSelectControl = (label, choices, value, hint) =>
  createControl(label, renderSelect(choices, value), hint, (select) => select.value);
const createCheckboxControl = (label, checked, hint) =>
  createControl(label, h("input", { type: "checkbox", checked }), hint, (input) => input.checked);
const createNumberControl = (label, value, hint, attributes) =>
  createControl(label, renderInput({ type: "number", min: 0, value, ...attributes }), hint, (input) =>
    input.value ? Number(input.value) : null,
  );

const getElements = (controls) => Object.values(controls).map(({ element }) => element);
const readValues = (controls) =>
  Object.fromEntries(Object.entries(controls).map(([name, { read }]) => [name, read()]));
const createGroupControl = (controls) => ({
  element: h("div.fields", getElements(controls)),
  read: () => readValues(controls),
});

function createListControl(noun, items, createItemControl) {
  const controls = new Set();
  const addButton = h(
    "button.small",
    { type: "button", onclick: () => addItem().querySelector("input, select").focus() },
    `Add a ${noun}`,
  );
  const footer = h("div", addButton);
  const element = h("div.stack", footer);
  function addItem(item) {
    const itemControl = createItemControl(item);
    function removeItem() {
      controls.delete(itemControl);
      row.remove();
      addButton.focus();
    }
    const row = h(
      "div.list-item",
      itemControl.element,
      h("button", { type: "button", onclick: removeItem }, "Remove"),
    );
    controls.add(itemControl);
    return element.insertBefore(row, footer);
  }
  for (const item of items) addItem(item);
  return { element, read: () => [...controls].map(({ read }) => read()) };
}

function createTiebreakerControl({ name, order, decimals = 0 } = {}) {
  return createGroupControl({
    name: createTextControl("Tiebreaker name", name, null, { required: true }),
    order: createSelectControl("Tiebreaker order", ORDER_LABELS, order),
    decimals: createNumberControl("Tiebreaker decimals", decimals, null, { required: true }),
  });
}

function createWindowControl(window = "daily") {
  const isBuiltIn = typeof window === "string";
  const typeChoices = [...BUILT_IN_WINDOWS.map((name) => [name, formatWindowLabel(name)]), ["", "Custom…"]];
  const typeControl = createSelectControl("Window", typeChoices, isBuiltIn ? window : "");
  const { name, cron, start, end, grace_seconds } = isBuiltIn ? {} : window;
  const customControls = {
    name: createTextControl("Window name", name, null, { placeholder: "season" }),
    cron: createTextControl("Cron schedule", cron, null, { placeholder: "0 0 1 */3 *" }),
    start: createTextControl("Start", start, null, { placeholder: "2027-06-01T00:00:00Z" }),
    end: createTextControl("End", end, null, { placeholder: "2027-06-08T00:00:00Z" }),
    grace_seconds: createNumberControl("Its own grace, seconds", grace_seconds),
  };
  const updateVisibility = () =>
    getElements(customControls).forEach((element) => (element.hidden = typeControl.read() !== ""));
  updateVisibility();
  return {
    element: h(
      "div.fields",
      { onchange: updateVisibility },
      typeControl.element,
      getElements(customControls),
    ),
    read: () => typeControl.read() || readValues(customControls),
  };
}

function createWebhookControl(webhook) {
  const { element, read } = createGroupControl({
    url: createTextControl("Webhook URL", webhook?.url, "Gets the top 100 when a period closes.", {
      type: "url",
    }),
    secret: createTextControl(
      "Webhook secret",
      null,
      webhook ? "Leave empty to keep it." : "Signs each delivery.",
      {
        type: "password",
      },
    ),
  });
  return { element, read: () => (read().url ? read() : null) };
}

/** `leadingField` is inserted before the title field. */
export function createBoardForm(board = DEFAULT_BOARD, leadingField = null) {
  const required = { required: true };
  const rankingControls = {
    title: createTextControl("Title", board.title, "What pages show."),
    operator: createSelectControl(
      "A player's standing",
      { best: "Their best score", sum: "The sum of their scores", latest: "Their latest score" },
      board.operator,
    ),
    order: createSelectControl("Order", ORDER_LABELS, board.order),
    format: createSelectControl("Scores are", { number: "Numbers", time: "Times, in seconds" }, board.format),
    decimals: createNumberControl("Decimals", board.decimals, null, required),
    ties: createSelectControl(
      "Ties",
      { earliest: "Earliest: 1, 2, 3, 4", shared: "Shared: 1, 2, 2, 4" },
      board.ties,
    ),
  };
  const periodControls = {
    timezone: createTextControl("Time zone", board.timezone, "Periods follow its clock.", {
      ...required,
      list: "zones",
    }),
    grace_seconds: createNumberControl(
      "Grace, seconds",
      board.grace_seconds,
      "How long late scores still count.",
      required,
    ),
    keep_periods: createNumberControl("Closed periods to keep", board.keep_periods, "Empty keeps all."),
  };
  const limitControls = {
    min_score: createTextControl("Lowest score allowed", board.min_score),
    max_score: createTextControl("Highest score allowed", board.max_score),
    review_beyond: createTextControl(
      "Review beyond",
      board.review_beyond,
      "Better scores wait for approval.",
    ),
    max_per_minute: createNumberControl("Scores a minute", board.max_per_minute, "For each player."),
    max_attempts: createNumberControl(
      "Attempts a period",
      board.max_attempts,
      "For each player, in the first window.",
    ),
  };
  const accessControls = {
    public: createCheckboxControl("Public", board.public, "Anyone may read ranks without a key."),
    client_writes: createCheckboxControl(
      "Players submit",
      board.client_writes,
      "Tokens and guests may send their own scores.",
    ),
  };
  const segmentControls = {
    segments: createControl(
      "Segments",
      renderInput({ value: board.segments.join(", "), placeholder: "region, platform" }),
      "Ways to filter players.",
      ({ value }) => parseCommaList(value),
    ),
    shards: createNumberControl("Shards", board.shards, "Use more for a very large board.", required),
  };
  const compositeControls = {
    tiebreakers: createListControl("tiebreaker", board.tiebreakers, createTiebreakerControl),
    windows: createListControl("window", board.windows, createWindowControl),
    webhook: createWebhookControl(board.webhook),
  };
  const timeZoneList = h(
    "datalist",
    { id: "zones" },
    Intl.supportedValuesOf("timeZone").map((value) => h("option", { value })),
  );
  const renderSection = (title, ...content) => renderCard(title, h("div.card-body.stack", content));
  return {
    element: [
      renderSection(
        "Ranking rules",
        h("div.fields", leadingField, getElements(rankingControls)),
        compositeControls.tiebreakers.element,
      ),
      renderSection(
        "Windows",
        h("p.muted", "Each has its own ranking. The first is the default."),
        compositeControls.windows.element,
        createGroupControl(periodControls).element,
        timeZoneList,
      ),
      renderSection(
        "Access and limits",
        createGroupControl(accessControls).element,
        createGroupControl(limitControls).element,
      ),
      renderSection(
        "Segments and delivery",
        createGroupControl(segmentControls).element,
        compositeControls.webhook.element,
      ),
    ],
    read: () =>
      readValues({
        ...rankingControls,
        ...periodControls,
        ...limitControls,
        ...accessControls,
        ...segmentControls,
        ...compositeControls,
      }),
  };
}
