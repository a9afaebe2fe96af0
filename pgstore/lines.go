package pgstore

// Lines of keys are moved by claims alone, under one lock for each consumer.
// Publishers only add runs in the arrived state, and outcomes only note the keys
// that they touched. So neither takes a lock on a key, and an application's long
// transaction holds nobody up.
//
// Only the first of a line is in a claimable state. The rest are outside the
// index that claims read, however many they are.

// lines is what a claim learns about its consumer's lines.
type lines struct {
	unmoved bool // there are lines, and the claim left them alone
	lining  bool // a new order has yet to be applied to the backlog
	missed  bool // the claim met a message that has a key and is in no line
}

// linesSQL returns the first arrival and the first touch that are still to be taken
// in, and then unmoved and lining of [lines]. For a debounced consumer that is not paused it
// also returns the wait until a key goes quiet, or zero. That search starts where the transaction
// began, so that it covers what has come due since the claim looked.
const linesSQL = `
	SELECT (
			SELECT seq FROM {schema}.deliveries
			WHERE consumer = @consumer::bigint AND state = {arrived} AND seq >= (
				SELECT least(@from_seq::bigint, min(seq)) FROM {schema}.rewinds
				WHERE consumer = @consumer::bigint AND at >= @rewinds_from::timestamptz)
			ORDER BY seq LIMIT 1
		), (
			SELECT id FROM {schema}.touched_keys WHERE consumer = @consumer::bigint AND id >= @from_touch::bigint ORDER BY id LIMIT 1
		), NOT @with_keys::boolean AND (
			SELECT key FROM {schema}.deliveries WHERE consumer = @consumer::bigint AND key IS NOT NULL ORDER BY key LIMIT 1
		) IS NOT NULL,
		lining_from IS NOT NULL,
		CASE WHEN quiet IS NOT NULL AND NOT paused THEN (
			SELECT coalesce(min(greatest(extract(epoch FROM next.due - {now}) * 1000000, 1)), 0)::bigint
			FROM unnest(@types::text[]) wanted(type), LATERAL (
				SELECT due FROM {schema}.deliveries d
				WHERE d.consumer = @consumer::bigint AND d.type = wanted.type AND {unsorted}
					AND d.due BETWEEN transaction_timestamp() AND {now} + c.quiet * {us}
				ORDER BY d.due LIMIT 1
			) next
		) END
	FROM (SELECT) one LEFT JOIN {schema}.consumers c ON c.id = @consumer::bigint`

