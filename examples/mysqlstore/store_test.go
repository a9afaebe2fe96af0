//go:build unix

package mysqlstore_test

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/store"
)

// These tests check the rules that storetest cannot see.

const transactions = 400

func TestManyTransactionsWithNewIDs(t *testing.T) {
	in, bus, handled := shop(t)
	in.overlap(t, bus, handled, func(ctx context.Context, id string, tx store.Tx) error {
		return errors.Join(
			second(bus.CancelScheduled(ctx, id+" unknown", msgflux.InTx(tx))),
			second(bus.Schedule(ctx, order{id}, time.Now().Add(time.Hour), msgflux.InTx(tx), msgflux.WithID(id))),
			bus.Publish(ctx, order{id}, msgflux.InTx(tx)),
		)
	})
	eventually(t, "every order", func() bool { return len(handled) == transactions+1 })
	if n := in.count(t, `msgflux_messages WHERE scheduled`); n != transactions {
		t.Errorf("%d schedules wait, want %d", n, transactions)
	}
}

func TestManyTransactionsWithHeldIDs(t *testing.T) {
	in, bus, handled := shop(t)
	// No transaction changes the first. A page split could lock the gap before it, where the bus's own ids go.
	for i := range transactions + 1 {
		check(t, second(bus.Schedule(t.Context(), order{}, time.Now().Add(time.Hour), msgflux.WithID(fmt.Sprint("order ", i)))))
	}
	in.overlap(t, bus, handled, func(ctx context.Context, id string, tx store.Tx) error {
		return errors.Join(
			second(bus.Schedule(ctx, order{id}, time.Now().Add(2*time.Hour), msgflux.InTx(tx), msgflux.WithID(id))),
			second(bus.CancelScheduled(ctx, id, msgflux.InTx(tx))),
		)
	})
	if n := in.count(t, `msgflux_messages WHERE cancelled`); n != transactions {
		t.Errorf("%d schedules are cancelled, want %d", n, transactions)
	}
}

// shop starts a bus that claims and promotes often, so that it meets the transactions' rows.
func shop(t *testing.T) (*instance, *msgflux.Bus, chan order) {
	const often = 20 * time.Millisecond
	in, handled := open(t, newDatabase(t)), make(chan order, 2*transactions)
	skipSyncs(t)
	bus, err := msgflux.New(msgflux.WithStore(in), msgflux.WithPollInterval(often), msgflux.WithPromotionInterval(often))
	check(t, err)
	check(t, msgflux.Register(bus, "shipping", msgflux.AtLeastOnce, func(_ context.Context, o order) error {
		handled <- o
		return nil
	}))
	check(t, bus.Start(t.Context()))
	t.Cleanup(func() { check(t, bus.Shutdown(context.Background())) })
	return in, bus, handled
}

// overlap runs write in each transaction, for the ids "order 1" and up. None commits until all
// have written, and an unrelated order has been published and handled. So any wait for a lock fails the test.
func (in *instance) overlap(t *testing.T, bus *msgflux.Bus, handled chan order, write func(context.Context, string, store.Tx) error) {
	ctx, errs := patient(t), make(chan error, transactions)
	var txs []*sql.Tx
	for range transactions {
		tx, err := in.app.BeginTx(ctx, nil)
		check(t, err)
		txs = append(txs, tx)
	}
	turns := make(chan struct{}, 32) // so that on a small machine no call times out for want of a CPU
	for i, tx := range txs {
		go func() {
			turns <- struct{}{}
			errs <- write(ctx, fmt.Sprint("order ", i+1), in.Tx(tx))
			<-turns
		}()
	}
	for range txs {
		check(t, <-errs)
	}
	check(t, bus.Publish(ctx, order{"unrelated"}))
	eventually(t, "the unrelated order", func() bool { return len(handled) == 1 })
	for _, tx := range txs {
		check(t, tx.Commit())
	}
}

func TestClaimPassesAnOpenComplete(t *testing.T) {
	in, ctx := subscribed(t)
	in.insert(t, messages("m", 2, 0))
	lapsed := in.claim(t, 1)[0]
	in.exec(t, `UPDATE msgflux_deliveries SET due_at = 0 WHERE seq = ?`, lapsed.Seq)
	_, writer := in.begin(t)
	check(t, second(writer.Complete(ctx, store.CompleteRequest{Lease: lapsed})))
	if in.claim(t, 1)[0].Seq == lapsed.Seq {
		t.Error("the delivery that is being completed was claimed")
	}
}

func TestStaleCompleteHoldsUpNothing(t *testing.T) {
	in, ctx := subscribed(t)
	_, writer := in.begin(t)
	done, err := writer.Complete(ctx, store.CompleteRequest{Lease: store.Lease{Consumer: "shipping", Seq: 1, Token: 1}})
	if done || err != nil {
		t.Fatalf("Complete returned %t, %v", done, err)
	}
	in.insert(t, messages("m", 1, 0))
}

