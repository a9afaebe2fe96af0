-- The function publish, and the functions that it is made of. All run with the rights of
-- their caller. No quoted body names the schema, so that any name will do and the schema
-- can be renamed. Their limits are the defaults of the Go package.

-- Returns an option that is a string of at most 255 bytes, or null if it is not given.
CREATE FUNCTION {schema}.publish_name(opts jsonb, name text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF jsonb_typeof(opts -> name) <> 'string' THEN
        RAISE invalid_parameter_value USING MESSAGE = format('msgflux: the option "%s" is a JSON %s, and must be a string', name, jsonb_typeof(opts -> name)),
            HINT = 'Cast the value to text.';
    ELSIF octet_length(convert_to(opts ->> name, 'UTF8')) > 255 THEN
        RAISE program_limit_exceeded USING MESSAGE = format('msgflux: the option "%s" is %s bytes long, above the limit of 255',
            name, octet_length(convert_to(opts ->> name, 'UTF8')));
    END IF;
    RETURN opts ->> name;
END $$;

-- Returns the stored form of the option headers.
CREATE FUNCTION {schema}.publish_headers(headers jsonb) RETURNS bytea LANGUAGE plpgsql STABLE AS $$
DECLARE
    space CONSTANT text := E'[ \\u00a0\\u1680\\u2000-\\u200a\\u2028\\u2029\\u202f\\u205f\\u3000]';
    header record;
    n      integer := 0;
    bytes  bigint := 0;
BEGIN
    IF jsonb_typeof(headers) <> 'object' THEN
        RAISE invalid_parameter_value USING MESSAGE = format('msgflux: the option "headers" is a JSON %s, and must be an object', jsonb_typeof(headers));
    END IF;
    FOR header IN SELECT key, to_json(left(key, 64)) AS shown, jsonb_typeof(value) AS kind, headers ->> key AS value FROM jsonb_each(headers) LOOP
        n := n + 1;
        bytes := bytes + octet_length(convert_to(header.key || header.value, 'UTF8'));
        IF header.kind <> 'string' THEN
            RAISE invalid_parameter_value USING MESSAGE = format('msgflux: the header %s is a JSON %s, and must be a string', header.shown, header.kind),
                HINT = 'Cast the value to text.';
        ELSIF octet_length(convert_to(header.key, 'UTF8')) > 255 THEN
            RAISE program_limit_exceeded USING MESSAGE = format('msgflux: the header name that starts with %s is above the limit of 255 bytes', header.shown);
        ELSIF header.key = '' OR header.key ~ (E'[\\u0001-\\u001f\\u007f-\\u009f]|^' || space || '|' || space || '$') THEN
            RAISE invalid_parameter_value USING MESSAGE = format(
                'msgflux: the header name %s is empty, contains a control character, or starts or ends with white space', header.shown);
        ELSIF n > 64 OR bytes > 16384 THEN
            RAISE program_limit_exceeded USING MESSAGE = format('msgflux: the header %s takes the message past 64 headers or 16384 bytes of them', header.shown);
        END IF;
    END LOOP;
    RETURN CASE WHEN n > 0 THEN convert_to(headers::text, 'UTF8') END;
END $$;

-- Returns the stored form of a payload.
CREATE FUNCTION {schema}.publish_payload(type text, payload jsonb) RETURNS bytea LANGUAGE plpgsql STABLE AS $$
DECLARE
    stored bytea := convert_to(payload::text, 'UTF8');
BEGIN
    IF payload IS NULL OR payload = 'null' THEN
        RAISE null_value_not_allowed USING MESSAGE = format('msgflux: the payload of %s is null', to_json(type));
    END IF;
    -- The spaces that PostgreSQL writes between values do not count. They are at most a third of the text.
    IF length(stored) BETWEEN 65537 AND 2 * 65536 THEN
        stored := convert_to(regexp_replace(payload::text, E'("(?:[^"\\\\]|\\\\.)*")| ', E'\\1', 'g'), 'UTF8');
    END IF;
    IF length(stored) > 65536 THEN
        RAISE program_limit_exceeded USING MESSAGE = format('msgflux: the payload of %s is %s bytes of JSON, above the limit of 65536', to_json(type), length(stored));
    END IF;
    RETURN stored;
END $$;

-- Returns the option at. Its form is fixed, so that no setting of the session changes its meaning.
CREATE FUNCTION {schema}.publish_time(given text) RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
DECLARE
    at timestamptz;
BEGIN
    BEGIN
        IF given ~ '^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}([.][0-9]+)?(Z|[+-][0-9]{2}(:[0-9]{2}){0,2})$' THEN
            at := given::timestamptz;
        END IF;
    EXCEPTION WHEN data_exception THEN
        at := NULL;
    END;
    IF (at >= '0001-01-01 00:00:00Z' AND at < '10000-01-01 00:00:00Z') IS NOT true THEN
        RAISE invalid_datetime_format USING MESSAGE = format(
            'msgflux: the option "at" is %s, and must be a time with a zone in the years 1 to 9999, such as "2031-05-17T09:30:00Z"', to_json(given));
    END IF;
    RETURN at;
END $$;

-- Returns the option ttl in microseconds.
CREATE FUNCTION {schema}.publish_ttl(given jsonb) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (CASE WHEN jsonb_typeof(given) = 'number' THEN given::numeric BETWEEN 0.001 AND 315360000 END) IS NOT true THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'msgflux: the option "ttl" is %s, and must be a number of seconds from 0.001 to 315360000', left(given::text, 64));
    END IF;
    RETURN trunc(given::numeric * 1000000);
