package msgflux_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

// batches records the calls of a batch handler.
type batches struct {
	calls record[string]
	sizes record[int]
	done  record[int] // the pings of calls that returned nil
}

func (r *rig) batches(s msgflux.Semantics, answer func(context.Context, []ping) error, opts ...msgflux.ConsumerOption) *batches {
	r.t.Helper()
	b := new(batches)
	ok(r.t, msgflux.RegisterBatch(r.Bus, "c", s, func(ctx context.Context, msgs []ping) (err error) {
		b.calls.add(fmt.Sprint(msgs))
		if b.sizes.add(len(msgs)); answer != nil {
			err = answer(ctx, msgs)
		}
		for i := 0; err == nil && i < len(msgs); i++ {
			b.done.add(msgs[i].N)
		}
		return err
	}, opts...))
	return b
}

func (r *rig) sendPings(n int, opts ...msgflux.PublishOption) {
	r.t.Helper()
	ok(r.t, msgflux.PublishBatch(r.t.Context(), r.Bus, pings(n), opts...))
	synctest.Wait()
}

func (r *rig) unfinished(consumer string) int64 {
	s := r.status(consumer)
	return s.Pending + s.Blocked + s.Processing + s.Failed
}

func TestBatchesFill(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, msgflux.WithChannelCapacity(30))
		b := r.batches(s, nil, msgflux.WithBatch(100, time.Second), msgflux.WithConcurrency(1))
		r.start().sendPings(250)
		b.sizes.want(t, 100, 100)
		pass(900 * time.Millisecond)
		r.sendPings(10)
		b.sizes.want(t, 100, 100)
		pass(100 * time.Millisecond)
		b.sizes.want(t, 100, 100, 60)

		// Shutdown runs what is in memory, and hands back what is stored.
		r.sendPings(5)
		ok(t, r.stopWithin(time.Millisecond))
		if s == msgflux.AtMostOnce {
			b.sizes.want(t, 100, 100, 60, 5)
		} else {
			equal(t, "pending", r.status("c").Pending, 5)
		}
	})
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t)
		b := r.batches(s, func(context.Context, []ping) error { time.Sleep(time.Second); return nil }, msgflux.WithConcurrency(1))
		r.start().send(ping{})
		r.sendPings(130)
		pass(3 * time.Second)
		b.sizes.want(t, 1, 100, 30)
	})
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r, sizes := newRig(t, msgflux.WithMaxPayloadSize(7<<20)), new(record[int])
		ok(t, msgflux.RegisterBatch(r.Bus, "c", s, func(_ context.Context, msgs []blob) error { sizes.add(len(msgs)); return nil }, msgflux.WithConcurrency(1)))
		ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, slices.Repeat([]blob{{strings.Repeat("x", 6<<20)}}, 3)))
		pass(time.Second)
		sizes.want(t, 2, 1)
	})
}

func TestOneBadMessageDiesAlone(t *testing.T) {
	for name, fail := range map[string]func(context.Context) error{
		"an error":  func(context.Context) error { return errBoom },
		"Permanent": func(context.Context) error { return msgflux.Permanent(errBoom) },
		"a panic":   func(context.Context) error { panic(errBoom) },
		"a timeout": func(ctx context.Context) error { <-ctx.Done(); return errBoom },
		"a join":    func(context.Context) error { return errors.Join(msgflux.BatchErrors{}, errBoom) },
	} {
		t.Run(name, func(t *testing.T) {
			both(t, func(t *testing.T, s msgflux.Semantics) {
				r, attempts := newRig(t, msgflux.WithRetry(1, time.Second), msgflux.WithRedelivery(0, 0), msgflux.WithTimeout(5*time.Second)), new(atomic.Int64)
				b := r.batches(s, func(ctx context.Context, msgs []ping) error {
					if slices.Contains(msgs, ping{617}) {
						return fail(ctx)
					}
					deliveries, _ := msgflux.DeliveriesFromContext(ctx)
					for _, d := range deliveries {
						attempts.Add(int64(d.Attempt))
					}
					return nil
				}, msgflux.WithBatch(1000, 0))
				r.start().sendPings(1000)
				pass(2 * time.Minute)
				contains(t, r.lost(s), "boom")
				equal(t, "completed", b.done.count(), 999)
				equal(t, "their attempts", attempts.Load(), 999)
				between(t, "calls", b.calls.count(), 11, 23)
			})
		})
	}
}

