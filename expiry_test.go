package msgflux_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

// stateOf returns where a message's only delivery stands.
func (r *rig) stateOf(id string) store.State {
	r.t.Helper()
	found, err := r.admin().Find(r.t.Context(), store.FindRequest{ID: id, Limit: 1})
	ok(r.t, err)
	return found[0].Deliveries[0].State
}

// wantExpired requires that the message with the id "a" has expired.
func (r *rig) wantExpired(s msgflux.Semantics) {
	r.t.Helper()
	if s == msgflux.AtLeastOnce {
		equal(r.t, "the state", r.stateOf("a"), store.Expired)
		return
	}
	equal(r.t, "drops", r.drops.count(), 1)
	equal(r.t, "the drop", fmt.Sprint(r.drops.all()[0].ID, r.drops.all()[0].Reason), "aexpired")
}

func TestExpiry(t *testing.T) {
	ttl, id, key := msgflux.WithTTL(time.Minute), msgflux.WithID("a"), msgflux.WithKey("k")
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t)
		got, release := r.stall("c", s, msgflux.LatestOnly())
		r.start().send(ping{1}, key, ttl)
		r.send(ping{2}, key, ttl, id)
		pass(time.Minute)
		release()
		r.send(ping{3}, key, ttl)
		got.want(t, 1, 3)
		r.wantExpired(s)
	})
	for name, err := range map[string]error{"retries": errBoom, "RetryAfter": msgflux.RetryAfter(4*time.Minute, errBoom)} {
		t.Run(name+" neither restart it nor keep the key", func(t *testing.T) {
			both(t, func(t *testing.T, s msgflux.Semantics) {
				r, got := newRig(t, msgflux.WithRetry(100, 20*time.Second)), new(record[int])
				on(r, "c", s, func(_ context.Context, p ping) error {
					got.add(p.N)
					return []error{err, nil}[p.N]
				}, msgflux.Ordered())
				r.start().send(ping{0}, key, ttl, id)
				r.send(ping{1}, key)
				pass(time.Minute - time.Millisecond)
				calls := got.count()
				pass(50 * time.Millisecond)
				equal(t, "later calls", fmt.Sprint(got.all()[calls:]), "[1]")
				r.wantExpired(s)
			})
		})
	}
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r, got := newRig(t), new(record[string])
		began := time.Now()
		on(r, "c", s, func(ctx context.Context, _ ping) error {
			d, _ := msgflux.DeliveryFromContext(ctx)
			got.add(fmt.Sprint(d.DueAt.Sub(began).Truncate(time.Second), " ", max(d.ExpiresAt.Sub(d.DueAt), 0)))
			return nil
		})
		r.start().send(ping{})
		r.send(ping{}, ttl)
		got.want(t, "0s 0s", "0s 1m0s")
		if s == msgflux.AtLeastOnce {
			_, err := r.Schedule(t.Context(), ping{}, began.Add(time.Hour), ttl)
			ok(t, err)
			pass(61 * time.Minute)
			got.want(t, "0s 0s", "0s 1m0s", "1h0m0s 1m0s")
		}
	})
	bubble(t, "expired messages use up no rate", func(t *testing.T) {
		r := newRig(t)
		got := r.collect("c", msgflux.AtMostOnce, msgflux.WithRateLimit(1, 1))
		r.start().sendPings(100, msgflux.WithTTL(1500*time.Millisecond))
		r.send(ping{-1})
		r.send(ping{-2})
		pass(2500 * time.Millisecond)
		got.want(t, 0, 1, -1)
	})
	bubble(t, "a replay clears it", func(t *testing.T) {
		r, got := newRig(t), new(record[bool])
		on(r, "c", durably, func(ctx context.Context, _ ping) error {
			if d, _ := msgflux.DeliveryFromContext(ctx); got.add(d.ExpiresAt.IsZero()) == 1 {
				return msgflux.Permanent(errBoom)
			}
			return nil
		})
		r.start().send(ping{}, ttl)
		pass(time.Hour)
		_, err := r.admin().Replay(t.Context(), []store.DeliveryRef{r.dead()[0].Ref})
		ok(t, err)
		pass(time.Second)
		got.want(t, false, true)
	})
	bubble(t, "refusals", func(t *testing.T) {
		r := rigOn(t, bare{memstore.New()})
		r.collect("c", durably)
		err := r.start().Publish(t.Context(), ping{}, ttl)
		is(t, err, errors.ErrUnsupported)
		says(t, err, "WithTTL")
		for _, d := range []time.Duration{0, -time.Second, 1 << 62} {
			says(t, r.Publish(t.Context(), ping{}, msgflux.WithTTL(d)), "WithTTL must be")
		}
	})
}

func TestDebounce(t *testing.T) {
	debounce, key := msgflux.Debounce(time.Second, 5*time.Second), msgflux.WithKey("k")
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, msgflux.WithPollInterval(time.Hour))
		got := r.collect("c", s, debounce)
		r.start()
		for i := range 20 { // from 0 s to 5.7 s
			r.send(ping{i}, key)
			pass(300 * time.Millisecond)
		}
		got.want(t, 16)
		r.send(ping{-1})
		got.want(t, 16, -1)
		pass(690 * time.Millisecond)
		got.want(t, 16, -1)
		pass(20 * time.Millisecond)
		got.want(t, 16, -1, 19)

		r.send(ping{20}, key)
		pass(990 * time.Millisecond)
		got.want(t, 16, -1, 19)
		pass(20 * time.Millisecond)
		got.want(t, 16, -1, 19, 20)
	})
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t)
		got, release := r.stall("c", s, debounce)
		r.start().send(ping{1}, key)
		pass(2 * time.Second)
		r.send(ping{2}, key)
		r.send(ping{3}, key)
		pass(10 * time.Second)
		got.want(t, 1)
		release()
		got.want(t, 1, 3)
	})
	bubble(t, "Shutdown runs what waits in memory", func(t *testing.T) {
		r := newRig(t)
		got := r.collect("c", msgflux.AtMostOnce, msgflux.Debounce(time.Hour, time.Hour))
		r.start().send(ping{1}, key)
		r.send(ping{2}, key)
		ok(t, r.stopWithin(time.Second))
		got.want(t, 2)
	})
	r := newRig(t)
	for _, opt := range []msgflux.ConsumerOption{msgflux.Debounce(0, time.Second), msgflux.Debounce(time.Second, 0), msgflux.Debounce(time.Minute, time.Second)} {
		says(t, msgflux.Register(r.Bus, "c", durably, nothing[ping], opt), "Debounce")
	}
	says(t, msgflux.Register(r.Bus, "c", durably, nothing[ping], debounce, msgflux.Ordered()), "Debounce")
	is(t, msgflux.Register(rigOn(t, bare{memstore.New()}).Bus, "c", durably, nothing[ping], debounce), errors.ErrUnsupported)
}
