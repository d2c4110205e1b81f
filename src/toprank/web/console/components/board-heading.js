import { h } from "../../shared/dom.js";
import { buildHref, getView } from "../routing.js";
import { renderChip, renderHeading, renderSnippet } from "./elements.js";
import { openDialog } from "./forms.js";

const TAB_LABELS = { "": "Ranking", review: "Review queue", settings: "Settings" };
const OPERATOR_LABELS = { best: "Best score", sum: "Sum of scores", latest: "Latest score" };

export function renderBoardHeading(context, currentTab) {
  const { board } = context;
  const subtitle = [
    h("code", board.name),
    renderChip(OPERATOR_LABELS[board.operator]),
    renderChip(board.order === "desc" ? "Highest first" : "Lowest first"),
    board.public && renderChip("Public", "accent"),
  ];
  const tabs = Object.entries(TAB_LABELS).map(([tab, label]) =>
    h(
      "a",
      {
        href: buildHref(["boards", board.name, tab].filter(Boolean)),
        "aria-current": tab === currentTab && "page",
      },
      label,
    ),
  );
  return [
    renderHeading(
      board.title || board.name,
      subtitle,
      h("button", { onclick: () => openShareDialog(context) }, "Share or embed"),
    ),
    h("nav.tabs", { "aria-label": "Board" }, tabs),
  ];
}

/** The snippets never contain the signed-in key, because they are displayed or embedded publicly. */
function openShareDialog({ client, board, route }) {
  const { window, segment } = getView(route);
  const options = Object.entries({ window, segment }).filter(([, value]) => value);
  const query = options.length ? `?${new URLSearchParams(options)}` : "";
  const url = `${client.url}/b/${board.name}${query}${board.public ? "" : "#key=READER_KEY"}`;
  const element = h("toprank-board", {
    board: board.name,
    window,
    segment,
    key: !board.public && "READER_KEY",
  });
  openDialog("Share or embed", [
    !board.public &&
      h("p.muted", "This board is private. Put a reader key in place of READER_KEY, or make it public."),
    h(
      "p",
      "On a big screen or in an iframe",
      board.public && [": ", h("a", { href: url, target: "_blank" }, "open it")],
    ),
    renderSnippet(url),
    h("p", "In any page"),
    renderSnippet(
      `<script type="module" src="${client.url}/toprank-board.js"></script>\n${element.outerHTML}`,
    ),
  ]);
}
