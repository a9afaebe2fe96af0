ALTER TABLE {schema}.messages
    ADD COLUMN tenant text COLLATE "C",
    ADD COLUMN ttl bigint,         -- in microseconds; null for ever
    ADD COLUMN due_at timestamptz; -- when it was first due, if it was scheduled or has a ttl

ALTER TABLE {schema}.deliveries
    -- The tenant of all the run's messages, once a claim has found that out.
    ADD COLUMN tenant text COLLATE "C",
    -- Where a claim has merged the runs of several tenants: the hash of each one's
    -- name, and which of the block's messages are that tenant's.
    ADD COLUMN tenant_ids bigint[],
    ADD COLUMN tenant_masks bigint[],
    -- The run is in its tenant's queue for as long as this equals due. So any
    -- statement that changes due also puts the run back among the unsorted ones.
    ADD COLUMN sorted timestamptz,
    -- True if the lease counts against the consumer's limits.
    ADD COLUMN permit boolean,
    -- When all the run's messages expire. Null if they never do, as after a replay.
    ADD COLUMN expires timestamptz,
    -- Set on a debounced delivery until its first lease: when the earliest message
    -- came that it stands for.
    ADD COLUMN waits_since timestamptz;

ALTER TABLE {schema}.consumers
    ADD COLUMN share jsonb, -- null without one
    -- Its debounce, in microseconds. Both are null without one.
    ADD COLUMN quiet bigint,
    ADD COLUMN max_wait bigint,
    -- True from when the consumer becomes fair until its tenants' queues are gone again.
    ADD COLUMN has_queues boolean NOT NULL DEFAULT false;

-- In the three tables below, a bigint that is a time is in microseconds since 1970.
--
-- Claims rewrite the rows of gates and tenants, each time under a higher version. The
-- live row is thus the last in its index, however many dead ones an old snapshot keeps.

