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
// the engine's workers, every background loop belongs to one of the three groups in parts.

// Past its deadline Shutdown takes at most one more second: first for cancelled
// handlers to return, then for their leases to be released, then for the loops.
const (
	handlerExitWait = 550 * time.Millisecond
	lastWritesWait  = 850 * time.Millisecond // counted from the deadline too
	loopExitWait    = 100 * time.Millisecond
)

// parts is a bus that has been assembled.
type parts struct {
	cfg        *config
	admission  *admission
	engine     *engine
	memory     *memorySource
	publisher  *publisher // it holds the parts that lie between a publish and the store
	stopGauges func() error

	// The rest are nil without a store.
	polling    *pollingSource
	readers    broadcastReaders
	membership *membership
	purger     *purger
	periodics  []*periodicRunner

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
	p.publisher = pub
	if cfg.store == nil {
		return p
	}

	h := newHealth(cfg.store, cfg.logger)
	p.intake, p.claims, p.services = loop.NewGroup(), loop.NewGroup(), loop.NewGroup()
	p.readers = broadcastReaders{}
	p.polling = newPollingSource(p.intake.Context(), r, p.engine, h, p.readers.wake)
	p.membership = newMembership(r, p.polling.setOrder, h.outage("record its consumers"))
	p.purger = &purger{
		cfg: cfg, storeKeepsRetention: r.caps.Fleet != nil, own: p.membership.asks, hasConsumers: p.membership.hasConsumers(),
		outage: loop.NewOutage(cfg.logger, "purge"),
	}
	for _, c := range r.with(Broadcast) {
		p.readers[c.name] = newBroadcastReader(r, c, p.memory, h.outage("read broadcasts"))
	}

	// In an outage, a type with at-most-once consumers is published by the cache's last
	// list. So a bus that has such consumers keeps that list fresh while it is idle.
	refresh := loop.Forever
	if len(r.with(AtMostOnce)) > 0 {
		refresh = max(cfg.pollInterval, time.Second)
	}
	pub.health, pub.subscriptions = h, subcache.New(cfg.store, refresh, cfg.logger)
	pub.buffer = newDurableBuffer(p.intake.Context(), r, p.polling, pub.subscriptions, h, p.services)
	pub.doubts = &doubts{memory: p.memory, arrived: loop.NewSignal(), byID: map[string][]*doubt{}}
	wake := p.polling.wakeups.Wake
	if r.caps.Scheduler != nil {
		pub.promoter = &promoter{store: r.caps.Scheduler, interval: cfg.promotionInterval, wake: wake, outage: h.outage("promote"), sooner: loop.NewSignal()}
	}
	if r.caps.Transactions != nil {
		pub.transactions = txwatch.New(r.caps.Transactions, wake, h.outage("watch transactions"))
	}
	for _, def := range periodics {
		p.periodics = append(p.periodics, &periodicRunner{
			periodic: def, store: r.caps.Periodic, publisher: pub, admission: a, wake: wake, log: cfg.logger, outage: h.outage("publish " + def.name),
		})
	}
	return p
}

// prepare records in the store what this process serves and defines.
func (p *parts) prepare(ctx context.Context) (err error) {
	if p.cfg.store == nil || ctx.Err() != nil {
		return ctx.Err()
	}
	step := func(what string, call func(context.Context) error) {
		if err == nil {
			if err = loop.Within(ctx, loop.RepeatFor, call); err != nil {
				err = fmt.Errorf("%s: %w", what, err)
			}
		}
	}
	// The terms come first, so that they cover a new consumer's first message.
	step("record order and retention", p.membership.declare)
	step("record shared limits", p.membership.setShares)
	step("record debounces", p.membership.setDebounces)
	step("subscribe", func(ctx context.Context) error {
		return p.publisher.subscriptions.Subscribe(ctx, store.SubscribeRequest{Add: p.membership.serves, AddBroadcast: p.membership.broadcasts})
	})
	// Until then, another process's cache may still say that a type has no consumer.
	knownToAll := time.Now().Add(subcache.TrustAbsence)
	for _, t := range p.periodics {
		step("define "+t.name, t.define)
	}
	for _, r := range p.readers {
		step("read broadcasts", r.begin)
	}
	step("announce", p.membership.announce)
	if err == nil && p.membership.hasConsumers() {
		loop.Sleep(ctx, time.Until(knownToAll))
	}
	return cmp.Or(err, ctx.Err())
}

