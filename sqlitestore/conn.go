package sqlitestore

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"time"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

// This file and statement.go are a database/sql driver. The SQLite library has one
// too, but importing it registers the name "sqlite3", and a program that also has
// mattn/go-sqlite3 would then panic before main.

// settings is run on each new connection. fullfsync is what makes a sync reach the
// disk on macOS.
const settings = `PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 67108864`

var errTxEnded = fmt.Errorf("%w: SQLite has already ended the transaction; roll it back", store.ErrRejected)

type connector struct {
	db *database
	// own is set for the store's pools, and not for the application's.
	own bool
}

func (c connector) Driver() driver.Driver { return c }

func (c connector) Open(string) (driver.Conn, error) { return c.Connect(context.Background()) }

func (c connector) Connect(ctx context.Context) (driver.Conn, error) {
	raw, err := sqlite3.OpenContext(ctx, c.db.uri)
	if err != nil {
		return nil, err
	}
	opened := &conn{raw: raw, db: c.db, statements: map[string]*sqlite3.Stmt{}, durability: synced}
	// Without stable plans, SQLite prepares some statements anew for each binding.
	_, err = raw.Config(sqlite3.DBCONFIG_ENABLE_QPSG, c.own)
	if err = errors.Join(err, raw.BusyHandler(opened.awaitLock)); err == nil {
		err = opened.run(ctx, func() error { return raw.Exec(settings) })
	}
	if err != nil {
		return nil, errors.Join(err, raw.Close())
	}
	raw.WALHook(c.db.wal.checkpoint)
	return opened, nil
}

// conn is one connection. Its transactions queue at the gate, and the store can run
// its prepared statements in them.
type conn struct {
	raw        *sqlite3.Conn
	db         *database
	statements map[string]*sqlite3.Stmt
	durability durability
	busySince  time.Time
	inTx       bool // database/sql has a transaction open on it
}

// Raw is for the application, which reaches it through [sql.Conn.Raw].
func (c *conn) Raw() *sqlite3.Conn { return c.raw }

// awaitLock tells SQLite whether to try again for a lock. The library does not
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
	return c.raw.Close()
}

// run lets ctx interrupt work. If work fails, it leaves no transaction of its own
// making open: BEGIN can take effect and still report an interrupt, and the lock
// would then stop every process.
func (c *conn) run(ctx context.Context, work func() error) error {
	outside := c.raw.GetAutocommit()
	if outside && c.inTx {
		return errTxEnded // or each later statement would be committed by itself
	}
	before := c.raw.SetInterrupt(ctx)
	err := work()
	c.raw.SetInterrupt(before)
	if err == nil {
		return nil
	}
	if outside {
		err = errors.Join(err, c.rollback())
	}
	if ctx.Err() != nil && !errors.Is(err, ctx.Err()) && (errors.Is(err, sqlite3.INTERRUPT) || errors.Is(err, sqlite3.BUSY)) {
		return fmt.Errorf("%w: %w", ctx.Err(), err)
	}
	return err
}

// rollback ends the open transaction, unless SQLite has done so after an error.
func (c *conn) rollback() error {
	if c.raw.GetAutocommit() {
		return nil
	}
	return c.raw.Exec(`ROLLBACK`)
}

func (c *conn) Begin() (driver.Tx, error) { return c.BeginTx(context.Background(), driver.TxOptions{}) }

func (c *conn) BeginTx(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	level := sql.IsolationLevel(opts.Isolation)
	if level != sql.LevelDefault && level != sql.LevelSerializable && level != sql.LevelLinearizable {
		return nil, fmt.Errorf("sqlitestore: begin: SQLite has no isolation level %v; use the default", level)
	}
	// A snapshot is serializable without the write lock.
	tx := &applicationTx{conn: c, gated: !opts.ReadOnly || level == sql.LevelLinearizable}
	begin := `BEGIN`
	if tx.gated {
		if err := c.db.gate.enter(ctx); err != nil {
			return nil, named("begin", err)
		}
		begin = `BEGIN IMMEDIATE`
	}
	if err := c.run(ctx, func() error { return c.raw.Exec(begin) }); err != nil {
		return nil, named("begin", c.db.explain(ctx, tx.end(err)))
	}
	if c.inTx, tx.readOnly = true, opts.ReadOnly; tx.readOnly {
		if err := c.raw.Exec(`PRAGMA query_only = ON`); err != nil {
			return nil, named("begin", errors.Join(err, tx.Rollback()))
		}
	}
	return tx, nil
}

// applicationTx is a transaction on [Store.DB]. database/sql ends it exactly once.
type applicationTx struct {
	conn            *conn
	gated, readOnly bool
}

func (t *applicationTx) Commit() error {
	if t.conn.raw.GetAutocommit() {
		return t.end(errTxEnded)
	}
	err := t.conn.raw.Exec(`COMMIT`)
	if err != nil {
		err = errors.Join(err, t.conn.rollback())
	}
	return t.end(err)
}

func (t *applicationTx) Rollback() error { return t.end(t.conn.rollback()) }

// end gives back what the transaction took, and adds to err what goes wrong in that.
func (t *applicationTx) end(err error) error {
	t.conn.inTx = false
	if t.readOnly {
		err = errors.Join(err, t.conn.raw.Exec(`PRAGMA query_only = OFF`))
	}
	if db := t.conn.db; t.gated {
		db.receipts.ended.Store(db.receipts.issued.Load())
		db.endTurn()
	}
	return err
}

// visit is work for the connection of a *sql.Tx. database/sql has no way to reach
// that connection, so the work travels in the context of an Exec, under the
// database as its key.
type visit func(*conn) error

// ExecContext runs a script of any number of statements. One with arguments is
// left to [conn.PrepareContext].
func (c *conn) ExecContext(ctx context.Context, script string, args []driver.NamedValue) (driver.Result, error) {
	if work, ok := ctx.Value(c.db).(visit); ok {
		return driver.ResultNoRows, c.run(context.Background(), func() error { return work(c) })
	}
	if len(args) > 0 {
		return nil, driver.ErrSkip
	}
	return c.change(ctx, func() error { return c.raw.Exec(script) })
}

func (c *conn) change(ctx context.Context, work func() error) (driver.Result, error) {
	c.raw.SetLastInsertRowID(0)
	if err := c.run(ctx, work); err != nil {
		return nil, err
	}
	return result{c.raw.LastInsertRowID(), c.raw.Changes()}, nil
}

type result struct{ lastID, changed int64 }

func (r result) LastInsertId() (int64, error) { return r.lastID, nil }
func (r result) RowsAffected() (int64, error) { return r.changed, nil }