func TestBatchErrors(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, msgflux.WithRetry(1, time.Second), msgflux.WithRedelivery(0, 0))
		b := r.batches(s, func(ctx context.Context, msgs []ping) error {
			deliveries, _ := msgflux.DeliveriesFromContext(ctx)
			errs := msgflux.BatchErrors{}
			for i, p := range msgs {
				if first := deliveries[i].Attempt == 1; first || p.N == 4 {
					errs[i] = []error{nil, errBoom, msgflux.Permanent(errors.New("two")), msgflux.RetryAfter(time.Minute, nil), errors.New("four"), nil}[p.N]
				}
			}
			return fmt.Errorf("wrapped: %w", errors.Join(errs, nil))
		})
		r.start().sendPings(6)
		pass(59 * time.Second)
		b.calls.want(t, "[{0} {1} {2} {3} {4} {5}]", "[{1} {4}]")
		pass(2 * time.Second)
		equal(t, "the last call", b.calls.all()[2], "[{3}]")

		var lost []string
		for _, d := range r.dead() {
			lost = append(lost, fmt.Sprint(d.Failure.Error, d.Attempts))
		}
		for _, d := range r.drops.all() {
			lost = append(lost, fmt.Sprint(d.Err.Error(), d.Attempt))
		}
		equal(t, "lost", fmt.Sprint(lost), "[two1 four2]")
	})
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, once...)
		b := r.batches(s, func(_ context.Context, msgs []ping) error { return msgflux.BatchErrors{len(msgs): errBoom} })
		r.start().sendPings(1)
		pass(time.Second)
		contains(t, r.lost(s), "index 1, which is out of range for a batch of 1")
		equal(t, "calls", b.calls.count(), 1)
	})
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r, first := newRig(t, once...), new(atomic.Bool)
		b := r.batches(s, func(context.Context, []ping) error {
			if !first.Swap(true) {
				return msgflux.RetryAfter(time.Minute, nil)
			}
			return nil
		})
		r.start().sendPings(5)
		pass(59 * time.Second)
		b.sizes.want(t, 5)
		pass(2 * time.Second)
		equal(t, "completed", b.done.count(), 5)
	})
}

// fussy does not decode when it is negative.
type fussy struct{ N int }

func (p fussy) MarshalJSON() ([]byte, error) { return fmt.Appendf(nil, `{"N":%d}`, p.N), nil }

func (p *fussy) UnmarshalJSON(data []byte) error {
	if _, err := fmt.Sscanf(string(data), `{"N":%d}`, &p.N); err != nil || p.N < 0 {
		return errBoom
	}
	return nil
}

func TestABatchLeavesOutWhatCannotRun(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r, got := newRig(t), new(record[string])
		ok(t, msgflux.RegisterBatch(r.Bus, "c", s, func(ctx context.Context, msgs []fussy) error {
			deliveries, _ := msgflux.DeliveriesFromContext(ctx)
			_, single := msgflux.DeliveryFromContext(ctx)
			got.add(fmt.Sprint(msgs, deliveries[len(deliveries)-1].ID, single))
			return nil
		}, msgflux.WithBatch(10, time.Second), msgflux.WithMiddleware(func(next msgflux.Handler) msgflux.Handler {
			return func(ctx context.Context, msg any) error { got.add(fmt.Sprintf("%T", msg)); return next(ctx, msg) }
		})))
		r.start().send(fussy{1}, msgflux.WithTTL(time.Millisecond))
		r.send(fussy{2})
		r.send(fussy{-1})
		r.send(fussy{3}, msgflux.WithID("three"))
		pass(2 * time.Second)
		got.want(t, "[]msgflux_test.fussy", "[{2} {3}]threefalse")
		equal(t, "lost", len(r.dead())+r.drops.count(), map[msgflux.Semantics]int{msgflux.AtMostOnce: 2, msgflux.AtLeastOnce: 1}[s])
	})
}

