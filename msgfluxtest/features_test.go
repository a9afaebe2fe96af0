package msgfluxtest_test

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/msgfluxtest"
)

// forEachSemantics runs a test for each guarantee, on both clocks.
func forEachSemantics(t *testing.T, test func(*testing.T, msgflux.Semantics)) {
	t.Parallel()
	for s, name := range []string{msgflux.AtMostOnce: "AtMostOnce", msgflux.AtLeastOnce: "AtLeastOnce", msgflux.Broadcast: "Broadcast"} {
		t.Run(name, func(t *testing.T) { onBothClocks(t, func(t *testing.T) { test(t, msgflux.Semantics(s)) }) })
	}
}

func (c *calls) handleAll(ctx context.Context, pings []ping) error {
	for _, p := range pings {
		_ = c.handle(ctx, p)
	}
	return nil
}

func (c *calls) sorted() []int { return slices.Sorted(slices.Values(c.got())) }

func TestBatchesRunHoweverLongTheyMayFill(t *testing.T) {
	forEachSemantics(t, func(t *testing.T, s msgflux.Semantics) {
		h := msgfluxtest.New(t)
		var brief, long calls
		check(t, msgflux.RegisterBatch(h.Bus, "brief", s, brief.handleAll, msgflux.WithBatch(10, 30*time.Millisecond)))
		check(t, msgflux.RegisterBatch(h.Bus, "long", s, long.handleAll, msgflux.WithBatch(10, time.Hour)))
		h.Start()
		h.Publish(ping{1})
		h.Publish(ping{2})
		h.RunUntilIdle()
		equal(t, brief.sorted(), []int{1, 2})
		equal(t, long.sorted(), []int{1, 2})
	})
}

func TestABadMessageOfABatchIsLostAlone(t *testing.T) {
	forEachSemantics(t, func(t *testing.T, s msgflux.Semantics) {
		h := msgfluxtest.New(t)
		var got calls
		check(t, msgflux.RegisterBatch(h.Bus, "c", s, func(ctx context.Context, pings []ping) error {
			if slices.Contains(pings, ping{2}) {
				return errors.New("bad")
			}
			return got.handleAll(ctx, pings)
		}))
		h.Start()
		check(t, msgflux.PublishBatch(t.Context(), h.Bus, []ping{{1}, {2}, {3}, {4}}))
		h.RunUntilIdle()
		equal(t, got.sorted(), []int{1, 3, 4})
		equal(t, lost(h), []ping{{2}})
	})
}

// lost returns the pings that were dropped or given up.
func lost(h *msgfluxtest.Harness) (pings []ping) {
	for _, d := range msgfluxtest.Dropped[ping](h) {
		pings = append(pings, d.Message)
	}
	for _, d := range msgfluxtest.DeadLetters[ping](h) {
		pings = append(pings, d.Message)
	}
	return pings
}

func TestDeliverTwiceRepeatsABatchOnce(t *testing.T) {
	onBothClocks(t, func(t *testing.T) {
		h := msgfluxtest.New(t, msgflux.WithRedelivery(0, time.Second))
		h.DeliverTwice()
		var plain, outside, inside calls
		whole := msgflux.WithBatch(3, 5*time.Second)
		check(t, msgflux.RegisterBatch(h.Bus, "plain", msgflux.AtLeastOnce, plain.handleAll, whole))
		check(t, msgflux.RegisterBatch(h.Bus, "exact", msgflux.AtLeastOnce, func(ctx context.Context, pings []ping) error {
			_ = outside.handleAll(ctx, pings)
			tx := h.Store.Begin()
			defer func() { _ = tx.Rollback() }()
			if err := msgflux.CompleteInTx(ctx, tx); err != nil {
				return err
			}
			return errors.Join(tx.Commit(), inside.handleAll(ctx, pings))
		}, whole))
		h.Start()
		check(t, msgflux.PublishBatch(t.Context(), h.Bus, []ping{{1}, {2}, {3}}))
		h.RunUntilIdle()
		equal(t, plain.sorted(), []int{1, 1, 2, 2, 3, 3})
		equal(t, outside.sorted(), []int{1, 1, 2, 2, 3, 3})
		equal(t, inside.sorted(), []int{1, 2, 3})
	})
}

