package pgstore

import (
	"context"

	"github.com/msgflux-go/msgflux/store"
)

// purgeSQL looks at one page of messages by number, which rises with age, and so
// needs no index on time. The pass ends at a page with nothing old on it.
const purgeSQL = `
	WITH page AS MATERIALIZED (
		SELECT ctid AS tid, seq, at <= {now} - $3::bigint * {us} AS old
		FROM {schema}.messages WHERE seq > $1::bigint ORDER BY seq LIMIT $2::int
	), gone AS (
		DELETE FROM {schema}.messages WHERE ctid = ANY (ARRAY(
			SELECT ctid FROM {schema}.messages WHERE ctid = ANY (ARRAY(
				SELECT tid FROM page p WHERE old AND NOT EXISTS (
					SELECT FROM {schema}.deliveries d
					WHERE d.seq BETWEEN p.seq & -64 AND p.seq AND (d.mask >> (p.seq & 63)::int) & 1 = 1 OFFSET 0)))
			FOR UPDATE SKIP LOCKED))
		RETURNING seq
	), history AS (
		DELETE FROM {schema}.history WHERE seq = ANY (ARRAY(SELECT seq FROM gone))
	), completions AS (
		DELETE FROM {schema}.tx_completions WHERE seq = ANY (ARRAY(SELECT seq FROM gone))
	)
	SELECT (SELECT count(*) FROM gone), coalesce(max(seq), $1::bigint), count(*) = $2::int AND bool_or(old) FROM page`

const purgeCancelledSQL = `
	WITH gone AS (
		DELETE FROM {schema}.messages WHERE id = ANY (ARRAY(
			SELECT id FROM {schema}.messages WHERE seq IS NULL AND cancelled AND at <= {now} - $2::bigint * {us}
			ORDER BY at LIMIT $1::int FOR UPDATE SKIP LOCKED))
		RETURNING 1
	)
	SELECT count(*) FROM gone`

// A mark outlives a short retention, since a publisher may still ask about it.
// The oldest are found through the primary key.
const purgeMarksSQL = `
	WITH gone AS (
		DELETE FROM {schema}.tx_marks WHERE id = ANY (ARRAY(
			SELECT id FROM (SELECT id, at FROM {schema}.tx_marks ORDER BY id LIMIT $1::int FOR UPDATE SKIP LOCKED) oldest
			WHERE at <= {now} - $2::bigint * {us}))
		RETURNING 1
	)
	SELECT count(*) FROM gone`

const purgeProcessesSQL = `
	DELETE FROM {schema}.processes WHERE ctid = ANY (ARRAY(
		SELECT ctid FROM {schema}.processes WHERE expires < {now} FOR UPDATE SKIP LOCKED))`

// Purge implements [store.Store].
func (s *Store) Purge(ctx context.Context, req store.PurgeRequest) (res store.PurgeResult, err error) {
	age := micros(req.OlderThan)
	t := s.begin(relaxed)
	into(t.add(purgeSQL, req.Cursor, req.Limit, age), &res.Removed, &res.Cursor, &res.More)
	if err := t.commit(ctx, s.pool, "purge"); err != nil || res.More {
		return res, err
	}

	var cancelled, marks int
	t = s.begin(relaxed)
	into(t.add(purgeCancelledSQL, req.Limit-res.Removed, age), &cancelled)
	into(t.add(purgeMarksSQL, req.Limit, max(age, micros(store.ReceiptLife))), &marks)
	t.add(purgeProcessesSQL)
	err = t.commit(ctx, s.pool, "purge")
	res.Removed += cancelled
	res.More = res.Removed == req.Limit || marks == req.Limit
	return res, err
}
