// The toprank client, for browsers and Node. It is one file so that it can be copied into a game.
// toprank.d.ts has the types.

const MAX_BATCH_SCORES = 10_000;
const MAX_BODY_BYTES = 4 * 1024 * 1024;
const MAX_PAGE_ROWS = 1000;
const INITIAL_RETRY_DELAY_SECONDS = 0.25;
const MAX_RETRY_DELAY_SECONDS = 30;
const MAX_RECONNECT_DELAY_SECONDS = 10;
const PING_INTERVAL_SECONDS = 15;
const UNAUTHORIZED_CLOSE_CODE = 4401;
const TRANSIENT_STATUSES = [502, 503, 504];
const TRANSIENT_CODES = ["overloaded", "store_unavailable", "index_unavailable", "queue_unavailable"];
const VIEW_OPTIONS = ["window", "period", "segment", "revision", "approximate"];
const SCORE_OPTIONS = ["id", "tiebreakers", "segments", "at", "metadata", "name", "windows", "version"];
const LIVE_OPTIONS = ["view", "limit", "player", "radius", "window", "segment"];

export class ToprankError extends Error {
  name = "ToprankError";

  constructor(status, code, detail, retryAfterSeconds = null) {
    super(`${detail} (${code})`);
    Object.assign(this, { status, code, detail, retryAfterSeconds });
  }
}

// Arguments

const getTypeName = (value) => Object.prototype.toString.call(value).slice(8, -1);

/** Rejects a string, which is iterable too and would be split into characters. */
function toArray(items, name) {
  if (typeof items !== "string" && items?.[Symbol.iterator]) return [...items];
  throw createInvalidError(`\`${name}\` must be an array, got ${getTypeName(items)}`);
}

/** Returns `options`, or `{}` if omitted. Without `allowedKeys`, the server checks the keys. */
function checkOptions(options, allowedKeys) {
  options ??= {};
  if (getTypeName(options) !== "Object")
    throw createInvalidError(`the options must be an object, got ${getTypeName(options)}`);
  const unknownKey = allowedKeys && Object.keys(options).find((key) => !allowedKeys.includes(key));
  if (unknownKey)
    throw createInvalidError(`unknown option \`${unknownKey}\`; allowed: ${allowedKeys.join(", ")}`);
  return options;
}

// Exact numbers

const encodeUtf8 = (text) => new TextEncoder().encode(text);
const encodeHex = (bytes) => Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
const generateRandomHex = (byteCount) => encodeHex(crypto.getRandomValues(new Uint8Array(byteCount)));

// Long numbers pass through JSON as strings with this prefix, which no player can guess.
const NUMBER_PREFIX = generateRandomHex(16);
const PREFIXED_NUMBER = new RegExp(`"${NUMBER_PREFIX}(-?\\d+)"`, "g");
const STRING_OR_LONG_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?[\d.]{16,}(?:e[+-]?\d+)?/gi;

/** Returns a `number` if that loses no digit, otherwise a `bigint` for an integer or `text` itself. */
function parseExactNumber(text) {
  const number = Number(text);
  if (/^-?\d+$/.test(text)) return Number.isSafeInteger(number) ? number : BigInt(text);
  const getSignificantDigits = (numeral) => numeral.replace(/e.*|\D/gi, "").replace(/^0+|0+$/g, "");
  return getSignificantDigits(String(number)) === getSignificantDigits(text) ? number : text;
}

export function parse(text) {
  if (!/[\d.]{16}/.test(text)) return JSON.parse(text);
  const prefixedText = text.replace(STRING_OR_LONG_NUMBER, (token) =>
    token[0] === '"' ? token : `"${NUMBER_PREFIX}${token}"`,
  );
  return JSON.parse(prefixedText, (_, value) =>
    typeof value === "string" && value.startsWith(NUMBER_PREFIX)
      ? parseExactNumber(value.slice(NUMBER_PREFIX.length))
      : value,
  );
}

