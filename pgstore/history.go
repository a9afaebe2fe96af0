package pgstore

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Both statements that write figures do so in the order of the primary key, so they cannot deadlock.

const addTalliesSQL = `
	INSERT INTO {schema}.figures AS f (step, start, consumer, completed, failed, dead, expired, dispatches, waited, ran)
	SELECT step, floor(extract(epoch FROM {now} - @ago::bigint * {us}) / step) * step, t.*
	FROM unnest('{60,3600}'::bigint[]) step,
		unnest(@names::text[], @completed::bigint[], @failed::bigint[], @dead::bigint[], @expired::bigint[],
			@dispatches::bigint[], @waited::float8[], @ran::float8[]) t(consumer, completed, failed, dead, expired, dispatches, waited, ran)
	ORDER BY step, t.consumer COLLATE "C"
	ON CONFLICT (step, start, consumer) DO UPDATE SET
		completed = f.completed + excluded.completed, failed = f.failed + excluded.failed, dead = f.dead + excluded.dead,
		expired = f.expired + excluded.expired, dispatches = f.dispatches + excluded.dispatches,
		waited = f.waited + excluded.waited, ran = f.ran + excluded.ran`

// takeMinuteSQL returns the present minute to the first who asks in it, and no row to the others.
const takeMinuteSQL = `
	INSERT INTO {schema}.counted_minutes VALUES (floor(extract(epoch FROM {now}) / 60) * 60) ON CONFLICT DO NOTHING RETURNING start`

const forgetFiguresSQL = `
	WITH minutes AS (
		DELETE FROM {schema}.counted_minutes WHERE start BETWEEN 0 AND @minute::bigint - 600
	)
	DELETE FROM {schema}.figures WHERE ctid = ANY (ARRAY(
		SELECT old.tid FROM (VALUES (60, @minute_life::bigint), (3600, @hour_life::bigint)) kept(step, life), LATERAL (
			SELECT ctid AS tid FROM {schema}.figures f WHERE f.step = kept.step AND f.start < @minute::bigint - kept.life FOR UPDATE SKIP LOCKED
		) old))`

// countBacklogsSQL locks no row until it has counted, since it has to sort first.
const countBacklogsSQL = `
	INSERT INTO {schema}.figures AS f (step, start, consumer, backlog, counted_at)
	SELECT step, @minute::bigint / step * step, c.name, coalesce(d.n, 0), {now}
	FROM unnest('{60,3600}'::bigint[]) step, {schema}.consumers c
	LEFT JOIN (
		SELECT consumer, sum(bit_count(mask::bit(64))::int) AS n FROM {schema}.deliveries d WHERE state NOT IN ({dead_holding}, {dead}) GROUP BY consumer
	) d ON d.consumer = c.id
	WHERE d.n IS NOT NULL OR EXISTS (SELECT FROM {schema}.subscriptions s WHERE s.consumer = c.id)
	ORDER BY step, c.name
	ON CONFLICT (step, start, consumer) DO UPDATE SET backlog = excluded.backlog, counted_at = excluded.counted_at`

type history struct{ *Store }

func (s history) Record(ctx context.Context, req store.RecordRequest) error {
	const doing = "record history"
	t := s.begin(relaxed)
	if len(req.Tallies) > 0 {
		t.add(addTalliesSQL, tallyParams(req))
	}
	var minute int64
	each(t.add(takeMinuteSQL, nil), []any{&minute}, func() {})
	if err := t.commit(ctx, s.own, doing); err != nil || minute == 0 {
		return err
	}

	p := params{"minute": minute, "minute_life": seconds(store.MinuteHistory), "hour_life": seconds(store.HourHistory)}
	t = s.begin(relaxed)
	t.add(forgetFiguresSQL, p)
	if err := t.commit(ctx, s.counting, doing); err != nil {
		return err
	}
	t = s.begin(surveying)
	t.add(countBacklogsSQL, p)
	return t.commit(ctx, s.counting, doing)
}

func tallyParams(req store.RecordRequest) params {
	names := slices.Collect(maps.Keys(req.Tallies))
	tallies := column(names, func(name string) store.Tally { return req.Tallies[name] })
	return params{
		"ago": micros(req.Ago), "names": names,
		"completed":  column(tallies, func(t store.Tally) int64 { return t.Completed }),
		"failed":     column(tallies, func(t store.Tally) int64 { return t.Failed }),
		"dead":       column(tallies, func(t store.Tally) int64 { return t.Dead }),
		"expired":    column(tallies, func(t store.Tally) int64 { return t.Expired }),
		"dispatches": column(tallies, func(t store.Tally) int64 { return t.Dispatches }),
		"waited":     column(tallies, func(t store.Tally) float64 { return float64(t.Waited) }),
		"ran":        column(tallies, func(t store.Tally) float64 { return float64(t.Ran) }),
	}
}

func seconds(d time.Duration) int64 { return int64(d / time.Second) }

// stepsSQL finds the present step, once for all that follows. It also sees to it that the
// text of a sum has all its digits.
const stepsSQL = `
	SELECT (extract(epoch FROM {now}) * 1000000)::bigint
	WHERE set_config('msgflux.step', (floor(extract(epoch FROM {now}) / @step::bigint) * @step::bigint)::bigint::text, true) <> ''
		AND set_config('extra_float_digits', '1', true) <> ''`

const figuresSQL = `
	SELECT consumer, start, completed, failed, dead, expired, dispatches, waited, ran, backlog, (extract(epoch FROM counted_at) * 1000000)::bigint
	FROM {schema}.figures
	WHERE step = @step::bigint AND start <= (SELECT current_setting('msgflux.step')::bigint)
		AND start > (SELECT current_setting('msgflux.step')::bigint - @step::bigint * @steps::bigint) AND @name::text IN ('', consumer)
	ORDER BY consumer, start`

func (s history) Read(ctx context.Context, req store.HistoryRequest) (res store.HistoryResult, err error) {
	if req.Step != time.Minute && req.Step != time.Hour {
		return res, fmt.Errorf("pgstore: %w: history is kept by the minute and by the hour, not by %v", store.ErrRejected, req.Step)
	}
	var pt store.Point
	var now, start int64
	var countedAt *int64
	sum := &pt.Tally
	dest := []any{
		&pt.Consumer, &start, &sum.Completed, &sum.Failed, &sum.Dead, &sum.Expired, &sum.Dispatches,
		(*float64)(&sum.Waited), (*float64)(&sum.Ran), &pt.Backlog, &countedAt,
	}
	p := params{"name": req.Consumer, "step": seconds(req.Step), "steps": req.Steps}
	t := s.begin(relaxed)
	into(t.add(stepsSQL, p), &now)
	each(t.add(figuresSQL, p), dest, func() {
		pt.Start, pt.CountedAt = time.Unix(start, 0), timeOrZero(countedAt)
		res.Points = append(res.Points, pt)
	})
	err = t.commit(ctx, s.pool, "read history")
	res.Now = time.UnixMicro(now)
	return res, err
}
