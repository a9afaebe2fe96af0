package msgflux

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/msgflux-go/msgflux/internal/batch"
	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/gate"
	"github.com/msgflux-go/msgflux/internal/history"
	"github.com/msgflux-go/msgflux/internal/lease"
	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/prefetch"
	"github.com/msgflux-go/msgflux/internal/sched"
	"github.com/msgflux-go/msgflux/internal/wakeup"
	"github.com/msgflux-go/msgflux/store"
)

const (
	maxClaimBytes = 16 << 20
	// maxHeldBytes bounds the payloads that a consumer holds beyond its running handlers.
	maxHeldBytes = 32 << 20
	// slowClaim is how long a claim may keep other consumers waiting.
	slowClaim = 25 * time.Millisecond
	// maxShrinks bounds how often claims are made smaller for a slow link.
	maxShrinks = 4
)

// pollingSource feeds the at-least-once consumers from the store. Wake-ups make it
// prompt. The poll, which needs none of them, makes it certain.
type pollingSource struct {
	cfg      *config
	caps     store.Capabilities
	ping     func(context.Context) error
	budget   *prefetch.Budget
	leases   *lease.Table
	gates    *gate.Keeper
	history  *history.Recorder // nil if the store keeps none
	engine   *engine
	stopping context.Context // ends when Shutdown begins
	wakeups  *wakeup.Hub
	byName   map[string]*durableConsumer
	byType   map[string][]*durableConsumer

	claiming [2]*loop.Outage // by track
	// shrinks rises with each claim that times out though the store answers a ping.
	// It makes claims smaller and gives them longer, so that large messages get
	// through a slow link.
	shrinks    atomic.Int64
	unknownLog rate.Sometimes
}

// durableConsumer is an at-least-once consumer at work.
type durableConsumer struct {
	*consumer
	*prefetch.Queue
	source  *pollingSource
	types   []string
	gate    *gate.Gate
	lane    *sched.Lane
	batches *batch.Collector // nil unless it takes batches
	// holdLog spares the log when many tenants are held at once.
	holdLog rate.Sometimes
}

// newPollingSource passes every wake-up on to alsoWake.
func newPollingSource(stopping context.Context, r *registry, e *engine, h *health, alsoWake func(consumers []string)) *pollingSource {
	cfg := r.cfg
	s := &pollingSource{
		cfg: cfg, caps: r.caps, engine: e, stopping: stopping, ping: h.ping,
		byName: map[string]*durableConsumer{}, byType: map[string][]*durableConsumer{},
		claiming: [2]*loop.Outage{h.outage("claim"), h.outage("claim")}, unknownLog: rate.Sometimes{Interval: time.Minute},
	}
	s.history = history.New(r.caps.History, loop.NewOutage(cfg.logger, "record history"))
	s.budget = prefetch.New(prefetch.Config{
		Slots: cfg.parallelism, FreeSlots: e.Free, SharesSlots: len(r.with(AtMostOnce, Broadcast)) > 0, PollInterval: cfg.pollInterval,
	})
	s.wakeups = wakeup.New(r.caps.Wakeups, func(consumers []string) { s.wake(consumers); alsoWake(consumers) }, cfg.logger)
	leased := loop.NewSignal()
	s.gates = gate.New(gate.Config{
		Holds: r.caps.Holds, Sharing: r.caps.Sharing, Stopping: stopping, Passes: s.passes, Leased: leased, Sweep: s.sweep, Log: cfg.logger,
	})
	s.leases = lease.NewTable(lease.Config{
		Store: cfg.store, Holds: r.caps.Holds, Duration: cfg.leaseDuration, Ping: h.ping, Wake: s.wakeups.Wake, Leased: leased,
		Renewing: h.outage("renew leases"), Writing: h.outage("write outcomes"),
	})
	for _, registered := range r.with(AtLeastOnce) {
		c := &durableConsumer{consumer: registered, source: s, types: slices.Sorted(maps.Keys(registered.routes)), holdLog: rate.Sometimes{Interval: 10 * time.Second}}
		lane := e.addLane(registered, c)
		c.lane = lane
		callBytes := min(c.batchSize(), dispatch.MaxBatchBytes/cfg.maxPayload) * cfg.maxPayload
		c.Queue = s.budget.Add(c.name, maxHeldBytes+min(lane.Limit(), 1<<30/callBytes)*callBytes, c.batchSize(), lane)
		if c.batched {
			c.batches = batch.New(c.batchSize(), c.batching.Wait, c.queueBatches, lane.Signal)
		}
		c.keyed.Store(c.order() != store.Unordered) // a Start that failed may have learnt of another order
		var breaker *gate.Breaker
		if c.breakAfter > 0 {
			breaker = gate.NewBreaker(c.breakAfter, c.cooldown)
		}
		c.gate = s.gates.Add(c.name, breaker)
		c.setShare(c.share())
		s.byName[c.name] = c
		for _, name := range c.types {
			s.byType[name] = append(s.byType[name], c)
		}
	}
	return s
}

