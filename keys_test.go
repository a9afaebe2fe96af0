package msgflux_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/store"
)

type level struct {
	SKU string
	N   int
}

func (l *level) MessageKey() string { return l.SKU }

func TestOrderedHoldsAKeyAcrossTypesAndRetries(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, msgflux.WithRetry(2-int(s), time.Second))
		var done record[string]
		on(r, "c", s, func(ctx context.Context, l level) error {
			if l.SKU == "a" && attempt(ctx) < 3 {
				return errBoom
			}
			done.add("placed " + l.SKU)
			return nil
		}, msgflux.Ordered())
		on(r, "c", s, func(_ context.Context, b blob) error { done.add(b.Text); return nil })
		r.start().send(level{SKU: "a"})
		r.send(blob{"cancelled a"}, msgflux.WithKey("a"))
		r.send(level{SKU: "b"})
		r.send(blob{"no key"})
		pass(time.Minute)
		done.want(t, "placed b", "no key", "placed a", "cancelled a")
	})
}

func TestOrderedUnderLoad(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t)
		var lines [10]record[int]
		on(r, "c", s, func(_ context.Context, l level) error {
			lines[l.N%10].add(2 * l.N)
			time.Sleep(time.Duration(l.N%7) * time.Millisecond)
			lines[l.N%10].add(2*l.N + 1)
			return nil
		}, msgflux.Ordered())
		var batch []level
		for n := range 500 {
			batch = append(batch, level{strconv.Itoa(n % 10), n})
		}
		ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, batch))
		pass(400 * time.Millisecond)
		for i := range lines {
			equal(t, "starts and ends", lines[i].count(), 100)
			equal(t, "one at a time, in order", slices.IsSorted(lines[i].all()), true)
		}
	})
}

func TestDeadLetterAndItsKey(t *testing.T) {
	setUp := func(t *testing.T, s msgflux.Semantics, opts ...msgflux.ConsumerOption) (*rig, *record[int]) {
		r, done := newRig(t, once...), new(record[int])
		on(r, "c", s, func(ctx context.Context, l level) error {
			if l.N == 1 && attempt(ctx) == 1 {
				return errBoom
			}
			done.add(l.N)
			return nil
		}, append(opts, msgflux.Ordered())...)
		ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, []level{{"a", 1}, {"a", 2}}))
		pass(time.Minute)
		return r, done
	}
	for name, c := range map[string]struct {
		repair func(store.Admin, context.Context, []store.DeliveryRef) (int, error)
		want   []int
	}{"replayed": {store.Admin.Replay, []int{1, 2}}, "discarded": {store.Admin.Discard, []int{2}}} {
		bubble(t, "holds it until "+name, func(t *testing.T) {
			r, done := setUp(t, durably)
			done.want(t)
			_, err := c.repair(r.admin(), t.Context(), []store.DeliveryRef{r.dead()[0].Ref})
			ok(t, err)
			pass(time.Second)
			done.want(t, c.want...)
		})
	}
	bubble(t, "ContinuePastDeadLetters", func(t *testing.T) {
		_, done := setUp(t, durably, msgflux.ContinuePastDeadLetters())
		done.want(t, 2)
	})
	bubble(t, "a dropped message frees it", func(t *testing.T) {
		_, done := setUp(t, msgflux.AtMostOnce)
		done.want(t, 2)
	})
}

func TestOrderOutlivesAnOldReplicaThatStartedLast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		got, release := r.stall("c", durably, msgflux.Ordered())
		old := rigOn(t, r.start().store)
		old.collect("c", durably)
		ok(t, old.start().stopWithin(time.Second))
		pass(time.Minute)
		ok(t, msgflux.PublishBatch(t.Context(), r.Bus, pings(3), msgflux.WithKey("k")))
		pass(time.Second)
		got.want(t, 0)
		release()
	})
}

func TestScheduledMessageJoinsItsKeyWhenDue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		got, release := r.stall("c", durably, msgflux.Ordered())
		key := msgflux.WithKey("k")
		r.start().schedule(ping{3}, time.Minute, key)
		r.send(ping{1}, key)
		r.send(ping{2}, key)
		pass(2 * time.Minute)
		r.send(ping{4}, key)
		release()
		got.want(t, 1, 2, 3, 4)
	})
}

func TestLatestOnly(t *testing.T) {
	t.Run("a burst collapses, and pushes out no other key or type", func(t *testing.T) {
		both(t, func(t *testing.T, s msgflux.Semantics) {
			r := newRig(t, msgflux.WithChannelCapacity(3))
			got, release := r.stall("c", s, msgflux.LatestOnly(), msgflux.WithConcurrency(1))
			on(r, "c", s, func(_ context.Context, p pong) error { got.add(p.N); return nil })
			hot := msgflux.WithKey("hot")
			r.start().send(ping{0}, hot)
			r.send(ping{-1}, msgflux.WithKey("cold"))
			r.send(pong{-2}, hot)
			for n := 1; n <= 100; n++ {
				r.send(ping{n}, hot, msgflux.NoWait())
			}
			release()
			equal(t, "handled", fmt.Sprint(slices.DeleteFunc(got.all(), func(n int) bool { return n == -1 })), "[0 -2 100]")
			equal(t, "with the cold key's", got.count(), 4)
		})
	})
	t.Run("the last value runs after a failing one", func(t *testing.T) {
		both(t, func(t *testing.T, s msgflux.Semantics) {
			r := newRig(t, msgflux.WithRetry(1, time.Second), msgflux.WithRedelivery(3, time.Hour))
			var calls record[int]
			on(r, "c", s, func(_ context.Context, l level) error { calls.add(l.N); return []error{errBoom, nil}[l.N] }, msgflux.LatestOnly())
			r.start().send(level{"a", 0})
			r.send(level{"a", 1})
			pass(2 * time.Second)
			calls.want(t, 0, 0, 1)
			pass(2 * time.Hour)
			calls.want(t, 0, 0, 1)
		})
	})
	t.Run("a hot key keeps getting turns", func(t *testing.T) {
		both(t, func(t *testing.T, s msgflux.Semantics) {
			r := newRig(t)
			var hot record[int]
			on(r, "c", s, func(_ context.Context, l level) error {
				if time.Sleep(50 * time.Millisecond); l.SKU == "0" {
					hot.add(l.N)
				}
				return nil
			}, msgflux.LatestOnly(), msgflux.WithConcurrency(1))
			r.start()
			for n := range 1000 {
				r.send(level{"0", n})
				r.send(level{strconv.Itoa(1 + n%9), n})
				time.Sleep(10 * time.Millisecond)
			}
			between(t, "its turns in ten seconds", hot.count(), 15, 40)
			pass(5 * time.Second)
			equal(t, "rising to the last", slices.IsSorted(hot.all()) && slices.Max(hot.all()) == 999, true)
		})
	})
}
