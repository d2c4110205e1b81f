// Columns for a list of submissions, with the buttons that void and approve them.

import { h } from "../../shared/dom.js";
import { stringify } from "../../toprank.js";
import { renderChip, renderDescriptionList, renderTime, showToast } from "./elements.js";
import { openDialog, renderActionButton } from "./forms.js";
import { buildScoreColumns } from "./rank-table.js";
import { updateRow } from "./tables.js";

const STATUS_VARIANTS = { accepted: "success", held: "warning", voided: "error" };

const renderStatus = (submission) => [
  renderChip(submission.status, STATUS_VARIANTS[submission.status]),
  submission.replaced_by && h("span.muted", ` earlier version, in ${submission.windows.join(", ")}`),
];

function openDetailsDialog(submission) {
  const renderJson = (value) => value && h("code", stringify(value));
  const pairs = {
    Id: submission.id,
    Version: submission.version,
    At: submission.at,
    Windows: submission.windows.join(", "),
    Segments: renderJson(submission.segments),
    Metadata: renderJson(submission.metadata),
  };
  openDialog("Submission", renderDescriptionList(Object.entries(pairs)));
}

/** Yields each submission, followed by its earlier versions, which may still count. */
export function includeEarlierVersions(submissions) {
  let pendingVersions = [];
  // Not a generator, which would end at the first failed fetch.
  async function next() {
    if (!pendingVersions.length) {
      const { done, value } = await submissions.next();
      if (done) return { done };
      pendingVersions = [value, ...(value.earlier_versions ?? [])];
    }
    return { value: pendingVersions.shift() };
  }
  return { next };
}

/** Void and approve undo each other, so neither needs a confirmation dialog. */
export function buildSubmissionColumns(
  { client, board, player, reload },
  { leadingColumns = [], onChange } = {},
) {
  function renderModerationButton(submission, label, methodName, status) {
    const element = renderActionButton(
      status === "voided" ? "button.small.danger" : "button.small",
      label,
      async () => {
        const preconditions = {
          version: submission.version,
          status: submission.status,
          replacedBy: submission.replaced_by,
        };
        try {
          await client[methodName](board.name, submission.player ?? player, submission.id, preconditions);
        } catch (error) {
          if (error.code === "submission_changed") await reload();
          throw error;
        }
        updateRow(element.closest("tr"), columns, { ...submission, status });
        showToast(`The score was ${status}.`);
        // Voiding or approving one version can change the other versions.
        if (submission.replaced_by || submission.earlier_versions) await reload();
        else onChange?.();
      },
    );
    return element;
  }
  const renderActions = (submission) => [
    submission.status !== "accepted" && renderModerationButton(submission, "Approve", "approve", "accepted"),
    submission.status !== "voided" && renderModerationButton(submission, "Void", "void", "voided"),
    h("button.small", { onclick: () => openDetailsDialog(submission) }, "Details"),
  ];
  const columns = [
    ...leadingColumns,
    { title: "When", renderCell: (submission) => renderTime(submission.at) },
    ...buildScoreColumns(board),
    { title: "Status", renderCell: renderStatus },
    { className: "actions", renderCell: (submission) => h("div.row.end", renderActions(submission)) },
  ];
  return columns;
}
