ALTER TABLE {schema}.history
    -- What a dead letter's last error has in common with others. It holds only while cause_at
    -- is the time of that error, since code for schema version 1 buries without a cause.
    ADD COLUMN cause text COLLATE "C",
    ADD COLUMN cause_at bigint;

-- The number of the message that the error came from.
ALTER TABLE {schema}.holds ADD COLUMN error_seq bigint;

-- The latest occurrence that was published.
ALTER TABLE {schema}.periodic ADD COLUMN fired timestamptz;

-- Deliveries that were running when an operator cancelled or erased them.
CREATE TABLE {schema}.cancellations (
    consumer bigint,
    seq      bigint,
    token    bigint NOT NULL, -- of the lease that it was running under
    erased   boolean NOT NULL,
    PRIMARY KEY (consumer, seq)
) WITH (vacuum_truncate = false);

-- What each consumer did in a minute or an hour. Its times are in seconds since 1970.
CREATE TABLE {schema}.figures (
    step       bigint, -- 60 or 3600
    start      bigint,
    completed  bigint NOT NULL DEFAULT 0,
    failed     bigint NOT NULL DEFAULT 0,
    dead       bigint NOT NULL DEFAULT 0,
    expired    bigint NOT NULL DEFAULT 0,
    dispatches bigint NOT NULL DEFAULT 0,
    waited     double precision NOT NULL DEFAULT 0, -- in seconds, summed over the dispatches
    ran        double precision NOT NULL DEFAULT 0,
    backlog    bigint NOT NULL DEFAULT 0,
    counted_at timestamptz, -- when the backlog was counted, if it was
    consumer   text COLLATE "C",
    PRIMARY KEY (step, start, consumer)
) WITH (fillfactor = 80, vacuum_truncate = false);

-- The process that adds a minute here is the one that counts the backlogs in it.
CREATE TABLE {schema}.counted_minutes (
    start bigint PRIMARY KEY
) WITH (vacuum_truncate = false);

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
        WHERE added.relnamespace = messages.relnamespace AND added.relname IN ('cancellations', 'figures', 'counted_minutes')
            AND granted.grantee <> added.relowner
    LOOP
        EXECUTE command;
    END LOOP;
END $$;
RESET msgflux.migrating;
