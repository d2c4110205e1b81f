import { h, setChildren } from "../../shared/dom.js";
import { formatCount, formatScore, getDisplayName } from "../../shared/format.js";
import {
  renderCard,
  renderChip,
  renderEmptyState,
  renderHeading,
  renderStats,
  renderTime,
  showToast,
} from "../components/elements.js";
import { openDialog, renderActionButton } from "../components/forms.js";
import { renderPickers } from "../components/pickers.js";
import { createRankTable } from "../components/rank-table.js";
import { buildSubmissionColumns, includeEarlierVersions } from "../components/submissions.js";
import { renderPaginatedTable, renderRows, renderTable } from "../components/tables.js";
import { buildHref, getView } from "../routing.js";

const RADIUS = 4;
const REFUSAL_COLUMNS = [
  { title: "When", renderCell: (refusal) => renderTime(refusal.at) },
  // Not formatted: too many decimals may be the reason for the refusal.
  { title: "Score", className: "number", renderCell: (refusal) => String(refusal.score) },
  {
    title: "Reason",
    className: "wrap",
    renderCell: (refusal) => [renderChip(refusal.code, "error"), " ", refusal.detail.replaceAll("`", "")],
  },
];

const fallBackIfForbidden = (fallback) => (error) =>
  error.status === 403 ? fallback : Promise.reject(error);

export async function renderPlayerPage(context) {
  const { client, board, player, route, reload } = context;
  const view = getView(route);
  const lookupPage = await client.lookup(board.name, [player], view);
  const [entry] = lookupPage.entries;
  const [toolbar, profile, isBanned] = await Promise.all([
    renderPickers(context),
    entry ?? client.profile(player).catch(fallBackIfForbidden({ player })),
    !entry && client.isBanned(player).catch(fallBackIfForbidden(false)),
  ]);
  const statsContainer = h("div", renderStats(buildStats(board)));
  const neighboursTable = createRankTable(context, {
    view,
    player,
    liveOptions: !view.period && { view: "around", player, radius: RADIUS },
    fetchPage: async () =>
      entry ? client.around(board.name, player, { ...view, radius: RADIUS }) : lookupPage,
    renderEmpty: () =>
      renderEmptyState(
        isBanned ? "A banned player is hidden from every ranking." : "This player is not ranked here.",
      ),
    onPage: (page) =>
      setChildren(
        statsContainer,
        renderStats(
          buildStats(
            board,
            page.entries.find((neighbour) => neighbour.player === player),
            page.total,
          ),
        ),
      ),
  });
  const columns = buildSubmissionColumns(context, { onChange: () => view.period && reload() });
  const history = includeEarlierVersions(client.history(board.name, player));
  const subtitle = [h("code", player), isBanned && renderChip("Banned", "error")];
  return [
    h("a", { href: buildHref(["boards", board.name], view) }, `← ${board.title || board.name}`),
    renderHeading(h("bdi", getDisplayName(profile)), subtitle, renderBanButton(context, isBanned)),
    toolbar,
    statsContainer,
    h(
      "div.columns.wide",
      h(
        "div.stack",
        renderCard("History", renderPaginatedTable(columns, history, "No scores on this board.")),
        renderCard("Refused scores", renderRefusals(context)),
      ),
      renderCard("Neighbours", neighboursTable.content, neighboursTable.actions),
    ),
  ];
}

function buildStats(board, entry, total) {
  const percentFormat = new Intl.NumberFormat(undefined, {
    style: "percent",
    maximumSignificantDigits: 2,
    roundingMode: "ceil",
  });
  return [
    ["Rank", entry && formatCount(entry.rank)],
    ["Out of", entry && formatCount(total)],
    ["In the top", entry && percentFormat.format(entry.rank / total)],
    ["Score", entry && formatScore(entry.score, board)],
  ];
}

async function renderRefusals({ client, board, player }) {
  const refusals = await client.refusals(board.name, player);
  return refusals.length
    ? renderTable(REFUSAL_COLUMNS, h("tbody", renderRows(REFUSAL_COLUMNS, refusals)))
    : renderEmptyState("No recently refused scores.");
}

function renderBanButton({ client, player, reload }, isBanned) {
  async function submit() {
    await (isBanned ? client.unban(player) : client.ban(player));
    showToast(isBanned ? "The ban was lifted." : "The player was banned.");
    reload();
  }
  if (isBanned) return renderActionButton("button", "Lift the ban", submit);
  const warning = h(
    "p",
    "They are hidden on every board and their scores are refused. " +
      "Lifting the ban restores them as they were.",
  );
  return renderActionButton("button.danger", "Ban player", () =>
    openDialog(`Ban ${player}?`, warning, { label: "Ban", danger: true, submit }),
  );
}
