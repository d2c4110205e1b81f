// Display formatting of scores, durations and names.

const numberFormatCache = new Map();
const padTwoDigits = (number) => String(number).padStart(2, "0");

/** Passes `value` as a string, because `Intl.NumberFormat` then keeps every digit. */
function formatFixed(value, decimals, locale) {
  const key = `${decimals} ${locale}`;
  if (!numberFormatCache.has(key)) {
    const options = { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
    numberFormatCache.set(key, new Intl.NumberFormat(locale, options));
  }
  return numberFormatCache.get(key).format(String(value));
}

function formatClockTime(seconds) {
  const [hours, minutes] = [seconds / 3600n, (seconds / 60n) % 60n];
  return `${hours ? `${hours}:${padTwoDigits(minutes)}` : minutes}:${padTwoDigits(seconds % 60n)}`;
}

/** The second argument is a board or a tiebreaker. With `format: "time"`, 83.456 becomes 1:23.456. */
export function formatScore(value, { decimals = 0, format }) {
  if (format !== "time") return formatFixed(value, decimals);
  const [, sign, integerPart, fraction] = formatFixed(value, decimals, "en-US")
    .replaceAll(",", "")
    .match(/^(-?)(\d+)(.*)$/);
  return sign + formatClockTime(BigInt(integerPart)) + fraction;
}

export const formatCount = (count) => formatFixed(count, 0);

export const formatCountWithNoun = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

export function formatDuration(seconds) {
  const totalSeconds = BigInt(Math.max(0, Math.ceil(seconds)));
  const days = totalSeconds / 86_400n;
  return days
    ? `${days}d ${formatClockTime(totalSeconds % 86_400n).padStart(7, "0:00:00")}`
    : formatClockTime(totalSeconds);
}

export const getSecondsUntil = (time) => (Date.parse(time) - Date.now()) / 1000;

export const getWindowName = (window) => window.name ?? window;

export const formatWindowLabel = (name) =>
  name === "all" ? "All time" : name[0].toUpperCase() + name.slice(1);

/** A window with a fixed end does not start again after its last period. */
export function getPeriodEndVerb(board, { window, period }) {
  const end = board.windows.find((definition) => getWindowName(definition) === window)?.end;
  return end && Date.parse(end) <= Date.parse(period.end) ? "Ends" : "Resets";
}

export const getDisplayName = (entry) => entry.name || entry.player;
