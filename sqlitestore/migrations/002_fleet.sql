-- Like the first migration, this one can be run twice without harm.
SAVEPOINT msgflux_002;

-- oldest is the lowest schema version whose code may use the file once that
-- migration has run. SQLite has no ADD COLUMN IF NOT EXISTS, so the table is made
-- anew. The inner query reads the column where it exists, and otherwise the 1.
CREATE TABLE msgflux_migrations_copy AS
    SELECT version, (SELECT oldest FROM msgflux_migrations m WHERE m.version = fallback.version) AS oldest
    FROM (SELECT version, 1 AS oldest FROM msgflux_migrations) fallback;
DROP TABLE msgflux_migrations;
CREATE TABLE msgflux_migrations (
    version INTEGER PRIMARY KEY,
    oldest  INTEGER NOT NULL DEFAULT 1
);
INSERT INTO msgflux_migrations (version, oldest) SELECT version, oldest FROM msgflux_migrations_copy;
DROP TABLE msgflux_migrations_copy;

-- What each running process asks for each of its consumers.
CREATE TABLE IF NOT EXISTS msgflux_declarations (
    process   TEXT    NOT NULL,
    consumer  INTEGER NOT NULL,
    ordering  INTEGER NOT NULL,
    retention INTEGER NOT NULL, -- microseconds
    until     INTEGER NOT NULL,
    PRIMARY KEY (process, consumer)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS msgflux_declarations_consumer ON msgflux_declarations (consumer);
CREATE INDEX IF NOT EXISTS msgflux_announcements_consumer ON msgflux_announcements (consumer, type, until);

-- The retention that is in force. It outlasts the declarations that set it.
CREATE TABLE IF NOT EXISTS msgflux_retentions (
    consumer  INTEGER PRIMARY KEY,
    retention INTEGER NOT NULL -- microseconds
);

-- The message type to which the name of a periodic message belongs.
CREATE TABLE IF NOT EXISTS msgflux_periodic_owners (
    name TEXT PRIMARY KEY,
    type TEXT NOT NULL
) WITHOUT ROWID;

-- A route has a row here while its backlog is being lined up for a new order. The
-- row says how far that work has come in the index msgflux_deliveries_due.
CREATE TABLE IF NOT EXISTS msgflux_lineups (
    route INTEGER PRIMARY KEY,
    due   INTEGER NOT NULL,
    seq   INTEGER NOT NULL
);

-- The messages that have no unfinished delivery, so that a purge meets no other.
-- Messages with the same consumers have the same retention, and lie together.
-- Triggers keep the table, so it is right whichever release writes to the file.
CREATE TABLE IF NOT EXISTS msgflux_purgeable (
    consumers TEXT    NOT NULL,
    stored_at INTEGER NOT NULL,
    seq       INTEGER NOT NULL,
    PRIMARY KEY (consumers, stored_at, seq)
) WITHOUT ROWID;

CREATE TRIGGER IF NOT EXISTS msgflux_purgeable_add AFTER DELETE ON msgflux_deliveries
WHEN NOT EXISTS (SELECT 1 FROM msgflux_deliveries WHERE seq = old.seq)
BEGIN
    INSERT OR IGNORE INTO msgflux_purgeable (consumers, stored_at, seq)
    SELECT consumers, stored_at, seq FROM msgflux_messages WHERE seq = old.seq;
END;

CREATE TRIGGER IF NOT EXISTS msgflux_purgeable_remove AFTER DELETE ON msgflux_messages
BEGIN
    DELETE FROM msgflux_purgeable WHERE consumers = old.consumers AND stored_at = old.stored_at AND seq = old.seq;
END;

-- One row. Messages up to this seq may have finished before the triggers existed.
-- Purges look through them once, a batch at a time, and lower the number to zero.
CREATE TABLE IF NOT EXISTS msgflux_backfill (
    id  INTEGER PRIMARY KEY CHECK (id = 1),
    seq INTEGER NOT NULL
);
INSERT OR IGNORE INTO msgflux_backfill (id, seq) SELECT 1, coalesce(max(seq), 0) FROM msgflux_messages;

CREATE INDEX IF NOT EXISTS msgflux_deliveries_dead_route ON msgflux_deliveries (route, seq, last_error, attempts, state)
    WHERE state IN (4, 5);
CREATE INDEX IF NOT EXISTS msgflux_schedules_cancelled_type ON msgflux_schedules (type, cancelled_at)
    WHERE cancelled_at IS NOT NULL;

RELEASE msgflux_002;
