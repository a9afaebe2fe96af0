package msgflux

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/msgflux-go/msgflux/store"
)

// durable owns the parts of a bus that talk to the store: it connects them,
// starts their loops and stops them in order.
type durable struct {
	registry *registry

	subscriptions *subscriptions
	buffer        *durableBuffer
	source        *pollingSource
	leases        *leaseKeeper
	outcomes      *outcomes
	wakeups       *wakeups
	purger        *purger
	membership    *membership
	health        *health
	doubts        *doubts
	tickers       []*ticker
	// These are nil if the store lacks the capability.
	promoter *promoter
	watcher  *txWatcher

	intake   *tasks // bring new work in; stopped when Shutdown begins
	claims   *tasks // ends with intake, but sees its last claim through
	services *tasks // see work through; stopped last
}

func newDurable(b *Bus) *durable {
	cfg, caps, st := b.cfg, b.registry.caps, b.cfg.store
	h := newHealth(st, cfg.logger)
	watch := h.watch
	d := &durable{registry: b.registry, health: h, intake: newTasks(), claims: newTasks(), services: newTasks()}

	d.subscriptions = &subscriptions{store: st, wanted: newWakeSignal(), stopped: d.services.ctx.Done(), reads: newOutage(cfg.logger, "read subscriptions"), interval: maxDuration}
	if len(b.registry.with(AtMostOnce)) > 0 {
		d.subscriptions.interval = max(cfg.pollInterval, time.Second)
	}
	d.source = &pollingSource{
		store: st, ping: h.ping, interval: cfg.pollInterval, lease: cfg.lease, outage: watch("claim"),
		byName: map[string]*feed{}, byType: map[string][]*feed{}, nudge: newWakeSignal(),
	}
	d.wakeups = &wakeups{
		store: caps.Wakeups, source: d.source, notifying: newOutage(cfg.logger, "notify"), listening: newOutage(cfg.logger, "listen"),
		arrived: newWakeSignal(), pending: map[string]struct{}{},
	}
	d.leases = &leaseKeeper{store: st, duration: cfg.lease, outage: watch("renew leases"), grants: map[*grant]struct{}{}}
	d.outcomes = &outcomes{leases: d.leases, wakeups: d.wakeups, log: cfg.logger, unknownLog: rate.Sometimes{Interval: time.Minute}}
	d.outcomes.settler = &settler{
		store: st, ping: h.ping, patience: cfg.lease, lastRenewal: d.leases.lastRenewal, written: d.outcomes.written, outage: watch("write outcomes"),
		arrived: newWakeSignal(), emptied: newWakeSignal(),
	}
	d.source.paused = d.outcomes.settler.stuck
	for _, c := range b.registry.with(AtLeastOnce) {
		c.feed = &feed{
			consumer: c, types: slices.Sorted(maps.Keys(c.routes)), maxBytes: maxHeldBytes + min(c.lane.limit, 1<<30/cfg.maxPayload)*cfg.maxPayload,
			nudge: d.source.nudge, leases: d.leases, outcomes: d.outcomes, transactions: caps.Transactions,
		}
		c.feed.ordered.Store(c.order() != store.Unordered)
		c.lane.source = c.feed
		d.source.add(c.feed)
	}

	in := &inserter{store: st, leaser: caps.Leaser, source: d.source, subscriptions: d.subscriptions, wakeups: d.wakeups, lease: cfg.lease}
	d.buffer = &durableBuffer{
		insert: in.insert, reinsert: in.reinsert, ping: h.ping, attempted: h.published, telemetry: b.telemetry, tasks: d.services, closing: d.intake.ctx,
		capacity: cfg.maxBuffered, interval: cfg.holdInterval, threshold: cfg.holdThreshold,
		room: semaphore.NewWeighted(int64(cfg.maxBuffered)), arrived: newWakeSignal(),
	}
	d.membership = newMembership(b.registry, func(name string, order store.Order) { d.source.byName[name].setOrder(order) }, watch("record its consumers"))
	d.purger = &purger{
		store: st, olderThan: cfg.retention, interval: cfg.purgeInterval, chosen: cfg.purgeChosen, guarded: caps.Fleet != nil,
		own: d.membership.asks, log: cfg.logger, outage: newOutage(cfg.logger, "purge"),
	}
	d.doubts = &doubts{arrived: newWakeSignal(), byID: map[string][]*doubt{}, report: func(p *publication, cause error) {
		b.publisher.memory.drops.reportAll(p.msgs, p.types, DroppedUnproven, cause)
	}}

	if caps.Scheduler != nil {
		d.promoter = &promoter{
			store: caps.Scheduler, interval: cfg.promotionInterval, announce: d.wakeups.announce,
			outage: watch("promote"), sooner: newWakeSignal(),
		}
	}
	if caps.Transactions != nil {
		d.watcher = &txWatcher{
			store: caps.Transactions, publisher: b.publisher, wakeups: d.wakeups, outage: watch("watch transactions"),
			arrived: newWakeSignal(), looking: make(chan struct{}, 1),
		}
	}
	for _, p := range b.periodics {
		d.tickers = append(d.tickers, &ticker{
			periodic: p, store: caps.Periodic, publisher: b.publisher, gate: &b.gate,
			announce: d.wakeups.announce, log: cfg.logger, outage: watch("publish " + p.name),
		})
	}

	b.publisher.subscriptions, b.publisher.buffer, b.publisher.transactions = d.subscriptions, d.buffer, d.watcher
	b.publisher.doubts, b.publisher.health, b.scheduler.health = d.doubts, h, h
	b.scheduler.subscriptions, b.scheduler.promoter = d.subscriptions, d.promoter
	return d
}

