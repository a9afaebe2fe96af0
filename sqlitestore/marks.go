package sqlitestore

import (
	"time"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

// A mark is a row of msgflux_cancellations. It is put on a leased delivery, and goes when the
// lease ends. An older release ignores it and may put the delivery back, so claims and purges
// also end a marked delivery that is not leased.

const (
	// markPurgeBatch bounds the marks that one purge enforces.
	markPurgeBatch = 1000
	// markPatience is how long after its lease has lapsed a marked delivery waits for a claim.
	markPatience = time.Hour
)

const (
	// leaseEnd is that of the delivery which has the mark c, or NULL if that is not leased.
	leaseEnd = `(SELECT due FROM msgflux_deliveries WHERE seq = c.seq AND consumer = c.consumer AND state = ` + leased + `)`

	selectMarkedLeases = `SELECT seq FROM msgflux_cancellations c WHERE consumer = ?1 AND ` + leaseEnd + ` IS NOT NULL`
	selectLooseMarks   = `SELECT seq, erased, consumer FROM msgflux_cancellations c WHERE coalesce(` + leaseEnd + `, 0) < ?1 LIMIT ?2`

	deleteMark = `DELETE FROM msgflux_cancellations` + thisDelivery
)

type mark int

const (
	unmarked mark = iota
	markCancelled
	markErased
)

// marks are those of one consumer, by Seq.
type marks map[int64]mark

func loadMarks(s *session, consumer int64) (all marks) {
	for row := range s.rows(`SELECT seq, erased FROM msgflux_cancellations WHERE consumer = ?`, consumer) {
		if all == nil {
			all = marks{}
		}
		all[row.ColumnInt64(0)] = scanMark(row)
	}
	return all
}

// scanMark reads the second column.
func scanMark(row *sqlite3.Stmt) mark {
	if row.ColumnBool(1) {
		return markErased
	}
	return markCancelled
}

// stop ends a delivery as cancelled, or marks it if it is running. It reports whether it marked it.
func (d delivery) stop(s *session, m mark) (marked bool) {
	if marked = d.state == stateLeased && d.due > s.now; marked {
		s.exec(`INSERT OR REPLACE INTO msgflux_cancellations (seq, consumer, erased) VALUES (?, ?, ?)`, d.seq, d.consumer, m == markErased)
	} else {
		d.finish(s, store.Cancelled)
		s.exec(deleteMark, d.seq, d.consumer)
	}
	return marked
}

// enforce ends a marked delivery as cancelled, unless it has ended already.
func (m mark) enforce(s *session, seq, consumer int64) {
	if d, ok := findDelivery(s, selectDelivery, seq, consumer); ok {
		d.finish(s, store.Cancelled)
	}
	m.clear(s, seq, consumer)
}

// clear removes the mark of a delivery that has ended, and what that has left of an erased message.
func (m mark) clear(s *session, seq, consumer int64) {
	if m != unmarked {
		s.exec(deleteMark, seq, consumer)
	}
	if m == markErased {
		forgetOutcomes(s, seq)
		if !s.exists(selectDeliveriesOf, seq) {
			s.exec(`DELETE FROM msgflux_attributes WHERE seq = ?`, seq)
		}
	}
}

// purgeMarks enforces a batch of the marks that have outlived their leases, and reports
// whether more may remain.
func purgeMarks(s *session) (more bool) {
	type loose struct {
		seq, consumer int64
		mark          mark
	}
	batch := collect(s.rows(selectLooseMarks, s.after(-markPatience), markPurgeBatch), func(row *sqlite3.Stmt) loose {
		return loose{row.ColumnInt64(0), row.ColumnInt64(2), scanMark(row)}
	})
	for _, l := range batch {
		l.mark.enforce(s, l.seq, l.consumer)
	}
	return len(batch) == markPurgeBatch
}
