package main

import (
	"cmp"
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// publishFunc is [queue.publish].
type publishFunc func(context.Context, []message) error

// load is a closed loop: each publisher sends again as soon as it is answered.
type load struct {
	publishers int
	// batch is the messages in one call, 1 if unset.
	batch int
	// size is the length of each one's JSON, usualSize if unset.
	size int
}

var (
	single  = load{publishers: 1}
	crowd   = load{publishers: 64}
	batches = load{publishers: 1, batch: 1000}
	// bulk builds backlogs, and is not timed.
	bulk = load{publishers: 4, batch: 1000}
)

// send publishes n messages with ids from first.
func (l load) send(ctx context.Context, publish publishFunc, first int64, n int) error {
	batch, size, end := int64(max(1, l.batch)), cmp.Or(l.size, usualSize), first+int64(n)
	var next atomic.Int64
	next.Store(first)
	publishers, ctx := errgroup.WithContext(ctx)
	for range l.publishers {
		publishers.Go(func() error {
			msgs := make([]message, 0, batch)
			for from := next.Add(batch) - batch; from < end; from = next.Add(batch) - batch {
				msgs = msgs[:0]
				for id := from; id < min(from+batch, end); id++ {
					msgs = append(msgs, newMessage(id, size))
				}
				if err := publish(ctx, msgs); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return publishers.Wait()
}

// timeWave publishes n messages, and returns the time from the first publish to
// the last handler call.
func (l load) timeWave(ctx context.Context, t *trial, publish publishFunc, n int) (time.Duration, error) {
	w := t.tally.expect(n)
	start := time.Now()
	if err := l.send(ctx, publish, w.first, n); err != nil {
		return 0, err
	}
	if err := w.wait(ctx); err != nil {
		return 0, err
	}
	_, last := w.span()
	return last.Sub(start), nil
}

// Calls for each connection before a measurement, and for each publisher in one.
const settlingCalls, leastCalls = 20, 10

// warmUp sends growing waves until one is long enough to tell the contestant's
// speed, and returns how many messages fill a measurement at that speed.
func (l load) warmUp(ctx context.Context, t *trial, publish publishFunc) (int, error) {
	least, most := l.publishers*max(1, l.batch), tallySlots/t.tally.consumers
	// The first wave tells nothing. It uses each connection of the largest pool
	// often enough for it to be opened and to settle on its plans.
	if _, err := l.timeWave(ctx, t, publish, max(least, t.scaled(settlingCalls*min(l.publishers, transactionPool)))); err != nil {
		return 0, err
	}
	for n := least; ; n = min(2*n, most) {
		took, err := l.timeWave(ctx, t, publish, n)
		if err != nil {
			return 0, err
		}
		if took >= t.span()/10 || n == most {
			// A contestant gains speed as it warms, so aim a fifth too high.
			return min(max(int(1.2*float64(n)*float64(t.span())/float64(took)), least, t.scaled(leastCalls*l.publishers)), most), nil
		}
	}
}

// endToEnd measures the rate from the first publish to the last handler call.
func (l load) endToEnd() drive {
	return func(ctx context.Context, t *trial, publish publishFunc) (figures, error) {
		n, err := l.warmUp(ctx, t, publish)
		if err != nil {
			return nil, err
		}
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		took, err := l.timeWave(ctx, t, publish, n)
		runtime.ReadMemStats(&after)
		return figures{rate: perSecond(n, took), allocations: float64(after.Mallocs-before.Mallocs) / float64(n)}, err
	}
}

// drain stores a backlog with no consumer running, starts one whose handler takes
// work, and measures from the start of its first handler call to the end of its last.
func drain(c contestant, backlog int, work time.Duration) measure {
	return func(ctx context.Context, t *trial) (figures, error) {
		w, err := t.storeBacklog(ctx, c, t.scaled(backlog))
		if err != nil {
			return nil, err
		}
		peak, opened := watchHeap(), time.Now()
		_, err = t.open(ctx, c, t.tally.handlers()[0].taking(work))
		if err == nil {
			err = w.wait(ctx)
		}
		first, last := w.span()
		return figures{rate: perSecond(w.size, last.Sub(first)+work), heapPeak: peak(), untilFirst: milliseconds(first.Sub(opened))}, err
	}
}

// subscribe warms a contestant up and stops it. That leaves the subscription for which a backlog is kept.
func (t *trial) subscribe(ctx context.Context, c contestant) error {
	publish, err := t.open(ctx, c, t.tally.handlers()...)
	if err != nil {
		return err
	}
	if _, err := bulk.timeWave(ctx, t, publish, t.scaled(2000)); err != nil {
		return err
	}
	return t.running.close(ctx)
}

// storeBacklog leaves a wave of n messages waiting for the contestant's consumer, with nothing running.
func (t *trial) storeBacklog(ctx context.Context, c contestant, n int) (*wave, error) {
	if err := t.subscribe(ctx, c); err != nil {
		return nil, err
	}
	publish, err := t.open(ctx, c)
	if err != nil {
		return nil, err
	}
	w := t.tally.expect(n)
	return w, cmp.Or(bulk.send(ctx, publish, w.first, w.size), t.running.close(ctx))
}

func perSecond(n int, took time.Duration) float64 { return float64(n) / took.Seconds() }
