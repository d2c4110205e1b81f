-- `body` columns hold one MessagePack value. Times are microseconds since 1970, UTC.
--
-- Every secondary index has a WHERE clause, even if it is always true, so that only queries that repeat the
-- clause can use the index. Otherwise, until it has statistics, PostgreSQL would scan that index to look up a
-- primary key.

CREATE TABLE boards (
    id bigint NOT NULL PRIMARY KEY,
    name text NOT NULL UNIQUE,
    body blob NOT NULL
) WITHOUT ROWID;

-- Partitions: one row for each shard of each board. In every table, `lane` is a partition id. A transaction
-- locks this row before it changes the partition's rows in any table.
-- `stamp` is the id of the last PostgreSQL transaction that wrote the row, and 0 in SQLite.
CREATE TABLE lanes (
    id bigint NOT NULL PRIMARY KEY,
    version bigint NOT NULL,
    position bigint NOT NULL,
    nonce bigint NOT NULL,
    has_metadata bigint NOT NULL,
    stamp bigint NOT NULL,
    written_at bigint NOT NULL
) WITHOUT ROWID;

CREATE TABLE feed (
    lane bigint NOT NULL,
    position bigint NOT NULL,
    body blob NOT NULL,
    PRIMARY KEY (lane, position)
);

CREATE TABLE periods (
    board bigint NOT NULL,
    id bigint NOT NULL,
    start_at bigint NOT NULL,
    end_at bigint NOT NULL,
    state bigint NOT NULL,
    revision bigint NOT NULL,
    backfilled bigint NOT NULL,
    PRIMARY KEY (board, id)
) WITHOUT ROWID;

CREATE INDEX open_periods ON periods (end_at) WHERE state = 0;

-- Submissions and standings. They share a table so that the rows that one submission writes are on one page,
-- which halves the number of pages that a commit dirties.
--   A submission has the period -1, its id, `at` and `status`.
--   A standing has its period, the id '' and `entered`.
CREATE TABLE player_rows (
    lane bigint NOT NULL,
    player text NOT NULL,
    period bigint NOT NULL,
    id text NOT NULL,
    at bigint,
    status bigint,
    entered bigint,
    body blob NOT NULL,
    PRIMARY KEY (lane, player, period, id)
) WITHOUT ROWID;

CREATE INDEX held_submissions ON player_rows (lane, at) WHERE status = 1;

-- `entered` is the partition's position when the standing was created, and never changes. This index is
-- therefore append-only, and costs one page write per commit instead of one per submission.
CREATE INDEX standings_by_period ON player_rows (lane, period, entered, player) WHERE entered IS NOT NULL;

CREATE TABLE segment_values (
    board bigint NOT NULL,
    period bigint NOT NULL,
    segment text NOT NULL,
    value text NOT NULL,
    ordinal bigint NOT NULL,
    PRIMARY KEY (board, period, segment, value)
) WITHOUT ROWID;

CREATE INDEX segment_values_by_ordinal ON segment_values (board, period, segment, ordinal) WHERE ordinal > 0;

CREATE TABLE profiles (
    player text NOT NULL PRIMARY KEY,
    name text,
    avatar text,
    metadata text
) WITHOUT ROWID;

CREATE TABLE friends (
    player text NOT NULL,
    friend text NOT NULL,
    PRIMARY KEY (player, friend)
) WITHOUT ROWID;

CREATE INDEX friends_by_friend ON friends (friend) WHERE friend <> '';

CREATE TABLE keys (
    id text NOT NULL PRIMARY KEY,
    body blob NOT NULL
) WITHOUT ROWID;

-- Changes that are too large for one transaction, with their progress.
CREATE TABLE jobs (
    id text NOT NULL PRIMARY KEY,
    touched_at bigint NOT NULL,
    body blob NOT NULL
) WITHOUT ROWID;

-- Rate limit states: a player's recent submission counts and refusals on one board.
CREATE TABLE gates (
    lane bigint NOT NULL,
    player text NOT NULL,
    body blob NOT NULL,
    PRIMARY KEY (lane, player)
) WITHOUT ROWID;

-- `ticket` is not 0 while a job is still applying the ban or unban to the boards.
CREATE TABLE bans (
    player text NOT NULL PRIMARY KEY,
    banned bigint NOT NULL,
    ticket bigint NOT NULL
) WITHOUT ROWID;

-- The time when a player was erased or a board deleted, so that older messages are rejected if redelivered.
-- For a player, `name` is a keyed hash of the player id.
CREATE TABLE tombstones (
    name text NOT NULL PRIMARY KEY,
    at bigint NOT NULL
) WITHOUT ROWID;

-- The webhook delivery of a closed period. `due_at` is -1 if no further attempt is scheduled.
CREATE TABLE deliveries (
    board bigint NOT NULL,
    period bigint NOT NULL,
    due_at bigint NOT NULL,
    body blob NOT NULL,
    PRIMARY KEY (board, period)
);

CREATE INDEX due_deliveries ON deliveries (due_at) WHERE due_at <> -1;

-- The player id and submission id are outside `body`, so that erasing a player can blank them.
CREATE TABLE audit (
    id text NOT NULL PRIMARY KEY,
    player text NOT NULL,
    submission text NOT NULL,
    body blob NOT NULL
) WITHOUT ROWID;

CREATE INDEX audit_by_player ON audit (player) WHERE player <> '';
