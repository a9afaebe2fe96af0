package main

import (
	"context"
	"encoding/json"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux"
)

// sameHeap is the megabytes by which two heaps may differ and count as the same.
// The workloads that use it differ by 40 MB of payloads or more.
const sameHeap = 5

// strainWorkloads puts MsgFlux in the conditions under which queues slow down.
func strainWorkloads() []workload {
	wide := flux{options: []msgflux.Option{msgflux.WithMaxParallelism(200)}}
	const work = 10 * time.Millisecond
	return []workload{
		{
			name: "snapshot", title: "An old snapshot held open over 500,000 messages, in batches", metrics: []metric{firstRate, lastRate},
			entrants: []entrant{
				{label: "from the consumer's bus", ground: onPostgres, measure: underOldSnapshot.on(flux{})},
				{label: "from another bus", ground: onPostgres, measure: fromAnotherBus(underOldSnapshot)},
			},
			goals: []goal{keptRate("from the consumer's bus"), keptRate("from another bus")},
		},
		{
			name: "backlog", title: "Draining a backlog of 1,000,000 against one of 100,000", metrics: []metric{rate, heapPeak},
			entrants: []entrant{
				{label: "100,000", ground: onPostgres, measure: drain(flux{}, 100_000, 0)},
				{label: "1,000,000", ground: onPostgres, measure: drain(flux{}, 1_000_000, 0)},
			},
			goals: []goal{ratio(rate, "1,000,000", "100,000").atLeast(0.85), excess(heapPeak, "1,000,000", "100,000").atMost(sameHeap)},
		},
		{
			name: "slow-handlers", title: "10 ms handlers at parallelism 200, ideally 20,000/s", metrics: []metric{rate},
			entrants: []entrant{
				{label: "64 publishers", ground: onPostgres, measure: withSlowHandler(wide, work)},
				{label: "a backlog", ground: onPostgres, measure: drain(wide, 40_000, work)},
			},
			goals: []goal{level(rate, "64 publishers").atLeast(18_000), level(rate, "a backlog").atLeast(18_000)},
		},
		{
			name: "neighbour", title: "Idle latency while another consumer works off 1,000,000", metrics: []metric{p50, p90, leftWaiting},
			entrants: []entrant{
				{label: "alone", ground: onPostgres, measure: idleLatency.on(flux{})},
				{label: "beside the backlog", ground: onPostgres, measure: besideBacklog},
			},
			goals: []goal{ratio(p50, "beside the backlog", "alone").atMost(5)},
		},
		{
			name: "spread", title: "1 s handlers in three processes, one of which publishes 400", metrics: []metric{unevenness, elapsed},
			entrants: []entrant{{label: labelFlux, ground: onPostgres, measure: acrossProcesses}},
			goals:    []goal{level(unevenness, labelFlux).atMost(20)},
		},
		{
			name: "stall", title: "Heap while the consumer is stalled and 64 publishers go on", metrics: []metric{heapEarly, heapLate},
			entrants: []entrant{
				{label: "at least once", ground: onPostgres, measure: stalled(false)},
				{label: "at most once, DropOldest", ground: inMemory, measure: stalled(true)},
			},
			goals: []goal{heapGrowth("at least once"), heapGrowth("at most once, DropOldest")},
		},
	}
}

func keptRate(label string) goal {
	return goal{what: label + ": last ÷ first", unit: "×", value: func(o outcome) float64 {
		return o.median(label, lastRate) / o.median(label, firstRate)
	}}.atLeast(0.8)
}

func heapGrowth(label string) goal {
	return goal{what: label + ": growth (MB)", value: func(o outcome) float64 {
		return o.median(label, heapLate) - o.median(label, heapEarly)
	}}.atMost(sameHeap)
}

// fromAnotherBus publishes on a bus with no consumer, so that every message has
// to be claimed.
func fromAnotherBus(d drive) measure {
	return drive(func(ctx context.Context, t *trial, _ publishFunc) (figures, error) {
		publish, err := t.open(ctx, flux{})
		if err != nil {
			return nil, err
		}
		return d(ctx, t, publish)
	}).on(flux{})
}

// underOldSnapshot keeps PostgreSQL from clearing away any dead row, as a long
// report or a backup does.
var underOldSnapshot drive = func(ctx context.Context, t *trial, publish publishFunc) (figures, error) {
	if _, err := batches.warmUp(ctx, t, publish); err != nil {
		return nil, err
	}
	release, err := holdSnapshot(ctx, t.target)
	if err != nil {
		return nil, err
	}
	t.running.add(release)
	n := t.scaled(100_000)
	var rates [5]float64
	for i := range rates {
		took, err := batches.timeWave(ctx, t, publish, n)
		if err != nil {
			return nil, err
		}
		rates[i] = perSecond(n, took)
	}
	return figures{firstRate: rates[0], lastRate: rates[len(rates)-1]}, nil
}

