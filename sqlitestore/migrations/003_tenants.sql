-- Like the others, this migration can be run twice without harm. SQLite has no
-- ADD COLUMN IF NOT EXISTS, so what is new lies in tables of its own.
SAVEPOINT msgflux_003;

-- The optional fields of a message. One that has none of them has no row.
CREATE TABLE IF NOT EXISTS msgflux_attributes (
    seq    INTEGER PRIMARY KEY,
    tenant TEXT,
    due_at INTEGER, -- when it was first due
    ttl    INTEGER  -- microseconds from due_at until it expires
);
CREATE INDEX IF NOT EXISTS msgflux_attributes_expiry ON msgflux_attributes (seq, due_at, ttl) WHERE ttl IS NOT NULL;

-- Triggers make the row follow its message, whichever release promotes or purges that.
CREATE TRIGGER IF NOT EXISTS msgflux_attributes_move AFTER UPDATE OF seq ON msgflux_messages
BEGIN
    UPDATE msgflux_attributes SET seq = new.seq WHERE seq = old.seq;
END;

CREATE TRIGGER IF NOT EXISTS msgflux_attributes_remove AFTER DELETE ON msgflux_messages
BEGIN
    DELETE FROM msgflux_attributes WHERE seq = old.seq;
END;

-- The share in force for each consumer that has one.
--
-- What the store knows of a consumer's tenants is filed under an epoch. A consumer gets
-- a new epoch when it starts or stops being fair, which voids any number of rows at once.
CREATE TABLE IF NOT EXISTS msgflux_shares (
    consumer           INTEGER PRIMARY KEY,
    epoch              INTEGER NOT NULL,
    fair               INTEGER NOT NULL,
    concurrency        INTEGER NOT NULL,
    per_second         REAL    NOT NULL,
    burst              INTEGER NOT NULL,
    tenant_concurrency INTEGER NOT NULL,
    tenant_per_second  REAL    NOT NULL,
    tenant_burst       INTEGER NOT NULL,
    tokens             REAL    NOT NULL, -- in the consumer's bucket at the time tokens_at
    tokens_at          INTEGER NOT NULL, -- zero for a full bucket
    turns              INTEGER NOT NULL, -- the number of the latest turn
    review_from        TEXT              -- the first tenant whose wait is still that of an earlier rate
);

-- Past epochs whose rows purges have yet to remove.
CREATE TABLE IF NOT EXISTS msgflux_past_epochs (
    epoch    INTEGER PRIMARY KEY,
    consumer INTEGER NOT NULL
);