// wake notes that the named consumers, or all if none is named, may have work.
func (s *pollingSource) wake(consumers []string) {
	if len(consumers) == 0 {
		s.budget.Poll()
	}
	woken := make([]*prefetch.Queue, 0, 8)
	for _, name := range consumers {
		if c := s.byName[name]; c != nil {
			woken = append(woken, c.Queue)
		} else if name == wakeup.Check {
			s.gates.Check()
		}
	}
	s.budget.Wake(woken...)
}

// passes lists the gate passes of all the work that this process has leased.
func (s *pollingSource) passes() (passes []*gate.Pass) {
	for _, holder := range s.leases.Holders() {
		passes = append(passes, &holder.(*durableJob).pass)
	}
	return passes
}

// sweep cancels what an operator has cancelled. It then hands back the work that a cancel, a hold
// or a pause has stopped, unless it is in a call. The store ends a cancelled delivery that comes back.
func (s *pollingSource) sweep(cancelled []store.DeliveryRef) {
	batches := s.cancel(cancelled)
	stopped := func(j *dispatch.Job) bool {
		lease, durable := j.Origin.(dispatch.Leased)
		return durable && (lease.Stopped() || j.Cancelled())
	}
	for _, c := range s.byName {
		c.handBack(func(j *dispatch.Job) bool { return batches[c] || stopped(j) })
	}
	s.engine.Interrupt(dispatch.ErrHeld, func(t sched.Task) bool { return stopped(t.(*dispatch.Job)) })
}

// cancel cancels the jobs of these deliveries, and returns the consumers that have one in a batch.
func (s *pollingSource) cancel(refs []store.DeliveryRef) map[*durableConsumer]bool {
	if len(refs) == 0 {
		return nil
	}
	marked, batches := map[store.DeliveryRef]bool{}, map[*durableConsumer]bool{}
	for _, ref := range refs {
		marked[ref] = true
	}
	for _, holder := range s.leases.Holders() {
		if j := holder.(*durableJob); marked[store.DeliveryRef{Seq: j.lease.Seq, Consumer: j.lease.Consumer}] && !j.job.Cancelled() {
			j.job.Cancel(ErrCancelled)
			batches[j.consumer] = j.consumer.batched
		}
	}
	return batches
}

// setOrder is told the order that is in force for a consumer. If there was none before,
// the queued deliveries go back to the store, which gives them out again in order.
func (s *pollingSource) setOrder(consumer string, order store.Order) {
	if c, keyed := s.byName[consumer], order != store.Unordered; !c.keyed.Swap(keyed) && keyed {
		c.handBack(func(*dispatch.Job) bool { return true })
	}
}

// run makes one track's claims until stopping ends. A claim under way is then seen
// through, under ctx, so that what it took can be handed back.
func (s *pollingSource) run(ctx, stopping context.Context, track prefetch.Track) {
	for outage := s.claiming[track]; stopping.Err() == nil; {
		if s.leases.WritesFailing() {
			loop.Sleep(stopping, 100*time.Millisecond)
		} else if wants, wait := s.budget.Plan(track); len(wants) == 0 {
			outage.Idle()
			s.budget.Wait(stopping, track, wait)
		} else if wait := outage.Note(ctx, s.claim(ctx, wants)); wait > 0 {
			loop.Sleep(stopping, wait)
		}
	}
}

