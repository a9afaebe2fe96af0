package dispatch

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux/internal/text"
	"github.com/msgflux-go/msgflux/internal/usercode"
)

// Verdict is the kind of a [Result].
type Verdict int

// The verdicts.
const (
	Succeeded   Verdict = iota
	Failed              // its retries or its time ran out
	Rejected            // by [Permanent]
	Postponed           // by [RetryAfter]
	Interrupted         // by Shutdown or a lost lease, which is not the message's fault
	Held                // it failed during a hold or a pause, or raised a hold; that is not its fault either
	Expired             // its time to live ran out before a further call
)

// ErrHeld is the cause for which a hold or a pause ends a dispatch.
var ErrHeld = errors.New("msgflux: the consumer or the tenant is held or paused")

// ErrCancelled is the cause for which an operator ends a dispatch.
var ErrCancelled = errors.New("msgflux: an operator has cancelled the delivery")

// ErrExpired is the cause for which a dispatch ends as [Expired].
var ErrExpired = errors.New("msgflux: the message has expired")

// Hold is what a failure asks to have held.
type Hold uint8

// The holds.
const (
	NoHold Hold = iota
	HoldConsumer
	HoldTenant
)

var verdictNames = [...]string{Failed: "failed", Rejected: "permanent", Postponed: "postponed", Interrupted: "interrupted", Held: "held", Expired: "expired"}

// Result is how a call or a dispatch ended. An error's methods are user code, so
// all that is needed from them is read once, while the call is still guarded.
type Result struct {
	Verdict Verdict
	Err     error
	Text    string        // Err's text, fit to store
	Delay   time.Duration // if it was postponed, or asks for a hold
	Hold    Hold
	Began   time.Time // zero if the dispatch never began
	Took    time.Duration
	stack   []byte // of a panic
}

// Failure returns the result of a call that ended with err.
func Failure(err error) Result {
	r := Result{Verdict: Failed, Err: err, Text: text.CleanError(err.Error())}
	if p, ok := errors.AsType[*usercode.PanicError](err); ok {
		r.stack = p.Stack
	}
	if _, ok := errors.AsType[*permanentError](err); ok {
		r.Verdict = Rejected
	} else if later, ok := errors.AsType[*retryAfterError](err); ok {
		r.Verdict, r.Delay, r.Hold = Postponed, later.delay, later.hold
	}
	return r
}

// because puts the bus's own reason for ending a dispatch before its last error.
func (r Result) because(v Verdict, reason error) Result {
	r.Verdict = v
	if r.Err == nil {
		r.Err, r.Text = reason, reason.Error()
		return r
	}
	r.Err = errors.Join(reason, r.Err)
	r.Text = text.CleanError(reason.Error() + ": " + r.Text)
	return r
}

// interrupted returns the result of a dispatch that may make no further call. One that has
// failed, and then meets a hold or expires, keeps its own error.
func (r Result) interrupted(cause error) Result {
	switch {
	case errors.Is(cause, ErrExpired):
		r.Verdict = Expired
	case errors.Is(cause, ErrHeld) && r.Err != nil:
		r.Verdict = Held
	default:
		return r.because(Interrupted, cause)
	}
	return r
}

// LogArgs describes j's failure in a log record.
func (r Result) LogArgs(j *Job, more ...any) []any {
	args := j.LogArgs(append(more, "attempts", j.Attempts(), "error", r.Text)...)
	if r.stack != nil {
		args = append(args, "stack", string(r.stack))
	}
	return args
}

// Permanent marks an error that ends a dispatch at once.
func Permanent(err error) error { return &permanentError{err} }

// RetryAfter marks an error that asks for another call after d, and spends no retry. It may
// also ask for a hold of that length, which is up to [Leased.Judge].
func RetryAfter(d time.Duration, hold Hold, err error) error { return &retryAfterError{err, d, hold} }

// IsMark reports whether err itself was made by [Permanent] or [RetryAfter].
func IsMark(err error) bool {
	switch err.(type) { //nolint:errorlint // What it wraps does not count.
	case *permanentError, *retryAfterError:
		return true
	}
	return false
}

type permanentError struct{ error }

func (e *permanentError) Unwrap() error { return e.error }

type retryAfterError struct {
	error
	delay time.Duration
	hold  Hold
}

func (e *retryAfterError) Unwrap() error { return e.error }

type timeoutError time.Duration

func (e timeoutError) Error() string {
	return fmt.Sprintf("msgflux: the timeout of %v ran out", time.Duration(e))
}

func (timeoutError) Unwrap() error { return context.DeadlineExceeded }
