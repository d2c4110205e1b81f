// Redirects to the first board. With no boards, shows setup instructions and polls until one exists.

import { h, runPeriodically } from "../../shared/dom.js";
import { renderCreateBoardCommand, renderSubmitScoreCommand } from "../components/curl-commands.js";
import { renderCard, renderHeading, renderSnippet } from "../components/elements.js";
import { buildHref } from "../routing.js";

const POLL_INTERVAL_SECONDS = 2;

export async function renderHomePage({ client, shell, signal }) {
  async function openFirstBoard() {
    const [firstBoard] = await shell.loadBoards();
    if (firstBoard && !signal.aborted) location.replace(buildHref(["boards", firstBoard.name]));
    return firstBoard;
  }
  if (await openFirstBoard()) return [];
  runPeriodically(POLL_INTERVAL_SECONDS, signal, () => openFirstBoard().catch(() => {}));
  const renderStep = (title, content) => renderCard(title, h("div.card-body", content));
  return h(
    "div.stack.narrow",
    renderHeading(
      "Send your first score",
      "There are no boards yet. This page opens the first one that is made.",
      h("a.button.primary", { href: buildHref(["new"]) }, "Create a board"),
    ),
    renderStep("1. Put your key in a shell", renderSnippet("export TOPRANK_KEY=your-admin-key")),
    renderStep("2. Make a board", renderCreateBoardCommand(client, "arcade")),
    renderStep("3. Send a score", renderSubmitScoreCommand(client, { name: "arcade" })),
    h(
      "p.muted",
      "To look around first, ",
      h("code", "toprank demo"),
      " starts a server full of simulated players.",
    ),
  );
}
