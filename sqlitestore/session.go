package sqlitestore

import (
	"context"
	"errors"
	"iter"
	"math"
	"time"

	"github.com/ncruces/go-sqlite3"
)

// session runs the statements of one call. Its first error sticks: later
// statements do nothing and find nothing, and the transaction is rolled back, so
// the code between reads as a list of steps.
type session struct {
	ctx  context.Context
	conn *conn
	// now is the store's clock, read once the transaction has begun.
	now int64
	err error
}

// transact runs work in a transaction of the session's own. After an error,
// [conn.run] rolls it back.
func (s *session) transact(begin string, work func(*session)) {
	if s.exec(begin); s.err != nil {
		return
	}
	s.now = time.Now().UnixMicro()
	work(s)
	// An interrupt could be reported for a commit that took effect.
	defer s.conn.raw.SetInterrupt(s.conn.raw.SetInterrupt(context.Background()))
	s.exec(`COMMIT`)
}

// nest runs work inside the application's transaction, whole or not at all.
func (s *session) nest(work func(*session)) {
	if s.exec(`SAVEPOINT msgflux`); s.err != nil {
		return
	}
	s.now = time.Now().UnixMicro()
	work(s)
	// After some errors SQLite has rolled back already.
	if s.exec(`RELEASE msgflux`); s.err != nil && !s.conn.raw.GetAutocommit() {
		s.err = errors.Join(s.err, s.conn.raw.Exec(`ROLLBACK TO msgflux; RELEASE msgflux`))
	}
}

// after is the time that lies d from now.
func (s *session) after(d time.Duration) int64 { return s.now + d.Microseconds() }

// notBefore is after, rounded up.
func (s *session) notBefore(d time.Duration) int64 {
	if d%time.Microsecond > 0 {
		return s.after(d) + 1
	}
	return s.after(d)
}

// until is the time from now to at, or zero if that has passed.
func (s *session) until(at int64) time.Duration {
	// The year 9999 is further off than a Duration reaches.
	return time.Duration(min(max(at-s.now, 0), math.MaxInt64/int64(time.Microsecond))) * time.Microsecond
}

// since is the time from at to now, or zero if at is still to come.
func (s *session) since(at int64) time.Duration { return s.until(2*s.now - at) }

// script runs statements that are not worth keeping prepared.
func (s *session) script(statements string) {
	if s.err == nil {
		s.err = s.conn.raw.Exec(statements)
	}
}

// exec runs a statement and returns the number of rows that it changed.
func (s *session) exec(query string, args ...any) int {
	statement := s.bind(query, args)
	if statement == nil {
		return 0
	}
	if s.err = statement.Exec(); s.err != nil {
		return 0
	}
	return int(s.conn.raw.Changes())
}

// rows runs a query. The loop's body must not run the same query, nor change
// rows that it has yet to reach.
func (s *session) rows(query string, args ...any) iter.Seq[*sqlite3.Stmt] {
	statement := s.bind(query, args)
	return func(yield func(*sqlite3.Stmt) bool) {
		if statement == nil {
			return
		}
		for s.err == nil && statement.Step() && yield(statement) {
			continue
		}
		s.fail(statement.Err())
		s.fail(statement.Reset())
	}
}

func (s *session) exists(query string, args ...any) bool {
	for range s.rows(query, args...) {
		return true
	}
	return false
}

// integer returns a query's first value, or zero for none or NULL.
func (s *session) integer(query string, args ...any) int64 {
	for row := range s.rows(query, args...) {
		return row.ColumnInt64(0)
	}
	return 0
}

// text returns a query's first value, or "" for none or NULL.
func (s *session) text(query string, args ...any) string {
	for row := range s.rows(query, args...) {
		return row.ColumnText(0)
	}
	return ""
}

func (s *session) fail(err error) {
	if s.err == nil {
		s.err = err
	}
}

// bind returns the connection's prepared form of query, or nil after an error.
func (s *session) bind(query string, args []any) *sqlite3.Stmt {
	if s.fail(s.ctx.Err()); s.err != nil {
		return nil
	}
	statement := s.conn.statements[query]
	if statement == nil {
		if statement, _, s.err = s.conn.raw.PrepareFlags(query, sqlite3.PREPARE_PERSISTENT); s.err != nil {
			return nil
		}
		s.conn.statements[query] = statement
	}
	for i, arg := range args {
		if s.err = bindValue(statement, i+1, arg); s.err != nil {
			return nil
		}
	}
	return statement
}

func timeAt(micros int64) time.Time { return time.UnixMicro(micros).UTC() }

// scanTime gives the zero time for NULL.
func scanTime(row *sqlite3.Stmt, column int) time.Time {
	if row.ColumnType(column) == sqlite3.NULL {
		return time.Time{}
	}
	return timeAt(row.ColumnInt64(column))
}

func scanDuration(row *sqlite3.Stmt, column int) time.Duration {
	return time.Duration(row.ColumnInt64(column)) * time.Microsecond
}

func scanInteger(row *sqlite3.Stmt) int64 { return row.ColumnInt64(0) }

func scanText(row *sqlite3.Stmt) string { return row.ColumnText(0) }

// collect reads every row of a query with scan.
func collect[T any](rows iter.Seq[*sqlite3.Stmt], scan func(*sqlite3.Stmt) T) []T {
	var all []T
	for row := range rows {
		all = append(all, scan(row))
	}
	return all
}