END $$;

-- Returns a UUIDv7: milliseconds, the version, twelve bits of their fraction, and the random end of a UUIDv4.
CREATE FUNCTION {schema}.publish_id() RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    micros CONSTANT bigint := extract(epoch FROM clock_timestamp()) * 1000000;
BEGIN
    RETURN (lpad(to_hex(micros / 1000), 12, '0') || to_hex(7 * 4096 + micros % 1000 * 4096 / 1000) || right(gen_random_uuid()::text, 17))::uuid;
END $$;

-- Returns the channel on which a store listens. It is named by the 64-bit FNV-1a hash of
-- the schema's name, which is worked out in two halves so that nothing overflows.
CREATE FUNCTION {schema}.publish_channel(schema_name text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    bytes CONSTANT bytea := convert_to(schema_name, 'UTF8');
    high  bigint := 3421674724;
    low   bigint := 2216829733;
BEGIN
    FOR i IN 0 .. length(bytes) - 1 LOOP
        low := low # get_byte(bytes, i);
        high := (high * 435 + low * 256 + low * 435 / 4294967296) % 4294967296;
        low := low * 435 % 4294967296;
    END LOOP;
    RETURN 'msgflux_' || lpad(to_hex(high), 8, '0') || lpad(to_hex(low), 8, '0');
END $$;

-- Raises an error unless the message that holds an id is the one that is being published.
CREATE FUNCTION {schema}.publish_repeat(holder {schema}.messages, type text, key text, tenant text, payload jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    other text := CASE
        WHEN holder.type <> type THEN format('a %s, not a %s', holder.type, type)
        WHEN holder.cancelled THEN 'a cancelled schedule'
        WHEN holder.seq IS NULL THEN 'a waiting schedule'
        WHEN holder.key IS DISTINCT FROM key THEN format('a %s with another key', type)
        WHEN holder.tenant <> coalesce(tenant, '') THEN format('a %s of another tenant', type) END;
    same boolean;
BEGIN
    IF other IS NULL AND holder.encoding <> 0 THEN
        RAISE WARNING USING MESSAGE = format('msgflux: taking %s for a repeat without comparing payloads, '
            'since the stored one is compressed or was written by a codec', to_json(holder.id));
    ELSIF other IS NULL THEN
        BEGIN
            same := convert_from(holder.payload, 'UTF8')::jsonb = payload;
        EXCEPTION WHEN data_exception THEN
            same := false; -- it has something that jsonb cannot hold
        END;
        other := CASE WHEN same IS NOT true THEN format('a %s with another payload', type) END;
    END IF;
    IF other IS NOT NULL THEN
        RAISE unique_violation USING MESSAGE = format('msgflux: the id %s belongs to %s', to_json(holder.id), other);
    END IF;
END $$;

-- Does the work of publish, in the schema of the table home. It writes what an insert from Go
-- would. Times come from the clock, since the caller's statement may have begun long ago and
-- readers search from shortly before the present. The settings end with the call.
CREATE FUNCTION {schema}.publish_in(home regclass, type text, payload jsonb, opts jsonb) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_indexscan = on SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
DECLARE
    schema_name CONSTANT text := (pg_identify_object_as_address('pg_class'::regclass, home, 0)).object_names[1];
    notify CONSTANT text := lower(coalesce(nullif(current_setting('msgflux.notify', true), ''), 'on'));
    id text; key text; tenant text; headers bytea; stored bytea; due timestamptz; ttl bigint; nonce bigint := 0;
    unknown text; routes record; written record; holder record;
BEGIN
    PERFORM set_config('search_path', format('pg_catalog, %I, pg_temp', schema_name), true);
    IF to_regclass('messages') IS DISTINCT FROM home THEN
        RAISE insufficient_privilege USING MESSAGE = format('msgflux: cannot use the schema %s', to_json(schema_name)), HINT = 'The role needs USAGE on it.';
    ELSIF notify NOT IN ('on', 'off', 'true', 'false') THEN
        RAISE invalid_parameter_value USING MESSAGE = format('msgflux: the setting msgflux.notify is %s, and must be on or off', to_json(notify));
    ELSIF type IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'msgflux: the type is null';
    ELSIF octet_length(convert_to(type, 'UTF8')) > 255 THEN
        RAISE program_limit_exceeded USING MESSAGE = format('msgflux: the type that starts with %s is above the limit of 255 bytes', to_json(left(type, 64)));
    END IF;
    stored := publish_payload(type, payload);

    IF opts <> '{}' THEN
        IF jsonb_typeof(opts) <> 'object' THEN
            RAISE invalid_parameter_value USING MESSAGE = format('msgflux: opts is a JSON %s, and must be an object', jsonb_typeof(opts));
        END IF;
        unknown := jsonb_path_query_first(opts - '{id,key,tenant,headers,at,ttl}'::text[], '$.keyvalue().key') #>> '{}';
        IF unknown IS NOT NULL THEN
            RAISE invalid_parameter_value USING MESSAGE = format('msgflux: there is no option %s', to_json(left(unknown, 64))),
                HINT = 'The options are id, key, tenant, headers, at and ttl.';
        END IF;
        headers := CASE WHEN opts -> 'headers' <> 'null' THEN publish_headers(opts -> 'headers') END;
        opts := jsonb_strip_nulls(opts);
        id := publish_name(opts, 'id');
        key := nullif(publish_name(opts, 'key'), '');
        tenant := nullif(publish_name(opts, 'tenant'), '');
        due := CASE WHEN opts ? 'at' THEN publish_time(publish_name(opts, 'at')) END;
        ttl := CASE WHEN opts ? 'ttl' THEN publish_ttl(opts -> 'ttl') END;
    END IF;
    IF id = '' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'msgflux: the option "id" is empty';
    ELSIF id IS NULL THEN
        id := publish_id();
    ELSE
        nonce := hashtextextended(gen_random_uuid()::text, 0) | 1; -- random, and not zero
    END IF;

    SELECT string_agg(int8send(s.consumer), ''::bytea) FILTER (WHERE NOT s.broadcast) AS packed,
        array_agg(s.consumer) FILTER (WHERE NOT s.broadcast) AS consumers, array_agg(c.key_order <> {unordered}) FILTER (WHERE NOT s.broadcast) AS keyed,
        min(s.consumer) FILTER (WHERE s.broadcast) AS listener, array_agg(c.name) AS names
    INTO routes
    FROM (
        SELECT s.consumer, false AS broadcast FROM subscriptions s WHERE s.type = type
        UNION ALL
        SELECT s.consumer, true FROM broadcast_subscriptions s WHERE s.type = type
    ) s, LATERAL (SELECT c.name, c.key_order FROM consumers c WHERE c.id = s.consumer OFFSET 0) c;
    IF routes.names IS NULL THEN
        RAISE undefined_object USING MESSAGE = format('msgflux: no consumer is subscribed to the type %s', to_json(type)),
            HINT = 'Start a program with an at-least-once or broadcast consumer of it first. The command msgflux stats --json lists the types.';
    END IF;

    IF due IS NOT NULL THEN
        INSERT INTO messages AS m (id, type, key, tenant, headers, payload, encoding, published, nonce, at, consumers, ttl, due_at)
        VALUES (id, type, key, tenant, headers, stored, 0, extract(epoch FROM clock_timestamp()) * 1000000, nonce, due, int8send(nextval('blocks')), ttl, due)
        ON CONFLICT ON CONSTRAINT messages_pkey DO UPDATE SET
            type = excluded.type, key = excluded.key, tenant = excluded.tenant, headers = excluded.headers, payload = excluded.payload,
            encoding = 0, published = excluded.published, nonce = excluded.nonce, at = excluded.at, consumers = excluded.consumers,
            ttl = excluded.ttl, due_at = excluded.due_at, cancelled = false
        WHERE m.seq IS NULL AND (m.cancelled OR m.type = excluded.type);
        IF NOT FOUND THEN
            RAISE unique_violation USING MESSAGE = format('msgflux: the id %s belongs to a %s that this schedule cannot replace',
                to_json(id), (SELECT m.type FROM messages m WHERE m.id = id));
        ELSIF due < clock_timestamp() THEN
            INSERT INTO rewinds (consumer, at, due) VALUES ({schedules}, clock_timestamp(), due);
        END IF;
        RETURN id;
    END IF;

    LOOP
        INSERT INTO messages AS m (seq, at, published, nonce, encoding, id, type, key, tenant, consumers, headers, payload, ttl, due_at)
        SELECT nextval('blocks'), t.now, extract(epoch FROM t.now) * 1000000, nonce, 0, id, type, key, tenant, routes.packed, headers, stored,
            ttl, CASE WHEN ttl > 0 THEN t.now END
        FROM clock_timestamp() t(now)
        ON CONFLICT ON CONSTRAINT messages_pkey DO NOTHING
        RETURNING m.seq, m.at, m.published, m.due_at INTO written;
        EXIT WHEN FOUND;
        SELECT m AS message INTO holder FROM messages m WHERE m.id = id;
        IF FOUND THEN -- or else it has just been purged
            PERFORM publish_repeat(holder.message, type, key, tenant, payload);
            RETURN id;
        END IF;
    END LOOP;

    IF routes.consumers IS NOT NULL THEN
        INSERT INTO deliveries (seq, mask, consumer, size, state, type, due, since, expires)
        SELECT written.seq, 1, c.id, length(stored), CASE WHEN c.keyed AND key IS NOT NULL THEN {arrived} ELSE {waiting} END, type,
            written.at, written.at, written.at + ttl * {us}
        FROM unnest(routes.consumers, routes.keyed) c(id, keyed);
    ELSE
        INSERT INTO finished (consumer, at, block, mask) VALUES (routes.listener, written.at, written.seq, 1);
    END IF;
    IF routes.listener IS NOT NULL THEN
        INSERT INTO broadcasts (xid, seq, published, nonce, ttl, due_at, encoding, id, type, key, tenant, headers, payload)
        VALUES (pg_current_xact_id(), written.seq, written.published, nonce, ttl, written.due_at, 0, id, type, key, tenant, headers, stored);
    END IF;
    IF notify IN ('on', 'true') THEN
        PERFORM pg_notify(channel, name) FROM publish_channel(schema_name) channel, unnest(routes.names) name;
    END IF;
    RETURN id;
END $$;

-- This body is stored parsed, so it follows the schema to a new name.
CREATE FUNCTION {schema}.publish(type text, payload jsonb, opts jsonb DEFAULT '{}') RETURNS text LANGUAGE sql
RETURN {schema}.publish_in({messages}, type COLLATE "C", payload, opts);
