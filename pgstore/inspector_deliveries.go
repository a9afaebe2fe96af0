package pgstore

import (
	"context"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// No index has one consumer's deliveries by number, since every publish would pay for it.
// So a page is first looked for among the next few rows in order. If those do not fill
// it, one pass over the table does.
//
// The statements that search return the page as two arrays, of numbers and of consumers,
// and then whether it is complete. A consumer has at most 64 runs in a block, so 128 runs
// to spare make up for those before the page in its first block, and after it in its last.

// nearRows is how many runs, or messages of a key, are read in order.
const nearRows = 2000

// inState is the condition that the run d shows as @state, if that is set.
const inState = `CASE @state::text WHEN '' THEN true
	WHEN 'pending' THEN d.state = {waiting} OR d.state = {arrived} OR d.state = {leased} AND d.due <= {now}
	WHEN 'blocked' THEN d.state = {queued} AND d.key IS NOT NULL
	WHEN 'processing' THEN d.state = {leased} AND d.due > {now}
	WHEN 'failed' THEN d.state = {failed}
	WHEN 'dead' THEN d.state IN ({dead_holding}, {dead}) ELSE false END`

const nearRunsSQL = `
	WITH near AS MATERIALIZED (
		SELECT seq, mask, consumer, state, due, key FROM {schema}.deliveries WHERE seq >= @after_seq::bigint & -64 ORDER BY seq LIMIT @near::int
	), edge AS MATERIALIZED (
		SELECT CASE WHEN count(*) = @near::int THEN max(seq) & -64 END AS block FROM near
	), page AS (
		SELECT (d.seq & -64) + b AS seq, d.consumer
		FROM (SELECT * FROM near d WHERE d.consumer = @consumer::bigint AND ` + inState + ` ORDER BY seq LIMIT @limit::int + 128) d, generate_series(0, 63) b
		WHERE (d.mask >> b) & 1 = 1 AND ((d.seq & -64) + b, d.consumer) > (@after_seq::bigint, @after_consumer::bigint)
			AND d.seq >= (SELECT block FROM edge) IS NOT true
		ORDER BY 1 LIMIT @limit::int
	)
	SELECT array_agg(seq), array_agg(consumer), count(*) = @limit::int OR (SELECT block FROM edge) IS NULL FROM page`

const farRunsSQL = `
	SELECT array_agg(seq), array_agg(consumer), true FROM (
		SELECT (d.seq & -64) + b AS seq, d.consumer
		FROM (
			SELECT seq, mask, consumer FROM {schema}.deliveries d
			WHERE d.consumer = @consumer::bigint AND d.seq + 0 >= @after_seq::bigint & -64 AND ` + inState + ` ORDER BY d.seq + 0 LIMIT @limit::int + 128
		) d, generate_series(0, 63) b
		WHERE (d.mask >> b) & 1 = 1 AND ((d.seq & -64) + b, d.consumer) > (@after_seq::bigint, @after_consumer::bigint)
		ORDER BY 1 LIMIT @limit::int
	) page`

const nearKeySQL = `
	WITH near AS MATERIALIZED (
		SELECT seq FROM {schema}.messages WHERE key <= @key::text AND (key, seq) >= (@key::text, @after_seq::bigint) ORDER BY key, seq LIMIT @near::int
	), page AS (
		SELECT m.seq, d.consumer FROM near m, LATERAL (
			SELECT mask, consumer, state, due, key FROM {schema}.deliveries d WHERE d.seq BETWEEN m.seq & -64 AND m.seq OFFSET 0
		) d
		WHERE (d.mask >> (m.seq & 63)::int) & 1 = 1 AND (@any_consumer::boolean OR d.consumer = @consumer::bigint) AND ` + inState + `
			AND (m.seq, d.consumer) > (@after_seq::bigint, @after_consumer::bigint)
		ORDER BY 1, 2 LIMIT @limit::int
	)
	SELECT array_agg(seq), array_agg(consumer), count(*) = @limit::int OR (SELECT count(*) FROM near) < @near::int FROM page`

const farKeySQL = `
	SELECT array_agg(seq), array_agg(consumer), true FROM (
		SELECT m.seq, d.consumer FROM {schema}.messages m JOIN {schema}.deliveries d ON d.seq & -64 = m.seq & -64
		WHERE m.key = @key::text AND m.seq >= @after_seq::bigint AND (d.key IS NULL OR d.key = @key::text)
			AND (d.mask >> (m.seq & 63)::int) & 1 = 1 AND (@any_consumer::boolean OR d.consumer = @consumer::bigint) AND ` + inState + `
			AND (m.seq, d.consumer) > (@after_seq::bigint, @after_consumer::bigint)
		ORDER BY m.seq + 0, d.consumer LIMIT @limit::int
	) page`

// farDeadKeySQL is farKeySQL for dead letters, which have an index by number. A search by key
// asks for them first, since one may hold up all the rest.
const farDeadKeySQL = `
	SELECT array_agg(seq), array_agg(consumer), true FROM (
		SELECT h.seq, h.consumer FROM {schema}.messages m JOIN {schema}.history h ON h.seq = m.seq
		WHERE m.key = @key::text AND m.seq >= @after_seq::bigint AND h.ending = 'dead' AND (@any_consumer::boolean OR h.consumer = @consumer::bigint)
			AND (h.seq, h.consumer) > (@after_seq::bigint, @after_consumer::bigint)
		ORDER BY h.seq, h.consumer LIMIT @limit::int
	) page`

// describeSQL has a row for each delivery of a page, in order. Its state is empty if its message is erased.
const describeSQL = `
	SELECT p.seq, p.consumer, coalesce(o.consumer, ''), coalesce(o.state, ''), coalesce(o.id, ''), coalesce(o.type, ''), coalesce(o.key, ''),
		coalesce(o.tenant, ''), coalesce((SELECT published FROM {schema}.messages m WHERE m.seq = p.seq), 0), coalesce(o.attempts, 0),
		(extract(epoch FROM o.due) * 1000000)::bigint, coalesce(o.errors[1], ''), o.errors_at[1]
	FROM unnest(@seqs::bigint[], @consumers::bigint[]) p(seq, consumer)
	LEFT JOIN LATERAL (
		SELECT * FROM {schema}.overview o WHERE o.seq = p.seq AND o.consumer = (SELECT name FROM {schema}.consumers c WHERE c.id = p.consumer) LIMIT 1
	) o ON true
	ORDER BY p.seq, p.consumer`

var unfinished = []store.State{store.Pending, store.Blocked, store.Processing, store.Failed, store.DeadLettered}

// Deliveries searches again where part of a page turns out to be erased or to have moved on,
// since a short page tells the caller that there is no more.
func (s inspector) Deliveries(ctx context.Context, req store.DeliveriesRequest) (list []store.OpenDelivery, err error) {
	p := params{
		"key": req.Key, "any_consumer": req.Consumer == "", "consumer": hash(req.Consumer), "near": nearRows,
		"state": string(req.State), "after_seq": req.After.Seq, "after_consumer": hash(req.After.Consumer),
	}
	for len(list) < req.Limit {
		wanted := req.Limit - len(list)
		p["limit"] = wanted
		seqs, consumers, err := s.search(ctx, req, p)
		if err != nil || len(seqs) == 0 {
			return list, err
		}
		described, last, err := s.describe(ctx, seqs, consumers, req.State)
		if list = append(list, described...); err != nil || len(seqs) < wanted {
			return list, err
		}
		p["after_seq"], p["after_consumer"] = last.seq, last.consumer
	}
	return list, nil
}

func (s inspector) search(ctx context.Context, req store.DeliveriesRequest, p params) (seqs, consumers []int64, err error) {
	near, far, farMode := nearRunsSQL, farRunsSQL, surveying
	switch {
	case req.Key != "" && req.State == store.DeadLettered:
		near, far = nearKeySQL, farDeadKeySQL
	case req.Key != "":
		near, far, farMode = nearKeySQL, farKeySQL, hashing
	}
	var complete bool
	run := func(m mode, template string) error {
		t := s.begin(m)
		into(t.add(template, p), &seqs, &consumers, &complete)
		return t.commit(ctx, s.pool, "list deliveries")
	}
	if err = run(relaxed, near); err == nil && !complete {
		err = run(farMode, far)
	}
	return seqs, consumers, err
}

// describe returns those of the deliveries that are unfinished and in the wanted state, and the last of them all.
func (s inspector) describe(ctx context.Context, seqs, consumers []int64, wanted store.State) (list []store.OpenDelivery, last deliveryKey, err error) {
	var d store.OpenDelivery
	var published int64
	var due, failedAt *int64
	dest := []any{
		&last.seq, &last.consumer, &d.Ref.Consumer, (*string)(&d.State), &d.ID, &d.Type, &d.Key, &d.Tenant,
		&published, &d.Attempts, &due, &d.Failure.Error, &failedAt,
	}
	t := s.begin(relaxed)
	each(t.add(describeSQL, params{"seqs": seqs, "consumers": consumers}), dest, func() {
		if slices.Contains(unfinished, d.State) && (wanted == "" || wanted == d.State) {
			d.Ref.Seq, d.PublishedAt, d.Due, d.Failure.At = last.seq, time.UnixMicro(published), timeOrZero(due), timeOrZero(failedAt)
			list = append(list, d)
		}
	})
	err = t.commit(ctx, s.pool, "list deliveries")
	return list, last, err
}
