// The application shell: the sidebar and the container of the current page.

import { h, setChildren } from "../shared/dom.js";
import { collectItems } from "./components/tables.js";
import { buildHref } from "./routing.js";

const MAX_BOARD_LINKS = 100;
const MAX_BOARDS_WITHOUT_FILTER = 10;
const THEME_STORAGE_KEY = "toprank-theme";
const SECTIONS = { keys: "Keys", bans: "Bans", audit: "Audit log", health: "Health" };

const root = document.documentElement;
root.dataset.theme = localStorage.getItem(THEME_STORAGE_KEY) ?? "";

function toggleTheme() {
  const isDark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem(THEME_STORAGE_KEY, (root.dataset.theme = isDark ? "light" : "dark"));
}

export function createShell(client, signOut) {
  let routeParts = [];
  let boards = null;
  const main = h("main.stack", { tabindex: -1 });
  const [boardLinks, serverLinks] = [h("div.boards"), h("div")];
  const filterInput = h("input", {
    type: "search",
    hidden: true,
    placeholder: "Filter",
    "aria-label": "Filter boards",
    oninput: updateLinks,
  });
  const setMenuExpanded = (isExpanded) => menuButton.setAttribute("aria-expanded", isExpanded);
  const menuButton = h(
    "button.menu",
    { onclick: () => setMenuExpanded(menuButton.getAttribute("aria-expanded") !== "true") },
    "Menu",
  );
  const nav = h(
    "nav",
    { "aria-label": "Console" },
    [h("h2", "Boards"), filterInput, boardLinks, h("a.accent", { href: buildHref(["new"]) }, "+ New board")],
    [h("h2", "Server"), serverLinks, h("a", { href: "docs" }, "API reference")],
    h(
      "footer",
      h("button.small", { onclick: toggleTheme }, "Theme"),
      h("button.small", { onclick: signOut }, "Sign out"),
    ),
  );

  function updateLinks() {
    const renderLink = (targetParts, label) => {
      const isCurrent = targetParts.every((part, index) => part === routeParts[index]);
      return h("a", { href: buildHref(targetParts), "aria-current": isCurrent && "page" }, label);
    };
    const filterText = filterInput.value.toLowerCase();
    const matchingBoards = (boards ?? []).filter(({ name, title }) =>
      `${name} ${title ?? ""}`.toLowerCase().includes(filterText),
    );
    filterInput.hidden = !filterText && matchingBoards.length <= MAX_BOARDS_WITHOUT_FILTER;
    setChildren(
      boardLinks,
      matchingBoards
        .slice(0, MAX_BOARD_LINKS)
        .map(({ name, title }) => renderLink(["boards", name], title || name)),
    );
    setChildren(
      serverLinks,
      Object.entries(SECTIONS).map(([name, label]) => renderLink([name], label)),
    );
  }

  async function loadBoards() {
    boards = await collectItems(client.boards());
    updateLinks();
    return boards;
  }

  setMenuExpanded(false);
  return {
    element: [
      h("button.skip-link", { onclick: () => main.focus() }, "Skip to the page"),
      h(
        "div.shell",
        h(
          "aside",
          h("div.sidebar", h("header", h("a.brand", { href: buildHref([]) }, "toprank"), menuButton), nav),
        ),
        main,
      ),
      h("div.toasts", { role: "status" }),
    ],
    loadBoards,

    async setRoute(route) {
      routeParts = route.parts;
      const isBoardListCurrent =
        boards && (routeParts[0] !== "boards" || boards.some(({ name }) => name === routeParts[1]));
      if (!isBoardListCurrent) await loadBoards();
      setMenuExpanded(false);
      updateLinks();
    },

    /** Restores the focus by element id, such as to a picker; otherwise focuses the new page. */
    showPage(content) {
      const focusedId = document.activeElement.id;
      setChildren(main, content);
      document.title = `${main.querySelector("h1")?.textContent ?? "Console"} · toprank`;
      const focusTarget = document.getElementById(focusedId);
      (focusTarget ?? main).focus({ preventScroll: true });
      if (!focusTarget) scrollTo(0, 0);
    },
  };
}
