import { h, runPeriodically, setChildren } from "../../shared/dom.js";
import { formatCount, formatDuration } from "../../shared/format.js";
import { createBarChart } from "../components/chart.js";
import {
  renderCard,
  renderChip,
  renderDescriptionList,
  renderError,
  renderHeading,
  renderStats,
} from "../components/elements.js";

const SAMPLE_INTERVAL_SECONDS = 1;
const MAX_SAMPLES = 60;

const formatMebibytes = (bytes) => (bytes == null ? null : `${(bytes / 2 ** 20).toFixed(1)} MiB`);

function formatKafkaLag(lag) {
  if (lag == null) return "No Kafka";
  return lag < 0 ? "Unknown" : formatCount(lag);
}

export function renderHealthPage({ client, signal }) {
  const [statusContainer, errorContainer, statsContainer, detailsContainer] = [
    h("span"),
    h("div", { hidden: true }),
    h("div"),
    h("div.card-body"),
  ];
  const charts = {
    submissions: createBarChart("Submissions a second"),
    requests: createBarChart("Requests a second"),
  };
  const rates = { submissions: [], requests: [] };
  let previousSample;

  function showStatus(status) {
    const nowSeconds = performance.now() / 1000;
    for (const [name, samples] of Object.entries(rates)) {
      // Skip the sample if the counter decreased: a server restart resets it.
      if (previousSample && status[name] >= previousSample.status[name])
        samples.push(
          Math.round((status[name] - previousSample.status[name]) / (nowSeconds - previousSample.at)),
        );
      if (samples.length > MAX_SAMPLES) samples.shift();
      const bars = [...Array(MAX_SAMPLES - samples.length).fill(null), ...samples].map((value) => ({
        value,
        text: value === null ? "Before this page was opened" : `${formatCount(value)} a second`,
      }));
      charts[name].update({
        bars,
        summary: `Peak ${formatCount(Math.max(0, ...samples))} a second`,
        axisLabels: ["A minute ago", "Now"],
      });
    }
    previousSample = { status, at: nowSeconds };
    const formatLatestRate = (name) => (rates[name].length ? formatCount(rates[name].at(-1)) : null);
    errorContainer.hidden = true;
    setChildren(
      statusContainer,
      status.ready ? renderChip("Ready", "success.live") : renderChip("Not ready", "warning"),
    );
    setChildren(
      statsContainer,
      renderStats([
        ["Submissions a second", formatLatestRate("submissions")],
        ["Requests a second", formatLatestRate("requests")],
        ["Sockets", formatCount(status.sockets)],
        ["Memory", formatMebibytes(status.memory_bytes)],
      ]),
    );
    setChildren(detailsContainer, renderDescriptionList(listServerDetails(status)));
  }

  function showError(error) {
    setChildren(statusContainer, renderChip("No answer", "error"));
    setChildren(errorContainer, renderError(error)).hidden = false;
  }

  runPeriodically(SAMPLE_INTERVAL_SECONDS, signal, () =>
    client.request("GET", "/v1/status").then(showStatus, showError),
  );
  const chartCards = [
    renderCard("Submissions", h("div.card-body", charts.submissions.element)),
    renderCard("Requests", h("div.card-body", charts.requests.element)),
  ];
  return [
    renderHeading("Health", [statusContainer, "The status of the server that serves this page."]),
    errorContainer,
    statsContainer,
    h("div.columns", h("div.stack", chartCards), renderCard("Server", detailsContainer)),
  ];
}

function listServerDetails(status) {
  return [
    ["Version", status.version],
    ["Up for", formatDuration(status.uptime_seconds)],
    ["Store", status.store],
    ["Index", status.index],
    ["Index size", formatMebibytes(status.index_bytes)],
    ["Rebuilding", status.rebuilding.join(", ") || "Nothing"],
    ["Kafka lag", formatKafkaLag(status.kafka_lag)],
    ["Boards", formatCount(status.boards)],
    ["Subscriptions", formatCount(status.subscriptions)],
    ["Submissions since start", formatCount(status.submissions)],
    ["Requests since start", formatCount(status.requests)],
  ];
}
