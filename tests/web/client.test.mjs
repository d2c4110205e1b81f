import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer, request } from "node:http";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";

import { formatDuration, formatScore } from "../../src/toprank/web/shared/format.js";
import { Client, newId, parse, stringify } from "../../src/toprank/web/toprank.js";

const { TOPRANK_URL: url, TOPRANK_KEY: key } = process.env;
const admin = new Client(url, key);
after(() => admin.close());

function createClient(t, ...options) {
  const client = new Client(url, ...options);
  t.after(() => client.close());
  return client;
}

async function collectAll(items) {
  const list = [];
  for await (const item of items) list.push(item);
  return list;
}

async function waitUntil(getActual, expected) {
  for (let attempt = 0; attempt < 1500 && !isDeepStrictEqual(getActual(), expected); attempt++)
    await sleep(10);
  assert.deepEqual(getActual(), expected);
}

function subscribeTo(client, board, options = {}) {
  const subscription = { getPlayers: () => subscription.page?.entries.map((entry) => entry.player) };
  const onError = (error) => (subscription.code = error.code);
  return Object.assign(
    subscription,
    client.subscribe(board, { ...options, onError }, (page) => (subscription.page = page)),
  );
}

/** Proxies requests to the server, and drops the first `dropCount` responses. */
async function startLossyProxy(t, dropCount) {
  const proxy = createServer((incoming, outgoing) => {
    const { method, headers } = incoming;
    const onResponse = (response) => {
      if (dropCount-- <= 0) return response.pipe(outgoing.writeHead(response.statusCode, response.headers));
      response.resume();
      outgoing.destroy();
    };
    incoming.pipe(request(url + incoming.url, { method, headers }, onResponse));
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  t.after(() => proxy.close().closeAllConnections());
  return `http://127.0.0.1:${proxy.address().port}`;
}

test("parse and stringify preserve long numbers, and do not alter digits in strings", () => {
  const text =
    String.raw`{"a":[9007199254740991,-9007199254740993],` +
    String.raw`"b":"\"9007199254740993\\","c":0.30000000000000004}`;
  assert.deepEqual(parse(text), {
    a: [9007199254740991, -9007199254740993n],
    b: '"9007199254740993\\',
    c: 0.1 + 0.2,
  });
  assert.equal(stringify(parse(text)), text);
  assert.deepEqual(parse("[1.500000000000000000,9007199254740.993e3,1E-7]"), [
    1.5,
    "9007199254740.993e3",
    1e-7,
  ]);
  assert.throws(() => stringify({ score: NaN }), { code: "invalid" });
});

test("generated ids are unique and sort by creation time", () => {
  const ids = Array.from({ length: 5000 }, newId);
  assert.deepEqual([...new Set(ids)].sort(), ids);
});

test("time scores and durations are formatted as h:mm:ss", () => {
  const formatted = [59.9995, -83.4, 1e-7, "9223372036854775.807"].map((value) =>
    formatScore(value, { format: "time", decimals: 3 }),
  );
  assert.deepEqual(formatted, ["1:00.000", "-1:23.400", "0:00.000", "2562047788015:12:55.807"]);
  assert.deepEqual([-1, 59.2, 3600, 86_405, 86_400 + 610].map(formatDuration), [
    "0:00",
    "1:00",
    "1:00:00",
    "1d 0:00:05",
    "1d 0:10:10",
  ]);
});

test("toprank.d.ts declares exactly the methods of Client", () => {
  const text = readFileSync(new URL("../../src/toprank/web/toprank.d.ts", import.meta.url), "utf8");
  const declaredNames = [
    ...text.split("export class Client")[1].matchAll(/^ {2}(?:readonly )?(\w+)[(:]/gm),
  ].map(([, name]) => name);
  assert.deepEqual(declaredNames.sort(), Object.getOwnPropertyNames(Client.prototype).sort());
});

test("scores beyond 2^53 are exact in both directions, over HTTP and the socket", async () => {
  await admin.putBoard("big");
  await admin.putBoard("fine", { decimals: 3 });
  const subscription = subscribeTo(admin, "big");
  assert.equal((await admin.submit("big", "a", 2n ** 63n - 1n)).standings.all.score, 2n ** 63n - 1n);
  assert.equal((await admin.submitLive("big", "b", 2n ** 53n + 1n)).standings.all.score, 2n ** 53n + 1n);
  await waitUntil(
    () => subscription.page?.entries.map((entry) => entry.score),
    [2n ** 63n - 1n, 2n ** 53n + 1n],
  );
  assert.equal((await admin.range("big", { min: 2n ** 53n + 2n })).matches, 1);
  await admin.submit("fine", "a", "9223372036854775.807");
  assert.equal((await admin.entry("fine", "a")).score, "9223372036854775.807");
});

test("after a lost response, a score counts once and createKey is not retried", async (t) => {
  await admin.putBoard("sums", { operator: "sum" });
  const receipt = await new Client(await startLossyProxy(t, 2), key).submit("sums", "ana", 5, {
    id: undefined,
  });
  assert.deepEqual([receipt.status, receipt.standings.all.score], ["duplicate", 5]);
  await assert.rejects(new Client(await startLossyProxy(t, 1), key).createKey("reader", "once"), {
    code: "unreachable",
  });
  assert.equal((await collectAll(admin.keys())).filter(({ name }) => name === "once").length, 1);
});

test("errors contain the server's code, and never the key", async () => {
  await assert.rejects(admin.top("absent"), { name: "ToprankError", status: 404, code: "board_not_found" });
  await assert.rejects(admin.submitLive("absent", "ana", 1), { status: 404, code: "board_not_found" });
  await assert.rejects(admin.removeFriend("ana", ".."), { status: null, code: "invalid" });
  await assert.rejects(
    new Client(url, "hunter2\nx", { retries: 0 }).top("b"),
    ({ code, message }) => code === "invalid" && !message.includes("hunter2"),
  );
});

test("an oversized batch is split, and pagination returns every entry", async () => {
  await admin.putBoard("long");
  const scores = Array.from({ length: 10_005 }, (_, index) => ({
    board: "long",
    player: index,
    score: -index,
  }));
  scores[10_002].score = 0.5;
  const { accepted, rejected } = await admin.submitBatch(scores);
  assert.deepEqual([accepted, rejected.map(({ index }) => index)], [10_004, [10_002]]);
  const ranks = (await collectAll(admin.entries("long", { fromRank: 5 }))).map(({ rank }) => rank);
  assert.deepEqual(
    ranks,
    Array.from({ length: 10_000 }, (_, index) => index + 5),
  );
});

test("each call reaches its route", async () => {
  const player = "a/b ü";
  const getPlayers = ({ entries }) => entries.map((entry) => entry.player);
  await admin.putBoard("calls", { review_beyond: 100, tiebreakers: [{ name: "x" }, { name: "y" }] });
  const submitScore = (playerId, score) => admin.submit("calls", playerId, score, { tiebreakers: [1, 1] });
  const [, , { id }] = [
    await submitScore(player, 30),
    await submitScore("bo", 20),
    await submitScore("cy", 500),
  ];
  await admin.setProfile(player, { name: "Ana" });
  await admin.setFriends(player, ["cy"]);
  await admin.addFriend(player, "bo");
  await admin.removeFriend(player, "cy");
  assert.equal((await admin.profile(player)).name, "Ana");
  assert.deepEqual(await admin.profiles([player, "no profile"]), [{ player, name: "Ana" }]);
  assert.equal((await collectAll(admin.submissions("calls", { idPrefix: id, limit: 1 })))[0].player, "cy");
  assert.deepEqual(await collectAll(admin.friends(player)), ["bo"]);
  assert.deepEqual(getPlayers(await admin.amongFriends("calls", player)), [player, "bo"]);
  assert.deepEqual(getPlayers(await admin.around("calls", "bo", { radius: 0 })), ["bo"]);
  assert.equal((await admin.screen("calls", "bo")).me.rank, 2);
  assert.equal((await admin.rank("calls", 20, { tiebreakers: [1, 2] })).rank, 2);
  assert.equal((await collectAll(admin.entriesBetween("calls", { max: 25 }))).length, 1);
  assert.equal((await collectAll(admin.standings(player, { prefix: "cal" })))[0].board, "calls");
  assert.equal((await collectAll(admin.held("calls")))[0].id, id);
  assert.equal(await admin.voidMatching("calls", { max: 25, from: new Date(0), dryRun: true }), 1);
  assert.equal((await admin.exportPlayer(player)).profile.name, "Ana");
  await admin.erasePlayer(player);
  assert.deepEqual(getPlayers(await admin.top("calls")), ["bo"]);
});

test("approve checks preconditions, and a bulk void requires a filter and can be undone", async () => {
  await admin.putBoard("moderated", { review_beyond: 100 }, { confirm: true });
  await admin.submit("moderated", "ana", 5);
  for (const version of [1, 2]) await admin.submit("moderated", "bo", 200 * version, { id: "m", version });
  await assert.rejects(admin.approve("moderated", "bo", "m", { version: 1, status: "held" }), {
    code: "submission_changed",
  });
  assert.equal(
    (await admin.approve("moderated", "bo", "m", { version: 2, status: "held" })).status,
    "accepted",
  );
  for (const filter of [{}, { player: undefined, min: 1 }])
    await assert.rejects(admin.voidMatching("moderated", filter), { code: "invalid" });
  const { id, voided } = await admin.bulkVoid("moderated", { all: true });
  assert.deepEqual([voided, await admin.undoVoid("moderated", id)], [2, { restored: 2 }]);
  assert.equal((await admin.top("moderated")).total, 2);
});

test("a guest signs scores, and is resumed from storage", async (t) => {
  await admin.putBoard("open", { client_writes: true, operator: "sum" });
  const storedItems = new Map();
  const storage = {
    getItem: (name) => storedItems.get(name),
    setItem: (name, value) => storedItems.set(name, value),
  };
  const [first, second] = [createClient(t), createClient(t)];
  const { player } = await first.signInAsGuest({ name: "Zoë", storage });
  await first.submit("open", player, 1, { metadata: { note: "ü" } });
  assert.equal((await second.signInAsGuest({ storage })).player, player);
  assert.equal((await second.submitLive("open", player, 2)).standings.all.score, 3);
  for (const name of storedItems.keys()) storedItems.set(name, "trr_of-another-server");
  assert.notEqual((await second.signInAsGuest({ storage })).player, player);
});

test("an expired token is renewed once, for both calls and subscriptions", async (t) => {
  await admin.putBoard("renewed", { client_writes: true });
  const { token, secret } = await admin.openSession("ana", { ttlSeconds: 1 });
  let renewalCount = 0;
  const renew = () => (renewalCount++, admin.openSession("ana"));
  const [watcher, sender] = [
    createClient(t, token, { secret, renew }),
    createClient(t, token, { secret, renew }),
  ];
  const [subscription, expiredSubscription] = [
    subscribeTo(watcher, "renewed"),
    subscribeTo(createClient(t, token), "renewed"),
  ];
  await waitUntil(() => expiredSubscription.code, "token_expired");
  await Promise.all([sender.submit("renewed", "ana", 1), sender.submit("renewed", "ana", 2)]);
  await waitUntil(subscription.getPlayers, ["ana"]);
  assert.equal(renewalCount, 2);
});

test("a live page equals the HTTP page, including the order of shared ranks", async () => {
  await admin.putBoard("ties", { ties: "shared", operator: "latest" });
  // UTF-16 and UTF-8 sort the first two ids differently.
  const players = ["\u{1F600}", "\uFF5E", "a", "B", "é", "z"];
  const subscription = subscribeTo(admin, "ties", { limit: 5 });
  await waitUntil(subscription.getPlayers, []);
  for (const player of players.slice(0, 2)) await admin.submit("ties", player, 1, { at: new Date(0) });
  await waitUntil(subscription.getPlayers, [players[1], players[0]]);
  let seed = 7;
  const pickRandom = (list) => list[(seed = (seed * 48271) % 2147483647) % list.length];
  for (let second = 10; second < 22; second++) {
    const generateTimestamp = () => `2020-01-01T00:00:${second}${pickRandom(["", "", ".5", ".000001"])}Z`;
    const scoringPlayers = players.filter(() => pickRandom([true, true, false]));
    await admin.submitBatch(
      scoringPlayers.map((player) => ({
        board: "ties",
        player,
        score: pickRandom([1, 1, 2]),
        at: generateTimestamp(),
      })),
    );
    await waitUntil(() => subscription.page.entries, (await admin.top("ties", { limit: 5 })).entries);
  }
});

test("closing a subscription or deleting its board does not affect other subscriptions", async (t) => {
  let socketCount = 0;
  class CountingWebSocket extends WebSocket {
    number = ++socketCount;
  }
  const client = createClient(t, key, { WebSocket: CountingWebSocket });
  await Promise.all(["stays", "goes"].map((board) => admin.putBoard(board)));
  const [closedSubscription, openSubscription, deletedBoardSubscription] = ["stays", "stays", "goes"].map(
    (board) => subscribeTo(client, board),
  );
  await waitUntil(deletedBoardSubscription.getPlayers, []);
  closedSubscription.close();
  await admin.deleteBoard("goes");
  await admin.submit("stays", "ana", 1);
  await waitUntil(
    () => [openSubscription.getPlayers(), deletedBoardSubscription.code],
    [["ana"], "board_not_found"],
  );
  assert.deepEqual([closedSubscription.getPlayers(), socketCount], [[], 1]);
});

test("a socket that responds to pings stays open, and an unresponsive one is replaced", async (t) => {
  t.mock.timers.enable({ apis: ["setInterval"] });
  const messageTypes = [];
  class RecordingWebSocket extends WebSocket {
    constructor(address) {
      super(address);
      this.addEventListener("message", ({ data }) => messageTypes.push(parse(data).type));
    }
  }
  await admin.putBoard("quiet");
  const subscription = subscribeTo(createClient(t, key, { WebSocket: RecordingWebSocket }), "quiet");
  await waitUntil(subscription.getPlayers, []);
  for (const count of [3, 4]) {
    t.mock.timers.tick(15_000);
    await waitUntil(() => messageTypes.length, count);
  }
  t.mock.timers.tick(30_000);
  await waitUntil(() => messageTypes.filter((type) => type === "snapshot").length, 2);
  assert.deepEqual(messageTypes.slice(0, 4), ["authenticated", "snapshot", "pong", "pong"]);
});

test("a string is rejected where a list of ids is expected", async () => {
  await assert.rejects(admin.setFriends("ana", "bob"), { code: "invalid", detail: /must be an array/ });
  await assert.rejects(admin.lookup("laps", "ana"), { code: "invalid", detail: /must be an array/ });
});

const CLIENT_ERROR = { name: "ToprankError", status: null, code: "invalid" };

const CALLS_WITH_OPTIONS = {
  constructor: (options) => new Client(url, key, options),
  request: (options) => admin.request("GET", "/v1/boards", options),
  requestQuery: (query) => admin.request("GET", "/v1/boards/options/top", { query }),
  submit: (options) => admin.submit("options", "ana", 1, options),
  submitLive: (options) => admin.submitLive("options", "ana", 1, options),
  submitBatch: (options) => admin.submitBatch([], options),
  subscribe: (options) => admin.subscribe("options", options, () => {}).close(),
  top: (options) => admin.top("options", options),
  entries: (options) => collectAll(admin.entries("options", options)),
  entry: (options) => admin.entry("options", "ana", options),
  around: (options) => admin.around("options", "ana", options),
  amongFriends: (options) => admin.amongFriends("options", "ana", options),
  lookup: (options) => admin.lookup("options", ["ana"], options),
  range: (options) => admin.range("options", options),
  entriesBetween: (options) => collectAll(admin.entriesBetween("options", options)),
  rank: (options) => admin.rank("options", 1, options),
  screen: (options) => admin.screen("options", "ana", options),
  distribution: (options) => admin.distribution("options", options),
  standings: (options) => collectAll(admin.standings("ana", options)),
  periods: (options) => collectAll(admin.periods("options", options)),
  openSession: (options) => admin.openSession("ana", options),
  createGuest: (options) => admin.createGuest(options),
  signInAsGuest: (options) => new Client(url).signInAsGuest(options),
  createKey: (options) => admin.createKey("reader", "options", options),
};

for (const [name, call] of Object.entries(CALLS_WITH_OPTIONS)) {
  test(`${name} rejects options of the wrong type or with an unknown key`, async () => {
    await admin.putBoard("options");
    await admin.submit("options", "ana", 1);
    for (const options of [3, true, "daily", ["a"], new Map([["limit", 3]]), new Date(), () => {}])
      await assert.rejects(async () => call(options), { ...CLIENT_ERROR, detail: /must be an object/ });
    await assert.rejects(async () => call({ limt: 3 }), { code: "invalid", detail: /limt/ });
    await call(undefined);
  });
}

test("an argument that the call would overwrite or ignore is rejected", async () => {
  for (const call of [
    () => collectAll(admin.entries("options", { limit: 3 })),
    () => collectAll(admin.entriesBetween("options", { limit: 3 })),
    () => admin.rank("options", 1, { score: 2 }),
    () => admin.submit("options", "ana", 1, { player: "bo" }),
    () => admin.submitBatch({ board: "options", player: "ana", score: 1 }),
    () => admin.subscribe("options", { limit: 3 }).close(),
    () => admin.top("options", { segment: ["region:DE", "region:FR"] }),
    () => collectAll(admin.standings("ana", { prefix: {} })),
    () => admin.resumeGuest(undefined),
    () => admin.resumeGuest("token", "Ana"),
  ])
    await assert.rejects(async () => call(), CLIENT_ERROR, String(call));
});

test("request preserves the query string in its path", async () => {
  const page = await admin.request("GET", "/v1/boards/options/top?window=all", { query: { limit: 1 } });
  assert.equal(page.window, "all");
});

test("an invalid id is rejected before a request is sent", async () => {
  for (const id of [undefined, null, "", [], [".."], {}, NaN, true, 1.5, 2 ** 53]) {
    await assert.rejects(admin.removeFriend("ana", id), CLIENT_ERROR);
    await assert.rejects(admin.erasePlayer(id), CLIENT_ERROR);
  }
  for (const id of [0, 2n ** 53n]) assert.equal(await admin.isBanned(id), false);
});

test("an iterator resumes after a failed fetch", async (t) => {
  const entries = new Client(await startLossyProxy(t, 1), key, { retries: 0 }).entries("options");
  await assert.rejects(entries.next(), { code: "unreachable" });
  assert.equal((await collectAll(entries))[0]?.player, "ana");
});
