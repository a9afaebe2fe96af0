// Package dispatch runs a dispatch: a handler call and its retries, within one
// timeout and one span. A [Job] is the [sched.Task] that does so.
//
// However the handler fails, by an error, a panic or the end of its goroutine, that
// is one failed call. The job's [Origin] is told the [Result] exactly once.
//
// Only the worker that has a job touches its retries. Any goroutine may cancel it,
// which takes the job's own lock and calls nothing outside package context.
package dispatch

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/sched"
	"github.com/msgflux-go/msgflux/internal/telemetry"
	"github.com/msgflux-go/msgflux/internal/usercode"
	"github.com/msgflux-go/msgflux/store"
)

// MaxBackoff is where the waits between tries stop growing.
const MaxBackoff = time.Hour

var errHandlerExited = fmt.Errorf("msgflux: the handler did not return: %w", usercode.ErrGoexit)

// Route is how one consumer handles one type.
type Route struct {
	Consumer            string
	Retries             int
	RetryDelay, Timeout time.Duration
	// Invoke decodes a message and calls the handler. A batch consumer's route has Batch instead.
	Invoke    func(context.Context, *store.Message) error
	Batch     *BatchHandler
	Telemetry *telemetry.Processor
}

// Origin is where a job came from, and where its result goes.
type Origin interface{ Done(*Job, Result) }

// Leased is the origin of a job that the store can deliver again. Such a job does
// not wait in memory for a RetryAfter, or for a retry during Shutdown.
type Leased interface {
	Origin
	// Lost returns an error if another process may have the message by now.
	Lost(now time.Time) error
	// InTx reports whether the handler has left the outcome to its own transaction.
	InTx() bool
	// Stopped reports whether a hold or a pause has come since the job was leased. Any
	// goroutine may call it.
	Stopped() bool
	// Admit is asked before each call, and may block. It returns a wait after which to ask
	// again, or an error that interrupts the dispatch, or neither.
	Admit() (wait time.Duration, err error)
	// Judge is shown each failed call, and may make its verdict [Held].
	Judge(Result) Result
}

// Job is one message on its way to one consumer in this process.
type Job struct {
	Msg    *store.Message
	Route  *Route
	Origin Origin
	// Expires is when no further call may start, by this process's clock, or nil for never.
	Expires *time.Time

	seat     sched.Seat
	attempts atomic.Int64
	ctx      jobContext
	began    time.Time
	traced   context.Context // ctx with the consumer span
	span     telemetry.Span
	failure  *failure        // nil unless the last call failed
	waits    backoff.BackOff // before further calls
	unready  time.Duration   // the wait that Admit asked for in place of a call

	part   *part               // set if the job runs a batch
	runsIn atomic.Pointer[Job] // set while it is a member of a part
}

type failure struct {
	Result
	judged bool
}

// Init prepares a job whose message has had the given number of calls before.
func (j *Job) Init(msg *store.Message, route *Route, origin Origin, attempts int) *Job {
	j.Msg, j.Route, j.Origin, j.ctx.job = msg, route, origin, j
	if attempts > 0 {
		j.attempts.Store(int64(attempts))
	}
	return j
}

// Attempts counts the message's handler calls so far.
func (j *Job) Attempts() int { return int(j.attempts.Load()) }

// LogArgs identifies the job in a log record, before the given attributes.
func (j *Job) LogArgs(more ...any) []any {
	return append([]any{"consumer", j.Route.Consumer, "type", j.Msg.Type, "id", j.Msg.ID}, more...)
}

// Call makes the next handler call, unless the dispatch is already over.
func (j *Job) Call() {
	j.seat.Skipped = true
	if first := j.failure == nil; first && (!j.admit() || !j.begin()) {
		return
	} else if !first && (j.over() || !j.admit() || j.over()) { // admit may take long
		return
	}
	if j.part != nil && !j.part.prepare() {
		return
	}
	if j.attempts.Add(1) > 1 {
		j.Route.Telemetry.Retried()
	}

	returned := false
	j.seat.Skipped = false
	j.seat.Calling.Store(true)
	defer func() {
		if j.seat.Calling.Store(false); !returned {
			j.fail(Failure(errHandlerExited))
		}
	}()
	if err := usercode.Protect(j.invoke); err != nil {
		j.fail(Failure(err))
	}
	returned = true
}

