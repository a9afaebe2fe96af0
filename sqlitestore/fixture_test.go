package sqlitestore_test

import (
	"context"
	"database/sql"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

const (
	consumer    = "billing"
	messageType = "shop.OrderPlaced"
)

var (
	subscriptions = []store.Subscription{{Consumer: consumer, Type: messageType}}
	tokens        atomic.Int64
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t testing.TB, path string, opts ...sqlitestore.Option) *sqlitestore.Store {
	t.Helper()
	st, err := sqlitestore.Open(t.Context(), path, opts...)
	check(t, err)
	t.Cleanup(func() { check(t, st.Close()) })
	return st
}

// migrated is the content of a new file, which is quicker to copy than to make again.
var migrated struct {
	once    sync.Once
	content []byte
}

func emptyStore(t testing.TB) *sqlitestore.Store {
	t.Helper()
	path := filepath.Join(t.TempDir(), "bus.db")
	migrated.once.Do(func() {
		check(t, open(t, path).Close())
		var err error
		migrated.content, err = os.ReadFile(path)
		check(t, err)
	})
	check(t, os.WriteFile(path, migrated.content, 0o600))
	return open(t, path)
}

// newStore has the subscription in place.
func newStore(t testing.TB) *sqlitestore.Store {
	t.Helper()
	st := emptyStore(t)
	subscribe(t, st)
	return st
}

// sibling opens st's file again, as another process would.
func sibling(t testing.TB, st *sqlitestore.Store) *sqlitestore.Store {
	t.Helper()
	return open(t, value(t, st.DB(), `SELECT file FROM pragma_database_list`))
}

func begin(t testing.TB, db *sql.DB) *sql.Tx {
	t.Helper()
	tx, err := db.BeginTx(context.Background(), nil)
	check(t, err)
	t.Cleanup(func() { _ = tx.Rollback() })
	return tx
}

func value(t testing.TB, db *sql.DB, query string) string {
	t.Helper()
	var v string
	check(t, db.QueryRow(query).Scan(&v))
	return v
}

func subscribe(t testing.TB, st store.Store) {
	t.Helper()
	_, err := st.Subscribe(t.Context(), store.SubscribeRequest{Add: subscriptions})
	check(t, err)
}

func messages(ids ...string) store.InsertRequest {
	var req store.InsertRequest
	for _, id := range ids {
		req.Messages = append(req.Messages, store.Message{ID: id, Type: messageType, Payload: make([]byte, 200)})
	}
	return req
}

func publish(t testing.TB, st store.Store, ids ...string) {
	t.Helper()
	_, err := st.Insert(t.Context(), messages(ids...))
	check(t, err)
}

func claim(t testing.TB, st store.Store, limit int) []store.Delivery {
	t.Helper()
	res, err := st.Claim(t.Context(), store.ClaimRequest{Token: tokens.Add(1), Duration: time.Hour, Wants: []store.Want{
		{Consumer: consumer, Types: []string{messageType}, Limit: limit, MaxBytes: 1 << 30},
	}})
	check(t, err)
	return res.Deliveries
}

func settle(t testing.TB, st store.Store, action store.Action, attempts int, deliveries []store.Delivery) {
	t.Helper()
	var req store.SettleRequest
	for _, d := range deliveries {
		o := store.Outcome{Lease: d.Lease, Action: action, Counts: store.Counts{Attempts: attempts}}
		if action == store.Fail || action == store.Bury {
			o.Error = "the card processor refused to charge order " + d.Message.ID
		}
		req.Outcomes = append(req.Outcomes, o)
	}
	res, err := st.Settle(t.Context(), req)
	check(t, err)
	if len(deliveries) == 0 || len(res.Stale) > 0 {
		t.Fatalf("settled %d deliveries, of which %d were stale", len(deliveries), len(res.Stale))
	}
}
