package pgstore

import (
	"context"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// A schedule is a message without a number, which keeps it out of every index
// that delivery reads. Its row lock is what sets promoting against cancelling.

const scheduleSQL = `
	WITH written AS (
		INSERT INTO {schema}.messages AS m (id, type, key, headers, payload, encoding, published, nonce, at)
		VALUES ($1::text, $2::text, nullif($3::text, ''), $4::bytea, $5::bytea, $6::smallint, $7::bigint, $8::bigint, $9::timestamptz)
		ON CONFLICT (id) DO UPDATE SET
			type = excluded.type, key = excluded.key, headers = excluded.headers, payload = excluded.payload,
			encoding = excluded.encoding, published = excluded.published, nonce = excluded.nonce, at = excluded.at, cancelled = false
		WHERE m.seq IS NULL AND CASE WHEN m.cancelled THEN (m.nonce, m.type) <> (excluded.nonce, excluded.type) ELSE m.type = excluded.type END
		RETURNING 1
	)
	SELECT count(*) > 0 FROM written`

func scheduleArgs(req store.ScheduleRequest) []any {
	m := req.Message
	return []any{m.ID, m.Type, m.Key, m.Headers, m.Payload, int16(m.Encoding), m.PublishedAt.UnixMicro(), m.Nonce, req.At.UTC()}
}

// The test of seq is written so that only the primary key can serve the search.
const cancelSQL = `
	WITH stopped AS (
		UPDATE {schema}.messages SET cancelled = true, at = {now}
		WHERE id = $1::text AND coalesce(seq, 0) = 0 AND NOT cancelled
		RETURNING 1
	)
	SELECT count(*) > 0 FROM stopped`

// promoteSQL numbers due schedules and makes their runs, as an insert would.
const promoteSQL = `
	WITH due AS MATERIALIZED (
		SELECT id, row_number() OVER (ORDER BY at, published, id)::int - 1 AS place FROM (
			SELECT id, at, published FROM {schema}.messages
			WHERE seq IS NULL AND NOT cancelled AND at <= {now} AND type = ANY (ARRAY(SELECT type FROM {schema}.subscriptions))
			ORDER BY at, id LIMIT $1::int FOR UPDATE SKIP LOCKED
		) locked
	), taken AS MATERIALIZED (
		SELECT ARRAY(SELECT nextval({blocks}) FROM generate_series(1, (SELECT (count(*) + 63) / 64 FROM due))) AS blocks
	), promoted AS (
		UPDATE {schema}.messages m SET
			seq = (SELECT blocks[place / 64 + 1] FROM taken) + place % 64, at = {now},
			consumers = (SELECT string_agg(int8send(s.consumer), ''::bytea) FROM {schema}.subscriptions s WHERE s.type = m.type)
		FROM due WHERE m.id BETWEEN due.id AND due.id
		RETURNING m.seq, m.type, m.key IS NOT NULL AS has_key, coalesce(length(m.payload), 0) AS size
	), runs AS (
		INSERT INTO {schema}.deliveries (seq, mask, consumer, due, since, size, state, type)
		SELECT min(p.seq), bit_or(1::bigint << (p.seq & 63)::int), c.id, {now}, {now}, max(p.size), c.state, p.type
		FROM promoted p, LATERAL (
			SELECT c.id, CASE WHEN p.has_key AND c.key_order <> 0 THEN {arrived} ELSE {waiting} END AS state
			FROM {schema}.subscriptions s JOIN {schema}.consumers c ON c.id = s.consumer WHERE s.type = p.type OFFSET 0
		) c
		GROUP BY p.seq >> 6, c.id, c.state, p.type
		RETURNING consumer
	)
	SELECT (SELECT count(*) FROM promoted),
		ARRAY(SELECT name FROM {schema}.consumers WHERE id = ANY (ARRAY(SELECT consumer FROM runs))),
		coalesce((
			SELECT (extract(epoch FROM least(at, {now} + interval '8760 hours') - {now}) * 1000000)::bigint
			FROM {schema}.messages WHERE seq IS NULL AND NOT cancelled AND at > {now} ORDER BY at LIMIT 1
		), 0)`

type scheduler struct{ *Store }

func (s scheduler) Schedule(ctx context.Context, req store.ScheduleRequest) (store.Placement, error) {
	var written bool
	var found string
	t := s.begin(durable)
	into(t.add(scheduleSQL, scheduleArgs(req)...), &written)
	into(t.add(holdersSQL, []string{req.Message.ID}), &found)
	if err := t.commit(ctx, s.pool, "schedule"); err != nil {
		return store.Placement{}, err
	}
	if written {
		return store.Placement{Status: store.Stored}, nil
	}
	holders, err := parseHolders(found)
	return holders[req.Message.ID].placement(), err
}

func (s scheduler) Cancel(ctx context.Context, id string) (stopped bool, err error) {
	t := s.begin(durable)
	into(t.add(cancelSQL, id), &stopped)
	err = t.commit(ctx, s.pool, "cancel a schedule")
	return stopped && err == nil, err
}

func (s scheduler) Promote(ctx context.Context, req store.PromoteRequest) (res store.PromoteResult, err error) {
	var next int64
	// A promotion that a crash undid could be cancelled after it was delivered, so
	// it is flushed. One at a time, so that schedules join their keys in due order.
	t := s.begin(durable)
	t.lock("promote")
	into(t.add(promoteSQL, req.Limit), &res.Promoted, &res.Waiting, &next)
	err = t.commit(ctx, s.pool, "promote schedules")
	res.Next = time.Duration(next) * time.Microsecond
	return res, err
}
