package pgstore

// The tenants that have a queue form a ring, ordered by when each may next go. One that
// is held or waits for a token has its place in the future, where no claim reads it.

// turnsSQL leases a fair consumer's runs from its tenants' queues.
//
// ring is the front of the ring: one tenant for each delivery that there is room for, one
// for each tenant that has leases and so may have to be passed over, and a few to spare.
// offers ranks them and finds the first run of each. It is read only as far as needed.
//
// A delivery's level is how many its tenant would have running with it. Its key has the
// level in the upper 32 bits, and in the lower its tenant's rank within a level. The claim
// takes the deliveries with the lowest keys, up to the key in cut. All those up to the level in
// sure are known to fit, so only the ones above it are given keys.
//
// walk finds the runs that may hold those. Each round reads on in the queue of every
// tenant that is below the ceiling, which is a level known to fill the claim. It reads
// twice as many runs as the round before, or enough for a little over an even part of the claim
// if that is more. Only a tenant's last run has a stride to go on with.
//
// With a @batch above 1, a tenant gives runs of one type only. Levels still count deliveries,
// and each running batch counts as a full one. The upper half of a key counts batches, and the
// lower half also has the delivery's place in its batch.
//
// Waiting runs of one block are leased as a single row, which is far less to write and to
// settle. Only for batches do tenants stay apart, since joinSQL goes by a row's tenant.
//
// A tenant that is passed over for long is moved up, so that the ring's front can follow.
//
// There is a row for each leased run, or one row with an empty mask if there is none.
// Every row also says whether tenants with nothing to give may have hidden others.
const turnsSQL = `
	WITH RECURSIVE gate AS MATERIALIZED (
		SELECT CASE WHEN current_setting('msgflux.missed')::boolean THEN 0 ELSE a.room END AS room, a.held, a.turn, a.front, running, s.*,
			a.room + (SELECT count(*) FROM jsonb_object_keys(running)) + 64 AS width
		FROM json_to_record(current_setting('msgflux.gate')::json) a(room bigint, held boolean, turn bigint, front bigint),
			CAST(current_setting('msgflux.running') AS jsonb) running,
			jsonb_to_record((SELECT coalesce(share, '{}') FROM {schema}.consumers WHERE id = @consumer::bigint))
				s(tenant_concurrency bigint, tenant_rate float8, tenant_capacity float8)
	), ring AS MATERIALIZED (
		SELECT tenant, turn, place, head, types, coalesce(((SELECT running FROM gate) -> {tenant_id}::text)::bigint, 0) AS running,
			least((SELECT tenant_capacity FROM gate), tokens + greatest({clock} - filled, 0) * (SELECT tenant_rate / 1e6 FROM gate)) AS tokens
		FROM {schema}.tenants t
		WHERE t.consumer = @consumer::bigint AND t.types <> '{}' AND t.types && @types::text[]
			AND t.place BETWEEN (SELECT front FROM gate) AND (SELECT turn FROM gate)
		ORDER BY t.place, t.turn LIMIT (SELECT CASE room WHEN 0 THEN 0 ELSE width END FROM gate)
	), offers AS MATERIALIZED (
		SELECT r.tenant, r.types, r.running, r.allowed, hold.tid AS hold, run.*
		FROM (
			SELECT *, least((SELECT room FROM gate), (SELECT tenant_concurrency FROM gate) - running, floor(tokens + 1e-9))::bigint AS allowed
			FROM ring WHERE running < (SELECT tenant_concurrency FROM gate) IS NOT false
			ORDER BY running, turn, place OFFSET 0
		) r
		LEFT JOIN LATERAL (
			SELECT ctid AS tid, until > {clock} AS early, EXISTS (
				SELECT FROM {schema}.deliveries d
				WHERE d.seq BETWEEN h.probe_seq & -64 AND h.probe_seq AND d.token = h.probe_token AND d.consumer + 0 = h.consumer
					AND (d.mask >> (h.probe_seq & 63)::int) & 1 = 1 AND d.due > {now} OFFSET 0
			) AND NOT EXISTS (SELECT FROM {schema}.tx_completions x WHERE x.seq = h.probe_seq AND x.consumer = h.consumer OFFSET 0) AS probe_is_out
			FROM {schema}.holds h WHERE h.consumer = @consumer::bigint AND h.of_tenant AND h.tenant = r.tenant LIMIT 1
		) hold ON true
		LEFT JOIN LATERAL (
			SELECT d.* FROM (SELECT unnest(r.types) AS type) known, LATERAL (
				SELECT ctid AS tid, type, due, seq, id, size, state, bit_count(mask::bit(64)) AS n FROM {schema}.deliveries d
				WHERE d.consumer = @consumer::bigint AND d.type = known.type AND d.tenant = r.tenant AND {sorted} AND d.due >= r.head
					AND (@with_keys::boolean OR d.key IS NULL)
				ORDER BY d.due, d.seq, d.id LIMIT CASE WHEN hold.tid IS NOT NULL OR (SELECT held FROM gate) THEN {probe_search} ELSE 1 END
			) d
			WHERE known.type = ANY (@types::text[]) AND r.allowed > 0 AND hold.early IS NOT true
			ORDER BY d.state = {failed} AND (hold.tid IS NOT NULL OR (SELECT held FROM gate)), d.due, d.seq, d.id LIMIT 1
		) run ON true
		WHERE hold.probe_is_out IS NOT true
	), chosen AS MATERIALIZED (
		SELECT *, running * @batch::bigint AS bottom,
			running * @batch::bigint + CASE WHEN hold IS NULL AND NOT (SELECT held FROM gate) THEN allowed * @batch::bigint ELSE 1 END AS top
		FROM (SELECT *, row_number() OVER () AS nth FROM offers) o WHERE tid IS NOT NULL LIMIT (SELECT room FROM gate)
	), even AS MATERIALIZED (
		SELECT (SELECT room FROM gate) * @batch::bigint * 9 / 8 / greatest(count(*), 1) AS part FROM chosen
	), walk AS (
		SELECT CASE @batch::bigint WHEN 1 THEN types ELSE ARRAY[type] END AS types,
			tenant, running, top, hold, tid, due, seq, id, size, bottom AS below, least(bottom + n, top) AS level,
			row_number() OVER (ORDER BY running DESC, nth) AS rank, 4::bigint AS stride,
			CASE WHEN (SELECT count(*) FROM chosen) = (SELECT room FROM gate) THEN (SELECT max(bottom) + @batch::bigint FROM chosen) END AS ceiling
		FROM chosen
		UNION ALL
		SELECT types, tenant, running, top, hold, tid, due, seq, id, size, below, level, rank, stride,
			least(ceiling, (min(level) FILTER (WHERE enough) OVER () + @batch::bigint - 1) / @batch::bigint * @batch::bigint)
		FROM (
			SELECT w.types, w.tenant, w.running, w.top, w.hold, run.tid, run.due, run.seq, run.id, run.size, w.rank, w.ceiling,
				run.level - run.n AS below, least(run.level, w.top) AS level, CASE run.nth WHEN w.stride THEN greatest(2 * w.stride,
					((SELECT part FROM even) + w.running * @batch::bigint - run.level) * w.stride / (run.level - w.level)) END AS stride,
				sum((least(run.level, w.top) + @batch::bigint - 1) / @batch::bigint
					- CASE run.nth WHEN 1 THEN w.running ELSE (run.level - run.n + @batch::bigint - 1) / @batch::bigint END
				) OVER (ORDER BY least(run.level, w.top)) >= (SELECT room FROM gate) AS enough
			FROM walk w, LATERAL (
				SELECT d.*, row_number() OVER queue AS nth, w.level + sum(d.n) OVER queue AS level
				FROM (SELECT unnest(w.types) AS type) known, LATERAL (
					SELECT ctid AS tid, due, seq, id, size, bit_count(mask::bit(64))::int AS n FROM {schema}.deliveries d
					WHERE d.consumer = @consumer::bigint AND d.type = known.type AND d.tenant = w.tenant AND {sorted}
						AND (d.due, d.seq, d.id) > (w.due, w.seq, w.id) AND (@with_keys::boolean OR d.key IS NULL)
					ORDER BY d.due, d.seq, d.id LIMIT w.stride
				) d
				WHERE known.type = ANY (@types::text[])
				WINDOW queue AS (ORDER BY d.due, d.seq, d.id ROWS UNBOUNDED PRECEDING)
				LIMIT w.stride
			) run
			WHERE w.stride IS NOT NULL AND w.level < least(w.top, w.ceiling) AND run.level - run.n < least(w.top, w.ceiling)
		) round
	), sure AS MATERIALIZED (
		SELECT CASE WHEN @batch::bigint = 1 AND sum((level - below) * size) < @max_bytes::bigint
			THEN (SELECT min(bottom) + ((SELECT room FROM gate) - 1) / count(*) FROM chosen) ELSE 0 END AS level
		FROM walk
	), lowest AS MATERIALIZED (
		SELECT (n / @batch::bigint + 1) << 32 | (rank * @batch::bigint + n % @batch::bigint) AS key, n % @batch::bigint = 0 AS leads, size
		FROM (
			SELECT generate_series(greatest(below, (SELECT level FROM sure)), least(level, (SELECT min(ceiling) FROM walk)) - 1) AS n, rank, size FROM walk
		) each
		ORDER BY key LIMIT (SELECT room * @batch::bigint FROM gate) - (
			SELECT coalesce(sum(least(w.level, sure.level) - w.below), 0)::bigint FROM walk w, sure WHERE w.below < sure.level)
	), dealt AS NOT MATERIALIZED (
		SELECT key, size FROM lowest
		WHERE @batch::bigint = 1 OR key < (SELECT key FROM lowest WHERE leads ORDER BY key OFFSET (SELECT room FROM gate) LIMIT 1) IS NOT false
	), cut AS MATERIALIZED (
		SELECT CASE WHEN count(*) = 0 THEN (SELECT level << 32 | 4294967295 FROM sure) WHEN sum(size) < @max_bytes::bigint THEN max(key) ELSE (
			SELECT max(key) FROM (SELECT key, sum(size) OVER (ORDER BY key) - size AS before FROM dealt) d WHERE before < @max_bytes::bigint
		) END AS key
		FROM dealt
	), picked AS MATERIALIZED (
		SELECT d.*, p.hold, p.below, p.rank, p.places, d.lapses + (d.state = {leased})::int AS new_lapses,
			d.state = {waiting} AND d.key IS NULL AS merges,
			CASE WHEN places = bit_count(d.mask::bit(64)) THEN d.mask ELSE (
				SELECT bit_or(1::bigint << b) FROM (
					SELECT b FROM generate_series(0, 63) b WHERE (d.mask >> b) & 1 = 1 ORDER BY b LIMIT places
				) lowest
			) END AS taken
		FROM (
				SELECT tid, hold, below, rank, least(level, (((SELECT key FROM cut) >> 32) - 1) * @batch::bigint
					+ least(greatest(((SELECT key FROM cut) & 4294967295) - rank * @batch::bigint + 1, 0), @batch::bigint)) - below AS places
				FROM walk OFFSET 0
			) p,
			LATERAL (
				SELECT ctid AS tid, seq, id, mask, due, since, size, lapses, state, type, key, tenant, expires FROM {schema}.deliveries d
				WHERE p.places > 0 AND d.ctid = p.tid OFFSET 0 FOR UPDATE SKIP LOCKED
			) d
		WHERE d.tid = p.tid
	), whole AS (
		UPDATE {schema}.deliveries
		SET state = {leased}, token = @token::bigint, due = {now} + @duration::bigint * {us}, lapses = lapses + (state = {leased})::int,
			permit = true, sorted = NULL
		WHERE ctid = ANY (ARRAY(SELECT tid FROM picked WHERE taken = mask AND NOT merges))
	), emptied AS (
		DELETE FROM {schema}.deliveries WHERE ctid = ANY (ARRAY(SELECT tid FROM picked WHERE taken = mask AND merges))
	), remainder AS (
		UPDATE {schema}.deliveries d SET mask = p.mask & ~p.taken, seq = (p.seq | 63) + 2 - position(B'1' IN p.taken::bit(64))
		FROM picked p WHERE p.taken <> p.mask AND d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
	), merged AS (
		INSERT INTO {schema}.deliveries (seq, mask, consumer, token, due, since, size, lapses, state, type, permit, expires, tenant, tenant_ids, tenant_masks)
		SELECT min(seq), bit_or(taken), @consumer::bigint, @token::bigint, {now} + @duration::bigint * {us}, since, max(size), new_lapses,
			{leased}, type, true, expires, apart, array_agg({tenant_id}), array_agg(taken)
		FROM (SELECT *, CASE WHEN @batch::bigint > 1 THEN tenant END AS apart FROM picked WHERE taken <> mask OR merges) p
		GROUP BY seq >> 6, since, new_lapses, type, expires, apart
	), probed AS (
		UPDATE {schema}.holds h SET probe_seq = (p.seq | 63) + 1 - position(B'1' IN p.taken::bit(64)), probe_token = @token::bigint
		FROM picked p WHERE h.ctid = p.hold AND p.hold IS NOT NULL
	), stale AS MATERIALIZED (
		SELECT tenant FROM (
			SELECT tenant, tid FROM offers LIMIT (SELECT max(nth) FROM chosen HAVING count(*) = (SELECT room FROM gate))
		) read WHERE tid IS NULL
	), moved_up AS MATERIALIZED (
		SELECT CASE WHEN count(*) = (SELECT width FROM gate) THEN max(place) ELSE (SELECT turn FROM gate) END AS place FROM ring
	), news AS (
		SELECT tenant, (sum(spent) + @batch::bigint - 1) / @batch::bigint AS spent, max(place) AS place,
			CASE WHEN sum(spent) > 0 THEN (SELECT turn FROM gate) + row_number() OVER (ORDER BY max(key)) END AS turn
		FROM (
			SELECT tenant, places::int AS spent, ((below + places - 1) / @batch::bigint) << 32 | rank AS key, NULL::bigint AS place FROM picked
			UNION ALL
			SELECT tenant, 0, NULL, NULL FROM stale
			UNION ALL
			SELECT tenant, 0, NULL, (SELECT place FROM moved_up) FROM ring WHERE running > 0 AND place < (SELECT place - 1000000 FROM moved_up)
		) changes GROUP BY tenant
	), summary AS MATERIALIZED (
		SELECT EXISTS (SELECT FROM stale) AND (SELECT count(*) FROM ring) = (SELECT width FROM gate) AS cut_short
		WHERE set_config('msgflux.tenants', (SELECT coalesce(json_agg(entry), '[]')::text FROM (
			SELECT array_agg(tenant)::text AS tenants, array_agg(turn)::text AS turns, spent, place FROM news GROUP BY spent, place
		) entry), true) IS NOT NULL
	)
	SELECT cut_short, coalesce(seq, 0), coalesce(taken, 0), coalesce(new_lapses, 0), coalesce(type, ''), coalesce(id, 0) < 0 AS out_of_turn,
		hold IS NOT NULL, coalesce((below + 1) << 32 | rank, 0), coalesce(places, 0), coalesce(places * size, 0),
		(extract(epoch FROM expires - {now}) * 1000000)::bigint, greatest((extract(epoch FROM {now} - due) * 1000000)::bigint, 0)
	FROM summary LEFT JOIN picked ON true`

func (t *transaction) leaseByTurn(c *claim, p params) {
	r := claimedRun{step: 1 << 32}
	var places, bytes int
	dest := []any{&c.gate.cutShort, &r.seq, &r.mask, &r.lapses, &r.typ, &r.outOfTurn, &r.probesTenant, &r.key, &places, &bytes, &r.expiresIn, &r.waited}
	each(t.add(turnsSQL, p), dest, func() { c.keep(r, c.total+places, c.bytes+bytes) })
	t.placeTenants(p)
}