func TestBatchesWithKeysTenantsAndLimits(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t)
		b := r.batches(s, nil, msgflux.Ordered(), msgflux.WithBatch(10, time.Second))
		r.start()
		for i, key := range []string{"a", "a", "b", "a", "b"} {
			r.send(ping{i}, msgflux.WithKey(key))
		}
		pass(5 * time.Second)
		b.sizes.want(t, 2, 2, 1)
		equal(t, "the last", b.calls.all()[2], "[{3}]")
	})
	for name, opt := range map[string]msgflux.ConsumerOption{
		"Fair":        msgflux.Fair(),
		"concurrency": msgflux.WithTenantLimit(msgflux.Limit{Concurrency: 1}),
		"a rate":      msgflux.WithTenantLimit(msgflux.Limit{PerSecond: 2}),
	} {
		bubble(t, name, func(t *testing.T) {
			p, st, sizes := taking(100*time.Millisecond), memstore.New(), new(record[int])
			var r *rig
			for range 2 {
				r = rigOn(t, st, once...)
				ok(t, msgflux.RegisterBatch(r.Bus, "c", msgflux.AtLeastOnce, func(ctx context.Context, hooks []hook) error {
					if slices.ContainsFunc(hooks, func(h hook) bool { return h.Customer != hooks[0].Customer }) {
						t.Errorf("a batch has two tenants: %v", hooks)
					}
					if _ = p.handle(ctx, hooks[0]); slices.Contains(hooks, hook{"a", 13}) {
						return errBoom
					}
					sizes.add(len(hooks))
					return nil
				}, opt, msgflux.WithBatch(10, 0)))
				r.start()
			}
			var hooks []hook
			for i := range 80 {
				hooks = append(hooks, hook{string(rune('a' + i%2)), i / 2})
			}
			ok(t, msgflux.PublishBatch(t.Context(), r.Bus, hooks))
			pass(7 * time.Second)
			equal(t, "unfinished and dead", fmt.Sprint(r.unfinished("c"), len(r.dead())), "0 1")
			equal(t, "the other tenant's calls", len(p.callsOf("b")), 4)
			if _, peak := p.load("a"); name == "concurrency" {
				equal(t, "the most at once", peak, 1)
			} else if name == "a rate" {
				keptTo(t, p.callsOf("a"), msgflux.Limit{PerSecond: 2})
			}
		})
	}
	bubble(t, "one bad message does not trip the breaker, and an outage does", func(t *testing.T) {
		r, down := newRig(t), new(atomic.Bool)
		b := r.batches(msgflux.AtLeastOnce, func(_ context.Context, msgs []ping) error {
			if down.Load() || slices.Contains(msgs, ping{-1}) {
				return errBoom
			}
			return nil
		}, msgflux.WithBreaker(3, time.Hour), msgflux.WithConcurrency(1))
		ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, append([]ping{{-1}}, pings(99)...)))
		pass(time.Minute)
		equal(t, "completed and dead", fmt.Sprint(b.done.count(), len(r.dead())), "99 1")

		r.sendPings(1)
		down.Store(true)
		before := b.calls.count()
		r.sendPings(500)
		pass(30 * time.Minute)
		between(t, "calls in the outage", b.calls.count()-before, 3, 10)
		down.Store(false)
		pass(time.Hour)
		equal(t, "completed and dead", fmt.Sprint(b.done.count(), len(r.dead())), "600 1")
	})
}

// oneByOne is a store that completes a batch one delivery at a time.
type oneByOne struct{ store.Store }

func (s oneByOne) Capabilities() store.Capabilities {
	caps := s.Store.Capabilities()
	caps.BatchCompleter = nil
	return caps
}

