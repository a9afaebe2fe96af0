package mysqlstore

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/go-sql-driver/mysql"

	"github.com/msgflux-go/msgflux/store"
)

// now is the database's clock, in microseconds since 1970.
const now = `TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))`

// maxRows bounds the list in one statement. From 1,000 values on, MariaDB turns a list into
// a join, which may lock rows that are not in it.
const maxRows = 500

// querier is a pool, a connection or the application's transaction.
type querier interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

// session runs the statements of one call. After the first error it runs no more and keeps
// that error, so a call checks only once, at its end.
type session struct {
	ctx context.Context
	on  querier
	err error
}

// exec runs a statement and returns the number of rows that it changed.
func (q *session) exec(query string, args ...any) (changed int64) {
	if q.err != nil {
		return 0
	}
	var res sql.Result
	if res, q.err = q.on.ExecContext(q.ctx, query, args...); q.err == nil {
		changed, q.err = res.RowsAffected()
	}
	return changed
}

// query returns a T for each row. fields says where in the T the columns go.
func query[T any](q *session, fields func(*T) []any, query string, args ...any) (all []T) {
	if q.err != nil {
		return nil
	}
	rows, err := q.on.QueryContext(q.ctx, query, args...)
	if q.err = err; err != nil {
		return nil
	}
	defer rows.Close()
	for rows.Next() {
		var row T
		if q.err = rows.Scan(fields(&row)...); q.err != nil {
			return nil
		}
		all = append(all, row)
	}
	q.err = rows.Err()
	return all
}

// value is the fields of a row that has one column.
func value[T any](v *T) []any { return []any{v} }

// lists calls fn for up to maxRows items at a time, and never for none: "IN ()" is a syntax
// error. fn gets the pattern once for each item, with commas between, and the items' values.
func lists[T any](items []T, pattern string, values func(T) []any, fn func(list string, args []any)) {
	for part := range slices.Chunk(items, maxRows) {
		var args []any
		for _, item := range part {
			args = append(args, values(item)...)
		}
		fn(marks(pattern, len(part)), args)
	}
}

func marks(pattern string, n int) string {
	return strings.TrimSuffix(strings.Repeat(pattern+",", n), ",")
}

// itself is the values of an item that is one value.
func itself[T any](item T) []any { return []any{item} }

// readCommitted makes connections whose transactions lock no gaps.
type readCommitted struct{ driver.Connector }

func (c readCommitted) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	if _, err := conn.(driver.ExecerContext).ExecContext(ctx, `SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED`, nil); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// transact runs fn in a transaction of the store's own.
func transact(ctx context.Context, pool *sql.DB, fn func(*session)) error {
	return transactAt(ctx, pool, "", fn)
}

// transactAt takes another isolation level than the connection's, unless that is empty. It does not
// use [sql.Tx], whose Commit goes on waiting after the context has ended.
func transactAt(ctx context.Context, pool *sql.DB, level string, fn func(*session)) error {
	conn, err := pool.Conn(ctx)
	if err != nil {
		return wrap(err)
	}
	defer conn.Close()
	q := &session{ctx: ctx, on: conn}
	if level != "" {
		q.exec(`SET TRANSACTION ISOLATION LEVEL ` + level)
	}
	q.exec(`START TRANSACTION`)
	fn(q)
	if q.exec(`COMMIT`); q.err != nil {
		// Dropping the connection rolls back, and keeps an open transaction out of the pool.
		_ = conn.Raw(func(any) error { return driver.ErrBadConn })
	}
	return wrap(q.err)
}

// wrap names the package, and marks the errors that a repeat cannot mend.
func wrap(err error) error {
	const noPermission, noTable = 1142, 1146
	if e, ok := errors.AsType[*mysql.MySQLError](err); ok && (e.Number == noPermission || e.Number == noTable) {
		return fmt.Errorf("mysqlstore: %w: %w", store.ErrRejected, err)
	} else if err != nil {
		return fmt.Errorf("mysqlstore: %w", err)
	}
	return nil
}
