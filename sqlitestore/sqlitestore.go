// Package sqlitestore keeps a bus's durable messages in a SQLite file, with no
// server and no cgo. Any number of processes on one host may share the file, and
// the application may keep its own tables in it.
//
// The file is in WAL mode, so it must be on a local disk. A publish returns once
// it has been synced. SQLite has one writer at a time: while a transaction of
// the application's is open, every write of the bus waits.
package sqlitestore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

// Store is a [store.Store] with every capability. It is safe for concurrent use.
type Store struct {
	db *database
}

var _ store.Store = (*Store)(nil)

// Option changes how [Open] works.
type Option func(*config)

type config struct {
	manualMigration bool
}

// WithoutAutoMigrate makes [Open] fail, and change nothing, unless the file
// exists and its tables are current. `msgflux migrate` or [MigrationSQL] makes
// them so.
func WithoutAutoMigrate() Option {
	return func(c *config) { c.manualMigration = true }
}

// Open opens the database at path, which is a file's path and not a URI. It
// creates the file, but not its folder, and creates or updates the tables; many
// processes may do so at once. With current tables it writes nothing and waits
// for no writer. ctx bounds the opening only.
//
// A new file can be read by its owner alone. Open refuses a connection string, or a
// path followed by a driver's options, unless a file of that name exists. Its errors
// do not repeat such a text, which may hold a password. The refusal matches [os.ErrInvalid].
func Open(ctx context.Context, path string, opts ...Option) (*Store, error) {
	var cfg config
	for _, opt := range opts {
		if opt == nil {
			return nil, errors.New("sqlitestore: open: an option is nil")
		}
		opt(&cfg)
	}
	at, err := locate(path)
	if err != nil {
		return nil, named("open", err)
	}
	db, err := open(ctx, at, cfg)
	if err != nil {
		return nil, named("open", at.explain(err))
	}
	return &Store{db}, nil
}

func open(ctx context.Context, at location, cfg config) (*database, error) {
	if !at.exists {
		if cfg.manualMigration {
			return nil, fmt.Errorf("%w: check the path, or create it with `msgflux migrate`", os.ErrNotExist)
		}
		if err := createPrivate(at.path); err != nil {
			return nil, fmt.Errorf("cannot create the file; its folder must exist and be writable: %w", err)
		}
	}
	db := newDatabase(at)
	if err := migrate(ctx, db, cfg); err != nil {
		if errors.Is(err, sqlite3.CANTOPEN) || errors.Is(err, sqlite3.READONLY) {
			err = fmt.Errorf("%w; this user must be able to write to the file, its -wal and -shm files, and its folder", err)
		}
		return nil, errors.Join(err, db.close())
	}
	return db, nil
}

// Close closes the store's connections and [Store.DB]. Calls that are waiting to
// write fail, and Close waits for those that are at work. Shut the bus down
// first. A repeat is harmless.
func (s *Store) Close() error { return named("close", s.db.close()) }

// DB returns a pool on the same file for the application's own tables and
// transactions. The store makes no use of it, so the application may limit it or
// hold its connections.
//
// Its commits are synced. A transaction that is not read-only is the file's one
// writer from its start to its end, and waits for its turn for up to a minute.
// So is a read-only one at [sql.LevelLinearizable].
//
// It enforces foreign keys. Extensions such as FTS5 are loaded with
// [sqlite3.AutoExtension] before Open.
//
// The pool has no limit, and a transaction holds a connection while it waits. If
// many goroutines may use it at once, set one with [sql.DB.SetMaxOpenConns].
func (s *Store) DB() *sql.DB { return s.db.application }

// Capabilities implements [store.Store].
func (s *Store) Capabilities() store.Capabilities {
	return store.Capabilities{
		Scheduler:      scheduler{scheduleWriter{s.db}, s.db},
		Leaser:         leaser{s.db},
		Wakeups:        wakeups{s.db},
		Transactions:   transactions{s.db},
		Keys:           keys{s.db},
		Periodic:       periodic{s.db},
		Admin:          admin{s.db},
		Fleet:          fleet{s.db},
		Sharing:        sharing{s.db},
		Holds:          holds{s.db},
		Expiry:         expiry{},
		Debouncer:      debouncer{s.db},
		Broadcasts:     broadcasts{s.db},
		BatchCompleter: transactions{s.db},
		History:        history{s.db},
		Inspector:      inspector{s.db},
		Operator:       operator{s.db},
	}
}