func TestOldSnapshotSeesNewSubscriptions(t *testing.T) {
	in, ctx := subscribed(t)
	tx, writer := in.begin(t)
	check(t, tx.QueryRow(`SELECT COUNT(*) FROM msgflux_subscriptions`).Scan(new(int)))
	_, err := in.Subscribe(ctx, store.SubscribeRequest{Add: []store.Subscription{{Consumer: "billing", Type: "order"}}})
	check(t, err)
	res, _, err := writer.Insert(ctx, store.InsertRequest{Messages: messages("m", 1, 0)})
	if err != nil || len(res.Waiting) != 2 {
		t.Errorf("the insert reached %q, with the error %v", res.Waiting, err)
	}
}

func TestFailedInsertLeavesNothingToCommit(t *testing.T) {
	in, ctx := subscribed(t)
	in.exec(t, `DROP TABLE msgflux_receipts`) // which the last statement writes to
	tx, writer := in.begin(t)
	if _, _, err := writer.Insert(ctx, store.InsertRequest{Messages: messages("m", 1, 0)}); !errors.Is(err, store.ErrRejected) {
		t.Errorf("Insert returned %v, want ErrRejected", err)
	}
	check(t, tx.Commit())
	if n := in.count(t, `msgflux_messages`); n != 0 {
		t.Errorf("%d messages were committed", n)
	}
}

func TestRenewPassesCallsThatWait(t *testing.T) {
	in, ctx := subscribed(t)
	in.insert(t, messages("leased", 1, 0))
	leases := in.claim(t, 1)
	tx, writer := in.begin(t)
	contested := store.InsertRequest{Messages: messages("contested", 1, 0)}
	_, _, err := writer.Insert(ctx, contested)
	check(t, err)
	var rivals sync.WaitGroup
	for range 30 { // more than the store has connections
		rivals.Go(func() { _, _ = in.Insert(ctx, contested) })
	}
	eventually(t, "the pool to fill up", func() bool {
		return in.count(t, `information_schema.processlist WHERE db = DATABASE() AND info LIKE '%INSERT INTO%' AND id <> CONNECTION_ID()`) >= 8
	})
	if res, err := in.Renew(ctx, store.RenewRequest{Leases: leases, Duration: time.Hour}); err != nil || len(res.Stale) > 0 {
		t.Errorf("Renew returned %v, %v", res, err)
	}
	check(t, tx.Commit())
	rivals.Wait()
}

func TestPurgeRemovesOldReceipts(t *testing.T) {
	in, ctx := subscribed(t)
	tx, writer := in.begin(t)
	for _, m := range messages("m", 5, 0) {
		_, _, err := writer.Insert(ctx, store.InsertRequest{Messages: []store.Message{m}})
		check(t, err)
	}
	check(t, tx.Commit())
	in.exec(t, `UPDATE msgflux_receipts SET made_at = made_at - ? LIMIT 4`, store.ReceiptLife.Microseconds())
	for res := (store.PurgeResult{More: true}); res.More; {
		var err error
		res, err = in.Purge(ctx, store.PurgeRequest{OlderThan: time.Hour, Limit: 3, Cursor: res.Cursor})
		check(t, err)
	}
	if n := in.count(t, `msgflux_receipts`); n != 1 {
		t.Errorf("%d receipts are left, want the young one", n)
	}
}

// The payloads are bytes that double when escaped, and together exceed MariaDB's largest packet.
func TestLargeRequest(t *testing.T) {
	in, _ := subscribed(t)
	in.insert(t, messages("m", 20, 1<<20))
	if n := in.count(t, `msgflux_messages WHERE LENGTH(payload) = ?`, 1<<20); n != 20 {
		t.Errorf("%d messages are whole, want 20", n)
	}
}

// When a list names most of a table, the server would rather scan it, and wait for rows that are not in the list.
func TestLongListsPassLockedRows(t *testing.T) {
	for _, n := range []int{2, 30, 1200} {
		in, ctx := subscribed(t)
		in.insert(t, messages("m", n, 0))
		leases := in.claim(t, n)
		_, writer := in.begin(t)
		check(t, second(writer.Complete(ctx, store.CompleteRequest{Lease: leases[0]})))
		_, _, err := writer.Insert(ctx, store.InsertRequest{Messages: messages("open", max(n/10, 2), 0)})
		check(t, err)

		check(t, second(in.Renew(ctx, store.RenewRequest{Leases: leases, Duration: time.Hour})))
		check(t, second(in.Settle(ctx, outcomes(leases[1:], store.Complete))))
		if res, err := in.Purge(ctx, store.PurgeRequest{Limit: n}); err != nil || res.Removed != n-1 {
			t.Fatalf("Purge removed %d of %d, with the error %v", res.Removed, n-1, err)
		}
		in.insert(t, messages("z", n, 0))
		in.claim(t, n)
	}
}

