// The route is in the URL fragment, such as #/boards/arcade?window=daily, so every page has a link.

export function getCurrentRoute() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  return {
    parts: path.split("/").filter(Boolean).map(decodeURIComponent),
    query: Object.fromEntries(new URLSearchParams(query)),
  };
}

export function buildHref(parts, query = {}) {
  const queryString = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  return `#/${parts.map(encodeURIComponent).join("/")}${queryString && `?${queryString}`}`;
}

export function navigate(parts, query) {
  location.hash = buildHref(parts, query);
}

export const buildPlayerHref = (board, player, view) => buildHref(["boards", board, "players", player], view);

/** Returns the query parameters of a route that select a board's view. */
export const getView = ({ query: { window, period, segment } }) => ({ window, period, segment });
