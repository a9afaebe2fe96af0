package pgstore

import (
	"context"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

type admin struct{ *Store }

const (
	withdrawSQL = `DELETE FROM {schema}.processes WHERE process = $1::text`
	announceSQL = `
		INSERT INTO {schema}.processes (process, consumer, type, expires)
		SELECT DISTINCT $1::text, consumer, type, {now} + $4::bigint * {us} FROM unnest($2::bigint[], $3::text[]) s(consumer, type)
		ON CONFLICT (process, consumer, type) DO UPDATE SET expires = excluded.expires`
)

func (s admin) Announce(ctx context.Context, req store.AnnounceRequest) error {
	t := s.begin(relaxed)
	t.add(withdrawSQL, req.Process)
	t.add(announceSQL, req.Process,
		column(req.Serves, func(s store.Subscription) int64 { return hash(s.Consumer) }),
		column(req.Serves, func(s store.Subscription) string { return s.Type }), micros(req.Duration))
	return t.commit(ctx, s.own, "announce")
}

const consumersSQL = `
	WITH by_state AS (
		SELECT consumer, state, due <= {now} AS is_due, sum(bit_count(mask::bit(64))) AS n, min(due) AS oldest
		FROM {schema}.deliveries GROUP BY 1, 2, 3
	)
	SELECT c.name, c.key_order, c.paused,
		coalesce(sum(n) FILTER (WHERE state IN ({waiting}, {arrived}) OR state = {leased} AND is_due), 0)::bigint,
		coalesce(sum(n) FILTER (WHERE state = {queued}), 0)::bigint,
		coalesce(sum(n) FILTER (WHERE state = {leased} AND NOT is_due), 0)::bigint,
		coalesce(sum(n) FILTER (WHERE state = {failed}), 0)::bigint,
		coalesce(sum(n) FILTER (WHERE state IN ({dead_holding}, {dead})), 0)::bigint,
		coalesce(extract(epoch FROM {now} - min(oldest) FILTER (WHERE is_due AND (state <= {leased} OR state = {arrived}))) * 1000000, 0)::bigint,
		served.types, served.processes
	FROM {schema}.consumers c
	LEFT JOIN by_state d ON d.consumer = c.id,
	LATERAL (
		SELECT array_agg(s.type ORDER BY s.type) AS types, array_agg((
			SELECT count(*) FROM {schema}.processes p WHERE p.consumer = c.id AND p.type = s.type AND p.expires > {now}
		) ORDER BY s.type) AS processes
		FROM {schema}.subscriptions s WHERE s.consumer = c.id
	) served
	WHERE served.types IS NOT NULL OR d.consumer IS NOT NULL
	GROUP BY c.id, served.types, served.processes ORDER BY c.name`

func (s admin) Consumers(ctx context.Context) (list []store.ConsumerStatus, err error) {
	var c store.ConsumerStatus
	var order, oldest int64
	var types []string
	var processes []int64
	t := s.begin(scanning)
	dest := []any{&c.Name, &order, &c.Paused, &c.Pending, &c.Blocked, &c.Processing, &c.Failed, &c.Dead, &oldest, &types, &processes}
	each(t.add(consumersSQL), dest, func() {
		c.Order, c.OldestDue, c.Types = store.Order(order), time.Duration(oldest)*time.Microsecond, nil
		for i, name := range types {
			c.Types = append(c.Types, store.TypeStatus{Name: name, Processes: int(processes[i])})
		}
		list = append(list, c)
	})
	err = t.commit(ctx, s.pool, "describe consumers")
	return list, err
}

// findSQL repeats a message's payload only on the first of its rows.
func findSQL(column string) string {
	return `
	SELECT coalesce(m.seq, 0), m.id, m.type, coalesce(m.key, ''), m.encoding, m.published, m.nonce, m.cancelled, o.n,
		CASE o.n WHEN 1 THEN m.headers END, CASE o.n WHEN 1 THEN m.payload END,
		coalesce(o.consumer, ''), o.state, o.attempts, ` + epoch("o.due") + `, o.errors, o.errors_at
	FROM (SELECT * FROM {schema}.messages WHERE ` + column + ` = $1::text ORDER BY seq DESC LIMIT $2::int) m,
	LATERAL (
		SELECT consumer, state, attempts, due, errors, errors_at, row_number() OVER (ORDER BY consumer) AS n
		FROM {schema}.overview o WHERE o.id = m.id
	) o
	ORDER BY m.seq DESC, m.id, o.n`
}

func (s admin) Find(ctx context.Context, req store.FindRequest) (list []store.MessageStatus, err error) {
	t := s.begin(relaxed)
	sql, value := findSQL("id"), req.ID
	if req.ID == "" {
		sql, value = findSQL("key"), req.Key
	}
	var m store.MessageStatus
	var d store.DeliveryStatus
	var encoding int16
	var published, n int64
	var due *int64
	var state string
	var errs []string
	var errsAt []int64
	dest := []any{
		&m.Seq, &m.Message.ID, &m.Message.Type, &m.Message.Key, &encoding, &published, &m.Message.Nonce, &m.Cancelled, &n,
		&m.Message.Headers, &m.Message.Payload, &d.Consumer, &state, &d.Attempts, &due, &errs, &errsAt,
	}
	each(t.add(sql, value, req.Limit), dest, func() {
		if n == 1 {
			m.Message.Encoding, m.Message.PublishedAt = uint8(encoding), time.UnixMicro(published)
			list = append(list, m)
		}
		found := &list[len(list)-1]
		if m.Seq == 0 {
			found.ScheduledFor = timeOrZero(due)
			return
		}
		d.State, d.Due, d.Errors = store.State(state), timeOrZero(due), nil
		for i, text := range slices.Backward(errs) {
			d.Errors = append(d.Errors, store.Failure{At: time.UnixMicro(errsAt[i]), Error: text})
		}
		found.Deliveries = append(found.Deliveries, d)
	})
	err = t.commit(ctx, s.pool, "find messages")
	return list, err
}

var schedulesSQL = `
	SELECT id, type, coalesce(key, ''), ` + epoch("at") + ` FROM {schema}.messages
	WHERE seq IS NULL AND NOT cancelled AND (at, id) > ($1::timestamptz, $2::text) AND $3::text IN ('', type)
	ORDER BY at, id LIMIT $4::int`

func (s admin) Schedules(ctx context.Context, req store.SchedulesRequest) (list []store.Schedule, err error) {
	if req.AfterID == "" {
		req.AfterAt = time.Time{}
	}
	var one store.Schedule
	var at int64
	t := s.begin(relaxed)
	each(t.add(schedulesSQL, req.AfterAt.UTC(), req.AfterID, req.Type, req.Limit), []any{&one.ID, &one.Type, &one.Key, &at}, func() {
		one.At = time.UnixMicro(at)
		list = append(list, one)
	})
	err = t.commit(ctx, s.pool, "list schedules")
	return list, err
}

const setPausedSQL = `
	WITH changed AS (
		UPDATE {schema}.consumers c SET paused = $3::boolean
		WHERE id = $1::bigint AND name = $2::text AND EXISTS (SELECT FROM {schema}.subscriptions s WHERE s.consumer = c.id)
		RETURNING 1
	)
	SELECT count(*) > 0 FROM changed`

func (s admin) SetPaused(ctx context.Context, consumer string, paused bool) (known bool, err error) {
	err = s.changeRoutes(ctx, "pause or resume", func(t *transaction) {
		into(t.add(setPausedSQL, hash(consumer), consumer, paused), &known)
	})
	return known, err
}

const (
	endSubscriptionsSQL = `
		WITH ended AS (DELETE FROM {schema}.subscriptions WHERE consumer = $1::bigint AND $2::text IN ('', type) RETURNING 1)
		SELECT count(*) FROM ended`
	unsubscribed = `NOT EXISTS (SELECT FROM {schema}.subscriptions WHERE consumer = $1::bigint)`
	unpauseSQL   = `UPDATE {schema}.consumers SET paused = false WHERE id = $1::bigint AND paused AND ` + unsubscribed

	orphans        = `FROM {schema}.deliveries WHERE consumer = $1::bigint AND $2::text IN ('', type)`
	discardRunsSQL = `
		WITH gone AS (
			DELETE FROM {schema}.deliveries WHERE ctid = ANY (ARRAY(SELECT ctid ` + orphans + ` LIMIT 500 FOR UPDATE SKIP LOCKED))
			RETURNING seq, mask, type, key
		), touched AS (
			INSERT INTO {schema}.touched_keys (consumer, keys)
			SELECT $1::bigint, array_agg(key) FROM gone WHERE key IS NOT NULL HAVING count(*) > 0
		), recorded AS (
			INSERT INTO {schema}.history (seq, consumer, type, ending)
			SELECT (seq & -64) + b, $1::bigint, type, 'discarded' FROM gone, generate_series(0, 63) b WHERE (mask >> b) & 1 = 1
			ON CONFLICT (seq, consumer) DO UPDATE SET ending = excluded.ending
			RETURNING 1
		)
		SELECT count(*) FROM recorded`
	forgetKeysSQL  = `DELETE FROM {schema}.touched_keys WHERE consumer = $1::bigint AND ` + unsubscribed
	orphansLeftSQL = `SELECT EXISTS (SELECT ` + orphans + `)`
)

func (s admin) Unsubscribe(ctx context.Context, req store.UnsubscribeRequest) (res store.UnsubscribeResult, err error) {
	id := hash(req.Consumer)
	if err := s.changeRoutes(ctx, "unsubscribe", func(t *transaction) {
		into(t.add(endSubscriptionsSQL, id, req.Type), &res.Ended)
		t.add(unpauseSQL, id)
	}); err != nil {
		return res, err
	}
	t := s.begin(scanning)
	t.lockKeys(req.Consumer)
	into(t.add(discardRunsSQL, id, req.Type), &res.Discarded)
	t.add(forgetKeysSQL, id)
	into(t.add(orphansLeftSQL, id, req.Type), &res.More)
	err = t.commit(ctx, s.pool, "unsubscribe")
	return res, err
}
