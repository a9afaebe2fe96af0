-- Times are microseconds since 1970, UTC.

CREATE TABLE IF NOT EXISTS msgflux_migrations (
    version INTEGER PRIMARY KEY
);

-- One row: the last Seq that was given out.
CREATE TABLE IF NOT EXISTS msgflux_sequence (
    id   INTEGER PRIMARY KEY CHECK (id = 1),
    last INTEGER NOT NULL
);
INSERT OR IGNORE INTO msgflux_sequence (id, last) VALUES (1, 0);

-- Consumers and routes are never deleted, since history refers to them.
CREATE TABLE IF NOT EXISTS msgflux_consumers (
    id       INTEGER PRIMARY KEY,
    name     TEXT    NOT NULL UNIQUE,
    ordering INTEGER NOT NULL DEFAULT 0, -- 0 none, 1 ordered, 2 ordered past dead letters, 3 latest only
    paused   INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE IF NOT EXISTS msgflux_routes (
    id         INTEGER PRIMARY KEY,
    consumer   INTEGER NOT NULL,
    type       TEXT    NOT NULL,
    subscribed INTEGER NOT NULL DEFAULT 1,
    UNIQUE (type, consumer)
);

-- A schedule lies here too, under a negative seq until it is promoted, so that
-- one index keeps all ids unique.
CREATE TABLE IF NOT EXISTS msgflux_messages (
    seq          INTEGER PRIMARY KEY,
    stored_at    INTEGER NOT NULL,
    consumers    TEXT    NOT NULL, -- JSON array of those that got a delivery
    id           TEXT    NOT NULL UNIQUE,
    type         TEXT    NOT NULL,
    key          TEXT,
    nonce        INTEGER NOT NULL,
    published_at INTEGER NOT NULL,
    encoding     INTEGER NOT NULL,
    headers      BLOB,
    payload      BLOB
);
CREATE INDEX IF NOT EXISTS msgflux_messages_key ON msgflux_messages (key) WHERE key IS NOT NULL;

-- Unfinished deliveries only.
CREATE TABLE IF NOT EXISTS msgflux_deliveries (
    seq        INTEGER NOT NULL,
    consumer   INTEGER NOT NULL,
    route      INTEGER NOT NULL,
    state      INTEGER NOT NULL, -- 1 pending, 2 failed, 3 leased, 4 dead and first in line, 5 dead, 6 blocked
    due        INTEGER,          -- when it can be claimed, which for a lease is its end; NULL from state 4 up
    token      INTEGER,          -- set while leased
    attempts   INTEGER NOT NULL DEFAULT 0,
    failures   INTEGER NOT NULL DEFAULT 0,
    lapses     INTEGER NOT NULL DEFAULT 0,
    last_error INTEGER,
    ordering   INTEGER NOT NULL, -- the consumer's when the delivery was made; 0 without a key
    key        TEXT,             -- NULL unless ordering is set
    PRIMARY KEY (seq, consumer)
) WITHOUT ROWID;
-- The only index that a delivery without a line enters, unless it dies.
CREATE INDEX IF NOT EXISTS msgflux_deliveries_due ON msgflux_deliveries (route, due, seq, state);
CREATE INDEX IF NOT EXISTS msgflux_deliveries_line ON msgflux_deliveries (consumer, key, state, seq) WHERE key IS NOT NULL;
CREATE INDEX IF NOT EXISTS msgflux_deliveries_latest ON msgflux_deliveries (route, key, seq) WHERE ordering = 3;
CREATE INDEX IF NOT EXISTS msgflux_deliveries_dead ON msgflux_deliveries (seq, consumer, route, last_error, attempts, state)
    WHERE state IN (4, 5);

-- Finished deliveries, except those that completed at the first try.
CREATE TABLE IF NOT EXISTS msgflux_finished (
    seq      INTEGER NOT NULL,
    consumer INTEGER NOT NULL,
    state    TEXT    NOT NULL,
    attempts INTEGER NOT NULL,
    PRIMARY KEY (seq, consumer)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS msgflux_errors (
    id       INTEGER PRIMARY KEY,
    seq      INTEGER NOT NULL,
    consumer INTEGER NOT NULL,
    at       INTEGER NOT NULL,
    error    TEXT    NOT NULL
);
CREATE INDEX IF NOT EXISTS msgflux_errors_delivery ON msgflux_errors (seq, consumer);

-- Waiting schedules have a due time, cancelled ones have none.
CREATE TABLE IF NOT EXISTS msgflux_schedules (
    id           TEXT PRIMARY KEY,
    type         TEXT    NOT NULL,
    seq          INTEGER NOT NULL, -- keeps those that are due together in their order
    due          INTEGER,
    cancelled_at INTEGER
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS msgflux_schedules_due ON msgflux_schedules (due, id, type) WHERE due IS NOT NULL;
CREATE INDEX IF NOT EXISTS msgflux_schedules_type ON msgflux_schedules (type, due, seq) WHERE due IS NOT NULL;
CREATE INDEX IF NOT EXISTS msgflux_schedules_cancelled ON msgflux_schedules (cancelled_at) WHERE cancelled_at IS NOT NULL;

CREATE TABLE IF NOT EXISTS msgflux_periodic (
    name TEXT PRIMARY KEY,
    spec TEXT    NOT NULL,
    mark INTEGER NOT NULL
) WITHOUT ROWID;

-- One row for each insert in an application's transaction: it exists if that
-- insert was committed.
CREATE TABLE IF NOT EXISTS msgflux_receipts (
    at     INTEGER NOT NULL,
    issuer INTEGER NOT NULL,
    number INTEGER NOT NULL,
    PRIMARY KEY (at, issuer, number)
) WITHOUT ROWID;

-- Listeners look for ticks above the highest that they have seen.
CREATE TABLE IF NOT EXISTS msgflux_wakeups (
    consumer TEXT PRIMARY KEY,
    tick     INTEGER NOT NULL
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS msgflux_announcements (
    process  TEXT    NOT NULL,
    consumer TEXT    NOT NULL,
    type     TEXT    NOT NULL,
    until    INTEGER NOT NULL,
    PRIMARY KEY (process, consumer, type)
) WITHOUT ROWID;
