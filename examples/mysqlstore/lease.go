package mysqlstore

import (
	"context"
	"fmt"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

var dueDeliveries = queue{
	find: `
		SELECT seq, due_at, seq FROM msgflux_deliveries FORCE INDEX (by_due)
		WHERE consumer = ? AND type IN (%s) AND due_at <= ` + now + `
			AND (due_at > ? OR due_at = ? AND seq > ?)
		ORDER BY due_at, seq LIMIT ?`,
	lock: `
		SELECT seq, size, attempts, failures, lapses + (token IS NOT NULL), seq
		FROM msgflux_deliveries FORCE INDEX (PRIMARY)
		WHERE consumer = ? AND type IN (%s) AND due_at <= ` + now + ` AND seq IN (%s)
		FOR UPDATE SKIP LOCKED`,
}

// A lease puts due_at off until it runs out, so a lapsed lease simply comes due again.
// MySQL assigns from left to right, so takeLeases must set lapses before token.
const (
	takeLeases = `
		UPDATE msgflux_deliveries FORCE INDEX (PRIMARY)
		SET lapses = lapses + (token IS NOT NULL), token = ?, due_at = ` + now + ` + ?
		WHERE consumer = ? AND seq IN (%s)`
	readMessages = `SELECT ` + messageColumns + `, seq FROM msgflux_messages FORCE INDEX (by_seq) WHERE seq IN (%s)`
)

// Claim implements [store.Store].
func (s *Store) Claim(ctx context.Context, req store.ClaimRequest) (res store.ClaimResult, err error) {
	err = transact(ctx, s.writes, func(q *session) {
		for _, want := range req.Wants {
			taken, more := pick(q, want, req.Token)
			if more {
				res.More = append(res.More, want.Consumer)
			}
			messages := map[int64]store.Message{}
			lists(taken, "?", func(d store.Delivery) []any { return []any{d.Lease.Seq} }, func(list string, seqs []any) {
				q.exec(fmt.Sprintf(takeLeases, list), append([]any{req.Token, req.Duration.Microseconds(), want.Consumer}, seqs...)...)
				for _, h := range query(q, func(h *holder) []any { return append(messageFields(&h.Message), &h.seq) }, fmt.Sprintf(readMessages, list), seqs...) {
					messages[h.seq] = h.Message
				}
			})
			for _, d := range taken {
				d.Message = messages[d.Lease.Seq]
				res.Deliveries = append(res.Deliveries, d)
			}
		}
	})
	return res, err
}

// pick locks the deliveries that have been due longest, and returns them without their messages.
func pick(q *session, want store.Want, token int64) (taken []store.Delivery, more bool) {
	type row struct {
		seq    int64
		size   int
		counts store.Counts
	}
	due := lockDue[int64](q, dueDeliveries, func(r *row) []any {
		return []any{&r.seq, &r.size, &r.counts.Attempts, &r.counts.Failures, &r.counts.Lapses}
	}, want.Types, want.Limit, want.Consumer)
	bytes := 0
	for _, r := range due {
		if bytes >= want.MaxBytes {
			return taken, true
		}
		bytes += r.size
		taken = append(taken, store.Delivery{Lease: store.Lease{Consumer: want.Consumer, Seq: r.seq, Token: token}, Counts: r.counts})
	}
	return taken, len(due) == want.Limit
}

// The fence is the token alone. A lease that has run out is current until it is taken over.
const (
	findLeases = `
		SELECT seq, consumer, token FROM msgflux_deliveries FORCE INDEX (PRIMARY)
		WHERE (seq, consumer, token) IN (%s) `
	extendLeases = `
		UPDATE msgflux_deliveries FORCE INDEX (PRIMARY) SET due_at = ` + now + ` + ?
		WHERE (seq, consumer, token) IN (%s)`
	removeDeliveries = `
		DELETE d FROM msgflux_deliveries d FORCE INDEX (PRIMARY)
		WHERE (seq, consumer, token) IN (%s)`
)

func leaseValues(l store.Lease) []any { return []any{l.Seq, l.Consumer, l.Token} }

// fence splits the leases into those that it finds and the rest. lock is a locking clause, or empty.
func fence(q *session, leases []store.Lease, lock string) (current, rest []store.Lease) {
	found := map[store.Lease]bool{}
	lists(leases, "(?, ?, ?)", leaseValues, func(list string, args []any) {
		for _, l := range query(q, func(l *store.Lease) []any { return []any{&l.Seq, &l.Consumer, &l.Token} }, fmt.Sprintf(findLeases, list)+lock, args...) {
			current, found[l] = append(current, l), true
		}
	})
	return current, slices.DeleteFunc(slices.Clone(leases), func(l store.Lease) bool { return found[l] })
}

// Renew implements [store.Store]. It skips a delivery that is locked, as by a transaction
// that is completing it. Claims skip that one too.
func (s *Store) Renew(ctx context.Context, req store.RenewRequest) (res store.FencedResult, err error) {
	err = transact(ctx, s.renewals, func(q *session) {
		locked, rest := fence(q, req.Leases, "FOR UPDATE SKIP LOCKED")
		lists(locked, "(?, ?, ?)", leaseValues, func(list string, args []any) {
			q.exec(fmt.Sprintf(extendLeases, list), append([]any{req.Duration.Microseconds()}, args...)...)
		})
		_, res.Stale = fence(q, rest, "")
	})
	return res, err
}

const recordOutcome = `
	UPDATE msgflux_deliveries FORCE INDEX (PRIMARY)
	SET %s attempts = ?, failures = ?, lapses = ?, last_error = COALESCE(NULLIF(?, ''), last_error)
	WHERE (seq, consumer, token) IN (%s)`

// Settle implements [store.Store]. Outcomes that differ only in their leases share a statement.
func (s *Store) Settle(ctx context.Context, req store.SettleRequest) (res store.FencedResult, err error) {
	var leases []store.Lease
	alike := map[store.Outcome][]store.Lease{}
	for _, o := range req.Outcomes {
		l := o.Lease
		o.Lease = store.Lease{}
		leases, alike[o] = append(leases, l), append(alike[o], l)
	}
	err = transact(ctx, s.writes, func(q *session) {
		_, res.Stale = fence(q, leases, "FOR UPDATE")
		for o, leases := range alike {
			lists(leases, "(?, ?, ?)", leaseValues, func(list string, args []any) { settle(q, o, list, args) })
		}
	})
	return res, err
}

func settle(q *session, o store.Outcome, list string, leases []any) {
	set := "" // Keep sets only the counts
	switch o.Action {
	case store.Complete:
		q.exec(fmt.Sprintf(removeDeliveries, list), leases...)
		return
	case store.Fail:
		set = fmt.Sprintf("token = NULL, due_at = %s + %d,", now, o.Delay.Microseconds())
	case store.Release:
		set = "token = NULL, due_at = made_at,"
	case store.Bury:
		set = "token = NULL, due_at = NULL,"
	}
	q.exec(fmt.Sprintf(recordOutcome, set, list), append([]any{o.Counts.Attempts, o.Counts.Failures, o.Counts.Lapses, o.Error}, leases...)...)
}
