package msgflux

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// notifyGap coalesces notifications under load. PostgreSQL sends them one at a
// time for the whole server.
const notifyGap = 2 * time.Millisecond

// wakeups spreads the word that consumers have work: to this process's polling
// source directly, and to other processes through the store if it can.
type wakeups struct {
	store     store.Wakeups // nil if the store lacks the capability
	source    *pollingSource
	notifying *outage
	listening *outage
	arrived   wakeSignal

	mu      sync.Mutex
	pending map[string]struct{}
}

// announce does not block.
func (w *wakeups) announce(consumers []string) {
	if len(consumers) == 0 {
		return
	}
	w.source.wake(consumers)
	if w.store == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, name := range consumers {
		w.pending[name] = struct{}{}
	}
	w.arrived.poke()
}

func (w *wakeups) notify(ctx context.Context) {
	for w.arrived.wait(ctx, maxDuration) {
		w.flush(ctx)
		sleep(ctx, notifyGap)
	}
}

// flush sends what is pending. A wake-up that is cut short stays pending, for
// Shutdown to send; one that fails is made up for by the poll.
func (w *wakeups) flush(ctx context.Context) {
	w.mu.Lock()
	consumers := slices.Collect(maps.Keys(w.pending))
	clear(w.pending)
	w.mu.Unlock()
	if len(consumers) == 0 {
		return
	}
	sent := w.notifying.try(ctx, storeTimeout, func(ctx context.Context) error { return w.store.Notify(ctx, consumers) })
	if !sent && ctx.Err() != nil {
		w.announce(consumers)
	}
}

func (w *wakeups) listen(ctx context.Context) {
	for ctx.Err() == nil {
		err := w.store.Listen(ctx, func(consumers []string) {
			w.listening.note(ctx, nil)
			w.source.wake(consumers)
		})
		sleep(ctx, max(w.listening.note(ctx, err), 50*time.Millisecond))
	}
}
