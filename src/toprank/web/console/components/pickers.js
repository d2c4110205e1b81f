// The window, period and segment pickers, and the player search.

import { h } from "../../shared/dom.js";
import { formatWindowLabel, getWindowName } from "../../shared/format.js";
import { buildPlayerHref, getView, navigate } from "../routing.js";
import { openDialog, renderField, renderInput, renderSelect } from "./forms.js";
import { collectItems } from "./tables.js";

const MAX_PERIOD_CHOICES = 100;
const TOP_SAMPLE_SIZE = 500;
const CUSTOM_SEGMENT_VALUE = "other";

export async function renderPickers({ client, board, route }) {
  const view = getView(route);
  const updateView = (changes) => navigate(route.parts, { ...view, ...changes });
  const [periods, topEntries] = await Promise.all([
    collectItems(client.periods(board.name, { window: view.window }), MAX_PERIOD_CHOICES),
    // Errors are ignored here, because the rank table reports an unavailable index.
    client.top(board.name, { ...view, segment: null, limit: TOP_SAMPLE_SIZE }).then(
      (page) => page.entries,
      () => [],
    ),
  ]);
  const windowChoices = board.windows.map(getWindowName).map((name) => [name, formatWindowLabel(name)]);
  const onWindowChange = ({ target }) => updateView({ window: target.value, period: null });
  return h(
    "div.toolbar",
    renderField(
      "Window",
      renderSelect(windowChoices, view.window, { id: "pick-window", onchange: onWindowChange }),
    ),
    renderPeriodPicker(board, periods, view.period, updateView),
    board.segments.length > 0 && renderSegmentPicker(board, topEntries, view.segment, updateView),
    renderPlayerSearch(board, topEntries, view),
  );
}

function renderPeriodPicker(board, periods, selectedPeriod, updateView) {
  const hasSubDailyPeriods = periods.some(
    ({ start, end }) => start && end && Date.parse(end) - Date.parse(start) < 23 * 3600_000,
  );
  const dateFormat = new Intl.DateTimeFormat(undefined, {
    dateStyle: "medium",
    timeStyle: hasSubDailyPeriods ? "short" : undefined,
    timeZone: board.timezone,
  });
  const pastPeriods = periods.filter(({ start, end }) => start && end && Date.parse(end) <= Date.now());
  const choices = new Map([
    ["", "Current"],
    ...pastPeriods.map(({ start }) => [start, dateFormat.format(new Date(start))]),
  ]);
  if (selectedPeriod && !choices.has(selectedPeriod)) choices.set(selectedPeriod, selectedPeriod);
  const onchange = ({ target }) => updateView({ period: target.value });
  return renderField("Period", renderSelect([...choices], selectedPeriod, { id: "pick-period", onchange }));
}

/** A segment may have 100,000 values, so this lists those in `topEntries` and accepts a custom value. */
function renderSegmentPicker(board, topEntries, selectedSegment, updateView) {
  const topSegments = topEntries.flatMap((entry) =>
    Object.entries(entry.segments ?? {}).map((pair) => pair.join(":")),
  );
  const segmentChoices = [...new Set([...topSegments, selectedSegment].filter(Boolean))]
    .sort()
    .map((text) => [text, text.replace(":", ": ")]);
  function onchange({ target }) {
    if (target.value !== CUSTOM_SEGMENT_VALUE) return updateView({ segment: target.value });
    target.value = selectedSegment ?? "";
    const [nameSelect, valueInput] = [
      renderSelect(board.segments.map((name) => [name, name])),
      renderInput({ required: true }),
    ];
    const submit = () => updateView({ segment: `${nameSelect.value}:${valueInput.value}` });
    openDialog("Choose a segment", [renderField("Name", nameSelect), renderField("Value", valueInput)], {
      label: "Show",
      submit,
    });
  }
  const choices = [["", "All"], ...segmentChoices, [CUSTOM_SEGMENT_VALUE, "Another value…"]];
  return renderField("Segment", renderSelect(choices, selectedSegment, { id: "pick-segment", onchange }));
}

function renderPlayerSearch(board, topEntries, view) {
  const searchInput = renderInput({
    id: "find-player",
    list: "leaders",
    placeholder: "Player id",
    required: true,
    "aria-keyshortcuts": "/",
  });
  const suggestions = h(
    "datalist",
    { id: "leaders" },
    topEntries.map(({ player, name }) => h("option", { value: player, label: name })),
  );
  function onsubmit(event) {
    event.preventDefault();
    const matchingEntry =
      topEntries.find(({ player }) => player === searchInput.value) ??
      topEntries.find(({ name }) => name === searchInput.value);
    location.hash = buildPlayerHref(board.name, matchingEntry?.player ?? searchInput.value, view);
  }
  return h(
    "form",
    { role: "search", onsubmit },
    renderField("Find a player", searchInput),
    suggestions,
    h("button", "Find"),
  );
}
