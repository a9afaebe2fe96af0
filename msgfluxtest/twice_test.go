package msgfluxtest_test

import (
	"context"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/msgfluxtest"
)

func TestDeliverTwiceReachesEveryDurableConsumer(t *testing.T) {
	onBothClocks(t, func(t *testing.T) {
		h := msgfluxtest.New(t, msgflux.WithRedelivery(0, time.Second))
		h.DeliverTwice()
		var plain, wrapped, memory calls
		passOn := func(next msgflux.Handler) msgflux.Handler { return next }
		check(t, msgflux.Register(h.Bus, "plain", msgflux.AtLeastOnce, plain.handle))
		check(t, msgflux.Register(h.Bus, "wrapped", msgflux.AtLeastOnce, wrapped.handle, msgflux.WithMiddleware(passOn)))
		check(t, msgflux.Register(h.Bus, "memory", msgflux.AtMostOnce, memory.handle))
		h.Start()
		h.Publish(ping{1})
		h.RunUntilIdle()
		_, err := h.Bus.Schedule(t.Context(), ping{2}, time.Now())
		check(t, err)
		h.RunUntilIdle()

		equal(t, plain.got(), []int{1, 1, 2, 2})
		equal(t, wrapped.got(), []int{1, 1, 2, 2})
		equal(t, memory.got(), []int{1})
	})
}

func TestDeliverTwiceKeepsKeysInOrder(t *testing.T) {
	onBothClocks(t, func(t *testing.T) {
		h := msgfluxtest.New(t)
		h.DeliverTwice()
		var ordered, latest calls
		check(t, msgflux.Register(h.Bus, "ordered", msgflux.AtLeastOnce, ordered.handle, msgflux.Ordered()))
		check(t, msgflux.Register(h.Bus, "latest", msgflux.AtLeastOnce, latest.handle, msgflux.LatestOnly()))
		h.Start()
		check(t, msgflux.PublishBatch(t.Context(), h.Bus, []ping{{1}, {2}, {3}}, msgflux.WithKey("k")))
		h.RunUntilIdle()

		equal(t, ordered.got(), []int{1, 1, 2, 2, 3, 3})
		equal(t, latest.got(), []int{3, 3})
	})
}

func TestDeliverTwiceRepeatsOnlyWhatIsOutsideTheTransaction(t *testing.T) {
	onBothClocks(t, func(t *testing.T) {
		h := msgfluxtest.New(t, msgflux.WithRedelivery(0, time.Second))
		h.DeliverTwice()
		var outside calls
		check(t, msgflux.Register(h.Bus, "sink", msgflux.AtMostOnce, ignore[pong]))
		check(t, msgflux.Register(h.Bus, "exact", msgflux.AtLeastOnce, func(ctx context.Context, p ping) error {
			_ = outside.handle(ctx, p)
			tx := h.Store.Begin()
			defer func() { _ = tx.Rollback() }()
			if err := h.Bus.Publish(ctx, pong(p), msgflux.InTx(tx)); err != nil {
				return err
			}
			if err := msgflux.CompleteInTx(ctx, tx); err != nil {
				return err
			}
			return tx.Commit()
		}, msgflux.Ordered()))
		h.Start()
		check(t, msgflux.PublishBatch(t.Context(), h.Bus, []ping{{1}, {2}}, msgflux.WithKey("k")))
		h.RunUntilIdle()

		equal(t, outside.got(), []int{1, 1, 2, 2})
		equal(t, msgfluxtest.Published[pong](h), []pong{{1}, {2}})
	})
}
