// Package history counts what a process does with its stored deliveries, and adds that to the
// store's history once a minute.
//
// The figures are for people to read. Those of a write that fails, or of a process that is
// killed, are lost. Nothing is called while the recorder's lock is held.
package history

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/store"
)

const (
	// spread keeps the processes from all writing at the start of a minute.
	spread = 2 * time.Second
	// The first failure after a quiet time is written this soon, so that it shows at once.
	troubleDelay = 2 * time.Second
	// writeTimeout allows for counting a large backlog.
	writeTimeout = 4 * loop.StoreTimeout
)

// Recorder is safe for concurrent use. A nil Recorder counts nothing.
type Recorder struct {
	store   store.History
	outage  *loop.Outage
	trouble loop.Signal

	mu      sync.Mutex
	tallies map[string]*store.Tally
	since   time.Time
	failed  time.Time // the start of the latest tallies that had a failure
}

// New returns nil if st is nil.
func New(st store.History, outage *loop.Outage) *Recorder {
	if st == nil {
		return nil
	}
	return &Recorder{store: st, outage: outage, trouble: loop.NewSignal(), tallies: map[string]*store.Tally{}, since: time.Now()}
}

// Add adds to a consumer's figures.
func (r *Recorder) Add(consumer string, add store.Tally) {
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	t := r.tallies[consumer]
	if t == nil {
		t = new(store.Tally)
		r.tallies[consumer] = t
	}
	t.Completed, t.Failed, t.Dead, t.Expired = t.Completed+add.Completed, t.Failed+add.Failed, t.Dead+add.Dead, t.Expired+add.Expired
	t.Dispatches, t.Waited, t.Ran = t.Dispatches+add.Dispatches, t.Waited+add.Waited, t.Ran+add.Ran
	if add.Failed+add.Dead > 0 {
		if r.since.Sub(r.failed) > 2*time.Minute {
			r.trouble.Poke()
		}
		r.failed = r.since
	}
}

// Run writes until ctx ends. It does so even with nothing to add, since the store then notes the
// backlog of consumers that no process is running.
func (r *Recorder) Run(ctx context.Context) {
	for r != nil {
		next := time.Now().Truncate(time.Minute).Add(time.Minute + rand.N(spread))
		if !r.trouble.Wait(ctx, time.Until(next)) || !loop.Sleep(ctx, min(troubleDelay, time.Until(next))) {
			return
		}
		r.outage.Note(ctx, loop.Within(ctx, writeTimeout, func(ctx context.Context) error { return r.store.Record(ctx, r.take()) }))
	}
}

// Flush writes what has not been written, if there is anything.
func (r *Recorder) Flush(ctx context.Context) {
	if r == nil {
		return
	}
	if req := r.take(); len(req.Tallies) > 0 {
		_ = r.store.Record(ctx, req)
	}
}

func (r *Recorder) take() store.RecordRequest {
	r.mu.Lock()
	defer r.mu.Unlock()
	req := store.RecordRequest{Tallies: map[string]store.Tally{}, Ago: time.Since(r.since) / 2}
	for name, t := range r.tallies {
		req.Tallies[name] = *t
	}
	clear(r.tallies)
	r.since = time.Now()
	return req
}
