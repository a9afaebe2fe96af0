//go:build unix

package mysqlstore_test

import (
	"database/sql"
	"testing"

	"github.com/msgflux-go/msgflux/examples/mysqlstore"
	"github.com/msgflux-go/msgflux/store"
	"github.com/msgflux-go/msgflux/store/storetest"
)

func TestConformance(t *testing.T) {
	skipSyncs(t)
	storetest.Run(t, storetest.Harness{
		New:     func(t *testing.T) store.Store { return open(t, newDatabase(t)) },
		Another: func(t *testing.T, s store.Store) store.Store { return open(t, s.(*instance).dsn) },
		Begin: func(t *testing.T, s store.Store) storetest.Tx {
			tx, err := s.(*instance).app.Begin()
			check(t, err)
			return storetest.Tx{
				Tx: s.(*instance).Tx(tx), Commit: tx.Commit, Rollback: tx.Rollback,
				Exec: func(statement string) error { _, err := tx.Exec(statement); return err },
			}
		},
		ServerClock: true,
	})
}

// instance is what one process has: a store, and the application's own pool.
type instance struct {
	*mysqlstore.Store
	app *sql.DB
	dsn string
}

func open(t testing.TB, dsn string) *instance {
	t.Helper()
	st, err := mysqlstore.Open(t.Context(), dsn)
	check(t, err)
	t.Cleanup(func() { _ = st.Close() })
	app, err := sql.Open("mysql", dsn)
	check(t, err)
	t.Cleanup(func() { _ = app.Close() })
	return &instance{st, app, dsn}
}
