import { h, runPeriodically, setChildren } from "../../shared/dom.js";
import {
  formatCount,
  formatDuration,
  formatScore,
  getPeriodEndVerb,
  getSecondsUntil,
} from "../../shared/format.js";
import { renderBoardHeading } from "../components/board-heading.js";
import { renderSubmitScoreCommand } from "../components/curl-commands.js";
import { createDistributionCard } from "../components/distribution.js";
import { renderCard, renderEmptyState, renderStats, renderTime } from "../components/elements.js";
import { renderPickers } from "../components/pickers.js";
import { createRankTable } from "../components/rank-table.js";
import { buildHref, getView } from "../routing.js";

const PAGE_SIZE = 25;
const CHART_REFRESH_SECONDS = 3;

export async function renderRankingPage(context) {
  const { client, board, route, signal } = context;
  const view = getView(route);
  const fromRank = Number(route.query.from) || 1;
  const toolbar = await renderPickers(context);
  const chart = createDistributionCard(context, view);
  const [statsContainer, rangeLabel] = [h("div"), h("span.muted")];
  const renderPageLink = (label, from) =>
    h("a.button.small", { href: buildHref(route.parts, { ...view, from: from > 1 && from }) }, label);
  const [previousLink, nextLink] = [
    renderPageLink("Previous", fromRank - PAGE_SIZE),
    renderPageLink("Next", fromRank + PAGE_SIZE),
  ];
  const pager = h("footer.heading", { hidden: true }, rangeLabel, h("div.row", previousLink, nextLink));
  let page, distribution;

  // The subscription's `total` lags when only rows outside the page change, so the chart's may be newer.
  function updateTotals(total) {
    const lastRank = fromRank + page.entries.length - 1;
    rangeLabel.textContent = `${formatCount(fromRank)} to ${formatCount(lastRank)} of ${formatCount(total)}`;
    [pager.hidden, previousLink.hidden, nextLink.hidden] = [
      !page.entries.length,
      fromRank === 1,
      lastRank >= total,
    ];
    page = { ...page, total };
    updateStats();
  }
  const updateStats = () => setChildren(statsContainer, renderStats(buildStats(board, page, distribution)));

  const rankingTable = createRankTable(context, {
    view,
    liveOptions: !view.period && fromRank === 1 && { limit: PAGE_SIZE },
    fetchPage: () => client.top(board.name, { ...view, fromRank, limit: PAGE_SIZE }),
    renderEmpty: () =>
      view.period || view.segment || fromRank > 1
        ? renderEmptyState("Nobody is ranked here.")
        : renderFirstScoreHint(client, board),
    onPage: (latestPage) => updateTotals((page = latestPage).total),
  });
  runPeriodically(0.5, signal, updateStats);
  runPeriodically(CHART_REFRESH_SECONDS, signal, async () => {
    distribution = await chart.refresh();
    if (distribution && page) updateTotals(distribution.total);
  });
  const rankingCard = renderCard("Ranking", rankingTable.content, rankingTable.actions);
  rankingCard.append(pager);
  return [
    renderBoardHeading(context, ""),
    toolbar,
    statsContainer,
    h("div.columns", rankingCard, chart.element),
  ];
}

function buildStats(board, page, distribution) {
  const formatOptionalScore = (value) => (value == null ? null : formatScore(value, board));
  const bestScore =
    page?.entries[0]?.rank === 1
      ? page.entries[0].score
      : distribution?.[board.order === "desc" ? "max" : "min"];
  return [
    ["Players", page && formatCount(page.total)],
    ["Best", formatOptionalScore(bestScore)],
    ["Median", formatOptionalScore(distribution?.percentiles.p50)],
    buildPeriodEndStat(board, page),
  ];
}

function buildPeriodEndStat(board, page) {
  const end = page?.period.end;
  if (!end) return ["Resets", page && "Never"];
  const seconds = getSecondsUntil(end);
  return seconds > 0
    ? [`${getPeriodEndVerb(board, page)} in`, formatDuration(seconds)]
    : ["Ended", renderTime(end)];
}

function renderFirstScoreHint(client, board) {
  return h(
    "div.card-body.stack",
    h("p.muted", "No scores yet. Send one, and it appears here at once."),
    renderSubmitScoreCommand(client, board),
  );
}
