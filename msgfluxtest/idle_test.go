package msgfluxtest_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/msgfluxtest"
)

// Each round hands one piece of work from memory to the store and back, by every
// way there is, so that a look at the wrong moment would find nothing.
func TestIdleCoversEveryHandOver(t *testing.T) {
	type (
		plain     struct{ N int }
		inTx      struct{ N int }
		durable   struct{ N int }
		scheduled struct{ N int }
	)
	onBothClocks(t, func(t *testing.T) {
		h := msgfluxtest.New(t)
		var finished atomic.Int64
		check(t, errors.Join(
			msgflux.Register(h.Bus, "a", msgflux.AtMostOnce, func(ctx context.Context, m plain) error {
				tx := h.Store.Begin()
				return errors.Join(h.Bus.Publish(ctx, inTx(m), msgflux.InTx(tx)), tx.Commit())
			}),
			msgflux.Register(h.Bus, "b", msgflux.AtMostOnce, func(ctx context.Context, m inTx) error {
				return h.Bus.Publish(ctx, durable(m))
			}),
			msgflux.Register(h.Bus, "c", msgflux.AtLeastOnce, func(ctx context.Context, m durable) error {
				tx := h.Store.Begin()
				_, err := h.Bus.Schedule(ctx, scheduled(m), time.Now(), msgflux.InTx(tx))
				return errors.Join(err, msgflux.CompleteInTx(ctx, tx), tx.Commit())
			}),
			msgflux.Register(h.Bus, "d", msgflux.AtLeastOnce, func(ctx context.Context, m scheduled) error {
				return h.Bus.Publish(ctx, pong(m))
			}),
			msgflux.Register(h.Bus, "e", msgflux.AtMostOnce, func(ctx context.Context, _ pong) error {
				if attempt(ctx) == 1 {
					return errors.New("not yet")
				}
				finished.Add(1)
				return nil
			})))
		h.Start()
		for round := range int64(25) {
			h.Publish(plain{})
			h.RunUntilIdle()
			equal(t, finished.Load(), round+1)
		}
	})
}

// There are more redeliveries here than the bus keeps alarms for.
func TestIdleWaitsForRedeliveries(t *testing.T) {
	onBothClocks(t, func(t *testing.T) {
		h := msgfluxtest.New(t, msgflux.WithRetry(0, time.Millisecond), msgflux.WithRedelivery(2, 100*time.Millisecond))
		var c calls
		check(t, msgflux.Register(h.Bus, "flaky", msgflux.AtLeastOnce, func(ctx context.Context, p ping) error {
			if attempt(ctx) < 3 {
				return errors.New("not yet")
			}
			return c.handle(ctx, p)
		}))
		h.Start()
		check(t, msgflux.PublishBatch(t.Context(), h.Bus, make([]ping, 600)))
		h.RunUntilIdle()
		equal(t, len(c.got()), 600)
	})
}

func TestIdleWaitsOnlyForNearSchedules(t *testing.T) {
	onBothClocks(t, func(t *testing.T) {
		h := msgfluxtest.New(t)
		var c calls
		check(t, msgflux.Register(h.Bus, "timer", msgflux.AtLeastOnce, c.handle))
		h.Start()
		for n, wait := range []time.Duration{50 * time.Millisecond, time.Hour} {
			_, err := h.Bus.Schedule(t.Context(), ping{n}, time.Now().Add(wait))
			check(t, err)
		}
		h.RunUntilIdle()
		equal(t, c.got(), []int{0})
	})
}

func TestIdleLeavesRedeliveriesBeyondTheHorizon(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		h := msgfluxtest.New(t)
		var c calls
		check(t, msgflux.Register(h.Bus, "partner", msgflux.AtLeastOnce, func(ctx context.Context, p ping) error {
			if attempt(ctx) == 1 {
				return msgflux.RetryAfter(30*time.Second, nil)
			}
			return c.handle(ctx, p)
		}, msgflux.Ordered()))
		h.Start()
		h.Publish(ping{1}, msgflux.WithKey("k"))
		h.Publish(ping{2}, msgflux.WithKey("k"))
		h.RunUntilIdle()
		equal(t, c.got(), nil)

		h.Horizon, h.Timeout = time.Minute, time.Hour
		h.RunUntilIdle()
		equal(t, c.got(), []int{1, 2})
	})
}

func TestIdleLeavesPausedWork(t *testing.T) {
	onBothClocks(t, func(t *testing.T) {
		h := msgfluxtest.New(t)
		var c calls
		check(t, msgflux.Register(h.Bus, "billing", msgflux.AtLeastOnce, c.handle))
		h.Start()
		check(t, adminOf(t, h).Pause(t.Context(), "billing"))
		h.Publish(ping{1})
		h.RunUntilIdle()
		equal(t, c.got(), nil)

		check(t, adminOf(t, h).Resume(t.Context(), "billing"))
		h.RunUntilIdle()
		equal(t, c.got(), []int{1})
	})
}

func TestIdleLeavesAnOpenTransaction(t *testing.T) {
	onBothClocks(t, func(t *testing.T) {
		h := msgfluxtest.New(t)
		var c calls
		check(t, msgflux.Register(h.Bus, "durable", msgflux.AtLeastOnce, c.handle))
		check(t, msgflux.Register(h.Bus, "memory", msgflux.AtMostOnce, c.handle))
		h.Start()
		tx := h.Store.Begin()
		h.Publish(ping{1}, msgflux.InTx(tx))
		h.RunUntilIdle()
		equal(t, c.got(), nil)

		check(t, tx.Commit())
		h.RunUntilIdle()
		equal(t, c.got(), []int{1, 1})
	})
}

func TestIdleLeavesWorkBehindADeadLetter(t *testing.T) {
	onBothClocks(t, func(t *testing.T) {
		h := msgfluxtest.New(t)
		var c calls
		check(t, msgflux.Register(h.Bus, "ledger", msgflux.AtLeastOnce, func(ctx context.Context, p ping) error {
			if p.N == 1 && attempt(ctx) == 1 {
				return msgflux.Permanent(errors.New("no"))
			}
			return c.handle(ctx, p)
		}, msgflux.Ordered()))
		h.Start()
		check(t, msgflux.PublishBatch(t.Context(), h.Bus, []ping{{1}, {2}}, msgflux.WithKey("k")))
		h.RunUntilIdle()
		equal(t, c.got(), nil)
		equal(t, len(msgfluxtest.DeadLetters[ping](h)), 1)

		_, err := adminOf(t, h).Replay(t.Context(), admin.DeadFilter{All: true}, nil)
		check(t, err)
		h.RunUntilIdle()
		equal(t, c.got(), []int{1, 2})
	})
}

func TestIdleIncludesAnOccurrenceDueAtThisInstant(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		midnight := time.Now()
		h := msgfluxtest.New(t)
		var c calls
		check(t, msgflux.Register(h.Bus, "report", msgflux.AtLeastOnce, c.handle))
		check(t, msgflux.Every(h.Bus, "nightly", "@daily", func(due time.Time) ping { return ping{due.Day()} }))
		h.Start()
		time.Sleep(time.Until(midnight.Add(72 * time.Hour)))
		h.RunUntilIdle()
		equal(t, c.got(), []int{2, 3, 4})
		equal(t, msgfluxtest.Published[ping](h), []ping{{2}, {3}, {4}})
	})
}
