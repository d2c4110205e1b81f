// Labelled inputs, forms that display their submit errors, and dialogs.

import { h } from "../../shared/dom.js";
import { formatError, renderError, showToast } from "./elements.js";

let lastFieldId = 0;

export function renderField(label, control, hint) {
  control.id ||= `field-${++lastFieldId}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  const labelElement = h("label", { for: control.id }, label);
  const hintElement = hint && h("small", { id: `${control.id}-hint` }, hint);
  return control.type === "checkbox"
    ? h("div.field.checkbox", control, labelElement, hintElement)
    : h("div.field", labelElement, control, hintElement);
}

export const renderInput = (attributes) =>
  h("input", { autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });

/** `choices` maps values to labels. */
export function renderSelect(choices, selectedValue, attributes = {}) {
  const pairs = Array.isArray(choices) ? choices : Object.entries(choices);
  return h(
    "select",
    attributes,
    pairs.map(([value, label]) => h("option", { value, selected: value === selectedValue }, label)),
  );
}

export const parseCommaList = (text) => text.split(/[\s,]+/).filter(Boolean);

/** Ignores clicks while `handler` runs. Uses `ariaDisabled`, because a disabled button loses the focus. */
async function runExclusive(button, handler) {
  if (button.ariaDisabled === "true") return;
  button.ariaDisabled = "true";
  try {
    await handler();
  } finally {
    button.ariaDisabled = null;
  }
}

export function renderForm(content, buttons, submit) {
  const errorMessage = renderError();
  const onsubmit = (event) => {
    event.preventDefault();
    errorMessage.textContent = "";
    runExclusive(event.submitter, submit).catch((error) => (errorMessage.textContent = formatError(error)));
  };
  return h("form.stack", { onsubmit }, content, errorMessage, h("div.row.end", buttons));
}

export function renderActionButton(selector, label, handler) {
  const onclick = () => runExclusive(button, handler).catch((error) => showToast(formatError(error)));
  const button = h(selector, { type: "button", onclick }, label);
  return button;
}

/** If `submit` fails, the dialog stays open and shows the error. Without `submit`, it is informational. */
export function openDialog(title, content, { label = "Done", danger = false, submit } = {}) {
  const close = () => element.close();
  const buttons = [
    submit && h("button", { type: "button", onclick: close }, "Cancel"),
    h(danger ? "button.primary.danger" : "button.primary", label),
  ];
  const body = renderForm([h("h2", title), content], buttons, async () => {
    await submit?.();
    close();
  });
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() }, body);
  document.body.append(element);
  element.showModal();
}
