package pgstore

import (
	"context"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// inspector has its list of deliveries in inspector_deliveries.go.
type inspector struct{ *Store }

const countDeadSQL = `
	SELECT count(*) FROM {schema}.history h
	WHERE h.ending = 'dead' AND (@id::text = '' OR h.seq = (SELECT seq FROM {schema}.messages WHERE id = @id::text)) AND ` + deadMatches

func (s inspector) CountDead(ctx context.Context, filter store.DeadFilter) (store.Count, error) {
	return s.count(ctx, "count dead letters", countDeadSQL, filterParams(filter, 0))
}

const countSchedulesSQL = `
	SELECT count(*) FROM {schema}.messages WHERE num_nulls(seq) = 1 AND NOT cancelled AND (@type::text = '' OR type = @type::text)`

func (s inspector) CountSchedules(ctx context.Context, messageType string) (store.Count, error) {
	return s.count(ctx, "count schedules", countSchedulesSQL, params{"type": messageType})
}

func (s inspector) count(ctx context.Context, doing, template string, p params) (count store.Count, err error) {
	t := s.begin(surveying)
	into(t.add(template, p), &count.N)
	err = t.commit(ctx, s.pool, doing)
	return count, err
}

// tenantSample is about how many deliveries are looked at where too many wait to look at all.
const tenantSample = 25_000

// awaitsHandler is the condition that the run d is pending, blocked or failed. Each of its
// parts matches an index, so that a small backlog is found without reading the others.
const awaitsHandler = `(d.state <= {leased} AND (d.state <> {leased} OR d.due <= {now}) OR d.state = {arrived} OR d.state = {queued} AND d.key IS NOT NULL)`

const countWaitingSQL = `
	SELECT coalesce(sum(bit_count(mask::bit(64))::int), 0)::bigint FROM {schema}.deliveries d WHERE d.consumer = @consumer::bigint AND ` + awaitsHandler

// tenantsSQL has to look up each message for its tenant. It does so for one in @stride of
// the runs, chosen by a hash so that the answer is the same each time, and also returns how
// many deliveries those had.
const tenantsSQL = `
	SELECT coalesce(m.tenant, '') COLLATE "C", count(*), (sum(count(*)) OVER ())::bigint
	FROM (
		SELECT seq, mask, state FROM {schema}.deliveries d
		WHERE (@stride::int = 1 OR hashint8(d.seq) % @stride::int = 0) AND d.consumer = @consumer::bigint AND ` + awaitsHandler + ` OFFSET 0
	) d, LATERAL (
		SELECT tenant FROM {schema}.messages m
		WHERE m.seq BETWEEN d.seq AND (d.seq | 63) + 1 - position(B'1' IN d.mask::bit(64)) AND (d.mask >> (m.seq & 63)::int) & 1 = 1 OFFSET 0
	) m
	GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT @limit::int`

func (s inspector) Tenants(ctx context.Context, req store.TenantsRequest) (list []store.TenantBacklog, err error) {
	const doing = "list tenants"
	p := params{"consumer": hash(req.Consumer), "limit": req.Limit, "stride": 1}
	waiting, err := s.count(ctx, doing, countWaitingSQL, p)
	if err != nil || waiting.N == 0 {
		return nil, err
	}
	var one store.TenantBacklog
	if one.Waiting.Estimated = waiting.N > store.ExactUpTo; one.Waiting.Estimated {
		p["stride"] = waiting.N / tenantSample
	}
	var seen int64
	t := s.begin(surveying)
	each(t.add(tenantsSQL, p), []any{&one.Tenant, &one.Waiting.N, &seen}, func() {
		if one.Waiting.Estimated {
			one.Waiting.N = one.Waiting.N * waiting.N / seen
		}
		list = append(list, one)
	})
	err = t.commit(ctx, s.pool, doing)
	return list, err
}

const periodicsSQL = `
	SELECT name, spec, coalesce(type, ''), (extract(epoch FROM mark) * 1000000)::bigint, (extract(epoch FROM fired) * 1000000)::bigint,
		(extract(epoch FROM {now}) * 1000000)::bigint
	FROM {schema}.periodic ORDER BY name`

func (s inspector) Periodics(ctx context.Context) (list []store.PeriodicStatus, err error) {
	var one store.PeriodicStatus
	var mark, now int64
	var fired *int64
	t := s.begin(relaxed)
	each(t.add(periodicsSQL, nil), []any{&one.Name, &one.Spec, &one.Type, &mark, &fired, &now}, func() {
		one.Mark, one.Fired, one.Now = time.UnixMicro(mark), timeOrZero(fired), time.UnixMicro(now)
		list = append(list, one)
	})
	err = t.commit(ctx, s.pool, "list periodic messages")
	return list, err
}

const processesSQL = `
	SELECT p.process, c.name, p.type, (extract(epoch FROM p.expires) * 1000000)::bigint
	FROM {schema}.processes p, LATERAL (SELECT name FROM {schema}.consumers c WHERE c.id = p.consumer LIMIT 1) c
	WHERE p.expires > {now} ORDER BY p.process, c.name, p.type`

func (s inspector) Processes(ctx context.Context) (list []store.Process, err error) {
	var name string
	var sub store.Subscription
	var until int64
	t := s.begin(relaxed)
	each(t.add(processesSQL, nil), []any{&name, &sub.Consumer, &sub.Type, &until}, func() {
		if len(list) == 0 || list[len(list)-1].Name != name {
			list = append(list, store.Process{Name: name, Until: time.UnixMicro(until)})
		}
		last := &list[len(list)-1]
		last.Serves = append(last.Serves, sub)
	})
	err = t.commit(ctx, s.pool, "list processes")
	return list, err
}
