package msgflux

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/msgflux-go/msgflux/store"
)

const (
	// storeTimeout bounds a call to the store, so that a silent connection stalls
	// nothing for longer.
	storeTimeout = 5 * time.Second
	// repeatFor is how long a write whose outcome is unknown is repeated before
	// its caller gets the error.
	repeatFor = 10 * time.Second
)

// writeTimeout allows a large write more time than other calls.
func writeTimeout(messages, bytes int) time.Duration {
	return storeTimeout + time.Duration(messages/2000+bytes>>21)*time.Second
}

// newBackoff returns waits that start at first and double up to limit, each
// within a fifth of its nominal length.
func newBackoff(first, limit time.Duration) *backoff.ExponentialBackOff {
	return backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(first), backoff.WithMultiplier(2), backoff.WithRandomizationFactor(0.2),
		backoff.WithMaxInterval(max(first, limit)), backoff.WithMaxElapsedTime(0))
}

// redeliveryDelay returns the wait after a delivery's nth failed dispatch.
func redeliveryDelay(first time.Duration, n int) (d time.Duration) {
	waits := newBackoff(first, maxBackoff)
	// Any first wait has reached the limit after this many doublings.
	for range min(max(n, 1), 64) {
		d = waits.NextBackOff()
	}
	return min(d, max(first, maxBackoff))
}

// repeat calls an idempotent write until it succeeds or is rejected, ctx ends or
// the deadline passes. Each call gets at most timeout.
func repeat(ctx context.Context, deadline time.Time, timeout time.Duration, write func(context.Context) error) error {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	var waits backoff.BackOff
	var cause error
	for {
		err := within(ctx, timeout, write)
		if err == nil || errors.Is(err, store.ErrRejected) {
			return err
		}
		if waits == nil {
			waits = newBackoff(20*time.Millisecond, time.Second)
		}
		// A call cut short by the deadline says less than the one before it.
		if cause == nil || ctx.Err() == nil {
			cause = err
		}
		if !sleep(ctx, waits.NextBackOff()) {
			return cause
		}
	}
}

func within(ctx context.Context, timeout time.Duration, call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return call(ctx)
}

// outage records whether one activity is failing at the store, and paces its
// tries. It logs the first failure, one a minute after that, and the recovery.
type outage struct {
	log      *slog.Logger
	activity string

	mu      sync.Mutex
	failure error
	waits   backoff.BackOff // nil while all is well
	logged  time.Time
}

func newOutage(log *slog.Logger, activity string) *outage {
	return &outage{log: log, activity: activity}
}

// note records a call's result. After a failure it returns the wait before the
// next try, and otherwise zero.
func (o *outage) note(ctx context.Context, err error) time.Duration {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.failure = err; err == nil {
		if !o.logged.IsZero() {
			o.log.Info("msgflux: the store works again", "activity", o.activity)
			o.logged = time.Time{}
		}
		o.waits = nil
		return 0
	}
	if o.waits == nil {
		o.waits = newBackoff(50*time.Millisecond, 2*time.Second)
	}
	if !errors.Is(ctx.Err(), context.Canceled) && time.Since(o.logged) > time.Minute {
		o.logged = time.Now()
		o.log.Error("msgflux: the store failed; trying again", "activity", o.activity, "error", err)
	}
	return o.waits.NextBackOff()
}

// idle forgets the last failure, for an activity that has nothing left to try.
func (o *outage) idle() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.failure = nil
}

// err returns the last call's failure with the activity's name, or nil.
func (o *outage) err() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.failure == nil {
		return nil
	}
	return fmt.Errorf("failing to %s: %w", o.activity, o.failure)
}

// try calls the store once. After a failure it waits, and reports false.
func (o *outage) try(ctx context.Context, timeout time.Duration, call func(context.Context) error) bool {
	err := within(ctx, timeout, call)
	if wait := o.note(ctx, err); err != nil {
		sleep(ctx, wait)
	}
	return err == nil
}
