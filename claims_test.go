package msgflux_test

import (
	"context"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

func TestPrefetchFollowsThePace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, msgflux.WithMaxParallelism(4))
		var took atomic.Int64
		took.Store(int64(time.Millisecond))
		on(r, "c", durably, func(context.Context, ping) error { time.Sleep(time.Duration(took.Load())); return nil })
		ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, pings(8000)))
		pass(time.Second)
		between(t, "leases held for fast handlers", int(r.status("c").Processing), 300, 1000)
		took.Store(int64(10 * time.Second))
		pass(time.Second)
		between(t, "leases held once they turn slow", int(r.status("c").Processing), 4, 8)
	})
}

func TestSlowWorkSpreadsOverProcesses(t *testing.T) {
	for name, gap := range map[string]time.Duration{"burst": 0, "trickle": 50 * time.Millisecond} {
		bubble(t, name, func(t *testing.T) {
			st := memstore.New()
			var handled [3]atomic.Int64
			var r *rig
			for i := range handled {
				r = rigOn(t, st)
				on(r, "c", durably, func(context.Context, ping) error { handled[i].Add(1); time.Sleep(time.Second); return nil })
				r.start()
			}
			for range 900 {
				r.send(ping{})
				time.Sleep(gap)
			}
			pass(time.Minute)
			for i := range handled {
				between(t, "one process's share", int(handled[i].Load()), 240, 360)
			}
		})
	}
}

func TestNewPublishesYieldToAnOlderBacklog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, msgflux.WithMaxParallelism(1))
		var got record[int]
		on(r, "c", durably, func(_ context.Context, p ping) error { got.add(p.N); time.Sleep(time.Millisecond); return nil })
		ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, pings(2000)))
		for i := range 100 {
			time.Sleep(10 * time.Millisecond)
			r.send(ping{2000 + i})
		}
		pass(5 * time.Second)
		equal(t, "handled", got.count(), 2100)
		equal(t, "in order", slices.IsSorted(got.all()), true)
	})
}

func TestReplicasShareTheWorkOfManyConsumers(t *testing.T) {
	for name, startFirst := range map[string]bool{"published while both run": true, "found in the store": false} {
		bubble(t, name, func(t *testing.T) {
			st, slots := memstore.New(), msgflux.WithMaxParallelism(32)
			var handled [2]record[string]
			replica := func(i int) *rig {
				r := rigOn(t, st, slots)
				for c := range 10 {
					name := strconv.Itoa(c)
					on(r, name, durably, func(context.Context, ping) error { handled[i].add(name); time.Sleep(time.Minute); return nil })
				}
				return r.start()
			}
			first := replica(0)
			if startFirst {
				replica(1)
				ok(t, msgflux.PublishBatch(t.Context(), first.Bus, pings(24)))
			} else {
				ok(t, first.stopWithin(time.Second))
				ok(t, msgflux.PublishBatch(t.Context(), rigOn(t, st).start().Bus, pings(24)))
				replica(0)
				replica(1)
			}
			pass(10 * time.Second)
			leased, leases := 0, make([]int, 10)
			for c := range leases {
				leases[c] = int(first.status(strconv.Itoa(c)).Processing)
				leased += leases[c]
			}
			// A replica that plans a claim just as a slot is being taken fetches one more, for any consumer.
			between(t, "leases", leased, 64, 66)
			for _, n := range leases {
				between(t, "one consumer's leases", n, 5, 8+leased-64)
			}
			pass(4 * time.Minute)
			equal(t, "handled in four rounds", handled[0].count()+handled[1].count(), 240)
			between(t, "one replica's share", handled[0].count(), 110, 130)
		})
	}
}

func TestIdleConsumersShareOnePoll(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, f := faultyRig(t, msgflux.WithMaxParallelism(4))
		for c := range 100 {
			r.collect(strconv.Itoa(c), durably)
		}
		r.start()
		var claims record[string]
		f.set(func(_ context.Context, method string, call func() error) error {
			if method == "Claim" {
				claims.add(method)
			}
			return call()
		})
		pass(10 * time.Second)
		equal(t, "claims", claims.count(), 10)
	})
}

func TestConsumersThatCannotStartHoldNoSlotsOfTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, msgflux.WithMaxParallelism(2))
		for c := range 5 {
			on(r, strconv.Itoa(c), durably, nothing[pong], msgflux.WithRateLimit(0.001, 1))
		}
		got := r.collect("free", durably)
		ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, make([]pong, 10)))
		pass(time.Minute)
		r.send(ping{1})
		got.want(t, 1)
	})
}

func TestDurableWorkGetsItsTurnBesideSlowChannels(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, msgflux.WithMaxParallelism(1))
		on(r, "memory", msgflux.AtMostOnce, func(context.Context, pong) error { time.Sleep(10 * time.Second); return nil })
		got := r.collect("durable", durably)
		ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, make([]pong, 6)))
		pass(time.Second)
		r.send(ping{1})
		pass(20 * time.Second)
		got.want(t, 1)
	})
}

// liningUp takes half a second over every claim for the consumer "slow", and finds nothing.
type liningUp struct{ store.Store }

func (s liningUp) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	asked := len(req.Wants)
	req.Wants = slices.DeleteFunc(slices.Clone(req.Wants), func(w store.Want) bool { return w.Consumer == "slow" })
	res, err := s.Store.Claim(ctx, req)
	if len(req.Wants) < asked {
		time.Sleep(500 * time.Millisecond)
		res.More = append(res.More, "slow")
	}
	return res, err
}

func TestSlowClaimsHoldUpNoOtherConsumer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		st := memstore.New()
		r := rigOn(t, liningUp{st}, msgflux.WithMaxParallelism(8))
		on(r, "slow", durably, nothing[pong], msgflux.WithConcurrency(8))
		got := r.collect("neighbour", durably)
		publisher := rigOn(t, st)
		r.start()
		publisher.start()
		pass(time.Second)
		for i := range 50 {
			publisher.send(ping{i})
			pass(37 * time.Millisecond)
			equal(t, "handled", got.count(), i+1)
		}
	})
}
