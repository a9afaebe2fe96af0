package msgflux_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
)

func TestLifeCycle(t *testing.T) {
	bubble(t, "before Start", func(t *testing.T) {
		r := newRig(t)
		is(t, r.Publish(t.Context(), ping{}), msgflux.ErrNotStarted)
		is(t, r.Health(t.Context()), msgflux.ErrNotStarted)
		ok(t, r.stopWithin(0))
		is(t, r.Start(t.Context()), msgflux.ErrClosed)
		is(t, r.Publish(t.Context(), ping{}), msgflux.ErrClosed)
		is(t, msgflux.Register(r.Bus, "c", durably, nothing[ping]), msgflux.ErrClosed)
	})
	bubble(t, "a failed Start can be tried again, and its context does not govern the bus", func(t *testing.T) {
		r, f := faultyRig(t)
		got := r.collect("c", durably)
		f.fail()
		is(t, r.Start(t.Context()), errBoom)
		f.set(nil)
		ctx, cancel := context.WithCancel(t.Context())
		ok(t, r.Start(ctx))
		cancel()
		says(t, r.Start(t.Context()), "already")
		r.send(ping{1})
		got.want(t, 1)
	})
	bubble(t, "after a failed Start", func(t *testing.T) {
		r, f := faultyRig(t)
		f.fail()
		is(t, r.Start(t.Context()), errBoom)
		ok(t, r.stopWithin(0))
	})
	bubble(t, "during Start", func(t *testing.T) {
		r, f := faultyRig(t)
		f.set(func(ctx context.Context, _ string, _ func() error) error { <-ctx.Done(); return ctx.Err() })
		started := make(chan error)
		go func() { started <- r.Start(t.Context()) }()
		synctest.Wait()
		ok(t, r.stopWithin(0))
		is(t, <-started, msgflux.ErrClosed)
	})
	bubble(t, "from ten goroutines, and again", func(t *testing.T) {
		r := newRig(t)
		r.collect("c", durably)
		r.start().send(ping{})
		began := time.Now()
		ok(t, errors.Join(publishAll(10, func(int) error { return r.stopWithin(time.Minute) })...))
		ok(t, r.stopWithin(0))
		equal(t, "time taken", time.Since(began), 0)
		is(t, r.Health(t.Context()), msgflux.ErrClosed)
	})
	bubble(t, "from a handler", func(t *testing.T) {
		r := newRig(t)
		var errs record[error]
		on(r, "c", durably, func(ctx context.Context, _ ping) error { errs.add(r.Shutdown(ctx)); return nil })
		r.start().send(ping{})
		says(t, errs.all()[0], "cannot wait")
		ok(t, r.stopWithin(time.Second))
	})
}

func TestShutdownDrains(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, msgflux.WithChannelCapacity(3), msgflux.WithBufferedPublishing(time.Hour, 100))
		var handled record[int]
		on(r, "memory", msgflux.AtMostOnce, func(ctx context.Context, p ping) error {
			if time.Sleep(time.Second); attempt(ctx) == 1 {
				return errBoom
			}
			handled.add(p.N)
			return errors.Join(r.Publish(ctx, pong(p)), r.Publish(ctx, blob{}))
		}, msgflux.WithConcurrency(1))
		on(r, "durable follow-up", durably, nothing[pong])
		var followUps record[string]
		on(r, "memory follow-up", msgflux.AtMostOnce, func(context.Context, blob) error { followUps.add(""); return nil })
		r.start()
		for i := range 4 {
			r.send(ping{i})
		}
		waiting := make(chan error, 1)
		go func() { waiting <- r.Publish(t.Context(), ping{9}) }()
		synctest.Wait()

		ok(t, r.stopWithin(time.Minute))
		is(t, <-waiting, msgflux.ErrClosed)
		equal(t, "drained", handled.count(), 4)
		equal(t, "memory follow-ups", followUps.count(), 4)
		equal(t, "durable follow-ups", r.status("durable follow-up").Pending, 4)
	})
}

