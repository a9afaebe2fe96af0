package msgflux

import (
	"context"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/internal/spin"
	"github.com/msgflux-go/msgflux/store"
)

const (
	// Outcomes are written when this many have gathered, or after settleLinger.
	// A crash in between delivers those messages again.
	settleBatch  = 1024
	settleLinger = 20 * time.Millisecond
)

// settlement is an outcome on its way to the store.
type settlement struct {
	job     *job
	outcome store.Outcome
	result  *result   // nil for a success
	failing time.Time // since when its write has been failing
	applied bool      // it was written, and its lease was current
}

// settler writes outcomes in batches, in the order in which they were submitted.
type settler struct {
	store store.Store
	// patience is how long a write may fail while its lease is being renewed.
	// Giving up ends the renewal too, so the message is delivered again. In an
	// outage nothing is renewed, and outcomes are kept for when it is over.
	patience    time.Duration
	lastRenewal func() time.Time
	written     func([]settlement)
	outage      outage
	arrived     wakeSignal // the first settlement, or one that should not linger
	emptied     wakeSignal

	mu       spin.Mutex
	pending  []settlement
	writing  int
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
		s.urgent, s.failing = s.urgent || len(again) > 0, len(again) > 0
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
	req := store.SettleRequest{Outcomes: make([]store.Outcome, len(batch))}
	for i := range batch {
		req.Outcomes[i] = batch[i].outcome
	}
	began, clock := time.Now(), s.lastRenewal()
	var res store.FencedResult
	err := within(ctx, writeTimeout(len(batch), 0), func(ctx context.Context) (err error) {
		res, err = s.store.Settle(ctx, req)
		return err
	})
	if wait = s.outage.note(ctx, err); err == nil {
		stale := setOf(res.Stale)
		for i := range batch {
			batch[i].applied = len(stale) == 0 || !stale[batch[i].outcome.Lease]
		}
		s.written(batch)
		return nil, 0
	}

	s.mu.Lock()
	if s.flushing {
		clock = time.Now() // Shutdown cannot wait for an outage to end
	}
	s.mu.Unlock()
	var hopeless []settlement
	for _, one := range batch {
		if one.failing.IsZero() {
			one.failing = began
		} else if clock.Sub(one.failing) > s.patience || one.job.lease.stale.Load() {
			hopeless = append(hopeless, one)
			continue
		}
		again = append(again, one)
	}
	s.written(hopeless)
	return again, wait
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

// unwritten returns the number of outcomes that are not in the store yet.
func (s *settler) unwritten() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.pending) + s.writing
}

// flush stops lingering, and waits until all is written or given up, or ctx ends.
func (s *settler) flush(ctx context.Context) {
	s.mu.Lock()
	s.flushing = true
	s.mu.Unlock()
	s.arrived.poke()
	s.emptied.until(ctx, func() bool { return s.unwritten() == 0 })
}
