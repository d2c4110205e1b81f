/** A `number` if that is exact; otherwise a `bigint`, or a decimal string if the value has a fraction. */
export type Exact = number | bigint | string;
export type PlayerId = string | number | bigint;
export type Json = Record<string, unknown>;
export type Order = "desc" | "asc";
export type Role = "admin" | "server" | "reader";

// Responses, with the API's own field names. Times are RFC 3339 in UTC.

export interface Entry {
  rank: number;
  player: string;
  score: Exact;
  at: string;
  tiebreakers?: Exact[];
  segments?: Record<string, string>;
  metadata?: Json;
  name?: string;
  avatar?: string;
  /** Set by `amongFriends` and `lookup`, where `rank` is the rank among the listed players. */
  global_rank?: number;
  approximate?: boolean;
}
export interface Period {
  start: string | null;
  end: string | null;
  closed: boolean;
  revision?: number;
}
export interface Page {
  board: string;
  window: string;
  period: Period;
  segment?: string;
  total: number;
  matches?: number;
  next: string | null;
  previous: string | null;
  entries: Entry[];
}
export interface Screen {
  top: Page;
  me: Entry | null;
  around: Page;
  friends: Page | null;
}
export interface Distribution extends Pick<Page, "board" | "window" | "period" | "total"> {
  min: Exact | null;
  max: Exact | null;
  buckets: { min: Exact; max: Exact; count: number }[];
  percentiles: Record<string, Exact>;
}
export interface Standing {
  rank: number | null;
  score: Exact;
  total: number | null;
  changed: boolean;
  tiebreakers?: Exact[];
}
export interface Receipt {
  id: string;
  status: "accepted" | "duplicate" | "held" | "voided";
  standings: Record<string, Standing>;
  missed_windows?: string[];
}
export interface BatchReceipt {
  accepted: number;
  duplicates: number;
  held: number;
  voided?: number;
  rejected: { index: number; code: string; detail: string }[];
  missed: { index: number; windows: string[] }[];
}
export interface Submission extends Pick<Entry, "score" | "at" | "tiebreakers" | "segments" | "metadata"> {
  id: string;
  status: "accepted" | "held" | "voided";
  version: number | bigint;
  windows: string[];
  replaced_by?: number | bigint;
  earlier_versions?: Submission[];
}
/** Preconditions of `void` and `approve`: the submission's fields when the moderator read it. */
export interface SeenSubmission extends Partial<Pick<Submission, "version" | "status">> {
  replacedBy?: number | bigint;
}
export interface VoidOptions extends Bounds {
  from?: string | Date;
  to?: string | Date;
  player?: PlayerId;
  all?: boolean;
  dryRun?: boolean;
}
export interface Refusal {
  id: string;
  score: Exact;
  at: string;
  code: string;
  detail: string;
}
export interface Profile {
  name?: string | null;
  avatar?: string | null;
  metadata?: Json | null;
}
export interface Session {
  player: string;
  token: string;
  secret: string;
  expires_at: string;
}
export interface GuestSession extends Session {
  refresh_token: string;
}
export interface Key {
  id: string;
  role: Role;
  name: string;
  boards: string[] | null;
  created_at: string;
}
export interface AuditEntry {
  at: string;
  key_id: string;
  key_name: string;
  action: string;
  board?: string;
  player?: string;
  submission?: string;
  details?: Json;
}
export interface Board {
  name: string;
  title: string | null;
  operator: "best" | "sum" | "latest";
  order: Order;
  decimals: number;
  format: "number" | "time";
  tiebreakers: { name: string; order?: Order; decimals?: number }[];
  ties: "earliest" | "shared";
  windows: (string | { name: string; cron?: string; start?: string; end?: string; grace_seconds?: number })[];
  timezone: string;
  grace_seconds: number;
  keep_periods: number | null;
  segments: string[];
  max_per_minute: number | null;
  max_attempts: number | null;
  client_writes: boolean;
  public: boolean;
  shards: number;
  /** The next three fields are hidden from players, and `webhook` is visible only to admins. */
  min_score?: Exact | null;
  max_score?: Exact | null;
  review_beyond?: Exact | null;
  webhook?: { url: string; secret?: string } | null;
}

