package msgflux

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/dispatch"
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

	// suspectLapses is the number of lapsed leases that makes a delivery a suspect.
	// A message that kills its process reports no failure, and the leases of all that was
	// claimed beside it lapse too. So one lapse is not held against a delivery. A suspect
	// has a failure recorded before it runs, which stays if the process dies again.
	suspectLapses = 2
	// minTrials is how many tries a suspect gets even with no redeliveries, since
	// one may end in a crash or an outage that is not its fault.
	minTrials = 3
	// unknownDelay is the least time for which a message that this release cannot read is left alone.
	unknownDelay = 5 * time.Second
)

var errNotCommitted = errors.New("msgflux: the handler called CompleteInTx, but its transaction did not commit")

// pollingSource feeds the at-least-once consumers from the store, and decides what
// the store is told about each delivery afterwards. Wake-ups make it prompt. The
// poll, which needs none of them, makes it certain.
type pollingSource struct {
	cfg     *config
	caps    store.Capabilities
	ping    func(context.Context) error
	budget  *prefetch.Budget
	leases  *lease.Table
	wakeups *wakeup.Hub
	byName  map[string]*durableConsumer
	byType  map[string][]*durableConsumer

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
	source *pollingSource
	types  []string
}

func newPollingSource(r *registry, e *engine, h *health) *pollingSource {
	cfg := r.cfg
	s := &pollingSource{
		cfg: cfg, caps: r.caps, ping: h.ping, byName: map[string]*durableConsumer{}, byType: map[string][]*durableConsumer{},
		claiming: [2]*loop.Outage{h.outage("claim"), h.outage("claim")}, unknownLog: rate.Sometimes{Interval: time.Minute},
	}
	s.budget = prefetch.New(prefetch.Config{
		Slots: cfg.parallelism, FreeSlots: e.Free, SharesSlots: len(r.with(AtMostOnce)) > 0, PollInterval: cfg.pollInterval,
	})
	s.wakeups = wakeup.New(r.caps.Wakeups, s.wake, cfg.logger)
	s.leases = lease.NewTable(lease.Config{
		Store: cfg.store, Duration: cfg.leaseDuration, Ping: h.ping, Wake: s.wakeups.Wake,
		Renewing: h.outage("renew leases"), Writing: h.outage("write outcomes"),
	})
	for _, registered := range r.with(AtLeastOnce) {
		c := &durableConsumer{consumer: registered, source: s, types: slices.Sorted(maps.Keys(registered.routes))}
		lane := e.addLane(registered, c)
		c.Queue = s.budget.Add(c.name, maxHeldBytes+min(lane.Limit(), 1<<30/cfg.maxPayload)*cfg.maxPayload, lane)
		c.keyed.Store(c.order() != store.Unordered) // a Start that failed may have learnt of another order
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
	for _, name := range consumers {
		if c := s.byName[name]; c != nil {
			c.Wake()
		}
	}
}

// setOrder is told the order that is in force for a consumer. If there was none before,
// the queued deliveries go back to the store, which gives them out again in order.
func (s *pollingSource) setOrder(consumer string, order store.Order) {
	if c, keyed := s.byName[consumer], order != store.Unordered; !c.keyed.Swap(keyed) && keyed {
		c.HandBack(false)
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
	}
	timeout, sent := loop.StoreTimeout*time.Duration(2+shrinks)/2+time.Duration(len(wants)/100)*time.Second, time.Now()
	var res store.ClaimResult
	err := loop.Within(ctx, timeout, func(ctx context.Context) (err error) {
		if res, err = s.cfg.store.Claim(ctx, req); err != nil {
			res = store.ClaimResult{}
		}
		return err
	})
	took := time.Since(sent)
	tooSlow := err != nil && took >= timeout && s.ping(ctx) == nil
	if tooSlow {
		s.shrinks.Store(min(shrinks+1, maxShrinks))
	} else if shrinks > 0 && len(res.More) > 0 && took < loop.StoreTimeout/8 {
		s.shrinks.Store(shrinks - 1)
	}

	claimed := map[string][]*lease.Lease{}
	for _, d := range res.Deliveries {
		name := d.Lease.Consumer
		claimed[name] = append(claimed[name], s.byName[name].newLease(d))
	}
	for _, w := range req.Wants {
		// A consumer for which the store stopped short of the limit, as while it puts a
		// backlog in order, is likely to make the next claim slow too.
		more, next := slices.Contains(res.More, w.Consumer), prefetch.Together
		if len(s.byName) > 1 && (tooSlow || more && (took > slowClaim || len(claimed[w.Consumer]) < w.Limit)) {
			next = prefetch.Apart
		}
		c := s.byName[w.Consumer]
		c.Claimed(more || err != nil, next)
		c.accept(claimed[w.Consumer], w.Limit, sent)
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
		c.HandBack(true)
	}
}

// inLine reports whether msg may wait for others of its key, and they for it.
func (c *durableConsumer) inLine(msg *store.Message) bool { return msg.Key != "" && c.keyed.Load() }

// accept takes the leases of a request that was sent at the given time, and ends the
// reservation that was made for it.
func (c *durableConsumer) accept(leases []*lease.Lease, reserved int, sent time.Time) {
	items := make([]prefetch.Item, len(leases))
	for i, l := range leases {
		items[i] = l.Holder.(*durableJob)
	}
	c.source.leases.Hold(leases, sent)
	for _, item := range c.Accept(reserved, items) {
		item.(*durableJob).handleUnqueued()
	}
}

// Take gives the engine the next job.
func (c *durableConsumer) Take() (sched.Task, bool) {
	if item, more := c.Queue.Take(); item != nil {
		return &item.(*durableJob).job, more
	}
	return nil, false
}

// durableJob is one claimed delivery. It waits as a [prefetch.Item], runs as the
// [dispatch.Leased] origin of its job, and is the [lease.Holder] until it is settled.
type durableJob struct {
	job      dispatch.Job
	lease    lease.Lease
	msg      store.Message
	route    *route
	consumer *durableConsumer
	result   *dispatch.Result // what to report once the outcome is stored, if anything
}

// newLease makes the job for a delivery, and returns its lease, whose Holder it is.
func (c *durableConsumer) newLease(d store.Delivery) *lease.Lease {
	j := &durableJob{msg: d.Message, route: c.routes[d.Message.Type], consumer: c}
	j.job.Init(&j.msg, &j.route.Route, j, d.Counts.Attempts)
	j.lease.Lease, j.lease.Counts, j.lease.Holder = d.Lease, d.Counts, j
	return &j.lease
}

func (j *durableJob) Size() int { return len(j.msg.Payload) }
func (j *durableJob) Runnable() bool {
	return codec.Known(j.msg.Encoding) && !j.suspect() && !j.exhausted()
}
func (j *durableJob) Release()         { j.consumer.source.leases.Release(&j.lease) }
func (j *durableJob) RunSuspect() bool { return j.consumer.Requeue(j) }
func (j *durableJob) Lose()            { j.job.Cancel(ErrLeaseLost) }
func (j *durableJob) InTx() bool       { return j.lease.InTx.Load() }

func (j *durableJob) Lost(now time.Time) error {
	if j.lease.Lost(now) {
		return ErrLeaseLost
	}
	return nil
}

func (j *durableJob) suspect() bool { return j.lease.Counts.Lapses >= suspectLapses }

// exhausted reports whether the delivery had used up its redeliveries before it
// was claimed: by its runs as a suspect, or because the limit has been lowered.
func (j *durableJob) exhausted() bool {
	return j.lease.Counts.Failures > j.route.redeliveries && (!j.suspect() || j.lease.Counts.Failures >= minTrials)
}

// handleUnqueued deals with a delivery that is not Runnable, or came during Shutdown.
func (j *durableJob) handleUnqueued() {
	switch s := j.consumer.source; {
	case !codec.Known(j.msg.Encoding):
		s.unknownLog.Do(func() {
			s.cfg.logger.Warn("msgflux: leaving messages in an unknown encoding for a newer release", j.job.LogArgs("encoding", j.msg.Encoding)...)
		})
		// The wait is random so that this process is not always the first to look again.
		j.settle(store.Outcome{
			Action: store.Fail, Counts: j.lease.Counts, Delay: unknownDelay + rand.N(unknownDelay),
			Error: fmt.Sprintf("msgflux: the payload has the unknown encoding %d, and waits for a process that knows it", j.msg.Encoding),
		})
	case j.exhausted():
		cause := fmt.Errorf("msgflux: it has failed more often than WithRedelivery(%d) allows", j.route.redeliveries)
		if j.suspect() {
			cause = errors.New("msgflux: the process died or stalled each time that it ran this message")
		}
		j.result = new(dispatch.Failure(cause))
		j.settle(store.Outcome{Action: store.Bury, Counts: j.lease.Counts, Error: j.result.Text})
	case j.suspect():
		s.leases.QueueSuspect(&j.lease)
	default:
		j.Release()
	}
}

// Done turns the result of the dispatch into an outcome for the store.
func (j *durableJob) Done(_ *dispatch.Job, r dispatch.Result) {
	if !r.Began.IsZero() {
		j.consumer.Ran(r.Began, r.Took)
	}
	if j.InTx() {
		// The store knows whether the transaction committed. If so, it ignores this outcome.
		switch r.Verdict {
		case dispatch.Succeeded:
			r = dispatch.Failure(errNotCommitted)
		case dispatch.Postponed:
			r.Verdict = dispatch.Failed
		}
	}

	out := store.Outcome{Counts: j.counts()}
	switch r.Verdict {
	case dispatch.Succeeded:
		out.Action = store.Complete
	case dispatch.Interrupted:
		out.Action, out.Counts.Lapses = store.Release, j.lease.Counts.Lapses
	case dispatch.Postponed:
		out.Action, out.Delay, out.Error, j.result = store.Fail, r.Delay, r.Text, new(r)
		// Failures recorded while it was a suspect must not make it a dead letter at its next claim.
		out.Counts.Failures = min(out.Counts.Failures, j.route.redeliveries)
	default:
		out.Action, out.Error, j.result = store.Bury, r.Text, new(r)
		if out.Counts.Failures++; r.Verdict == dispatch.Failed && out.Counts.Failures <= j.route.redeliveries {
			out.Action, out.Delay = store.Fail, redeliveryDelay(j.route.redeliveryDelay, out.Counts.Failures)
		}
	}
	j.settle(out)
}

// counts resets the lapses, since a dispatch that has ended did not kill its process.
func (j *durableJob) counts() store.Counts {
	return store.Counts{Attempts: j.job.Attempts(), Failures: j.lease.Counts.Failures}
}

func (j *durableJob) settle(out store.Outcome) {
	j.consumer.source.leases.Settle(&j.lease, out, j.consumer.inLine(&j.msg))
}

// Settled frees the job's room, and reports a failure that the store has recorded.
func (j *durableJob) Settled(out store.Outcome, applied bool) {
	j.consumer.Settled(j.Size())
	switch log := j.consumer.source.cfg.logger; {
	case !applied || j.result == nil:
	case out.Action == store.Bury:
		j.route.Telemetry.Buried()
		log.Error("msgflux: a message became a dead letter", j.result.LogArgs(&j.job)...)
	default:
		j.consumer.WakeAt(time.Now().Add(out.Delay))
		if j.result.Verdict == dispatch.Failed {
			log.Warn("msgflux: a dispatch failed; the message will be delivered again", j.result.LogArgs(&j.job, "after", out.Delay)...)
		}
	}
}

// redeliveryDelay returns the wait after a delivery's nth failed dispatch.
func redeliveryDelay(first time.Duration, n int) (d time.Duration) {
	waits := loop.NewBackoff(first, dispatch.MaxBackoff)
	// Any first wait has reached the limit after this many doublings.
	for range min(max(n, 1), 64) {
		d = waits.NextBackOff()
	}
	return min(d, max(first, dispatch.MaxBackoff))
}
