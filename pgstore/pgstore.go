// Package pgstore is the PostgreSQL store for msgflux. It has every capability
// of package store, and needs PostgreSQL 14 or later.
//
// Polling is the guarantee and LISTEN/NOTIFY a hint. Every name is qualified by
// the schema and nothing relies on session state, so the store also works behind
// a transaction pooler.
package pgstore

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/store"
)

const (
	// ownConns is the size of the store's own pool. LISTEN takes one more, and so does counting.
	ownConns = 3
	// countingIdle is how long the connection for counting stays open after its last use.
	countingIdle = 20 * time.Second
)

// Store is a [store.Store] on PostgreSQL. It is safe for concurrent use, also by
// several buses.
type Store struct {
	cfg    config
	schema *schema
	// pool carries publishes, claims, purges and administration. own carries what
	// must go on while the application holds all of pool: renewals, outcomes,
	// wake-ups and look-ups on behalf of an open transaction.
	pool, own *pgxpool.Pool
	// counting carries the counts of backlogs. They too must go on while pool is busy,
	// and take too long to share own.
	counting *pgxpool.Pool
	ownsPool bool
	open     context.Context // ends at Close
	close    context.CancelFunc

	routes     atomic.Pointer[routes]
	reaped     atomic.Pointer[time.Time]
	claimants  sync.Map // consumer name and types → *claimant
	methods    sync.Map // consumer → *atomic.Int32; see methodOf
	promotions cursor
	writers    writerWatch
}

var _ store.Store = (*Store)(nil)

// Open connects to the database at url, in any form that pgx accepts, and brings
// the schema up to date. The store owns the connections until [Store.Close].
// No error repeats any part of url, which may hold a password. The error for a
// malformed url matches [io/fs.ErrInvalid].
func Open(ctx context.Context, url string, opts ...Option) (*Store, error) {
	cfg, err := parseAddress(url)
	if err != nil {
		return nil, fmt.Errorf("pgstore: %w", err)
	}
	pool, err := newPool(ctx, cfg.Copy())
	if err != nil {
		return nil, err
	}
	s, err := newStore(ctx, pool, cfg, opts)
	if err != nil {
		pool.Close()
		return nil, err
	}
	s.ownsPool = true
	return s, nil
}

// New is [Open] on a pool that the application keeps. The store holds none of
// its connections while a handler runs. Beside the pool it opens up to five
// connections of its own, with the same configuration, which [Store.Close] closes.
func New(ctx context.Context, pool *pgxpool.Pool, opts ...Option) (*Store, error) {
	if pool == nil {
		return nil, errors.New("pgstore: the pool is nil")
	}
	return newStore(ctx, pool, pool.Config(), opts)
}

func newStore(ctx context.Context, pool *pgxpool.Pool, ownCfg *pgxpool.Config, opts []Option) (*Store, error) {
	cfg, err := newConfig(opts)
	if err != nil {
		return nil, err
	}
	ownCfg.MaxConns, ownCfg.MinConns, ownCfg.MinIdleConns = ownConns, 0, 0
	countingCfg := ownCfg.Copy()
	countingCfg.MaxConns, countingCfg.MaxConnIdleTime = 1, countingIdle
	own, err := newPool(ctx, ownCfg)
	if err != nil {
		return nil, err
	}
	counting, err := newPool(ctx, countingCfg)
	if err != nil {
		own.Close()
		return nil, err
	}
	s := &Store{cfg: cfg, schema: newSchema(cfg.schema), pool: pool, own: own, counting: counting}
	s.open, s.close = context.WithCancel(context.Background())
	s.routes.Store(new(routes)) // out of date, so the first insert loads them
	s.reaped.Store(new(time.Now()))
	if err := s.prepare(ctx); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Store) prepare(ctx context.Context) error {
	if err := s.checkServer(ctx); err != nil {
		return err
	}
	if err := s.migrate(ctx); err != nil {
		return err
	}
	return s.checkSchema(ctx)
}

// Close closes the connections that the store opened. Shut the bus down first.
// It is safe to call again.
func (s *Store) Close() error {
	s.close()
	// Each pool may wait a moment for a silent host, so they close side by side.
	var closing sync.WaitGroup
	closing.Go(s.own.Close)
	closing.Go(s.counting.Close)
	if s.ownsPool {
		closing.Go(s.pool.Close)
	}
	closing.Wait()
	return nil
}

// Capabilities implements [store.Store].
func (s *Store) Capabilities() store.Capabilities {
	caps := store.Capabilities{
		Scheduler: scheduler{s}, Leaser: leaser{s}, Transactions: transactions{s},
		Keys: keys{s}, Periodic: periodic{s}, Admin: admin{s}, Fleet: fleet{s}, Sharing: sharing{s}, Holds: holds{s},
		Expiry: expiry{}, BatchCompleter: transactions{s}, Broadcasts: broadcasts{s}, Debouncer: debouncer{s},
		History: history{s}, Inspector: inspector{s}, Operator: operator{s},
	}
	if !s.cfg.noNotify {
		caps.Wakeups = wakeups{s}
	}
	return caps
}
