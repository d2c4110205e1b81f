// A column is { title, renderCell(item), className }, where `className` applies to each of its cells.

import { h, setChildren } from "../../shared/dom.js";
import { renderEmptyState } from "./elements.js";
import { renderActionButton } from "./forms.js";

const ROWS_PER_BATCH = 50;

/** Appends to `items`, so that the caller keeps the items that were read before a failure. */
export async function collectItems(iterator, maxCount = Infinity, items = []) {
  while (items.length < maxCount) {
    const { done, value } = await iterator.next();
    if (done) break;
    items.push(value);
  }
  return items;
}

export const renderCells = (columns, item) =>
  columns.map(({ renderCell, className }) => h("td", { class: className }, renderCell(item)));

export function renderTable(columns, body) {
  const headerCells = columns.map(({ title, className }) =>
    h("th", { scope: "col", class: className }, title ?? h("span.visually-hidden", "Actions")),
  );
  return h("div.scroll-container", h("table", h("thead", h("tr", headerCells)), body));
}

export const renderRows = (columns, items) => items.map((item) => h("tr", renderCells(columns, item)));

/** Renders the items of `iterator` in batches, with a "Show more" button that loads the next batch. */
export async function renderPaginatedTable(columns, iterator, emptyText) {
  const body = h("tbody");
  const showMoreFooter = h("div.show-more", renderActionButton("button.small", "Show more", loadMoreRows));
  async function loadMoreRows() {
    const batch = [];
    await collectItems(iterator, ROWS_PER_BATCH, batch).finally(() =>
      body.append(...renderRows(columns, batch)),
    );
    showMoreFooter.hidden = batch.length < ROWS_PER_BATCH;
  }
  await loadMoreRows();
  return body.children.length
    ? [h("div.paginated-table", renderTable(columns, body)), showMoreFooter]
    : renderEmptyState(emptyText);
}

/** Re-renders `row` after one of its buttons changed `item`, and restores the focus to the row. */
export function updateRow(row, columns, item) {
  setChildren(row, renderCells(columns, item)).querySelector("button")?.focus();
}
