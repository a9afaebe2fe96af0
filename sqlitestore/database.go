package sqlitestore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

var errClosed = fmt.Errorf("%w: the store is closed", store.ErrRejected)

// database is this process's connections to the file. Each kind of work has a
// pool of its own, so that none can hold up another.
type database struct {
	writer      *sql.DB // one connection, used by the holder of the gate
	readers     *sql.DB // short reads on the way to a handler
	reports     *sql.DB // an operator's reads
	application *sql.DB

	uri      string
	gate     *gate
	wal      walWatch
	receipts receiptBook

	closed chan struct{}
	calls  sync.RWMutex // held for reading by each call, so that close can wait
	close  func() error
}

// receiptBook numbers the inserts made in the application's transactions. Those
// run one at a time, so one number separates the ended from the open.
type receiptBook struct {
	issuer        int64
	issued, ended atomic.Int64
}

func newDatabase(at location) *database {
	db := &database{uri: at.uri(), closed: make(chan struct{})}
	db.wal.file, db.wal.limit = at.String(), warningPages
	db.gate = newGate(db.closed)
	db.receipts.issuer = rand.Int64()
	pool := func(size int) *sql.DB {
		p := sql.OpenDB(connector{db: db, own: true})
		p.SetMaxOpenConns(size)
		p.SetMaxIdleConns(size)
		return p
	}
	db.writer, db.readers, db.reports = pool(1), pool(4), pool(2)
	db.application = sql.OpenDB(connector{db: db})
	db.close = sync.OnceValue(func() error {
		close(db.closed)
		db.calls.Lock()
		defer db.calls.Unlock()
		return errors.Join(db.application.Close(), db.reports.Close(), db.readers.Close(), db.writer.Close())
	})
	return db
}

func (db *database) isClosed() bool {
	select {
	case <-db.closed:
		return true
	default:
		return false
	}
}

// durability is a value of PRAGMA synchronous.
type durability string

const (
	// synced commits survive a power cut, and so does every commit before them.
	synced durability = "FULL"
	// unsynced commits survive the death of the process.
	unsynced durability = "NORMAL"
)

// write runs work as one transaction, when its turn comes.
func (db *database) write(ctx context.Context, d durability, work func(*session)) error {
	if err := db.gate.enter(ctx); err != nil {
		return err
	}
	defer db.endTurn()
	return db.use(ctx, db.writer, func(s *session) {
		if s.conn.durability != d {
			s.conn.durability = "" // unknown, should the change fail
			if s.script("PRAGMA synchronous = " + string(d)); s.err == nil {
				s.conn.durability = d
			}
		}
		before := s.pagesWritten()
		if s.transact(`BEGIN IMMEDIATE`, work); d == synced && s.pagesWritten() == before {
			s.syncWAL() // SQLite syncs no commit that is empty
		}
	})
}

// endTurn leaves the gate before it logs, since a log handler may publish.
func (db *database) endTurn() {
	db.gate.leave()
	db.wal.warn()
}

// commit implements committer.
func (db *database) commit(ctx context.Context, work func(*session)) error {
	return db.write(ctx, synced, work)
}

// read runs work on one snapshot. It waits for no writer.
func (db *database) read(ctx context.Context, pool *sql.DB, work func(*session)) error {
	return db.use(ctx, pool, func(s *session) { s.transact(`BEGIN`, work) })
}

func (db *database) use(ctx context.Context, pool *sql.DB, work func(*session)) error {
	db.calls.RLock()
	defer db.calls.RUnlock()
	if db.isClosed() {
		return errClosed
	}
	pooled, err := pool.Conn(ctx)
	if err != nil {
		return db.explain(ctx, err)
	}
	defer pooled.Close()
	return db.explain(ctx, pooled.Raw(func(driverConn any) error {
		s := &session{ctx: ctx, conn: driverConn.(*conn)}
		return s.conn.run(ctx, func() error {
			work(s)
			return s.err
		})
	}))
}

// incurable lists the errors that the same call would meet again. A full disk or
// a failed write is not among them. ERROR is what a missing table gives.
var incurable = []sqlite3.ErrorCode{
	sqlite3.ERROR, sqlite3.CONSTRAINT, sqlite3.READONLY, sqlite3.PERM,
	sqlite3.NOTADB, sqlite3.CORRUPT, sqlite3.TOOBIG, sqlite3.MISMATCH,
}

// explain turns one of SQLite's errors into what the contract's callers look for.
func (db *database) explain(ctx context.Context, err error) error {
	var code sqlite3.ErrorCode
	switch {
	case !errors.As(err, &code):
		return err
	case slices.Contains(incurable, code):
		return fmt.Errorf("%w: %w", store.ErrRejected, err)
	case ctx.Err() != nil && !errors.Is(err, ctx.Err()):
		return fmt.Errorf("%w: %w", ctx.Err(), err)
	case code == sqlite3.BUSY && db.isClosed():
		return errClosed
	}
	return err
}

// named puts the package's and the call's name on an error.
func named(call string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("sqlitestore: %s: %w", call, err)
}

// answer is named for a call with a result, which a failure makes void.
func answer[T any](call string, result T, err error) (T, error) {
	if err != nil {
		var none T
		return none, named(call, err)
	}
	return result, nil
}
