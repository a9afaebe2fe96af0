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

func (r *rig) begin() *memstore.Tx { return r.store.(*memstore.Store).Begin() }

func TestInTxIsSeenOnlyAfterTheCommit(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, msgflux.WithChannelCapacity(1))
		got := r.collect("c", s, msgflux.WithConcurrency(1))
		r.start()
		kept, undone := r.begin(), r.begin()
		r.send(ping{9}, msgflux.InTx(undone))
		ok(t, msgflux.PublishBatch(t.Context(), r.Bus, pings(3), msgflux.InTx(kept)))
		is(t, r.Publish(t.Context(), pong{}, msgflux.InTx(kept)), msgflux.ErrNoConsumers)
		r.send(ping{3}, msgflux.InTx(kept))
		ok(t, undone.Rollback())
		r.send(ping{-1})
		pass(time.Minute + 100*time.Millisecond)
		got.want(t, -1)

		ok(t, kept.Commit())
		pass(15 * time.Millisecond)
		got.want(t, -1, 0, 1, 2, 3)
		equal(t, "drops", r.drops.count(), 0)
		says(t, r.Publish(t.Context(), ping{}, msgflux.InTx(memstore.New().Begin())), "InTx")
	})
}

func TestPublishAfterACommitDoesNotOvertakeIt(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t)
		got := r.collect("c", s, msgflux.Ordered())
		tx, key := r.start().begin(), msgflux.WithKey("k")
		r.send(ping{1}, msgflux.InTx(tx), key)
		ok(t, tx.Commit())
		r.send(ping{2}, key)
		pass(time.Second)
		got.want(t, 1, 2)
	})
}

func TestOnlyItsOwnLineWaitsForATransactionInAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, f := faultyRig(t)
		got := r.collect("c", msgflux.AtMostOnce, msgflux.Ordered())
		on(r, "c", msgflux.AtMostOnce, nothing[blob])
		on(r, "other", msgflux.AtMostOnce, nothing[pong], msgflux.LatestOnly())
		tx, a, b := f.Store.(*memstore.Store).Begin(), msgflux.WithKey("a"), msgflux.WithKey("b")
		r.start().send(ping{1}, msgflux.InTx(tx), a)
		f.fail()
		ok(t, tx.Commit())
		pass(2 * time.Second)

		r.send(ping{2}, b)
		r.send(ping{3}, b, msgflux.NoWait())
		r.send(pong{}, a)
		is(t, r.Publish(t.Context(), ping{-1}, a), errBoom)
		is(t, r.Publish(t.Context(), blob{}, a), errBoom)
		is(t, msgflux.PublishBatch(t.Context(), r.Bus, []any{pong{}, ping{-1}}, a), errBoom)

		f.set(nil)
		r.send(ping{4}, a)
		got.want(t, 2, 3, 1, 4)
	})
}

func TestScheduleAndCancelInTx(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		got := r.collect("c", durably)
		first, second := r.start().schedule(ping{1}, time.Minute), r.schedule(ping{2}, time.Minute)
		kept, undone := r.begin(), r.begin()
		equal(t, "cancelled", r.cancel(first, msgflux.InTx(kept)) && r.cancel(second, msgflux.InTx(undone)), true)
		r.schedule(ping{3}, 0, msgflux.InTx(kept))
		r.schedule(ping{4}, 0, msgflux.InTx(undone))
		ok(t, kept.Commit())
		ok(t, undone.Rollback())
		pass(2 * time.Minute)
		got.want(t, 3, 2)
	})
}

func TestShutdownSettlesWatchedTransactions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		got := r.collect("c", msgflux.AtMostOnce)
		committed, open := r.start().begin(), r.begin()
		r.send(ping{1}, msgflux.InTx(committed))
		r.send(ping{2}, msgflux.InTx(open))
		ok(t, committed.Commit())
		ok(t, r.stopWithin(time.Second))
		got.want(t, 1)
		contains(t, r.lost(msgflux.AtMostOnce), "transaction")
	})
}

func TestRollbackThatMayBeAForgottenCommitIsReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, st := faultyRig(t)
		got := r.collect("c", msgflux.AtMostOnce)
		r.start()
		mem := st.Store.(*memstore.Store)
		early, late, kept := mem.Begin(), mem.Begin(), mem.Begin()
		r.send(ping{1}, msgflux.InTx(early))
		r.send(ping{2}, msgflux.InTx(late))
		r.send(ping{3}, msgflux.InTx(kept))
		ok(t, early.Rollback())
		pass(time.Second)

		st.fail("Fates")
		ok(t, late.Rollback())
		ok(t, kept.Commit())
		pass(store.ReceiptLife)
		st.set(nil)
		pass(time.Minute)
		got.want(t, 3)
		equal(t, "drops", r.drops.count(), 1)
		equal(t, "the reason", r.drops.all()[0].Reason, msgflux.DroppedUnproven)
		contains(t, string(r.drops.all()[0].Payload), ":2}")
	})
}

func TestAfterCompleteInTxTheStoreDecides(t *testing.T) {
	for name, c := range map[string]struct {
		commit bool
		result error
		calls  int
	}{
		"committed, then an error":    {true, errBoom, 1},
		"committed, then Permanent":   {true, msgflux.Permanent(errBoom), 1},
		"rolled back, then nil":       {false, nil, 2},
		"rolled back, then an error":  {false, errBoom, 2},
		"rolled back, then postponed": {false, msgflux.RetryAfter(time.Hour, nil), 2},
	} {
		bubble(t, name, func(t *testing.T) {
			r := newRig(t, msgflux.WithRedelivery(1, time.Second), msgflux.WithLease(time.Second))
			followUps := r.collect("next", msgflux.AtMostOnce)
			var calls record[error]
			on(r, "c", durably, func(ctx context.Context, _ pong) error {
				tx := r.begin()
				ok(t, r.Publish(ctx, ping{1}, msgflux.InTx(tx)))
				ok(t, msgflux.CompleteInTx(ctx, tx))
				ok(t, map[bool]func() error{true: tx.Commit, false: tx.Rollback}[c.commit]())
				time.Sleep(5 * time.Second)
				calls.add(ctx.Err())
				return c.result
			})
			r.start().send(pong{})
			pass(time.Minute)
			calls.want(t, make([]error, c.calls)...)
			equal(t, "dead letters", len(r.dead()), c.calls-1)
			equal(t, "follow-ups", followUps.count(), 2-c.calls)
		})
	}
}

func TestCompleteInTxRefusals(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inner := memstore.New()
		f := &faulty{Store: inner}
		r := rigOn(t, f, msgflux.WithLease(time.Second))
		says(t, msgflux.CompleteInTx(t.Context(), inner.Begin()), "context of a handler")
		var errs record[error]
		on(r, "memory", msgflux.AtMostOnce, func(ctx context.Context, _ pong) error {
			errs.add(msgflux.CompleteInTx(ctx, inner.Begin()))
			return nil
		})
		on(r, "c", durably, func(ctx context.Context, _ ping) error {
			errs.add(msgflux.CompleteInTx(ctx, nil))
			f.fail()
			time.Sleep(2 * time.Second)
			errs.add(msgflux.CompleteInTx(context.WithoutCancel(ctx), inner.Begin()))
			return nil
		})
		r.start().send(pong{})
		r.send(ping{})
		pass(3 * time.Second)
		says(t, errs.all()[0], "at-most-once")
		says(t, errs.all()[1], "transaction is nil")
		is(t, errs.all()[2], msgflux.ErrLeaseLost)
	})
}
