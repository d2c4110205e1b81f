import { h } from "../../shared/dom.js";
import { formatScore } from "../../shared/format.js";
import { renderBoardHeading } from "../components/board-heading.js";
import { renderCard } from "../components/elements.js";
import { buildPlayerColumn } from "../components/rank-table.js";
import { buildSubmissionColumns } from "../components/submissions.js";
import { renderPaginatedTable } from "../components/tables.js";

export function renderReviewPage(context) {
  const { client, board } = context;
  const description =
    board.review_beyond == null
      ? "This board holds no scores for review. “Review beyond” in its settings turns that on."
      : `A score better than ${formatScore(board.review_beyond, board)} counts only once it is approved. ` +
        "The oldest come first.";
  const columns = buildSubmissionColumns(context, { leadingColumns: [buildPlayerColumn(board)] });
  return [
    renderBoardHeading(context, "review"),
    h("p.muted", description),
    renderCard(
      "Held scores",
      renderPaginatedTable(columns, client.held(board.name), "Nothing is waiting for review."),
    ),
  ];
}
