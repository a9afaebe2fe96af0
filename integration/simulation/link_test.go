package simulation

import (
	"context"
	"errors"
	"sync"
	"time"
)

// harm is what a fault does to a store call.
type harm int

const (
	failBefore  harm = iota // it fails and has no effect
	failAfter               // it takes effect, and the reply is lost
	stallBefore             // it hangs, and takes effect if its caller is still waiting
	stallAfter              // it takes effect, and the reply hangs
	landLate                // it fails, and takes effect afterwards, like a delayed packet
	crashBefore
	crashAfter
	harms
)

func (h harm) String() string {
	return [...]string{"fail before", "fail after", "stall before", "stall after", "land late", "crash before", "crash after"}[h]
}

// fault harms the nth call of a method, counted over all buses, and for as long
// as it lasts every other call of the bus that made it.
type fault struct {
	method string
	nth    int
	harm   harm
	lasts  time.Duration
}

var (
	errInjected = errors.New("injected fault")
	errCrashed  = errors.New("the process is dead")
)

// injector decides which calls are harmed.
type injector struct {
	mu     sync.Mutex
	faults []fault
	calls  map[string]int
}

// strikes counts a call, and returns the fault that it sets off, if any.
func (in *injector) strikes(method string) (fault, bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.calls[method]++
	in.calls[""]++
	for _, f := range in.faults {
		if (f.method == method || f.method == "") && in.calls[f.method] == f.nth {
			return f, true
		}
	}
	return fault{}, false
}

func (in *injector) disarm() {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.faults = nil
}

// link is one bus's connection to the store.
type link struct {
	node *node

	mu    sync.Mutex
	harm  harm
	until time.Time
}

// condition returns the harm that a call suffers, and for how much longer.
func (l *link) condition(method string) (h harm, left time.Duration, harmed bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	w := l.node.world
	f, struck := w.injector.strikes(method)
	if struck {
		w.injected("%s: %v in %s, for %v", l.node.name, f.harm, method, f.lasts)
		l.node.harmed.Store(true)
		l.harm, l.until = f.harm, time.Now().Add(f.lasts)
	}
	left = time.Until(l.until)
	return l.harm, left, struck || left > 0
}

// call passes one store call over the link.
func call[T any](ctx context.Context, l *link, method string, do func(context.Context) (T, error)) (T, error) {
	var none T
	n := l.node
	if n.crashed() {
		n.harmed.Store(true)
		return none, errCrashed
	}
	h, left, harmed := l.condition(method)
	if !harmed {
		return do(ctx)
	}
	switch h {
	case stallBefore:
		if err := n.pause(ctx, left); err != nil {
			return none, err
		}
		return do(ctx)
	case stallAfter:
		res, err := do(ctx)
		if err := n.pause(ctx, left); err != nil {
			return none, err
		}
		return res, err
	case landLate:
		go func() {
			time.Sleep(left + 100*time.Millisecond)
			_, _ = do(context.Background())
		}()
	case failAfter, crashAfter:
		_, _ = do(ctx)
	}
	if h == crashBefore || h == crashAfter {
		n.crash()
	}
	return none, errInjected
}

// send is call for a method that takes one argument.
func send[A, T any](ctx context.Context, l *link, method string, do func(context.Context, A) (T, error), arg A) (T, error) {
	return call(ctx, l, method, func(ctx context.Context) (T, error) { return do(ctx, arg) })
}

// tell is send for a method that returns only an error.
func tell[A any](ctx context.Context, l *link, method string, do func(context.Context, A) error, arg A) error {
	_, err := call(ctx, l, method, func(ctx context.Context) (struct{}, error) { return struct{}{}, do(ctx, arg) })
	return err
}
