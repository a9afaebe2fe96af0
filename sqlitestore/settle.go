package sqlitestore

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

const (
	// thisLease is the fence. It takes the first three parameters.
	thisLease = thisDelivery + ` AND token = ?3`

	renewLease = `UPDATE OR FAIL msgflux_deliveries SET due = ?4` + thisLease

	// heldRun is the fence for a run of deliveries, and heldUnlined for one outside any line.
	heldRun     = ` FROM msgflux_deliveries WHERE seq BETWEEN ?1 AND ?2 AND consumer = ?3 AND token = ?4`
	heldUnlined = heldRun + ` AND key IS NULL`

	selectStoredAt = `SELECT stored_at FROM msgflux_messages WHERE seq = ?`

	setCounts = `UPDATE msgflux_deliveries SET attempts = ?3, failures = ?4, lapses = ?5` + thisDelivery

	endLease = `UPDATE msgflux_deliveries SET token = NULL, state = ?3, due = nullif(?4, 0)` + thisDelivery
)

// Renew implements [store.Store].
func (s *Store) Renew(ctx context.Context, req store.RenewRequest) (store.FencedResult, error) {
	var res store.FencedResult
	err := s.db.write(ctx, unsynced, func(s *session) {
		ids := consumerIDs{}
		for _, l := range req.Leases {
			if s.exec(renewLease, l.Seq, ids.of(s, l.Consumer), l.Token, s.after(req.Duration)) == 0 {
				res.Stale = append(res.Stale, l)
			}
		}
	})
	return answer("renew", res, err)
}

// Settle implements [store.Store].
func (s *Store) Settle(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
	outcomes, known := slices.Clone(req.Outcomes), causes{}
	slices.SortFunc(outcomes, byLease)
	for _, o := range outcomes {
		if o.Action == store.Bury {
			known.of(o.Error)
		}
	}
	var res store.FencedResult
	err := s.db.write(ctx, unsynced, func(s *session) {
		for own := range runs(outcomes, func(a, b store.Outcome) bool { return a.Lease.Consumer == b.Lease.Consumer }) {
			res.Stale = append(res.Stale, newSettler(s, own[0].Lease.Consumer, known).settleAll(s, own)...)
		}
	})
	return answer("settle", res, err)
}

func byLease(a, b store.Outcome) int {
	return cmp.Or(cmp.Compare(a.Lease.Consumer, b.Lease.Consumer), cmp.Compare(a.Lease.Seq, b.Lease.Seq))
}

// settler applies the outcomes of one consumer.
type settler struct {
	consumer int64
	marks    marks
	causes   causes
}

func newSettler(s *session, name string, known causes) settler {
	consumer := consumerIDs{}.of(s, name)
	return settler{consumer, loadMarks(s, consumer), known}
}

// settleAll takes outcomes by rising Seq, and returns the leases that were not current.
func (t settler) settleAll(s *session, outcomes []store.Outcome) (stale []store.Lease) {
	isMarked := func(o store.Outcome) bool { return t.marks[o.Lease.Seq] != unmarked }
	for run := range runs(outcomes, succeededTogether) {
		if !slices.ContainsFunc(run, isMarked) && completeRun(s, t.consumer, run) {
			continue
		}
		for _, o := range run {
			if !t.settle(s, o) {
				stale = append(stale, o.Lease)
			}
		}
	}
	return stale
}

// canComplete reports whether every lease is current, and none of an erased message.
func (t settler) canComplete(s *session, outcomes []store.Outcome) bool {
	for run := range runs(outcomes, leasedTogether) {
		first, last := run[0].Lease, run[len(run)-1].Lease
		if s.integer(`SELECT count(*)`+heldRun, first.Seq, last.Seq, t.consumer, first.Token) != int64(len(run)) {
			return false
		}
	}
	return !slices.ContainsFunc(outcomes, func(o store.Outcome) bool { return t.marks[o.Lease.Seq] == markErased })
}

func succeededAtOnce(o store.Outcome) bool {
	return o.Action == store.Complete && o.Counts.Attempts <= 1
}

func leasedTogether(a, b store.Outcome) bool {
	a.Lease.Seq++
	return a.Lease == b.Lease
}

func succeededTogether(a, b store.Outcome) bool {
	return leasedTogether(a, b) && succeededAtOnce(a) && succeededAtOnce(b)
}

// completeRun is the usual case: first-try successes, all current and outside any
// line, of which nothing is kept. In any other it does nothing and reports false.
func completeRun(s *session, consumer int64, run []store.Outcome) bool {
	first, last, token := run[0].Lease.Seq, run[len(run)-1].Lease.Seq, run[0].Lease.Token
	return succeededAtOnce(run[0]) &&
		(len(run) == 1 || s.integer(`SELECT count(*)`+heldUnlined, first, last, consumer, token) == int64(len(run))) &&
		s.exec(`DELETE`+heldUnlined, first, last, consumer, token) > 0
}

// settle reports false if the lease is not current.
func (t settler) settle(s *session, o store.Outcome) bool {
	seq, consumer, token := o.Lease.Seq, t.consumer, o.Lease.Token
	d, current := findDelivery(s, selectDeliveries+thisLease, seq, consumer, token)
	if !current {
		return false
	}
	d.attempts = o.Counts.Attempts
	switch marked := t.marks[seq]; {
	case o.Action == store.Complete:
		d.finish(s, store.Completed)
		marked.clear(s, seq, consumer)
	case o.Action != store.Keep && marked != unmarked:
		d.finish(s, store.Cancelled)
		marked.clear(s, seq, consumer)
	case o.Action == store.Expire:
		if o.Error != "" {
			d.recordError(s, o.Error)
		}
		d.finish(s, store.Expired)
	default:
		s.exec(setCounts, seq, consumer, o.Counts.Attempts, o.Counts.Failures, o.Counts.Lapses)
		if o.Action != store.Keep {
			t.putBack(s, d, o)
		}
	}
	return true
}

// putBack ends the lease of a delivery that stays unfinished, unless a newer value replaces it.
func (t settler) putBack(s *session, d delivery, o store.Outcome) {
	seq, consumer := d.seq, d.consumer
	order := orderOf(s, consumer) // the present one, which may not be the delivery's
	d = d.adoptKey(s, order)
	next := s.now // when a newer value is due that replaces this one
	switch o.Action {
	case store.Release:
		// Every later delivery became due after this message was stored.
		next = min(next, s.integer(selectStoredAt, seq))
		d.state, d.due = statePending, next
	case store.Fail:
		d.recordError(s, o.Error)
		d.state, d.due = stateFailed, s.after(o.Delay)
	case store.Bury:
		d.recordError(s, o.Error)
		recordDeath(s, d.route, seq, store.Failure{At: timeAt(s.now), Error: o.Error}, t.causes)
		d.state, d.due = stateDead, 0
		if d.key != "" && order == store.Ordered {
			d.state = stateDeadFirst
		}
	default:
		s.fail(fmt.Errorf("%w: unknown action %d", store.ErrRejected, o.Action))
	}
	s.exec(endLease, seq, consumer, d.state, d.due)
	if d.outdated(s) {
		d.remove(s, store.Superseded)
	}
	d.takePlace(s, order)
	d.advanceLine(s, next)
}
