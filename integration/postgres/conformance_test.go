package postgres_test

import (
	"context"
	"database/sql"
	"fmt"
	"hash/crc32"
	"testing"

	_ "github.com/jackc/pgx/v5/stdlib"

	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/store"
	"github.com/msgflux-go/msgflux/store/storetest"
)

// inSchemas gives each case a schema of its own, with a name that needs quoting.
func inSchemas(url string) func(*testing.T) store.Store {
	return func(t *testing.T) store.Store {
		sum := crc32.ChecksumIEEE([]byte(t.Name()))
		return open(t, url, pgstore.WithSchema(fmt.Sprintf(`Case "%d" it's $1 \ {now}`, sum)))
	}
}

// reopen opens the case's schema once more.
func reopen(url string) func(*testing.T, store.Store) store.Store {
	return func(t *testing.T, _ store.Store) store.Store { return inSchemas(url)(t) }
}

func TestConformance(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	pool := newPool(t, url, 20)
	storetest.Run(t, storetest.Harness{
		New:     inSchemas(url),
		Another: reopen(url),
		Begin: func(t *testing.T, s store.Store) storetest.Tx {
			ctx := context.Background()
			tx, err := pool.Begin(ctx)
			check(t, err)
			return storetest.Tx{
				Tx:       s.(*pgstore.Store).Tx(tx),
				Commit:   func() error { return tx.Commit(ctx) },
				Rollback: func() error { return tx.Rollback(ctx) },
				Exec:     func(sql string) error { _, err := tx.Exec(ctx, sql); return err },
			}
		},
	})
}

// The same rules hold with every default that the store might lean on changed,
// values sent and read as text, and transactions from database/sql.
func TestConformanceWithOtherSettings(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	_, err := newPool(t, url, 1).Exec(t.Context(), `
		DO $$ DECLARE setting text; BEGIN
			FOREACH setting IN ARRAY ARRAY[
				'default_transaction_isolation = serializable', 'synchronous_commit = off', 'search_path = ''''',
				'timezone = ''Pacific/Chatham''', 'datestyle = ''SQL, DMY''', 'intervalstyle = sql_standard',
				'bytea_output = escape', 'enable_indexscan = off', 'enable_nestloop = off', 'jit_above_cost = -1',
				'plan_cache_mode = force_custom_plan', 'extra_float_digits = -3', 'client_min_messages = error'
			] LOOP
				EXECUTE format('ALTER DATABASE %I SET %s', current_database(), setting);
			END LOOP;
		END $$`)
	check(t, err)
	db, err := sql.Open("pgx", url)
	check(t, err)
	t.Cleanup(func() { check(t, db.Close()) })

	simple := withParam(t, url, "default_query_exec_mode", "simple_protocol")
	storetest.Run(t, storetest.Harness{
		New:     inSchemas(simple),
		Another: reopen(simple),
		Begin: func(t *testing.T, s store.Store) storetest.Tx {
			tx, err := db.BeginTx(context.Background(), &sql.TxOptions{Isolation: sql.LevelReadCommitted})
			check(t, err)
			return storetest.Tx{
				Tx: s.(*pgstore.Store).SQLTx(tx), Commit: tx.Commit, Rollback: tx.Rollback,
				Exec: func(sql string) error { _, err := tx.Exec(sql); return err },
			}
		},
	})
}
