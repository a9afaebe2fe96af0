package msgflux

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/prefetch"
	"github.com/msgflux-go/msgflux/internal/probe"
	"github.com/msgflux-go/msgflux/internal/subcache"
	"github.com/msgflux-go/msgflux/internal/telemetry"
	"github.com/msgflux-go/msgflux/internal/txwatch"
	"github.com/msgflux-go/msgflux/store"
)

// This file makes a bus's parts, starts their goroutines and stops them. Apart from
// the engine's workers, every lasting goroutine belongs to one of three groups here.

// Past its deadline Shutdown takes at most one more second: first for cancelled
// handlers to return, then for their leases to be released, then for the loops.
const (
	handlerExitWait = 550 * time.Millisecond
	lastWritesWait  = 850 * time.Millisecond // counted from the deadline too
	loopExitWait    = 100 * time.Millisecond
)

// parts is a bus that has been assembled.
type parts struct {
	cfg       *config
	admission *admission
	engine    *engine
	memory    *memorySource
	publisher *publisher
	scheduler *scheduler
	stored    *storeParts // nil without a store
}

// storeParts is the parts that talk to the store.
type storeParts struct {
	caps          store.Capabilities
	health        *health
	subscriptions *subcache.Cache
	buffer        *durableBuffer
	doubts        *doubts
	source        *pollingSource
	membership    *membership
	purger        *purger
	tickers       []*ticker
	// These are nil if the store lacks the capability.
	promoter     *promoter
	transactions *txwatch.Watcher

	intake   *loop.Group // brings new work in; cancelled when Shutdown begins
	claims   *loop.Group // cancelled with intake, but sees its last claims through
	services *loop.Group // sees work through; stopped last
}

// assemble makes the parts and connects them. It starts nothing.
func assemble(r *registry, periodics []periodic, a *admission) *parts {
	cfg := r.cfg
	observer, _ := cfg.store.(probe.Observer)
	p := &parts{cfg: cfg, admission: a, engine: newEngine(cfg, len(r.consumers))}
	p.memory = newMemorySource(r, p.engine, observer)
	pub := &publisher{caps: r.caps, encoder: &encoder{registry: r}, memory: p.memory, mixed: r.telemetry.Sender("send", ""), observer: observer}
	p.publisher, p.scheduler = pub, &scheduler{publisher: pub}
	if cfg.store == nil {
		return p
	}

	h := newHealth(cfg.store, cfg.logger)
	s := &storeParts{caps: r.caps, health: h, intake: loop.NewGroup(), claims: loop.NewGroup(), services: loop.NewGroup()}
	// Only a type with at-most-once consumers is published on the cache's word alone.
	refresh := loop.Forever
	if len(r.with(AtMostOnce)) > 0 {
		refresh = max(cfg.pollInterval, time.Second)
	}
	s.subscriptions = subcache.New(cfg.store, refresh, cfg.logger)
	s.source = newPollingSource(r, p.engine, h)
	s.buffer = newDurableBuffer(s.intake.Context(), r, s.source, s.subscriptions, h, s.services)
	s.doubts = &doubts{memory: p.memory, arrived: loop.NewSignal(), byID: map[string][]*doubt{}}
	s.membership = newMembership(r, s.source.setOrder, h.watch("record its consumers"))
	s.purger = &purger{cfg: cfg, guarded: r.caps.Fleet != nil, own: s.membership.asks, outage: loop.NewOutage(cfg.logger, "purge")}
	wake := s.source.wakeups.Wake
	if r.caps.Scheduler != nil {
		s.promoter = &promoter{store: r.caps.Scheduler, interval: cfg.promotionInterval, wake: wake, outage: h.watch("promote"), sooner: loop.NewSignal()}
	}
	if r.caps.Transactions != nil {
		s.transactions = txwatch.New(r.caps.Transactions, wake, h.watch("watch transactions"))
	}
	for _, def := range periodics {
		s.tickers = append(s.tickers, &ticker{
			periodic: def, store: r.caps.Periodic, publisher: pub, admission: a, wake: wake, log: cfg.logger, outage: h.watch("publish " + def.name),
		})
	}
	pub.subscriptions, pub.buffer, pub.doubts, pub.health, pub.transactions = s.subscriptions, s.buffer, s.doubts, h, s.transactions
	p.stored, p.scheduler.promoter = s, s.promoter
	return p
}

