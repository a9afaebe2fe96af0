package msgflux_test

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
)

func TestDropModes(t *testing.T) {
	for name, c := range map[string]struct {
		mode    msgflux.FullMode
		handled []int
		dropped string
	}{
		"DropOldest": {msgflux.DropOldest, []int{0, 2, 3}, `{"N":1}`},
		"DropNewest": {msgflux.DropNewest, []int{0, 1, 3}, `{"N":2}`},
		"DropWrite":  {msgflux.DropWrite, []int{0, 1, 2}, `{"N":3}`},
	} {
		for kind, order := range map[string]msgflux.ConsumerOption{"": msgflux.WithConcurrency(1), " Ordered": msgflux.Ordered()} {
			bubble(t, name+kind, func(t *testing.T) {
				r := rigOn(t, nil)
				got, release := r.stall("c", msgflux.AtMostOnce, msgflux.WhenFull(c.mode), msgflux.WithChannelCapacity(2), order)
				r.start()
				for i := range 4 {
					r.send(ping{i}, msgflux.NoWait(), msgflux.WithKey("k"))
				}
				release()
				got.want(t, c.handled...)
				equal(t, "drops", r.drops.count(), 1)
				d := r.drops.all()[0]
				equal(t, "drop", d.Consumer+" "+string(d.Reason)+" "+string(d.Payload), "c full "+c.dropped)
			})
		}
	}
}

func TestFullChannelRefusesTheWholePublish(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, msgflux.WithChannelCapacity(1))
		free, durable := r.collect("free", msgflux.AtMostOnce), r.collect("durable", msgflux.AtLeastOnce)
		slow, release := r.stall("slow", msgflux.AtMostOnce, msgflux.WithConcurrency(1))
		r.start().send(ping{0})
		r.send(ping{1})

		err := r.Publish(t.Context(), ping{8}, msgflux.NoWait())
		is(t, err, msgflux.ErrFull)
		says(t, err, `"slow"`)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		is(t, r.Publish(ctx, ping{9}), context.DeadlineExceeded)

		done := make(chan error)
		go func() { done <- r.Publish(t.Context(), ping{2}) }()
		pass(time.Second)
		free.want(t, 0, 1)
		release()
		ok(t, <-done)
		for _, got := range []*record[int]{free, durable, slow} {
			got.want(t, 0, 1, 2)
		}
	})
}

func TestWaitingBatchDoesNotBlockAChannelThatCannotDrain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := rigOn(t, nil, msgflux.WithChannelCapacity(10))
		got, release := r.stall("c", msgflux.AtMostOnce, msgflux.Ordered())
		r.start().send(ping{-1}, msgflux.WithKey("stuck"))
		r.send(ping{-2}, msgflux.WithKey("stuck"))
		done := make(chan error)
		go func() { done <- msgflux.PublishBatch(t.Context(), r.Bus, pings(10)) }()
		synctest.Wait()
		r.send(ping{-3}, msgflux.WithKey("other"), msgflux.NoWait())
		got.want(t, -1, -3)
		release()
		ok(t, <-done)
		equal(t, "handled", got.count(), 13)
	})
}

func TestWideFanOutWithManyPublishers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, msgflux.WithChannelCapacity(1), msgflux.WithMaxBufferedMessages(2), msgflux.WithMaxParallelism(2))
		var all []*record[int]
		for i := range 10 {
			all = append(all, r.collect(strconv.Itoa(i), msgflux.Semantics(i%2)))
		}
		r.start()
		ok(t, errors.Join(publishAll(100, func(i int) error { return r.Publish(t.Context(), ping{i}) })...))
		pass(time.Second)
		for _, got := range all {
			equal(t, "handled", got.count(), 100)
		}
	})
}

