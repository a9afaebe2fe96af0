-- The lowest schema version whose code may use this schema.
ALTER TABLE {schema}.migrations ADD COLUMN oldest integer NOT NULL DEFAULT 1;

ALTER TABLE {schema}.consumers
    ADD COLUMN retention bigint NOT NULL DEFAULT 0, -- in microseconds
    -- While a new order is being applied to the backlog, the numbers of the messages
    -- that have yet to be looked at. lining_from is 0 until they are known.
    ADD COLUMN lining_from bigint,
    ADD COLUMN lining_to bigint;

-- The message type that the name belongs to.
ALTER TABLE {schema}.periodic ADD COLUMN type text COLLATE "C";

-- What each running process asks for its consumers.
CREATE TABLE {schema}.terms (
    process   text COLLATE "C",
    consumer  bigint,
    key_order smallint NOT NULL,
    retention bigint NOT NULL,
    expires   timestamptz NOT NULL,
    PRIMARY KEY (process, consumer)
);

-- Deliveries that have ended and that no purge has looked at. Purges read this
-- table, so they never walk past messages that are still waiting or dead.
CREATE TABLE {schema}.finished (
    consumer bigint,
    at       timestamptz, -- when the messages were inserted or promoted
    block    bigint,
    mask     bigint,
    PRIMARY KEY (consumer, at, block, mask)
) WITH (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = false);

-- One row, for the slow walk over all messages that finds those which finished
-- without a row above, as they do under code for schema version 1.
CREATE TABLE {schema}.purge_walk (
    only_row   boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    seq        bigint NOT NULL,     -- the last message that it has looked at
    hurry_to   bigint NOT NULL,     -- it does not rest before this message
    rest_until timestamptz NOT NULL
);
INSERT INTO {schema}.purge_walk SELECT true, 0, coalesce(max(seq), 0), '-infinity' FROM {schema}.messages;

-- Each process remembers how far it has emptied a queue, and searches from there.
-- A statement that puts work further back says so here. Consumer 0 stands for the
-- queue of schedules.
CREATE TABLE {schema}.rewinds (
    consumer bigint,
    at       timestamptz, -- when this row was written
    id       uuid DEFAULT pg_catalog.gen_random_uuid(),
    due      timestamptz, -- of the earliest claimable run, or schedule
    seq      bigint,      -- of the earliest arrival
    PRIMARY KEY (consumer, at, id)
) WITH (vacuum_truncate = false);

-- The conditions of these indexes are spelled differently from those of version 1
-- on purpose. A statement then matches exactly one index, and no state of the
-- statistics can make the planner choose the other.
CREATE INDEX IF NOT EXISTS history_dead_by_consumer ON {schema}.history (consumer, seq) WHERE ending || '' = 'dead';
-- A schedule has no consumers until it is promoted. Meanwhile that column holds a
-- rising number, which orders the schedules of one instant.
CREATE INDEX IF NOT EXISTS messages_scheduled_by_type ON {schema}.messages (cancelled, type, at, consumers NULLS FIRST, published) WHERE num_nulls(seq) = 1;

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
        WHERE added.relnamespace = messages.relnamespace AND added.relname IN ('terms', 'finished', 'purge_walk', 'rewinds')
            AND granted.grantee <> added.relowner
    LOOP
        EXECUTE command;
    END LOOP;
END $$;
RESET msgflux.migrating;
