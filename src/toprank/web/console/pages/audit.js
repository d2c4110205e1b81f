import { h } from "../../shared/dom.js";
import { stringify } from "../../toprank.js";
import { renderCard, renderChip, renderHeading, renderTime } from "../components/elements.js";
import { renderPaginatedTable } from "../components/tables.js";
import { buildHref, buildPlayerHref } from "../routing.js";

function renderSubject({ board, player }) {
  return [
    board && h("a", { href: buildHref(["boards", board]) }, board),
    board && player && " / ",
    player && (board ? h("a", { href: buildPlayerHref(board, player) }, player) : player),
  ];
}

function formatDetails({ submission, details }) {
  const pairs = Object.entries({ submission, ...details }).filter(([, value]) => value != null);
  return pairs
    .map(([name, value]) => `${name}: ${typeof value === "string" ? value : stringify(value)}`)
    .join(", ");
}

const COLUMNS = [
  { title: "When", renderCell: (entry) => renderTime(entry.at) },
  { title: "Action", renderCell: (entry) => renderChip(entry.action, "accent") },
  { title: "On", className: "wrap", renderCell: renderSubject },
  { title: "By", renderCell: (entry) => entry.key_name || entry.key_id },
  { title: "Details", className: "wrap muted", renderCell: formatDetails },
];

export function renderAuditPage({ client }) {
  return [
    renderHeading("Audit log", "What admins did, newest first."),
    renderCard("Entries", renderPaginatedTable(COLUMNS, client.audit(), "Nothing has been done yet.")),
  ];
}