// prepare records in the store what this process serves and defines.
func (d *durable) prepare(ctx context.Context) error {
	step := func(what string, call func(context.Context) error) error {
		if err := within(ctx, repeatFor, call); err != nil {
			return fmt.Errorf("%s: %w", what, err)
		}
		return nil
	}

	// Orders come first, so that they cover a new consumer's first message.
	if err := step("record order and retention", d.membership.declare); err != nil {
		return err
	}
	if err := step("subscribe", func(ctx context.Context) error { return d.subscriptions.subscribe(ctx, d.membership.serves) }); err != nil {
		return err
	}
	visible := time.Now().Add(trustAbsence)

	for _, t := range d.tickers {
		if err := step("define "+t.name, t.define); err != nil {
			return err
		}
	}
	if err := step("announce", d.membership.announce); err != nil {
		return err
	}
	if len(d.source.feeds) > 0 {
		sleep(ctx, time.Until(visible))
	}
	return ctx.Err()
}

func (d *durable) start() {
	d.services.start(d.buffer.run)
	d.services.start(d.subscriptions.run)
	d.services.start(d.doubts.run)
	d.intake.start(d.purger.run)
	if d.wakeups.store != nil {
		d.services.start(d.wakeups.notify)
	}
	if d.promoter != nil {
		d.intake.start(d.promoter.run)
	}
	if d.watcher != nil {
		d.services.start(d.watcher.run)
	}
	for _, t := range d.tickers {
		d.intake.start(t.run)
	}
	if len(d.source.feeds) == 0 {
		return
	}
	d.services.start(d.membership.run)
	d.services.start(d.leases.run)
	d.services.start(d.outcomes.settler.run)
	d.claims.start(func(stopping context.Context) { d.source.run(d.services.ctx, stopping) })
	if d.wakeups.store != nil {
		d.intake.start(d.wakeups.listen)
	}
}

// stopIntake stops claiming and hands back the work that has not started.
func (d *durable) stopIntake() {
	d.intake.cancel()
	d.claims.cancel()
	d.outcomes.close()
	for _, f := range d.source.feeds {
		f.handBack(true)
	}
}

// stop writes what is left to write, until ctx ends, and ends every loop. It
// returns the number of outcomes that did not reach the store.
func (d *durable) stop(ctx context.Context) (unwritten int) {
	d.claims.stop(ctx)
	unwritten = d.outcomes.settler.flush(ctx)

	// The loops end at once when cancelled, so they are waited for even when ctx
	// has ended.
	brief, cancel := context.WithTimeout(context.Background(), loopExitWait)
	defer cancel()
	d.services.stop(brief)
	d.claims.stop(brief)
	d.intake.stop(brief)

	_ = within(ctx, time.Second, func(ctx context.Context) error {
		d.membership.withdraw(ctx)
		d.wakeups.flush(ctx)
		return nil
	})
	return unwritten
}

// status reads the stored gauges. During an outage they are missing, not wrong.
func (d *durable) status(ctx context.Context) []store.ConsumerStatus {
	if d == nil || d.registry.caps.Admin == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	defer context.AfterFunc(d.services.ctx, cancel)()
	consumers, err := d.registry.caps.Admin.Consumers(ctx)
	if err != nil {
		return nil
	}
	return consumers
}