// admit reports whether a call may be made now.
func (j *Job) admit() bool {
	if j.part != nil && !j.part.admit() {
		return false
	}
	var err error
	if lease, durable := j.Origin.(Leased); durable && !j.expired() {
		j.unready, err = lease.Admit()
	}
	if err == nil && j.expired() {
		j.unready, err = 0, ErrExpired
	}
	if err != nil {
		j.fail(j.result().interrupted(err))
	}
	// Admit may have taken long enough for a member to expire.
	return j.unready == 0 && err == nil && (j.part == nil || j.part.admit())
}

// untilExpiry shortens a wait that would outlast the message.
func (j *Job) untilExpiry(wait time.Duration) time.Duration {
	if j.Expires == nil {
		return wait
	}
	return min(wait, time.Until(*j.Expires))
}

func (j *Job) expired() bool { return j.Expires != nil && time.Until(*j.Expires) <= 0 }

func (j *Job) over() bool { return j.outOfTime() || j.Cancelled() }

// result returns that of the last call.
func (j *Job) result() Result {
	if j.failure == nil {
		return Result{}
	}
	return j.failure.Result
}

// judge lets the job's origin take a failed call for a sign of an outage, and not count it.
func (j *Job) judge(r Result) Result {
	if lease, durable := j.Origin.(Leased); durable {
		if r = lease.Judge(r); r.Verdict == Held {
			j.attempts.Add(-1)
			if j.part != nil {
				j.part.refund()
			}
		}
	}
	return r
}

func (j *Job) invoke() error {
	var err error
	if j.part != nil {
		err = j.part.invoke(j.traced)
	} else {
		err = j.Route.Invoke(j.traced, j.Msg)
	}
	if err != nil {
		j.fail(Failure(err)) // here, since the error's methods are user code too
	} else {
		j.failure = nil
	}
	return nil
}

func (j *Job) fail(r Result) {
	if j.failure == nil {
		j.failure = new(failure)
	}
	j.failure.Result, j.failure.judged = r, false
}

// begin starts the timeout and the span, and reports whether a call may follow.
func (j *Job) begin() bool {
	now := time.Now()
	deadline := now.Add(j.Route.Timeout)
	if j.part != nil && !j.part.deadline.IsZero() {
		deadline = j.part.deadline
	}
	cause := j.ctx.begin(deadline)
	if lease, ok := j.Origin.(Leased); ok && cause == nil {
		cause = lease.Lost(now)
	}
	if cause != nil {
		j.fail(Result{}.because(Interrupted, cause))
		return false
	}
	if j.began = now; j.part != nil {
		j.part.size = len(j.part.members)
		j.traced, j.span = j.Route.Telemetry.StartBatch(&j.ctx, j.part.size, j.part.headers())
		return true
	}
	headers, err := codec.UnpackHeaders(j.Msg.Headers)
	j.traced, j.span = j.Route.Telemetry.Start(&j.ctx, j.Msg.ID, headers)
	if err != nil {
		j.fail(Failure(Permanent(fmt.Errorf("msgflux: %w", err))))
	}
	return err == nil
}

// Again decides whether the last call ends the dispatch.
func (j *Job) Again() (wait time.Duration, again bool) {
	if j.part != nil {
		j.part.review()
	}
	if wait, again = j.again(); again && j.part != nil {
		wait = j.part.sleep(wait)
	}
	return j.untilExpiry(wait), again
}

