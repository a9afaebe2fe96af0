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
)

var verdictNames = [...]string{Failed: "failed", Rejected: "permanent", Postponed: "postponed", Interrupted: "interrupted"}

// Result is how a call or a dispatch ended. An error's methods are user code, so
// all that is needed from them is read once, while the call is still guarded.
type Result struct {
	Verdict Verdict
	Err     error
	Text    string        // Err's text, fit to store
	Delay   time.Duration // if it was postponed
	Began   time.Time     // zero if the dispatch never began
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
		r.Verdict, r.Delay = Postponed, later.delay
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

// RetryAfter marks an error that asks for another call after d, and spends no retry.
func RetryAfter(d time.Duration, err error) error { return &retryAfterError{err, d} }

type permanentError struct{ error }

func (e *permanentError) Unwrap() error { return e.error }

type retryAfterError struct {
	error
	delay time.Duration
}

func (e *retryAfterError) Unwrap() error { return e.error }

type timeoutError time.Duration

func (e timeoutError) Error() string {
	return fmt.Sprintf("msgflux: the timeout of %v ran out", time.Duration(e))
}

func (timeoutError) Unwrap() error { return context.DeadlineExceeded }