func TestPublishToTwoBusyChannelsIsNotStarved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := rigOn(t, nil, msgflux.WithChannelCapacity(1))
		one := msgflux.WithConcurrency(1)
		on(r, "a", msgflux.AtMostOnce, func(context.Context, ping) error { time.Sleep(7 * time.Millisecond); return nil }, one)
		on(r, "b", msgflux.AtMostOnce, func(context.Context, pong) error { time.Sleep(11 * time.Millisecond); return nil }, one)
		on(r, "a", msgflux.AtMostOnce, nothing[blob])
		on(r, "b", msgflux.AtMostOnce, nothing[blob])
		r.start()
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		for _, msg := range []any{ping{}, ping{}, pong{}, pong{}} {
			go func() {
				for r.Publish(ctx, msg) == nil {
					continue
				}
			}()
		}
		pass(100 * time.Millisecond)
		ok(t, r.Publish(ctx, blob{}))
	})
}

func TestChainFlowsAtCapacityAndParallelismOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, msgflux.WithChannelCapacity(1), msgflux.WithMaxParallelism(1), msgflux.WithRetry(0, 0))
		on(r, "first", msgflux.AtLeastOnce, func(ctx context.Context, _ measure) error { return r.Publish(ctx, blob{}) })
		on(r, "second", msgflux.AtMostOnce, func(ctx context.Context, _ blob) error {
			return errors.Join(publishAll(3, func(int) error { return r.Publish(ctx, pong{}) })...)
		})
		on(r, "third", msgflux.AtMostOnce, func(ctx context.Context, _ pong) error { return msgflux.PublishBatch(ctx, r.Bus, pings(2)) })
		got := r.collect("last", msgflux.AtMostOnce)
		ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, make([]measure, 20)))
		pass(time.Second)
		equal(t, "handled at the end", got.count(), 20*3*2)
	})
}

func TestWaitThatWouldDeadlockIsErrFull(t *testing.T) {
	bubble(t, "own channel", func(t *testing.T) {
		r := rigOn(t, nil, msgflux.WithChannelCapacity(1), msgflux.WithMaxParallelism(1))
		var errs record[error]
		on(r, "c", msgflux.AtMostOnce, func(ctx context.Context, p ping) error {
			for i := 0; i < 2 && p.N == 0; i++ {
				errs.add(r.Publish(ctx, ping{1}))
			}
			return nil
		})
		r.start().send(ping{0})
		ok(t, errs.all()[0])
		is(t, errs.all()[1], msgflux.ErrFull)
	})
	bubble(t, "a batch, before its commit", func(t *testing.T) {
		r := newRig(t, msgflux.WithChannelCapacity(2))
		durable := r.collect("durable", msgflux.AtLeastOnce)
		r.collect("c", msgflux.AtMostOnce)
		var errs record[error]
		on(r, "c", msgflux.AtMostOnce, func(ctx context.Context, _ pong) error {
			errs.add(msgflux.PublishBatch(ctx, r.Bus, pings(3)))
			return nil
		})
		r.start().send(pong{})
		is(t, errs.all()[0], msgflux.ErrFull)
		durable.want(t)
	})
	bubble(t, "two channels", func(t *testing.T) {
		r := rigOn(t, nil, msgflux.WithChannelCapacity(1))
		var errs record[error]
		bounce := func(ctx context.Context, n int, msg any) {
			if n == 0 {
				time.Sleep(time.Second)
				errs.add(r.Publish(ctx, msg))
			}
		}
		on(r, "a", msgflux.AtMostOnce, func(ctx context.Context, p ping) error { bounce(ctx, p.N, pong{1}); return nil }, msgflux.WithConcurrency(1))
		on(r, "b", msgflux.AtMostOnce, func(ctx context.Context, p pong) error { bounce(ctx, p.N, ping{1}); return nil }, msgflux.WithConcurrency(1))
		r.start()
		for _, msg := range []any{ping{0}, pong{0}, ping{1}, pong{1}} {
			r.send(msg)
		}
		pass(time.Second)
		is(t, errs.all()[0], msgflux.ErrFull)
		ok(t, errs.all()[1])
	})
}
