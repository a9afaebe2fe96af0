package pgstore

import (
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// deadFilterSQL selects from history h by the parameters of filterArgs.
const deadFilterSQL = `
	h.ending = 'dead'
	AND ($1::text = '' OR h.seq = (SELECT seq FROM {schema}.messages WHERE id = $1::text))
	AND ($2::text = '' OR h.consumer = $3::bigint)
	AND ($4::text = '' OR h.type = $4::text)
	AND ($5::text = '' OR strpos(h.errors[1], $5::text) > 0)
	AND h.errors_at[1] >= $6::bigint AND h.errors_at[1] < $7::bigint`

func filterArgs(f store.DeadFilter, more ...any) []any {
	bound := func(t time.Time, unset int64) int64 {
		if t.IsZero() {
			return unset
		}
		return t.Add(time.Microsecond - 1).UnixMicro()
	}
	return append([]any{
		f.ID, f.Consumer, hash(f.Consumer), f.Type, f.ErrorContains, bound(f.Since, 0), bound(f.Until, math.MaxInt64),
	}, more...)
}

const deadLettersSQL = `
	SELECT h.seq, c.name, m.id, h.type, coalesce(m.key, ''), h.attempts, h.errors[1], h.errors_at[1]
	FROM (
		SELECT * FROM {schema}.history h WHERE ` + deadFilterSQL + ` AND (h.seq, h.consumer) > ($8::bigint, $9::bigint)
		ORDER BY h.seq, h.consumer LIMIT $10::int
	) h
	JOIN {schema}.consumers c ON c.id = h.consumer,
	LATERAL (SELECT id, key FROM {schema}.messages m WHERE m.seq = h.seq LIMIT 1) m
	ORDER BY h.seq, h.consumer`

func (s admin) DeadLetters(ctx context.Context, req store.DeadLettersRequest) (list []store.DeadLetter, err error) {
	var d store.DeadLetter
	var at int64
	t := s.begin(scanning)
	q := t.add(deadLettersSQL, filterArgs(req.Filter, req.After.Seq, hash(req.After.Consumer), req.Limit)...)
	each(q, []any{&d.Ref.Seq, &d.Ref.Consumer, &d.ID, &d.Type, &d.Key, &d.Attempts, &d.Failure.Error, &at}, func() {
		d.Failure.At = time.UnixMicro(at)
		list = append(list, d)
	})
	err = t.commit(ctx, s.pool, "list dead letters")
	return list, err
}

const deadGroupsSQL = `
	SELECT c.name, g.type, g.error, g.n, g.first, g.last
	FROM (
		SELECT h.consumer, h.type, h.errors[1] AS error, count(*) AS n, min(h.errors_at[1]) AS first, max(h.errors_at[1]) AS last
		FROM {schema}.history h WHERE ` + deadFilterSQL + ` GROUP BY 1, 2, 3
	) g
	JOIN {schema}.consumers c ON c.id = g.consumer
	ORDER BY g.n DESC, c.name, g.type, g.error LIMIT $8::int`

func (s admin) DeadGroups(ctx context.Context, req store.DeadGroupsRequest) (list []store.DeadGroup, err error) {
	var g store.DeadGroup
	var first, last int64
	t := s.begin(scanning)
	each(t.add(deadGroupsSQL, filterArgs(req.Filter, req.Limit)...), []any{&g.Consumer, &g.Type, &g.Error, &g.Count, &first, &last}, func() {
		g.First, g.Last = time.UnixMicro(first), time.UnixMicro(last)
		list = append(list, g)
	})
	err = t.commit(ctx, s.pool, "group dead letters")
	return list, err
}

// takeDeadSQL starts a statement that has removed consumer $1's dead letters $2.
const takeDeadSQL = `
	WITH gone AS (
		DELETE FROM {schema}.deliveries
		WHERE seq = ANY ($2::bigint[]) AND consumer = $1::bigint AND state IN ({dead_holding}, {dead})
		RETURNING *
	), `

const takenDead = `seq = ANY (ARRAY(SELECT seq FROM gone)) AND consumer = $1::bigint`

// A dead letter that did not hold its key has to join its line again.
const replaySQL = takeDeadSQL + `revived AS (
		INSERT INTO {schema}.deliveries (seq, mask, consumer, due, since, size, type, state, key)
		SELECT seq, mask, consumer, {now}, {now}, size, type,
			CASE WHEN state = {dead} AND key IS NOT NULL THEN {arrived} ELSE {waiting} END,
			CASE WHEN state = {dead_holding} THEN key END
		FROM gone
	), recorded AS (
		UPDATE {schema}.history SET ending = NULL, failures = 0 WHERE ` + takenDead + `
	)
	SELECT count(*) FROM gone`

const discardSQL = takeDeadSQL + `touched AS (
		INSERT INTO {schema}.touched_keys (consumer, keys)
		SELECT $1::bigint, array_agg(key) FROM gone WHERE key IS NOT NULL HAVING count(*) > 0
	), recorded AS (
		UPDATE {schema}.history SET ending = 'discarded' WHERE ` + takenDead + `
	)
	SELECT count(*) FROM gone`

func (s admin) Replay(ctx context.Context, refs []store.DeliveryRef) (int, error) {
	return s.endDead(ctx, "replay dead letters", replaySQL, refs)
}

func (s admin) Discard(ctx context.Context, refs []store.DeliveryRef) (int, error) {
	return s.endDead(ctx, "discard dead letters", discardSQL, refs)
}

func (s admin) endDead(ctx context.Context, doing, sql string, refs []store.DeliveryRef) (total int, err error) {
	seqs := map[string][]int64{}
	for _, ref := range refs {
		seqs[ref.Consumer] = append(seqs[ref.Consumer], ref.Seq)
	}
	var n int
	t := s.begin(durable)
	for _, consumer := range slices.Sorted(maps.Keys(seqs)) {
		t.lockKeys(consumer)
		each(t.add(sql, hash(consumer), seqs[consumer]), []any{&n}, func() { total += n })
	}
	if err := t.commit(ctx, s.pool, doing); err != nil {
		return 0, err
	}
	return total, nil
}
