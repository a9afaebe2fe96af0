package lease

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/spin"
	"github.com/msgflux-go/msgflux/internal/text"
	"github.com/msgflux-go/msgflux/store"
)

const (
	// Outcomes are written when this many have gathered, or after the linger. A crash
	// in between delivers those messages again.
	batchSize = 1024
	linger    = 20 * time.Millisecond
	// maxMisses ends the search for an outcome that the store refuses, once this many
	// writes in a row have failed. It is enough to halve any batch down to one.
	maxMisses = 24
)

// Haste says how soon an outcome must be written.
type Haste uint8

// The degrees of haste.
const (
	Lazy    Haste = iota // it may wait for others to share its write
	Prompt               // it is written at once
	Awaited              // other work waits for it, so its consumer is then woken too
)

// settlement is an outcome on its way to the store.
type settlement struct {
	lease   *Lease
	outcome store.Outcome
	changes []store.HoldChange
	failing time.Time // since when its write has been failing
	haste   Haste
	alone   bool // it has failed by itself, so it joins no batch
}

// writer is the queue of settlements.
type writer struct {
	arrived loop.Signal // the first settlement, or one that should not linger
	emptied loop.Signal

	mu                      spin.Mutex
	pending                 []settlement
	writing                 int
	givenUp                 int // while flushing
	urgent, stuck, flushing bool
}

// Settle queues a lease's outcome, and does not block. The changes to holds are written
// first, so that no process can claim the delivery before a hold that it raises stands.
// They get the outcome's error.
func (t *Table) Settle(l *Lease, outcome store.Outcome, haste Haste, changes ...store.HoldChange) {
	if outcome.Lease = l.Lease; outcome.Action == store.Release || len(changes) > 0 {
		haste = Awaited
	}
	t.writer.submit(settlement{lease: l, outcome: outcome, changes: changes, haste: haste})
	if l.suspect {
		t.endTrial(l)
	}
}

// Release hands back a delivery that never started, as it was claimed.
func (t *Table) Release(l *Lease) {
	t.Settle(l, store.Outcome{Action: store.Release, Counts: l.Counts}, Awaited)
}

func (w *writer) submit(one settlement) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.pending = append(w.pending, one)
	w.urgent = w.urgent || one.haste > Lazy || len(w.pending) >= batchSize
	if w.urgent || len(w.pending) == 1 {
		w.arrived.Poke()
	}
}

// locked returns a function that evaluates cond under the lock.
func (w *writer) locked(cond func() bool) func() bool {
	return func() bool {
		w.mu.Lock()
		defer w.mu.Unlock()
		return cond()
	}
}

// RunWriter writes outcomes until ctx ends.
func (t *Table) RunWriter(ctx context.Context) {
	w := &t.writer
	var spare []settlement
	for w.arrived.Until(ctx, w.locked(func() bool { return len(w.pending) > 0 })) && ctx.Err() == nil {
		lingering, cancel := context.WithTimeout(ctx, linger)
		w.arrived.Until(lingering, w.locked(func() bool { return w.urgent || w.flushing }))
		cancel()

		w.mu.Lock()
		batch := w.pending
		w.pending, w.writing, w.urgent = spare, len(batch), false
		w.mu.Unlock()

		again, wait := t.write(ctx, batch)
		// Claims pause while outcomes cannot be written. One that the store refuses by
		// itself pauses them only once its lease has expired, when a claim could take it over.
		stuck := slices.ContainsFunc(again, func(one settlement) bool { return !one.alone || one.lease.expired(time.Now()) })
		if !stuck {
			t.cfg.Writing.Idle()
		}

		w.mu.Lock()
		w.pending, w.writing = slices.Insert(w.pending, 0, again...), 0
		w.urgent, w.stuck = w.urgent || len(again) > 0, stuck
		w.mu.Unlock()
		w.emptied.Poke()
		clear(batch)
		if spare = batch[:0]; wait > 0 {
			loop.Sleep(ctx, min(wait, t.cfg.Duration/4))
		}
	}
}

// write returns the settlements to try again, and how long to wait before that.
//
// It gives up one whose write has failed for a whole lease while renewals succeeded.
// That ends its renewal, so the message is delivered again. In an outage nothing is
// renewed, and outcomes are kept for when it is over.
func (t *Table) write(ctx context.Context, batch []settlement) (again []settlement, wait time.Duration) {
	t.mu.Lock()
	began, storeWorked := time.Now(), t.renewed
	t.mu.Unlock()
	failed, err := t.writeAround(ctx, batch)
	if wait = t.cfg.Writing.Note(ctx, err); err == nil {
		return nil, 0
	}

	w := &t.writer
	w.mu.Lock()
	if w.flushing {
		storeWorked = time.Now() // a flush cannot wait for an outage to end
	}
	var hopeless []settlement
	for _, one := range failed {
		if one.failing.IsZero() {
			one.failing = began
		} else if stale := one.lease.stale.Load(); stale || storeWorked.Sub(one.failing) > t.cfg.Duration {
			if hopeless = append(hopeless, one); w.flushing && !stale {
				w.givenUp++
			}
			continue
		}
		again = append(again, one)
	}
	w.mu.Unlock()
	t.conclude(hopeless, func(store.Lease) bool { return false })
	return again, wait
}