// prepare records in the store what this process serves and defines.
func (s *storeParts) prepare(ctx context.Context) (err error) {
	step := func(what string, call func(context.Context) error) {
		if err == nil {
			if err = loop.Within(ctx, loop.RepeatFor, call); err != nil {
				err = fmt.Errorf("%s: %w", what, err)
			}
		}
	}
	// The terms come first, so that they cover a new consumer's first message.
	step("record order and retention", s.membership.declare)
	step("subscribe", func(ctx context.Context) error { return s.subscriptions.Subscribe(ctx, s.membership.serves) })
	knownToAll := time.Now().Add(subcache.TrustAbsence)
	for _, t := range s.tickers {
		step("define "+t.name, t.define)
	}
	step("announce", s.membership.announce)
	if err == nil && len(s.source.byName) > 0 {
		loop.Sleep(ctx, time.Until(knownToAll))
	}
	return cmp.Or(err, ctx.Err())
}

func (s *storeParts) start() {
	s.services.Go(s.subscriptions.Run)
	s.services.Go(s.buffer.Run)
	s.services.Go(s.doubts.run)
	s.services.Go(s.source.wakeups.RunSender)
	s.intake.Go(s.purger.run)
	if s.promoter != nil {
		s.intake.Go(s.promoter.run)
	}
	if s.transactions != nil {
		s.services.Go(s.transactions.Run)
	}
	for _, t := range s.tickers {
		s.intake.Go(t.run)
	}
	if len(s.source.byName) == 0 {
		return
	}
	s.services.Go(s.membership.run)
	s.services.Go(s.source.leases.RunRenewals)
	s.services.Go(s.source.leases.RunWriter)
	s.intake.Go(s.source.wakeups.RunListener)
	for _, track := range []prefetch.Track{prefetch.Together, prefetch.Apart} {
		s.claims.Go(func(stopping context.Context) { s.source.run(s.services.Context(), stopping, track) })
	}
}

// stopIntake is the first step of Shutdown. It refuses outsiders, stops claiming and
// hands back the durable work that has not started.
func (p *parts) stopIntake() {
	p.admission.set(admitHandlers)
	p.memory.RefuseOutsiders()
	if s := p.stored; s != nil {
		s.intake.Cancel()
		s.claims.Cancel()
		s.source.close()
	}
}

