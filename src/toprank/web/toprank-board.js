// <toprank-board board="arcade">: a live leaderboard for any page.

import { styles } from "./board/styles.js";
import { createRowUpdater } from "./shared/animated-rows.js";
import { renderBadge } from "./shared/badge.js";
import { h, runPeriodically, setChildren } from "./shared/dom.js";
import {
  formatCount,
  formatCountWithNoun,
  formatDuration,
  formatScore,
  formatWindowLabel,
  getDisplayName,
  getPeriodEndVerb,
  getSecondsUntil,
} from "./shared/format.js";
import { Client } from "./toprank.js";

const RETRY_DELAY_SECONDS = 5;
const PERMANENT_ERROR_CODES = ["unauthorized", "token_expired", "forbidden", "invalid"];

export class ToprankBoard extends HTMLElement {
  static observedAttributes = [
    "board",
    "url",
    "key",
    "window",
    "segment",
    "view",
    "limit",
    "player",
    "radius",
  ];

  #client = null;
  #abortController = null;

  constructor() {
    super();
    this.attachShadow({ mode: "open" }).adoptedStyleSheets = [styles];
    // A page may have set the property before this module loaded.
    if (Object.hasOwn(this, "client")) {
      this.#client = this.client;
      delete this.client;
    }
  }

  /** An existing `Client`. If set, its session and socket are used instead of `url` and `key`. */
  get client() {
    return this.#client;
  }

  set client(client) {
    this.#client = client;
    this.#restart();
  }

  connectedCallback() {
    this.#restart();
  }

  disconnectedCallback() {
    this.#abortController?.abort();
  }

  attributeChangedCallback() {
    this.#restart();
  }

  #restart() {
    this.#abortController?.abort();
    const { signal } = (this.#abortController = new AbortController());
    // Deferred, so that attributes set in the same task start only one subscription.
    queueMicrotask(() => {
      if (signal.aborted || !this.isConnected || !this.getAttribute("board")) return;
      this.#start(signal).catch((error) => this.#handleError(error, signal));
    });
  }

  async #start(signal) {
    const url = this.getAttribute("url") ?? new URL(".", import.meta.url);
    const client = this.#client ?? new Client(url, this.getAttribute("key"), { retries: 0 });
    if (client !== this.#client) signal.addEventListener("abort", () => client.close());
    const board = await client.board(this.getAttribute("board"));
    if (signal.aborted) return;

    const [subtitle, countdown, status] = [
      h("p", { part: "about" }),
      h("p", { part: "countdown" }),
      h("span.status"),
    ];
    const [list, emptyMessage] = [h("ol", { part: "list" }), h("p.message", { hidden: true })];
    const title = h("h2", { part: "title" }, board.title || board.name);
    setChildren(
      this.shadowRoot,
      h("header", { part: "header" }, h("div", title, subtitle), h("div", status, countdown)),
      list,
      emptyMessage,
    );
    const updateRows = createRowUpdater(
      list,
      () => h("li", { part: "row" }),
      (row, entry) => this.#renderRow(row, entry, board),
    );

    let currentPage;
    const updateCountdown = () =>
      setChildren(countdown, currentPage?.period.end && renderCountdown(board, currentPage));
    const onConnection = (isConnected) => {
      status.textContent = isConnected ? "Live" : "Reconnecting";
      status.classList.toggle("live", isConnected);
    };
    const options = {
      ...this.#getViewOptions(),
      signal,
      onConnection,
      onError: (error) => this.#handleError(error, signal),
    };
    client.subscribe(board.name, options, (page) => {
      currentPage = page;
      const parts = [
        formatWindowLabel(page.window),
        page.segment?.replace(":", " "),
        formatCountWithNoun(page.total, "player"),
      ];
      subtitle.textContent = parts.filter(Boolean).join(" · ");
      emptyMessage.textContent = page.total ? "Not ranked yet." : "No scores yet.";
      emptyMessage.hidden = page.entries.length > 0;
      updateRows(page.entries);
      updateCountdown();
      this.dispatchEvent(new CustomEvent("page", { detail: page }));
    });
    runPeriodically(0.5, signal, updateCountdown);
  }

  #getViewOptions() {
    const getText = (name) => this.getAttribute(name) || undefined;
    const getNumber = (name, defaultValue) => Number(getText(name) ?? defaultValue);
    const commonOptions = {
      view: getText("view") ?? "top",
      window: getText("window"),
      segment: getText("segment"),
    };
    if (commonOptions.view === "top") return { ...commonOptions, limit: getNumber("limit", 10) };
    return {
      ...commonOptions,
      player: getText("player"),
      radius: commonOptions.view === "around" ? getNumber("radius", 5) : undefined,
    };
  }

  #renderRow(row, entry, board) {
    if (entry.player === this.getAttribute("player")) {
      row.part.add("me");
      row.setAttribute("aria-current", "true");
    }
    setChildren(
      row,
      h("span", { part: "rank" }, formatCount(entry.rank)),
      renderBadge(entry),
      h("span", { part: "name" }, h("bdi", getDisplayName(entry))),
      h("span", { part: "score" }, formatScore(entry.score, board)),
    );
  }

  /** The display may be unattended, so it retries unless the error needs manual intervention. */
  #handleError(error, signal) {
    if (signal.aborted) return;
    const isMissingKey = error.code === "unauthorized" && !this.getAttribute("key") && !this.#client;
    const text = isMissingKey
      ? "This board needs a key, or does not exist."
      : (error.detail ?? error.message);
    setChildren(this.shadowRoot, h("p.message", { part: "error", role: "alert" }, text));
    this.dispatchEvent(new CustomEvent("problem", { detail: error }));
    if (!isMissingKey && PERMANENT_ERROR_CODES.includes(error.code)) return;
    setTimeout(() => signal.aborted || this.#restart(), RETRY_DELAY_SECONDS * 1000);
  }
}

function renderCountdown(board, page) {
  const seconds = getSecondsUntil(page.period.end);
  return seconds > 0 ? [`${getPeriodEndVerb(board, page)} in `, h("b", formatDuration(seconds))] : "Ended";
}

if (!customElements.get("toprank-board")) customElements.define("toprank-board", ToprankBoard);
