package msgflux_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

// fleetless is a store whose processes cannot agree on anything.
type fleetless struct{ store.Store }

func (s fleetless) Capabilities() store.Capabilities {
	caps := s.Store.Capabilities()
	caps.Fleet = nil
	return caps
}

// holdsA reports whether the store has the message with the id "a".
func (r *rig) holdsA() bool {
	r.t.Helper()
	found, err := r.admin().Find(r.t.Context(), store.FindRequest{ID: "a", Limit: 1})
	ok(r.t, err)
	return len(found) > 0
}

func TestNoProcessPurgesWhatAConsumerKeeps(t *testing.T) {
	const day = 24 * time.Hour
	slowly := []msgflux.Option{msgflux.WithLease(time.Hour), msgflux.WithPollInterval(time.Hour), msgflux.WithPromotionInterval(time.Hour)}
	keep := func(t *testing.T, st store.Store, d time.Duration) *rig {
		r := rigOn(t, st, append(slowly, msgflux.WithPurge(d, time.Hour))...)
		r.collect("keeper", durably)
		return r.start()
	}
	for name, st := range map[string]func() store.Store{
		"with Fleet":    func() store.Store { return memstore.New() },
		"without Fleet": func() store.Store { return fleetless{memstore.New()} },
	} {
		bubble(t, name, func(t *testing.T) {
			keeper := keep(t, st(), 3*day)
			publisher, other := rigOn(t, keeper.store, slowly...).start(), rigOn(t, keeper.store, slowly...)
			other.collect("other", durably)
			other.start()
			publisher.send(ping{}, msgflux.WithID("a"))
			pass(2 * day)
			equal(t, "kept", keeper.holdsA(), true)
			equal(t, "warned", other.log.count("not purging") == 1, name == "without Fleet")

			ok(t, keeper.stopWithin(time.Second))
			keeper = keep(t, keeper.store, day)
			pass(2 * time.Hour)
			equal(t, "kept once the service has shortened its retention", keeper.holdsA(), false)
		})
	}
	bubble(t, "not even one that asks to", func(t *testing.T) {
		keeper := keep(t, memstore.New(), 3*day)
		rigOn(t, keeper.store, append(slowly, msgflux.WithPurge(0, time.Hour))...).start().send(ping{}, msgflux.WithID("a"))
		pass(time.Second)
		ok(t, keeper.stopWithin(time.Second))
		pass(2 * day)
		equal(t, "kept while its consumer is down", keeper.holdsA(), true)
		pass(2 * day)
		equal(t, "kept past its time", keeper.holdsA(), false)
	})
}

func TestFailingPurgeWaitsForTheNextInterval(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, f := faultyRig(t, msgflux.WithPurge(0, time.Hour))
		var tries record[string]
		f.set(func(_ context.Context, method string, call func() error) error {
			if method == "Purge" {
				tries.add(method)
				return errBoom
			}
			return call()
		})
		r.start()
		pass(90 * time.Minute)
		equal(t, "tries in two passes", tries.count(), 8)
	})
}

func TestOrderIsNotWeakenedWhileAProcessAsksForIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		strict := newRig(t, msgflux.WithMaxParallelism(1))
		_, releaseStrict := strict.stall("c", durably, msgflux.Ordered())
		strict.start().send(ping{-1})

		// Polling hourly, this process finds a key's next message only if it knows of the order.
		lax := rigOn(t, strict.store, msgflux.WithPollInterval(time.Hour))
		var steps record[int]
		on(lax, "c", durably, func(_ context.Context, p ping) error {
			steps.add(p.N)
			time.Sleep(time.Second)
			steps.add(p.N)
			return nil
		})
		ok(t, msgflux.PublishBatch(t.Context(), lax.start().Bus, pings(3), msgflux.WithKey("k")))
		pass(time.Minute)
		steps.want(t, 0, 0, 1, 1, 2, 2)
		equal(t, "warnings", lax.log.count("stricter order"), 1)

		releaseStrict()
		ok(t, strict.stopWithin(time.Second))
		pass(11 * time.Second)
		equal(t, "the order once nobody asks for it", lax.status("c").Order, store.Unordered)
	})
}

func TestAnotherProcessesOrderRefusesMessagesWithoutTheirKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// The order is the consumer's, whichever of its types a process handles.
		strict := newRig(t)
		strict.collect("c", durably, msgflux.Ordered())
		lax := rigOn(t, strict.start().store)
		var got record[string]
		on(lax, "c", durably, func(_ context.Context, o newOrder) error { got.add(o.ID); return nil })
		lax.start()
		publisher := rigOn(t, strict.store).start()
		publisher.send(orderCopy{ID: "a"})
		pass(time.Second)
		got.want(t)
		contains(t, lax.lost(durably), "without the key")

		ok(t, strict.stopWithin(time.Second))
		pass(11 * time.Second)
		publisher.send(orderCopy{ID: "b"})
		pass(time.Second)
		got.want(t, "b")
	})
}

func TestOrderCoversTheBacklog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		before := newRig(t)
		before.collect("c", durably)
		ok(t, before.start().stopWithin(time.Second))
		ok(t, msgflux.PublishBatch(t.Context(), rigOn(t, before.store).start().Bus, pings(50), msgflux.WithKey("k")))

		after := rigOn(t, before.store)
		got := after.collect("c", durably, msgflux.LatestOnly())
		after.start()
		pass(time.Second)
		got.want(t, 49)
	})
}

func TestOrderIsRestatedWithoutFleet(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		strict := rigOn(t, fleetless{memstore.New()})
		strict.collect("c", durably, msgflux.Ordered())
		lax := rigOn(t, strict.start().store)
		lax.collect("c", durably)
		ok(t, lax.start().stopWithin(time.Second))
		pass(71 * time.Second)
		equal(t, "order", strict.status("c").Order, store.Ordered)
	})
}

func TestBacklogThatNobodyServesIsLoggedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old := newRig(t)
		on(old, "c", durably, nothing[pong])
		renamed := rigOn(t, old.start().store)
		renamed.collect("c", durably)
		renamed.start().send(pong{})
		pass(time.Minute)
		ok(t, old.stopWithin(time.Second))
		pass(time.Minute)
		equal(t, "warnings with no backlog", renamed.log.count("no running process"), 0)

		renamed.send(pong{})
		pass(time.Hour)
		equal(t, "warnings", renamed.log.count("consumer=c type=msgflux_test.pong"), 1)
		ok(t, renamed.Health(t.Context()))
	})
}
