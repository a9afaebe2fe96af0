package pgstore

import (
	"cmp"
	"context"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

// Both statements that check leases take them as groups g, like those of settle.go. Their
// arrays are hidden in subqueries for the reason that insertSQL gives.

// hasErased is the condition that a message of the group g has been erased.
const hasErased = `EXISTS (
	SELECT FROM {schema}.cancellations k
	WHERE k.consumer = @consumer::bigint AND k.seq BETWEEN g.block AND g.block + 63 AND k.erased AND (g.mask >> (k.seq & 63)::int) & 1 = 1 OFFSET 0)`

// completeSQL trusts the transaction's snapshot only while the leases that it sees
// have not run out, since until then nobody can have taken them over. With @checked,
// the caller has made sure of the leases outside the transaction.
//
// If another transaction has completed some of the deliveries, it lists the rows that it
// wrote for the others, for undoCompletionsSQL.
const completeSQL = `
	WITH leases AS MATERIALIZED (
		SELECT @checked::boolean OR NOT EXISTS (
			SELECT FROM unnest((SELECT @blocks::bigint[]), (SELECT @tokens::bigint[]), (SELECT @masks::bigint[])) g(block, token, mask)
			WHERE g.mask & ~(
				SELECT coalesce(bit_or(d.mask), 0) FROM {schema}.deliveries d
				WHERE d.seq BETWEEN g.block AND g.block + 63 AND d.consumer + 0 = @consumer::bigint AND d.token = g.token AND d.due > clock_timestamp()
			) <> 0 OR ` + hasErased + `
		) AS current
	), completed AS (
		INSERT INTO {schema}.tx_completions
		SELECT unnest((SELECT @seqs::bigint[])), @consumer::bigint, unnest((SELECT @attempts::bigint[])) FROM leases
		WHERE current AND {database} = @database::text
		ON CONFLICT DO NOTHING RETURNING seq
	)
	SELECT {database}, (SELECT current FROM leases), count(*) = cardinality(@seqs::bigint[]),
		CASE WHEN count(*) < cardinality(@seqs::bigint[]) THEN array_agg(seq)::text END
	FROM completed`

const undoCompletionsSQL = `
	WITH undone AS (
		DELETE FROM {schema}.tx_completions WHERE seq = ANY (@written::text::bigint[]) AND consumer = @consumer::bigint RETURNING 1
	)
	SELECT count(*) FROM undone`

const leasesAreCurrentSQL = `
	SELECT NOT EXISTS (
		SELECT FROM unnest(@blocks::bigint[], @tokens::bigint[], @masks::bigint[]) g(block, token, mask)
		WHERE g.mask <> g.mask & (
			SELECT coalesce(bit_or(d.mask), 0) FROM {schema}.deliveries d
			WHERE d.seq BETWEEN g.block AND g.block + 63 AND d.consumer + 0 = @consumer::bigint AND d.token = g.token
		) & ~(
			SELECT coalesce(bit_or(1::bigint << (x.seq & 63)::int), 0) FROM {schema}.tx_completions x
			WHERE x.seq BETWEEN g.block AND g.block + 63 AND x.consumer = @consumer::bigint
		) OR ` + hasErased + `
	)`

func (w txWriter) Complete(ctx context.Context, req store.CompleteRequest) (bool, error) {
	return w.complete(ctx, []store.CompleteRequest{req})
}

func (s transactions) CompleteAll(ctx context.Context, tx store.Tx, reqs []store.CompleteRequest) (bool, error) {
	w, err := s.writer(tx)
	if err != nil || len(reqs) == 0 {
		return err == nil, err
	}
	// Two transactions with deliveries in common must take them in one order, or deadlock.
	return w.complete(ctx, slices.SortedFunc(slices.Values(reqs), func(a, b store.CompleteRequest) int { return cmp.Compare(a.Lease.Seq, b.Lease.Seq) }))
}

func (w txWriter) complete(ctx context.Context, reqs []store.CompleteRequest) (bool, error) {
	gs := groups{byKey: map[groupKey]*group{}}
	for _, req := range reqs {
		gs.add(req.Lease, groupKey{})
	}
	p := addGroups(gs.list, params{
		"consumer": hash(reqs[0].Lease.Consumer), "checked": false,
		"seqs":     column(reqs, func(r store.CompleteRequest) int64 { return r.Lease.Seq }),
		"attempts": column(reqs, func(r store.CompleteRequest) int64 { return int64(max(r.Counts.Attempts, 1)) }),
	})
	var current, completed bool
	var written *string
	err := w.onOwnDatabase(ctx, w.pinned, completeSQL, p, &current, &completed, &written)
	if err == nil && !current {
		// The snapshot may be older than the last renewal.
		t := w.store.begin(relaxed)
		into(t.add(leasesAreCurrentSQL, p), &current)
		if err := t.commit(ctx, w.store.own, "check a lease"); err != nil || !current {
			return false, err
		}
		p["checked"] = true
		err = w.onOwnDatabase(ctx, w.pinned, completeSQL, p, &current, &completed, &written)
	}
	if err == nil && written != nil {
		p["written"] = *written
		err = w.pinned(ctx, undoCompletionsSQL, p, new(int64))
	}
	return completed && err == nil, wrap("complete", err)
}
