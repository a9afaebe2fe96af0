package msgflux_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

// These tests are about what a batch does when something else happens to it too.

func TestAnAbandonedBatchChargesNoNeighbour(t *testing.T) {
	for _, completes := range []string{"before it hangs", "when it wakes"} {
		bubble(t, "it calls CompleteInTx "+completes, func(t *testing.T) {
			r, first := newRig(t, append(once, msgflux.WithTimeout(3*time.Second))...), new(atomic.Bool)
			complete := func(ctx context.Context) error {
				tx := r.begin()
				return errors.Join(msgflux.CompleteInTx(ctx, tx), tx.Rollback())
			}
			b := r.batches(durably, func(ctx context.Context, _ []ping) error {
				switch {
				case first.Swap(true):
					time.Sleep(2 * time.Second)
					return nil
				case completes == "before it hangs":
					ok(t, complete(ctx))
					time.Sleep(10 * time.Second)
				default:
					time.Sleep(10 * time.Second)
					is(t, complete(ctx), msgflux.ErrLeaseLost)
				}
				return errBoom
			})
			r.start().sendPings(4)
			pass(time.Minute)
			b.sizes.want(t, 4, 2, 2)
			equal(t, "unfinished and dead", fmt.Sprint(r.unfinished("c"), len(r.dead())), "0 0")
		})
	}
}

// remote is a codec that takes a second to decode each message.
type remote struct{ salted }

func (c *remote) Unmarshal(ctx context.Context, data []byte, msg any) error {
	select {
	case <-time.After(time.Second):
		return c.salted.Unmarshal(ctx, data, msg)
	case <-ctx.Done():
		return ctx.Err()
	}
}

func TestABatchThatIsCutShortWhileDecodingBuriesNothing(t *testing.T) {
	slow := msgflux.WithCodec(&remote{salted{name: "gob"}})
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, slow, msgflux.WithTimeout(2500*time.Millisecond))
		b := r.batches(s, nil)
		r.start().sendPings(4)
		pass(time.Minute)
		b.done.want(t, 0, 1, 2, 3)
	})
	bubble(t, "Shutdown", func(t *testing.T) {
		r := newRig(t, slow)
		r.batches(durably, nil)
		r.start().sendPings(4)
		_ = r.stopWithin(1500 * time.Millisecond)
		equal(t, "unfinished and dead", fmt.Sprint(r.unfinished("c"), len(r.dead())), "4 0")
	})
}

func TestAnUndecodableMessageDiesBesideACommittedBatch(t *testing.T) {
	for _, result := range []error{nil, errBoom} {
		bubble(t, fmt.Sprint(result), func(t *testing.T) {
			r := newRig(t)
			ok(t, msgflux.RegisterBatch(r.Bus, "c", durably, func(ctx context.Context, _ []fussy) error {
				tx := r.begin()
				return errors.Join(msgflux.CompleteInTx(ctx, tx), tx.Commit(), result)
			}))
			ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, []fussy{{1}, {-1}, {2}}))
			pass(time.Second)
			equal(t, "unfinished and dead", fmt.Sprint(r.unfinished("c"), len(r.dead())), "0 1")
			equal(t, "its attempts", r.dead()[0].Attempts, 1)
		})
	}
}

func TestRetryAfterInABatchInMemory(t *testing.T) {
	timeout := msgflux.WithTimeout(time.Minute)
	bubble(t, "each message waits for its own time, within the timeout", func(t *testing.T) {
		r := newRig(t, timeout)
		b := r.batches(msgflux.AtMostOnce, func(ctx context.Context, msgs []ping) error {
			deliveries, _ := msgflux.DeliveriesFromContext(ctx)
			errs := msgflux.BatchErrors{}
			for i, p := range msgs {
				if deliveries[i].Attempt == 1 || p.N == 2 {
					errs[i] = msgflux.RetryAfter([]time.Duration{time.Hour, time.Second, 25 * time.Second}[p.N], nil)
				}
			}
			return errs
		})
		r.start().sendPings(3)
		pass(61 * time.Second)
		b.calls.want(t, "[{0} {1} {2}]", "[{1}]", "[{2}]", "[{2}]")
		equal(t, "drops", r.drops.count(), 2)
		is(t, r.drops.all()[0].Err, context.DeadlineExceeded)
	})
	bubble(t, "a batch that outwaits its timeout is not called early in parts", func(t *testing.T) {
		r := newRig(t, timeout)
		b := r.batches(msgflux.AtMostOnce, func(context.Context, []ping) error { return msgflux.RetryAfter(time.Hour, nil) })
		r.start().sendPings(4)
		pass(10 * time.Minute)
		b.sizes.want(t, 4)
		equal(t, "drops", r.drops.count(), 4)
	})
}