export function stringify(data) {
  const text = JSON.stringify(data, (name, value) => {
    // JSON would turn these into null, which has a different meaning in the API.
    if (typeof value === "number" && !Number.isFinite(value))
      throw createInvalidError(`\`${name}\` is ${value}`);
    return typeof value === "bigint" ? NUMBER_PREFIX + value : value;
  });
  return text.replace(PREFIXED_NUMBER, "$1");
}

// Requests

const createInvalidError = (detail) => new ToprankError(null, "invalid", detail);
const createUnreachableError = (detail) => new ToprankError(null, "unreachable", detail);
const createClosedError = () => new ToprankError(null, "closed", "the client was closed");
const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));
const toSnakeCase = (name) => name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
const listNonNullFields = (fields) => Object.entries(fields).filter(([, value]) => value != null);

/** Exponential backoff, with jitter so that clients do not all retry at the same time. */
function computeBackoffSeconds(attempt, maxSeconds = MAX_RETRY_DELAY_SECONDS) {
  return Math.min(INITIAL_RETRY_DELAY_SECONDS * 2 ** attempt, maxSeconds) * (0.5 + Math.random() / 2);
}

function isTransient({ status, code }) {
  return code === "unreachable" || TRANSIENT_CODES.includes(code) || TRANSIENT_STATUSES.includes(status);
}

let lastIdMicroseconds = 0;

/** Ids start with a timestamp, so that new rows are appended to the end of a player's history. */
export function newId() {
  lastIdMicroseconds = Math.max(Date.now() * 1000, lastIdMicroseconds + 1);
  return lastIdMicroseconds.toString(16).padStart(13, "0") + generateRandomHex(6);
}

function buildPath(...parts) {
  for (const part of parts) {
    // URL normalization removes "." and "..", so `removeFriend(player, "..")` would erase the player.
    const isText = typeof part === "string" && !["", ".", ".."].includes(part);
    // An unsafe integer has been rounded, and would name another player.
    if (!isText && typeof part !== "bigint" && !Number.isSafeInteger(part))
      throw createInvalidError(
        `"${part}" cannot be a name or an id: expected a string, a safe integer or a bigint`,
      );
  }
  return `/v1/${parts.map(encodeURIComponent).join("/")}`;
}

function formatQueryValue(name, value) {
  if (value instanceof Date) return value.toISOString();
  const isList = Array.isArray(value) && name !== "tiebreakers";
  // An object with its own `toString`, such as a decimal library's, is one value.
  const isOpaque = typeof value === "object" && value.toString === Object.prototype.toString;
  if (isList || isOpaque) throw createInvalidError(`\`${name}\` takes one value, got ${getTypeName(value)}`);
  return String(value);
}

function appendQuery(url, query) {
  const pairs = listNonNullFields(query).map(([name, value]) => [
    toSnakeCase(name),
    formatQueryValue(name, value),
  ]);
  return pairs.length ? `${url}${url.includes("?") ? "&" : "?"}${new URLSearchParams(pairs)}` : url;
}

function buildScoreBody(player, score, options) {
  return { ...Object.fromEntries(listNonNullFields(options)), player, score, id: options.id ?? newId() };
}

async function computeSignature(secret, board, body) {
  if (!crypto.subtle)
    throw createInvalidError("a browser signs scores only on a page from https:// or localhost");
  const key = await crypto.subtle.importKey(
    "raw",
    encodeUtf8(secret),
    { name: "HMAC", hash: "SHA-256" },
    false,
    ["sign"],
  );
  return encodeHex(new Uint8Array(await crypto.subtle.sign("HMAC", key, encodeUtf8(`${board}\n${body}`))));
}

function parseResponse(response, text) {
  let body;
  try {
    body = parse(text || "null");
    if (response.ok) return body;
  } catch {
    // A proxy's error page is not a problem document.
  }
  const retryAfterSeconds = Number(response.headers.get("retry-after")) || null;
  if (body?.code) throw new ToprankError(response.status, body.code, body.detail, retryAfterSeconds);
  throw new ToprankError(
    response.status,
    "bad_reply",
    `the ${response.status} response is not a valid toprank response`,
    retryAfterSeconds,
  );
}

