// Package loop has what background loops are made of: groups of goroutines that
// stop together, signals that wake them, and the pacing of calls to a failing store.
//
// Every wait here ends with its context. Nothing calls back while it holds a lock,
// except that an [Outage] logs under its own.
package loop

import (
	"context"
	"math"
	"sync"
	"time"
)

// Forever is a wait that only a poke or a context ends.
const Forever = time.Duration(math.MaxInt64)

// Group is a set of goroutines that are stopped together.
type Group struct {
	ctx    context.Context
	cancel context.CancelFunc
	mu     sync.Mutex // orders Go against Stop
	wg     sync.WaitGroup
}

// NewGroup returns an empty group.
func NewGroup() *Group {
	g := new(Group)
	g.ctx, g.cancel = context.WithCancel(context.Background())
	return g
}

// Go runs fn in a goroutine. Once the group is stopped it calls fn directly,
// with a context that has ended, so that fn still cleans up.
func (g *Group) Go(fn func(context.Context)) {
	g.mu.Lock()
	stopped := g.ctx.Err() != nil
	if !stopped {
		g.wg.Go(func() { fn(g.ctx) })
	}
	g.mu.Unlock()
	if stopped {
		fn(g.ctx)
	}
}

// Context ends when the group is cancelled or stopped.
func (g *Group) Context() context.Context { return g.ctx }

// Cancel tells the goroutines to end, and does not wait for them.
func (g *Group) Cancel() { g.cancel() }

// Stop cancels the goroutines, and waits for them until ctx ends.
func (g *Group) Stop(ctx context.Context) {
	g.mu.Lock()
	g.cancel()
	g.mu.Unlock()
	Await(ctx, g.wg.Wait)
}

// Await runs fn and waits for it until ctx ends.
func Await(ctx context.Context, fn func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		fn()
	}()
	select {
	case <-done:
	case <-ctx.Done():
	}
}

// Signal wakes one goroutine. A poke is kept until it is received, and
// several count as one.
type Signal chan struct{}

// NewSignal returns a signal that has not been poked.
func NewSignal() Signal { return make(Signal, 1) }

// Poke never blocks.
func (s Signal) Poke() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Wait returns at a poke or after d, and reports false if ctx has ended.
func (s Signal) Wait(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-s:
	case <-timer.C:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Until checks cond now and after every poke. It reports false if ctx ends first.
func (s Signal) Until(ctx context.Context, cond func() bool) bool {
	for !cond() {
		select {
		case <-s:
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// Sleep waits for d, and reports false if ctx has ended.
func Sleep(ctx context.Context, d time.Duration) bool { return Signal(nil).Wait(ctx, d) }

// Outlast returns a context that ends d after ctx does.
func Outlast(ctx context.Context, d time.Duration) (context.Context, func()) {
	later, cancel := context.WithCancel(context.Background())
	stop := context.AfterFunc(ctx, func() { Sleep(later, d); cancel() })
	return later, func() { stop(); cancel() }
}
