package pgstore

import (
	"cmp"
	"slices"
)

// A claim for batches leases their deliveries like any others, and then takes the permit
// from all but the first of each. The gate counts only permits, so a batch counts once.
//
// The deliveries that can share a batch form a set: under Fair those of one tenant, and
// otherwise all that the claim took. joinSQL and keyByBatch both cut a set into batches
// by rising message number.

const joinSQL = `
	WITH leased AS MATERIALIZED (
		SELECT seq, id, mask, CASE WHEN @method::int = {by_turn} THEN tenant END AS set
		FROM {schema}.deliveries d WHERE d.token = @token::bigint AND d.consumer = @consumer::bigint AND d.permit
	), runs AS MATERIALIZED (
		SELECT seq, id, mask, coalesce(bit_or(1::bigint << (n & 63)::int) FILTER (WHERE leads), 0) AS leaders FROM (
			SELECT *, row_number() OVER (PARTITION BY set ORDER BY n) % @batch::bigint = 1 AS leads
			FROM (SELECT *, generate_series(seq, (seq | 63) + 1 - position(B'1' IN mask::bit(64))) AS n FROM leased) each
			WHERE (mask >> (n & 63)::int) & 1 = 1
		) numbered GROUP BY seq, id, mask
	), followers AS (
		UPDATE {schema}.deliveries d SET mask = p.mask & ~p.leaders, permit = NULL
		FROM runs p WHERE p.leaders <> p.mask AND d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
		RETURNING d.*, p.leaders
	)
	INSERT INTO {schema}.deliveries (seq, mask, consumer, token, due, since, size, lapses, state, type, tenant, permit, expires)
	SELECT seq, leaders, consumer, token, due, since, size, lapses, state, type, tenant, true, expires FROM followers WHERE leaders <> 0`

// batch returns how many deliveries the try may put in one batch.
func (c *claim) batch() int {
	if c.tried == ungated {
		return 1
	}
	return max(c.Batch, 1)
}

// setOf names the set of a run's deliveries. Under Fair that is its tenant's rank. See turnsSQL.
func (c *claim) setOf(r *claimedRun) int64 {
	if c.tried == byTurn {
		return r.key & (1<<32 - 1)
	}
	return 0
}

// calls returns how many handler calls the claim has leased work for.
func (c *claim) calls() int {
	if c.batch() == 1 {
		return c.total
	}
	return len(slices.CompactFunc(c.inOrder(), func(a, b claimedSeq) bool { return a.key == b.key }))
}

// leftOtherTypes reports whether the claim may have passed over work, since each of its
// sets has one type.
func (c *claim) leftOtherTypes() bool { return c.batch() > 1 && c.total > 0 && len(c.Types) > 1 }

// keyByBatch gives the deliveries of each batch one key, which puts the batches in their order.
func (c *claim) keyByBatch(list []claimedSeq) {
	// lowest is where a set begins, counted in deliveries.
	lowest := map[int64]int64{}
	if c.tried == byTurn {
		for _, e := range list {
			if set, below := c.setOf(e.run), e.run.key>>32; lowest[set] == 0 || below < lowest[set] {
				lowest[set] = below
			}
		}
	}
	slices.SortFunc(list, func(a, b claimedSeq) int { return cmp.Compare(a.seq, b.seq) })
	size, counted := int64(c.batch()), map[int64]int64{}
	for i := range list {
		set := c.setOf(list[i].run)
		list[i].key = (lowest[set]/size+counted[set]/size)<<32 | set
		counted[set]++
	}
}
