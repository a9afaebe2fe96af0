package sqlitestore

import (
	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

// A dead letter gets its row in msgflux_deaths as it dies, and triggers remove the row. One
// that an older release buried has none until a purge has caught up with it. Such uncaused dead
// letters are found by their last errors, whose ids lie above a watermark.

// causeBatch bounds the errors that one purge looks at.
const causeBatch = 1000

const (
	countDeath = `
		INSERT INTO msgflux_causes (route, cause, deaths) VALUES (?, ?, 1)
		ON CONFLICT DO UPDATE SET deaths = deaths + 1
		RETURNING id`

	insertDeath = `INSERT INTO msgflux_deaths (route, seq, cause, at, error) VALUES (?, ?, ?, ?, ?)`

	// uncausedRoute is the route of the uncaused dead letter whose last error is e, or NULL.
	uncausedRoute = `(
		SELECT d.route FROM msgflux_deliveries d
		WHERE d.seq = e.seq AND d.consumer = e.consumer AND d.last_error = e.id AND +d.` + isDead + `
			AND NOT EXISTS (SELECT 1 FROM msgflux_deaths WHERE route = d.route AND seq = d.seq))`

	selectUnexamined = `SELECT e.at, e.error, e.seq, ` + uncausedRoute + `, e.id FROM msgflux_errors e WHERE e.id > ?1 ORDER BY e.id LIMIT ?2`
)

// causes remembers, for one call, the causes of errors. Finding one takes long enough
// that it is done before the lock is taken.
type causes map[string]string

func (known causes) of(text string) string {
	cause, ok := known[text]
	if !ok {
		cause = store.Cause(text)
		known[text] = cause
	}
	return cause
}

func recordDeath(s *session, route, seq int64, f store.Failure, known causes) {
	s.exec(insertDeath, route, seq, s.integer(countDeath, route, known.of(f.Error)), f.At.UnixMicro(), f.Error)
}

// examinedUpTo returns the watermark of errors, and whether any error lies above it.
func examinedUpTo(s *session) (id int64, behind bool) {
	id = watermark(s, errorsMark)
	return id, id < s.integer(`SELECT max(id) FROM msgflux_errors`)
}

// unexamined is an error above the watermark.
type unexamined struct {
	store.Failure
	id, seq int64
	route   int64 // zero unless it is the last error of an uncaused dead letter
}

func nextUnexamined(s *session) []unexamined {
	from, behind := examinedUpTo(s)
	if !behind {
		return nil
	}
	return collect(s.rows(selectUnexamined, from, causeBatch), scanUnexamined)
}

func scanUnexamined(row *sqlite3.Stmt) unexamined {
	return unexamined{Failure: scanFailure(row), seq: row.ColumnInt64(2), route: row.ColumnInt64(3), id: row.ColumnInt64(4)}
}

// prepare finds the causes that catchUp is about to need. It only reads.
func (known causes) prepare(s *session) {
	for _, e := range nextUnexamined(s) {
		if e.route != 0 {
			known.of(e.Error)
		}
	}
}

// catchUp gives causes to a batch of the dead letters that have none, and reports whether
// more may remain.
func (known causes) catchUp(s *session) (more bool) {
	batch := nextUnexamined(s)
	for _, e := range batch {
		if e.route != 0 {
			recordDeath(s, e.route, e.seq, e.Failure, known)
		}
	}
	if len(batch) > 0 {
		setWatermark(s, errorsMark, batch[len(batch)-1].id)
	}
	return len(batch) == causeBatch
}
