// The rank table, which updates live when it shows the current period.

import { createRowUpdater } from "../../shared/animated-rows.js";
import { renderBadge } from "../../shared/badge.js";
import { h, setChildren } from "../../shared/dom.js";
import { formatCount, formatScore, getDisplayName } from "../../shared/format.js";
import { buildPlayerHref } from "../routing.js";
import { renderChip, renderError, renderTime } from "./elements.js";
import { renderCells, renderTable } from "./tables.js";

export function buildPlayerColumn(board, view) {
  const renderCell = (entry) =>
    h(
      "a.player",
      { href: buildPlayerHref(board.name, entry.player, view), title: entry.player },
      renderBadge(entry),
      h("bdi", getDisplayName(entry)),
    );
  return { title: "Player", className: "player-cell", renderCell };
}

export function buildScoreColumns(board, { isCompact = false } = {}) {
  const tiebreakerColumns = board.tiebreakers.map((tiebreaker, index) => ({
    title: tiebreaker.name,
    className: "number desktop-only muted",
    renderCell: (item) => item.tiebreakers && formatScore(item.tiebreakers[index], tiebreaker),
  }));
  const scoreColumn = {
    title: "Score",
    className: "number",
    renderCell: (item) => h("b", formatScore(item.score, board)),
  };
  return isCompact ? [scoreColumn] : [scoreColumn, ...tiebreakerColumns];
}

function buildRankColumns(board, view, isCompact) {
  const renderSegments = (entry) => Object.values(entry.segments ?? {}).map((value) => renderChip(value));
  return [
    { title: "Rank", renderCell: (entry) => h("span.rank", formatCount(entry.rank)) },
    buildPlayerColumn(board, view),
    !isCompact &&
      board.segments.length > 0 && {
        title: "Segments",
        className: "desktop-only",
        renderCell: renderSegments,
      },
    ...buildScoreColumns(board, { isCompact }),
    !isCompact && {
      title: "Reached",
      className: "number desktop-only",
      renderCell: (entry) => renderTime(entry.at),
    },
  ].filter(Boolean);
}

/** Subscribes with `liveOptions`. Without `liveOptions`, renders the result of `fetchPage()` once. */
export function createRankTable(
  { client, board, signal },
  { view, liveOptions, fetchPage, player, renderEmpty, onPage },
) {
  const columns = buildRankColumns(board, view, player !== undefined);
  const [body, messageContainer, statusContainer] = [h("tbody"), h("div"), h("span")];
  const tableElement = renderTable(columns, body);
  const updateRows = createRowUpdater(
    body,
    () => h("tr"),
    (row, entry) => {
      if (entry.player === player) row.setAttribute("aria-current", "true");
      setChildren(row, renderCells(columns, entry));
    },
  );
  let latestPage;
  let isPaused = false;

  function showPage(page) {
    latestPage = page;
    if (isPaused || !page) return;
    tableElement.hidden = !page.entries.length;
    if (!tableElement.hidden) setChildren(messageContainer);
    else if (!messageContainer.firstChild) setChildren(messageContainer, renderEmpty());
    updateRows(page.entries);
    onPage(page);
  }

  function onError(error) {
    tableElement.hidden = true;
    setChildren(statusContainer);
    setChildren(messageContainer, renderError(error));
  }

  function togglePause({ target }) {
    isPaused = !isPaused;
    target.textContent = isPaused ? "Resume" : "Pause";
    statusContainer.hidden = isPaused;
    showPage(latestPage);
  }

  tableElement.hidden = true;
  if (!liveOptions) {
    fetchPage().then(showPage, onError);
    return { content: [tableElement, messageContainer], actions: [] };
  }
  const onConnection = (isConnected) =>
    setChildren(
      statusContainer,
      isConnected ? renderChip("Live", "success.live") : renderChip("Reconnecting", "warning"),
    );
  setChildren(statusContainer, renderChip("Connecting"));
  client.subscribe(
    board.name,
    { ...liveOptions, window: view.window, segment: view.segment, signal, onError, onConnection },
    showPage,
  );
  return {
    content: [tableElement, messageContainer],
    actions: [statusContainer, h("button.small", { onclick: togglePause }, "Pause")],
  };
}
