package msgflux

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/gate"
	"github.com/msgflux-go/msgflux/internal/lease"
	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/text"
	"github.com/msgflux-go/msgflux/internal/wakeup"
	"github.com/msgflux-go/msgflux/store"
)

// This file decides what the store is told about a claimed delivery.

const (
	// suspectLapses is the number of lapsed leases that makes a delivery a suspect.
	// A message that kills its process reports no failure, and the leases of all that was
	// claimed beside it lapse too. So one lapse is not held against a delivery. A suspect
	// has a failure recorded before it runs, which stays if the process dies again.
	suspectLapses = 2
	// minTrials is how many tries a suspect gets even with no redeliveries, since
	// one may end in a crash or an outage that is not its fault.
	minTrials = 3
	// unknownDelay is the least time for which a message that this process cannot read is left alone.
	unknownDelay = 5 * time.Second
)

var errNotCommitted = errors.New("msgflux: the handler called CompleteInTx, but its transaction did not commit")

// durableJob is one claimed delivery. It waits as a [prefetch.Item], runs as the
// [dispatch.Leased] origin of its job, and is the [lease.Holder] until it is settled.
type durableJob struct {
	job         dispatch.Job
	lease       lease.Lease
	pass        gate.Pass
	msg         store.Message
	route       *route
	consumer    *durableConsumer
	result      *dispatch.Result // what to report once the outcome is stored, if anything
	joins       bool             // the store put it in the batch of the delivery before it
	due         time.Time        // by this process's clock
	waited, ran time.Duration    // ran is zero if no dispatch began
}

var _ dispatch.Leased = (*durableJob)(nil)

// newLease makes the job for a delivery, and returns its lease, whose Holder it is.
func (c *durableConsumer) newLease(asked gate.Request, d *store.Delivery) *lease.Lease {
	j := &durableJob{msg: d.Message, route: c.routes[d.Message.Type], consumer: c, joins: d.Joins, due: asked.Sent.Add(-d.Waited)}
	j.job.Init(&j.msg, &j.route.Route, j, d.Counts.Attempts)
	if d.ExpiresIn > 0 {
		j.job.Expires = new(asked.Sent.Add(d.ExpiresIn))
	}
	j.lease.Lease, j.lease.Counts, j.lease.Holder = d.Lease, d.Counts, j
	j.pass.Init(c.gate, asked, d, &j.msg, &j.lease.Lease)
	return &j.lease
}

func (j *durableJob) size() int      { return len(j.msg.Payload) }
func (j *durableJob) Tenant() string { return j.msg.Tenant }
func (j *durableJob) runnable() bool {
	return j.route.codecs.lacking(&j.msg) == nil && !j.suspect() && !j.exhausted()
}
func (j *durableJob) Release()      { j.consumer.source.leases.Release(&j.lease) }
func (j *durableJob) Stopped() bool { return j.pass.Stopped() }
func (j *durableJob) Lose()         { j.job.Cancel(ErrLeaseLost) }
func (j *durableJob) InTx() bool    { return j.lease.InTx.Load() }

func (j *durableJob) Admit() (time.Duration, error) { return j.pass.Admit() }

// RunSuspect runs a batch consumer's suspect as a batch of one.
func (j *durableJob) RunSuspect() bool {
	if j.consumer.batched {
		return j.consumer.Requeue(j.consumer.newBatch([]*dispatch.Job{&j.job}, false))
	}
	return j.consumer.Requeue(j)
}

func (j *durableJob) Judge(r dispatch.Result) dispatch.Result {
	j.consumer.Failed(j)
	return j.pass.Judge(r)
}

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

// handleUnqueued deals with a delivery that cannot simply be queued.
func (j *durableJob) handleUnqueued() {
	switch s, lacking := j.consumer.source, j.route.codecs.lacking(&j.msg); {
	case lacking != nil:
		j.consumer.telemetry.Unreadable()
		s.unknownLog.Do(func() {
			s.cfg.logger.Warn("msgflux: leaving messages for a process that can read them", j.job.LogArgs("error", lacking)...)
		})
		// The wait is random so that this process is not always the first to look again.
		j.settle(store.Outcome{
			Action: store.Fail, Counts: j.lease.Counts, Delay: unknownDelay + rand.N(unknownDelay),
			Error: text.CleanError(lacking.Error() + "; it waits for a process that can read it"),
		}, lease.Lazy)
	case j.exhausted():
		cause := fmt.Errorf("msgflux: it has failed more often than WithRedelivery(%d) allows", j.route.redeliveries)
		if j.suspect() {
			cause = errors.New("msgflux: the process died or stalled each time that it ran this message")
		}
		j.result = new(dispatch.Failure(cause))
		j.settle(store.Outcome{Action: store.Bury, Counts: j.lease.Counts, Error: j.result.Text}, lease.Lazy)
	case j.suspect() && (!j.joins || !j.consumer.gate.Share().Limited()): // it needs a place of its own
		s.leases.QueueSuspect(&j.lease)
	default:
		j.Release()
	}
}