func (j *Job) again() (wait time.Duration, again bool) {
	f := j.failure
	if wait, j.unready = j.unready, 0; f == nil {
		return wait, wait > 0
	} else if wait > 0 {
		return min(wait, time.Until(j.ctx.deadline)), true
	} else if f.Verdict == Interrupted || f.Verdict == Held || f.Verdict == Expired {
		return 0, false
	}
	cause := j.ctx.interruption()
	if cause == nil && !f.judged {
		f.Result, f.judged = j.judge(f.Result), true
	}
	switch lease, durable := j.Origin.(Leased); {
	case cause != nil:
		f.Result = f.because(Interrupted, cause)
	case f.Verdict == Rejected, f.Verdict == Held, j.Splits(f.Result), durable && (f.Verdict == Postponed || lease.InTx()):
	case j.outOfTime():
		f.Result = f.because(Failed, timeoutError(j.Route.Timeout))
	case f.Verdict == Postponed:
		wait, again = f.Delay, true
	default:
		if j.waits == nil {
			j.waits = backoff.WithMaxRetries(loop.NewBackoff(j.Route.RetryDelay, MaxBackoff), uint64(j.Route.Retries))
		}
		wait = j.waits.NextBackOff()
		again = wait != backoff.Stop
	}
	return min(wait, time.Until(j.ctx.deadline)), again
}

func (j *Job) outOfTime() bool { return time.Until(j.ctx.deadline) <= 0 }

// Finish ends the dispatch with the result of its last call.
func (j *Job) Finish() { j.end(j.result()) }

// Interrupt ends a dispatch that is waiting for its next call.
func (j *Job) Interrupt(cause error) { j.end(j.result().interrupted(cause)) }

// Abandon ends a dispatch whose handler is still running.
func (j *Job) Abandon(reason error) {
	r := Failure(reason)
	if cause := j.ctx.interruption(); cause != nil {
		r = r.because(Interrupted, cause)
	} else if j.part != nil && j.part.inDoubt() {
		j.part.refund()
		r = r.because(Interrupted, errInDoubt)
	} else {
		r = j.judge(r)
	}
	j.end(r)
}

func (j *Job) end(r Result) {
	if r.Began = j.began; !j.began.IsZero() {
		r.Took = time.Since(j.began)
		fault := telemetry.Fault{Kind: verdictNames[r.Verdict], Text: r.Text, Deferred: r.Verdict == Postponed || r.Verdict == Held}
		// With its lease intact, an interrupted message just goes back to the store.
		if errors.Is(j.ctx.interruption(), ErrCancelled) && r.Verdict == Interrupted {
			fault.Kind, fault.Deferred = "cancelled", true
		} else if r.Verdict == Interrupted {
			if lease, ok := j.Origin.(Leased); ok && lease.Lost(time.Now()) == nil {
				fault.Kind, fault.Deferred = "shutdown", true
			}
		}
		messages := 1
		if j.part != nil {
			messages = j.part.size
		}
		j.Route.Telemetry.End(j.traced, j.span, messages, r.Took, fault)
	}
	j.Cancel(context.Canceled)
	j.Origin.Done(j, r)
}

// Seat returns the scheduler's record of the job.
func (j *Job) Seat() *sched.Seat { return &j.seat }

// Cancel ends the handler's context, or keeps the dispatch from beginning.
func (j *Job) Cancel(cause error) {
	j.ctx.cancel(cause)
	if part := j.runsIn.Load(); part != nil {
		part.Cancel(cause)
	}
}

// Cancelled reports whether Cancel was called before the job's timeout.
func (j *Job) Cancelled() bool { return j.ctx.interruption() != nil }

// EndedBefore reports whether the handler's context was done before t.
func (j *Job) EndedBefore(t time.Time) bool { return j.ctx.endedBefore(t) }

// InterruptOnDrain reports whether the job's wait for a retry ends at Shutdown. Durable work
// is safer back in the store, and RetryAfter may ask for hours.
func (j *Job) InterruptOnDrain() bool {
	_, durable := j.Origin.(Leased)
	return durable || j.result().Verdict == Postponed
}
