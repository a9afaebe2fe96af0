// Package admin looks into a msgflux store and repairs it: which consumer is
// in trouble, what became of one message, what is dead and why.
//
// A [Client] needs the store alone, with no running bus and none of the message
// types. The msgflux command and package dashboard are built on it.
//
// Every method blocks until the store has answered, and gives up on any one
// store call after 30 seconds. A Client is safe for concurrent use, also beside
// other processes. Text that comes back is as it was stored: escape it for
// wherever it is shown.
package admin

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/msgflux-go/msgflux/store"
)

// The errors of a [Client] wrap one of these or a [StoreError]. If the store lacks a
// capability that a method needs, its error wraps [errors.ErrUnsupported].
var (
	// ErrInvalid marks an argument that no store could accept.
	ErrInvalid = errors.New("admin: invalid request")
	// ErrNotFound marks a consumer, type, message, group or schedule that the
	// store does not hold.
	ErrNotFound = errors.New("admin: not found")
	// ErrServed marks a subscription that a live process still serves.
	ErrServed = errors.New("admin: still served")
	// ErrWrongState marks a message to which an action does not apply, such as
	// one whose deliveries have ended. The error says where each of them stands.
	ErrWrongState = errors.New("admin: nothing to do")
)

// StoreError is the error of a store call that failed or was given up.
type StoreError struct {
	// Doing is what the call was for, as in "list consumers".
	Doing string
	Err   error
}

func (e StoreError) Error() string { return "admin: " + e.Doing + ": " + e.Err.Error() }

func (e StoreError) Unwrap() error { return e.Err }

const callTimeout = 30 * time.Second

// Client operates one store.
type Client struct {
	store store.Store
	admin store.Admin
	// Any of these may be nil.
	scheduler store.Scheduler
	wakeups   store.Wakeups
	holds     store.Holds
	history   store.History
	inspector store.Inspector
	operator  store.Operator

	looks *looks
}

// New returns a client for st, which it never closes. It does no I/O. If st
// lacks the [store.Admin] capability, the error wraps [errors.ErrUnsupported].
func New(st store.Store) (*Client, error) {
	if st == nil {
		return nil, fmt.Errorf("%w: the store is nil", ErrInvalid)
	}
	caps := st.Capabilities()
	if caps.Admin == nil {
		return nil, fmt.Errorf("admin: %T lacks the Admin capability: %w", st, errors.ErrUnsupported)
	}
	return &Client{
		store: st, admin: caps.Admin, scheduler: caps.Scheduler, wakeups: caps.Wakeups, holds: caps.Holds,
		history: caps.History, inspector: caps.Inspector, operator: caps.Operator, looks: new(looks),
	}, nil
}

func lacks(capability string) error {
	return fmt.Errorf("admin: the store lacks the %s capability: %w", capability, errors.ErrUnsupported)
}

// call makes one store call under the time limit, and says in its error what
// was being done.
func call[Req, Res any](ctx context.Context, doing string, method func(context.Context, Req) (Res, error), req Req) (res Res, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	// Work that was stopped between two batches must not leave the next one in doubt.
	if err = ctx.Err(); err == nil {
		res, err = method(ctx, req)
	}
	if err != nil {
		return res, StoreError{doing, err}
	}
	return res, nil
}

// read is call, for a method that takes no request.
func read[Res any](ctx context.Context, doing string, method func(context.Context) (Res, error)) (Res, error) {
	return call(ctx, doing, func(ctx context.Context, _ struct{}) (Res, error) { return method(ctx) }, struct{}{})
}

// wake spares the consumers the wait for their next poll. The change is stored
// and they will find it anyway, so a failure here is not the caller's.
func (c *Client) wake(ctx context.Context, consumers ...string) {
	if c.wakeups == nil || len(consumers) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_ = c.wakeups.Notify(ctx, consumers)
}

// checkText refuses what no store holds and some cannot even search for.
func checkText(what, text string, maxBytes int) error {
	switch {
	case len(text) > maxBytes:
		return fmt.Errorf("%w: the %s has %d bytes, and none is longer than %d", ErrInvalid, what, len(text), maxBytes)
	case !utf8.ValidString(text) || strings.ContainsRune(text, 0):
		return fmt.Errorf("%w: the %s must be UTF-8 without NUL", ErrInvalid, what)
	}
	return nil
}

func checkName(what, name string) error {
	return checkText(what, name, store.MaxNameBytes)
}

func requireName(what, name string) error {
	if name == "" {
		return fmt.Errorf("%w: the %s is empty", ErrInvalid, what)
	}
	return checkName(what, name)
}

// checkSpan checks two bounds in time, of which either may be zero.
func checkSpan(since, until time.Time) error {
	switch {
	case !storable(since) || !storable(until):
		return fmt.Errorf("%w: times must be within the years 1 to 9999", ErrInvalid)
	case !until.IsZero() && !since.Before(until):
		return fmt.Errorf("%w: since (%s) must be before until (%s)", ErrInvalid,
			since.UTC().Format(time.RFC3339), until.UTC().Format(time.RFC3339))
	}
	return nil
}
