package sqlitestore

import (
	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

// The values of msgflux_deliveries.state, as SQL. Of the deliveries in one line,
// the first has a state up to deadFirst and the others are blocked.
const (
	pending   = "1"
	failed    = "2"
	leased    = "3"
	deadFirst = "4"
	dead      = "5"
	blocked   = "6"

	// isDead is spelled as in the partial index, or SQLite would not use that.
	isDead = `state IN (` + deadFirst + `, ` + dead + `)`
)

// The same values, for Go.
const (
	statePending = iota + 1
	stateFailed
	stateLeased
	stateDeadFirst
	stateDead
	stateBlocked
)

// An application's ANALYZE may have found one row in a table that has since grown,
// and SQLite then prefers to read the whole table. So the statements name their
// indexes. A rowid has no name, and is looked up by a statement or a subquery of
// its own, which SQLite plans without statistics.
const (
	byMessageID   = ` INDEXED BY sqlite_autoindex_msgflux_messages_1 `
	byScheduleID  = ` INDEXED BY sqlite_autoindex_msgflux_schedules_1 `
	byDelivery    = ` INDEXED BY sqlite_autoindex_msgflux_deliveries_1 `
	byErrorSource = ` INDEXED BY msgflux_errors_delivery `
)

const (
	// selectDeliveries is what scanDelivery reads.
	selectDeliveries = `SELECT seq, consumer, route, ordering, key, attempts, due, state FROM msgflux_deliveries `

	// thisDelivery takes the first two parameters.
	thisDelivery = ` WHERE seq = ?1 AND consumer = ?2`

	selectDelivery = selectDeliveries + thisDelivery

	insertError = `INSERT INTO msgflux_errors (seq, consumer, at, error) VALUES (?, ?, ?, ?)`

	selectSurplusErrors = `SELECT id FROM msgflux_errors` + byErrorSource + thisDelivery + ` ORDER BY id DESC LIMIT -1 OFFSET ?3`
)

// delivery is what it takes to move a row of msgflux_deliveries on.
type delivery struct {
	seq, consumer, route int64
	order                store.Order
	key                  string // empty outside a line
	attempts             int
	due                  int64 // zero when blocked or dead
	state                int
}

func scanDelivery(row *sqlite3.Stmt) delivery {
	return delivery{
		seq: row.ColumnInt64(0), consumer: row.ColumnInt64(1), route: row.ColumnInt64(2),
		order: store.Order(row.ColumnInt(3)), key: row.ColumnText(4),
		attempts: row.ColumnInt(5), due: row.ColumnInt64(6), state: row.ColumnInt(7),
	}
}

func findDelivery(s *session, query string, args ...any) (delivery, bool) {
	for row := range s.rows(query, args...) {
		return scanDelivery(row), true
	}
	return delivery{}, false
}

// finish ends the delivery and moves its line on.
func (d delivery) finish(s *session, as store.State) {
	d.remove(s, as)
	d.advanceLine(s, s.now)
}

func (d delivery) remove(s *session, as store.State) {
	s.exec(`DELETE FROM msgflux_deliveries`+thisDelivery, d.seq, d.consumer)
	if as != store.Completed || d.attempts > 1 {
		s.exec(`INSERT INTO msgflux_finished (seq, consumer, state, attempts) VALUES (?, ?, ?, ?)`, d.seq, d.consumer, string(as), d.attempts)
	}
}

// recordError is followed by recordDeath if the delivery dies of the error.
func (d delivery) recordError(s *session, text string) {
	s.exec(insertError, d.seq, d.consumer, s.now, text)
	id := s.conn.raw.LastInsertRowID()
	s.exec(`UPDATE msgflux_deliveries SET last_error = ?3`+thisDelivery, d.seq, d.consumer, id)
	if watermark(s, errorsMark) == id-1 { // or an error of an older release has yet to be looked at
		setWatermark(s, errorsMark, id)
	}
	for _, id := range collect(s.rows(selectSurplusErrors, d.seq, d.consumer, store.KeptErrors), scanInteger) {
		s.exec(`DELETE FROM msgflux_errors WHERE id = ?`, id)
	}
}
