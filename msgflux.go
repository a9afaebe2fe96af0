package msgflux

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/probe"
	"github.com/msgflux-go/msgflux/internal/telemetry"
	"github.com/msgflux-go/msgflux/store"
)

// Bus carries messages from publishers to consumers. Make one with [New], add
// consumers with [Register], then call [Bus.Start]. All its methods are safe for
// concurrent use.
type Bus struct {
	registry  *registry
	periodics []periodic
	admission admission
	parts     *parts // set by Start, before it admits any call

	// mu orders Register, Every, Start and the beginning of Shutdown. It is held while
	// they call the parts and build middleware, but never during a call to the store.
	mu          sync.Mutex
	cancelStart context.CancelFunc // set while starting
	stopping    *stopping          // set by the first Shutdown
}

var (
	_ Publisher = (*Bus)(nil)
	_ Scheduler = (*Bus)(nil)
)

// New returns a bus that is not started. It does no I/O and starts no goroutine.
func New(opts ...Option) (*Bus, error) {
	cfg, err := newConfig(opts)
	if err != nil {
		return nil, err
	}
	t, err := telemetry.New(cfg.tracerProvider, cfg.meterProvider, cfg.propagator)
	if err != nil {
		return nil, fmt.Errorf("msgflux: create metrics: %w", err)
	}
	b := &Bus{registry: &registry{cfg: cfg, telemetry: t, byName: map[string]*messageType{}}, admission: admission{emptied: loop.NewSignal()}}
	if cfg.store != nil {
		b.registry.caps = cfg.store.Capabilities()
	}
	if observer, ok := cfg.store.(probe.Observer); ok {
		observer.Attach(probe.Bus{Busy: b.busy, Decode: b.decode})
	}
	return b, nil
}

// configure runs a change that is allowed only before Start.
func (b *Bus) configure(call string, change func() error) error {
	if b == nil {
		return fmt.Errorf("msgflux: %s: the bus is nil", call)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	switch b.admission.phase() {
	case configuring:
		return change()
	case draining, closed:
		return ErrClosed
	}
	return fmt.Errorf("msgflux: %s must be called before Start", call)
}

// Start records this process's at-least-once consumers in the store and begins
// to deliver. Every publish that begins after it has returned, in any process,
// reaches those consumers.
//
// ctx bounds the start-up only; the bus runs until [Bus.Shutdown]. A Start that
// failed leaves nothing running, and may be tried again.
func (b *Bus) Start(ctx context.Context) error {
	if ctx == nil {
		return errNilContext
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if err := b.beginStart(cancel); err != nil {
		return err
	}

	p := assemble(b.registry, b.periodics, &b.admission)
	err := p.prepare(ctx)

	b.mu.Lock()
	defer b.mu.Unlock()
	if b.admission.phase() == closed {
		return ErrClosed
	}
	if err == nil {
		p.stopGauges, err = b.registry.telemetry.Observe(&telemetry.Gauges{Local: p.loads, Store: p.cfg.store, Stored: p.status})
	}
	if err != nil {
		b.admission.set(configuring)
		return fmt.Errorf("msgflux: start: %w", err)
	}
	b.parts = p
	b.admission.set(running)
	p.start()
	return nil
}

func (b *Bus) beginStart(cancel context.CancelFunc) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch b.admission.phase() {
	case configuring:
		b.admission.set(starting)
		b.cancelStart = cancel
		return nil
	case draining, closed:
		return ErrClosed
	}
	return errors.New("msgflux: Start was already called")
}

// stopping is a Shutdown under way, shared by all who call it.
type stopping struct {
	expire context.CancelFunc // called when the context of any caller ends
	done   chan struct{}
	err    error // what was left unfinished; set before done is closed
}

// Shutdown stops the bus without losing what it can finish. It refuses new
// publishes with [ErrClosed], hands durable work that has not started back to the
// store, drains the channels, and lets running handlers finish and publish.
//
// If ctx ends first, Shutdown cancels the handlers, takes at most one more second
// to release the leases of those that return, reports the at-most-once messages
// that are lost, and returns ctx's error. No durable message is lost either way.
//
// nil means that all went well. Every caller gets an error if another's deadline
// cut the drain short, at-most-once messages were dropped, or the outcomes of
// handlers could not be stored, so that their messages will run again.
//
// It is safe at any time and any number of times. It does not close the store.
// Called with a handler's context it cannot wait, and so returns an error after
// setting the shutdown going.
func (b *Bus) Shutdown(ctx context.Context) error {
	if ctx == nil {
		return errNilContext
	}
	s := b.beginShutdown()
	if b.parts != nil && b.parts.engine.handlerBehind(ctx) != nil {
		return errors.New("msgflux: Shutdown has begun, but a handler cannot wait for it")
	}
	select {
	case <-s.done:
		return s.err
	default:
	}
	select {
	case <-s.done:
		return s.err
	case <-ctx.Done():
		s.expire()
		<-s.done
		return ctx.Err()
	}
}

func (b *Bus) beginShutdown() *stopping {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.stopping != nil {
		return b.stopping
	}
	graceful, expire := context.WithCancel(context.Background())
	s := &stopping{expire: expire, done: make(chan struct{})}
	b.stopping = s
	if was := b.admission.phase(); was != running {
		if was == starting {
			b.cancelStart()
		}
		b.admission.set(closed)
		close(s.done)
		return s
	}

	b.parts.stopIntake()
	go func() {
		defer close(s.done)
		defer expire()
		s.err = b.parts.stop(graceful)
	}()
	return s
}

var errNilContext = invalid(errors.New("msgflux: the context is nil"))

// enter admits a call, and returns the job of the handler that is making it, if any.
// After success the caller must call admission.leave.
func (b *Bus) enter(ctx context.Context) (handler *dispatch.Job, err error) {
	switch {
	case b == nil:
		return nil, errors.New("msgflux: the bus is nil")
	case ctx == nil:
		return nil, errNilContext
	}
	// b.parts may be read only once this check has shown that Start has set it.
	if err := b.admission.check(true); err != nil {
		return nil, err
	}
	handler = b.parts.engine.handlerBehind(ctx)
	if err := b.admission.enter(handler != nil); err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		b.admission.leave()
		return nil, fmt.Errorf("msgflux: %w", err)
	}
	return handler, nil
}

