package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/internal/ledger"
	"github.com/msgflux-go/msgflux/store"
)

// settleLimit is how long the fleet gets to finish a round's work.
const settleLimit = time.Minute

// round is a stretch of load with its own ledger.
type round struct {
	number int
	ledger *ledger.Ledger
	made   atomic.Int64
}

// play runs load with a fault in its first half, waits for the work to be done,
// and checks the ledger.
func (f *fleet) play(ctx context.Context, number int, fault fault, length time.Duration, rate int) (ledger.Report, error) {
	r := &round{number: number, ledger: ledger.New(promises...)}
	f.books.current.Store(r)
	defer f.books.current.Store(nil)

	injected := make(chan error, 1)
	time.AfterFunc(length/4+rand.N(length/4), func() { injected <- fault.inject(ctx, f) })
	if err := errors.Join(r.load(ctx, f, length, rate), <-injected); err != nil {
		return ledger.Report{}, err
	}
	unsettled := await(ctx, settleLimit, func(ctx context.Context) error {
		if err := f.checkIdle(ctx); err != nil {
			return err
		}
		if lost := r.ledger.Check().Lost; len(lost) > 0 {
			return errors.New("the store is idle, yet deliveries are missing")
		}
		return nil
	})
	report := r.ledger.Check()
	if report.Confirmed == 0 {
		return report, errors.New("no publish was confirmed")
	}
	return report, errors.Join(unsettled, report.Err(ledger.WithFaults))
}

// checkIdle returns nil if every replica is healthy and the store has no
// unfinished work. No handler fails for ever, so a dead letter is a failure too.
func (f *fleet) checkIdle(ctx context.Context) error {
	for i := range f.replicas {
		if err := f.replicas[i].Load().bus.Health(ctx); err != nil {
			return err
		}
	}
	admin := f.anyReplica().store.Capabilities().Admin
	// Schedules come first, since they turn into deliveries.
	waiting, err := admin.Schedules(ctx, store.SchedulesRequest{Limit: 1})
	if err != nil {
		return err
	}
	if len(waiting) > 0 {
		return fmt.Errorf("a schedule is waiting: %+v", waiting[0])
	}
	consumers, err := admin.Consumers(ctx)
	for _, c := range consumers {
		if c.Pending+c.Blocked+c.Processing+c.Failed+c.Dead > 0 {
			return fmt.Errorf("a consumer has unfinished work: %+v", c)
		}
	}
	return err
}

// await repeats check until it returns nil, or gives up with its last error.
func await(ctx context.Context, limit time.Duration, check func(context.Context) error) error {
	for end := time.Now().Add(limit); ; time.Sleep(200 * time.Millisecond) {
		err := check(ctx)
		if err == nil || ctx.Err() != nil {
			return err
		}
		if time.Now().After(end) {
			return fmt.Errorf("after %v: %w", limit, err)
		}
	}
}
