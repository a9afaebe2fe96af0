-- Like the others, this migration can be run twice without harm. SQLite has no
-- ADD COLUMN IF NOT EXISTS, so what is new lies in tables of its own.
SAVEPOINT msgflux_003;

-- The optional fields of a message. One that has none of them has no row.
CREATE TABLE IF NOT EXISTS msgflux_attributes (
    seq    INTEGER PRIMARY KEY,
    tenant TEXT
);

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
    PRIMARY KEY (epoch, tenant, route, due, seq, state)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS msgflux_queues_leased ON msgflux_queues (epoch, due) WHERE state = 3;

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

RELEASE msgflux_003;
