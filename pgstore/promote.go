package pgstore

import (
	"context"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// promoteSQL numbers due schedules and makes their runs and broadcasts, as an insert would. It
// reads only the schedules of types that have a subscription. It returns how many it
// promoted, for whom, the wait until the next, and the earliest that it saw due.
//
// A schedule's at and due_at are equal, unless code for schema version 1 has replaced it.
// Its ttl is then that of the message before, and is dropped.
const promoteSQL = `
	WITH start AS MATERIALIZED (
		SELECT least(@from_due::timestamptz, min(due)) AS due FROM {schema}.rewinds
		WHERE consumer = {schedules} AND at >= @rewinds_from::timestamptz
	), heads AS MATERIALIZED (
		SELECT subscribed.*, head.at AS due FROM (
			SELECT type, min(listener) AS listener FROM (
				SELECT type, NULL AS listener FROM {schema}.subscriptions UNION ALL SELECT type, consumer FROM {schema}.broadcast_subscriptions
			) s GROUP BY type
		) subscribed, LATERAL (
			SELECT at FROM {schema}.messages m
			WHERE num_nulls(m.seq) = 1 AND NOT m.cancelled AND m.type = subscribed.type AND m.at BETWEEN (SELECT due FROM start) AND {now}
			ORDER BY m.at LIMIT 1
		) head
	), due AS MATERIALIZED (
		SELECT id, listener, row_number() OVER (ORDER BY at, turn NULLS FIRST, published, id)::int - 1 AS place
		FROM heads h, LATERAL (
			SELECT id, at, consumers AS turn, published FROM {schema}.messages m
			WHERE num_nulls(m.seq) = 1 AND NOT m.cancelled AND m.type = h.type AND m.at BETWEEN h.due AND {now}
			ORDER BY m.at, m.consumers NULLS FIRST, m.published LIMIT @limit::int FOR UPDATE SKIP LOCKED
		) locked
		ORDER BY place LIMIT @limit::int
	), taken AS MATERIALIZED (
		SELECT ARRAY(SELECT nextval({blocks}) FROM generate_series(1, (SELECT (count(*) + 63) / 64 FROM due))) AS blocks
	), promoted AS (
		UPDATE {schema}.messages m SET
			seq = (SELECT blocks[place / 64 + 1] FROM taken) + place % 64, at = {now}, due_at = m.at, ttl = CASE WHEN m.due_at = m.at THEN m.ttl END,
			consumers = (SELECT string_agg(int8send(s.consumer), ''::bytea) FROM {schema}.subscriptions s WHERE s.type = m.type)
		FROM due WHERE m.id BETWEEN due.id AND due.id
		RETURNING m.seq, m.type, m.key IS NOT NULL AS has_key, coalesce(length(m.payload), 0) AS size, m.due_at + m.ttl * {us} AS expires,
			due.listener, CASE WHEN due.listener IS NOT NULL THEN m END AS heard
	), runs AS (
		INSERT INTO {schema}.deliveries (seq, mask, consumer, due, since, size, state, type, expires)
		SELECT min(p.seq), bit_or(1::bigint << (p.seq & 63)::int), c.id, {now}, {now}, max(p.size), c.state, p.type, p.expires
		FROM promoted p, LATERAL (
			SELECT c.id, CASE WHEN p.has_key AND c.key_order <> {unordered} THEN {arrived} ELSE {waiting} END AS state
			FROM {schema}.subscriptions s JOIN {schema}.consumers c ON c.id = s.consumer WHERE s.type = p.type OFFSET 0
		) c
		GROUP BY p.seq >> 6, c.id, c.state, p.type, p.expires
		RETURNING consumer
	), logged AS (
		INSERT INTO {schema}.broadcasts (xid, seq, published, nonce, ttl, due_at, encoding, id, type, key, tenant, headers, payload)
		SELECT pg_current_xact_id(), seq, published, nonce, ttl, due_at, encoding, id, type, key, tenant, headers, payload
		FROM (SELECT (heard).* FROM promoted WHERE listener IS NOT NULL) m
		RETURNING type
	), finished AS (
		INSERT INTO {schema}.finished (consumer, at, block, mask)
		SELECT listener, {now}, seq & -64, bit_or(1::bigint << (seq & 63)::int)
		FROM promoted WHERE listener IS NOT NULL AND (heard).consumers IS NULL GROUP BY listener, seq & -64
	)
	SELECT (SELECT count(*) FROM promoted),
		ARRAY(SELECT name FROM {schema}.consumers WHERE id = ANY (ARRAY(
			SELECT consumer FROM runs
			UNION ALL
			SELECT consumer FROM {schema}.broadcast_subscriptions WHERE type = ANY (ARRAY(SELECT DISTINCT type FROM logged))))),
		coalesce((
			SELECT (extract(epoch FROM least(at, {now} + interval '8760 hours') - {now}) * 1000000)::bigint
			FROM {schema}.messages WHERE seq IS NULL AND NOT cancelled AND at > {now} ORDER BY at LIMIT 1
		), 0),
		(SELECT (extract(epoch FROM min(due)) * 1000000)::bigint FROM heads)`

const behindPromotionsSQL = `
	SELECT count(*) > 0 FROM (SELECT type FROM {schema}.subscriptions UNION SELECT type FROM {schema}.broadcast_subscriptions) subscribed, LATERAL (
		SELECT FROM {schema}.messages m
		WHERE num_nulls(m.seq) = 1 AND NOT m.cancelled AND m.type = subscribed.type AND m.at < @from_due::timestamptz
		ORDER BY m.at LIMIT 1
	) head`

func (s scheduler) Promote(ctx context.Context, req store.PromoteRequest) (res store.PromoteResult, err error) {
	var next int64
	var first found
	search := s.promotions.search(s.writers.current())
	// A promotion that a crash undid could be cancelled after it was delivered, so
	// it is flushed. One at a time, so that schedules join their keys in due order.
	t := s.begin(durable)
	defer s.writers.look(t)()
	t.lock("promote")
	into(t.add(promoteSQL, search.start.addTo(params{"limit": req.Limit})), &res.Promoted, &res.Waiting, &next, &first.due)
	if err := t.commit(ctx, s.pool, "promote schedules"); err != nil {
		return store.PromoteResult{}, err
	}
	search.finish(first)
	s.checkBehind(search, behindPromotionsSQL, params{})
	if res.Next = time.Duration(next) * time.Microsecond; s.writers.current().resets != search.next.resets {
		res.Next = time.Microsecond // a slow writer has ended, and may have left schedules behind the cursor
	}
	return res, nil
}