// Options

export interface View {
  window?: string;
  /** `current`, `previous`, or a date or time inside the period. */
  period?: string | Date;
  /** Such as `region:DE`. */
  segment?: string;
  revision?: number;
  approximate?: boolean;
}
export interface Paging {
  limit?: number;
  cursor?: string | null;
}
export interface Bounds {
  min?: Exact;
  max?: Exact;
}
export interface ScoreOptions {
  id?: string;
  tiebreakers?: Exact[];
  segments?: Record<string, string>;
  at?: string | Date;
  metadata?: Json;
  name?: string;
  windows?: string[];
  version?: number | bigint;
}
export interface Score extends ScoreOptions {
  board: string;
  player: PlayerId;
  score: Exact;
}
export type SubscribeOptions = Pick<View, "window" | "segment"> & {
  /** Called when the subscription has ended permanently. The default logs the error. */
  onError?: (error: ToprankError) => void;
  /** Called with true when pages start to arrive, and with false when the client starts to reconnect. */
  onConnection?: (live: boolean) => void;
  signal?: AbortSignal;
} & (
    | { view?: "top"; limit?: number }
    | { view: "around"; player: PlayerId; radius?: number }
    | { view: "friends"; player: PlayerId }
  );
export interface ClientOptions {
  /** A session's signing secret, when `key` is a player's token. */
  secret?: string;
  /** Fetches a new session when the token has expired. */
  renew?: () => Promise<Pick<Session, "token" | "secret">>;
  /** The maximum number of retries of a call; 4 by default. */
  retries?: number;
  /** The timeout of each attempt; 30 by default. */
  timeoutSeconds?: number;
  /** For a runtime with no global `WebSocket`, such as Node 20: pass the `ws` package's class. */
  WebSocket?: new (url: string) => unknown;
}
export interface GuestStorage {
  getItem(name: string): string | null | undefined;
  setItem(name: string, value: string): unknown;
}

export class ToprankError extends Error {
  constructor(status: number | null, code: string, detail: string, retryAfterSeconds?: number | null);
  /** The HTTP status, or null if there was no response. */
  status: number | null;
  code: string;
  detail: string;
  retryAfterSeconds: number | null;
}

/** `JSON.parse` that keeps every digit; see `Exact`. */
export function parse(text: string): any;
/** `JSON.stringify` that writes a `bigint` as a number. */
export function stringify(data: unknown): string;
/** A submission id that sorts by time. */
export function newId(): string;

export class Client {
  constructor(url: string | URL, key?: string | null, options?: ClientOptions);
  readonly url: string;
  /** Ends every subscription and closes the socket. */
  close(): void;
  /** Sends any request. A POST that may have reached the server is retried only if `repeatable` is true. */
  request(
    method: string,
    path: string,
    options?: { query?: Json; body?: unknown; repeatable?: boolean },
  ): Promise<any>;

  submit(board: string, player: PlayerId, score: Exact, options?: ScoreOptions): Promise<Receipt>;
  /** Like `submit`, but over the WebSocket. */
  submitLive(board: string, player: PlayerId, score: Exact, options?: ScoreOptions): Promise<Receipt>;
  /** Submits `scores` in order, split into as many requests as the batch limits require. */
  submitBatch(scores: Iterable<Score>, options?: { backfill?: boolean }): Promise<BatchReceipt>;