func withSlowHandler(c contestant, work time.Duration) measure {
	return func(ctx context.Context, t *trial) (figures, error) {
		publish, err := t.open(ctx, c, t.tally.handlers()[0].taking(work))
		if err != nil {
			return nil, err
		}
		if _, err := crowd.timeWave(ctx, t, publish, t.scaled(4000)); err != nil {
			return nil, err
		}
		n := t.scaled(40_000)
		took, err := crowd.timeWave(ctx, t, publish, n)
		return figures{rate: perSecond(n, took)}, err
	}
}

// besideBacklog measures idle latency on a bus whose other consumer drains at
// full speed.
func besideBacklog(ctx context.Context, t *trial) (figures, error) {
	side := newTally(1)
	handle := side.handlers()[0]
	busy := flux{prepare: func(bus *msgflux.Bus) error {
		return msgflux.Register(bus, "busy", msgflux.AtLeastOnce, func(_ context.Context, m sideMessage) error {
			handle(m.ID, time.Now())
			return nil
		})
	}}
	// A first start leaves the subscription for which the backlog is kept.
	if _, err := t.open(ctx, busy); err != nil {
		return nil, err
	}
	if err := t.running.close(ctx); err != nil {
		return nil, err
	}
	filler, err := t.openFlux(ctx, flux{})
	if err != nil {
		return nil, err
	}
	backlog := side.expect(t.scaled(1_000_000))
	if err := bulk.send(ctx, filler.publishSide(), backlog.first, backlog.size); err != nil {
		return nil, err
	}
	result, err := idleLatency.on(busy)(ctx, t)
	if err != nil {
		return nil, err
	}
	result[leftWaiting] = float64(backlog.missing.Load())
	if err := backlog.wait(ctx); err != nil {
		return nil, err
	}
	return result, side.verify()
}

// acrossProcesses publishes about four times what three processes can run at
// once, and sees who does the work.
func acrossProcesses(ctx context.Context, t *trial) (figures, error) {
	work, record := t.scaledTime(time.Second), t.tally.handlers()[0]
	var handled [3]atomic.Int64
	counting := func(process int) handler {
		return func(id int64, at time.Time) {
			handled[process].Add(1)
			record(id, at)
		}
	}
	publish, err := t.open(ctx, flux{}, counting(0).taking(work))
	if err != nil {
		return nil, err
	}
	for process := 1; process < len(handled); process++ {
		stop, err := startChild(ctx, childSpec{Contestant: labelFlux, Target: t.target, Work: work}, counting(process))
		if err != nil {
			return nil, err
		}
		t.running.add(stop)
	}
	took, err := crowd.timeWave(ctx, t, publish, 400)
	shares := make([]float64, len(handled))
	for i := range shares {
		shares[i] = float64(handled[i].Load())
	}
	return figures{unevenness: imbalance(shares), elapsed: milliseconds(took)}, err
}

// stalled holds every handler call until all is published. With dropping, a
// message that is reported as dropped is accounted for, like a handled one.
func stalled(dropping bool) measure {
	return func(ctx context.Context, t *trial) (figures, error) {
		record := t.tally.handlers()[0]
		var f flux
		if dropping {
			f.consumerOptions = []msgflux.ConsumerOption{msgflux.WhenFull(msgflux.DropOldest), recordDrops(record)}
		}
		stall, resume := context.WithCancel(ctx)
		defer resume()
		base := settledHeap()
		publish, err := t.open(ctx, f, func(id int64, at time.Time) {
			<-stall.Done()
			record(id, at)
		})
		if err != nil {
			return nil, err
		}
		w, early := t.tally.expect(t.scaled(200_000)), t.scaled(20_000)
		if err := crowd.send(ctx, publish, w.first, early); err != nil {
			return nil, err
		}
		result := figures{heapEarly: settledHeap() - base}
		if err := crowd.send(ctx, publish, w.first+int64(early), w.size-early); err != nil {
			return nil, fmt.Errorf("publish to a stalled consumer: %w", err)
		}
		result[heapLate] = settledHeap() - base
		resume()
		return result, w.wait(ctx)
	}
}

func recordDrops(record handler) msgflux.ConsumerOption {
	return msgflux.WithDropHandler(func(_ context.Context, drop msgflux.Drop) {
		var m message
		if json.Unmarshal(drop.Payload, &m) == nil { // or else the tally misses it
			record(m.ID, time.Now())
		}
	})
}
