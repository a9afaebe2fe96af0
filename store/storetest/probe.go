package storetest

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// No case depends on how fast the machine is: what must not happen yet is an
// hour away, and what must happen is polled for.
const (
	long     = time.Hour             // a lease or delay that never runs out in a case
	brief    = 2 * time.Millisecond  // one that soon does
	grace    = 40 * time.Millisecond // a head start for a call that is allowed to block
	patience = time.Minute           // for a whole case
)

// probe is one case's hold on its store. Its methods stop the case at the first
// breach, from whichever of the case's goroutines they are called.
type probe struct {
	t       *testing.T
	harness Harness
	rule    rule
	store   store.Store
	caps    store.Capabilities

	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup
	failed atomic.Bool
	tokens atomic.Int64
	// expired is the sum of ClaimResult.Expired over the case's claims.
	expired atomic.Int64
	// overlaps is set once the case has made calls that may overlap others.
	overlaps atomic.Bool

	mu  sync.Mutex
	txs []*openTx
}

// stop unwinds a goroutine of a case that has failed.
type stop struct{}

func newProbe(t *testing.T, h Harness, r rule, s store.Store) *probe {
	p := &probe{t: t, harness: h, rule: r, store: s, caps: s.Capabilities()}
	p.tokens.Store(1 << 62) // tokens use all 64 bits
	return p
}

// perform runs a check, and then ends all that the check has started.
func (p *probe) perform(check func(*probe)) {
	p.ctx, p.cancel = context.WithTimeout(p.t.Context(), patience)
	defer func() {
		p.cancel()
		p.rollBackAll() // first, since a task may be waiting on one
		p.tasks.Wait()
		p.rollBackAll()
	}()
	guard(func() { check(p) })
}

func guard(fn func()) {
	defer func() {
		if r := recover(); r != nil && r != (stop{}) {
			panic(r)
		}
	}()
	fn()
}

// failf reports the case's first breach, and stops it.
func (p *probe) failf(format string, args ...any) {
	p.t.Helper()
	if !p.failed.Swap(true) {
		p.t.Errorf("\nrule: %s\n but: %s", p.rule.text, fmt.Sprintf(format, args...))
		p.cancel()
	}
	panic(stop{})
}

func (p *probe) require(ok bool, format string, args ...any) {
	p.t.Helper()
	if !ok {
		p.failf(format, args...)
	}
}

func (p *probe) noError(what string, err error) {
	p.t.Helper()
	p.require(err == nil, "%s returned an error: %v", what, err)
}

func same[T comparable](p *probe, what string, got, want T) {
	p.t.Helper()
	p.require(got == want, "%s is %+v, want %+v", what, got, want)
}

func sameList[T comparable](p *probe, what string, got []T, want ...T) {
	p.t.Helper()
	p.require(slices.Equal(got, want), "%s is %s, want %s", what, show(got), show(want))
}

// sameSet is sameList in any order. Repeats count.
func sameSet[T comparable](p *probe, what string, got []T, want ...T) {
	p.t.Helper()
	missing, extra := without(want, got), without(got, want)
	p.require(len(missing)+len(extra) == 0, "%s: missing %s, unexpected %s", what, show(missing), show(extra))
}

// without returns list less one occurrence of each of drop.
func without[T comparable](list, drop []T) []T {
	left := map[T]int{}
	for _, v := range drop {
		left[v]++
	}
	return slices.DeleteFunc(slices.Clone(list), func(v T) bool {
		left[v]--
		return left[v] >= 0
	})
}

func show[T any](list []T) string {
	const most = 12
	verb := "%+v"
	if reflect.TypeFor[T]().Kind() == reflect.String {
		verb = "%q"
	}
	if len(list) > most {
		return fmt.Sprintf(verb+" and %d more", list[:most], len(list)-most)
	}
	return fmt.Sprintf(verb, list)
}

func each[From, To any](list []From, fn func(From) To) []To {
	out := make([]To, len(list))
	for i, v := range list {
		out[i] = fn(v)
	}
	return out
}

// eventually polls until done reports true.
func (p *probe) eventually(what string, done func() bool) {
	p.t.Helper()
	// Giving up before the context ends names what was awaited, not the last call.
	deadline, _ := p.ctx.Deadline()
	for pause := brief; !done(); pause = min(2*pause, grace) {
		p.require(p.ctx.Err() == nil && time.Until(deadline) > time.Second, "gave up waiting for %s", what)
		time.Sleep(pause)
	}
}

// outlast lets anything brief run out. It is for where time itself is the event,
// because asking the store would change what the case is about.
func outlast() { time.Sleep(5 * brief) }

// task is a goroutine of a case.
type task struct {
	p    *probe
	done chan struct{}
}

func (p *probe) start(fn func()) task {
	done := make(chan struct{})
	p.tasks.Go(func() {
		defer close(done)
		guard(fn)
	})
	return task{p, done}
}

// startRival starts fn, which may block on an open transaction, and returns when
// it has either ended or had time to get that far.
func (p *probe) startRival(fn func()) task {
	p.overlaps.Store(true)
	rival := p.start(fn)
	select {
	case <-rival.done:
	case <-time.After(grace):
	}
	return rival
}

func (k task) ended() bool {
	select {
	case <-k.done:
		return true
	default:
		return false
	}
}

func (k task) wait() {
	k.p.t.Helper()
	select {
	case <-k.done:
	case <-k.p.ctx.Done():
		k.p.failf("a call had not returned after %v", patience)
	}
	if k.p.failed.Load() {
		panic(stop{})
	}
}

// together runs fn(0) to fn(n-1) at once, and waits for them.
func (p *probe) together(n int, fn func(i int)) {
	p.t.Helper()
	p.overlaps.Store(true)
	gate := make(chan struct{})
	tasks := make([]task, n)
	for i := range tasks {
		tasks[i] = p.start(func() {
			<-gate
			fn(i)
		})
	}
	close(gate)
	for _, k := range tasks {
		k.wait()
	}
}

// need returns a capability, or skips the case if the store lacks it.
func need[Capability comparable](p *probe, c Capability) Capability {
	p.t.Helper()
	var none Capability
	if c == none {
		p.t.Skipf("the store has no %s", reflect.TypeFor[Capability]().Name())
	}
	return c
}
