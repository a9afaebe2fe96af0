package pgstore

import (
	"context"
	"maps"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

// Lines of keys are moved by claims alone, under one lock for each consumer.
// Publishers only add runs in the arrived state, and outcomes only note the keys
// that they touched. So neither takes a lock on a key, and an application's long
// transaction holds nobody up.
//
// Only the first of a line is in a claimable state. The rest are outside the
// index that claims read, however many they are.

// keysWaitingSQL reports whether lines have changes to take in, or, for a claim
// that left keys alone, whether there are lines at all.
const keysWaitingSQL = `
	SELECT EXISTS (SELECT FROM {schema}.deliveries WHERE consumer = $1::bigint AND state = {arrived})
		OR EXISTS (SELECT FROM {schema}.touched_keys WHERE consumer = $1::bigint)
		OR NOT $2::boolean AND EXISTS (SELECT FROM {schema}.deliveries WHERE consumer = $1::bigint AND key IS NOT NULL)`

const isLatestOnly = `(SELECT key_order = {latest_only} FROM {schema}.consumers WHERE id = $1::bigint)`

// lineUpSQL puts the oldest arrivals in their lines. It takes whole blocks, since
// runs of different types interleave within one.
const lineUpSQL = `
	WITH taken AS (
		DELETE FROM {schema}.deliveries
		WHERE consumer = $1::bigint AND state = {arrived} AND seq <= (
			SELECT max(seq) | 63 FROM (
				SELECT seq FROM {schema}.deliveries WHERE consumer = $1::bigint AND state = {arrived} ORDER BY seq LIMIT 128
			) oldest)
		RETURNING seq, mask, due, since, size, type
	), arrivals AS MATERIALIZED (
		SELECT m.seq, m.key, t.due, t.since, t.size, t.type, row_number() OVER (PARTITION BY m.key ORDER BY m.seq) AS place
		FROM taken t
		JOIN {schema}.messages m ON m.seq BETWEEN t.seq AND t.seq | 63 AND (t.mask >> (m.seq & 63)::int) & 1 = 1
	), touched AS (
		INSERT INTO {schema}.touched_keys (consumer, keys)
		SELECT $1::bigint, array_agg(key) FROM arrivals WHERE place = 1 AND ` + isLatestOnly + ` HAVING count(*) > 0
	)
	INSERT INTO {schema}.deliveries (seq, mask, consumer, due, since, size, state, type, key)
	SELECT seq, 1::bigint << (seq & 63)::int, $1::bigint, due, since, size,
		CASE WHEN place > 1 OR EXISTS (
			SELECT FROM {schema}.deliveries d WHERE d.consumer = $1::bigint AND d.key = a.key AND d.state <= {queued} OFFSET 0
		) THEN {queued} ELSE {waiting} END,
		type, key
	FROM arrivals a`

// takeTouchedSQL starts a statement that has the keys to look at, if the
// condition that follows it holds.
const takeTouchedSQL = `
	WITH taken AS (DELETE FROM {schema}.touched_keys WHERE consumer = $1::bigint AND `

const touchedSQL = ` RETURNING keys), touched AS (SELECT DISTINCT unnest(keys) AS key FROM taken)`

// advanceSQL makes the next of a line claimable where nothing holds its key.
const advanceSQL = takeTouchedSQL + `NOT ` + isLatestOnly + touchedSQL + `,
	first AS MATERIALIZED (
		SELECT f.* FROM touched t, LATERAL (
			SELECT seq, id, state FROM {schema}.deliveries d
			WHERE d.consumer = $1::bigint AND d.key = t.key AND d.state <= {queued}
			ORDER BY d.state, d.seq LIMIT 1
		) f WHERE f.state = {queued}
	)
	UPDATE {schema}.deliveries d SET state = {waiting} FROM first p WHERE ` + sameRun

// collapseSQL is advanceSQL for LatestOnly, where lines are short. It first ends
// what a newer message replaces. The one that goes next takes over the earliest
// due time, so a key that keeps changing does not keep losing its turn.
const collapseSQL = takeTouchedSQL + isLatestOnly + touchedSQL + `,
	line AS (
		SELECT d.*, d.state <> {leased} AND d.seq < max(d.seq) OVER (PARTITION BY d.key, d.type) AS outdated
		FROM touched t, LATERAL (
			SELECT * FROM {schema}.deliveries d WHERE d.consumer = $1::bigint AND d.key = t.key OFFSET 0
		) d
	), judged AS MATERIALIZED (
		SELECT seq, id, outdated, min(due) FILTER (WHERE state IN ({waiting}, {failed}, {queued})) OVER whole AS due,
			NOT bool_or(state <= {dead_holding} AND NOT outdated) OVER whole
				AND seq = min(seq) FILTER (WHERE state = {queued} AND NOT outdated) OVER whole AS next
		FROM line WINDOW whole AS (PARTITION BY key)
	), replaced AS (
		DELETE FROM {schema}.deliveries d USING judged p WHERE p.outdated AND ` + sameRun + ` RETURNING d.seq, d.type
	), recorded AS (
		INSERT INTO {schema}.history (seq, consumer, type, ending) SELECT seq, $1::bigint, type, 'superseded' FROM replaced
		ON CONFLICT (seq, consumer) DO UPDATE SET ending = excluded.ending
	)
	UPDATE {schema}.deliveries d SET state = {waiting}, due = p.due FROM judged p WHERE p.next AND ` + sameRun

func (t *transaction) lockKeys(consumer string) { t.lock("keys\x00" + consumer) }

// moveLines queues the statements that bring a consumer's lines up to date.
func (t *transaction) moveLines(consumer string) {
	id := hash(consumer)
	t.lockKeys(consumer)
	t.add(lineUpSQL, id)
	t.add(advanceSQL, id)
	t.add(collapseSQL, id)
}

// setOrderSQL lets go of the keys that dead letters hold, if the order changes.
const setOrderSQL = `
	WITH changed AS (
		UPDATE {schema}.consumers SET key_order = $2::smallint WHERE id = $1::bigint AND key_order <> $2::smallint RETURNING id
	), freed AS (
		UPDATE {schema}.deliveries SET state = {dead}
		WHERE EXISTS (SELECT FROM changed) AND consumer = $1::bigint AND key IS NOT NULL AND state = {dead_holding}
		RETURNING key
	)
	INSERT INTO {schema}.touched_keys (consumer, keys) SELECT $1::bigint, array_agg(key) FROM freed HAVING count(*) > 0`

type keys struct{ *Store }

func (s keys) SetOrders(ctx context.Context, orders map[string]store.Order) error {
	if len(orders) == 0 {
		return nil
	}
	names := slices.Sorted(maps.Keys(orders))
	if _, err := s.addConsumers(ctx, names); err != nil {
		return err
	}
	return s.changeRoutes(ctx, "record key orders", func(t *transaction) {
		for _, name := range names {
			t.lockKeys(name)
			t.add(setOrderSQL, hash(name), int16(orders[name]))
		}
	})
}
