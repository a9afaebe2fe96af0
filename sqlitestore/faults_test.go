package sqlitestore_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

func bind(t testing.TB, st *sqlitestore.Store, tx *sql.Tx) store.TxWriter {
	t.Helper()
	w, err := st.Capabilities().Transactions.Bind(st.Tx(tx))
	check(t, err)
	return w
}

func insertInTx(ctx context.Context, st *sqlitestore.Store, req store.InsertRequest) error {
	tx, err := st.DB().BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	w, err := st.Capabilities().Transactions.Bind(st.Tx(tx))
	if err == nil {
		_, _, err = w.Insert(ctx, req)
	}
	return errors.Join(err, tx.Commit())
}

func wantIDs(t *testing.T, deliveries []store.Delivery, want ...string) {
	t.Helper()
	var got []string
	for _, d := range deliveries {
		got = append(got, d.Message.ID)
	}
	if !slices.Equal(got, want) {
		t.Errorf("claimed %q, want %q", got, want)
	}
}

func wantRejected(t *testing.T, err error, cause string) {
	t.Helper()
	if !errors.Is(err, store.ErrRejected) || !strings.Contains(err.Error(), cause) {
		t.Errorf("got %v, want ErrRejected with %q", err, cause)
	}
}

// withHeldLock runs a test twice: the writer waits at its own process's gate, and
// for SQLite's lock.
func withHeldLock(t *testing.T, test func(t *testing.T, st *sqlitestore.Store, holder *sql.Tx)) {
	t.Parallel()
	t.Run("held here", func(t *testing.T) {
		st := newStore(t)
		st.DB().SetMaxOpenConns(1)
		test(t, st, begin(t, st.DB()))
	})
	t.Run("held elsewhere", func(t *testing.T) {
		st := newStore(t)
		test(t, st, begin(t, sibling(t, st).DB()))
	})
}

// insertLater starts an insert, and returns once one that started after it has
// run out of time.
func insertLater(t *testing.T, st store.Store) <-chan error {
	t.Helper()
	done := make(chan error, 1)
	go func() {
		_, err := st.Insert(t.Context(), messages("patient"))
		done <- err
	}()
	wantTimeout(t, st)
	return done
}

func wantTimeout(t *testing.T, st store.Store) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
	defer cancel()
	if _, err := st.Insert(ctx, messages("impatient")); !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, store.ErrRejected) {
		t.Errorf("got %v, want a deadline that may be retried", err)
	}
}

func TestAHeldLockOnlyDelaysWrites(t *testing.T) {
	withHeldLock(t, func(t *testing.T, st *sqlitestore.Store, holder *sql.Tx) {
		wantTimeout(t, st)
		done := insertLater(t, st)
		check(t, holder.Rollback())
		check(t, <-done)
		wantIDs(t, claim(t, st, 10), "patient")
	})
}

func TestCloseEndsAWaitForTheLock(t *testing.T) {
	withHeldLock(t, func(t *testing.T, st *sqlitestore.Store, _ *sql.Tx) {
		done := insertLater(t, st)
		check(t, st.Close())
		wantRejected(t, <-done, "closed")
		_, err := st.Subscribe(t.Context(), store.SubscribeRequest{})
		wantRejected(t, err, "closed")
	})
}

func TestReadsAndIdleCallsNeedNoLock(t *testing.T) {
	withHeldLock(t, func(t *testing.T, st *sqlitestore.Store, _ *sql.Tx) {
		ctx, caps := t.Context(), st.Capabilities()
		subscribe(t, st)
		wantIDs(t, claim(t, st, 1))
		_, err := caps.Scheduler.Promote(ctx, store.PromoteRequest{Limit: 1})
		check(t, err)
		_, err = caps.Transactions.Fates(ctx, nil)
		check(t, err)
		_, err = caps.Admin.Consumers(ctx)
		check(t, err)
		check(t, caps.Debouncer.SetDebounces(ctx, map[string]store.Debounce{consumer: {}}))
		must(t, caps.Broadcasts.Read, store.ReadRequest{})
		must(t, caps.History.Read, store.HistoryRequest{Step: time.Minute, Steps: 1})
		must(t, caps.Inspector.CountDead, store.DeadFilter{})
	})
}

func TestASerializableReadHoldsUpNobody(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	tx, err := st.DB().BeginTx(t.Context(), &sql.TxOptions{ReadOnly: true, Isolation: sql.LevelSerializable})
	check(t, err)
	defer func() { check(t, tx.Rollback()) }()

	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
	defer cancel()
	_, err = st.Insert(ctx, messages("m"))
	check(t, err)
}

func TestALinearizableReadWaitsAtTheGate(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	// This transaction keeps its turn and lets go of SQLite's lock.
	holder := begin(t, st.DB())
	_, err := holder.Exec(`COMMIT; BEGIN`)
	check(t, err)

	opts := &sql.TxOptions{ReadOnly: true, Isolation: sql.LevelLinearizable}
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if _, err := st.DB().BeginTx(ctx, opts); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %v, want a deadline", err)
	}
	check(t, holder.Rollback())
	tx, err := st.DB().BeginTx(t.Context(), opts)
	check(t, err)
	check(t, tx.Commit())
	publish(t, st, "after")
}

