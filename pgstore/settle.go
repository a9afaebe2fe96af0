package pgstore

import (
	"cmp"
	"context"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

// Renewals and outcomes come as groups g, each a mask of one token's leases in one
// block. Both statements leave out the deliveries that handlers have completed in
// their own transactions, and return the part of each group that was current.

// lockHeldSQL goes before either statement, whose snapshot then sees any run that
// was just being split under the same lease. Groups come sorted, so all callers take
// their locks in one order and cannot deadlock.
const lockHeldSQL = `
	SELECT count(*) FROM unnest(@blocks::bigint[], @tokens::bigint[]) g(block, token), LATERAL (
		SELECT FROM {schema}.deliveries d WHERE d.seq BETWEEN g.block AND g.block + 63 AND d.token = g.token
		ORDER BY d.seq, d.id OFFSET 0 FOR UPDATE
	) d`

const renewSQL = `
	WITH hit AS MATERIALIZED (
		SELECT g.n, d.seq, d.id, d.mask & g.mask & ~x.completed AS current
		FROM unnest(@blocks::bigint[], @tokens::bigint[], @consumers::bigint[], @masks::bigint[])
				WITH ORDINALITY g(block, token, consumer, mask, n),
			LATERAL (
				SELECT coalesce(bit_or(1::bigint << (x.seq & 63)::int), 0) AS completed FROM {schema}.tx_completions x
				WHERE x.seq BETWEEN g.block AND g.block + 63 AND x.consumer = g.consumer
			) x,
			LATERAL (SELECT * FROM {schema}.deliveries d WHERE d.seq BETWEEN g.block AND g.block + 63 AND d.token = g.token OFFSET 0) d
		WHERE d.consumer = g.consumer AND d.mask & g.mask <> 0
	), renewed AS (
		UPDATE {schema}.deliveries d SET due = {now} + @duration::bigint * {us} FROM hit p WHERE d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
	)
	SELECT n, bit_or(current) FROM hit GROUP BY n`

// settleSQL takes settled deliveries out of their runs, and gives those that go on
// a new one. A group with a history goes on in one part for each delivery, whose counts are
// recorded. Its parts are listed in @seqs and @delays, from first_part to last_part. Any other
// group is one part. For out_of_turn, see lineUpBacklogSQL.
const settleSQL = `
	WITH hit AS MATERIALIZED (
		SELECT g.*, d.seq, d.id, d.mask AS held, d.due, d.since, d.size, d.type, d.key, d.permit, d.expires, d.id < 0 AS out_of_turn,
			d.tenant, d.tenant_ids, d.tenant_masks,
			d.mask & g.mask AS leaving, d.mask & g.mask & ~x.completed AS current,
			d.mask & g.mask & CASE WHEN g.action IN ({complete}, {expire}) THEN -1 ELSE x.completed END AS ended
		FROM unnest(@blocks::bigint[], @tokens::bigint[], @consumers::bigint[], @masks::bigint[], @first_parts::int[], @last_parts::int[], @actions::int[],
				@has_history::boolean[], @attempts::bigint[], @failures::bigint[], @lapses::int[], @errors::text[], @causes::text[])
				WITH ORDINALITY g(block, token, consumer, mask, first_part, last_part, action, has_history, attempts, failures, lapses, error, cause, n),
			LATERAL (
				SELECT coalesce(bit_or(1::bigint << (x.seq & 63)::int), 0) AS completed FROM {schema}.tx_completions x
				WHERE x.seq BETWEEN g.block AND g.block + 63 AND x.consumer = g.consumer
			) x,
			LATERAL (SELECT * FROM {schema}.deliveries d WHERE d.seq BETWEEN g.block AND g.block + 63 AND d.token = g.token OFFSET 0) d
		WHERE d.consumer = g.consumer AND d.mask & g.mask <> 0
	), parts AS MATERIALIZED (
		SELECT hit.*, part.*, CASE WHEN has_history THEN 1::bigint << (first & 63)::int ELSE current END AS bits
		FROM hit, unnest((@seqs::bigint[])[first_part:last_part], (@delays::bigint[])[first_part:last_part]) part(first, delay)
		WHERE current <> 0 AND (has_history OR action = {release}) AND (NOT has_history OR (current >> (first & 63)::int) & 1 = 1)
	), runs AS (
		SELECT seq, id, min(held) & ~bit_or(leaving) AS mask FROM hit GROUP BY seq, id
	), emptied AS (
		DELETE FROM {schema}.deliveries d USING runs p WHERE p.mask = 0 AND d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
	), shrunk AS (
		UPDATE {schema}.deliveries d SET mask = p.mask FROM runs p WHERE p.mask <> 0 AND d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
	), moved AS (
		INSERT INTO {schema}.deliveries (seq, id, mask, consumer, token, due, since, size, lapses, state, type, key, tenant, permit, expires,
			tenant_ids, tenant_masks)
		SELECT greatest(first, seq), nextval({deliveries_id_seq}) * CASE WHEN out_of_turn AND action IN ({keep}, {bury}) THEN -1 ELSE 1 END,
			bits, consumer, CASE action WHEN {keep} THEN token END,
			CASE action WHEN {fail} THEN {now} + delay * {us} WHEN {keep} THEN due ELSE since END, since, size, lapses,
			CASE WHEN action IN ({fail}, {release}) AND out_of_turn THEN {queued}
				WHEN action = {fail} THEN {failed}
				WHEN action = {release} THEN {waiting}
				WHEN action = {keep} THEN {leased}
				WHEN key IS NOT NULL AND (SELECT key_order FROM {schema}.consumers c WHERE c.id = parts.consumer) = {ordered} THEN {dead_holding}
				ELSE {dead} END,
			type, key, tenant, CASE action WHEN {keep} THEN permit END, expires,
			CASE action WHEN {keep} THEN tenant_ids END, CASE action WHEN {keep} THEN tenant_masks END
		FROM parts WHERE action NOT IN ({complete}, {expire})
		RETURNING consumer, state, due
	), rewound AS (
		INSERT INTO {schema}.rewinds (consumer, at, due)
		SELECT consumer, {now}, min(due) FROM moved WHERE state <= {leased} AND due < {now} - {slack} GROUP BY consumer
	), finished AS (
		INSERT INTO {schema}.finished (consumer, at, block, mask)
		SELECT consumer, since, block, bit_or(ended) FROM hit WHERE ended <> 0 GROUP BY consumer, since, block
		ON CONFLICT DO NOTHING
	), touched AS (
		INSERT INTO {schema}.touched_keys (consumer, keys)
		SELECT consumer, array_agg(key) FROM hit WHERE key IS NOT NULL GROUP BY consumer
	), recorded AS (
		INSERT INTO {schema}.history AS h (seq, consumer, attempts, failures, type, ending, cause, cause_at, errors, errors_at)
		SELECT first, consumer, attempts, failures, type, CASE action WHEN {bury} THEN 'dead' WHEN {expire} THEN 'expired' END,
			nullif(cause, ''), CASE action WHEN {bury} THEN (extract(epoch FROM {now}) * 1000000)::bigint END,
			CASE WHEN action IN ({fail}, {bury}) OR error <> '' THEN ARRAY[error] ELSE '{}' END,
			CASE WHEN action IN ({fail}, {bury}) OR error <> '' THEN ARRAY[(extract(epoch FROM {now}) * 1000000)::bigint] ELSE '{}' END
		FROM parts WHERE has_history
		ON CONFLICT (seq, consumer) DO UPDATE SET
			attempts = excluded.attempts, failures = excluded.failures, ending = excluded.ending, cause = excluded.cause, cause_at = excluded.cause_at,
			errors = (excluded.errors || h.errors)[1:{kept_errors}],
			errors_at = (excluded.errors_at || h.errors_at)[1:{kept_errors}]
	), refunded AS (
		UPDATE {schema}.history h SET attempts = 0, failures = 0
		FROM hit WHERE hit.action = {release} AND NOT hit.has_history AND h.seq BETWEEN hit.block AND hit.block + 63
			AND h.consumer BETWEEN hit.consumer AND hit.consumer AND (hit.current >> (h.seq & 63)::int) & 1 = 1
	)
	SELECT n, bit_or(current) FROM hit GROUP BY n`

// group is leases of one token, consumer and block that are written alike.
type group struct {
	groupKey
	mask    int64
	current int64  // the part of mask that the store found current
	parts   []part // see settleSQL
}

type part struct{ seq, delay int64 }

type groupKey struct {
	block, token int64
	consumer     string
	action       store.Action
	counts       store.Counts
	failure      string
	hasHistory   bool
}

// groups merges leases by their keys.
type groups struct {
	list  []*group
	byKey map[groupKey]*group
}

func (gs *groups) add(l store.Lease, key groupKey) *group {
	key.block, key.token, key.consumer = blockOf(l.Seq), l.Token, l.Consumer
	g := gs.byKey[key]
	if g == nil {
		g = &group{groupKey: key}
		gs.byKey[key], gs.list = g, append(gs.list, g)
	}
	g.mask |= bitOf(l.Seq)
	return g
}

// sorted returns the groups in the order in which their runs must be locked.
func (gs *groups) sorted() []*group {
	slices.SortFunc(gs.list, func(a, b *group) int { return cmp.Or(cmp.Compare(a.block, b.block), cmp.Compare(a.token, b.token)) })
	return gs.list
}

// addGroups gives a statement the parameters that describe the groups.
func addGroups(list []*group, p params) params {
	p["blocks"] = column(list, func(g *group) int64 { return g.block })
	p["tokens"] = column(list, func(g *group) int64 { return g.token })
	p["consumers"] = column(list, func(g *group) int64 { return hash(g.consumer) })
	p["masks"] = column(list, func(g *group) int64 { return g.mask })
	return p
}

// write runs a fenced statement over sorted groups, and returns the stale leases.
func (s *Store) write(ctx context.Context, doing, template string, list []*group, p params) (res store.FencedResult, err error) {
	if len(list) == 0 {
		return res, nil
	}
	addGroups(list, p)

	var n, current int64
	t := s.begin(relaxed)
	t.add(lockHeldSQL, p)
	t.endMarked(list, p)
	each(t.add(template, p), []any{&n, &current}, func() { list[n-1].current |= current })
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
		gs.add(l, groupKey{})
	}
	return s.write(ctx, "renew leases", renewSQL, gs.sorted(), params{"duration": micros(req.Duration)})
}

