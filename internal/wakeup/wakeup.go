// Package wakeup spreads the word that consumers have work: to this process
// directly, and to others through the store if it can.
//
// A wake-up is only a hint. One that is lost is not repeated, since polling finds
// the work anyway. No lock is held during a call to the store or to a callback.
package wakeup

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/store"
)

// notifyGap coalesces notifications under load. PostgreSQL sends them one at a
// time for the whole server.
const notifyGap = 2 * time.Millisecond

// Check is sent in place of a consumer's name, to have every process ask the store
// which of its leased work should stop. No consumer's name starts with a space.
const Check = " check"

// Hub is one process's sender and receiver of wake-ups.
type Hub struct {
	store     store.Wakeups
	local     func(consumers []string)
	notifying *loop.Outage
	listening *loop.Outage
	arrived   loop.Signal

	mu      sync.Mutex
	pending map[string]struct{}
}

// New takes the store's capability, which may be nil. local is told which consumers
// to wake in this process, where none means all. It must not block.
func New(st store.Wakeups, local func(consumers []string), log *slog.Logger) *Hub {
	return &Hub{
		store: st, local: local, notifying: loop.NewOutage(log, "notify"), listening: loop.NewOutage(log, "listen"),
		arrived: loop.NewSignal(), pending: map[string]struct{}{},
	}
}

// Wake says that the consumers have work. It does not block.
func (h *Hub) Wake(consumers []string) {
	if len(consumers) == 0 {
		return
	}
	h.local(consumers)
	if h.store == nil {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, name := range consumers {
		h.pending[name] = struct{}{}
	}
	h.arrived.Poke()
}

// RunSender passes wake-ups to the store until ctx ends.
func (h *Hub) RunSender(ctx context.Context) {
	for h.arrived.Wait(ctx, loop.Forever) {
		h.Flush(ctx)
		loop.Sleep(ctx, notifyGap)
	}
}

// Flush sends what is pending. A wake-up that is cut short stays pending, for
// Shutdown to send; one that fails is made up for by the poll.
func (h *Hub) Flush(ctx context.Context) {
	h.mu.Lock()
	consumers := slices.Collect(maps.Keys(h.pending))
	clear(h.pending)
	h.mu.Unlock()
	if len(consumers) == 0 {
		return
	}
	sent := h.notifying.Try(ctx, loop.StoreTimeout, func(ctx context.Context) error { return h.store.Notify(ctx, consumers) })
	if !sent && ctx.Err() != nil {
		h.Wake(consumers)
	}
}

// RunListener receives other processes' wake-ups until ctx ends.
func (h *Hub) RunListener(ctx context.Context) {
	for h.store != nil && ctx.Err() == nil {
		err := h.store.Listen(ctx, func(consumers []string) {
			h.listening.Note(ctx, nil)
			h.local(consumers)
		})
		loop.Sleep(ctx, max(h.listening.Note(ctx, err), 50*time.Millisecond))
	}
}