// Done turns the result of the dispatch into an outcome for the store.
func (j *durableJob) Done(_ *dispatch.Job, r dispatch.Result) {
	haste := lease.Lazy
	if j.consumer.batched || j.consumer.Ran(j, r.Began, r.Took) { // a batch is worth a write of its own
		haste = lease.Prompt
	}
	if !r.Began.IsZero() && j.consumer.source.history != nil {
		j.waited, j.ran = r.Began.Sub(j.due), max(r.Took, 1)
		j.consumer.telemetry.Waited(j.waited)
	}
	changes := j.pass.Conclude(r)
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
	case dispatch.Expired:
		out.Action, out.Error = store.Expire, r.Text
	case dispatch.Interrupted:
		out.Action, out.Counts.Lapses = store.Release, j.lease.Counts.Lapses
	case dispatch.Postponed, dispatch.Held:
		out.Action, out.Error, j.result = store.Fail, r.Text, new(r)
		// One that is held is due at once. That puts it behind the others, so probes take turns.
		if r.Verdict == dispatch.Postponed {
			out.Delay = r.Delay
		}
		// Failures recorded while it was a suspect must not make it a dead letter at its next claim.
		out.Counts.Failures = min(out.Counts.Failures, j.route.redeliveries)
	default:
		out.Action, out.Error, j.result = store.Bury, r.Text, new(r)
		if out.Counts.Failures++; r.Verdict == dispatch.Failed && out.Counts.Failures <= j.route.redeliveries {
			out.Action, out.Delay = store.Fail, redeliveryDelay(j.route.redeliveryDelay, out.Counts.Failures)
		} else {
			j.pass.Buried()
		}
	}
	if j.job.Expires != nil { // it must come up in time to expire, and free its key
		out.Delay = min(out.Delay, max(time.Until(*j.job.Expires), 0))
	}
	j.logHolds(changes, r)
	j.settle(out, haste, changes...)
}

// logHolds reports the holds that a dispatch raises or lifts.
func (j *durableJob) logHolds(changes []store.HoldChange, r dispatch.Result) {
	for _, change := range changes {
		log, args := j.consumer.source.cfg.logger, []any{"consumer", j.consumer.name}
		if change.Scope.OfTenant {
			args = append(args, "tenant", j.msg.Tenant)
		}
		switch change.Action {
		case store.RaiseHold:
			j.consumer.holdLog.Do(func() {
				log.Warn("msgflux: holding work until a probe succeeds", append(args, "for", change.For, "error", r.Text)...)
			})
		case store.LiftHold:
			log.Info("msgflux: a probe succeeded, so its hold is lifted", args...)
		}
	}
}

// counts resets the lapses, since a dispatch that has ended did not kill its process.
func (j *durableJob) counts() store.Counts {
	return store.Counts{Attempts: j.job.Attempts(), Failures: j.lease.Counts.Failures}
}

// settle has the outcome written at once if other work waits for it: for its key, for its
// place under a limit, or for its turn as a probe.
func (j *durableJob) settle(out store.Outcome, haste lease.Haste, changes ...store.HoldChange) {
	c := j.consumer
	if c.inLine(&j.msg) || j.pass.Probing() {
		haste = lease.Awaited
	} else if c.hasPlaces() {
		haste = lease.Prompt
	}
	c.source.leases.Settle(&j.lease, out, haste, changes...)
}

// Settled frees the job's room, and reports a failure that the store has recorded.
func (j *durableJob) Settled(out store.Outcome, applied bool) {
	if j.consumer.Settled(j.size()); j.consumer.hasPlaces() {
		j.consumer.offerPlace()
	}
	if applied {
		j.consumer.source.history.Add(j.consumer.name, j.tally(out.Action))
	} else if j.InTx() { // its own transaction has completed it, unless it was taken over
		j.consumer.source.history.Add(j.consumer.name, j.tally(store.Complete))
	}
	if j.pass.Settled() {
		j.consumer.source.wakeups.Wake([]string{wakeup.Check})
	}
	switch log := j.consumer.source.cfg.logger; {
	case applied && out.Action == store.Expire:
		j.consumer.telemetry.Expired(1)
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

func (j *durableJob) tally(action store.Action) (t store.Tally) {
	if j.ran > 0 {
		t = store.Tally{Dispatches: 1, Waited: store.Seconds(j.waited.Seconds()), Ran: store.Seconds(j.ran.Seconds())}
	}
	switch action {
	case store.Complete:
		t.Completed = 1
	case store.Fail:
		t.Failed = 1
	case store.Bury:
		t.Dead = 1
	case store.Expire:
		t.Expired = 1
	}
	return t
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
