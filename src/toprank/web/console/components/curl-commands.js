// Commands to paste into a shell. They refer to $TOPRANK_KEY, so the key itself is never displayed.

import { renderSnippet } from "./elements.js";

const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function renderCurlCommand(method, url, body) {
  return renderSnippet(
    `curl -X ${method} ${quoteForShell(url)} \\\n` +
      `  -H "Authorization: Bearer $TOPRANK_KEY" \\\n` +
      `  -d ${quoteForShell(JSON.stringify(body))}`,
  );
}

export const renderCreateBoardCommand = (client, name) =>
  renderCurlCommand("PUT", `${client.url}/v1/boards/${name}`, { windows: ["all", "daily"] });

export function renderSubmitScoreCommand(client, { name, tiebreakers = [], min_score, max_score }) {
  const body = { player: "ana", score: Number(min_score ?? max_score ?? 1200) };
  if (tiebreakers.length) body.tiebreakers = tiebreakers.map(() => 0);
  return renderCurlCommand("POST", `${client.url}/v1/boards/${name}/scores`, body);
}
