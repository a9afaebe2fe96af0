package pgstore

import (
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// deadMatches is the condition that the dead letter h passes a filter, apart from its id.
const deadMatches = `(@any_consumer::boolean OR h.consumer = @consumer::bigint) AND (@type::text = '' OR h.type = @type::text)
	AND (@cause::text = '' OR ` + deadCause + ` = @cause::text) AND (@error::text = '' OR strpos(h.errors[1], @error::text) > 0)
	AND (NOT @timed::boolean OR h.errors_at[1] >= @since::bigint AND h.errors_at[1] < @until::bigint)`

func filterParams(f store.DeadFilter, limit int) params {
	return params{
		"id": f.ID, "any_consumer": f.Consumer == "", "consumer": hash(f.Consumer), "type": f.Type, "error": f.ErrorContains,
		"cause": f.Cause, "timed": !f.Since.IsZero() || !f.Until.IsZero(), "since": timeBound(f.Since, 0), "until": timeBound(f.Until, math.MaxInt64), "limit": limit,
	}
}

// deadLettersSQL reads one page in the order of an index, so it sorts only that
// page. Of the three ways to reach the dead letters, the filter leaves one open.
const deadLettersSQL = `
	SELECT h.seq, c.name, m.id, h.type, coalesce(m.key, ''), h.attempts, h.errors[1], h.errors_at[1]
	FROM (
		SELECT * FROM (
			(SELECT * FROM {schema}.history
			WHERE @id::text <> '' AND seq = (SELECT seq FROM {schema}.messages WHERE id = @id::text) AND ending = 'dead'
			ORDER BY consumer OFFSET 0)
			UNION ALL
			(SELECT * FROM {schema}.history
			WHERE @id::text = '' AND @any_consumer::boolean AND ending = 'dead' AND seq >= @after_seq::bigint
			ORDER BY seq, consumer OFFSET 0)
			UNION ALL
			(SELECT * FROM {schema}.history
			WHERE @id::text = '' AND NOT @any_consumer::boolean AND ending || '' = 'dead'
				AND consumer = @consumer::bigint AND seq >= @after_seq::bigint
			ORDER BY seq OFFSET 0)
		) h
		WHERE (h.seq, h.consumer) > (@after_seq::bigint, @after_consumer::bigint) AND ` + deadMatches + `
		LIMIT @limit::int
	) h,
	LATERAL (SELECT name FROM {schema}.consumers c WHERE c.id = h.consumer LIMIT 1) c,
	LATERAL (SELECT id, key FROM {schema}.messages m WHERE m.seq = h.seq LIMIT 1) m
	ORDER BY h.seq, h.consumer`

func (s admin) DeadLetters(ctx context.Context, req store.DeadLettersRequest) (list []store.DeadLetter, err error) {
	var d store.DeadLetter
	var at int64
	p := filterParams(req.Filter, req.Limit)
	p["after_seq"], p["after_consumer"] = req.After.Seq, hash(req.After.Consumer)
	t := s.begin(relaxed)
	q := t.add(deadLettersSQL, p)
	each(q, []any{&d.Ref.Seq, &d.Ref.Consumer, &d.ID, &d.Type, &d.Key, &d.Attempts, &d.Failure.Error, &at}, func() {
		d.Failure.At = time.UnixMicro(at)
		list = append(list, d)
	})
	err = t.commit(ctx, s.pool, "list dead letters")
	return list, err
}

// replaySQL makes dead letters due again. One that held its key in its turn is still
// first in line. Any other that has a key has to find its place in the line.
const replaySQL = `
	WITH gone AS (
		DELETE FROM {schema}.deliveries
		WHERE seq = ANY (@seqs::bigint[]) AND consumer + 0 = @consumer::bigint AND state IN ({dead_holding}, {dead})
		RETURNING *, id < 0 AS out_of_turn
	), revived AS (
		INSERT INTO {schema}.deliveries (seq, mask, consumer, due, since, size, type, state, key)
		SELECT seq, mask, consumer, {now}, since, size, type,
			CASE WHEN state = {dead_holding} AND out_of_turn THEN {queued}
				WHEN state = {dead_holding} THEN {waiting}
				WHEN key IS NOT NULL THEN {arrived}
				WHEN (SELECT key_order <> {unordered} FROM {schema}.consumers WHERE id = @consumer::bigint)
					AND (SELECT m.key IS NOT NULL FROM {schema}.messages m WHERE m.seq = gone.seq) THEN {arrived}
				ELSE {waiting} END,
			CASE WHEN state = {dead_holding} THEN key END
		FROM gone
		RETURNING seq, state, key
	), touched AS (
		INSERT INTO {schema}.touched_keys (consumer, keys)
		SELECT @consumer::bigint, array_agg(key) FROM revived WHERE state = {queued} HAVING count(*) > 0
	), rewound AS (
		INSERT INTO {schema}.rewinds (consumer, at, seq)
		SELECT @consumer::bigint, {now}, min(seq) FROM revived WHERE state = {arrived} HAVING count(*) > 0
	), recorded AS (
		UPDATE {schema}.history SET ending = NULL, failures = 0, cause = NULL, cause_at = NULL
		WHERE seq = ANY (ARRAY(SELECT seq FROM gone)) AND consumer = @consumer::bigint
	)
	SELECT count(*) FROM gone`

const discardSQL = `
	WITH gone AS (
		DELETE FROM {schema}.deliveries
		WHERE seq = ANY (@seqs::bigint[]) AND consumer + 0 = @consumer::bigint AND state IN ({dead_holding}, {dead})
		RETURNING *
	), touched AS (
		INSERT INTO {schema}.touched_keys (consumer, keys)
		SELECT @consumer::bigint, array_agg(key) FROM gone WHERE key IS NOT NULL HAVING count(*) > 0
	), finished AS (
		INSERT INTO {schema}.finished (consumer, at, block, mask) SELECT consumer, since, seq & -64, mask FROM gone
		ON CONFLICT DO NOTHING
	), recorded AS (
		UPDATE {schema}.history SET ending = 'discarded' WHERE seq = ANY (ARRAY(SELECT seq FROM gone)) AND consumer = @consumer::bigint
	)
	SELECT count(*) FROM gone`

func (s admin) Replay(ctx context.Context, refs []store.DeliveryRef) (int, error) {
	return s.endDead(ctx, "replay dead letters", replaySQL, refs)
}

func (s admin) Discard(ctx context.Context, refs []store.DeliveryRef) (int, error) {
	return s.endDead(ctx, "discard dead letters", discardSQL, refs)
}

func (s admin) endDead(ctx context.Context, doing, template string, refs []store.DeliveryRef) (total int, err error) {
	seqs := map[string][]int64{}
	for _, ref := range refs {
		seqs[ref.Consumer] = append(seqs[ref.Consumer], ref.Seq)
	}
	var n int
	t := s.begin(durable)
	for _, consumer := range slices.Sorted(maps.Keys(seqs)) {
		t.lockKeys(consumer)
		each(t.add(template, params{"consumer": hash(consumer), "seqs": seqs[consumer]}), []any{&n}, func() { total += n })
	}
	if err := t.confirm(ctx, s.pool, doing); err != nil {
		return 0, err
	}
	return total, nil
}