  /** Calls `onPage` with the complete page, first on subscribing and then after each change. */
  subscribe(board: string, options: SubscribeOptions, onPage: (page: Page) => void): { close(): void };
  top(board: string, query?: View & Paging & { fromRank?: number }): Promise<Page>;
  entries(board: string, query?: View & { fromRank?: number; pageSize?: number }): AsyncGenerator<Entry>;
  /** Fails with `not_ranked` for a player with no standing. */
  entry(
    board: string,
    player: PlayerId,
    view?: View,
  ): Promise<Entry & { total: number; top_percent: number }>;
  around(board: string, player: PlayerId, query?: View & { radius?: number }): Promise<Page>;
  amongFriends(board: string, player: PlayerId, view?: View): Promise<Page>;
  lookup(board: string, players: Iterable<PlayerId>, view?: View): Promise<Page>;
  range(board: string, query?: View & Paging & Bounds): Promise<Page>;
  entriesBetween(board: string, query?: View & Bounds): AsyncGenerator<Entry>;
  /** Returns the rank that `score` would have if it were submitted now. */
  rank(
    board: string,
    score: Exact,
    query?: View & { tiebreakers?: Exact[] },
  ): Promise<{ rank: number; total: number; approximate?: boolean }>;
  screen(
    board: string,
    player: PlayerId,
    query?: View & { limit?: number; radius?: number },
  ): Promise<Screen>;
  distribution(board: string, query?: View & { buckets?: number }): Promise<Distribution>;
  standings(
    player: PlayerId,
    query?: View & { prefix?: string },
  ): AsyncGenerator<Entry & Pick<Page, "board" | "window" | "period">>;
  history(board: string, player: PlayerId): AsyncGenerator<Submission>;
  /** The order is unspecified. Without `player`, the server scans the board's entire history. */
  submissions(
    board: string,
    query?: { player?: PlayerId; idPrefix?: string; limit?: number },
  ): AsyncGenerator<Submission & { player: string }>;
  /** Returns the player's most recent refused scores, newest first. */
  refusals(board: string, player: PlayerId): Promise<Refusal[]>;
  periods(board: string, query?: Pick<View, "window">): AsyncGenerator<Period>;

  profile(player: PlayerId): Promise<Profile & { player: string }>;
  /** Returns the profiles of `players`, omitting players that have no profile. */
  profiles(players: Iterable<PlayerId>): Promise<(Profile & { player: string })[]>;
  /** An omitted field keeps its value, and null clears a field. */
  setProfile(player: PlayerId, profile: Profile): Promise<Profile & { player: string }>;
  friends(player: PlayerId): AsyncGenerator<string>;
  setFriends(player: PlayerId, friends: Iterable<PlayerId>): Promise<void>;
  addFriend(player: PlayerId, friend: PlayerId): Promise<void>;
  removeFriend(player: PlayerId, friend: PlayerId): Promise<void>;

  openSession(player: PlayerId, options?: { ttlSeconds?: number }): Promise<Session>;
  createGuest(options?: { name?: string }): Promise<GuestSession>;
  resumeGuest(refreshToken: string, options?: { name?: string }): Promise<GuestSession>;
  /**
   * Resumes the guest saved in `storage` (`localStorage` by default) or creates one. Later calls
   * authenticate as that player.
   */
  signInAsGuest(options?: { name?: string; storage?: GuestStorage | null }): Promise<GuestSession>;
  keys(): AsyncGenerator<Key>;
  createKey(role: Role, name: string, options?: { boards?: string[] }): Promise<Key & { key: string }>;
  deleteKey(id: string): Promise<void>;

  boards(): AsyncGenerator<Board>;
  board(board: string): Promise<Board>;
  /** Omitted fields get their defaults. */
  putBoard(board: string, definition?: Partial<Board>, options?: { confirm?: boolean }): Promise<Board>;
  patchBoard(board: string, changes: Partial<Board>, options?: { confirm?: boolean }): Promise<Board>;
  deleteBoard(board: string): Promise<void>;

  void(board: string, player: PlayerId, id: string, seen?: SeenSubmission): Promise<Submission>;
  approve(board: string, player: PlayerId, id: string, seen?: SeenSubmission): Promise<Submission>;
  /** A dry run has no `id`. */
  bulkVoid(board: string, options: VoidOptions): Promise<{ voided: number; skipped?: number; id?: string }>;
  /** Like `bulkVoid`, but returns only the `voided` count. */
  voidMatching(board: string, options: VoidOptions): Promise<number>;
  undoVoid(board: string, id: string): Promise<{ restored: number; skipped?: number }>;
  held(board: string): AsyncGenerator<Submission & { player: string }>;
  ban(player: PlayerId): Promise<void>;
  unban(player: PlayerId): Promise<void>;
  isBanned(player: PlayerId): Promise<boolean>;
  bans(): AsyncGenerator<string>;
  exportPlayer(player: PlayerId): Promise<Json>;
  erasePlayer(player: PlayerId): Promise<void>;
  audit(): AsyncGenerator<AuditEntry>;
}