// lineUpSQL puts about a thousand of the oldest arrivals in their lines. It takes
// whole blocks, since runs of different types interleave within one. An arrival
// is debounced unless it has been tried before, which would have changed its due time or its lapses.
const lineUpSQL = `
	WITH oldest AS MATERIALIZED (
		SELECT seq, sum(bit_count(mask::bit(64))) OVER (ORDER BY seq ROWS UNBOUNDED PRECEDING) AS total FROM (
			SELECT seq, mask FROM {schema}.deliveries
			WHERE consumer = @consumer::bigint AND state = {arrived} AND seq >= (
				SELECT least(@from_seq::bigint, min(seq)) FROM {schema}.rewinds
				WHERE consumer = @consumer::bigint AND at >= @rewinds_from::timestamptz)
			ORDER BY seq LIMIT 256
		) runs
		WHERE (SELECT lining_from IS NULL FROM {schema}.consumers WHERE id = @consumer::bigint)
	), taken AS (
		DELETE FROM {schema}.deliveries
		WHERE consumer = @consumer::bigint AND state = {arrived}
			AND seq BETWEEN (SELECT min(seq) FROM oldest) AND (SELECT max(seq) | 63 FROM oldest WHERE total <= 1024)
		RETURNING seq, mask, due, since, size, lapses, type, expires
	), arrivals AS MATERIALIZED (
		SELECT m.seq, m.key, t.due, t.since, t.size, t.lapses, t.type, t.expires, row_number() OVER (PARTITION BY m.key ORDER BY m.seq) AS place
		FROM taken t, LATERAL (
			SELECT seq, key FROM {schema}.messages m
			WHERE m.seq BETWEEN t.seq AND t.seq | 63 AND (t.mask >> (m.seq & 63)::int) & 1 = 1 OFFSET 0
		) m
	), touched AS (
		INSERT INTO {schema}.touched_keys (consumer, keys)
		SELECT @consumer::bigint, array_agg(key) FROM arrivals
		WHERE place = 1 AND (SELECT key_order = {latest_only} FROM {schema}.consumers WHERE id = @consumer::bigint)
		HAVING count(*) > 0
	), lined AS (
		INSERT INTO {schema}.deliveries (seq, mask, consumer, due, since, size, lapses, state, type, key, expires, waits_since)
		SELECT seq, 1::bigint << (seq & 63)::int, @consumer::bigint, due, since, size, lapses,
			CASE WHEN place > 1 OR EXISTS (
					SELECT FROM {schema}.deliveries d WHERE d.consumer = @consumer::bigint AND d.key = a.key AND d.state <= {queued} OFFSET 0
				) THEN {queued}
				WHEN due > {now} THEN {failed}
				ELSE {waiting} END,
			type, key, expires, CASE WHEN due = since AND lapses = 0
				AND (SELECT key_order = {latest_only} AND quiet IS NOT NULL FROM {schema}.consumers WHERE id = @consumer::bigint) THEN since END
		FROM arrivals a
		RETURNING state, due
	)
	INSERT INTO {schema}.rewinds (consumer, at, due)
	SELECT @consumer::bigint, {now}, min(due) FROM lined WHERE state = {waiting} HAVING min(due) < {now} - {slack}`

// advanceSQL makes the next of each touched line claimable, where nothing holds its key.
// It also queues a claimable delivery that is not the first of its line. Code for schema
// version 1 leaves those when it gives back deliveries that were out of turn.
const advanceSQL = `
	WITH taken AS (
		DELETE FROM {schema}.touched_keys
		WHERE consumer = @consumer::bigint AND id >= @from_touch::bigint
			AND (SELECT key_order <> {latest_only} AND lining_from IS NULL FROM {schema}.consumers WHERE id = @consumer::bigint)
		RETURNING keys
	), front AS MATERIALIZED (
		SELECT f.*, row_number() OVER (PARTITION BY key ORDER BY state NOT IN ({leased}, {dead_holding}), state = {queued}, seq) = 1 AS first
		FROM (SELECT DISTINCT unnest(keys) AS key FROM taken) touched, LATERAL (
			(SELECT seq, id, state FROM {schema}.deliveries d
				WHERE d.consumer = @consumer::bigint AND d.key = touched.key AND d.state < {queued} ORDER BY d.state, d.seq)
			UNION ALL
			(SELECT seq, id, state FROM {schema}.deliveries d
				WHERE d.consumer = @consumer::bigint AND d.key = touched.key AND d.state = {queued} ORDER BY d.seq LIMIT 1)
		) f
	), advanced AS (
		UPDATE {schema}.deliveries d
		SET state = CASE WHEN NOT p.first THEN {queued} WHEN d.due > {now} THEN {failed} ELSE {waiting} END, sorted = NULL
		FROM front p
		WHERE CASE WHEN p.first THEN p.state = {queued} ELSE p.state IN ({waiting}, {failed}) END
			AND d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
		RETURNING d.due
	)
	INSERT INTO {schema}.rewinds (consumer, at, due)
	SELECT @consumer::bigint, {now}, min(due) FROM advanced HAVING min(due) < {now} - {slack}`