export class Client {
  #url;
  #credential;
  #renew;
  #pendingRenewal = null;
  #retries;
  #timeoutSeconds;
  #liveSocket;
  #closeCount = 0;

  constructor(url, key = null, options) {
    options = checkOptions(options, ["secret", "renew", "retries", "timeoutSeconds", "WebSocket"]);
    const { secret, renew, retries = 4, timeoutSeconds = 30, WebSocket } = options;
    this.#url = new URL(url, globalThis.location?.href).href.replace(/\/+$/, "");
    this.#credential = { token: key?.trim(), secret };
    this.#renew = renew;
    this.#retries = retries;
    this.#timeoutSeconds = timeoutSeconds;
    this.#liveSocket = new LiveSocket({
      url: `${this.#url.replace(/^http/, "ws")}/v1/live`,
      Socket: WebSocket ?? globalThis.WebSocket,
      timeoutSeconds,
      credential: () => this.#credential,
      renew: (expiredCredential) => this.#renewCredential(expiredCredential),
    });
  }

  get url() {
    return this.#url;
  }

  close() {
    this.#closeCount++;
    this.#liveSocket.close();
  }

  async request(method, url, options) {
    options = checkOptions(options, ["query", "body", "repeatable", "signFor", "anonymous"]);
    const { query, body, repeatable = method !== "POST", signFor, anonymous } = options;
    const urlWithQuery = appendQuery(url, checkOptions(query));
    const bodyText = body === undefined ? undefined : stringify(body);
    const send = async ({ token, secret }) => {
      // `fetch` would reject the header too, with an error message that contains the key.
      if (/[^ -~]/.test(token ?? ""))
        throw createInvalidError("the key must contain only printable ASCII characters");
      const headers = {};
      if (token) headers.authorization = `Bearer ${token}`;
      if (bodyText) headers["content-type"] = "application/json";
      if (secret && signFor) headers["toprank-signature"] = await computeSignature(secret, signFor, bodyText);
      return this.#fetch(urlWithQuery, { method, headers, body: bodyText });
    };
    return this.#runWithRetries(repeatable, async () => {
      if (anonymous) return send({});
      const credential = this.#credential;
      try {
        return await send(credential);
      } catch (error) {
        if (error.code === "token_expired" && (await this.#renewCredential(credential)))
          return send(this.#credential);
        throw error;
      }
    });
  }

  async #fetch(url, options) {
    let response, text;
    try {
      const signal = AbortSignal.timeout(this.#timeoutSeconds * 1000);
      response = await fetch(this.#url + url, { ...options, signal });
      text = await response.text();
    } catch (failure) {
      throw createUnreachableError(
        `no complete response from ${this.#url}: ${failure.cause?.code ?? failure.message}`,
      );
    }
    return parseResponse(response, text);
  }

  async #runWithRetries(repeatable, operation) {
    for (let attempt = 0; ; attempt++) {
      try {
        return await operation();
      } catch (error) {
        const retryAfterSeconds = error.retryAfterSeconds ?? 0;
        const isRetryable = error.status === 429 || (repeatable && isTransient(error));
        if (!isRetryable || attempt >= this.#retries || retryAfterSeconds > MAX_RETRY_DELAY_SECONDS)
          throw error;
        await sleep(retryAfterSeconds + computeBackoffSeconds(attempt));
      }
    }
  }

  /** Returns whether `expiredCredential` has been replaced. Concurrent calls share one renewal. */
  async #renewCredential(expiredCredential) {
    if (this.#credential !== expiredCredential) return true;
    if (!this.#renew) return false;
    this.#pendingRenewal ??= Promise.resolve(this.#renew()).finally(() => (this.#pendingRenewal = null));
    const session = await this.#pendingRenewal;
    if (this.#credential === expiredCredential) this.#credential = session;
    return true;
  }

  #get(parts, query) {
    return this.#call("GET", parts, { query });
  }

  async #call(method, parts, options) {
    return this.request(method, buildPath(...parts), options);
  }

  /** An async generator, except that `next` after a failed fetch requests the same page again. */
  #paginate(parts, itemsField, query) {
    const fetchPage = () => this.#get(parts, query);
    async function* readItems() {
      for (let page; page?.next !== null;) {
        page = { next: null, ...(await fetchPage()) };
        yield* page[itemsField];
        // Pin `revision`, so that iteration fails if a closed period is moderated between two pages.
        query = {
          ...query,
          cursor: page.next,
          fromRank: null,
          revision: page.period?.revision ?? query?.revision,
        };
      }
    }
    let items = readItems();
    // The prototype keeps the iterator protocol, and any helpers that the runtime has for it.
    return Object.assign(Object.create(readItems.prototype), {
      next: () =>
        items.next().catch((error) => {
          items = readItems();
          throw error;
        }),
      return: (value) => items.return(value),
      throw: (error) => items.throw(error),
    });
  }

  // Scores

  async submit(board, player, score, options) {
    const body = buildScoreBody(player, score, checkOptions(options, SCORE_OPTIONS));
    return this.#call("POST", ["boards", board, "scores"], { body, repeatable: true, signFor: board });
  }

  async submitLive(board, player, score, options) {
    const body = stringify(buildScoreBody(player, score, checkOptions(options, SCORE_OPTIONS)));
    const closeCount = this.#closeCount;
    return this.#runWithRetries(true, () => {
      // A retry must not reopen the socket after `close`.
      if (this.#closeCount !== closeCount) throw createClosedError();
      return this.#liveSocket.submit(board, body);
    });
  }

  async submitBatch(scores, options) {
    const { backfill } = checkOptions(options, ["backfill"]);
    const items = toArray(scores, "scores").map(({ player, score, ...rest }) =>
      buildScoreBody(player, score, rest),
    );
    const mergedReceipt = { accepted: 0, duplicates: 0, held: 0, rejected: [], missed: [] };
    const sendItems = async (indexes, attempt) => {
      const body = { scores: indexes.map((index) => items[index]) };
      if (
        indexes.length > MAX_BATCH_SCORES ||
        (indexes.length > 1 && encodeUtf8(stringify(body)).length > MAX_BODY_BYTES)
      ) {
        const splitIndex = Math.min(indexes.length >> 1, MAX_BATCH_SCORES);
        await sendItems(indexes.slice(0, splitIndex), attempt);
        return sendItems(indexes.slice(splitIndex), attempt);
      }
      const receipt = await this.#call("POST", ["scores"], { query: { backfill }, body, repeatable: true });
      const retryIndexes = [];
      for (const countField of ["accepted", "duplicates", "held"])
        mergedReceipt[countField] += receipt[countField];
      if (receipt.voided) mergedReceipt.voided = (mergedReceipt.voided ?? 0) + receipt.voided;
      for (const item of receipt.missed ?? [])
        mergedReceipt.missed.push({ ...item, index: indexes[item.index] });
      for (const item of receipt.rejected) {
        if (isTransient(item) && attempt < this.#retries) retryIndexes.push(indexes[item.index]);
        else mergedReceipt.rejected.push({ ...item, index: indexes[item.index] });
      }
      if (retryIndexes.length)
        await sleep(computeBackoffSeconds(attempt)).then(() => sendItems(retryIndexes, attempt + 1));
    };
    if (items.length) await sendItems([...items.keys()], 0);
    for (const list of [mergedReceipt.rejected, mergedReceipt.missed]) list.sort((a, b) => a.index - b.index);
    return mergedReceipt;
  }

  // Ranks

  subscribe(board, options, onPage) {
    options = checkOptions(options, [...LIVE_OPTIONS, "onError", "onConnection", "signal"]);
    if (typeof onPage !== "function")
      throw createInvalidError(`\`onPage\` must be a function, got ${getTypeName(onPage)}`);
    return this.#liveSocket.subscribe(board, options, onPage);
  }

  top(board, query) {
    return this.#get(["boards", board, "top"], query);
  }

  entries(board, options) {
    const { pageSize = MAX_PAGE_ROWS, ...query } = checkOptions(options, [
      ...VIEW_OPTIONS,
      "fromRank",
      "pageSize",
    ]);
    return this.#paginate(["boards", board, "top"], "entries", { ...query, limit: pageSize });
  }

  entry(board, player, view) {
    return this.#get(["boards", board, "players", player], view);
  }

  around(board, player, query) {
    return this.#get(["boards", board, "players", player, "around"], query);
  }

  amongFriends(board, player, view) {
    return this.#get(["boards", board, "players", player, "friends"], view);
  }

  async lookup(board, players, query) {
    const body = { players: toArray(players, "players") };
    return this.#call("POST", ["boards", board, "lookup"], { query, body, repeatable: true });
  }

  range(board, query) {
    return this.#get(["boards", board, "range"], query);
  }

  entriesBetween(board, options) {
    const query = checkOptions(options, [...VIEW_OPTIONS, "min", "max"]);
    return this.#paginate(["boards", board, "range"], "entries", { ...query, limit: MAX_PAGE_ROWS });
  }

  async rank(board, score, options) {
    const query = checkOptions(options, [...VIEW_OPTIONS, "tiebreakers"]);
    return this.#get(["boards", board, "rank"], { ...query, score });
  }

  screen(board, player, query) {
    return this.#get(["boards", board, "players", player, "screen"], query);
  }

  distribution(board, query) {
    return this.#get(["boards", board, "distribution"], query);
  }

  standings(player, query) {
    return this.#paginate(["players", player, "standings"], "standings", query);
  }

  history(board, player) {
    return this.#paginate(["boards", board, "players", player, "history"], "submissions");
  }

  submissions(board, query) {
    return this.#paginate(["boards", board, "submissions"], "submissions", query);
  }

  async refusals(board, player) {
    return (await this.#get(["boards", board, "players", player, "history"], { limit: 1 })).refusals ?? [];
  }

  periods(board, query) {
    return this.#paginate(["boards", board, "periods"], "periods", query);
  }

  // Players

  profile(player) {
    return this.#get(["players", player]);
  }

  async profiles(players) {
    const body = { players: toArray(players, "players") };
    return (await this.#call("POST", ["profiles", "lookup"], { body, repeatable: true })).players;
  }

  setProfile(player, body) {
    return this.#call("PUT", ["players", player], { body });
  }

  friends(player) {
    return this.#paginate(["players", player, "friends"], "friends");
  }

  async setFriends(player, friends) {
    await this.#call("PUT", ["players", player, "friends"], {
      body: { friends: toArray(friends, "friends") },
    });
  }

  async addFriend(player, friend) {
    await this.#call("PUT", ["players", player, "friends", friend]);
  }

  async removeFriend(player, friend) {
    await this.#call("DELETE", ["players", player, "friends", friend]);
  }

  // Access

  async openSession(player, options) {
    const body = { ttl_seconds: checkOptions(options, ["ttlSeconds"]).ttlSeconds };
    return this.#call("POST", ["players", player, "sessions"], { body, repeatable: true });
  }

  async createGuest(options) {
    const { name } = checkOptions(options, ["name"]);
    return this.#call("POST", ["guests"], { body: { name }, anonymous: true });
  }

  async resumeGuest(refreshToken, options) {
    const { name } = checkOptions(options, ["name"]);
    // Without a token the same route creates a new guest.
    if (typeof refreshToken !== "string")
      throw createInvalidError(`\`refreshToken\` must be a string, got ${getTypeName(refreshToken)}`);
    const body = { refresh_token: refreshToken, name };
    return this.#call("POST", ["guests"], { body, repeatable: true, anonymous: true });
  }

  async signInAsGuest(options) {
    const { name, storage = globalThis.localStorage } = checkOptions(options, ["name", "storage"]);
    const storageKey = `toprank-guest:${this.#url}`;
    const savedRefreshToken = storage?.getItem(storageKey);
    const ignoreUnauthorized = (error) => (error.code === "unauthorized" ? null : Promise.reject(error));
    const resumedSession =
      savedRefreshToken && (await this.resumeGuest(savedRefreshToken, { name }).catch(ignoreUnauthorized));
    const session = resumedSession || (await this.createGuest({ name }));
    storage?.setItem(storageKey, session.refresh_token);
    this.#credential = session;
    this.#renew = () => this.resumeGuest(session.refresh_token);
    this.#liveSocket.reconnect();
    return session;
  }

  keys() {
    return this.#paginate(["keys"], "keys");
  }

  async createKey(role, name, options) {
    const { boards } = checkOptions(options, ["boards"]);
    return this.#call("POST", ["keys"], { body: { role, name, boards } });
  }

  async deleteKey(id) {
    await this.#call("DELETE", ["keys", id]);
  }

  // Boards

  boards() {
    return this.#paginate(["boards"], "boards");
  }

  board(board) {
    return this.#get(["boards", board]);
  }

  async putBoard(board, body = {}, options) {
    return this.#call("PUT", ["boards", board], { body, query: checkOptions(options, ["confirm"]) });
  }

  async patchBoard(board, body, options) {
    return this.#call("PATCH", ["boards", board], { body, query: checkOptions(options, ["confirm"]) });
  }

  async deleteBoard(board) {
    await this.#call("DELETE", ["boards", board]);
  }

  // Moderation

  async void(board, player, id, seen) {
    return this.#moderateSubmission("DELETE", ["boards", board, "players", player, "scores", id], seen);
  }

  async approve(board, player, id, seen) {
    return this.#moderateSubmission(
      "POST",
      ["boards", board, "players", player, "scores", id, "approve"],
      seen,
    );
  }

  #moderateSubmission(method, pathParts, preconditions) {
    const { version, status, replacedBy } = checkOptions(preconditions, ["version", "status", "replacedBy"]);
    // With `status`, a retry after a successful attempt would fail with `submission_changed`.
    return this.#call(method, pathParts, {
      query: { version, status, replaced_by: replacedBy },
      repeatable: !status,
    });
  }

  async bulkVoid(board, options) {
    const allowedKeys = ["from", "to", "player", "min", "max", "all", "dryRun"];
    const { dryRun = false, ...filter } = checkOptions(options, allowedKeys);
    // `undefined` is sent as null, which the server rejects: dropping it would widen the filter.
    const entries = Object.entries(filter).map(([name, value]) => [name, value ?? null]);
    const body = { ...Object.fromEntries(entries), dry_run: dryRun };
    return this.#call("POST", ["boards", board, "void"], { body, repeatable: dryRun });
  }

  async voidMatching(board, options) {
    return (await this.bulkVoid(board, options)).voided;
  }

  async undoVoid(board, id) {
    return this.#call("POST", ["boards", board, "void", id, "undo"]);
  }

  held(board) {
    return this.#paginate(["boards", board, "held"], "submissions");
  }

  async ban(player) {
    await this.#call("PUT", ["players", player, "ban"]);
  }

  async unban(player) {
    await this.#call("DELETE", ["players", player, "ban"]);
  }

  async isBanned(player) {
    return (await this.#get(["players", player, "ban"])).banned;
  }

  bans() {
    return this.#paginate(["bans"], "players", { limit: MAX_PAGE_ROWS });
  }

  exportPlayer(player) {
    return this.#get(["players", player, "export"]);
  }

  async erasePlayer(player) {
    await this.#call("DELETE", ["players", player]);
  }

  audit() {
    return this.#paginate(["audit"], "entries");
  }
}