func (s *pollingSource) claim(ctx context.Context, wants []prefetch.Want) error {
	shrinks := s.shrinks.Load()
	req := store.ClaimRequest{Token: lease.NewToken(), Duration: s.cfg.leaseDuration, Wants: make([]store.Want, len(wants))}
	for i, w := range wants {
		c := s.byName[w.Queue.Name()]
		req.Wants[i] = store.Want{Consumer: c.name, Types: c.types, Limit: w.Limit, MaxBytes: min(w.MaxBytes, maxClaimBytes>>(2*shrinks))}
		// Under a share the store makes the batches. Otherwise this process does.
		if c.batched && *c.gate.Share() != (store.Share{}) {
			req.Wants[i].Batch = c.batchSize()
		} else {
			req.Wants[i].Limit *= c.batchSize()
		}
	}
	timeout, asked := loop.StoreTimeout*time.Duration(2+shrinks)/2+time.Duration(len(wants)/100)*time.Second, s.gates.Begin()
	var res store.ClaimResult
	err := loop.Within(ctx, timeout, func(ctx context.Context) (err error) {
		if res, err = s.cfg.store.Claim(ctx, req); err != nil {
			res = store.ClaimResult{}
		}
		return err
	})
	took := time.Since(asked.Sent)
	if len(res.Deliveries) > 0 && len(res.Gates) > 0 {
		s.gates.Claimed(&asked)
	}
	tooSlow := err != nil && took >= timeout && s.ping(ctx) == nil
	if tooSlow {
		s.shrinks.Store(min(shrinks+1, maxShrinks))
	} else if shrinks > 0 && len(res.More) > 0 && took < loop.StoreTimeout/8 {
		s.shrinks.Store(shrinks - 1)
	}

	claimed := map[string][]*lease.Lease{}
	for i := range res.Deliveries {
		name := res.Deliveries[i].Lease.Consumer
		claimed[name] = append(claimed[name], s.byName[name].newLease(asked, &res.Deliveries[i]))
	}
	gates := map[string]store.Gate{}
	for _, g := range res.Gates {
		gates[g.Consumer] = g
	}
	for i, w := range req.Wants {
		// A consumer for which the store stopped short of the limit, as while it puts a
		// backlog in order, is likely to make the next claim slow too.
		more, next := slices.Contains(res.More, w.Consumer), prefetch.Together
		if len(s.byName) > 1 && (tooSlow || more && (took > slowClaim || len(claimed[w.Consumer]) < w.Limit)) {
			next = prefetch.Apart
		}
		c := s.byName[w.Consumer]
		// A paused consumer has no gate either, so only a claim that brings work shows that a share is gone.
		if g, gated := gates[c.name]; gated || len(claimed[c.name]) > 0 {
			c.setShare(g.Share)
		}
		scarce := c.hasPlaces() || slices.ContainsFunc(claimed[c.name], func(l *lease.Lease) bool { return l.Holder.(*durableJob).pass.Probing() })
		c.Claimed(prefetch.Claim{More: more || err != nil, Track: next, Took: took, ReopensIn: gates[c.name].Next, Scarce: scarce})
		c.accept(claimed[w.Consumer], wants[i].Limit, asked.Sent, more)
		if n := res.Expired[c.name]; n > 0 {
			c.telemetry.Expired(n)
			s.history.Add(c.name, store.Tally{Expired: int64(n)})
		}
	}
	return err
}

