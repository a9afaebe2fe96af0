package storetest

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// A cut is one call whose context may end while it runs.
//
// The call is made on one instance of the store. The probe, which prepares it and
// looks at what it left, has another if the harness can open one. A call that
// returned an error may take effect at any later time, as when the server is still
// working on it, so each cut has names of its own and its checks allow for that.
type cut struct {
	*probe
	name    string // for ids, consumers and the like
	subject store.Store
	parts   store.Capabilities // the subject's
	// context is called at the last moment, so that a deadline falls inside the call.
	context func() (context.Context, context.CancelFunc)
	took    time.Duration
}

// cutRule makes a case that runs try many times, and ends the context of its call
// at another moment each time. Every case starts with billing subscribed.
func cutRule(method, promise string, try func(*cut)) rule {
	text := fmt.Sprintf("Whenever the context of %s ends, the call returns, and the store goes on working for every process. %s", method, promise)
	return rule{method, text, func(p *probe) {
		next := p.cuts()
		run := func(newContext func() (context.Context, context.CancelFunc)) time.Duration {
			c := next(newContext)
			try(c)
			return c.took
		}

		// First the context ends at each point where the store or its driver looks at it.
		var whole time.Duration
		for looks, blown := int64(0), true; blown && looks < 1000; looks += 1 + looks/16*looks/4 {
			var seen atomic.Int64
			whole = run(func() (context.Context, context.CancelFunc) {
				return newFuse(p.ctx, func() bool { return seen.Add(1) > looks })
			})
			blown = seen.Load() > looks
		}

		// Then it ends in between, at times spread over the length of a whole call.
		moments := time.Duration(12)
		if testing.Short() {
			moments = 3
		}
		for i := range moments {
			run(func() (context.Context, context.CancelFunc) { return context.WithTimeout(p.ctx, whole*(i+1)/moments) })
		}
	}}
}

// cuts opens the instance whose calls are cut, and returns a function that makes
// one cut after another.
func (p *probe) cuts() func(newContext func() (context.Context, context.CancelFunc)) *cut {
	p.t.Helper()
	p.subscribe(billing)
	p.subscribe(witness, witness)
	subject := p.store
	if p.harness.Another != nil {
		subject = p.harness.Another(p.t, p.store)
	}
	made := 0
	return func(newContext func() (context.Context, context.CancelFunc)) *cut {
		made++
		return &cut{probe: p, name: fmt.Sprint("cut", made), subject: subject, parts: subject.Capabilities(), context: newContext}
	}
}

// cutAtRarePoints repeats a cheap write, and ends its context whenever that is
// looked at from a new place. Some places come up only once in hundreds of calls:
// SQLite, for one, looks after every so many instructions of a statement.
func cutAtRarePoints(p *probe) {
	var places sync.Map
	isNew := func() bool {
		var stack [48]uintptr
		runtime.Callers(0, stack[:])
		_, known := places.LoadOrStore(stack, true)
		return !known
	}
	next := p.cuts()
	p.put(msg("m"))
	d := p.takeOne(billing, "m")
	p.complete(d)
	for range 1000 {
		c := next(func() (context.Context, context.CancelFunc) { return newFuse(p.ctx, isNew) })
		if !c.doAlone(with(c.subject.Settle, store.SettleRequest{Outcomes: []store.Outcome{outcome(d, store.Release)}})) {
			c.stillWorks()
		}
	}
	p.nothingFor(billing)
}

// witness is the consumer, and the type, of the writes that show a store to be working.
const witness = "witness"

// do makes the call, requires the store to work afterwards, and reports whether
// the call returned nil.
func (c *cut) do(method func(context.Context) error) bool {
	c.t.Helper()
	ok := c.doAlone(method)
	c.stillWorks()
	return ok
}

// doAlone is do for a call in a transaction, which has to end before others can write.
func (c *cut) doAlone(method func(context.Context) error) bool {
	c.t.Helper()
	c.overlaps.Store(true) // the server may go on with a call that was cut short
	var err error
	c.start(func() {
		ctx, cancel := c.context()
		defer cancel()
		start := time.Now()
		err = method(ctx)
		c.took = time.Since(start)
	}).wait()
	return err == nil
}

// stillWorks requires that both instances can write, and that each sees what the other wrote.
func (c *cut) stillWorks() {
	c.t.Helper()
	theirs, own := typed(c.name+" from the other", witness), typed(c.name+" from the same", witness)
	c.put(theirs)
	res := call(c.probe, c.subject.Insert, store.InsertRequest{Messages: []store.Message{theirs, own}})
	sameList(c.probe, "the statuses of the next insert", statuses(res.Placements), duplicate, stored)
	sameList(c.probe, "the status of its repeat", statuses(c.insert(own).Placements), duplicate)
}

// with binds a method to its request, and drops the result.
func with[Request, Result any](method func(context.Context, Request) (Result, error), req Request) func(context.Context) error {
	return func(ctx context.Context) error {
		_, err := method(ctx, req)
		return err
	}
}

// messages returns a few messages that no other cut has.
func (c *cut) messages() []store.Message {
	msgs := batch(c.name+"-", 3)
	msgs[1].Type = shipped
	return msgs
}

// leasedMessages inserts the cut's messages and leases them for billing.
func (c *cut) leasedMessages() []store.Delivery {
	c.t.Helper()
	c.put(c.messages()...)
	return c.await(long, billing, ids(c.messages())...)
}

// deliveredOnce requires that billing gets the cut's messages and nothing else, and completes them.
func (c *cut) deliveredOnce() {
	c.t.Helper()
	c.complete(c.await(long, billing, ids(c.messages())...)...)
	c.nothingFor(billing)
}

// fuse is a context that ends as it is looked at, so that a call is cut short
// midway however fast the machine is.
type fuse struct {
	context.Context
	blow context.CancelFunc
	now  func() bool // asked at each look
}

func newFuse(parent context.Context, now func() bool) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(parent)
	return &fuse{ctx, cancel, now}, cancel
}

func (f *fuse) look() {
	if f.Context.Err() == nil && f.now() {
		f.blow()
	}
}

func (f *fuse) Done() <-chan struct{} {
	f.look()
	return f.Context.Done()
}

func (f *fuse) Err() error {
	f.look()
	return f.Context.Err()
}
