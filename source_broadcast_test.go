package msgflux_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

// cutOff is a store whose broadcasts cannot be read while down is set.
type cutOff struct {
	store.Store
	down atomic.Bool
}

func (c *cutOff) Capabilities() store.Capabilities {
	caps := c.Store.Capabilities()
	caps.Broadcasts = c
	return caps
}

func (c *cutOff) Read(ctx context.Context, req store.ReadRequest) (store.ReadResult, error) {
	if c.down.Load() {
		return store.ReadResult{}, errBoom
	}
	return c.Store.Capabilities().Broadcasts.Read(ctx, req)
}

func TestBroadcast(t *testing.T) {
	bubble(t, "every running process gets each message once", func(t *testing.T) {
		st := memstore.New()
		publisher, first, second := rigOn(t, st).start(), rigOn(t, st), rigOn(t, st)
		is(t, publisher.Publish(t.Context(), ping{0}), msgflux.ErrNoConsumers)
		one := first.collect("cache", msgflux.Broadcast, msgflux.WithConcurrency(1))
		two := second.collect("cache", msgflux.Broadcast, msgflux.WithConcurrency(1))
		durable := second.collect("index", durably, msgflux.WithConcurrency(1))
		first.start().send(ping{1})
		second.start()
		publisher.send(ping{2}, msgflux.WithID("a"))
		publisher.send(ping{2}, msgflux.WithID("a"))
		kept, undone := publisher.begin(), publisher.begin()
		publisher.send(ping{4}, msgflux.InTx(kept))
		publisher.send(ping{-1}, msgflux.InTx(undone))
		second.send(ping{3})
		ok(t, errors.Join(kept.Commit(), undone.Rollback()))
		_, err := publisher.Schedule(t.Context(), ping{5}, time.Now().Add(time.Second))
		ok(t, err)
		pass(2 * time.Second)
		one.want(t, 1, 2, 3, 4, 5)
		two.want(t, 2, 3, 4, 5)
		durable.want(t, 2, 3, 4, 5)
	})
	bubble(t, "with none running, nothing is kept for later", func(t *testing.T) {
		gone := newRig(t)
		gone.collect("cache", msgflux.Broadcast)
		ok(t, gone.start().stopWithin(time.Second))
		rigOn(t, gone.store).start().send(ping{1})
		equal(t, "unfinished", gone.unfinished("cache"), 0)
		later := rigOn(t, gone.store)
		got := later.collect("cache", msgflux.Broadcast)
		later.start().send(ping{2})
		pass(time.Minute)
		got.want(t, 2)
	})
	bubble(t, "a failure and an expired message are dropped, and a slow consumer misses nothing", func(t *testing.T) {
		r := newRig(t, append(once, msgflux.WithChannelCapacity(2))...)
		on(r, "failing", msgflux.Broadcast, func(context.Context, pong) error { return errBoom })
		got, release := r.stall("slow", msgflux.Broadcast, msgflux.WithConcurrency(1))
		r.start().sendPings(10)
		r.send(pong{})
		equal(t, "the drop", r.drops.all()[0].Reason, msgflux.DroppedFailed)
		r.send(ping{-1}, msgflux.WithTTL(time.Second))
		pass(time.Minute)
		release()
		got.want(t, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9)
		equal(t, "the drop", r.drops.all()[1].Reason, msgflux.DroppedExpired)
		equal(t, "gaps", r.log.count("missed broadcasts"), 0)
	})
	bubble(t, "the time that a message waits for room counts towards its TTL", func(t *testing.T) {
		r := newRig(t, msgflux.WithChannelCapacity(1))
		got, release := r.stall("slow", msgflux.Broadcast, msgflux.WithConcurrency(1))
		r.start().sendPings(10, msgflux.WithTTL(time.Second))
		pass(time.Minute)
		release()
		got.want(t, 0)
		equal(t, "drops", r.drops.count(), 9)
	})
	bubble(t, "it combines with batches and debounce", func(t *testing.T) {
		r := newRig(t)
		b := r.batches(msgflux.Broadcast, nil, msgflux.Debounce(time.Second, time.Minute), msgflux.WithBatch(10, time.Second))
		publisher := rigOn(t, r.start().store).start()
		for i, key := range []string{"a", "b", "a", "b"} {
			publisher.send(ping{i}, msgflux.WithKey(key))
			pass(100 * time.Millisecond)
		}
		pass(2 * time.Second)
		publisher.send(ping{4}, msgflux.WithKey("a"))
		pass(100 * time.Millisecond)
		ok(t, r.stopWithin(time.Millisecond))
		b.calls.want(t, "[{2} {3}]", "[{4}]")
	})
	bubble(t, "a process that was cut off past its lease hears of it", func(t *testing.T) {
		st, gaps := &cutOff{Store: memstore.New()}, new(atomic.Int64)
		r := rigOn(t, st, msgflux.WithPollInterval(time.Hour))
		got := r.collect("cache", msgflux.Broadcast, msgflux.WithGapHandler(func(context.Context) { gaps.Add(1) }))
		r.start()
		pass(3 * time.Hour)
		for i, outage := range []time.Duration{20 * time.Second, 40 * time.Second} {
			st.down.Store(true)
			r.send(ping{i})
			pass(outage)
			equal(t, "gaps during the outage", gaps.Load(), 0)
			says(t, r.Health(t.Context()), "read broadcasts")
			st.down.Store(false)
			pass(5 * time.Second)
			equal(t, "gaps", gaps.Load(), int64(i))
		}
		got.want(t, 0, 1)
	})
	for _, st := range []store.Store{nil, bare{memstore.New()}} {
		err := msgflux.Register(rigOn(t, st).Bus, "c", msgflux.Broadcast, nothing[ping])
		is(t, err, errors.ErrUnsupported)
		says(t, err, "Broadcast")
	}
	says(t, msgflux.Register(newRig(t).Bus, "c", durably, nothing[ping], msgflux.WithGapHandler(func(context.Context) {})), "WithGapHandler")
	says(t, msgflux.Register(newRig(t).Bus, "c", msgflux.Broadcast, nothing[ping], msgflux.Fair()), "Fair")
}
