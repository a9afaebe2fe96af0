package dispatch

import (
	"context"
	"sync"
	"time"
)

type jobKey struct{}

// FromContext returns the job behind a handler's context, or nil.
func FromContext(ctx context.Context) *Job {
	j, _ := ctx.Value(jobKey{}).(*Job)
	return j
}

// jobContext is a handler's context. A standard context with a deadline costs a
// timer and several allocations, so it is made only once somebody waits on it.
type jobContext struct {
	job *Job

	mu       sync.Mutex
	deadline time.Time  // zero until the dispatch begins
	cause    error      // why it was cancelled
	since    *time.Time // when it was cancelled, if the handler was still running
	inner    context.Context
	stop     context.CancelCauseFunc
}

// begin starts the timeout, and returns the cause if the job is already cancelled.
func (c *jobContext) begin(deadline time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.deadline = deadline
	return c.cause
}

func (c *jobContext) cancel(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause != nil {
		return
	}
	c.cause = cause
	if c.job.seat.Calling.Load() {
		c.since = new(time.Now())
	}
	if c.stop != nil {
		c.stop(cause)
	}
}

// interruption returns why the bus cancelled the job before its timeout, or nil.
func (c *jobContext) interruption() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.since != nil && c.since.After(c.deadline) {
		return nil
	}
	return c.cause
}

// endedBefore reports whether the context was done before t.
func (c *jobContext) endedBefore(t time.Time) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return !c.deadline.IsZero() && c.deadline.Before(t) || c.since != nil && c.since.Before(t)
}

// standard returns the standard context, making it if need be. c.mu is held.
func (c *jobContext) standard() context.Context {
	if c.inner == nil {
		cancellable, cancel := context.WithCancelCause(context.Background())
		if c.cause != nil {
			cancel(c.cause)
		}
		timed, release := context.WithDeadline(cancellable, c.deadline)
		c.inner, c.stop = timed, func(cause error) { cancel(cause); release() }
	}
	return c.inner
}

func (c *jobContext) Deadline() (time.Time, bool) { return c.deadline, true }

func (c *jobContext) Done() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.standard().Done()
}

func (c *jobContext) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.inner == nil && c.cause == nil && time.Until(c.deadline) > 0 {
		return nil
	}
	return c.standard().Err()
}

func (c *jobContext) Value(key any) any {
	if key == (jobKey{}) {
		return c.job
	}
	// Package context finds the cause, and attaches children, through Value.
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.inner == nil && c.cause == nil {
		return nil
	}
	return c.standard().Value(key)
}
