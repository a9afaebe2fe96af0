package msgflux

import (
	"context"
	"sync"
	"time"
)

// tasks is a set of goroutines that are stopped together.
type tasks struct {
	ctx    context.Context
	cancel context.CancelFunc
	mu     sync.Mutex // orders start against stop
	wg     sync.WaitGroup
}

func newTasks() *tasks {
	t := new(tasks)
	t.ctx, t.cancel = context.WithCancel(context.Background())
	return t
}

// start runs fn in a goroutine. Once the set is stopped it calls fn directly,
// with a context that has ended, so that fn still cleans up.
func (t *tasks) start(fn func(context.Context)) {
	t.mu.Lock()
	stopped := t.ctx.Err() != nil
	if !stopped {
		t.wg.Go(func() { fn(t.ctx) })
	}
	t.mu.Unlock()
	if stopped {
		fn(t.ctx)
	}
}

// stop cancels the goroutines, and waits for them until ctx ends.
func (t *tasks) stop(ctx context.Context) {
	t.mu.Lock()
	t.cancel()
	t.mu.Unlock()
	await(ctx, t.wg.Wait)
}

// await runs fn and waits for it until ctx ends.
func await(ctx context.Context, fn func()) {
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

// wakeSignal wakes one goroutine. A poke is kept until it is received, and
// several count as one.
type wakeSignal chan struct{}

func newWakeSignal() wakeSignal { return make(wakeSignal, 1) }

func (s wakeSignal) poke() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// wait returns at a poke or after d, and reports false if ctx has ended.
func (s wakeSignal) wait(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-s:
	case <-timer.C:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// until checks cond now and after every poke. It reports false if ctx ends first.
func (s wakeSignal) until(ctx context.Context, cond func() bool) bool {
	for !cond() {
		select {
		case <-s:
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// sleep waits for d, and reports false if ctx has ended.
func sleep(ctx context.Context, d time.Duration) bool { return wakeSignal(nil).wait(ctx, d) }