// groupOutcomes merges the outcomes that differ in nothing but their delays.
func groupOutcomes(outcomes []store.Outcome) []*group {
	gs := groups{byKey: map[groupKey]*group{}}
	for i := range outcomes {
		o := &outcomes[i]
		uneventful := o.Counts.Failures == 0 &&
			(o.Action == store.Complete && o.Counts.Attempts <= 1 || o.Action == store.Release && o.Counts.Attempts == 0)
		if uneventful {
			gs.add(o.Lease, groupKey{action: o.Action, counts: store.Counts{Lapses: o.Counts.Lapses}})
			continue
		}
		g := gs.add(o.Lease, groupKey{action: o.Action, counts: o.Counts, failure: o.Error, hasHistory: true})
		g.parts = append(g.parts, part{o.Lease.Seq, micros(o.Delay)})
	}
	for _, g := range gs.list {
		if !g.hasHistory {
			g.parts = []part{{seq: firstOf(g.block, g.mask)}}
		}
	}
	return gs.sorted()
}

// Settle implements [store.Store].
func (s *Store) Settle(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
	list := groupOutcomes(req.Outcomes)
	var parts []part
	firsts, lasts := make([]int32, len(list)), make([]int32, len(list))
	for i, g := range list {
		firsts[i], parts = int32(len(parts)+1), append(parts, g.parts...)
		lasts[i] = int32(len(parts))
	}
	return s.write(ctx, "write outcomes", settleSQL, list, params{
		"first_parts": firsts, "last_parts": lasts,
		"seqs":        column(parts, func(p part) int64 { return p.seq }),
		"delays":      column(parts, func(p part) int64 { return p.delay }),
		"actions":     column(list, func(g *group) int32 { return int32(g.action) }),
		"has_history": column(list, func(g *group) bool { return g.hasHistory }),
		"attempts":    column(list, func(g *group) int64 { return int64(g.counts.Attempts) }),
		"failures":    column(list, func(g *group) int64 { return int64(g.counts.Failures) }),
		"lapses":      column(list, func(g *group) int32 { return int32(min(g.counts.Lapses, 1<<30)) }),
		"errors":      column(list, func(g *group) string { return g.failure }),
		"causes":      column(list, causeOf),
	})
}
