package loop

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
	// StoreTimeout bounds a call to the store, so that a silent connection stalls
	// nothing for longer.
	StoreTimeout = 5 * time.Second
	// RepeatFor is how long a write whose outcome is unknown is repeated before
	// its caller gets the error.
	RepeatFor = 10 * time.Second
)

// WriteTimeout allows a large write more time than other calls.
func WriteTimeout(messages, bytes int) time.Duration {
	return StoreTimeout + time.Duration(messages/2000+bytes>>21)*time.Second
}

// NewBackoff returns waits that start at first and double up to limit, each
// within a fifth of its nominal length.
func NewBackoff(first, limit time.Duration) *backoff.ExponentialBackOff {
	return backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(first), backoff.WithMultiplier(2), backoff.WithRandomizationFactor(0.2),
		backoff.WithMaxInterval(max(first, limit)), backoff.WithMaxElapsedTime(0))
}

// Repeat calls an idempotent write until it succeeds or is rejected, ctx ends or
// the deadline passes. Each call gets at most timeout.
func Repeat(ctx context.Context, deadline time.Time, timeout time.Duration, write func(context.Context) error) error {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	var waits backoff.BackOff
	var cause error
	for {
		err := Within(ctx, timeout, write)
		if err == nil || errors.Is(err, store.ErrRejected) {
			return err
		}
		if waits == nil {
			waits = NewBackoff(20*time.Millisecond, time.Second)
		}
		// A call cut short by the deadline says less than the one before it.
		if cause == nil || ctx.Err() == nil {
			cause = err
		}
		if !Sleep(ctx, waits.NextBackOff()) {
			return cause
		}
	}
}

// Within makes a call with a timeout.
func Within(ctx context.Context, timeout time.Duration, call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return call(ctx)
}

// Outage records whether one activity is failing at the store, and paces its
// tries. It logs the first failure, one a minute after that, and the recovery.
// It is safe for concurrent use.
type Outage struct {
	log      *slog.Logger
	activity string

	mu      sync.Mutex
	failure error
	waits   backoff.BackOff // nil while all is well
	logged  time.Time
}

// NewOutage takes a verb for the activity, such as "claim".
func NewOutage(log *slog.Logger, activity string) *Outage {
	return &Outage{log: log, activity: activity}
}

// Note records a call's result. After a failure it returns the wait before the
// next try, and otherwise zero.
func (o *Outage) Note(ctx context.Context, err error) time.Duration {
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
		o.waits = NewBackoff(50*time.Millisecond, 2*time.Second)
	}
	if !errors.Is(ctx.Err(), context.Canceled) && time.Since(o.logged) > time.Minute {
		o.logged = time.Now()
		o.log.Error("msgflux: the store failed; trying again", "activity", o.activity, "error", err)
	}
	return o.waits.NextBackOff()
}

// Idle forgets the last failure, for an activity that has nothing left to try.
func (o *Outage) Idle() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.failure = nil
}

// Err returns the last call's failure with the activity's name, or nil.
func (o *Outage) Err() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.failure == nil {
		return nil
	}
	return fmt.Errorf("failing to %s: %w", o.activity, o.failure)
}

// Try calls the store once. After a failure it waits, and reports false.
func (o *Outage) Try(ctx context.Context, timeout time.Duration, call func(context.Context) error) bool {
	err := Within(ctx, timeout, call)
	if wait := o.Note(ctx, err); err != nil {
		Sleep(ctx, wait)
	}
	return err == nil
}

type failureCause struct{ error }

// UntilFailure calls wait with a context that ends as soon as check, which is asked
// at every interval, returns an error.
func UntilFailure(ctx context.Context, interval time.Duration, check func() error, wait func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		for Sleep(ctx, interval) {
			if err := check(); err != nil {
				cancel(failureCause{err})
			}
		}
	}()
	return wait(ctx)
}

// WhyEnded is ctx.Err, except that it gives the failure with which [UntilFailure]
// ended the context.
func WhyEnded(ctx context.Context) error {
	if cause, ok := errors.AsType[failureCause](context.Cause(ctx)); ok {
		return cause.error
	}
	return ctx.Err()
}
