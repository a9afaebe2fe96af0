package msgflux

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/telemetry"
)

// Errors that calls on a [Bus] wrap. Test for them with [errors.Is].
var (
	// ErrClosed means that Shutdown has been called.
	ErrClosed = errors.New("msgflux: the bus is shut down")
	// ErrNotStarted means that Start has not returned successfully yet.
	ErrNotStarted = errors.New("msgflux: the bus is not started")
	// ErrFull means that there was no room, and that the call would not or could
	// not wait for it. With [NoWait] it also means that the store is known to be
	// down. Nothing was published.
	ErrFull = errors.New("msgflux: no room")
	// ErrInvalid means that a publish, schedule or cancellation was refused for
	// one of its arguments, such as a message that cannot be encoded or a bad id.
	// Nothing was written, and the same call would fail again.
	ErrInvalid = errors.New("msgflux: invalid argument")
	// ErrTooLarge means that a message, its headers or a batch is over its limit.
	// Such an error is also ErrInvalid.
	ErrTooLarge = errors.New("msgflux: too large")
	// ErrNoConsumers means that nobody would get the message.
	ErrNoConsumers = errors.New("msgflux: no consumers")
	// ErrDuplicate means that the id belongs to a message that this one cannot
	// repeat or replace.
	ErrDuplicate = errors.New("msgflux: duplicate id")
	// ErrLeaseLost means that another process may have taken the delivery over.
	// [CompleteInTx] returns it, and it is the [context.Cause] of a handler's
	// context that was cancelled for this reason.
	ErrLeaseLost = errors.New("msgflux: the delivery's lease is lost")
	// ErrCancelled is the [context.Cause] of a handler's context when an operator has cancelled or
	// erased its message. If the handler then returns nil the message counts as completed, and
	// otherwise it is never delivered again.
	ErrCancelled = dispatch.ErrCancelled
)

// Permanent marks a handler's error as one that no retry can cure. The message
// becomes a dead letter at once, or is dropped if it is at-most-once. The mark
// survives wrapping. Permanent(nil) is nil.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return dispatch.Permanent(err)
}

const minRetryAfter = 100 * time.Millisecond

// RetryAfter asks for the message again after d, without spending a retry or a
// redelivery. The wait is at least 100 ms and at most ten years; err may be nil.
//
// For an at-least-once consumer the wait is stored and survives a restart. For
// an at-most-once consumer it is spent in memory, and the message is dropped if
// the timeout or Shutdown comes first.
func RetryAfter(d time.Duration, err error) error {
	d = min(max(d, minRetryAfter), maxDuration)
	if err == nil {
		err = fmt.Errorf("the handler asked to retry after %v", d)
	}
	return dispatch.RetryAfter(d, dispatch.NoHold, err)
}

// invalid marks a refusal as ErrInvalid, and leaves its text as it is.
func invalid(err error) error {
	if err == nil {
		return nil
	} else if _, passing := errors.AsType[codecError](err); passing {
		return err
	}
	return invalidError{err}
}

type invalidError struct{ error }

func (e invalidError) Unwrap() []error { return []error{e.error, ErrInvalid} }

var faultKinds = []struct {
	err  error
	kind string
}{
	{ErrFull, "full"}, {ErrTooLarge, "too_large"}, {ErrNoConsumers, "no_consumers"}, {ErrDuplicate, "duplicate"},
	{ErrInvalid, "invalid"}, {ErrClosed, "closed"}, {ErrNotStarted, "not_started"},
	{context.Canceled, "cancelled"}, {context.DeadlineExceeded, "timeout"},
}

// publishFault describes a publish's error to telemetry.
func publishFault(err error) telemetry.Fault {
	if err == nil {
		return telemetry.Fault{}
	}
	for _, f := range faultKinds {
		if errors.Is(err, f.err) {
			return telemetry.Fault{Kind: f.kind, Text: err.Error()}
		}
	}
	return telemetry.Fault{Kind: "_OTHER", Text: err.Error()}
}

func unsupported(feature, capability string) error {
	return fmt.Errorf("msgflux: %s needs a store with the %s capability (see WithStore): %w",
		feature, capability, errors.ErrUnsupported)
}
