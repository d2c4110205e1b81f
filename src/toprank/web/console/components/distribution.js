import { h, setChildren } from "../../shared/dom.js";
import { formatCountWithNoun, formatScore } from "../../shared/format.js";
import { createBarChart } from "./chart.js";
import { renderCard, renderDescriptionList, renderEmptyState, renderError } from "./elements.js";

const BUCKET_COUNT = 24;
const PERCENTILE_LABELS = {
  p99: "99th percentile",
  p90: "90th percentile",
  p75: "75th percentile",
  p50: "Median",
  p25: "25th percentile",
  p10: "10th percentile",
};

/** `refresh()` resolves to the distribution, or to undefined if the request failed. */
export function createDistributionCard({ client, board }, view) {
  const formatBoardScore = (value) => formatScore(value, board);
  const chart = createBarChart("Players by score");
  const [messageContainer, percentilesContainer] = [h("div"), h("div")];
  const chartContainer = h("div.card-body.stack", { hidden: true }, chart.element, percentilesContainer);

  function showDistribution(distribution) {
    chartContainer.hidden = !distribution.total;
    setChildren(messageContainer, !distribution.total && renderEmptyState("Nothing to chart yet."));
    if (!distribution.total) return distribution;
    const bars = distribution.buckets.map(({ min, max, count }) => ({
      value: count,
      text: `${formatBoardScore(min)} to ${formatBoardScore(max)}: ${formatCountWithNoun(count, "player")}`,
    }));
    chart.update({
      bars,
      summary: `${formatCountWithNoun(distribution.total, "player")} by score`,
      axisLabels: [formatBoardScore(distribution.min), formatBoardScore(distribution.max)],
    });
    setChildren(
      percentilesContainer,
      renderDescriptionList(
        Object.entries(PERCENTILE_LABELS).map(([name, label]) => [
          label,
          formatBoardScore(distribution.percentiles[name]),
        ]),
      ),
    );
    return distribution;
  }

  const showError = (error) => void setChildren(messageContainer, h("div.card-body", renderError(error)));
  return {
    element: renderCard("Distribution", [messageContainer, chartContainer]),
    refresh: () =>
      client.distribution(board.name, { ...view, buckets: BUCKET_COUNT }).then(showDistribution, showError),
  };
}