// writeAround writes all of a batch that the store will take. If a write fails
// although the store is there, one outcome may be the cause, so it is split in two.
func (t *Table) writeAround(ctx context.Context, batch []settlement) (failed []settlement, cause error) {
	var parts [][]settlement
	together := slices.DeleteFunc(batch, func(one settlement) bool {
		if one.alone {
			parts = append(parts, []settlement{one})
		}
		return one.alone
	})
	if len(together) > 0 {
		parts = slices.Insert(parts, 0, together)
	}
	for misses := 0; len(parts) > 0 && misses < maxMisses; {
		part := parts[0]
		parts = parts[1:]
		err := t.send(ctx, part)
		rejected := errors.Is(err, store.ErrRejected)
		if err != nil && len(part) == 1 && (rejected || part[0].alone) {
			// A database that is not in UTF-8 refuses the characters that it lacks.
			plain := part[0]
			if plain.outcome.Error = text.ASCII(plain.outcome.Error); plain.outcome.Error != part[0].outcome.Error {
				err = t.send(ctx, []settlement{plain})
			}
		}
		switch misses++; {
		case err == nil:
			misses = 0
		case !rejected && t.cfg.Ping(ctx) != nil:
			return slices.Concat(part, slices.Concat(parts...), failed), err
		case len(part) == 1:
			part[0].alone = true
			failed, cause = append(failed, part...), err
		default:
			if parts = slices.Insert(parts, 0, part[:len(part)/2], part[len(part)/2:]); misses == maxMisses {
				cause = err
			}
		}
	}
	// Those that were not tried go first next time.
	return append(slices.Concat(parts...), failed...), cause
}

func (t *Table) send(ctx context.Context, batch []settlement) error {
	req := store.SettleRequest{Outcomes: make([]store.Outcome, len(batch))}
	var changes []store.HoldChange
	for i := range batch {
		req.Outcomes[i] = batch[i].outcome
		for _, change := range batch[i].changes {
			if change.Action != store.LiftHold {
				change.Error = batch[i].outcome.Error
			}
			changes = append(changes, change)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, loop.WriteTimeout(len(batch), 0))
	defer cancel()
	if len(changes) > 0 {
		// Each message of a batch asks for the same hold.
		changes = slices.CompactFunc(changes, func(a, b store.HoldChange) bool {
			a.Probe = b.Probe
			return a == b && a.Action == store.RaiseHold
		})
		if err := t.cfg.Holds.Change(ctx, changes); err != nil {
			return err
		}
	}
	res, err := t.cfg.Store.Settle(ctx, req)
	if err == nil {
		stale := setOf(res.Stale)
		t.conclude(batch, func(l store.Lease) bool { return len(stale) == 0 || !stale[l] })
	}
	return err
}

// conclude acts on settlements that have been written or given up.
func (t *Table) conclude(batch []settlement, applied func(store.Lease) bool) {
	var wake []string
	for i := range batch {
		s, l := &batch[i], batch[i].lease
		if s.outcome.Action == store.Keep { // a suspect's failure, recorded in advance
			if !applied(l.Lease) || !l.Holder.RunSuspect() {
				t.Release(l)
			}
			continue
		}
		t.forget(l)
		l.Holder.Settled(s.outcome, applied(l.Lease))
		if s.haste == Awaited && !slices.Contains(wake, l.Consumer) {
			wake = append(wake, l.Consumer)
		}
	}
	t.cfg.Wake(wake)
}

// WritesFailing reports whether outcomes are waiting for the store to take them. A claim made
// now could take over, as lapsed, work that this process has already done.
func (t *Table) WritesFailing() bool { return t.writer.locked(func() bool { return t.writer.stuck })() }

// Flush stops lingering, and waits until all is written or given up, or ctx ends.
// It returns the number of outcomes that did not reach the store.
func (t *Table) Flush(ctx context.Context) (unwritten int) {
	w := &t.writer
	w.mu.Lock()
	w.flushing = true
	w.mu.Unlock()
	w.arrived.Poke()
	w.emptied.Until(ctx, w.locked(func() bool {
		unwritten = len(w.pending) + w.writing + w.givenUp
		return unwritten == w.givenUp
	}))
	return unwritten
}
