package msgflux

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

const (
	// The watcher looks this often, slowing down while transactions stay open.
	minLookGap = 2 * time.Millisecond
	maxLookGap = 12 * time.Millisecond
	// maxWatched bounds the publishes that are watched only to send a wake-up.
	// The poll finds the messages of further ones.
	maxWatched = 10_000
)

var errTxOpen = errors.New("msgflux: its transaction had not been seen to commit")

// txWatcher learns which publishes in callers' transactions were committed, since
// the bus does not make that call. It then feeds their at-most-once consumers and
// wakes their durable ones.
type txWatcher struct {
	store     store.Transactions
	publisher *publisher
	wakeups   *wakeups
	outage    *outage
	arrived   wakeSignal
	looking   chan struct{} // held during a look, so that looks deliver in order
	keyed     atomic.Int64  // watched publishes with a copy for a keyed channel

	mu      sync.Mutex
	watched []*watchedPublish // in the order of the calls
	latest  time.Time
	closed  bool
}

type watchedPublish struct {
	receipt store.Receipt
	waiting []string
	copies  *publication // nil if there are none to make
	decided bool
}

func (w *txWatcher) watch(receipt store.Receipt, waiting []string, p *publication) {
	entry := &watchedPublish{receipt: receipt, waiting: waiting}
	if p.hasMemoryCopies() || w.publisher.observer != nil {
		entry.copies = p
		if p.joinsMemoryLine() {
			w.keyed.Add(1)
		}
	}
	w.mu.Lock()
	closed := w.closed
	if !closed && (entry.copies != nil || len(w.watched) < maxWatched) {
		w.watched, w.latest = append(w.watched, entry), time.Now()
	}
	w.mu.Unlock()
	if closed {
		w.abandon(entry)
	}
	w.arrived.poke()
}

func (w *txWatcher) run(ctx context.Context) {
	var took time.Duration
	for w.arrived.until(ctx, w.busy) {
		w.mu.Lock()
		gap := min(max(time.Since(w.latest)/4, minLookGap), maxLookGap)
		w.mu.Unlock()
		if !sleep(ctx, max(gap, min(2*took, time.Second))) {
			return
		}
		began := time.Now()
		if took = 0; w.outage.try(ctx, storeTimeout, w.look) {
			took = time.Since(began)
		}
	}
}

func (w *txWatcher) busy() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.watched) > 0
}

func (w *txWatcher) holdsCopies() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.ContainsFunc(w.watched, func(e *watchedPublish) bool { return e.copies != nil && e.copies.hasMemoryCopies() })
}

// look asks the store about every watched publish, and acts on those decided.
func (w *txWatcher) look(ctx context.Context) error {
	select {
	case w.looking <- struct{}{}:
		defer func() { <-w.looking }()
	case <-ctx.Done():
		return ctx.Err()
	}
	w.mu.Lock()
	entries := slices.Clone(w.watched)
	w.mu.Unlock()
	if len(entries) == 0 {
		return nil
	}
	receipts := make([]store.Receipt, len(entries))
	for i, entry := range entries {
		receipts[i] = entry.receipt
	}
	fates, err := w.store.Fates(ctx, receipts)
	if err != nil {
		return err
	}

	for i, entry := range entries {
		if fates[i] == store.Undecided || !w.decide(entry) {
			continue
		}
		if fates[i] == store.Committed {
			w.wakeups.announce(entry.waiting)
			if p := entry.copies; p != nil {
				w.publisher.tellObserver(p)
				w.publisher.memory.enqueue(p.msgs, p.types, nil)
			}
		} else if p := entry.copies; p != nil && time.Since(p.began) > store.ReceiptLife {
			w.publisher.memory.drops.reportAll(p.msgs, p.types, DroppedUnproven, nil)
		}
		w.forget(entry)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.watched = slices.DeleteFunc(w.watched, func(entry *watchedPublish) bool { return entry.decided })
	return nil
}

// decide reports whether the caller is the first to deal with the entry.
func (w *txWatcher) decide(entry *watchedPublish) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	first := !entry.decided
	entry.decided = true
	return first
}

func (w *txWatcher) forget(entry *watchedPublish) {
	if p := entry.copies; p != nil {
		w.publisher.memory.unpromise(p)
		if p.joinsMemoryLine() {
			w.keyed.Add(-1)
		}
	}
}

func (p *publication) joinsMemoryLine() bool {
	for i, mt := range p.types {
		if p.msgs[i].Key != "" && slices.ContainsFunc(mt.memory, func(r *route) bool { return r.consumer.order() != store.Unordered }) {
			return true
		}
	}
	return false
}

// close gives up on the transactions that are still open.
func (w *txWatcher) close() {
	w.mu.Lock()
	entries := w.watched
	w.watched, w.closed = nil, true
	w.mu.Unlock()
	for _, entry := range entries {
		w.abandon(entry)
	}
}

func (w *txWatcher) abandon(entry *watchedPublish) {
	if p := entry.copies; w.decide(entry) && p != nil {
		w.publisher.memory.drops.reportAll(p.msgs, p.types, DroppedAtShutdown, errTxOpen)
	}
}
