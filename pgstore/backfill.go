package pgstore

import (
	"context"
	"math"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// retainedSQL returns the highest number of a message, and about how many messages there are.
const retainedSQL = `
	SELECT (SELECT coalesce(max(seq), 0) FROM {schema}.messages), CASE WHEN count(*) < {exact_up_to} THEN count(*)
		ELSE greatest(count(*), (SELECT reltuples::bigint FROM pg_catalog.pg_class WHERE oid = {messages})) END
	FROM (SELECT FROM {schema}.messages WHERE seq IS NOT NULL ORDER BY seq LIMIT {exact_up_to}) m`

// backfillSQL gives out one page of messages, as an insert would.
//
// It rewrites each message that it gives, even one that already names the consumer. A purge
// that has found the message finished then misses it, since it deletes the row that it saw.
// A message that a purge or an erase got to first is not given.
//
// A search within a key compares rows, so that only the index on keys can serve it. It has no
// equality on the key, or it would start from the key's first message.
//
// It returns how many messages it looked at and queued, the last of the page, and whether more follow.
const backfillSQL = `
	WITH page AS MATERIALIZED (
		SELECT ctid AS tid, seq, type, key, published FROM {schema}.messages
		WHERE seq > @after::bigint AND seq <= @last::bigint ORDER BY seq LIMIT @limit::int
	), rules AS MATERIALIZED (
		SELECT key_order, ARRAY(SELECT type FROM {schema}.subscriptions WHERE consumer = @consumer::bigint AND @type::text IN ('', type)) AS types
		FROM {schema}.consumers WHERE id = @consumer::bigint AND name = @name::text
	), blocks AS MATERIALIZED (
		SELECT seq & -64 AS block, array_agg(seq) AS seqs, array_agg(tid) AS tids FROM page p
		WHERE p.type = ANY ((SELECT types FROM rules)::text[]) AND p.published >= @since::bigint AND p.published < @until::bigint
			AND ((SELECT key_order FROM rules) <> {latest_only} OR (
				SELECT seq FROM {schema}.messages m WHERE (m.key, m.seq) > (p.key, p.seq) AND m.key <= p.key AND m.type = p.type ORDER BY m.key, m.seq LIMIT 1
			) IS NULL)
		GROUP BY 1
	), wanted AS MATERIALIZED (
		SELECT tid FROM (
			SELECT unnest(seqs) AS seq, unnest(tids) AS tid, unfinished.mask FROM blocks b, LATERAL (
				SELECT coalesce(bit_or(mask), 0) AS mask FROM {schema}.deliveries d
				WHERE d.seq BETWEEN b.block AND b.block + 63 AND d.consumer + 0 = @consumer::bigint
			) unfinished
		) m WHERE (mask >> (seq & 63)::int) & 1 = 0
	), given AS (
		UPDATE {schema}.messages m
		SET consumers = CASE WHEN position(int8send(@consumer::bigint) IN m.consumers) % 8 = 1 THEN m.consumers
			ELSE coalesce(m.consumers, '') || int8send(@consumer::bigint) END
		WHERE m.ctid = ANY (ARRAY(SELECT tid FROM wanted))
		RETURNING m.seq, m.type, m.key IS NOT NULL AND (SELECT key_order FROM rules) <> {unordered} AS in_line, coalesce(length(m.payload), 0) AS size
	), span AS MATERIALIZED (
		SELECT min(seq) AS low, max(seq) AS high FROM given
	), history AS (
		DELETE FROM {schema}.history WHERE seq BETWEEN (SELECT low FROM span) AND (SELECT high FROM span)
			AND consumer + 0 = @consumer::bigint AND (seq IN (SELECT seq FROM given)) IS true
	), completions AS (
		DELETE FROM {schema}.tx_completions WHERE seq BETWEEN (SELECT low FROM span) AND (SELECT high FROM span)
			AND consumer = @consumer::bigint AND (seq IN (SELECT seq FROM given)) IS true
	), marks AS (
		DELETE FROM {schema}.cancellations WHERE seq BETWEEN (SELECT low FROM span) AND (SELECT high FROM span)
			AND consumer = @consumer::bigint AND (seq IN (SELECT seq FROM given)) IS true
	), runs AS (
		INSERT INTO {schema}.deliveries (seq, mask, consumer, due, since, size, state, type)
		SELECT min(seq), bit_or(1::bigint << (seq & 63)::int), @consumer::bigint, {now}, {now}, max(size),
			CASE WHEN in_line THEN {arrived} ELSE {waiting} END, type
		FROM given GROUP BY seq >> 6, in_line, type
		RETURNING seq, state
	), rewound AS (
		INSERT INTO {schema}.rewinds (consumer, at, due, seq)
		SELECT @consumer::bigint, clock_timestamp(), {now}, min(seq) FILTER (WHERE state = {arrived}) FROM runs HAVING count(*) > 0
	)
	SELECT count(*), (SELECT count(*) FROM given), coalesce(max(seq), @after::bigint),
		(SELECT seq FROM {schema}.messages WHERE seq > (SELECT max(seq) FROM page) AND seq <= @last::bigint ORDER BY seq LIMIT 1) IS NOT NULL
	FROM page`

func (s operator) Backfill(ctx context.Context, req store.BackfillRequest) (store.BackfillResult, error) {
	const doing = "backfill"
	res := store.BackfillResult{Cursor: req.Cursor}
	var retained int64
	if req.Cursor == (store.BackfillCursor{}) {
		t := s.begin(relaxed)
		into(t.add(retainedSQL, nil), &res.Cursor.Last, &retained)
		if err := t.commit(ctx, s.pool, doing); err != nil {
			return store.BackfillResult{}, err
		}
	}
	t := s.begin(durable)
	// Two at once would each find that the consumer lacks the same messages.
	t.lock("backfill")
	into(t.add(backfillSQL, params{
		"consumer": hash(req.Consumer), "name": req.Consumer, "type": req.Type, "limit": req.Limit, "after": res.Cursor.After, "last": res.Cursor.Last,
		"since": timeBound(req.Since, math.MinInt64), "until": timeBound(req.Until, math.MaxInt64),
	}), &res.Looked, &res.Queued, &res.Cursor.After, &res.More)
	if err := t.confirm(ctx, s.pool, doing); err != nil {
		return store.BackfillResult{}, err
	}
	res.Left = max(retained-int64(res.Looked), 0)
	return res, nil
}

// timeBound returns the first whole microsecond that is not before t, or unset for the zero time.
func timeBound(t time.Time, unset int64) int64 {
	if t.IsZero() {
		return unset
	}
	return t.Add(time.Microsecond - 1).UnixMicro()
}