// start starts every background loop.
func (p *parts) start() {
	if p.cfg.store == nil {
		return
	}
	p.services.Go(p.publisher.subscriptions.Run)
	p.services.Go(p.publisher.buffer.Run)
	p.services.Go(p.publisher.doubts.run)
	p.services.Go(p.polling.wakeups.RunSender)
	p.intake.Go(p.publisher.health.run)
	p.intake.Go(p.purger.run)
	p.intake.Go(p.polling.history.Run)
	if p.publisher.promoter != nil {
		p.intake.Go(p.publisher.promoter.run)
	}
	if p.publisher.transactions != nil {
		p.services.Go(p.publisher.transactions.Run)
	}
	for _, t := range p.periodics {
		p.intake.Go(t.run)
	}
	for _, r := range p.readers {
		p.intake.Go(r.run)
	}
	if p.membership.hasConsumers() {
		p.services.Go(p.membership.run)
		p.intake.Go(p.polling.wakeups.RunListener)
	}
	if len(p.polling.byName) == 0 {
		return
	}
	p.services.Go(p.polling.leases.RunRenewals)
	p.services.Go(p.polling.leases.RunWriter)
	p.services.Go(p.polling.gates.Run) // a handler can be cancelled during the drain too
	for _, track := range []prefetch.Track{prefetch.Together, prefetch.Apart} {
		p.claims.Go(func(stopping context.Context) { p.polling.run(p.services.Context(), stopping, track) })
	}
}

// stopIntake is the first step of Shutdown. It refuses callers that are not handlers,
// stops claiming and hands back the durable work that has not started.
func (p *parts) stopIntake() {
	p.admission.set(draining)
	p.memory.RefuseNonHandlers()
	p.memory.hurry()
	if p.cfg.store != nil {
		p.intake.Cancel()
		p.claims.Cancel()
		p.polling.close()
	}
}

// stop is the rest of Shutdown. It drains until graceful ends, stops whatever is left,
// and returns what was left unfinished.
func (p *parts) stop(graceful context.Context) error {
	handlers, endHandlers := loop.Outlast(graceful, handlerExitWait)
	defer endHandlers()
	writes, endWrites := loop.Outlast(graceful, lastWritesWait)
	defer endWrites()
	// Reporting a loss calls user code, which must not hold up the rest.
	var reports sync.WaitGroup
	reports.Go(func() { p.engine.Drain(ErrClosed) })

	unfinished := p.drain(graceful)

	p.admission.set(closed)
	sleepers, left := p.engine.Stop(ErrClosed), p.memory.Close()
	reports.Go(func() { p.memory.drop(append(left, p.memory.closeBatches()...), DroppedAtShutdown, nil) })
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
		if _, durable := j.Origin.(dispatch.Leased); !durable {
			reports.Go(func() { j.Abandon(errors.New("its handler was still running")) })
		}
	}
	loop.Await(handlers, reports.Wait)

	unwritten := 0
	if p.cfg.store != nil {
		unwritten = p.stopLoops(writes)
		loop.Await(writes, p.publisher.doubts.close)
	}
	loop.Await(writes, reports.Wait)
	loop.Await(writes, func() { _ = p.stopGauges() })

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
	for p.admission.emptied.Until(ctx, p.admission.empty) && p.engine.AwaitIdle(ctx) {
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

// stopLoops writes what is left to write, until ctx ends, and ends every loop. It
// returns the number of outcomes that did not reach the store.
func (p *parts) stopLoops(ctx context.Context) (unwritten int) {
	p.claims.Stop(ctx)
	unwritten = p.polling.leases.Flush(ctx)

	// The loops end at once when cancelled, so they are waited for even when ctx
	// has ended.
	brief, cancel := context.WithTimeout(context.Background(), loopExitWait)
	defer cancel()
	p.services.Stop(brief)
	p.claims.Stop(brief)
	p.intake.Stop(brief)

	ctx, cancel = context.WithTimeout(ctx, time.Second)
	defer cancel()
	p.membership.withdraw(ctx)
	p.polling.wakeups.Flush(ctx)
	p.polling.history.Flush(ctx)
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
func (p *parts) status(ctx context.Context) []store.ConsumerStatus {
	if p.publisher.caps.Admin == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	defer context.AfterFunc(p.services.Context(), cancel)()
	consumers, err := p.publisher.caps.Admin.Consumers(ctx)
	if err != nil {
		return nil
	}
	return consumers
}
