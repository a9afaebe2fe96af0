package msgflux

import (
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/deque"
	"github.com/msgflux-go/msgflux/store"
)

const (
	// suspectLapses is the number of lapsed leases that makes a delivery a suspect.
	suspectLapses = 2
	// minTrials is how many tries a suspect gets even with no redeliveries, since
	// one may end in a crash or an outage that is not its fault.
	minTrials = 3
	// unknownDelay is the least time for which a message that this release cannot read is left alone.
	unknownDelay = 5 * time.Second
)

var errNotCommitted = errors.New("msgflux: the handler called CompleteInTx, but its transaction did not commit")

// outcomes is the durable life cycle: it decides what the store is told about
// each job, and acts on the answer.
//
// A message that kills its process reports nothing, and takes down all that was
// claimed beside it. So a lapse costs nothing, but a delivery that has lapsed
// twice is a suspect: it is charged a failure before it runs, which its own
// outcome overwrites. Suspects run one at a time, so only the guilty one is left
// with the charge, and in the end becomes a dead letter.
type outcomes struct {
	settler    *settler
	leases     *leaseKeeper
	wakeups    *wakeups
	log        *slog.Logger
	unknownLog rate.Sometimes

	mu       sync.Mutex
	suspects deque.Deque[*job]
	onTrial  *job
	closed   bool
}

func (l *lease) suspect() bool { return l.counts.Lapses >= suspectLapses }

// exhausted reports whether the delivery had used up its redeliveries before it
// was claimed: by charges as a suspect, or because the limit has been lowered.
func (l *lease) exhausted() bool {
	return l.counts.Failures > l.job.route.redeliveries && (!l.suspect() || l.counts.Failures >= minTrials)
}

// record settles a job whose dispatch has ended.
func (o *outcomes) record(j *job, r result) {
	l := j.lease
	if l.inTx.Load() {
		// The store knows whether the transaction committed. If so, it ignores this.
		switch r.verdict {
		case succeeded:
			r = failure(errNotCommitted)
		case postponed:
			r.verdict = failed
		}
	}

	out := store.Outcome{Lease: l.Lease, Counts: store.Counts{Attempts: int(j.attempts.Load()), Failures: l.counts.Failures}}
	switch r.verdict {
	case succeeded:
		out.Action = store.Complete
	case interrupted:
		out.Action, out.Counts.Lapses = store.Release, l.counts.Lapses
	case postponed:
		out.Action, out.Delay, out.Error = store.Fail, r.delay, r.text
		out.Counts.Failures = min(out.Counts.Failures, j.route.redeliveries) // it has survived any trial
	default:
		out.Action, out.Error = store.Bury, r.text
		if out.Counts.Failures++; r.verdict == failed && out.Counts.Failures <= j.route.redeliveries {
			out.Action, out.Delay = store.Fail, redeliveryDelay(j.route.redeliveryDelay, out.Counts.Failures)
		}
	}
	s := settlement{job: j, outcome: out}
	if r.verdict != succeeded {
		s.result = new(r)
	}
	o.settler.submit(s)
	o.endTrial(j)
}

// release hands back jobs that never started, free of charge.
func (o *outcomes) release(jobs []*job) {
	for _, j := range jobs {
		o.record(j, result{verdict: interrupted})
	}
}

// divert takes claimed jobs that cannot simply be queued.
func (o *outcomes) divert(jobs []*job) {
	for _, j := range jobs {
		switch l := j.lease; {
		case !codec.Known(j.msg.Encoding):
			o.unknownLog.Do(func() {
				o.log.Warn("msgflux: leaving messages in an unknown encoding for a newer release", j.logArgs("encoding", j.msg.Encoding)...)
			})
			// The wait is random so that this process is not always the first to look again.
			o.settler.submit(settlement{job: j, outcome: store.Outcome{
				Lease: l.Lease, Action: store.Fail, Counts: l.counts, Delay: unknownDelay + rand.N(unknownDelay),
				Error: fmt.Sprintf("msgflux: the payload has the unknown encoding %d, and waits for a process that knows it", j.msg.Encoding),
			}})
		case l.exhausted():
			cause := fmt.Errorf("msgflux: it has failed more often than WithRedelivery(%d) allows", j.route.redeliveries)
			if l.suspect() {
				cause = errors.New("msgflux: the process died or stalled each time that it ran this message")
			}
			r := failure(cause)
			o.settler.submit(settlement{job: j, result: &r,
				outcome: store.Outcome{Lease: l.Lease, Action: store.Bury, Counts: l.counts, Error: r.text}})
		case !l.suspect() || !o.detain(j):
			o.release([]*job{j})
		}
	}
}

func (o *outcomes) detain(j *job) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed {
		return false
	}
	o.suspects.PushBack(j)
	o.nextTrial()
	return true
}

// nextTrial charges the next suspect. Outcomes are written in order, so the last
// suspect is cleared before this one can end the process. o.mu is held.
func (o *outcomes) nextTrial() {
	for o.onTrial == nil && o.suspects.Len() > 0 {
		j := o.suspects.PopFront()
		out := store.Outcome{Lease: j.lease.Lease, Action: store.Release, Counts: j.lease.counts}
		// One that can no longer run goes back at once: a trial each would keep the
		// others waiting for a write each.
		if !j.leaseLost() {
			o.onTrial, out.Action = j, store.Keep
			out.Counts.Attempts++
			out.Counts.Failures++
		}
		o.settler.submit(settlement{job: j, outcome: out})
	}
}

func (o *outcomes) endTrial(j *job) {
	if !j.lease.suspect() {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.onTrial == j {
		o.onTrial = nil
		o.nextTrial()
	}
}

// close hands back the suspects that are waiting.
func (o *outcomes) close() {
	o.mu.Lock()
	o.closed = true
	var waiting []*job
	for o.suspects.Len() > 0 {
		waiting = append(waiting, o.suspects.PopFront())
	}
	o.mu.Unlock()
	o.release(waiting)
}

// written acts on settlements that the settler is done with.
func (o *outcomes) written(batch []settlement) {
	var wake []string
	for i := range batch {
		s := &batch[i]
		j, f := s.job, s.job.route.consumer.feed
		if s.outcome.Action == store.Keep {
			if !s.applied || !f.readmit(j) {
				o.release([]*job{j})
			}
			continue
		}
		o.leases.forget(j.lease)
		f.settled(j)
		if (s.outcome.Action == store.Release || j.inLine()) && !slices.Contains(wake, f.consumer.name) {
			wake = append(wake, f.consumer.name)
		}
		if s.applied && s.result != nil {
			o.report(s)
		}
	}
	o.wakeups.announce(wake)
}

func (o *outcomes) report(s *settlement) {
	j := s.job
	switch s.outcome.Action {
	case store.Bury:
		j.route.telemetry.Buried()
		o.log.Error("msgflux: a message became a dead letter", s.result.logArgs(j)...)
	case store.Fail:
		j.route.consumer.feed.wakeAt(time.Now().Add(s.outcome.Delay))
		if s.result.verdict == failed {
			o.log.Warn("msgflux: a dispatch failed; the message will be delivered again", s.result.logArgs(j, "after", s.outcome.Delay)...)
		}
	}
}

// inLine reports whether other messages may be waiting for this one to end.
func (j *job) inLine() bool { return j.msg.Key != "" && j.route.consumer.feed.ordered.Load() }
