package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/store"
)

const (
	backfillRate metric = "until Backfill returns, msg/s"
	rehandleRate metric = "until all are handled, msg/s"
)

const labelBroadcast, labelEndless = "Broadcast", "endless"

// handlingWorkloads measures batches, broadcasts, expiry and an operator's actions.
func handlingWorkloads() []workload {
	return []workload{batchWorkload(), broadcastWorkload(), expiryWorkload(), cancelWorkload(), backfillWorkload()}
}

func broadcastWorkload() workload {
	const ordinary = "AtLeastOnce"
	w := workload{name: "feat-broadcast", title: "Idle latency, with the consumer in another process", metrics: []metric{p50, p90}}
	w.add(ordinary, idleLatency.on(elsewhere{flux{}, labelFlux}))
	w.add(labelBroadcast, idleLatency.on(elsewhere{flux{}, labelBroadcast}), ratio(p50, labelBroadcast, ordinary).atMost(1.5))
	return w
}

func expiryWorkload() workload {
	const live, expired = "draining 100,000", "clearing 1,000,000 expired"
	w := workload{name: "feat-expiry", title: "Clearing an expired backlog, with no handler call", metrics: []metric{rate}}
	w.add(live, drain(flux{}, 100_000, 0))
	w.add(expired, clearExpired, ratio(rate, expired, live).atLeast(0.5))
	return w
}

// clearExpired measures from the start of a consumer's first claim to the end of the one that
// ends the last message. The tally expects none of them, so a handler call fails the trial.
func clearExpired(ctx context.Context, t *trial) (figures, error) {
	const ttl = time.Millisecond
	n := t.scaled(1_000_000)
	if err := t.subscribe(ctx, flux{}); err != nil {
		return nil, err
	}
	filler, err := t.openFlux(ctx, flux{})
	if err != nil {
		return nil, err
	}
	publish := func(ctx context.Context, msgs []message) error {
		return msgflux.PublishBatch(ctx, filler.bus, msgs, msgflux.WithTTL(ttl))
	}
	if err := cmp.Or(bulk.send(ctx, publish, firstSideID, n), t.running.close(ctx)); err != nil {
		return nil, err
	}
	time.Sleep(ttl)

	var mu sync.Mutex
	var first, last time.Time
	var ended int
	q, err := t.openFlux(ctx, flux{watchClaim: func(began time.Time, res store.ClaimResult) {
		mu.Lock()
		defer mu.Unlock()
		first = cmp.Or(first, began)
		if more := res.Expired[consumerName(0)]; more > 0 {
			ended, last = ended+more, time.Now()
		}
	}}, t.tally.handlers()...)
	if err != nil {
		return nil, err
	}
	err = awaitCount(ctx, "expired", n, func() int {
		mu.Lock()
		defer mu.Unlock()
		return ended
	})
	if err != nil {
		return nil, err
	}
	client, err := admin.New(q.store)
	if err != nil {
		return nil, err
	}
	c, err := client.Consumer(ctx, consumerName(0))
	if left := c.Pending + c.Blocked + c.Processing + c.Failed + c.Dead; left > 0 {
		return nil, fmt.Errorf("%d messages are left in the store", left)
	}
	mu.Lock()
	defer mu.Unlock()
	return figures{rate: perSecond(n, last.Sub(first))}, err
}

// awaitCount waits until count reaches n, for as long as it keeps changing.
func awaitCount(ctx context.Context, what string, n int, count func() int) error {
	for before, changed := 0, time.Now(); ; time.Sleep(10 * time.Millisecond) {
		switch now := count(); {
		case now >= n:
			return nil
		case ctx.Err() != nil || now == before && time.Since(changed) > patience:
			return errors.Join(fmt.Errorf("only %d of %d messages have %s", now, n, what), context.Cause(ctx))
		case now != before:
			before, changed = now, time.Now()
		}
	}
}

func cancelWorkload() workload {
	w := workload{
		name: "feat-cancel", title: "From the call of Cancel until the handler's context ends, in another process", metrics: []metric{p50, slowest},
		entrants: []entrant{
			{label: "PostgreSQL", ground: onPostgres, measure: cancelElsewhere},
			{label: "SQLite", ground: onSQLite, measure: cancelElsewhere},
		},
	}
	for _, e := range w.entrants {
		w.goals = append(w.goals, worst(slowest, e.label).atMost(1000))
	}
	return w
}

