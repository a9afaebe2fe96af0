package pgstore

import (
	"cmp"
	"context"
	"slices"
	"strconv"

	"github.com/msgflux-go/msgflux/store"
)

// heldSQL continues a FROM list that has groups g. It locks all of a token's runs
// in a block before it looks at their masks, and groups come sorted, so renewals
// and outcomes take their locks in one order and cannot deadlock. finished is the
// part of the group that handlers have completed in their own transactions.
const heldSQL = `
	LATERAL (
		SELECT coalesce(bit_or(1::bigint << (x.seq & 63)::int), 0) AS finished FROM {schema}.tx_completions x
		WHERE x.seq BETWEEN g.block AND g.block + 63 AND x.consumer = g.consumer
	) x,
	LATERAL (
		SELECT * FROM {schema}.deliveries d WHERE d.seq BETWEEN g.block AND g.block + 63 AND d.token = g.token
		ORDER BY d.seq, d.id OFFSET 0 FOR UPDATE
	) d
	WHERE d.consumer = g.consumer AND d.mask & g.mask <> 0`

// lockHeldSQL goes before renewSQL, whose snapshot then sees any run that an
// outcome was just splitting off under the same lease.
const lockHeldSQL = `
	SELECT count(*) FROM unnest($1::bigint[], $2::bigint[], $3::bigint[], $4::bigint[]) g(block, token, consumer, mask), ` + heldSQL

const renewSQL = `
	WITH hit AS MATERIALIZED (
		SELECT g.n, d.seq, d.id, d.mask & g.mask & ~x.finished AS current
		FROM unnest($1::bigint[], $2::bigint[], $3::bigint[], $4::bigint[]) WITH ORDINALITY g(block, token, consumer, mask, n), ` + heldSQL + `
	), renewed AS (
		UPDATE {schema}.deliveries d SET due = {now} + $5::bigint * {us} FROM hit p WHERE ` + sameRun + `
	)
	SELECT n, bit_or(current) FROM hit GROUP BY n`

// settleSQL takes settled deliveries out of their runs, and gives those that go
// on a new one. Actions: 1 complete, 2 fail, 3 bury, 4 release, 5 keep.
var settleSQL = `
	WITH hit AS MATERIALIZED (
		SELECT g.*, d.seq, d.id, d.mask AS held, d.due, d.since, d.size, d.type, d.key,
			d.mask & g.mask AS leaving, d.mask & g.mask & ~x.finished AS current
		FROM unnest($1::bigint[], $2::bigint[], $3::bigint[], $4::bigint[], $5::int[], $6::boolean[],
				$7::bigint[], $8::bigint[], $9::int[], $10::bigint[], $11::text[])
			WITH ORDINALITY g(block, token, consumer, mask, action, single, attempts, failures, lapses, delay, error, n), ` + heldSQL + `
	), runs AS (
		SELECT seq, id, min(held) & ~bit_or(leaving) AS mask FROM hit GROUP BY seq, id
	), emptied AS (
		DELETE FROM {schema}.deliveries d USING runs p WHERE p.mask = 0 AND ` + sameRun + `
	), shrunk AS (
		UPDATE {schema}.deliveries d SET mask = p.mask FROM runs p WHERE p.mask <> 0 AND ` + sameRun + `
	), moved AS (
		INSERT INTO {schema}.deliveries (seq, mask, consumer, token, due, since, size, lapses, state, type, key)
		SELECT block + ` + lowestBit("current") + `, current, consumer, CASE action WHEN 5 THEN token END,
			CASE action WHEN 2 THEN {now} + delay * {us} WHEN 5 THEN due ELSE since END, since, size, lapses,
			CASE WHEN action = 2 THEN {failed}
				WHEN action = 4 THEN {waiting}
				WHEN action = 5 THEN {leased}
				WHEN key IS NOT NULL AND (SELECT key_order FROM {schema}.consumers c WHERE c.id = hit.consumer) = {ordered} THEN {dead_holding}
				ELSE {dead} END,
			type, key
		FROM hit WHERE action <> 1 AND current <> 0
	), touched AS (
		INSERT INTO {schema}.touched_keys (consumer, keys)
		SELECT consumer, array_agg(key) FROM hit WHERE key IS NOT NULL GROUP BY consumer
	), recorded AS (
		INSERT INTO {schema}.history AS h (seq, consumer, attempts, failures, type, ending, errors, errors_at)
		SELECT block + ` + lowestBit("current") + `, consumer, attempts, failures, type, CASE action WHEN 3 THEN 'dead' END,
			CASE WHEN action IN (2, 3) THEN ARRAY[error] ELSE '{}' END,
			CASE WHEN action IN (2, 3) THEN ARRAY[` + epoch("{now}") + `] ELSE '{}' END
		FROM hit WHERE single AND current <> 0
		ON CONFLICT (seq, consumer) DO UPDATE SET
			attempts = excluded.attempts, failures = excluded.failures, ending = excluded.ending,
			errors = (excluded.errors || h.errors)[1:` + strconv.Itoa(store.KeptErrors) + `],
			errors_at = (excluded.errors_at || h.errors_at)[1:` + strconv.Itoa(store.KeptErrors) + `]
	), refunded AS (
		UPDATE {schema}.history h SET attempts = 0, failures = 0
		FROM hit WHERE hit.action = 4 AND NOT hit.single AND h.seq BETWEEN hit.block AND hit.block + 63
			AND h.consumer BETWEEN hit.consumer AND hit.consumer AND (hit.current >> (h.seq & 63)::int) & 1 = 1
	)
	SELECT n, bit_or(current) FROM hit GROUP BY n`

