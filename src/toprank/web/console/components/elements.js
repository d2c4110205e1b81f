// Basic UI elements: headings, cards, chips, toasts and timestamps.

import { h, setChildren } from "../../shared/dom.js";

const TOAST_DURATION_SECONDS = 5;

export function formatError(error) {
  const text = (error.detail ?? error.message).replaceAll("`", "");
  return text[0].toUpperCase() + text.slice(1);
}

export const renderError = (error) => h("p.error-message", { role: "alert" }, error && formatError(error));

export const renderEmptyState = (text) => h("p.empty-state", text);

export const renderChip = (text, variant) => h(variant ? `span.chip.${variant}` : "span.chip", text);

export function renderHeading(title, subtitle, ...actions) {
  return h(
    "header.heading",
    h("div", h("h1", title), subtitle && h("div.row.muted", subtitle)),
    h("div.row", actions),
  );
}

/**
 * `content` may be a promise. A rejection is shown inside the card, because a key may have permission for
 * only part of a page.
 */
export function renderCard(title, content, ...actions) {
  const body = h("div");
  if (content instanceof Promise)
    content.catch(renderError).then((resolvedContent) => setChildren(body, resolvedContent));
  else setChildren(body, content);
  return h("section.card", { "aria-label": title }, h("header", h("h2", title), h("div.row", actions)), body);
}

const renderDescriptionPairs = (selector, pairs) =>
  pairs.map(([name, value]) => h(selector, h("dt", name), h("dd", value ?? "–")));

export const renderStats = (pairs) => h("dl.stats", renderDescriptionPairs("div.card", pairs));

export const renderDescriptionList = (pairs) =>
  h("dl.description-list", renderDescriptionPairs("div", pairs));

export function showToast(text) {
  const element = h("p", text);
  document.querySelector(".toasts")?.append(element);
  setTimeout(() => element.remove(), TOAST_DURATION_SECONDS * 1000);
}

export function renderSnippet(text) {
  const codeBlock = h("pre", text);
  const button = h("button.small", { type: "button", onclick: copyText }, "Copy");
  async function copyText() {
    getSelection().selectAllChildren(codeBlock);
    // The Clipboard API is unavailable without HTTPS; the text is then only selected.
    if (!navigator.clipboard) return;
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  }
  return h("div.snippet", codeBlock, button);
}

const DATE_TIME_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const TIME_FORMAT = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });

export function renderTime(text) {
  const date = new Date(text);
  const format = date.toDateString() === new Date().toDateString() ? TIME_FORMAT : DATE_TIME_FORMAT;
  return h("time.muted", { datetime: text, title: text }, format.format(date));
}
