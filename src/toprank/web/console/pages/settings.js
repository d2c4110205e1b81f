// Creating, changing and deleting a board.

import { h } from "../../shared/dom.js";
import { stringify } from "../../toprank.js";
import { createBoardForm } from "../components/board-form.js";
import { renderBoardHeading } from "../components/board-heading.js";
import { renderCard, renderHeading, showToast } from "../components/elements.js";
import { openDialog, renderActionButton, renderField, renderForm, renderInput } from "../components/forms.js";
import { navigate } from "../routing.js";

const IMMUTABLE_FIELDS_HINT =
  "Once there are scores, the rules that give them meaning are fixed: " +
  "standing, order, decimals, tiebreakers, time zone, schedules and shards.";

export function renderNewBoardPage({ client, shell }) {
  const hint = "Letters, digits, _ . and -";
  const nameInput = renderInput({
    required: true,
    pattern: "[A-Za-z0-9][A-Za-z0-9_.\\-]{0,63}",
    title: hint,
    placeholder: "arcade",
  });
  const boardForm = createBoardForm(undefined, renderField("Name", nameInput, hint));
  async function createBoard() {
    // PUT would overwrite an existing board with the same name.
    const boards = await shell.loadBoards();
    if (boards.some((board) => board.name === nameInput.value))
      throw new Error(`There is already a board named ${nameInput.value}.`);
    await client.putBoard(nameInput.value, boardForm.read());
    navigate(["boards", nameInput.value]);
  }
  return h(
    "div.stack.narrow",
    renderHeading("New board", IMMUTABLE_FIELDS_HINT),
    renderForm(boardForm.element, h("button.primary", "Create board"), createBoard),
  );
}

export function renderSettingsPage(context) {
  const { client, board, shell, reload } = context;
  const boardForm = createBoardForm(board);
  const initialValues = boardForm.read();
  async function saveBoard() {
    // Send only the changed fields, so that another admin's concurrent change is not overwritten.
    const changedFields = Object.entries(boardForm.read()).filter(
      ([name, value]) => stringify(value) !== stringify(initialValues[name]),
    );
    async function applyChanges(confirm) {
      await client.patchBoard(board.name, Object.fromEntries(changedFields), { confirm });
      await shell.loadBoards();
      showToast("The board was saved.");
      await reload();
    }
    await applyChanges(false).catch((error) => {
      if (error.code !== "confirmation_required") throw error;
      // The part after the semicolon tells an HTTP caller how to confirm.
      const warning = h("p", `Saving ${error.detail.split(";")[0].replaceAll("`", "")}.`);
      openDialog("Delete old rankings?", warning, {
        label: "Delete and save",
        danger: true,
        submit: () => applyChanges(true),
      });
    });
  }
  const deletionWarning = h(
    "p.card-body.muted",
    "Its scores and history go with it, and cannot be brought back.",
  );
  return [
    renderBoardHeading(context, "settings"),
    h(
      "div.stack.narrow",
      h("p.muted", IMMUTABLE_FIELDS_HINT),
      renderForm(boardForm.element, h("button.primary", "Save changes"), saveBoard),
      renderCard(
        "Delete this board",
        deletionWarning,
        renderActionButton("button.small.danger", "Delete…", () => openDeleteDialog(context)),
      ),
    ),
  ];
}

function openDeleteDialog({ client, board, shell }) {
  const nameInput = renderInput({ required: true });
  async function submit() {
    if (nameInput.value !== board.name) throw new Error("That is not this board's name.");
    await client.deleteBoard(board.name);
    await shell.loadBoards();
    navigate([]);
  }
  openDialog(`Delete ${board.name} and all its scores?`, renderField("Type its name to confirm", nameInput), {
    label: "Delete board",
    danger: true,
    submit,
  });
}