func outcomes(leases []store.Lease, action store.Action) (req store.SettleRequest) {
	for _, l := range leases {
		req.Outcomes = append(req.Outcomes, store.Outcome{Lease: l, Action: action})
	}
	return req
}

func TestBacklogIsNotScanned(t *testing.T) {
	const backlog, batch = 10_000, 20
	in, ctx := subscribed(t)
	in.insert(t, messages("backlog", backlog, 0))
	var leases []store.Lease
	for _, step := range []struct {
		name string
		call func() error
	}{
		{"Insert", func() error { in.insert(t, messages("new", batch, 0)); return nil }},
		{"Claim", func() error { leases = in.claim(t, batch); return nil }},
		{"Renew", func() error { return second(in.Renew(ctx, store.RenewRequest{Leases: leases, Duration: time.Hour})) }},
		{"Keep", func() error { return second(in.Settle(ctx, outcomes(leases, store.Keep))) }},
		{"Complete", func() error { return second(in.Settle(ctx, outcomes(leases, store.Complete))) }},
		{"Purge", func() error { return second(in.Purge(ctx, store.PurgeRequest{Limit: 2 * batch})) }},
		{"Promote", func() error { return second(in.Promote(ctx, store.PromoteRequest{Limit: batch})) }},
	} {
		before := in.rowsRead(t)
		check(t, step.call())
		if read := in.rowsRead(t) - before; read > backlog/4 {
			t.Errorf("%s read %d rows for a batch of %d", step.name, read, batch)
		}
	}
}

// rowsRead is the number of rows and index entries that the whole server has read.
func (in *instance) rowsRead(t *testing.T) (sum int) {
	rows, err := in.app.Query(`SHOW GLOBAL STATUS LIKE 'Handler_read%'`)
	check(t, err)
	defer rows.Close()
	for rows.Next() {
		var n int
		check(t, rows.Scan(new(string), &n))
		sum += n
	}
	check(t, rows.Err())
	return sum
}

// patient returns a context that ends a call which is stuck.
func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func subscribed(t *testing.T) (*instance, context.Context) {
	in, ctx := open(t, newDatabase(t)), patient(t)
	check(t, second(in.Subscribe(ctx, store.SubscribeRequest{Add: []store.Subscription{{Consumer: "shipping", Type: "order"}}})))
	return in, ctx
}

func messages(prefix string, n, size int) (msgs []store.Message) {
	for i := range n {
		msgs = append(msgs, store.Message{ID: fmt.Sprint(prefix, i), Type: "order", Payload: bytes.Repeat([]byte{0}, size)})
	}
	return msgs
}

func (in *instance) insert(t *testing.T, msgs []store.Message) {
	t.Helper()
	check(t, second(in.Insert(patient(t), store.InsertRequest{Messages: msgs})))
}

func (in *instance) claim(t *testing.T, n int) (leases []store.Lease) {
	t.Helper()
	want := store.Want{Consumer: "shipping", Types: []string{"order"}, Limit: n, MaxBytes: 1 << 20}
	res, err := in.Claim(patient(t), store.ClaimRequest{Token: 1, Duration: time.Hour, Wants: []store.Want{want}})
	if err != nil || len(res.Deliveries) != n {
		t.Fatalf("Claim returned %d of %d deliveries, and the error %v", len(res.Deliveries), n, err)
	}
	for _, d := range res.Deliveries {
		leases = append(leases, d.Lease)
	}
	return leases
}

func (in *instance) begin(t *testing.T) (*sql.Tx, store.TxWriter) {
	t.Helper()
	tx, err := in.app.BeginTx(t.Context(), nil)
	check(t, err)
	writer, err := in.Bind(in.Tx(tx))
	check(t, err)
	return tx, writer
}

func (in *instance) exec(t *testing.T, statement string, args ...any) {
	t.Helper()
	check(t, second(in.app.Exec(statement, args...)))
}

func (in *instance) count(t *testing.T, rows string, args ...any) (n int) {
	t.Helper()
	check(t, in.app.QueryRow(`SELECT COUNT(*) FROM `+rows, args...).Scan(&n))
	return n
}

// inTx commits if fn succeeds. The isolation level is the server's default.
func inTx(ctx context.Context, db *sql.DB, fn func(*sql.Tx) error) error {
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	if err := fn(tx); err != nil {
		return errors.Join(err, tx.Rollback())
	}
	return tx.Commit()
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func second[T any](_ T, err error) error { return err }