// lowestBit is SQL for the position of a mask's lowest set bit.
func lowestBit(mask string) string {
	return "(64 - length(rtrim(" + mask + "::bit(64)::text, '0')))"
}

// group is leases of one token, consumer and block that are written alike.
type group struct {
	groupKey
	mask    int64
	current int64 // the part of mask that the store found current
	outcome *store.Outcome
}

type groupKey struct {
	block, token int64
	consumer     string
	action       store.Action
	lapses       int
	single       int64 // the message's number, if its outcome goes into history
}

// groups merges leases by their keys.
type groups struct {
	list  []*group
	byKey map[groupKey]*group
}

func (gs *groups) add(l store.Lease, key groupKey, outcome *store.Outcome) {
	key.block, key.token, key.consumer = blockOf(l.Seq), l.Token, l.Consumer
	g := gs.byKey[key]
	if g == nil {
		g = &group{groupKey: key, outcome: outcome}
		gs.byKey[key], gs.list = g, append(gs.list, g)
	}
	g.mask |= bitOf(l.Seq)
}

// write runs a fenced statement over the groups, and returns the stale leases.
func (s *Store) write(ctx context.Context, doing, sql string, list []*group, moreArgs func() []any) (res store.FencedResult, err error) {
	if len(list) == 0 {
		return res, nil
	}
	slices.SortFunc(list, func(a, b *group) int { return cmp.Or(cmp.Compare(a.block, b.block), cmp.Compare(a.token, b.token)) })
	args := append([]any{
		column(list, func(g *group) int64 { return g.block }),
		column(list, func(g *group) int64 { return g.token }),
		column(list, func(g *group) int64 { return hash(g.consumer) }),
		column(list, func(g *group) int64 { return g.mask }),
	}, moreArgs()...)

	var n, current int64
	t := s.begin(relaxed)
	if sql == renewSQL {
		t.add(lockHeldSQL, args[:4]...)
	}
	each(t.add(sql, args...), []any{&n, &current}, func() { list[n-1].current = current })
	if err := t.commit(ctx, s.own, doing); err != nil {
		return res, err
	}
	for _, g := range list {
		for seq := range seqsOf(g.block, g.mask&^g.current) {
			res.Stale = append(res.Stale, store.Lease{Consumer: g.consumer, Seq: seq, Token: g.token})
		}
	}
	return res, nil
}

// Renew implements [store.Store].
func (s *Store) Renew(ctx context.Context, req store.RenewRequest) (store.FencedResult, error) {
	gs := groups{byKey: map[groupKey]*group{}}
	for _, l := range req.Leases {
		gs.add(l, groupKey{}, nil)
	}
	return s.write(ctx, "renew leases", renewSQL, gs.list, func() []any { return []any{micros(req.Duration)} })
}

// Settle implements [store.Store].
func (s *Store) Settle(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
	gs := groups{byKey: map[groupKey]*group{}}
	for i := range req.Outcomes {
		o := &req.Outcomes[i]
		key := groupKey{action: o.Action, lapses: o.Counts.Lapses}
		uneventful := o.Counts.Failures == 0 &&
			(o.Action == store.Complete && o.Counts.Attempts <= 1 || o.Action == store.Release && o.Counts.Attempts == 0)
		if !uneventful {
			key.single = o.Lease.Seq
		}
		gs.add(o.Lease, key, o)
	}
	list := gs.list
	return s.write(ctx, "write outcomes", settleSQL, list, func() []any {
		return []any{
			column(list, func(g *group) int32 { return int32(g.action) }),
			column(list, func(g *group) bool { return g.single != 0 }),
			column(list, func(g *group) int64 { return int64(g.outcome.Counts.Attempts) }),
			column(list, func(g *group) int64 { return int64(g.outcome.Counts.Failures) }),
			column(list, func(g *group) int32 { return int32(min(g.lapses, 1<<30)) }),
			column(list, func(g *group) int64 { return micros(g.outcome.Delay) }),
			column(list, func(g *group) string { return g.outcome.Error }),
		}
	})
}
