package memq_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"

	"github.com/msgflux-go/msgflux/internal/memq"
	"github.com/msgflux-go/msgflux/internal/testkit"
	"github.com/msgflux-go/msgflux/store"
)

var errFull, errClosed = errors.New("full"), errors.New("closed")

type rig struct {
	memq.Set[string]
	lost []memq.Loss[string]
}

func newRig() *rig {
	r := new(rig)
	r.ErrFull, r.ErrClosed, r.Lost = errFull, errClosed, func(l memq.Loss[string]) { r.lost = append(r.lost, l) }
	return r
}

func (r *rig) channel(capacity int, mode memq.Mode, order store.Order) *memq.Channel[string] {
	return r.Add(memq.Config{Capacity: capacity, Mode: mode, Order: order, Signal: func() {}})
}

// one is a message for the given channels, whose key is its id's first letter.
func one(id string, to ...*memq.Channel[string]) memq.Batch[string] {
	f := new(memq.Fanout[string])
	for _, c := range to {
		f.Add(c, func(msg *store.Message) string { return msg.ID })
	}
	return memq.Batch[string]{Msgs: []store.Message{{ID: id, Key: id[:1]}}, To: []*memq.Fanout[string]{f}}
}

func (r *rig) publish(ctx context.Context, b memq.Batch[string], caller memq.Caller[string]) error {
	room, err := r.Reserve(ctx, b, caller)
	if err == nil {
		_, err = r.Deliver(ctx, b, room, caller)
	}
	return err
}

func takeAll(c *memq.Channel[string]) (ids []string) {
	for c.Ready() {
		id, _ := c.Take()
		ids = append(ids, id)
	}
	return ids
}

func TestDropModes(t *testing.T) {
	for mode, want := range map[memq.Mode]string{memq.DropOldest: "[b c] [{a 0}]", memq.DropNewest: "[a c] [{b 0}]", memq.DropWrite: "[a b] [{c 0}]"} {
		r := newRig()
		c := r.channel(2, mode, store.Unordered)
		for _, id := range []string{"a", "b", "c"} {
			testkit.Equal(t, "publish", r.publish(t.Context(), one(id, c), memq.Caller[string]{}), nil)
		}
		testkit.Equal(t, "kept and lost", fmt.Sprint(takeAll(c), r.lost), want)
	}
}

func TestKeysGiveOneMessageAtATime(t *testing.T) {
	for order, want := range map[store.Order]string{store.Ordered: "[a1 b1] [a2] []", store.LatestOnly: "[a2 b1] [] [{a1 1}]"} {
		r := newRig()
		c := r.channel(5, memq.Wait, order)
		for _, id := range []string{"a1", "b1", "a2"} {
			r.Put(one(id, c))
		}
		first := takeAll(c)
		c.Done(&store.Message{Key: "a"})
		testkit.Equal(t, "first, next and lost", fmt.Sprint(first, takeAll(c), r.lost), want)
	}
}

func TestWaiterHoldsNoRoomUntilItHasAll(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig()
		free, full := r.channel(1, memq.Wait, store.Unordered), r.channel(1, memq.Wait, store.Unordered)
		r.Put(one("a", full))
		done := make(chan error)
		go func() { done <- r.publish(t.Context(), one("b", free, full), memq.Caller[string]{}) }()
		synctest.Wait()
		testkit.Equal(t, "room in the other channel", r.TryPut(one("c", free), func([]store.Message) {}), true)
		full.Take()
		free.Take()
		testkit.Equal(t, "publish", <-done, nil)
		testkit.Equal(t, "left at the close", r.Close(), "[b b]")
	})
}

type handler struct{ lent int }

func (h *handler) Lend()                    { h.lent++ }
func (h *handler) TakeBack(context.Context) { h.lent-- }

func TestWaitThatWouldCloseACycleIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, h := newRig(), new(handler)
		a, b := r.channel(1, memq.Wait, store.Unordered), r.channel(1, memq.Wait, store.Unordered)
		r.Put(one("x", a, b))
		done := make(chan error)
		go func() { done <- r.publish(t.Context(), one("y", b), memq.Caller[string]{Handler: h, Own: a}) }()
		synctest.Wait()
		testkit.Equal(t, "slots lent", h.lent, 1)
		testkit.Equal(t, "refused", errors.Is(r.publish(t.Context(), one("z", a), memq.Caller[string]{Handler: h, Own: b}), errFull), true)

		r.RefuseNonHandlers()
		testkit.Equal(t, "an outsider", r.publish(t.Context(), one("z", a), memq.Caller[string]{}), errClosed)
		b.Take()
		testkit.Equal(t, "the handler", <-done, nil)
		testkit.Equal(t, "slots lent", h.lent, 0)
	})
}
