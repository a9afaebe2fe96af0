// Package starve keeps a starved machine from failing a test that rests on a real
// lease of a second or two.
//
// When the machine stands still for a good part of a lease, the lease can lapse
// with no fault in the code, and nothing that the test then sees can be held against
// it. [Retry] watches for such stalls. It discards a failed attempt only if there was
// one, and then runs the whole test again with leases twice as long. A test passes
// only by an attempt in which every assertion held.
package starve

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"
)

const (
	// tolerance is the longest stall that a lease of one second is sure to survive.
	tolerance = 200 * time.Millisecond
	// maxScale is the factor on the leases of the last attempt, whose failure stands.
	maxScale = 16
)

// Retry runs test, and runs it again if it failed while the machine stalled. The
// test takes its leases from [Lease], and sets up everything that it needs itself.
func Retry(t testing.TB, test func(t testing.TB)) {
	t.Helper()
	retry(t, test, watch)
}

func retry(t testing.TB, test func(t testing.TB), watch func(testing.TB) (longestStall func() time.Duration)) {
	t.Helper()
	for scale := time.Duration(1); ; scale *= 2 {
		a, longestStall := &attempt{TB: t, scale: scale}, watch(t)
		a.run(test)
		stall := longestStall()
		switch {
		case !a.Failed():
			if t.Skipped() {
				t.SkipNow() // the attempt's own call ended only its goroutine
			}
			return
		case stall <= scale*tolerance || scale == maxScale || t.Failed():
			t.Errorf("the failures above stand; the machine's longest stall was %v", stall)
			return
		}
		t.Logf("the machine stalled for %v, so the failures above are void and the test runs again with longer leases", stall)
	}
}

// Lease returns d, made longer for each attempt of t that was starved.
func Lease(t testing.TB, d time.Duration) time.Duration {
	if a, ok := t.(*attempt); ok {
		return a.scale * d
	}
	return d
}

// Final returns the test behind an attempt, for failures that no stall can excuse.
func Final(t testing.TB) testing.TB {
	if a, ok := t.(*attempt); ok {
		return a.TB
	}
	return t
}

// attempt is one run of a test. It keeps its failures and its cleanups to itself.
type attempt struct {
	testing.TB
	scale time.Duration
	ctx   context.Context

	mu       sync.Mutex
	failed   bool
	cleanups []func()
}

func (a *attempt) run(test func(testing.TB)) {
	ctx, cancel := context.WithCancel(a.TB.Context())
	a.ctx = ctx
	isolated(func() { test(a) })
	cancel()
	a.mu.Lock()
	cleanups := a.cleanups
	a.mu.Unlock()
	for _, cleanup := range slices.Backward(cleanups) {
		isolated(cleanup)
	}
}

// isolated runs fn on a goroutine of its own, which FailNow may end.
func isolated(fn func()) {
	var running sync.WaitGroup
	running.Go(fn)
	running.Wait()
}

func (a *attempt) Context() context.Context { return a.ctx }

func (a *attempt) Cleanup(fn func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.cleanups = append(a.cleanups, fn)
}

func (a *attempt) Failed() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.failed
}

// record logs a failure, and marks the attempt.
func (a *attempt) record(text string) {
	a.Helper()
	a.Log("failure: " + text)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.failed = true
}

func (a *attempt) Fail()             { a.Helper(); a.record("failed") }
func (a *attempt) Error(args ...any) { a.Helper(); a.record(fmt.Sprint(args...)) }
func (a *attempt) Errorf(format string, args ...any) {
	a.Helper()
	a.record(fmt.Sprintf(format, args...))
}
func (a *attempt) FailNow()          { a.Helper(); a.Fail(); runtime.Goexit() }
func (a *attempt) Fatal(args ...any) { a.Helper(); a.Error(args...); runtime.Goexit() }
func (a *attempt) Fatalf(format string, args ...any) {
	a.Helper()
	a.Errorf(format, args...)
	runtime.Goexit()
}