func TestBroadcastsCascadeAndAreNotRepeated(t *testing.T) {
	onBothClocks(t, func(t *testing.T) {
		h := msgfluxtest.New(t)
		h.DeliverTwice()
		var got calls
		check(t, msgflux.Register(h.Bus, "cache", msgflux.Broadcast, func(ctx context.Context, p ping) error {
			if _ = got.handle(ctx, p); p.N < 3 {
				return h.Bus.Publish(ctx, ping{p.N + 1})
			}
			return nil
		}))
		h.Start()
		_, err := h.Bus.Schedule(t.Context(), ping{1}, time.Now().Add(20*time.Millisecond))
		check(t, err)
		h.RunUntilIdle()
		equal(t, got.got(), []int{1, 2, 3})
		equal(t, msgfluxtest.Published[ping](h), []ping{{2}, {3}})
	})
}

func TestDebouncesAreAwaitedWithinTheHorizon(t *testing.T) {
	forEachSemantics(t, func(t *testing.T, s msgflux.Semantics) {
		h := msgfluxtest.New(t)
		var soon, late calls
		check(t, msgflux.Register(h.Bus, "soon", s, soon.handle, msgflux.Debounce(50*time.Millisecond, time.Second)))
		check(t, msgflux.Register(h.Bus, "late", s, late.handle, msgflux.Debounce(time.Minute, time.Hour)))
		h.Start()
		check(t, msgflux.PublishBatch(t.Context(), h.Bus, []ping{{1}, {2}}, msgflux.WithKey("k")))
		h.Publish(ping{0})
		h.RunUntilIdle()
		equal(t, soon.sorted(), []int{0, 2})
		equal(t, late.got(), []int{0})
		if fake := time.Now().Year() == 2000; fake {
			time.Sleep(55 * time.Second)
			h.RunUntilIdle()
			equal(t, late.got(), []int{0, 2})
		}
	})
}

func TestAMessageThatExpiresIsNotADeadLetter(t *testing.T) {
	forEachSemantics(t, func(t *testing.T, s msgflux.Semantics) {
		h := msgfluxtest.New(t)
		var got calls
		check(t, msgflux.Register(h.Bus, "c", s, func(ctx context.Context, p ping) error {
			if p.N == 1 {
				return msgflux.RetryAfter(time.Hour, nil)
			}
			return got.handle(ctx, p)
		}, msgflux.Ordered()))
		h.Start()
		h.Publish(ping{1}, msgflux.WithKey("k"), msgflux.WithTTL(50*time.Millisecond))
		h.Publish(ping{2}, msgflux.WithKey("k"))
		h.RunUntilIdle()
		equal(t, got.got(), []int{2})
		if s != msgflux.AtLeastOnce {
			equal(t, msgfluxtest.Dropped[ping](h)[0].Reason, msgflux.DroppedExpired)
		}
	})
}

// hexCodec is JSON in hexadecimal.
type hexCodec struct{}

func (hexCodec) Name() string { return "hex" }

func (hexCodec) Marshal(_ context.Context, msg any) ([]byte, error) {
	data, err := json.Marshal(msg)
	return hex.AppendEncode(nil, data), err
}

func (hexCodec) Unmarshal(_ context.Context, data []byte, msg any) error {
	data, err := hex.AppendDecode(nil, data)
	return errors.Join(err, json.Unmarshal(data, msg))
}

func TestRecordsAreReadWithTheBusesCodec(t *testing.T) {
	refuse := func(_ context.Context, p ping) error { return msgflux.Permanent(fmt.Errorf("not %d", p.N)) }
	forEachSemantics(t, func(t *testing.T, s msgflux.Semantics) {
		h := msgfluxtest.New(t, msgflux.WithCodec(hexCodec{}))
		check(t, msgflux.Register(h.Bus, "c", s, refuse))
		check(t, msgflux.Register(h.Bus, "later", msgflux.AtLeastOnce, ignore[pong]))
		h.Start()
		h.Publish(ping{1})
		_, err := h.Bus.Schedule(t.Context(), pong{2}, time.Now().Add(time.Hour))
		check(t, err)
		h.RunUntilIdle()
		equal(t, msgfluxtest.Published[ping](h), []ping{{1}})
		equal(t, msgfluxtest.Scheduled[pong](h)[0].Message, pong{2})
		equal(t, lost(h), []ping{{1}})
	})
	mustFail(t, func(t testing.TB) {
		h := msgfluxtest.New(t, msgflux.WithCodec(hexCodec{}))
		check(t, msgflux.Register(h.Bus, "c", msgflux.AtLeastOnce, refuse))
		h.Start()
		h.Publish(ping{1})
	}, `written by the codec "hex"`, "not 1")
}
