// The console's entry point: signs in, and renders the page for the current route.

import { h, setChildren } from "../shared/dom.js";
import { Client } from "../toprank.js";
import { renderError, renderHeading } from "./components/elements.js";
import { renderAuditPage } from "./pages/audit.js";
import { renderBansPage } from "./pages/bans.js";
import { renderHealthPage } from "./pages/health.js";
import { renderHomePage } from "./pages/home.js";
import { renderKeysPage } from "./pages/keys.js";
import { renderPlayerPage } from "./pages/player.js";
import { renderRankingPage } from "./pages/ranking.js";
import { renderReviewPage } from "./pages/review.js";
import { renderNewBoardPage, renderSettingsPage } from "./pages/settings.js";
import { renderSignInPage } from "./pages/sign-in.js";
import { getCurrentRoute } from "./routing.js";
import { createShell } from "./shell.js";

const SERVER_URL = new URL("..", import.meta.url);
const API_KEY_STORAGE_KEY = `toprank-key:${SERVER_URL}`;
const PAGES = new Map(
  Object.entries({
    "": renderHomePage,
    new: renderNewBoardPage,
    keys: renderKeysPage,
    bans: renderBansPage,
    audit: renderAuditPage,
    health: renderHealthPage,
  }),
);
const BOARD_PAGES = new Map(
  Object.entries({
    "": renderRankingPage,
    players: renderPlayerPage,
    review: renderReviewPage,
    settings: renderSettingsPage,
  }),
);

let session = null;
let pageAbortController = new AbortController();

function signIn(key) {
  session?.client.close();
  session = null;
  if (key) sessionStorage.setItem(API_KEY_STORAGE_KEY, key);
  else sessionStorage.removeItem(API_KEY_STORAGE_KEY);
}

function signOut(error) {
  pageAbortController.abort();
  signIn(null);
  document.title = "Sign in · toprank";
  const onSignIn = (key) => {
    signIn(key);
    showCurrentRoute();
  };
  setChildren(document.body, renderSignInPage(SERVER_URL, onSignIn, error));
  document.querySelector("input").focus();
}

function consumeKeyFromFragment() {
  const key = location.hash.startsWith("#key=") && new URLSearchParams(location.hash.slice(1)).get("key");
  if (!key) return;
  history.replaceState(null, "", "#/");
  signIn(key);
}

async function renderPage(context) {
  const [rootPart = "", boardName, section = "", player] = context.route.parts;
  const renderContent = rootPart === "boards" ? BOARD_PAGES.get(section) : PAGES.get(rootPart);
  if (!renderContent) throw new Error("There is no such page.");
  if (rootPart !== "boards") return renderContent(context);
  return renderContent({ ...context, player, board: await context.client.board(boardName) });
}

async function showCurrentRoute() {
  consumeKeyFromFragment();
  const key = sessionStorage.getItem(API_KEY_STORAGE_KEY);
  if (!key) return signOut();
  if (!session) {
    const client = new Client(SERVER_URL, key, { retries: 2 });
    session = { client, shell: createShell(client, () => signOut()) };
    setChildren(document.body, session.shell.element);
  }
  pageAbortController.abort();
  const { signal } = (pageAbortController = new AbortController());
  const { client, shell } = session;
  let content;
  try {
    const route = getCurrentRoute();
    await shell.setRoute(route);
    content = await renderPage({ client, shell, route, signal, reload: showCurrentRoute });
  } catch (error) {
    if (error.status === 401 && !signal.aborted) return signOut(error);
    content = [
      renderHeading(
        "This page cannot be shown",
        null,
        h("button", { onclick: showCurrentRoute }, "Try again"),
      ),
      renderError(error),
    ];
  }
  if (!signal.aborted) shell.showPage(content);
}

addEventListener("hashchange", showCurrentRoute);
addEventListener("keydown", (event) => {
  const searchInput = document.getElementById("find-player");
  if (event.key !== "/" || !searchInput || event.target.closest("input, select, dialog")) return;
  event.preventDefault();
  searchInput.focus();
});
showCurrentRoute();
