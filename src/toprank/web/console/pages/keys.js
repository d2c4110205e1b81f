import { h } from "../../shared/dom.js";
import { renderCard, renderChip, renderHeading, renderSnippet, renderTime } from "../components/elements.js";
import {
  openDialog,
  parseCommaList,
  renderActionButton,
  renderField,
  renderInput,
  renderSelect,
} from "../components/forms.js";
import { renderPaginatedTable } from "../components/tables.js";

const ROLE_LABELS = {
  reader: "Reader: reads ranks",
  server: "Server: also sends scores",
  admin: "Admin: does everything",
};

export function renderKeysPage(context) {
  const columns = [
    { title: "Name", className: "wrap", renderCell: (key) => h("b", key.name || key.id) },
    { title: "Role", renderCell: (key) => renderChip(key.role, key.role === "admin" && "accent") },
    { title: "Boards", className: "wrap desktop-only", renderCell: (key) => key.boards?.join(", ") ?? "All" },
    { title: "Created", className: "desktop-only", renderCell: (key) => renderTime(key.created_at) },
    {
      className: "actions",
      renderCell: (key) =>
        renderActionButton("button.small.danger", "Revoke", () => openRevokeDialog(context, key)),
    },
  ];
  return [
    renderHeading(
      "Keys",
      "Give each program the least that it needs.",
      renderActionButton("button.primary", "New key", () => openCreateDialog(context)),
    ),
    renderCard(
      "Active keys",
      renderPaginatedTable(columns, context.client.keys(), "No keys have been made yet."),
    ),
  ];
}

function openCreateDialog({ client, reload }) {
  const [nameInput, roleSelect, boardsInput] = [
    renderInput({ required: true }),
    renderSelect(ROLE_LABELS),
    renderInput({ placeholder: "arcade, level-*" }),
  ];
  async function submit() {
    const boardPatterns = parseCommaList(boardsInput.value);
    const { key } = await client.createKey(roleSelect.value, nameInput.value, {
      boards: boardPatterns.length ? boardPatterns : undefined,
    });
    await reload();
    openDialog("Copy the key now", [h("p.muted", "It is not shown again."), renderSnippet(key)]);
  }
  const fields = [
    renderField("Name", nameInput),
    renderField("Role", roleSelect),
    renderField("Boards", boardsInput, "Names and prefixes. Leave empty for all boards."),
  ];
  openDialog("New key", fields, { label: "Create key", submit });
}

function openRevokeDialog({ client, reload }, key) {
  const warning = h("p", "Programs that use it, and the player tokens that it made, stop working at once.");
  const submit = () => client.deleteKey(key.id).then(reload);
  openDialog(`Revoke ${key.name || key.id}?`, warning, { label: "Revoke key", danger: true, submit });
}