// slowSpend is a store that takes a second to give a token.
type slowSpend struct {
	store.Store
	store.Sharing
}

func (s slowSpend) Capabilities() store.Capabilities {
	caps := s.Store.Capabilities()
	caps.Sharing = s
	return caps
}

func (s slowSpend) Spend(ctx context.Context, req store.SpendRequest) (store.SpendResult, error) {
	res, err := s.Sharing.Spend(ctx, req)
	time.Sleep(time.Second)
	return store.SpendResult{Wait: max(res.Wait, time.Second)}, err
}

func TestExpiryInABatch(t *testing.T) {
	// publish commits both together, so that they share a batch.
	publish := func(r *rig, ttl time.Duration) {
		tx := r.begin()
		r.send(ping{0}, msgflux.InTx(tx))
		r.send(ping{1}, msgflux.InTx(tx), msgflux.WithTTL(ttl), msgflux.WithID("a"))
		ok(r.t, tx.Commit())
	}
	failOnce := func() func(context.Context, []ping) error {
		failed := new(atomic.Bool)
		return func(context.Context, []ping) error {
			if failed.Swap(true) {
				return nil
			}
			return msgflux.BatchErrors{0: errBoom, 1: errBoom}
		}
	}
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, msgflux.WithRetry(1, time.Minute))
		b := r.batches(s, failOnce(), msgflux.WithBatch(2, time.Second))
		publish(r.start(), 5*time.Second)
		pass(6 * time.Second)
		r.wantExpired(s)
		b.calls.want(t, "[{0} {1}]")
		pass(2 * time.Minute)
		b.calls.want(t, "[{0} {1}]", "[{0}]")
	})
	bubble(t, "while a token is paid for", func(t *testing.T) {
		st := memstore.New()
		r := rigOn(t, slowSpend{st, st.Capabilities().Sharing}, msgflux.WithRetry(1, 100*time.Millisecond))
		b := r.batches(durably, failOnce(), msgflux.WithSharedLimit(msgflux.Limit{PerSecond: 100, Burst: 10}))
		r.start().store = st
		publish(r, 700*time.Millisecond)
		pass(time.Minute)
		b.calls.want(t, "[{0} {1}]", "[{0}]")
		r.wantExpired(durably)
	})
}

func TestABatchInPartsKeepsItsPlaceUnderALimit(t *testing.T) {
	for name, fail := range map[string]func(bad int) error{
		"halves":      func(int) error { return errBoom },
		"BatchErrors": func(bad int) error { return msgflux.BatchErrors{bad: errBoom} },
	} {
		for _, bad := range []ping{{0}, {5}} {
			bubble(t, fmt.Sprint(name, bad), func(t *testing.T) {
				r, running, failures := newRig(t, msgflux.WithPollInterval(100*time.Millisecond)), new(atomic.Int64), new(atomic.Int64)
				r.batches(durably, func(ctx context.Context, msgs []ping) error {
					if running.Add(1) > 1 {
						t.Errorf("%v runs beside another call", msgs)
					}
					defer running.Add(-1)
					time.Sleep(time.Second)
					tx := r.begin()
					ok(t, msgflux.CompleteInTx(ctx, tx))
					if i := slices.Index(msgs, bad); i >= 0 && (name == "halves" && failures.Add(1) < 5 || failures.CompareAndSwap(0, 1)) {
						return errors.Join(fail(i), tx.Rollback())
					}
					return tx.Commit()
				}, msgflux.WithBatch(8, 0), msgflux.WithSharedLimit(msgflux.Limit{Concurrency: 1}), msgflux.WithBreaker(2, time.Hour))
				r.start().sendPings(16)
				pass(10 * time.Minute)
				equal(t, "unfinished and dead", fmt.Sprint(r.unfinished("c"), len(r.dead())), "0 0")
			})
		}
	}
}
