// Package txwatch learns what became of publishes in the application's transactions.
// The bus does not make the commit, so it asks the store about each one's receipt.
//
// Every [Publish.Decided] is called exactly once. Publishes that one look finds
// decided are told in the order in which they were watched, and looks do not overlap.
// To that end a look holds a lock of its own while it calls the store and the callbacks,
// which must therefore not call Look. Watch never waits for that lock.
package txwatch

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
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

// Publish is one insert in a transaction.
type Publish struct {
	Receipt store.Receipt
	// Waiting names the consumers to wake after the commit.
	Waiting []string
	// Decided, if set, is told the fate. That is Undecided if the watcher closes first.
	Decided func(store.Fate)
	// Lines names the lines in which a later publish must not overtake this one. See [Watcher.InLine].
	Lines []string

	told atomic.Bool
}

// Watcher is safe for concurrent use.
type Watcher struct {
	store   store.Transactions
	wake    func(consumers []string)
	outage  *loop.Outage
	arrived loop.Signal
	looking chan struct{} // held during a look
	keyed   atomic.Int64  // the publishes with lines that are yet to be told

	mu      sync.Mutex
	watched []*Publish
	lines   map[string]int // how often each is named by those publishes
	latest  time.Time      // when the last one was added
	closed  bool
}

// New returns a watcher that looks by itself once [Watcher.Run] is called.
func New(st store.Transactions, wake func(consumers []string), outage *loop.Outage) *Watcher {
	return &Watcher{store: st, wake: wake, outage: outage, arrived: loop.NewSignal(), looking: make(chan struct{}, 1), lines: map[string]int{}}
}

// Watch adds a publish.
func (w *Watcher) Watch(p *Publish) {
	w.count(p.Lines, 1)
	w.mu.Lock()
	closed := w.closed
	if !closed && (p.Decided != nil || len(w.watched) < maxWatched) {
		w.watched, w.latest = append(w.watched, p), time.Now()
	}
	w.mu.Unlock()
	if closed {
		w.tell(p, store.Undecided)
	}
	w.arrived.Poke()
}

// count adds one publish's lines to those that are watched, or with -1 takes them away.
func (w *Watcher) count(lines []string, change int) {
	if len(lines) == 0 {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.keyed.Add(int64(change))
	for _, line := range lines {
		if w.lines[line] += change; w.lines[line] == 0 {
			delete(w.lines, line)
		}
	}
}

// HasKeyed reports whether any watched publish is in a line. It takes no lock.
func (w *Watcher) HasKeyed() bool { return w.keyed.Load() > 0 }

// InLine reports whether a watched publish is in one of the given lines. If so, a caller
// keeps behind any that has committed by calling Look first.
func (w *Watcher) InLine(lines []string) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.ContainsFunc(lines, func(line string) bool { return w.lines[line] > 0 })
}

// Run looks every few milliseconds while anything is watched, until ctx ends.
func (w *Watcher) Run(ctx context.Context) {
	var took, gap time.Duration
	for w.arrived.Until(ctx, func() bool {
		w.mu.Lock()
		defer w.mu.Unlock()
		gap = min(max(time.Since(w.latest)/4, minLookGap), maxLookGap)
		return len(w.watched) > 0
	}) && loop.Sleep(ctx, max(gap, min(2*took, time.Second))) {
		began := time.Now()
		if took = 0; w.outage.Try(ctx, loop.StoreTimeout, w.Look) {
			took = time.Since(began)
		}
	}
}

// Awaited reports whether any watched publish has a Decided function.
func (w *Watcher) Awaited() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.ContainsFunc(w.watched, func(p *Publish) bool { return p.Decided != nil })
}

// Look asks the store about every watched publish, and acts on those that are decided.
func (w *Watcher) Look(ctx context.Context) error {
	select {
	case w.looking <- struct{}{}:
		defer func() { <-w.looking }()
	case <-ctx.Done():
		return ctx.Err()
	}
	w.mu.Lock()
	watched := slices.Clone(w.watched)
	w.mu.Unlock()
	if len(watched) == 0 {
		return nil
	}
	receipts := make([]store.Receipt, len(watched))
	for i, p := range watched {
		receipts[i] = p.Receipt
	}
	fates, err := w.store.Fates(ctx, receipts)
	if err != nil {
		return err
	}
	for i, p := range watched {
		if fates[i] != store.Undecided {
			w.tell(p, fates[i])
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.watched = slices.DeleteFunc(w.watched, func(p *Publish) bool { return p.told.Load() })
	return nil
}

func (w *Watcher) tell(p *Publish, fate store.Fate) {
	if p.told.Swap(true) {
		return
	}
	if fate == store.Committed {
		w.wake(p.Waiting)
	}
	if p.Decided != nil {
		p.Decided(fate)
	}
	w.count(p.Lines, -1)
}

// Close gives up on the transactions that are still open, and on all later ones.
func (w *Watcher) Close() {
	w.mu.Lock()
	watched := w.watched
	w.watched, w.closed = nil, true
	w.mu.Unlock()
	for _, p := range watched {
		w.tell(p, store.Undecided)
	}
}
