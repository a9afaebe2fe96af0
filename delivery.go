package msgflux

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/telemetry"
	"github.com/msgflux-go/msgflux/store"
)

// Delivery describes the message that a handler has been called with.
type Delivery struct {
	// ID is the same for every consumer, on every attempt and after a replay.
	ID       string
	Type     string
	Consumer string
	Key      string
	// Attempt counts the handler calls so far, from 1. Calls that ended in a
	// crash of the process may be missing from it.
	Attempt int
	// Headers is the caller's own copy. It includes the trace context.
	Headers map[string]string
	// PublishedAt is when Publish or Schedule was called, by that process's clock.
	PublishedAt time.Time
}

// DeliveryFromContext returns the delivery behind a handler's context. It
// reports false for any other context.
func DeliveryFromContext(ctx context.Context) (Delivery, bool) {
	if j := jobFromContext(ctx); j != nil {
		return j.delivery(), true
	}
	return Delivery{}, false
}

// job is one message on its way to one consumer in this process.
type job struct {
	msg      *store.Message
	route    *route
	lease    *lease // nil if at-most-once
	attempts atomic.Int64
	ctx      jobContext

	// The dispatch so far. Only the worker that has the job touches these.
	began  time.Time
	traced context.Context // ctx with the consumer span
	span   telemetry.Span
	last   *retry // set at the first failure

	calling atomic.Bool // its handler is running

	// Guarded by the engine's lock.
	lenders       int32
	hasSlot, lent bool
}

// retry is the failure that a job is waiting to retry, and its further waits.
type retry struct {
	result
	waits backoff.BackOff
}

func newJob(msg *store.Message, r *route) *job {
	j := &job{msg: msg, route: r}
	j.ctx.job = j
	return j
}

func (j *job) lane() *lane { return j.route.consumer.lane }

func (j *job) delivery() Delivery {
	// Corrupt headers fail the dispatch before any handler can ask for them.
	headers, _ := codec.UnpackHeaders(j.msg.Headers)
	return Delivery{
		ID: j.msg.ID, Type: j.msg.Type, Consumer: j.route.consumer.name, Key: j.msg.Key,
		Attempt: int(j.attempts.Load()), Headers: headers, PublishedAt: j.msg.PublishedAt,
	}
}

// logArgs identifies the job in a log record, before the given attributes.
func (j *job) logArgs(more ...any) []any {
	return append([]any{"consumer", j.route.consumer.name, "type", j.msg.Type, "id", j.msg.ID}, more...)
}

type jobKey struct{}

func jobFromContext(ctx context.Context) *job {
	j, _ := ctx.Value(jobKey{}).(*job)
	return j
}

// jobContext is a handler's context. A standard context with a deadline costs a
// timer and several allocations, so it is made only once somebody waits on it.
type jobContext struct {
	job *job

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
	if c.job.calling.Load() {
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