// Live

/** Pads the fraction: timestamps omit a zero one, and "Z" would sort after the "." of a later time. */
const toSortableTime = (at) => at.replace(/(?:\.(\d+))?Z$/, (_, fraction = "") => fraction.padEnd(6, "0"));
const compareText = (a, b) => (a < b ? -1 : a > b ? 1 : 0);

function compareEntries(a, b) {
  return (
    a.rank - b.rank ||
    compareText(toSortableTime(a.at), toSortableTime(b.at)) ||
    compareText(encodeHex(encodeUtf8(a.player)), encodeHex(encodeUtf8(b.player)))
  );
}

function applyUpdate(page, { total, entries, removed }) {
  const changedPlayers = new Set([...removed, ...entries.map((entry) => entry.player)]);
  const unchangedEntries = page.entries.filter((entry) => !changedPlayers.has(entry.player));
  return { ...page, total, entries: [...unchangedEntries, ...entries].sort(compareEntries) };
}

/** A client's WebSocket. It connects on first use, and reconnects while any subscription is open. */
class LiveSocket {
  #settings;
  #connection = null;
  #subscriptions = new Map();
  #pendingRequests = new Map();
  #lastId = 0;
  #failureCount = 0;
  #reconnectTimer;

  constructor(settings) {
    this.#settings = settings;
  }

