package pgstore

import (
	"context"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

type admin struct{ *Store }

const withdrawSQL = `DELETE FROM {schema}.processes WHERE process = @process::text`

const announceSQL = `
	INSERT INTO {schema}.processes (process, consumer, type, expires)
	SELECT DISTINCT @process::text, consumer, type, {now} + @duration::bigint * {us}
	FROM unnest(@consumers::bigint[], @types::text[]) s(consumer, type)
	ON CONFLICT (process, consumer, type) DO UPDATE SET expires = excluded.expires`

func (s admin) Announce(ctx context.Context, req store.AnnounceRequest) error {
	p := params{
		"process": req.Process, "duration": micros(req.Duration),
		"consumers": column(req.Serves, func(s store.Subscription) int64 { return hash(s.Consumer) }),
		"types":     column(req.Serves, func(s store.Subscription) string { return s.Type }),
	}
	t := s.begin(relaxed)
	t.add(withdrawSQL, p)
	t.add(announceSQL, p)
	return t.commit(ctx, s.own, "announce")
}

const consumersSQL = `
	WITH by_state AS (
		SELECT consumer, state, due <= {now} AS is_due, sum(bit_count(mask::bit(64))::int) AS n, min(due) AS oldest, min(since) AS made
		FROM {schema}.deliveries d GROUP BY 1, 2, 3
	)
	SELECT c.name, c.key_order, c.paused,
		coalesce(sum(n) FILTER (WHERE state IN ({waiting}, {arrived}) OR state = {leased} AND is_due), 0)::bigint,
		coalesce(sum(n) FILTER (WHERE state = {queued}), 0)::bigint,
		coalesce(sum(n) FILTER (WHERE state = {leased} AND NOT is_due), 0)::bigint,
		coalesce(sum(n) FILTER (WHERE state = {failed}), 0)::bigint,
		coalesce(sum(n) FILTER (WHERE state IN ({dead_holding}, {dead})), 0)::bigint,
		coalesce(extract(epoch FROM {now} - min(oldest) FILTER (WHERE is_due AND (state <= {leased} OR state = {arrived}))) * 1000000, 0)::bigint,
		coalesce(extract(epoch FROM {now} - min(made) FILTER (WHERE state NOT IN ({dead_holding}, {dead}))) * 1000000, 0)::bigint,
		coalesce(sum(n) FILTER (WHERE state = {dead_holding}), 0)::bigint,
		served.types, served.processes, served.broadcast, c.share::text, coalesce(c.quiet, 0), coalesce(c.max_wait, 0),
		(SELECT count(*) FROM {schema}.holds h WHERE h.consumer = c.id AND h.of_tenant),
		whole.since, coalesce(whole.until, 0), coalesce(whole.error, '')
	FROM {schema}.consumers c
	LEFT JOIN {schema}.holds whole ON whole.consumer = c.id AND NOT whole.of_tenant
	LEFT JOIN by_state d ON d.consumer = c.id,
	LATERAL (
		SELECT array_agg(s.type ORDER BY s.type, s.broadcast) AS types, array_agg((
			SELECT count(*) FROM {schema}.processes p WHERE p.consumer = c.id AND p.type = s.type AND p.expires > {now}
		) ORDER BY s.type, s.broadcast) AS processes, array_agg(s.broadcast ORDER BY s.type, s.broadcast) AS broadcast
		FROM (SELECT *, false AS broadcast FROM {schema}.subscriptions UNION ALL SELECT *, true FROM {schema}.broadcast_subscriptions) s
		WHERE s.consumer = c.id
	) served
	WHERE served.types IS NOT NULL OR d.consumer IS NOT NULL
	GROUP BY c.id, served.types, served.processes, served.broadcast, whole.since, whole.until, whole.error ORDER BY c.name`

func (s admin) Consumers(ctx context.Context) (list []store.ConsumerStatus, err error) {
	var c store.ConsumerStatus
	var order, oldest, age, quiet, maxWait int64
	var broadcast []bool
	var types []string
	var processes []int64
	var heldSince *int64
	var heldUntil int64
	var cause string
	t := s.begin(surveying)
	dest := []any{
		&c.Name, &order, &c.Paused, &c.Pending, &c.Blocked, &c.Processing, &c.Failed, &c.Dead, &oldest, &age, &c.KeysHeld, &types, &processes,
		&broadcast, (*storedShare)(&c.Share), &quiet, &maxWait, &c.HeldTenants, &heldSince, &heldUntil, &cause,
	}
	each(t.add(consumersSQL, nil), dest, func() {
		c.Order, c.OldestDue, c.Types = store.Order(order), time.Duration(oldest)*time.Microsecond, nil
		c.Oldest = durationOf(max(age, 0))
		c.Debounce = store.Debounce{Quiet: durationOf(quiet), MaxWait: durationOf(maxWait)}
		if c.Hold = nil; heldSince != nil {
			c.Hold = &store.Hold{Scope: store.Scope{Consumer: c.Name}, Since: time.UnixMicro(*heldSince), Until: time.UnixMicro(heldUntil), Error: cause}
		}
		for i, name := range types {
			c.Types = append(c.Types, store.TypeStatus{Name: name, Processes: int(processes[i]), Broadcast: broadcast[i]})
		}
		list = append(list, c)
	})
	err = t.commit(ctx, s.counting, "describe consumers")
	return list, err
}

// findSQL repeats a message's payload only on the first of its rows.
const findSQL = `
	SELECT m.published, m.nonce, m.encoding, m.id, coalesce(m.key, ''), coalesce(m.tenant, ''),
		CASE o.n WHEN 1 THEN m.headers END, CASE o.n WHEN 1 THEN m.payload END, coalesce(m.ttl, 0), (extract(epoch FROM m.due_at) * 1000000)::bigint,
		m.type, coalesce(m.seq, 0), m.cancelled, o.n,
		coalesce(o.consumer, ''), o.state, o.attempts, (extract(epoch FROM o.due) * 1000000)::bigint, o.errors, o.errors_at
	FROM (
		(SELECT * FROM {schema}.messages WHERE id = @id::text AND (@before::bigint = 0 OR seq < @before::bigint) LIMIT @limit::int)
		UNION ALL
		(SELECT * FROM {schema}.messages WHERE @id::text = '' AND @before::bigint = 0 AND key = @key::text ORDER BY seq DESC LIMIT @limit::int)
		UNION ALL
		(SELECT * FROM {schema}.messages WHERE @id::text = '' AND key >= @key::text AND (key, seq) < (@key::text, @before::bigint)
			AND @before::bigint > 0 ORDER BY key DESC, seq DESC LIMIT @limit::int)
	) m,
	LATERAL (
		SELECT consumer, state, attempts, due, errors, errors_at, row_number() OVER (ORDER BY consumer) AS n
		FROM {schema}.overview o WHERE o.id = m.id
	) o
	ORDER BY m.seq DESC, m.id, o.n`

func (s admin) Find(ctx context.Context, req store.FindRequest) (list []store.MessageStatus, err error) {
	t := s.begin(relaxed)
	var m store.MessageStatus
	var d store.DeliveryStatus
	var stored storedMessage
	var n int64
	var due *int64
	var state string
	var errs []string
	var errsAt []int64
	dest := append(stored.columns(), &stored.Type, &m.Seq, &m.Cancelled, &n, &d.Consumer, &state, &d.Attempts, &due, &errs, &errsAt)
	each(t.add(findSQL, params{"id": req.ID, "key": req.Key, "before": req.Before, "limit": req.Limit}), dest, func() {
		if n == 1 {
			m.Message = stored.message()
			list = append(list, m)
		}
		found := &list[len(list)-1]
		if m.Seq == 0 {
			found.ScheduledFor = timeOrZero(due)
			return
		}
		if d.Consumer == "" {
			return // it had only broadcast consumers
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

const schedulesSQL = `
	SELECT id, type, coalesce(key, ''), (extract(epoch FROM at) * 1000000)::bigint FROM {schema}.messages
	WHERE seq IS NULL AND NOT cancelled AND (at, id) > (@after_at::timestamptz, @after_id::text) AND @type::text IN ('', type)
	ORDER BY at, id LIMIT @limit::int`

func (s admin) Schedules(ctx context.Context, req store.SchedulesRequest) (list []store.Schedule, err error) {
	if req.AfterID == "" {
		req.AfterAt = time.Time{}
	}
	var one store.Schedule
	var at int64
	t := s.begin(relaxed)
	q := t.add(schedulesSQL, params{"after_at": req.AfterAt.UTC(), "after_id": req.AfterID, "type": req.Type, "limit": req.Limit})
	each(q, []any{&one.ID, &one.Type, &one.Key, &at}, func() {
		one.At = time.UnixMicro(at)
		list = append(list, one)
	})
	err = t.commit(ctx, s.pool, "list schedules")
	return list, err
}

const setPausedSQL = `
	WITH changed AS (
		UPDATE {schema}.consumers c SET paused = @paused::boolean
		WHERE id = @consumer::bigint AND name = @name::text AND EXISTS (SELECT FROM {schema}.subscriptions s WHERE s.consumer = c.id)
		RETURNING 1
	)
	SELECT count(*) > 0 FROM changed`

func (s admin) SetPaused(ctx context.Context, consumer string, paused bool) (known bool, err error) {
	err = s.changeRoutes(ctx, "pause or resume", func(t *transaction) {
		into(t.add(setPausedSQL, params{"consumer": hash(consumer), "name": consumer, "paused": paused}), &known)
	})
	return known, err
}

const endSubscriptionsSQL = `
	WITH durable AS (
		DELETE FROM {schema}.subscriptions WHERE consumer = @consumer::bigint AND @type::text IN ('', type) RETURNING 1
	), broadcast AS (
		DELETE FROM {schema}.broadcast_subscriptions WHERE consumer = @consumer::bigint AND @type::text IN ('', type) RETURNING 1
	)
	SELECT (SELECT count(*) FROM durable) + (SELECT count(*) FROM broadcast)`

const unpauseSQL = `
	UPDATE {schema}.consumers SET paused = false
	WHERE id = @consumer::bigint AND paused AND NOT EXISTS (SELECT FROM {schema}.subscriptions WHERE consumer = @consumer::bigint)`

const discardRunsSQL = `
	WITH gone AS (
		DELETE FROM {schema}.deliveries WHERE ctid = ANY (ARRAY(
			SELECT ctid FROM {schema}.deliveries WHERE consumer = @consumer::bigint AND @type::text IN ('', type)
			LIMIT 500 FOR UPDATE SKIP LOCKED))
		RETURNING seq, mask, since, type, key
	), touched AS (
		INSERT INTO {schema}.touched_keys (consumer, keys)
		SELECT @consumer::bigint, array_agg(key) FROM gone WHERE key IS NOT NULL HAVING count(*) > 0
	), finished AS (
		INSERT INTO {schema}.finished (consumer, at, block, mask) SELECT @consumer::bigint, since, seq & -64, mask FROM gone
		ON CONFLICT DO NOTHING
	), recorded AS (
		INSERT INTO {schema}.history (seq, consumer, type, ending)
		SELECT (seq & -64) + b, @consumer::bigint, type, 'discarded' FROM gone, generate_series(0, 63) b WHERE (mask >> b) & 1 = 1
		ON CONFLICT (seq, consumer) DO UPDATE SET ending = excluded.ending
		RETURNING 1
	)
	SELECT count(*) FROM recorded`

const forgetKeysSQL = `
	DELETE FROM {schema}.touched_keys
	WHERE consumer = @consumer::bigint AND NOT EXISTS (SELECT FROM {schema}.subscriptions WHERE consumer = @consumer::bigint)`

const runsLeftSQL = `SELECT EXISTS (SELECT FROM {schema}.deliveries WHERE consumer = @consumer::bigint AND @type::text IN ('', type))`

func (s admin) Unsubscribe(ctx context.Context, req store.UnsubscribeRequest) (res store.UnsubscribeResult, err error) {
	p := params{"consumer": hash(req.Consumer), "type": req.Type}
	if err := s.changeRoutes(ctx, "unsubscribe", func(t *transaction) {
		t.lockGate(req.Consumer)
		into(t.add(endSubscriptionsSQL, p), &res.Ended)
		t.add(unpauseSQL, p)
		t.add(endHoldsSQL, p)
		t.placeTenants(p)
	}); err != nil {
		return res, err
	}
	t := s.begin(scanning)
	t.lockKeys(req.Consumer)
	into(t.add(discardRunsSQL, p), &res.Discarded)
	t.add(forgetKeysSQL, p)
	t.add(forgetTypeSQL, p)
	into(t.add(runsLeftSQL, p), &res.More)
	err = t.commit(ctx, s.pool, "unsubscribe")
	return res, err
}
