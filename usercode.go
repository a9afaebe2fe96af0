package msgflux

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"
)

// callbackTimeout bounds a drop handler and the build function of Every.
const callbackTimeout = 5 * time.Second

var errGoexit = errors.New("it called runtime.Goexit")

// panicError is a panic in user code. The stack is kept out of its text, so
// that like panics have like dead letters.
type panicError struct {
	value string
	stack []byte
}

func (e *panicError) Error() string { return "panic: " + e.value }

// protect calls user code and turns its panic into an error.
func protect(fn func() error) (err error) {
	defer func() {
		if v := recover(); v != nil {
			err = &panicError{value: describe(v), stack: debug.Stack()}
		}
	}()
	return fn()
}

// describe formats a panic's value, whose own methods may panic in turn.
func describe[T any](v T) (s string) {
	defer func() {
		if recover() != nil {
			s = fmt.Sprintf("a value of type %T", v)
		}
	}()
	return fmt.Sprint(v)
}

// isolate is protect for callbacks that run on the bus's goroutines, which must
// also survive one that exits its goroutine or never returns.
func isolate(ctx context.Context, fn func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, callbackTimeout)
	defer cancel()
	done := make(chan error, 1)
	go func() {
		err := errGoexit
		defer func() { done <- err }()
		err = protect(func() error { return fn(ctx) })
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return fmt.Errorf("it did not return in time (the limit is %v): %w", callbackTimeout, ctx.Err())
	}
}
