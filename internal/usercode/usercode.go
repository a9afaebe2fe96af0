// Package usercode calls the application's functions so that their failures stay
// theirs: a panic becomes an error, and the caller's goroutine goes on.
package usercode

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"
)

// callbackTimeout bounds a drop handler and the build function of Every.
const callbackTimeout = 5 * time.Second

// ErrGoexit stands for a function that ended its goroutine.
var ErrGoexit = errors.New("it called runtime.Goexit")

// PanicError is a panic in user code. The stack is kept out of its text, so
// that like panics have like dead letters.
type PanicError struct {
	value string
	Stack []byte
}

func (e *PanicError) Error() string { return "panic: " + e.value }

// Protect calls user code and turns its panic into an error.
func Protect(fn func() error) (err error) {
	defer func() {
		if v := recover(); v != nil {
			err = &PanicError{value: describe(v), Stack: debug.Stack()}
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

// Isolate is Protect for callbacks that run on the bus's goroutines, which must
// also survive one that exits its goroutine or never returns.
func Isolate(ctx context.Context, fn func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, callbackTimeout)
	defer cancel()
	done := make(chan error, 1)
	go func() {
		err := ErrGoexit
		defer func() { done <- err }()
		err = Protect(func() error { return fn(ctx) })
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return fmt.Errorf("it did not return in time (the limit is %v): %w", callbackTimeout, ctx.Err())
	}
}
