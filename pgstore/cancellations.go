package pgstore

import (
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

// A delivery that is cancelled or erased while it runs stays in its run, and so keeps its
// key and its place under a limit. It only gets a mark in the cancellations table, which
// is written and acted on under the lock on that run.
//
// A completion does not look for a mark, and neither does code for schema version 1. So a
// mark can outlast its lease. It then means nothing to Check, and a claim or a purge
// clears it away.

// endCancelledSQL takes the deliveries in msgflux.ending out of their runs, which must be
// locked, and removes their marks. An entry may give counts to record, and has no run if
// the delivery has ended already. An erased delivery leaves no record.
const endCancelledSQL = `
	WITH ending AS MATERIALIZED (
		SELECT * FROM json_to_recordset(current_setting('msgflux.ending')::json)
			e(seq bigint, consumer bigint, run_seq bigint, run_id bigint, erased boolean, attempts bigint, failures bigint)
	), runs AS MATERIALIZED (
		SELECT d.*, p.leaving
		FROM (SELECT run_seq, run_id, bit_or(1::bigint << (seq & 63)::int) AS leaving FROM ending GROUP BY run_seq, run_id) p, LATERAL (
			SELECT seq, id, mask, consumer, since, key FROM {schema}.deliveries d WHERE d.seq = p.run_seq AND d.id = p.run_id OFFSET 0
		) d
	), emptied AS (
		DELETE FROM {schema}.deliveries d USING runs p WHERE p.leaving = p.mask AND d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
	), shrunk AS (
		UPDATE {schema}.deliveries d SET mask = p.mask & ~p.leaving
		FROM runs p WHERE p.leaving <> p.mask AND d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
	), touched AS (
		INSERT INTO {schema}.touched_keys (consumer, keys) SELECT consumer, array_agg(DISTINCT key) FROM runs WHERE key IS NOT NULL GROUP BY consumer
	), cancelled AS MATERIALIZED (
		SELECT e.*, d.* FROM ending e, LATERAL (
			SELECT type, since FROM {schema}.deliveries d WHERE NOT e.erased AND d.seq = e.run_seq AND d.id = e.run_id OFFSET 0
		) d
	), finished AS (
		INSERT INTO {schema}.finished (consumer, at, block, mask) SELECT consumer, since, seq & -64, 1::bigint << (seq & 63)::int FROM cancelled
		ON CONFLICT DO NOTHING
	), recorded AS (
		INSERT INTO {schema}.history (seq, consumer, type, ending, attempts, failures)
		SELECT e.seq, e.consumer, e.type, 'cancelled', coalesce(e.attempts, h.attempts, 0), coalesce(e.failures, h.failures, 0)
		FROM cancelled e
		LEFT JOIN LATERAL (SELECT attempts, failures FROM {schema}.history h WHERE h.seq = e.seq AND h.consumer = e.consumer LIMIT 1) h ON true
		ON CONFLICT (seq, consumer) DO UPDATE SET ending = excluded.ending, attempts = excluded.attempts, failures = excluded.failures
	), history AS (
		DELETE FROM {schema}.history WHERE seq = ANY (ARRAY(SELECT seq FROM ending WHERE erased))
	), completions AS (
		DELETE FROM {schema}.tx_completions WHERE seq = ANY (ARRAY(SELECT seq FROM ending WHERE erased))
	)
	DELETE FROM {schema}.cancellations WHERE ctid = ANY (ARRAY(
		SELECT (SELECT ctid FROM {schema}.cancellations k WHERE k.consumer = e.consumer AND k.seq = e.seq) FROM ending e))`

// markedOutcomesSQL goes before settleSQL and takes the same groups. It leaves the marked
// deliveries to be ended, unless they are completed or kept, and returns their part of each group.
const markedOutcomesSQL = `
	WITH hit AS MATERIALIZED (
		SELECT g.n, k.seq, g.consumer, d.seq AS run_seq, d.id AS run_id, k.erased, g.attempts, g.failures
		FROM unnest(@blocks::bigint[], @tokens::bigint[], @consumers::bigint[], @masks::bigint[], @actions::int[],
				@attempts::bigint[], @failures::bigint[]) WITH ORDINALITY g(block, token, consumer, mask, action, attempts, failures, n),
			LATERAL (
				SELECT seq, erased FROM {schema}.cancellations k
				WHERE k.consumer = g.consumer AND k.seq BETWEEN g.block AND g.block + 63 AND (g.mask >> (k.seq & 63)::int) & 1 = 1
					AND NOT EXISTS (SELECT FROM {schema}.tx_completions x WHERE x.seq = k.seq AND x.consumer = k.consumer OFFSET 0)
				OFFSET 0
			) k,
			LATERAL (SELECT * FROM {schema}.deliveries d WHERE d.seq BETWEEN g.block AND k.seq OFFSET 0) d
		WHERE g.action NOT IN ({complete}, {keep}) AND d.token = g.token AND d.consumer = g.consumer AND (d.mask >> (k.seq & 63)::int) & 1 = 1
	)
	SELECT coalesce(array_agg(n), '{}'), coalesce(array_agg(seq), '{}') FROM hit
	HAVING set_config('msgflux.ending', coalesce(json_agg(hit), '[]')::text, true) IS NOT NULL`

// endMarked queues the ending of the marked deliveries among outcomes whose runs are locked.
// The groups of a renewal have no action.
func (t *transaction) endMarked(list []*group, p params) {
	mayEnd := func(g *group) bool { return g.action != 0 && g.action != store.Complete && g.action != store.Keep }
	if !slices.ContainsFunc(list, mayEnd) {
		return
	}
	var places, seqs []int64
	each(t.add(markedOutcomesSQL, p), []any{&places, &seqs}, func() {
		for i, n := range places {
			list[n-1].current |= bitOf(seqs[i])
		}
	})
	t.add(endCancelledSQL, nil)
}

// leftMarksSQL finds the marks of deliveries that are no longer leased, and leaves them to
// endCancelledSQL. It reports whether there may be more.
const leftMarksSQL = `
	WITH marks AS MATERIALIZED (
		SELECT k.*, d.tid AS run, d.seq AS run_seq, d.id AS run_id
		FROM (SELECT ctid AS tid, consumer, seq, erased FROM {schema}.cancellations ORDER BY consumer, seq OFFSET 0) k
		LEFT JOIN LATERAL (
			SELECT ctid AS tid, seq, id, state FROM {schema}.deliveries d
			WHERE d.seq BETWEEN k.seq & -64 AND k.seq AND d.consumer + 0 = k.consumer AND (d.mask >> (k.seq & 63)::int) & 1 = 1 LIMIT 1
		) d ON true
		WHERE d.state IS DISTINCT FROM {leased} LIMIT @limit::int
	), locked AS MATERIALIZED (
		SELECT seq, consumer, run_seq, run_id, erased FROM marks p
		WHERE p.run IS NOT DISTINCT FROM (SELECT ctid FROM {schema}.deliveries d WHERE d.ctid = p.run FOR UPDATE SKIP LOCKED)
			AND p.tid = (SELECT ctid FROM {schema}.cancellations k WHERE k.ctid = p.tid FOR UPDATE SKIP LOCKED)
	)
	SELECT count(*) = @limit::int FROM locked HAVING set_config('msgflux.ending', coalesce(json_agg(locked), '[]')::text, true) IS NOT NULL`

// clearMarks queues the removal of marks that have outlasted their leases.
func (t *transaction) clearMarks(limit int, more *bool) {
	into(t.add(leftMarksSQL, params{"limit": limit}), more)
	t.add(endCancelledSQL, nil)
}