-- An index of msgflux_deliveries by tenant. For a fair consumer it has each delivery that
-- has a due time. For another with a share it has the leased ones, which limits count.
CREATE TABLE IF NOT EXISTS msgflux_queues (
    epoch  INTEGER NOT NULL,
    tenant TEXT    NOT NULL,
    route  INTEGER NOT NULL,
    due    INTEGER NOT NULL,
    seq    INTEGER NOT NULL,
    state  INTEGER NOT NULL,
    joins  INTEGER NOT NULL DEFAULT 0, -- 1 if it was leased in another's batch, so that no limit counts it
    PRIMARY KEY (epoch, tenant, route, due, seq, state)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS msgflux_queues_leased ON msgflux_queues (epoch, joins, due) WHERE state = 3;

-- A route has a row here while the backlog that it had before it was fair is being
-- sorted into msgflux_queues. The columns are those of msgflux_lineups.
CREATE TABLE IF NOT EXISTS msgflux_sortings (
    route INTEGER PRIMARY KEY,
    due   INTEGER NOT NULL,
    seq   INTEGER NOT NULL
);

-- One row for each tenant and route that has something in msgflux_queues.
CREATE TABLE IF NOT EXISTS msgflux_turns (
    epoch  INTEGER NOT NULL,
    tenant TEXT    NOT NULL,
    route  INTEGER NOT NULL,
    wake   INTEGER,          -- it has nothing to give before this time; NULL once a claim has woken it
    turn   INTEGER NOT NULL, -- the tenant's last turn; before its first, a negative number that rises with seq
    PRIMARY KEY (epoch, tenant, route)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS msgflux_turns_next ON msgflux_turns (epoch, route, wake, turn);

-- The last turn and the bucket of each tenant that was served lately.
CREATE TABLE IF NOT EXISTS msgflux_tenants (
    epoch      INTEGER NOT NULL,
    tenant     TEXT    NOT NULL,
    turn       INTEGER,
    tokens     REAL    NOT NULL,
    tokens_at  INTEGER NOT NULL,
    next_token INTEGER NOT NULL, -- when the bucket holds a whole token
    keep_until INTEGER NOT NULL,
    PRIMARY KEY (epoch, tenant)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS msgflux_tenants_kept ON msgflux_tenants (keep_until);

-- The hold on a whole consumer has epoch 0 and an empty tenant.
CREATE TABLE IF NOT EXISTS msgflux_holds (
    consumer    INTEGER NOT NULL,
    epoch       INTEGER NOT NULL,
    tenant      TEXT    NOT NULL,
    since       INTEGER NOT NULL,
    until       INTEGER NOT NULL,
    span        INTEGER NOT NULL, -- microseconds that a renewal lasts
    probe_seq   INTEGER,          -- the lease of the latest probe
    probe_token INTEGER,
    error       TEXT    NOT NULL,
    error_seq   INTEGER,          -- the message from which the error came
    PRIMARY KEY (consumer, epoch, tenant)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS msgflux_holds_until ON msgflux_holds (until);

-- A tenant's row in msgflux_turns comes with its first delivery and goes with its last.
CREATE TRIGGER IF NOT EXISTS msgflux_turns_add AFTER INSERT ON msgflux_queues
WHEN NOT EXISTS (
    SELECT 1 FROM msgflux_turns
    WHERE epoch = new.epoch AND tenant = new.tenant AND route = new.route AND coalesce(wake, 0) <= new.due)
BEGIN
    INSERT INTO msgflux_turns (epoch, tenant, route, wake, turn)
    VALUES (new.epoch, new.tenant, new.route,
        max(new.due,
            coalesce((SELECT next_token FROM msgflux_tenants WHERE epoch = new.epoch AND tenant = new.tenant), 0),
            coalesce((
                SELECT until FROM msgflux_holds
                WHERE consumer = (SELECT consumer FROM msgflux_routes WHERE id = new.route)
                    AND epoch = new.epoch AND tenant = new.tenant), 0)),
        coalesce((SELECT turn FROM msgflux_tenants WHERE epoch = new.epoch AND tenant = new.tenant), new.seq - (1 << 62)))
    ON CONFLICT DO UPDATE SET wake = excluded.wake WHERE excluded.wake < wake;
END;

CREATE TRIGGER IF NOT EXISTS msgflux_turns_remove AFTER DELETE ON msgflux_queues
WHEN NOT EXISTS (
    SELECT 1 FROM msgflux_queues INDEXED BY sqlite_autoindex_msgflux_queues_1
    WHERE epoch = old.epoch AND tenant = old.tenant AND route = old.route)
BEGIN
    DELETE FROM msgflux_turns WHERE epoch = old.epoch AND tenant = old.tenant AND route = old.route;
END;

-- The deliveries that do not expire with their messages, since they were replayed or backfilled.
CREATE TABLE IF NOT EXISTS msgflux_exemptions (
    seq      INTEGER NOT NULL,
    consumer INTEGER NOT NULL,
    PRIMARY KEY (seq, consumer)
) WITHOUT ROWID;

CREATE TRIGGER IF NOT EXISTS msgflux_exemptions_remove AFTER DELETE ON msgflux_attributes
WHEN old.ttl IS NOT NULL
BEGIN
    DELETE FROM msgflux_exemptions WHERE seq = old.seq;
END;

CREATE TABLE IF NOT EXISTS msgflux_debounces (
    consumer INTEGER PRIMARY KEY,
    quiet    INTEGER NOT NULL, -- microseconds
    max_wait INTEGER NOT NULL
);

-- Broadcast subscriptions are apart from msgflux_routes, or an older release would make
-- deliveries for them.
CREATE TABLE IF NOT EXISTS msgflux_broadcast_routes (
    type     TEXT    NOT NULL,
    consumer INTEGER NOT NULL,
    PRIMARY KEY (type, consumer)
) WITHOUT ROWID;

-- The log holds a copy of each message, since a purge may take the message itself sooner.
CREATE TABLE IF NOT EXISTS msgflux_broadcasts (
    seq          INTEGER PRIMARY KEY,
    stored_at    INTEGER NOT NULL,
    tenant       TEXT,
    due_at       INTEGER,
    ttl          INTEGER,
    id           TEXT    NOT NULL,
    type         TEXT    NOT NULL,
    key          TEXT,
    nonce        INTEGER NOT NULL,
    published_at INTEGER NOT NULL,
    encoding     INTEGER NOT NULL,
    headers      BLOB,
    payload      BLOB
);
CREATE INDEX IF NOT EXISTS msgflux_broadcasts_type ON msgflux_broadcasts (type);
CREATE INDEX IF NOT EXISTS msgflux_broadcasts_id ON msgflux_broadcasts (id);
CREATE INDEX IF NOT EXISTS msgflux_broadcasts_key ON msgflux_broadcasts (key) WHERE key IS NOT NULL;

-- The deliveries that an operator cancelled or erased while they were leased.
CREATE TABLE IF NOT EXISTS msgflux_cancellations (
    consumer INTEGER NOT NULL,
    seq      INTEGER NOT NULL,
    erased   INTEGER NOT NULL, -- 1 if the message is gone
    PRIMARY KEY (consumer, seq)
) WITHOUT ROWID;

-- How far some kinds of work have come. A row that is missing counts as zero.
--   errors      every dead letter whose last error has an id up to this is in msgflux_deaths
--   broadcasts  the seq of the last broadcast that was purged
--   backlog     the minute in which the backlog was last counted for msgflux_history
CREATE TABLE IF NOT EXISTS msgflux_watermarks (
    name  TEXT PRIMARY KEY,
    value INTEGER NOT NULL
) WITHOUT ROWID;

-- SQLite gives the highest id out again once its row has been deleted.
CREATE TRIGGER IF NOT EXISTS msgflux_watermarks_lower AFTER INSERT ON msgflux_errors
BEGIN
    UPDATE msgflux_watermarks SET value = new.id - 1 WHERE name = 'errors' AND value >= new.id;
END;

-- The causes of which each route has dead letters, and how many.
CREATE TABLE IF NOT EXISTS msgflux_causes (
    id     INTEGER PRIMARY KEY,
    route  INTEGER NOT NULL,
    cause  TEXT    NOT NULL,
    deaths INTEGER NOT NULL,
    UNIQUE (route, cause)
);
CREATE INDEX IF NOT EXISTS msgflux_causes_size ON msgflux_causes (route, deaths DESC, cause);

-- The dead letters that have a cause. The last error is repeated here, so that a search
-- of a million reads one table from end to end and looks nothing up.
CREATE TABLE IF NOT EXISTS msgflux_deaths (
    route INTEGER NOT NULL,
    seq   INTEGER NOT NULL,
    cause INTEGER NOT NULL,
    at    INTEGER NOT NULL,
    error TEXT    NOT NULL,
    PRIMARY KEY (route, seq)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS msgflux_deaths_cause ON msgflux_deaths (cause, seq, at);
CREATE INDEX IF NOT EXISTS msgflux_deaths_time ON msgflux_deaths (cause, at);

CREATE TRIGGER IF NOT EXISTS msgflux_causes_remove AFTER DELETE ON msgflux_deaths
BEGIN
    DELETE FROM msgflux_causes WHERE id = old.cause AND deaths = 1;
    UPDATE msgflux_causes SET deaths = deaths - 1 WHERE id = old.cause;
END;

-- These two see a dead letter go, whichever release replays or ends it. No statement that
-- claims a delivery, or completes it at the first try, sets off either of them.
CREATE TRIGGER IF NOT EXISTS msgflux_deaths_replay AFTER UPDATE OF failures ON msgflux_deliveries
WHEN old.state IN (4, 5)
BEGIN
    DELETE FROM msgflux_deaths WHERE route = old.route AND seq = old.seq;
    INSERT INTO msgflux_exemptions (seq, consumer)
    SELECT seq, old.consumer FROM msgflux_attributes WHERE seq = old.seq AND ttl IS NOT NULL
    ON CONFLICT DO NOTHING;
END;

CREATE TRIGGER IF NOT EXISTS msgflux_deaths_end AFTER INSERT ON msgflux_finished
WHEN new.state <> 'completed' AND new.state <> 'expired'
    AND EXISTS (SELECT 1 FROM msgflux_errors INDEXED BY msgflux_errors_delivery WHERE seq = new.seq AND consumer = new.consumer)
BEGIN
    DELETE FROM msgflux_deaths WHERE (route, seq) = (
        SELECT r.id, new.seq FROM msgflux_routes r
        WHERE r.consumer = new.consumer AND EXISTS (SELECT 1 FROM msgflux_deaths WHERE route = r.id AND seq = new.seq));
END;

-- Each consumer's figures by the minute and by the hour.
CREATE TABLE IF NOT EXISTS msgflux_history (
    consumer   INTEGER NOT NULL,
    step       INTEGER NOT NULL, -- microseconds
    start      INTEGER NOT NULL,
    completed  INTEGER NOT NULL DEFAULT 0,
    failed     INTEGER NOT NULL DEFAULT 0,
    dead       INTEGER NOT NULL DEFAULT 0,
    expired    INTEGER NOT NULL DEFAULT 0,
    dispatches INTEGER NOT NULL DEFAULT 0,
    waited     REAL    NOT NULL DEFAULT 0, -- seconds
    ran        REAL    NOT NULL DEFAULT 0,
    backlog    INTEGER,
    counted_at INTEGER,
    PRIMARY KEY (consumer, step, start)
) WITHOUT ROWID;

-- The due time of the latest occurrence of each periodic message.
CREATE TABLE IF NOT EXISTS msgflux_periodic_fires (
    name TEXT PRIMARY KEY,
    due  INTEGER NOT NULL
) WITHOUT ROWID;

RELEASE msgflux_003;
