//go:build unix

package faults

import (
	"context"
	"database/sql"
	"errors"
	"net"
	"net/url"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	_ "github.com/jackc/pgx/v5/stdlib" // the application's own connections

	"github.com/msgflux-go/msgflux/internal/faultproxy"
	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/internal/starve"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

// location is a PostgreSQL URL or the path of a SQLite file.
type location struct{ URL, Path string }

func newPostgres(t testing.TB) location { return location{URL: pgtest.URL(t)} }
func newSQLite(t testing.TB) location   { return location{Path: filepath.Join(t.TempDir(), "bus.db")} }

func onBothStores(t *testing.T, test func(*testing.T, location)) {
	t.Parallel()
	t.Run("postgres", func(t *testing.T) { t.Parallel(); test(t, newPostgres(t)) })
	t.Run("sqlite", func(t *testing.T) { t.Parallel(); test(t, newSQLite(t)) })
}

// retryOnBothStores is for a test with short leases. Unlike onBothStores, it leaves
// the caller to say whether other tests may run beside it.
func retryOnBothStores(t *testing.T, test func(testing.TB, location)) {
	for name, newStore := range map[string]func(testing.TB) location{"postgres": newPostgres, "sqlite": newSQLite} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			starve.Retry(t, func(t testing.TB) { test(t, newStore(t)) })
		})
	}
}

// via returns the same database at another address, with these pairs of
// parameter and value.
func (l location) via(t testing.TB, addr string, parameters ...string) location {
	t.Helper()
	u, err := url.Parse(l.URL)
	check(t, err)
	query := u.Query()
	query.Set("sslmode", "disable")
	for i := 0; i < len(parameters); i += 2 {
		query.Set(parameters[i], parameters[i+1])
	}
	u.Host, u.RawQuery = addr, query.Encode()
	return location{URL: u.String()}
}

func (l location) proxied(t testing.TB) (*faultproxy.Proxy, location) {
	t.Helper()
	server := l.config(t)
	proxy, err := faultproxy.Start(net.JoinHostPort(server.Host, strconv.Itoa(int(server.Port))))
	check(t, err)
	t.Cleanup(proxy.Close)
	return proxy, l.via(t, proxy.Addr())
}

func (l location) config(t testing.TB) *pgconn.Config {
	t.Helper()
	config, err := pgconn.ParseConfig(l.URL)
	check(t, err)
	return config
}

// database is an open store, and the application's own access to the same place.
type database struct {
	store store.Store
	sql   *sql.DB
	wrap  func(*sql.Tx) store.Tx
	close func() error
}

func (l location) open(ctx context.Context) (database, error) {
	if l.Path != "" {
		st, err := sqlitestore.Open(ctx, l.Path)
		if err != nil {
			return database{}, err
		}
		return database{st, st.DB(), st.Tx, st.Close}, nil
	}
	st, err := pgstore.Open(ctx, l.URL)
	if err != nil {
		return database{}, err
	}
	// Open mends describe_exec for the store alone, and the tests' own queries must be right too.
	db, err := sql.Open("pgx", strings.Replace(l.URL, "=describe_exec", "=cache_describe", 1))
	if err != nil {
		return database{}, errors.Join(err, st.Close())
	}
	db.SetMaxOpenConns(4)
	db.SetMaxIdleConns(4)
	return database{st, db, st.SQLTx, func() error { return errors.Join(db.Close(), st.Close()) }}, nil
}

func (db database) inTx(ctx context.Context, write func(*sql.Tx) error) error {
	tx, err := db.sql.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	if err := write(tx); err != nil {
		return errors.Join(err, tx.Rollback())
	}
	return tx.Commit()
}