  subscribe(board, { onError = console.error, onConnection, signal, ...view }, onPage) {
    const id = `s${++this.#lastId}`;
    const close = () => {
      signal?.removeEventListener("abort", close);
      if (this.#removeSubscription(id) && this.#connection?.isReady) this.#send({ type: "unsubscribe", id });
    };
    if (signal?.aborted) return { close };
    const message = {
      view: "top",
      ...Object.fromEntries(listNonNullFields(view)),
      type: "subscribe",
      id,
      board,
    };
    const text = stringify(message);
    if (this.#connect().isReady) this.#send(text);
    this.#subscriptions.set(id, { text, onPage, onError, onConnection, page: null, failureCount: 0 });
    signal?.addEventListener("abort", close);
    return { close };
  }

  submit(board, body) {
    const connection = this.#connect();
    const id = `r${++this.#lastId}`;
    let timer;
    return new Promise((resolve, reject) => {
      const send = async () => {
        const { secret } = connection.credential;
        const signature = secret ? await computeSignature(secret, board, body) : undefined;
        if (this.#connection === connection) this.#send({ type: "submit", id, board, body, signature });
      };
      timer = setTimeout(
        reject,
        this.#settings.timeoutSeconds * 1000,
        createUnreachableError("the submission over the socket timed out"),
      );
      this.#pendingRequests.set(id, { resolve, reject, send: () => send().catch(reject) });
      if (connection.isReady) this.#pendingRequests.get(id).send();
    }).finally(() => {
      clearTimeout(timer);
      this.#pendingRequests.delete(id);
    });
  }

  reconnect() {
    if (this.#connection) this.#handleConnectionLost(this.#connection);
  }

  close() {
    for (const id of this.#subscriptions.keys()) this.#removeSubscription(id);
    this.#disconnect(createClosedError());
  }

  #connect() {
    if (this.#connection) return this.#connection;
    const { Socket, url, credential } = this.#settings;
    if (!Socket)
      throw createInvalidError(
        "this runtime has no global WebSocket: pass a class as the `WebSocket` option",
      );
    clearTimeout(this.#reconnectTimer);
    const socket = new Socket(url);
    const connection = {
      socket,
      credential: credential(),
      isReady: false,
      hasActivity: false,
      authError: null,
    };
    const addListener = (type, listener) =>
      socket.addEventListener(type, (event) => this.#connection === connection && listener(event));
    addListener("open", () => {
      const { token } = connection.credential;
      connection.hasActivity = true;
      if (token) this.#send({ type: "auth", token });
      else this.#handleReady();
    });
    addListener("message", (event) => {
      connection.hasActivity = true;
      this.#handleMessage(parse(event.data));
    });
    // Node 20 sends no "close" after a failed connect.
    addListener("error", () => this.#handleConnectionLost(connection));
    addListener("close", ({ code }) =>
      code === UNAUTHORIZED_CLOSE_CODE
        ? this.#handleUnauthorized(connection)
        : this.#handleConnectionLost(connection),
    );
    // A half-open connection fires no "close" event, so pings detect it.
    connection.heartbeatTimer = setInterval(() => {
      if (!connection.hasActivity) return this.#handleConnectionLost(connection);
      connection.hasActivity = false;
      this.#send({ type: "ping" });
    }, PING_INTERVAL_SECONDS * 1000);
    return (this.#connection = connection);
  }

  #handleReady() {
    this.#connection.isReady = true;
    for (const { text } of this.#subscriptions.values()) this.#send(text);
    for (const request of this.#pendingRequests.values()) request.send();
  }

  #send(message) {
    const { socket } = this.#connection;
    if (socket.readyState === socket.OPEN)
      socket.send(typeof message === "string" ? message : stringify(message));
  }

  #handleMessage(message) {
    const { type, id } = message;
    const subscription = this.#subscriptions.get(id);
    if (type === "authenticated") this.#handleReady();
    else if (type === "result") this.#pendingRequests.get(id)?.resolve(message.result);
    else if (type === "error") {
      const { status, code, detail, retry_after_seconds } = message;
      this.#handleError(id, new ToprankError(status, code, detail, retry_after_seconds));
    } else if (type === "snapshot" && subscription) {
      this.#failureCount = subscription.failureCount = 0;
      if (!subscription.page) subscription.onConnection?.(true);
      subscription.onPage((subscription.page = message.page));
    } else if (type === "update" && subscription?.page) {
      subscription.onPage((subscription.page = applyUpdate(subscription.page, message)));
    }
  }

  #handleError(id, error) {
    const subscription = this.#subscriptions.get(id);
    if (id === null) this.#connection.authError = error;
    else if (!subscription) this.#pendingRequests.get(id)?.reject(error);
    else if (!isTransient(error)) this.#removeSubscription(id).onError(error);
    else {
      const delaySeconds = computeBackoffSeconds(subscription.failureCount++, MAX_RECONNECT_DELAY_SECONDS);
      subscription.retryTimer = setTimeout(() => this.#send(subscription.text), delaySeconds * 1000);
      this.#markDisconnected(subscription);
    }
  }

  #removeSubscription(id) {
    const subscription = this.#subscriptions.get(id);
    clearTimeout(subscription?.retryTimer);
    this.#subscriptions.delete(id);
    return subscription;
  }

  #markDisconnected(subscription) {
    if (!subscription.page) return;
    subscription.page = null;
    subscription.onConnection?.(false);
  }

  #disconnect(error) {
    const connection = this.#connection;
    this.#connection = null;
    clearTimeout(this.#reconnectTimer);
    clearInterval(connection?.heartbeatTimer);
    connection?.socket.close();
    for (const request of this.#pendingRequests.values()) request.reject(error);
    for (const subscription of [...this.#subscriptions.values()]) {
      clearTimeout(subscription.retryTimer);
      this.#markDisconnected(subscription);
    }
  }

  #handleConnectionLost(connection) {
    if (this.#connection !== connection) return;
    this.#disconnect(createUnreachableError(`the socket to ${this.#settings.url} closed`));
    if (!this.#subscriptions.size) return;
    const delaySeconds = computeBackoffSeconds(this.#failureCount++, MAX_RECONNECT_DELAY_SECONDS);
    this.#reconnectTimer = setTimeout(() => this.#subscriptions.size && this.#connect(), delaySeconds * 1000);
  }

  async #handleUnauthorized(connection) {
    let error =
      connection.authError ?? new ToprankError(null, "unauthorized", "the key or token was refused");
    connection.isReady = false;
    try {
      if (await this.#settings.renew(connection.credential)) return this.#handleConnectionLost(connection);
    } catch (failure) {
      if (isTransient(failure)) return this.#handleConnectionLost(connection);
      error = failure;
    }
    if (this.#connection !== connection) return;
    this.#disconnect(error);
    for (const id of [...this.#subscriptions.keys()]) this.#removeSubscription(id)?.onError(error);
  }
}