// stop is the rest of Shutdown. It drains until graceful ends, stops whatever is left,
// and returns what was left unfinished.
func (p *parts) stop(graceful context.Context, stopGauges func() error) error {
	handlers, endHandlers := loop.Outlast(graceful, handlerExitWait)
	defer endHandlers()
	writes, endWrites := loop.Outlast(graceful, lastWritesWait)
	defer endWrites()
	// Reporting a loss calls user code, which must not hold up the rest.
	var reports sync.WaitGroup
	reports.Go(func() { p.engine.Drain(ErrClosed) })

	unfinished := p.drain(graceful)

	p.admission.set(admitNobody)
	sleepers, left := p.engine.Stop(ErrClosed), p.memory.Close()
	reports.Go(func() { p.memory.drop(left, DroppedAtShutdown, nil) })
	for _, t := range sleepers {
		reports.Go(func() { t.Interrupt(ErrClosed) })
	}
	if watcher := p.publisher.transactions; watcher != nil {
		reports.Go(watcher.Close)
	}
	// The lease of a handler that is still running is left to lapse.
	stuck := p.engine.Join(handlers)
	for _, t := range stuck {
		j := t.(*dispatch.Job)
		if _, durable := j.Origin.(*durableJob); !durable {
			reports.Go(func() { j.Abandon(errors.New("its handler was still running")) })
		}
	}
	loop.Await(handlers, reports.Wait)

	unwritten := 0
	if p.stored != nil {
		unwritten = p.stored.stop(writes)
		loop.Await(writes, p.stored.doubts.close)
	}
	loop.Await(writes, reports.Wait)
	loop.Await(writes, func() { _ = stopGauges() })

	dropped := p.memory.atShutdown.Load()
	if dropped > 0 || len(stuck) > 0 || unwritten > 0 {
		p.cfg.logger.Warn("msgflux: shut down with work unfinished",
			"at_most_once_dropped", dropped, "handlers_still_running", len(stuck), "outcomes_not_stored", unwritten)
	}
	// The copies of a transaction that is still open were never confirmed to anybody.
	if dropped -= p.memory.uncommitted.Load(); dropped > 0 {
		unfinished = errors.Join(unfinished, fmt.Errorf("%d at-most-once messages were dropped", dropped))
	}
	if unwritten > 0 {
		unfinished = errors.Join(unfinished, fmt.Errorf("the outcomes of %d deliveries were not stored, so they will be delivered again", unwritten))
	}
	if unfinished != nil {
		return fmt.Errorf("msgflux: shut down with work unfinished: %w", unfinished)
	}
	return nil
}

// drain waits until no publish is under way and no handler has work. Each can
// cause the other, as can a transaction that has just committed.
func (p *parts) drain(ctx context.Context) error {
	for p.admission.awaitEmpty(ctx) && p.engine.AwaitIdle(ctx) {
		err := p.seeCommits(ctx)
		if p.admission.empty() && p.engine.Idle() {
			return err
		}
	}
	return errors.New("the context of a call to Shutdown ended before the handlers and publishes did")
}

// seeCommits queues the copies of transactions that have committed by now.
func (p *parts) seeCommits(ctx context.Context) error {
	if watcher := p.publisher.transactions; watcher != nil {
		if err := loop.Within(ctx, loop.StoreTimeout, watcher.Look); err != nil && watcher.Awaited() {
			// It is not wrapped, or the store's timeout would pass for Shutdown's own deadline.
			return fmt.Errorf("at-most-once messages were dropped whose transactions may have committed: %s", err.Error())
		}
	}
	return nil
}

// stop writes what is left to write, until ctx ends, and ends every loop. It
// returns the number of outcomes that did not reach the store.
func (s *storeParts) stop(ctx context.Context) (unwritten int) {
	s.claims.Stop(ctx)
	unwritten = s.source.leases.Flush(ctx)

	// The loops end at once when cancelled, so they are waited for even when ctx
	// has ended.
	brief, cancel := context.WithTimeout(context.Background(), loopExitWait)
	defer cancel()
	s.services.Stop(brief)
	s.claims.Stop(brief)
	s.intake.Stop(brief)

	ctx, cancel = context.WithTimeout(ctx, time.Second)
	defer cancel()
	s.membership.withdraw(ctx)
	s.source.wakeups.Flush(ctx)
	return unwritten
}

// loads reads this process's gauges.
func (p *parts) loads() (loads []telemetry.Load) {
	for c, lane := range p.engine.lanes {
		load := telemetry.Load{Consumer: c.name, InFlight: lane.Running(), Abandoned: lane.Abandoned()}
		if ch := p.memory.channels[c]; ch != nil {
			load.Depth, load.HasChannel = ch.Len(), true
		}
		loads = append(loads, load)
	}
	return loads
}

// status reads the stored gauges. During an outage they are missing, not wrong.
func (s *storeParts) status(ctx context.Context) []store.ConsumerStatus {
	if s.caps.Admin == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	defer context.AfterFunc(s.services.Context(), cancel)()
	consumers, err := s.caps.Admin.Consumers(ctx)
	if err != nil {
		return nil
	}
	return consumers
}
