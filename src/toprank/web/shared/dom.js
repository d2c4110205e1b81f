// DOM helpers. `h` creates every element, and strings always become text nodes, so no markup is parsed.

/**
 * Creates an element, hyperscript style: `h("a.button", { href, onclick }, "Open")`. Children and attributes
 * that are null or false are omitted.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, children);
}

export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** Runs `action` now, and then `intervalSeconds` after each run ends, until `signal` aborts. */
export async function runPeriodically(intervalSeconds, signal, action) {
  while (!signal.aborted) {
    await action();
    await new Promise((resolve) => setTimeout(resolve, intervalSeconds * 1000));
  }
}