-- One row for each consumer that has been claimed under a share or a hold.
CREATE TABLE {schema}.gates (
    consumer bigint,
    version  bigint,
    turn     bigint NOT NULL,   -- the latest that it gave out
    front    bigint NOT NULL,   -- no waiting tenant has an earlier place
    tokens   double precision,  -- in its bucket at the time filled; null for a full one
    filled   bigint,
    claims   bigint[] NOT NULL, -- the tokens of the claims that may still have leases
    PRIMARY KEY (consumer, version)
) WITH (toast_tuple_target = 8160, autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
ALTER TABLE {schema}.gates ALTER claims SET STORAGE EXTERNAL;

-- The tenants of fair consumers that have a queue, or lately had one.
CREATE TABLE {schema}.tenants (
    consumer bigint,
    version  bigint,
    -- A turn is numbered by its time, but always higher than the one before. This is the
    -- tenant's last. Until it has had one, this is negative and follows its first message.
    turn     bigint NOT NULL,
    place    bigint NOT NULL,  -- when it may next go; if it is idle, when its bucket is full
    tokens   double precision, -- as in gates
    filled   bigint,
    head     timestamptz,      -- no run in its queue is due earlier
    tenant   text COLLATE "C",
    types    text[] COLLATE "C" NOT NULL, -- of the runs in its queue; empty if it is idle
    PRIMARY KEY (tenant, consumer, version)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
CREATE INDEX tenants_ring ON {schema}.tenants (consumer, place, turn) WHERE types <> '{}';
CREATE INDEX tenants_idle ON {schema}.tenants (place) WHERE types = '{}';

CREATE TABLE {schema}.holds (
    consumer    bigint,
    since       bigint NOT NULL,
    until       bigint NOT NULL,
    span        bigint NOT NULL, -- how long it was last raised for
    probe_seq   bigint,          -- with probe_token, the lease of its latest probe
    probe_token bigint,
    of_tenant   boolean,
    tenant      text COLLATE "C", -- empty for a whole consumer
    error       text COLLATE "C" NOT NULL,
    PRIMARY KEY (consumer, of_tenant, tenant)
) WITH (vacuum_truncate = false);
CREATE INDEX holds_until ON {schema}.holds (until);

-- These are apart from subscriptions, where code for schema version 1 would make
-- deliveries for them.
CREATE TABLE {schema}.broadcast_subscriptions (
    type     text COLLATE "C",
    consumer bigint,
    PRIMARY KEY (type, consumer)
);

-- The log that broadcast consumers read. A row is a copy of its message, which may be
-- purged sooner.
CREATE TABLE {schema}.broadcasts (
    xid       xid8,   -- of the transaction that wrote it
    seq       bigint,
    published bigint NOT NULL,
    nonce     bigint NOT NULL,
    ttl       bigint,
    due_at    timestamptz,
    encoding  smallint NOT NULL,
    id        text COLLATE "C" NOT NULL,
    type      text COLLATE "C",
    key       text COLLATE "C",
    tenant    text COLLATE "C",
    headers   bytea,
    payload   bytea,
    PRIMARY KEY (xid, type, seq)
) WITH (toast_tuple_target = 8160, vacuum_truncate = false);
ALTER TABLE {schema}.broadcasts ALTER payload SET STORAGE EXTERNAL;
-- The expressions keep a search from matching both this index and the primary key.
CREATE INDEX broadcasts_in_order ON {schema}.broadcasts ((type || ''), (seq + 0));
CREATE INDEX broadcasts_id ON {schema}.broadcasts (id);
CREATE INDEX broadcasts_key ON {schema}.broadcasts (key, seq) WHERE key IS NOT NULL;

-- At most one row, which names the part of the log that a purge removes next.
CREATE TABLE {schema}.broadcast_purge (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    low      xid8 NOT NULL,        -- the rows of earlier transactions are gone
    high     xid8 NOT NULL,        -- all earlier transactions had ended by the time at
    at       timestamptz NOT NULL,
    database text NOT NULL         -- on which those numbers were taken
);

-- The view gains the column tenant.
CREATE OR REPLACE VIEW {schema}.overview AS
SELECT m.seq, m.id, m.type, m.key, c.name AS consumer, s.state,
       CASE WHEN s.state = 'completed' THEN coalesce(x.attempts, greatest(h.attempts, 1))
            ELSE coalesce(h.attempts, 0) END AS attempts,
       CASE s.state WHEN 'scheduled' THEN m.at WHEN 'failed' THEN d.due END AS due,
       pg_catalog.to_timestamp(m.published / 1e6) AS published_at,
       CASE WHEN m.encoding = 0 THEN pg_catalog.convert_from(m.payload, 'UTF8') END AS payload,
       h.errors, h.errors_at, m.tenant
FROM {schema}.messages m
LEFT JOIN LATERAL (
    SELECT c.id, c.name
    FROM pg_catalog.generate_series(1, pg_catalog.length(m.consumers), 8) i
    JOIN {schema}.consumers c ON pg_catalog.int8send(c.id) = pg_catalog.substr(m.consumers, i, 8)
) c ON true
LEFT JOIN LATERAL (
    SELECT d.state, d.due FROM {schema}.deliveries d
    WHERE d.seq BETWEEN m.seq & -64 AND m.seq AND d.consumer = c.id AND (d.mask >> (m.seq & 63)::int) & 1 = 1
    LIMIT 1
) d ON true
LEFT JOIN LATERAL (SELECT * FROM {schema}.history h WHERE h.seq = m.seq AND h.consumer = c.id LIMIT 1) h ON true
LEFT JOIN LATERAL (SELECT * FROM {schema}.tx_completions x WHERE x.seq = m.seq AND x.consumer = c.id LIMIT 1) x ON true
CROSS JOIN LATERAL (
    SELECT CASE
        WHEN m.cancelled THEN 'cancelled'
        WHEN m.seq IS NULL THEN 'scheduled'
        WHEN x.seq IS NOT NULL THEN 'completed'
        WHEN d.state IS NULL THEN coalesce(h.ending, 'completed')
        WHEN d.state = 1 THEN 'failed'
        WHEN d.state = 2 AND d.due > pg_catalog.statement_timestamp() THEN 'processing'
        WHEN d.state IN (3, 5) THEN 'dead'
        WHEN d.state = 4 THEN 'blocked'
        ELSE 'pending'
    END AS state
) s;

-- Whoever may use the messages table gets the same rights on the new tables. The
-- setting tells the block below which schema this is.
SELECT pg_catalog.set_config('msgflux.migrating', {messages}::oid::text, false);
DO $$
DECLARE
    messages pg_catalog.pg_class;
    command  text;
BEGIN
    SELECT * INTO messages FROM pg_catalog.pg_class WHERE oid = pg_catalog.current_setting('msgflux.migrating')::oid;
    FOR command IN
        SELECT pg_catalog.format('GRANT %s ON %s TO %s', granted.privilege_type, added.oid::regclass,
            CASE granted.grantee WHEN 0 THEN 'PUBLIC' ELSE granted.grantee::regrole::text END)
        FROM pg_catalog.pg_class added,
            pg_catalog.aclexplode(coalesce(messages.relacl, pg_catalog.acldefault('r', messages.relowner))) granted
        WHERE added.relnamespace = messages.relnamespace AND added.relname IN ('gates', 'tenants', 'holds', 'broadcast_subscriptions', 'broadcasts', 'broadcast_purge')
            AND granted.grantee <> added.relowner
    LOOP
        EXECUTE command;
    END LOOP;
END $$;
RESET msgflux.migrating;
