package pgstore

import (
	"cmp"
	"context"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// A purge has two sources of messages that may be ready to go: the finished table,
// and a slow walk over all messages. Each leaves the numbers that it finds in a
// setting of the transaction, for removeSQL, so that the whole is one round trip.

// takeFinishedSQL takes up to @limit deliveries out of the finished table, oldest
// first, that are past their consumer's retention. It returns how many, and the time
// of the last.
const takeFinishedSQL = `
	WITH entries AS MATERIALIZED (
		SELECT * FROM (
			SELECT f.*, sum(bit_count(f.mask::bit(64))) OVER (ORDER BY f.at, f.block, f.consumer ROWS UNBOUNDED PRECEDING)
				- bit_count(f.mask::bit(64)) AS before
			FROM {schema}.consumers c, LATERAL (
				SELECT ctid AS tid, * FROM {schema}.finished f
				WHERE f.consumer = c.id AND f.at BETWEEN @from::timestamptz AND {now} - greatest(@age::bigint, c.retention) * {us}
				ORDER BY f.at LIMIT @limit::int
			) f
		) oldest WHERE before < @limit::int
	), taken AS MATERIALIZED (
		SELECT e.*, lowest.* FROM entries e, LATERAL (
			SELECT bit_or(1::bigint << b) AS bits, count(*) AS n, string_agg((e.block + b)::text, ',') AS seqs FROM (
				SELECT b FROM generate_series(0, 63) b WHERE (e.mask >> b) & 1 = 1 ORDER BY b LIMIT @limit::int - e.before
			) lowest
		) lowest
	), gone AS (
		DELETE FROM {schema}.finished WHERE ctid = ANY (ARRAY(SELECT tid FROM taken))
	), rest AS (
		INSERT INTO {schema}.finished (consumer, at, block, mask) SELECT consumer, at, block, mask & ~bits FROM taken WHERE bits <> mask
		ON CONFLICT DO NOTHING
	)
	SELECT coalesce(sum(n), 0)::bigint, coalesce((extract(epoch FROM max(at)) * 1000000)::bigint, 0)
	FROM taken HAVING set_config('msgflux.purging', coalesce(string_agg(seqs, ','), ''), true) IS NOT NULL`

// walkSQL reads the walk's next page of messages, unless it is resting. Numbers rise
// with age, so the page ends at the first message that is too young.
const walkSQL = `
	WITH page AS MATERIALIZED (
		SELECT seq, bool_and(at <= {now} - @age::bigint * {us}) OVER (ORDER BY seq) AS old FROM (
			SELECT seq, at FROM {schema}.messages
			WHERE seq > (SELECT coalesce(max(seq), 0) FROM {schema}.purge_walk)
				AND NOT EXISTS (SELECT FROM {schema}.purge_walk WHERE rest_until > {now})
			ORDER BY seq LIMIT @limit::int
		) next
	)
	SELECT count(*), coalesce(max(seq), 0)
	FROM page WHERE old HAVING set_config('msgflux.purging', coalesce(string_agg(seq::text, ','), ''), true) IS NOT NULL`

// removeSQL removes those of the found messages that are finished and that none of
// their consumers wants kept.
const removeSQL = `
	WITH keeping AS MATERIALIZED (
		SELECT int8send(id) AS id, {now} - retention * {us} AS since FROM {schema}.consumers WHERE retention > @age::bigint
	), ready AS MATERIALIZED (
		SELECT m.tid FROM (SELECT DISTINCT unnest(string_to_array(current_setting('msgflux.purging'), ',')::bigint[]) AS seq) found, LATERAL (
			SELECT ctid AS tid FROM {schema}.messages m
			WHERE m.seq = found.seq AND m.at <= {now} - @age::bigint * {us}
				AND NOT EXISTS (
					SELECT FROM {schema}.deliveries d
					WHERE d.seq BETWEEN m.seq & -64 AND m.seq AND (d.mask >> (m.seq & 63)::int) & 1 = 1 OFFSET 0)
				AND NOT EXISTS (
					SELECT FROM keeping k WHERE m.at > k.since AND position(k.id IN m.consumers) > 0 OFFSET 0)
			FOR UPDATE SKIP LOCKED
		) m
	), gone AS (
		DELETE FROM {schema}.messages WHERE ctid = ANY (ARRAY(SELECT tid FROM ready)) RETURNING seq
	), history AS (
		DELETE FROM {schema}.history WHERE seq = ANY (ARRAY(SELECT seq FROM gone))
	), completions AS (
		DELETE FROM {schema}.tx_completions WHERE seq = ANY (ARRAY(SELECT seq FROM gone))
	)
	SELECT count(*) FROM gone`

// moveWalkSQL moves the walk past a page, or back to the start after the last, and
// reports whether it should go on at once. It does so while it finds something to
// remove, and through the messages that were there before the finished table.
// Otherwise it rests for a hundred times as long as the page took.
const moveWalkSQL = `
	WITH hurry AS MATERIALIZED (
		SELECT (
			SELECT m.seq FROM {schema}.messages m
			WHERE m.seq > (SELECT greatest(seq, @last::bigint) FROM {schema}.purge_walk) AND m.seq <= (SELECT hurry_to FROM {schema}.purge_walk)
			ORDER BY m.seq LIMIT 1
		) IS NOT NULL AS hurry
	), moved AS (
		INSERT INTO {schema}.purge_walk AS w (seq, hurry_to, rest_until) VALUES (0, 0, {now})
		ON CONFLICT (only_row) DO UPDATE SET (seq, hurry_to, rest_until) = (
			SELECT CASE WHEN hurry OR @full::boolean THEN greatest(w.seq, @last::bigint) ELSE 0 END,
				CASE WHEN hurry THEN w.hurry_to ELSE 0 END,
				CASE WHEN hurry OR @full::boolean AND @removed::boolean THEN {now} ELSE {now} + 100 * @took::bigint * {us} END
			FROM hurry)
		WHERE w.rest_until <= {now}
		RETURNING rest_until
	)
	SELECT count(*) > 0 AND @full::boolean FROM moved WHERE rest_until <= {now}`

// purgeCancelledSQL goes through the types that have cancelled schedules, stepping
// from one to the next in the index, since each has its own subscribers' retention.
const purgeCancelledSQL = `
	WITH RECURSIVE types AS (
		SELECT ''::text COLLATE "C" AS type
		UNION ALL
		SELECT next.type FROM types t, LATERAL (
			SELECT type FROM {schema}.messages m WHERE num_nulls(m.seq) = 1 AND m.cancelled AND m.type > t.type ORDER BY m.type LIMIT 1
		) next
	), gone AS (
		DELETE FROM {schema}.messages WHERE id = ANY (ARRAY(
			SELECT id FROM types t, LATERAL (
				SELECT id FROM {schema}.messages m
				WHERE num_nulls(m.seq) = 1 AND m.cancelled AND m.type = t.type AND m.at <= {now} - {us} * (
					SELECT greatest(@age::bigint, max(c.retention))
					FROM {schema}.subscriptions s JOIN {schema}.consumers c ON c.id = s.consumer WHERE s.type = t.type)
				ORDER BY m.at LIMIT @limit::int FOR UPDATE SKIP LOCKED
			) old LIMIT @limit::int))
		RETURNING 1
	)
	SELECT count(*) FROM gone`

// purgeRecordsSQL removes the store's own records that have served. It reports
// whether more may be left, and whether it ended the hold on a whole consumer. A mark
// outlives a short retention, since a publisher may still ask about it. The oldest marks
// are found through the primary key.
const purgeRecordsSQL = `
	WITH marks AS (
		DELETE FROM {schema}.tx_marks WHERE id = ANY (ARRAY(
			SELECT id FROM (SELECT id, at FROM {schema}.tx_marks WHERE id > 0 ORDER BY id LIMIT @limit::int FOR UPDATE SKIP LOCKED) oldest
			WHERE at <= {now} - @mark_age::bigint * {us}))
		RETURNING 1
	), rewinds AS (
		DELETE FROM {schema}.rewinds WHERE ctid = ANY (ARRAY(
			SELECT ctid FROM {schema}.rewinds
			WHERE consumer = ANY (ARRAY(SELECT id FROM {schema}.consumers) || {schedules}::bigint) AND at < {now} - interval '10 minutes'
			LIMIT @limit::int FOR UPDATE SKIP LOCKED))
		RETURNING 1
	), processes AS (
		DELETE FROM {schema}.processes WHERE ctid = ANY (ARRAY(SELECT ctid FROM {schema}.processes WHERE expires < {now} FOR UPDATE SKIP LOCKED))
	), terms AS (
		DELETE FROM {schema}.terms WHERE ctid = ANY (ARRAY(SELECT ctid FROM {schema}.terms WHERE expires < {now} FOR UPDATE SKIP LOCKED))
	), tenants AS (
		DELETE FROM {schema}.tenants WHERE ctid = ANY (ARRAY(
			SELECT ctid FROM {schema}.tenants
			WHERE types = '{}' AND place < (SELECT (extract(epoch FROM {now} - interval '10 minutes') * 1000000)::bigint)
			ORDER BY place LIMIT @limit::int FOR UPDATE SKIP LOCKED))
		RETURNING 1
	), holds AS (
		DELETE FROM {schema}.holds WHERE ctid = ANY (ARRAY(
			SELECT ctid FROM {schema}.holds WHERE until < (SELECT (extract(epoch FROM {now}) * 1000000)::bigint - @hold_life::bigint)
			ORDER BY until LIMIT @limit::int FOR UPDATE SKIP LOCKED))
		RETURNING of_tenant
	)
	SELECT @limit::int IN ((SELECT count(*) FROM marks), (SELECT count(*) FROM rewinds), (SELECT count(*) FROM tenants), (SELECT count(*) FROM holds)),
		EXISTS (SELECT FROM holds WHERE NOT of_tenant)`

// Purge implements [store.Store]. The cursor is a time in the finished table.
func (s *Store) Purge(ctx context.Context, req store.PurgeRequest) (res store.PurgeResult, err error) {
	age := micros(req.OlderThan)
	p := params{
		"age": age, "mark_age": max(age, micros(store.ReceiptLife)), "hold_life": micros(store.HoldLife),
		"limit": req.Limit, "from": time.UnixMicro(req.Cursor),
	}
	var taken int
	if res.Removed, err = s.remove(ctx, takeFinishedSQL, p, &taken, &res.Cursor); err != nil {
		return store.PurgeResult{}, err
	}
	if res.Cursor, res.More = max(res.Cursor, req.Cursor), taken == req.Limit; res.More {
		return res, nil
	}

	var cancelled int
	var reopened, moreBroadcasts, moreMarks bool
	var dead []uncaused
	t := s.begin(relaxed)
	into(t.add(purgeRecordsSQL, p), &res.More, &reopened)
	t.purgeBroadcasts(req.Limit, &moreBroadcasts)
	t.clearMarks(req.Limit, &moreMarks)
	t.findUncaused(req.Limit, &dead)
	p["limit"] = req.Limit - res.Removed
	into(t.add(purgeCancelledSQL, p), &cancelled)
	if err := t.commit(ctx, s.pool, "purge"); err != nil {
		return res, err
	}
	if reopened {
		// Routes that still show the hold only decline offers, so this needs no lock.
		if err := s.advanceRoutes(ctx, "purge"); err != nil {
			return res, err
		}
	}
	given, err := s.giveCauses(ctx, dead)
	if err != nil {
		return res, err
	}
	if res.Removed += cancelled; res.More || moreBroadcasts || moreMarks || given == req.Limit || res.Removed == req.Limit {
		res.More = true
		return res, nil
	}

	removed, more, err := s.walk(ctx, age, req.Limit-res.Removed)
	res.Removed, res.More = res.Removed+removed, more
	return res, err
}

// walk takes the slow walk over all messages one page further.
func (s *Store) walk(ctx context.Context, age int64, limit int) (removed int, more bool, err error) {
	var old int
	var last int64
	started := time.Now()
	removed, err = s.remove(ctx, walkSQL, params{"age": age, "limit": limit}, &old, &last)
	if err != nil {
		// Under a very old snapshot a page can run out of time. The walk must then
		// stay where it is and rest, or every purge would spend its time on that page.
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), 100*time.Millisecond)
		defer cancel()
		removed, old, last = 0, limit, 0
	}
	t := s.begin(relaxed)
	into(t.add(moveWalkSQL, params{"last": last, "full": old == limit, "removed": removed > 0, "took": micros(time.Since(started))}), &more)
	err = cmp.Or(err, t.commit(ctx, s.pool, "purge"))
	return removed, more, err
}

// remove runs a statement that finds messages, and then removes those that may go.
func (s *Store) remove(ctx context.Context, find string, p params, dest ...any) (removed int, err error) {
	t := s.begin(relaxed)
	t.lock("purge")
	into(t.add(find, p), dest...)
	into(t.add(removeSQL, p), &removed)
	err = t.commit(ctx, s.pool, "purge")
	return removed, err
}
