// /b/{board}: one <toprank-board>, sized to fill the screen or the frame.

import { h } from "../shared/dom.js";
import "../toprank-board.js";

const boardName = decodeURIComponent(location.pathname.split("/").at(-1));
const options = new URLSearchParams(location.search);
const boardElement = h("toprank-board", { board: boardName });
for (const option of ["window", "segment", "limit", "player", "theme"]) {
  if (options.has(option)) boardElement.setAttribute(option, options.get(option));
}

// The URL fragment is not sent in requests, so the key appears in no server log.
const applyKeyFromFragment = () =>
  boardElement.setAttribute("key", new URLSearchParams(location.hash.slice(1)).get("key") ?? "");
addEventListener("hashchange", applyKeyFromFragment);
applyKeyFromFragment();

document.title = `${boardName} · leaderboard`;
document.documentElement.dataset.theme = options.get("theme") ?? "";
document.documentElement.style.setProperty("--rows", options.get("limit") ?? 10);
document.body.append(h("main", boardElement));