// offer reserves room for deliveries of messages that are about to be inserted. Each
// offer must be followed by its consumer's accept.
func (s *pollingSource) offer(msgs []store.Message) (offers []store.Offer) {
	candidates := map[*durableConsumer][]int{}
	for i := range msgs {
		for _, c := range s.byType[msgs[i].Type] {
			if !c.inLine(&msgs[i]) {
				candidates[c] = append(candidates[c], i)
			}
		}
	}
	if len(candidates) == 0 {
		return nil
	}
	wants := make([]prefetch.Want, 0, 8)
	for c, indexes := range candidates {
		wants = append(wants, prefetch.Want{Queue: c.Queue, Messages: indexes})
	}
	for _, w := range s.budget.Offer(msgs, wants) {
		offers = append(offers, store.Offer{Consumer: w.Queue.Name(), Messages: w.Messages})
	}
	return offers
}

// close stops fetching, and hands back the work that has not started.
func (s *pollingSource) close() {
	s.leases.ReleaseSuspects()
	for _, c := range s.byName {
		if c.Close(); c.batched {
			for _, j := range c.batches.Close(ErrClosed) {
				j.Origin.(*durableJob).Release()
			}
		}
	}
}

// setShare takes the share that is in force, which a later Start elsewhere may have changed.
func (c *durableConsumer) setShare(share store.Share) {
	if c.gate.SetShare(share) {
		c.SetShare(share)
	}
}

// hasPlaces reports whether each lease is a place under a limit on concurrency.
func (c *durableConsumer) hasPlaces() bool {
	share := c.gate.Share()
	return share.Consumer.Concurrency+share.Tenant.Concurrency > 0
}

// offerPlace follows the end of such a lease. Other processes are woken only if this one cannot
// use the place, since their empty claims would keep the useful one waiting.
func (c *durableConsumer) offerPlace() {
	if s := c.source; c.lane.Startable() > 0 && s.engine.Free() > 0 && s.stopping.Err() == nil {
		s.budget.Wake(c.Queue)
	} else {
		s.wakeups.Wake([]string{c.name})
	}
}

// inLine reports whether msg may wait for others of its key, and they for it.
func (c *durableConsumer) inLine(msg *store.Message) bool { return msg.Key != "" && c.keyed.Load() }

// accept takes the leases of a request that was sent at the given time, and ends the
// reservation that was made for it. more says that the store has a backlog.
func (c *durableConsumer) accept(leases []*lease.Lease, reserved int, sent time.Time, more bool) {
	load, items := prefetch.Load{Leases: len(leases)}, make([]prefetch.Item, 0, len(leases))
	var batched, others []*durableJob
	leaderless := false
	for _, l := range leases {
		j := l.Holder.(*durableJob)
		load.Bytes += j.size()
		runnable := j.runnable()
		// Under a limit, a batch has its place through its first delivery.
		if !j.joins {
			leaderless = !runnable && c.gate.Share().Limited()
		}
		switch {
		case !runnable || leaderless:
			others = append(others, j)
		case c.batched:
			batched = append(batched, j)
		default:
			items = append(items, j)
		}
	}
	c.source.leases.Hold(leases, sent)
	if c.batched {
		items = c.collect(batched, more)
	}
	c.Accept(reserved, load, items)
	for _, j := range others {
		j.handleUnqueued()
	}
}

// handBack returns the chosen jobs to the store, if they have not started.
func (c *durableConsumer) handBack(choose func(*dispatch.Job) bool) {
	if c.batched {
		c.batches.Seal(choose)
		c.queueBatches()
	}
	c.HandBack(func(item prefetch.Item) bool { return choose(jobOf(item)) })
}

func jobOf(item prefetch.Item) *dispatch.Job {
	if j, single := item.(*durableJob); single {
		return &j.job
	}
	return item.(durableBatch).Job
}

// Ready reports whether Take would return a job.
func (c *durableConsumer) Ready() bool { return c.Queue.Ready() || c.batched && c.batches.Ready() }

// Take gives the engine the next job.
func (c *durableConsumer) Take() (sched.Task, bool) {
	if c.batched {
		if part := c.batches.Resumed(); part != nil {
			return part, true
		}
	}
	if item, more := c.Queue.Take(); item != nil {
		return jobOf(item), more
	}
	return nil, false
}
