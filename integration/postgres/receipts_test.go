package postgres_test

import (
	"testing"

	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/store"
)

// A crash can take back both a transaction's id and the number of its mark, and
// the server then gives them out again.
func TestAnotherTransactionsMarkProvesNothing(t *testing.T) {
	t.Parallel()
	ctx, pool := t.Context(), newPool(t, pgtest.URL(t), 2)
	st := borrow(t, pool)
	transactions := st.Capabilities().Transactions

	tx := must(pool.Begin(ctx))
	_, receipt, err := must(transactions.Bind(st.Tx(tx))).Insert(ctx, store.InsertRequest{Messages: []store.Message{{ID: "m", Type: "unheard"}}})
	var mark, xid string
	scanErr := tx.QueryRow(ctx, `SELECT id::text, xid::text FROM msgflux.tx_marks`).Scan(&mark, &xid)
	check(t, tx.Rollback(ctx))
	check(t, err)
	check(t, scanErr)
	must(pool.Exec(ctx, `INSERT INTO msgflux.tx_marks VALUES ($1::text::bigint, $2::text::xid8, now())`, mark, xid))

	if fate := must(transactions.Fates(ctx, []store.Receipt{receipt}))[0]; fate != store.RolledBack {
		t.Errorf("the fate is %d, want RolledBack", fate)
	}
}

func TestMarkBesideAMessageGoesOnceReported(t *testing.T) {
	t.Parallel()
	ctx, pool := t.Context(), newPool(t, pgtest.URL(t), 2)
	st := borrow(t, pool)
	transactions := st.Capabilities().Transactions
	must(st.Subscribe(ctx, store.SubscribeRequest{Add: []store.Subscription{{Consumer: "c", Type: "heard"}}}))

	tx := must(pool.Begin(ctx))
	req := store.InsertRequest{Messages: []store.Message{{ID: "an id", Type: "heard"}}, KeepReceipt: true}
	_, receipt, err := must(transactions.Bind(st.Tx(tx))).Insert(ctx, req)
	check(t, tx.Commit(ctx))
	check(t, err)

	for _, want := range []int{1, 0} {
		if marks := count(t, pool, `SELECT count(*) FROM msgflux.tx_marks`); marks != want {
			t.Errorf("there are %d marks, want %d", marks, want)
		}
		if fate := must(transactions.Fates(ctx, []store.Receipt{receipt}))[0]; fate != store.Committed {
			t.Errorf("the fate is %d, want Committed", fate)
		}
	}
}
