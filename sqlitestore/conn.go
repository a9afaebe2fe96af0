package sqlitestore

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"time"

	"github.com/ncruces/go-sqlite3"
	sqlitedriver "github.com/ncruces/go-sqlite3/driver"
)

// driverConn is all that the SQLite driver's connections offer database/sql.
type driverConn interface {
	sqlitedriver.Conn
	driver.ExecerContext
	driver.NamedValueChecker
	driver.Validator
}

// conn adds two things to the driver's connection: its transactions queue at the
// gate, and the store can run its prepared statements in them.
type conn struct {
	driverConn
	db         *database
	statements map[string]*sqlite3.Stmt
	durability durability
	busySince  time.Time
}

type connector struct {
	driver.Connector
	db *database
	// own is set for the store's pools, and not for the application's.
	own bool
}

func (c connector) Connect(ctx context.Context) (driver.Conn, error) {
	inner, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	wrapped := &conn{driverConn: inner.(driverConn), db: c.db, statements: map[string]*sqlite3.Stmt{}, durability: synced}
	// Without stable plans, SQLite prepares some statements anew for each binding.
	_, err = wrapped.Raw().Config(sqlite3.DBCONFIG_ENABLE_QPSG, c.own)
	if err = errors.Join(err, wrapped.Raw().BusyHandler(wrapped.awaitLock)); err != nil {
		return nil, errors.Join(err, inner.Close())
	}
	return wrapped, nil
}

// awaitLock tells SQLite whether to try again for a lock. The driver does not
// ask once the call's context has ended.
func (c *conn) awaitLock(_ context.Context, tries int) bool {
	if tries == 0 {
		c.busySince = time.Now()
	}
	time.Sleep(busyPoll)
	return time.Since(c.busySince) < busyTimeout && !c.db.isClosed()
}

func (c *conn) Close() error {
	for _, statement := range c.statements {
		_ = statement.Close() // can only repeat the error of its last run
	}
	return c.driverConn.Close()
}

func (c *conn) BeginTx(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	// The driver takes the write lock at either of these levels, even to read. A
	// snapshot is serializable without it.
	level := sql.IsolationLevel(opts.Isolation)
	if opts.ReadOnly && level == sql.LevelSerializable {
		opts.Isolation = driver.IsolationLevel(sql.LevelDefault)
	}
	if opts.ReadOnly && level != sql.LevelLinearizable {
		return c.driverConn.BeginTx(ctx, opts)
	}
	if err := c.db.gate.enter(ctx); err != nil {
		return nil, named("begin", err)
	}
	tx, err := c.driverConn.BeginTx(ctx, opts)
	if err != nil {
		c.db.gate.leave()
		return nil, named("begin", c.db.explain(ctx, err))
	}
	return gatedTx{tx, c.db}, nil
}

// gatedTx is a transaction of the application's that holds the gate.
// database/sql ends it exactly once.
type gatedTx struct {
	tx driver.Tx
	db *database
}

func (t gatedTx) Commit() error   { return t.end(t.tx.Commit) }
func (t gatedTx) Rollback() error { return t.end(t.tx.Rollback) }

func (t gatedTx) end(how func() error) error {
	defer t.db.gate.leave()
	err := how()
	t.db.receipts.ended.Store(t.db.receipts.issued.Load())
	return err
}

// visit is work for the connection of a *sql.Tx. database/sql has no way to reach
// that connection, so the work travels in the context of an Exec, under the
// database as its key.
type visit func(*conn) error

func (c *conn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	if work, ok := ctx.Value(c.db).(visit); ok {
		return driver.ResultNoRows, work(c)
	}
	return c.driverConn.ExecContext(ctx, query, args)
}