func TestOpenNeedsNoLock(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	begin(t, st.DB())
	res, err := sibling(t, st).Subscribe(t.Context(), store.SubscribeRequest{})
	if err != nil || !slices.Equal(res.All, subscriptions) {
		t.Errorf("got %v, %v", res.All, err)
	}
}

func TestAFailingWriteStoresNothing(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	_, err := st.DB().Exec(`
		CREATE TABLE orders (id);
		CREATE TRIGGER refuse BEFORE INSERT ON msgflux_messages WHEN new.id = 'bad' BEGIN SELECT raise(ABORT, 'refused'); END`)
	check(t, err)
	_, err = st.Insert(t.Context(), messages("first", "bad"))
	wantRejected(t, err, "refused")

	tx := begin(t, st.DB())
	_, err = tx.Exec(`INSERT INTO orders VALUES (8812)`)
	check(t, err)
	_, _, err = bind(t, st, tx).Insert(t.Context(), messages("second", "bad"))
	wantRejected(t, err, "refused")
	check(t, tx.Commit())
	if got := value(t, st.DB(), `SELECT count(*) FROM orders`); got != "1" {
		t.Error("the failed insert undid the application's own write")
	}

	publish(t, st, "third")
	wantIDs(t, claim(t, st, 10), "third")
}

func TestAFullDiskMayBeRetried(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	big := messages("small", "big")
	big.Messages[1].Payload = make([]byte, 1<<20)
	check(t, st.OnWriter(`PRAGMA max_page_count = 100`))
	if _, err := st.Insert(t.Context(), big); errors.Is(err, store.ErrRejected) || !strings.Contains(fmt.Sprint(err), "disk is full") {
		t.Errorf("got %v, want a full disk that may be retried", err)
	}
	wantIDs(t, claim(t, st, 10))
	check(t, st.OnWriter(`PRAGMA max_page_count = 100000`))
	_, err := st.Insert(t.Context(), big)
	check(t, err)
	wantIDs(t, claim(t, st, 10), "small", "big")
}

func TestIncurableErrorsAreRejected(t *testing.T) {
	t.Parallel()
	for damage, cause := range map[string]string{
		`DROP TABLE msgflux_deliveries`: "no such table",
		`PRAGMA query_only = ON`:        "readonly",
	} {
		st := newStore(t)
		publish(t, st, "before")
		check(t, st.OnWriter(damage))
		_, err := st.Insert(t.Context(), messages("after"))
		wantRejected(t, err, cause)
	}
}

func TestUnusableTransactionsAreRefused(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	refused := func(tx *sql.Tx, cause string) {
		t.Helper()
		_, _, err := bind(t, st, tx).Insert(t.Context(), messages("m"))
		wantRejected(t, err, cause)
		_ = tx.Rollback() // fails for the one that has ended
	}
	refused(begin(t, newStore(t).DB()), "not begun on this store's DB()")

	readOnly, err := st.DB().BeginTx(t.Context(), &sql.TxOptions{ReadOnly: true})
	check(t, err)
	refused(readOnly, "readonly")

	ended := begin(t, st.DB())
	_, err = ended.Exec(`ROLLBACK`)
	check(t, err)
	refused(ended, "already ended")

	publish(t, st, "after")
	wantIDs(t, claim(t, st, 10), "after")
}

func TestACancelledTransactionFreesTheWriter(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	tx, err := st.DB().BeginTx(ctx, nil)
	check(t, err)
	_, receipt, err := bind(t, st, tx).Insert(ctx, messages("abandoned"))
	check(t, err)
	cancel()
	publish(t, st, "after")
	wantIDs(t, claim(t, st, 10), "after")
	fates, err := st.Capabilities().Transactions.Fates(t.Context(), []store.Receipt{receipt})
	if err != nil || fates[0] != store.RolledBack {
		t.Errorf("got %v, %v; want rolled back", fates, err)
	}
}

func TestWritersOfSeveralStoresLoseNothing(t *testing.T) {
	t.Parallel()
	first := newStore(t)
	var writers errgroup.Group
	for s, st := range []*sqlitestore.Store{first, sibling(t, first), sibling(t, first)} {
		for w := range 10 {
			writers.Go(func() error {
				_, err := st.Insert(t.Context(), messages(fmt.Sprint("plain ", s, w)))
				return err
			})
			writers.Go(func() error { return insertInTx(t.Context(), st, messages(fmt.Sprint("in tx ", s, w))) })
		}
	}
	check(t, writers.Wait())
	if got := claim(t, first, 100); len(got) != 60 {
		t.Errorf("%d deliveries, want 60", len(got))
	}
}
