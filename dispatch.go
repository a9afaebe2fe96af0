package msgflux

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/telemetry"
	"github.com/msgflux-go/msgflux/internal/text"
)

// A dispatch is one go at a job: a handler call and its in-process retries,
// within one timeout and one span.

// maxBackoff is where the waits between retries and redeliveries stop growing.
const maxBackoff = time.Hour

var errHandlerExited = fmt.Errorf("msgflux: the handler did not return: %w", errGoexit)

type verdict int

const (
	succeeded   verdict = iota
	retrying            // to be called again after the delay, in this dispatch
	failed              // its retries or its time ran out
	rejected            // Permanent
	postponed           // RetryAfter
	interrupted         // by Shutdown or a lost lease; not the message's fault
)

var verdictNames = [...]string{failed: "failed", rejected: "permanent", postponed: "postponed", interrupted: "interrupted"}

// result is how a call or a dispatch ended. An error's methods are user code, so
// all that is needed from them is read once, while the call is still guarded.
type result struct {
	verdict verdict
	err     error
	text    string // err's text, fit to store
	stack   []byte // of a panic
	delay   time.Duration
	took    time.Duration // the whole dispatch; zero if it never began
}

func failure(err error) result {
	r := result{verdict: failed, err: err, text: text.CleanError(err.Error())}
	if p, ok := errors.AsType[*panicError](err); ok {
		r.stack = p.stack
	}
	if _, ok := errors.AsType[*permanentError](err); ok {
		r.verdict = rejected
	} else if later, ok := errors.AsType[*retryAfterError](err); ok {
		r.verdict, r.delay = postponed, later.delay
	}
	return r
}

// because puts the bus's own reason for ending a dispatch before its last error.
func (r result) because(v verdict, reason error) result {
	r.verdict = v
	if r.err == nil {
		r.err, r.text = reason, reason.Error()
		return r
	}
	r.err = errors.Join(reason, r.err)
	r.text = text.CleanError(reason.Error() + ": " + r.text)
	return r
}

func (r result) interrupted(cause error) result { return r.because(interrupted, cause) }

// logArgs describes the failure in a log record.
func (r result) logArgs(j *job, more ...any) []any {
	args := j.logArgs(append(more, "attempts", j.attempts.Load(), "error", r.text)...)
	if r.stack != nil {
		args = append(args, "stack", string(r.stack))
	}
	return args
}

// call makes the job's next handler call, unless its dispatch is already over.
func (j *job) call() result {
	if j.last == nil {
		if r, ok := j.begin(); !ok {
			return r
		}
	} else if j.outOfTime() || j.ctx.interruption() != nil {
		return j.judge(j.last.result)
	}
	if j.attempts.Add(1) > 1 {
		j.route.telemetry.Retried()
	}

	var r result
	j.calling.Store(true)
	defer j.calling.Store(false)
	if err := protect(func() error {
		payload, err := codec.Unpack(j.msg.Payload, j.msg.Encoding)
		if err != nil {
			r = failure(Permanent(fmt.Errorf("msgflux: %w", err)))
		} else if err := j.route.invoke(j.traced, payload, j.msg.Key); err != nil {
			r = failure(err)
		}
		return nil
	}); err != nil {
		r = failure(err)
	}
	return j.judge(r)
}

func (j *job) begin() (result, bool) {
	now := time.Now()
	if j.lease != nil && j.lease.expired(now) {
		return result{}.interrupted(ErrLeaseLost), false
	}
	if cause := j.ctx.begin(now.Add(j.route.timeout)); cause != nil {
		return result{}.interrupted(cause), false
	}
	headers, err := codec.UnpackHeaders(j.msg.Headers)
	j.began = now
	j.traced, j.span = j.route.telemetry.Start(&j.ctx, j.msg.ID, headers)
	if err != nil {
		return failure(Permanent(fmt.Errorf("msgflux: %w", err))), false
	}
	return result{}, true
}

// judge decides whether a call's result ends the dispatch.
func (j *job) judge(r result) result {
	durable := j.lease != nil
	switch cause := j.ctx.interruption(); {
	case r.verdict == succeeded:
		return r
	case cause != nil:
		return r.interrupted(cause)
	case r.verdict == rejected, durable && (r.verdict == postponed || j.lease.inTx.Load()):
		return r
	case j.outOfTime():
		return r.because(failed, timeoutError(j.route.timeout))
	}

	if j.last == nil {
		j.last = &retry{waits: backoff.WithMaxRetries(newBackoff(j.route.retryDelay, maxBackoff), uint64(j.route.retries))}
	}
	j.last.result = r
	delay := r.delay
	if r.verdict == failed {
		if delay = j.last.waits.NextBackOff(); delay == backoff.Stop {
			return r
		}
	}
	return result{verdict: retrying, delay: min(delay, time.Until(j.ctx.deadline))}
}

func (j *job) outOfTime() bool { return time.Until(j.ctx.deadline) <= 0 }

type timeoutError time.Duration

func (e timeoutError) Error() string {
	return fmt.Sprintf("msgflux: the timeout of %v ran out", time.Duration(e))
}

func (timeoutError) Unwrap() error { return context.DeadlineExceeded }

// yieldsAtShutdown reports whether the job's wait for a retry ends at Shutdown.
// Durable work is safer back in the store, and RetryAfter may ask for hours.
func (j *job) yieldsAtShutdown() bool { return j.lease != nil || j.last.verdict == postponed }

// finish ends the dispatch and hands the result to the job's source.
func (j *job) finish(r result) {
	if !j.began.IsZero() {
		r.took = time.Since(j.began)
		fault := telemetry.Fault{Kind: verdictNames[r.verdict], Text: r.text, Deferred: r.verdict == postponed}
		// An at-most-once message that is interrupted is lost, which is a failure.
		if r.verdict == interrupted && j.lease != nil && !errors.Is(j.ctx.interruption(), ErrLeaseLost) {
			fault.Kind, fault.Deferred = "shutdown", true
		}
		j.route.telemetry.End(j.traced, j.span, r.took, fault)
	}
	j.ctx.cancel(context.Canceled)
	j.lane().source.finish(j, r)
}