// collapseSQL is advanceSQL for LatestOnly, where lines are short. It first ends
// what a newer message replaces. The one that goes next takes over the earliest
// due time, so a key that keeps changing does not keep losing its turn.
//
// If it is debounced, it gets the time at which its key goes quiet instead, and each new message
// puts that off. Every debounced delivery takes over the earliest waits_since of its type.
const collapseSQL = `
	WITH taken AS (
		DELETE FROM {schema}.touched_keys
		WHERE consumer = @consumer::bigint AND id >= @from_touch::bigint
			AND (SELECT key_order = {latest_only} AND lining_from IS NULL FROM {schema}.consumers WHERE id = @consumer::bigint)
		RETURNING keys
	), debounce AS MATERIALIZED (
		SELECT quiet * {us} AS quiet, max_wait * {us} AS max_wait FROM {schema}.consumers WHERE id = @consumer::bigint
	), line AS (
		SELECT d.*, d.state <> {leased} AND d.seq < max(d.seq) FILTER (WHERE d.state <> {leased} OR NOT EXISTS (
				SELECT FROM {schema}.cancellations k WHERE k.consumer = d.consumer AND k.seq = d.seq AND k.erased OFFSET 0
			)) OVER of_type AS outdated,
			CASE WHEN d.waits_since IS NOT NULL AND d.state <> {leased} THEN min(d.waits_since) FILTER (WHERE d.state <> {leased}) OVER of_type END AS earliest
		FROM (SELECT DISTINCT unnest(keys) AS key FROM taken) touched, LATERAL (
			SELECT * FROM {schema}.deliveries d WHERE d.consumer = @consumer::bigint AND d.key = touched.key OFFSET 0
		) d
		WINDOW of_type AS (PARTITION BY d.key, d.type)
	), judged AS MATERIALIZED (
		SELECT seq, id, state, outdated, earliest, earliest < waits_since AS inherits,
			min(due) FILTER (WHERE state IN ({waiting}, {failed}, {queued})) OVER of_key AS due,
			CASE WHEN earliest IS NOT NULL THEN least(
				max(since) OVER of_key + (SELECT quiet FROM debounce), min(earliest) OVER of_key + (SELECT max_wait FROM debounce)) END AS quiet_at,
			row_number() OVER (
				PARTITION BY key ORDER BY outdated, state > {queued}, state NOT IN ({leased}, {dead_holding}), state = {queued}, seq
			) = 1 AS first
		FROM line WINDOW of_key AS (PARTITION BY key)
	), replaced AS (
		DELETE FROM {schema}.deliveries d USING judged p WHERE p.outdated AND d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
		RETURNING d.seq, d.mask, d.since, d.type
	), recorded AS (
		INSERT INTO {schema}.history (seq, consumer, type, ending) SELECT seq, @consumer::bigint, type, 'superseded' FROM replaced
		ON CONFLICT (seq, consumer) DO UPDATE SET ending = excluded.ending
	), finished AS (
		INSERT INTO {schema}.finished (consumer, at, block, mask)
		SELECT @consumer::bigint, since, seq & -64, bit_or(mask) FROM replaced GROUP BY since, seq & -64
		ON CONFLICT DO NOTHING
	), advanced AS (
		UPDATE {schema}.deliveries d
		SET state = CASE WHEN NOT p.first THEN {queued} WHEN p.due > {now} AND p.earliest IS NULL THEN {failed} ELSE {waiting} END,
			due = coalesce(CASE WHEN p.first THEN p.quiet_at END, p.due), waits_since = p.earliest, sorted = NULL
		FROM judged p
		WHERE NOT p.outdated
			AND (p.inherits OR CASE WHEN p.first THEN p.state = {queued} OR p.quiet_at IS NOT NULL ELSE p.state IN ({waiting}, {failed}) END)
			AND d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
		RETURNING d.state, d.due
	)
	INSERT INTO {schema}.rewinds (consumer, at, due)
	SELECT @consumer::bigint, {now}, min(due) FROM advanced WHERE state <> {queued} HAVING min(due) < {now} - {slack}`

// moveLines queues the statements that bring a consumer's lines up to date.
func (t *transaction) moveLines(consumer string, p params) {
	t.lockKeys(consumer)
	t.add(lineUpSQL, p)
	t.add(advanceSQL, p)
	t.add(collapseSQL, p)
}
