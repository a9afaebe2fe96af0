package pgstore

import (
	"context"

	"github.com/msgflux-go/msgflux/store"
)

// A schedule is a message without a number, which keeps it out of every index
// that delivery reads. Its row lock is what sets promoting against cancelling.
//
// Both statements write only on the database @database, unless that is null.

// scheduleSQL keeps a rising number in the column for the consumers, to order the
// schedules of one instant.
const scheduleSQL = `
	WITH written AS (
		INSERT INTO {schema}.messages AS m (id, type, key, tenant, headers, payload, encoding, published, nonce, at, consumers, ttl, due_at)
		SELECT @id::text, @type::text, nullif(@key::text, ''), nullif(@tenant::text, ''), @headers::bytea, @payload::bytea,
			@encoding::smallint, @published::bigint, @nonce::bigint, @at::timestamptz, int8send(nextval({blocks})), @ttl::bigint, @at::timestamptz
		WHERE coalesce({database} = @database::text, true)
		ON CONFLICT (id) DO UPDATE SET
			type = excluded.type, key = excluded.key, tenant = excluded.tenant, headers = excluded.headers, payload = excluded.payload,
			encoding = excluded.encoding, published = excluded.published, nonce = excluded.nonce, at = excluded.at,
			consumers = excluded.consumers, ttl = excluded.ttl, due_at = excluded.due_at, cancelled = false
		WHERE m.seq IS NULL AND CASE WHEN m.cancelled THEN (m.nonce, m.type) <> (excluded.nonce, excluded.type) ELSE m.type = excluded.type END
		RETURNING at
	), rewound AS (
		INSERT INTO {schema}.rewinds (consumer, at, due) SELECT {schedules}, {now}, at FROM written WHERE at < {now} - {slack}
	)
	SELECT {database}, count(*) > 0 FROM written`

func scheduleParams(req store.ScheduleRequest) params {
	m := req.Message
	return params{
		"id": m.ID, "type": m.Type, "key": m.Key, "tenant": m.Tenant, "headers": m.Headers, "payload": m.Payload, "encoding": int16(m.Encoding),
		"published": m.PublishedAt.UnixMicro(), "nonce": m.Nonce, "at": req.At.UTC(), "ttl": microsOrNull(m.TTL), "database": nil,
	}
}

// The test of seq is written so that only the primary key can serve the search.
const cancelSQL = `
	WITH stopped AS (
		UPDATE {schema}.messages SET cancelled = true, at = {now}
		WHERE id = @id::text AND coalesce(seq, 0) = 0 AND NOT cancelled AND coalesce({database} = @database::text, true)
		RETURNING 1
	)
	SELECT {database}, count(*) > 0 FROM stopped`

type scheduler struct{ *Store }

func (s scheduler) Schedule(ctx context.Context, req store.ScheduleRequest) (store.Placement, error) {
	var written bool
	var found string
	// This needs no confirm: it locks a holder that stays, and a lock is a write.
	t := s.begin(durable)
	into(t.add(scheduleSQL, scheduleParams(req)), nil, &written)
	into(t.add(holdersSQL, params{"ids": []string{req.Message.ID}, "content": false}), &found)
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
	into(t.add(cancelSQL, params{"id": id, "database": nil}), nil, &stopped)
	err = t.confirm(ctx, s.pool, "cancel a schedule")
	return stopped && err == nil, err
}
