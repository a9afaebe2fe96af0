package pgstore

import (
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

const withdrawTermsSQL = `DELETE FROM {schema}.terms WHERE process = @process::text`

const declareSQL = `
	INSERT INTO {schema}.terms (process, consumer, key_order, retention, expires)
	SELECT @process::text, asked.*, {now} + @duration::bigint * {us}
	FROM unnest(@consumers::bigint[], @orders::smallint[], @retentions::bigint[]) asked`

// setRetentionSQL returns the terms in force. This process's own declaration counts
// even if its time has already run out.
const setRetentionSQL = `
	WITH longest AS MATERIALIZED (
		SELECT max(retention) AS retention FROM {schema}.terms
		WHERE consumer = @consumer::bigint AND (expires > {now} OR process = @process::text)
	), changed AS (
		UPDATE {schema}.consumers c SET retention = l.retention FROM longest l WHERE c.id = @consumer::bigint AND c.retention <> l.retention
	)
	SELECT (SELECT key_order FROM {schema}.consumers WHERE id = @consumer::bigint), retention FROM longest`

const unservedSQL = `
	SELECT s.type FROM {schema}.subscriptions s
	WHERE s.consumer = @consumer::bigint AND CASE
		WHEN (SELECT paused FROM {schema}.consumers WHERE id = @consumer::bigint) THEN false
		WHEN EXISTS (SELECT FROM {schema}.processes p WHERE p.consumer = s.consumer AND p.type = s.type AND p.expires > {now} OFFSET 0) THEN false
		ELSE (
			SELECT due FROM {schema}.deliveries d
			WHERE d.consumer = s.consumer AND d.type = s.type AND {unsorted} AND d.due <= {now} ORDER BY d.due LIMIT 1
		) IS NOT NULL OR (
			SELECT due FROM {schema}.deliveries d WHERE d.consumer = s.consumer AND d.type = s.type AND {sorted} ORDER BY d.tenant LIMIT 1
		) IS NOT NULL END`

type fleet struct{ *Store }

func (s fleet) Declare(ctx context.Context, req store.DeclareRequest) (store.DeclareResult, error) {
	names := slices.Sorted(maps.Keys(req.Asks))
	if err := s.addConsumers(ctx, names); err != nil {
		return store.DeclareResult{}, err
	}
	res := store.DeclareResult{InForce: make(map[string]store.Terms, len(names))}
	var changed bool
	t := s.begin(durable)
	t.lock(routesLock)
	t.add(withdrawTermsSQL, params{"process": req.Process})
	t.add(declareSQL, params{
		"process": req.Process, "duration": micros(req.Duration), "consumers": column(names, hash),
		"orders":     column(names, func(name string) int16 { return int16(req.Asks[name].Order) }),
		"retentions": column(names, func(name string) int64 { return micros(req.Asks[name].Retention) }),
	})
	for _, name := range names {
		t.setOrder(name, req.Process, nil, &changed)
		var order, retention int64
		each(t.add(setRetentionSQL, params{"consumer": hash(name), "process": req.Process}), []any{&order, &retention}, func() {
			terms := store.Terms{Order: store.Order(order), Retention: math.MaxInt64}
			if retention <= terms.Retention.Microseconds() {
				terms.Retention = time.Duration(retention) * time.Microsecond
			}
			res.InForce[name] = terms
		})
	}
	if err := t.confirm(ctx, s.own, "declare terms"); err != nil {
		return store.DeclareResult{}, err
	}
	if changed {
		if err := s.advanceRoutes(ctx, "declare terms"); err != nil {
			return store.DeclareResult{}, err
		}
	}

	// This search has no cursor, so it runs after the locks are released.
	t = s.begin(relaxed)
	for _, name := range names {
		sub := store.Subscription{Consumer: name}
		each(t.add(unservedSQL, params{"consumer": hash(name)}), []any{&sub.Type}, func() { res.Unserved = append(res.Unserved, sub) })
	}
	err := t.commit(ctx, s.own, "look for unserved subscriptions")
	return res, err
}