func TestShutdownHandsBackDurableWorkFreeOfCharge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, msgflux.WithMaxParallelism(2), msgflux.WithRetry(1, time.Minute), msgflux.WithRedelivery(0, 0))
		var finished record[int]
		on(r, "c", durably, func(_ context.Context, p ping) error {
			if time.Sleep(time.Millisecond); p.N == 0 {
				return errBoom
			}
			finished.add(p.N)
			return nil
		})
		ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, pings(1000)))
		pass(200 * time.Millisecond)
		began := time.Now()
		ok(t, r.stopWithin(time.Hour))
		between(t, "time taken", time.Since(began), 0, time.Millisecond)
		s := r.status("c")
		equal(t, "handed back", int(s.Pending), 1000-finished.count())
		equal(t, "leased, charged or served", int(s.Processing+s.Failed+s.Dead)+s.Types[0].Processes, 0)
	})
}

func TestShutdownAtItsDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, once...)
		stuck := make(chan struct{})
		defer close(stuck)
		deaf := func(context.Context, ping) error { <-stuck; return nil }
		r.stall("polite", durably)
		r.stall("memory", msgflux.AtMostOnce, msgflux.WithConcurrency(1))
		on(r, "deaf", durably, deaf)
		on(r, "deaf in memory", msgflux.AtMostOnce, deaf)
		on(r, "postponed", msgflux.AtMostOnce, func(context.Context, ping) error { return msgflux.RetryAfter(time.Minute, nil) })
		r.start().send(ping{1})
		r.send(ping{2})

		began := time.Now()
		is(t, r.stopWithin(time.Second), context.DeadlineExceeded)
		between(t, "time taken", time.Since(began), time.Second, 2*time.Second)
		equal(t, "released", r.status("polite").Pending, 2)
		equal(t, "left to lapse", r.status("deaf").Processing, 2)
		equal(t, "drops", r.drops.count(), 6)
		for _, d := range r.drops.all() {
			equal(t, "reason", d.Reason, msgflux.DroppedAtShutdown)
		}
		equal(t, "reports", r.log.count("at_most_once_dropped=6 handlers_still_running=4"), 1)
	})
}

func TestShutdownIsOnTimeWithASilentStore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, f := faultyRig(t)
		r.stall("c", durably)
		r.start().send(ping{})
		f.set(func(ctx context.Context, _ string, _ func() error) error { <-ctx.Done(); return ctx.Err() })
		published := make(chan error)
		go func() { published <- r.Publish(t.Context(), ping{}) }()
		pass(time.Second)

		began := time.Now()
		is(t, r.stopWithin(time.Second), context.DeadlineExceeded)
		between(t, "time taken", time.Since(began), time.Second, 2*time.Second)
		is(t, <-published, msgflux.ErrClosed)
	})
}

func TestEveryCallerOfShutdownLearnsOfLosses(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t)
		r.stall("c", s)
		r.start().send(ping{})
		patient := make(chan error)
		go func() { patient <- r.stopWithin(time.Hour) }()
		is(t, r.stopWithin(time.Second), context.DeadlineExceeded)
		says(t, <-patient, "work unfinished")
		says(t, r.stopWithin(time.Hour), "work unfinished")
	})
	bubble(t, "outcomes that could not be written", func(t *testing.T) {
		r, f := faultyRig(t)
		r.collect("c", durably)
		r.start()
		f.fail("Settle")
		r.send(ping{})
		says(t, r.stopWithin(time.Hour), "outcomes of 1 deliveries")
	})
	bubble(t, "a postponed at-most-once message", func(t *testing.T) {
		r := newRig(t)
		on(r, "c", msgflux.AtMostOnce, func(context.Context, ping) error { return msgflux.RetryAfter(time.Minute, nil) })
		r.start().send(ping{})
		says(t, r.stopWithin(time.Hour), "1 at-most-once")
	})
	bubble(t, "a commit that could not be seen", func(t *testing.T) {
		r, f := faultyRig(t)
		r.collect("c", msgflux.AtMostOnce)
		tx := f.Store.(*memstore.Store).Begin()
		r.start().send(ping{}, msgflux.InTx(tx))
		f.fail("Fates")
		ok(t, tx.Commit())
		says(t, r.stopWithin(time.Hour), "may have committed")
	})
}

func TestShutdownEndsAWaitForTheSubscriptions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, f := faultyRig(t)
		r.collect("c", msgflux.AtMostOnce)
		r.start()
		pass(100 * time.Millisecond)
		f.set(outages["silent"])
		published := make(chan error)
		go func() { published <- r.Publish(t.Context(), ping{}) }()
		synctest.Wait()
		is(t, r.stopWithin(0), context.DeadlineExceeded)
		is(t, <-published, msgflux.ErrClosed)
	})
}
