import { h } from "./dom.js";
import { getDisplayName } from "./format.js";

/**
 * Renders the player's initial on a colour derived from the player id. Avatar URLs are not loaded, because
 * the request would reveal the viewer to an arbitrary host.
 */
export function renderBadge(entry) {
  const initial =
    getDisplayName(entry)
      .match(/[\p{L}\p{N}]/u)?.[0]
      .toUpperCase() ?? "?";
  const element = h("span.badge", { "aria-hidden": "true" }, initial);
  const hue = [...entry.player].reduce(
    (hash, character) => (hash * 131 + character.codePointAt(0) * 47) % 360,
    0,
  );
  element.style.setProperty("--hue", hue);
  return element;
}