func TestCompleteInTxOfABatch(t *testing.T) {
	for name, c := range map[string]struct {
		commit bool
		result func(bad int) error
		dead   int
	}{
		"committed, whatever BatchErrors says": {true, func(bad int) error { return msgflux.BatchErrors{bad: errBoom} }, 0},
		"committed, with an error":             {true, func(int) error { return errBoom }, 0},
		"rolled back, with BatchErrors":        {false, func(bad int) error { return msgflux.BatchErrors{bad: errBoom} }, 1},
		"rolled back, with an error":           {false, func(int) error { return errBoom }, 1},
	} {
		for _, fast := range []bool{true, false} {
			bubble(t, fmt.Sprint(name, ", all at once: ", fast), func(t *testing.T) {
				st, committed := memstore.New(), new(record[int])
				r := rigOn(t, map[bool]store.Store{true: st, false: oneByOne{st}}[fast], once...)
				r.batches(msgflux.AtLeastOnce, func(ctx context.Context, msgs []ping) error {
					tx, bad := st.Begin(), slices.Index(msgs, ping{7})
					if err := msgflux.CompleteInTx(ctx, tx); err != nil {
						t.Error(err)
					}
					if bad >= 0 && !c.commit {
						return errors.Join(c.result(bad), tx.Rollback())
					}
					for _, p := range msgs {
						committed.add(p.N)
					}
					if err := tx.Commit(); err != nil || bad < 0 {
						return err
					}
					return c.result(bad)
				})
				r.start().sendPings(20)
				pass(time.Minute)
				equal(t, "committed", committed.count(), 20-c.dead)
				equal(t, "unfinished and dead", fmt.Sprint(r.unfinished("c"), len(r.dead())), fmt.Sprint(0, c.dead))
			})
		}
	}
}

// While renewals fail, the bus cannot learn whether a failed call's transaction has committed.
func TestABatchInDoubtIsHandedBackUncharged(t *testing.T) {
	for name, takes := range map[string]time.Duration{"it returns an error": 0, "it is abandoned": time.Hour} {
		bubble(t, name, func(t *testing.T) {
			st := memstore.New()
			f := &faulty{Store: st}
			r, attempts := rigOn(t, f, msgflux.WithLease(2*time.Hour)), new(record[int])
			f.set(func(_ context.Context, method string, call func() error) error {
				if method == "Renew" {
					return errBoom
				}
				return call()
			})
			r.batches(msgflux.AtLeastOnce, func(ctx context.Context, _ []ping) error {
				deliveries, _ := msgflux.DeliveriesFromContext(ctx)
				if attempts.add(deliveries[0].Attempt); attempts.count() > 1 {
					return nil
				}
				tx := st.Begin()
				ok(t, errors.Join(msgflux.CompleteInTx(ctx, tx), tx.Rollback()))
				time.Sleep(takes)
				return errBoom
			})
			r.start().sendPings(3)
			pass(61 * time.Minute)
			equal(t, "the attempts of the two calls", fmt.Sprint(attempts.all()), "[1 1]")
		})
	}
}

func TestBatchOptionsAreChecked(t *testing.T) {
	r, many := newRig(t), func(context.Context, []ping) error { return nil }
	for _, opt := range []msgflux.ConsumerOption{msgflux.WithBatch(0, 0), msgflux.WithBatch(10_001, 0), msgflux.WithBatch(1, -1), msgflux.WithBatch(1, 2*time.Hour)} {
		says(t, msgflux.RegisterBatch(r.Bus, "c", msgflux.AtLeastOnce, many, opt), "WithBatch")
	}
	says(t, msgflux.RegisterBatch[ping](r.Bus, "c", msgflux.AtLeastOnce, nil), "handler is nil")
	says(t, msgflux.Register(r.Bus, "c", msgflux.AtLeastOnce, nothing[ping], msgflux.WithBatch(5, 0)), "WithBatch is for RegisterBatch")
	ok(t, msgflux.RegisterBatch(r.Bus, "c", msgflux.AtLeastOnce, many))
	says(t, msgflux.Register(r.Bus, "c", msgflux.AtLeastOnce, nothing[pong]), "use two names")
}