// endless is a consumer whose calls last until their context ends. It tells its first handler of
// each call that an operator has cancelled, and its second of each that begins.
type endless struct{}

func (endless) open(ctx context.Context, target string, handlers ...handler) (queue, error) {
	closing := make(chan struct{})
	consume := func(ctx context.Context, m message) error {
		handlers[1](m.ID, time.Now())
		select {
		case <-ctx.Done():
		case <-closing: // or a trial that has failed would wait for Shutdown's deadline
		}
		if errors.Is(context.Cause(ctx), msgflux.ErrCancelled) {
			handlers[0](m.ID, time.Now())
		}
		return ctx.Err()
	}
	q, err := flux{prepare: func(bus *msgflux.Bus) error {
		return msgflux.Register(bus, consumerName(0), msgflux.AtLeastOnce, consume)
	}}.start(ctx, target)
	if err != nil {
		return nil, err
	}
	q.add(func(context.Context) error { close(closing); return nil })
	return q, nil
}

func cancelElsewhere(ctx context.Context, t *trial) (figures, error) {
	starts := newTally(1)
	stop, err := startChild(ctx, childSpec{Contestant: labelEndless, Target: t.target}, t.tally.handlers()[0], starts.handlers()[0])
	if err != nil {
		return nil, err
	}
	t.running.add(stop)
	q, err := t.openFlux(ctx, flux{})
	if err != nil {
		return nil, err
	}
	client, err := admin.New(q.store)
	if err != nil {
		return nil, err
	}
	samples := make([]float64, t.scaled(12))
	for i := range samples {
		begun, ended := starts.expect(1), t.tally.expect(1)
		id := strconv.FormatInt(begun.first, 10)
		if err := q.bus.Publish(ctx, newMessage(begun.first, usualSize), msgflux.WithID(id)); err != nil {
			return nil, err
		}
		if err := begun.wait(ctx); err != nil {
			return nil, err
		}
		// An uneven pause keeps the cancels out of step with any polling.
		time.Sleep(t.scaledTime(rand.N(500 * time.Millisecond)))
		asked := time.Now()
		if err := client.Cancel(ctx, id, ""); err != nil {
			return nil, err
		}
		if err := ended.wait(ctx); err != nil {
			return nil, err
		}
		samples[i] = milliseconds(ended.at(0).Sub(asked))
	}
	return percentiles(samples), starts.verify()
}

func backfillWorkload() workload {
	w := workload{
		name: "feat-backfill", title: "Giving 200,000 retained messages to a new consumer that is running",
		metrics: []metric{backfillRate, rehandleRate},
	}
	w.add(labelFlux, backfill, level(backfillRate, labelFlux).atLeast(20_000))
	return w
}

// backfill fails unless the new consumer gets each message once, and the old one none again.
func backfill(ctx context.Context, t *trial) (figures, error) {
	publish, err := t.open(ctx, flux{}, t.tally.handlers()...)
	if err != nil {
		return nil, err
	}
	again := newTally(1)
	w := again.expect(t.scaled(200_000))
	if _, err := bulk.timeWave(ctx, t, publish, w.size); err != nil {
		return nil, err
	}
	if err := t.running.close(ctx); err != nil {
		return nil, err
	}
	q, err := t.openFlux(ctx, flux{}, t.tally.handlers()[0], again.handlers()[0])
	if err != nil {
		return nil, err
	}
	client, err := admin.New(q.store)
	if err != nil {
		return nil, err
	}

	start := time.Now()
	n, _, err := client.Backfill(ctx, admin.BackfillRequest{Consumer: consumerName(1)}, nil)
	took := time.Since(start)
	if err != nil {
		return nil, err
	} else if n != int64(w.size) {
		return nil, fmt.Errorf("the backfill queued %d of %d messages", n, w.size)
	}
	if err := w.wait(ctx); err != nil {
		return nil, err
	}
	_, last := w.span()
	return figures{backfillRate: perSecond(w.size, took), rehandleRate: perSecond(w.size, last.Sub(start))}, cmp.Or(t.running.close(ctx), again.verify())
}