// busy tells msgfluxtest whether the bus has work. A publish in a transaction counts
// only once that has committed.
func (b *Bus) busy(horizon time.Duration) bool {
	if b.admission.check(false) != nil {
		return false
	}
	p := b.parts
	// Work moves from each of these to the next, so they are asked in this order.
	busy := p.seeCommits(context.Background()) != nil || !b.admission.empty()
	for _, r := range p.readers {
		busy = busy || r.behind()
	}
	if !busy && p.engine.Idle() {
		p.flushBatches(horizon)
	}
	return busy || p.memory.lingering(horizon) || !p.engine.Idle() || p.memory.lingering(horizon)
}

// decode lets msgfluxtest read a message as a handler would.
func (b *Bus) decode(msg *store.Message, into any) error {
	mt, err := b.registry.typeOf(reflect.TypeOf(into))
	if err != nil {
		return err
	}
	return b.registry.cfg.codecs.unmarshal(context.Background(), mt.Type, msg, into)
}

// phase is where a bus is in its life.
type phase int32

const (
	configuring phase = iota
	starting
	running
	draining // Shutdown has begun, and only handlers are admitted
	closed
)

// admission holds the bus's phase, and admits calls by it. It counts those under
// way, so that Shutdown can wait for them.
type admission struct {
	state   atomic.Int32
	inside  atomic.Int64
	emptied loop.Signal
}

func (a *admission) phase() phase { return phase(a.state.Load()) }
func (a *admission) set(p phase)  { a.state.Store(int32(p)) }
func (a *admission) empty() bool  { return a.inside.Load() == 0 }

// check reports why a caller would be refused now.
func (a *admission) check(fromHandler bool) error {
	switch p := a.phase(); {
	case p == running, p == draining && fromHandler:
		return nil
	case p < running:
		return ErrNotStarted
	}
	return ErrClosed
}

func (a *admission) enter(fromHandler bool) error {
	if err := a.check(fromHandler); err != nil {
		return err
	}
	// Checking again after counting means that whoever stops admitting and then
	// finds nobody inside has missed nobody.
	a.inside.Add(1)
	err := a.check(fromHandler)
	if err != nil {
		a.leave()
	}
	return err
}

func (a *admission) leave() {
	if a.inside.Add(-1) == 0 && a.phase() != running {
		a.emptied.Poke()
	}
}
