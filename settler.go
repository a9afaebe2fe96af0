package msgflux

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/internal/spin"
	"github.com/msgflux-go/msgflux/internal/text"
	"github.com/msgflux-go/msgflux/store"
)

const (
	// Outcomes are written when this many have gathered, or after settleLinger.
	// A crash in between delivers those messages again.
	settleBatch  = 1024
	settleLinger = 20 * time.Millisecond
	// maxMisses ends the search for an outcome that the store refuses, once this many
	// writes in a row have failed. It is enough to halve any batch down to one.
	maxMisses = 24
)

// settlement is an outcome on its way to the store.
type settlement struct {
	job     *job
	outcome store.Outcome
	result  *result   // nil for a success
	failing time.Time // since when its write has been failing
	alone   bool      // it has failed by itself, so it joins no batch
	applied bool      // it was written, and its lease was current
}

// settler writes outcomes in batches, in the order in which they were submitted.
type settler struct {
	store store.Store
	// patience is how long a write may fail while its lease is being renewed.
	// Giving up ends the renewal too, so the message is delivered again. In an
	// outage nothing is renewed, and outcomes are kept for when it is over.
	patience    time.Duration
	ping        func(context.Context) error
	lastRenewal func() time.Time
	written     func([]settlement)
	outage      *outage
	arrived     wakeSignal // the first settlement, or one that should not linger
	emptied     wakeSignal

	mu       spin.Mutex
	pending  []settlement
	writing  int
	givenUp  int // while flushing
	urgent   bool
	failing  bool
	flushing bool
}

func (s *settler) submit(one settlement) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pending = append(s.pending, one)
	// Something waits for these: a suspect's run, another process, a key's line.
	s.urgent = s.urgent || len(s.pending) >= settleBatch ||
		one.outcome.Action == store.Keep || one.outcome.Action == store.Release || one.job.inLine()
	if s.urgent || len(s.pending) == 1 {
		s.arrived.poke()
	}
}

func (s *settler) run(ctx context.Context) {
	var spare []settlement
	for s.arrived.until(ctx, s.check(func() bool { return len(s.pending) > 0 })) && ctx.Err() == nil {
		_ = within(ctx, settleLinger, func(linger context.Context) error {
			s.arrived.until(linger, s.check(func() bool { return s.urgent || s.flushing }))
			return nil
		})

		s.mu.Lock()
		batch := s.pending
		s.pending, s.writing, s.urgent = spare, len(batch), false
		s.mu.Unlock()

		again, wait := s.write(ctx, batch)

		s.mu.Lock()
		s.pending, s.writing = slices.Insert(s.pending, 0, again...), 0
		s.urgent = s.urgent || len(again) > 0
		// An outcome that fails alone holds up no claim, unless a claim could take it over.
		s.failing = slices.ContainsFunc(again, func(one settlement) bool { return !one.alone || one.job.lease.expired(time.Now()) })
		if !s.failing {
			s.outage.idle()
		}
		s.mu.Unlock()
		s.emptied.poke()
		clear(batch)
		if spare = batch[:0]; wait > 0 {
			sleep(ctx, min(wait, s.patience/4))
		}
	}
}

// write returns the settlements to try again, and how long to wait before that.
func (s *settler) write(ctx context.Context, batch []settlement) (again []settlement, wait time.Duration) {
	began, clock := time.Now(), s.lastRenewal()
	failed, err := s.writeAround(ctx, batch)
	if wait = s.outage.note(ctx, err); err == nil {
		return nil, 0
	}

	s.mu.Lock()
	if s.flushing {
		clock = time.Now() // Shutdown cannot wait for an outage to end
	}
	var hopeless []settlement
	for _, one := range failed {
		if one.failing.IsZero() {
			one.failing = began
		} else if stale := one.job.lease.stale.Load(); stale || clock.Sub(one.failing) > s.patience {
			if hopeless = append(hopeless, one); s.flushing && !stale {
				s.givenUp++
			}
			continue
		}
		again = append(again, one)
	}
	s.mu.Unlock()
	s.written(hopeless)
	return again, wait
}

// writeAround writes all of a batch that the store will take. If a write fails
// although the store is there, one outcome may be the cause, so it is split in two.
func (s *settler) writeAround(ctx context.Context, batch []settlement) (failed []settlement, cause error) {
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
		err := s.send(ctx, part)
		rejected := errors.Is(err, store.ErrRejected)
		if err != nil && len(part) == 1 && (rejected || part[0].alone) {
			// A database that is not in UTF-8 refuses the characters that it lacks.
			plain := part[0]
			if plain.outcome.Error = text.ASCII(plain.outcome.Error); plain.outcome.Error != part[0].outcome.Error {
				err = s.send(ctx, []settlement{plain})
			}
		}
		switch misses++; {
		case err == nil:
			misses = 0
		case !rejected && within(ctx, healthTimeout, s.ping) != nil:
			failed, cause, misses = append(failed, part...), err, maxMisses
		case len(part) == 1:
			part[0].alone = true
			failed, cause = append(failed, part...), err
		default:
			if parts = slices.Insert(parts, 0, part[:len(part)/2], part[len(part)/2:]); misses == maxMisses {
				cause = err
			}
		}
	}
	// Those that were not tried go first next time, unless the store was away.
	if len(failed) > 0 && !failed[len(failed)-1].alone {
		return slices.Concat(failed, slices.Concat(parts...)), cause
	}
	return append(slices.Concat(parts...), failed...), cause
}

func (s *settler) send(ctx context.Context, batch []settlement) error {
	req := store.SettleRequest{Outcomes: make([]store.Outcome, len(batch))}
	for i := range batch {
		req.Outcomes[i] = batch[i].outcome
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout(len(batch), 0))
	defer cancel()
	res, err := s.store.Settle(ctx, req)
	if err != nil {
		return err
	}
	stale := setOf(res.Stale)
	for i := range batch {
		batch[i].applied = len(stale) == 0 || !stale[batch[i].outcome.Lease]
	}
	s.written(batch)
	return nil
}

// check returns cond, evaluated under the lock.
func (s *settler) check(cond func() bool) func() bool {
	return func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return cond()
	}
}

// stuck reports whether outcomes are waiting for the store to take them.
func (s *settler) stuck() bool { return s.check(func() bool { return s.failing })() }

// flush stops lingering, and waits until all is written or given up, or ctx ends.
// It returns the number of outcomes that did not reach the store.
func (s *settler) flush(ctx context.Context) (unwritten int) {
	s.mu.Lock()
	s.flushing = true
	s.mu.Unlock()
	s.arrived.poke()
	s.emptied.until(ctx, s.check(func() bool {
		unwritten = len(s.pending) + s.writing + s.givenUp
		return unwritten == s.givenUp
	}))
	return unwritten
}
