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

	// heldUnlined is the fence for a run of deliveries outside any line.
	heldUnlined = ` FROM msgflux_deliveries WHERE seq BETWEEN ?1 AND ?2 AND consumer = ?3 AND token = ?4 AND key IS NULL`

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
	outcomes := slices.Clone(req.Outcomes)
	slices.SortFunc(outcomes, func(a, b store.Outcome) int {
		return cmp.Or(cmp.Compare(a.Lease.Consumer, b.Lease.Consumer), cmp.Compare(a.Lease.Seq, b.Lease.Seq))
	})
	var res store.FencedResult
	err := s.db.write(ctx, unsynced, func(s *session) {
		ids := consumerIDs{}
		for run := range runs(outcomes, succeededTogether) {
			consumer := ids.of(s, run[0].Lease.Consumer)
			if completeRun(s, consumer, run) {
				continue
			}
			for _, o := range run {
				if !settle(s, consumer, o) {
					res.Stale = append(res.Stale, o.Lease)
				}
			}
		}
	})
	return answer("settle", res, err)
}

func succeededAtOnce(o store.Outcome) bool {
	return o.Action == store.Complete && o.Counts.Attempts <= 1
}

func succeededTogether(a, b store.Outcome) bool {
	a.Lease.Seq++
	return a.Lease == b.Lease && succeededAtOnce(a) && succeededAtOnce(b)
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
func settle(s *session, consumer int64, o store.Outcome) bool {
	seq, token := o.Lease.Seq, o.Lease.Token
	d, current := findDelivery(s, selectDeliveries+thisLease, seq, consumer, token)
	if !current {
		return false
	}
	d.attempts = o.Counts.Attempts
	if o.Action == store.Complete {
		d.finish(s, store.Completed)
		return true
	}
	s.exec(setCounts, seq, consumer, o.Counts.Attempts, o.Counts.Failures, o.Counts.Lapses)
	if o.Action == store.Keep {
		return true
	}
	order := orderOf(s, consumer) // the present one, which may not be the delivery's
	d = d.adoptKey(s, order)
	next := s.now // when a newer value is due that replaces this one
	switch o.Action {
	case store.Release:
		// Every later delivery became due after this message was stored.
		next = min(next, s.integer(`SELECT stored_at FROM msgflux_messages WHERE seq = ?`, seq))
		d.state, d.due = statePending, next
	case store.Fail:
		d.recordError(s, o.Error)
		d.state, d.due = stateFailed, s.after(o.Delay)
	case store.Bury:
		d.recordError(s, o.Error)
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
	return true
}
