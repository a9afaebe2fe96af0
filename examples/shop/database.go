package main

import (
	"context"
	"database/sql"
	"errors"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

const (
	createOrders = `CREATE TABLE IF NOT EXISTS shop_orders (id text PRIMARY KEY, item text NOT NULL, status text NOT NULL)`
	saveOrder    = `INSERT INTO shop_orders (id, item, status) VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET status = $3`
)

// database holds the shop's table and the bus's messages side by side. Only opening
// it differs between SQLite and PostgreSQL.
type database struct {
	db    *sql.DB
	store store.Store
	wrap  func(*sql.Tx) store.Tx
	close func() error
}

func (d *database) save(ctx context.Context, o Order, status string, also func(store.Tx) error) error {
	tx, err := d.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	if _, err := tx.ExecContext(ctx, saveOrder, o.ID, o.Item, status); err != nil {
		return err
	}
	if err := also(d.wrap(tx)); err != nil {
		return err
	}
	return tx.Commit()
}

func openDatabase(ctx context.Context, address string) (*database, error) {
	open := openSQLite
	if strings.HasPrefix(address, "postgres://") || strings.HasPrefix(address, "postgresql://") {
		open = openPostgres
	} else if strings.Contains(address, "://") || strings.Contains(address, "=") {
		return nil, errors.New("-store takes a postgres:// URL or the path of a SQLite file")
	}
	d, err := open(ctx, address)
	if err != nil {
		return nil, err
	}
	if _, err := d.db.ExecContext(ctx, createOrders); err != nil {
		return nil, errors.Join(err, d.close())
	}
	return d, nil
}

func openSQLite(ctx context.Context, path string) (*database, error) {
	st, err := sqlitestore.Open(ctx, path)
	if err != nil {
		return nil, err
	}
	return &database{db: st.DB(), store: st, wrap: st.Tx, close: st.Close}, nil
}

func openPostgres(ctx context.Context, url string) (*database, error) {
	pool, err := pgxpool.New(ctx, url)
	if err != nil {
		return nil, err
	}
	st, err := pgstore.New(ctx, pool)
	if err != nil {
		pool.Close()
		return nil, err
	}
	db := stdlib.OpenDBFromPool(pool)
	return &database{db: db, store: st, wrap: st.SQLTx, close: func() error {
		defer pool.Close()
		return errors.Join(db.Close(), st.Close())
	}}, nil
}
