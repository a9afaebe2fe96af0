package msgflux

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/msgflux-go/msgflux/internal/probe"
	"github.com/msgflux-go/msgflux/internal/telemetry"
)

// Bus carries messages from publishers to consumers. Make one with [New], add
// consumers with [Register], then call [Bus.Start]. All its methods are safe for
// concurrent use.
type Bus struct {
	cfg       *config
	telemetry *telemetry.Telemetry
	registry  *registry
	periodics []periodic
	gate      gate

	// Start sets these before it opens the gate.
	engine     *engine
	lanes      []*lane
	publisher  *publisher
	scheduler  *scheduler
	durable    *durable // nil without a store
	stopGauges func() error

	mu          sync.Mutex
	phase       phase
	cancelStart context.CancelFunc // set while starting
	stopping    *stopping          // set by the first Shutdown
}

type phase int

const (
	configuring phase = iota
	starting
	running
	closed
)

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
	b := &Bus{
		cfg: cfg, telemetry: t, gate: gate{emptied: newWakeSignal()},
		registry: &registry{cfg: cfg, telemetry: t, byName: map[string]*messageType{}},
	}
	if cfg.store != nil {
		b.registry.caps = cfg.store.Capabilities()
	}
	if observer, ok := cfg.store.(probe.Observer); ok {
		observer.Attach(b.busy)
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
	switch b.phase {
	case configuring:
		return change()
	case closed:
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

	b.assemble()
	err := ctx.Err()
	if err == nil && b.durable != nil {
		err = b.durable.prepare(ctx)
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	if b.phase == closed {
		return ErrClosed
	}
	if err == nil {
		b.stopGauges, err = b.telemetry.Observe(&telemetry.Gauges{Local: b.loads, Store: b.cfg.store, Stored: b.durable.status})
	}
	if err != nil {
		b.phase = configuring
		return fmt.Errorf("msgflux: start: %w", err)
	}
	b.phase = running
	b.gate.set(gateOpen)
	if b.durable != nil {
		b.durable.start()
	}
	return nil
}

func (b *Bus) beginStart(cancel context.CancelFunc) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch b.phase {
	case configuring:
		b.phase, b.cancelStart = starting, cancel
		return nil
	case closed:
		return ErrClosed
	}
	return errors.New("msgflux: Start was already called")
}

// assemble makes the parts and connects them. It starts nothing.
func (b *Bus) assemble() {
	cfg, consumers := b.cfg, b.registry.consumers
	observer, _ := cfg.store.(probe.Observer)
	b.engine = newEngine(cfg.parallelism, cfg.logger)
	memory := &memorySource{engine: b.engine, drops: newDropReporter(cfg.logger, observer)}
	b.publisher = &publisher{
		encoder: &encoder{registry: b.registry, maxPayload: cfg.maxPayload, compressAbove: cfg.compressAbove},
		memory:  memory, mixed: b.telemetry.Sender("send", ""), observer: observer,
	}
	b.scheduler = &scheduler{caps: b.registry.caps, awaitStore: b.publisher.awaitStore}

	share := cfg.parallelism
	if len(consumers) > 1 {
		share -= cfg.parallelism / 4
	}
	b.lanes = nil
	for _, c := range consumers {
		c.lane = &lane{engine: b.engine, limit: min(cmp.Or(c.concurrency, share), cfg.parallelism), rate: newRateGate(c.rate, c.burst)}
		b.lanes = append(b.lanes, c.lane)
		if c.semantics == AtMostOnce {
			c.channel = memory.addChannel(c, cfg.capacity)
			c.lane.source = c.channel
		}
	}
	for _, mt := range b.registry.byName {
		mt.room = nil
		for _, r := range mt.memory {
			if r.consumer.whenFull == Wait {
				mt.room = append(mt.room, need{r.consumer.channel, 1})
			}
		}
	}
	if cfg.store != nil {
		b.durable = newDurable(b)
	}
}

var errNilContext = invalid(errors.New("msgflux: the context is nil"))

// enter passes the gate, and returns the job of the handler that is calling, if
// any. After success the caller must leave the gate.
func (b *Bus) enter(ctx context.Context) (caller *job, err error) {
	switch {
	case b == nil:
		return nil, errors.New("msgflux: the bus is nil")
	case ctx == nil:
		return nil, errNilContext
	}
	caller = b.handlerBehind(ctx)
	if err := b.gate.enter(caller != nil); err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		b.gate.leave()
		return nil, fmt.Errorf("msgflux: %w", err)
	}
	return caller, nil
}

// handlerBehind returns the job of this bus whose running handler ctx comes from.
func (b *Bus) handlerBehind(ctx context.Context) *job {
	if j := jobFromContext(ctx); j != nil && j.calling.Load() && j.route.consumer.registry == b.registry {
		return j
	}
	return nil
}

func (b *Bus) loads() (loads []telemetry.Load) {
	for _, c := range b.registry.consumers {
		load := telemetry.Load{Consumer: c.name, InFlight: int(c.lane.running.Load()), Abandoned: int(c.lane.abandoned.Load())}
		if c.channel != nil {
			load.Depth, load.HasChannel = c.channel.depth(), true
		}
		loads = append(loads, load)
	}
	return loads
}

// busy is what msgfluxtest waits on.
func (b *Bus) busy() bool {
	if b.gate.check(false) != nil {
		return false
	}
	// A transaction that has committed is work; one that is still open is not.
	if watcher := b.publisher.transactions; watcher != nil && within(context.Background(), storeTimeout, watcher.look) != nil {
		return true
	}
	return !b.gate.empty() || !b.engine.idle()
}
