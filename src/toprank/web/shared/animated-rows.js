import { stringify } from "../toprank.js";

const SLIDE_ANIMATION = { id: "slide", duration: 450, easing: "cubic-bezier(0.2, 0.8, 0.2, 1)" };
const reducedMotionQuery = matchMedia("(prefers-reduced-motion: reduce)");

/**
 * Returns a function that renders entries into `list`. Rows are keyed by player id, and are animated to their
 * new positions. `renderRow(row, entry)` is called for each row that is new or has changed.
 */
export function createRowUpdater(list, createRow, renderRow) {
  let currentRows = new Map();
  return (entries) => {
    const getOffsetTop = (row) => row.getBoundingClientRect().top - list.getBoundingClientRect().top;
    const focusedRow = list.querySelector(":focus")?.closest("[data-player]");
    const previousRows = currentRows;
    for (const previous of previousRows.values()) previous.top = getOffsetTop(previous.row);

    currentRows = new Map();
    for (const entry of entries) {
      const previous = previousRows.get(entry.player);
      const row = previous?.row ?? createRow();
      const json = stringify(entry);
      row.dataset.player = entry.player;
      row.dataset.rank = entry.rank;
      if (json !== previous?.json) renderRow(row, entry);
      currentRows.set(entry.player, { row, json, score: entry.score });
    }
    for (const [player, { row }] of previousRows) if (!currentRows.has(player)) row.remove();
    [...currentRows.values()].forEach(({ row }, index) => {
      if (list.children[index] !== row) list.insertBefore(row, list.children[index] ?? null);
    });
    if (focusedRow?.isConnected) focusedRow.querySelector("a")?.focus({ preventScroll: true });
    if (previousRows.size && !reducedMotionQuery.matches)
      animateRows(currentRows, previousRows, getOffsetTop);
  };
}

function animateRows(currentRows, previousRows, getOffsetTop) {
  // Cancel running animations. The new animation starts from the row's current position.
  for (const { row } of currentRows.values())
    row
      .getAnimations()
      .find(({ id }) => id === SLIDE_ANIMATION.id)
      ?.cancel();
  for (const current of currentRows.values()) current.top = getOffsetTop(current.row);
  for (const [player, current] of currentRows) {
    const previous = previousRows.get(player);
    const offsetPixels = previous ? previous.top - current.top : 24;
    if (Math.abs(offsetPixels) > 0.5) {
      current.row.animate(
        { transform: [`translateY(${offsetPixels}px)`, "none"], opacity: [previous ? 1 : 0, 1] },
        SLIDE_ANIMATION,
      );
    }
    if (previous?.score !== current.score)
      current.row.animate([{ backgroundColor: "var(--flash)", offset: 0 }], 1400);
  }
}
