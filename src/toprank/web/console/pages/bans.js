import { h } from "../../shared/dom.js";
import { renderCard, renderHeading } from "../components/elements.js";
import { renderActionButton } from "../components/forms.js";
import { renderPaginatedTable } from "../components/tables.js";

export function renderBansPage({ client, reload }) {
  const columns = [
    { title: "Player", className: "wrap", renderCell: (player) => h("code", player) },
    {
      className: "actions",
      renderCell: (player) =>
        renderActionButton("button.small", "Lift the ban", () => client.unban(player).then(reload)),
    },
  ];
  return [
    renderHeading("Bans", "These players are hidden on every board. Ban one from their own page."),
    renderCard("Banned players", renderPaginatedTable(columns, client.bans(), "Nobody is banned.")),
  ];
}
