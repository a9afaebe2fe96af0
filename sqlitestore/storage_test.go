package sqlitestore_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

func TestDurableCallsAreSyncedAfterOneThatIsNot(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	ctx, caps := t.Context(), st.Capabilities()
	later := store.ScheduleRequest{Message: messages("later").Messages[0], At: time.Unix(1, 0)}
	for i, call := range []func() error{
		func() error { publish(t, st, "m"); return nil },
		func() error { claim(t, st, 1); return nil },
		func() error { _, err := caps.Scheduler.Schedule(ctx, later); return err },
		func() error { _, err := caps.Scheduler.Cancel(ctx, "later"); return err },
		func() error { return caps.Keys.SetOrders(ctx, map[string]store.Order{consumer: store.Ordered}) },
		func() error { _, err := caps.Periodic.Fire(ctx, store.FireRequest{Name: "tick"}); return err },
		func() error {
			return caps.Debouncer.SetDebounces(ctx, map[string]store.Debounce{"other": {Quiet: time.Hour, MaxWait: time.Hour}})
		},
		func() error { _, err := caps.Operator.Cancel(ctx, store.ActRequest{ID: "m"}); return err },
		func() error { _, err := caps.Operator.RunNow(ctx, store.ActRequest{ID: "m"}); return err },
		func() error {
			_, err := caps.Operator.Backfill(ctx, store.BackfillRequest{Consumer: consumer, Limit: 1})
			return err
		},
		func() error { _, err := caps.Operator.Erase(ctx, store.EraseRequest{ID: "m", Limit: 1}); return err },
		func() error {
			_, err := st.Subscribe(ctx, store.SubscribeRequest{Add: []store.Subscription{{Consumer: "new", Type: "t"}}})
			return err
		},
	} {
		check(t, caps.Wakeups.Notify(ctx, nil))
		before, err := st.LastCommitSynced()
		check(t, errors.Join(err, call()))
		if after, err := st.LastCommitSynced(); before || !after {
			t.Errorf("call %d: synced is %v before it and %v after (%v)", i, before, after, err)
		}
	}
}

func TestAStaleLeaseInARunHarmsNoOther(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	publish(t, st, "a", "b", "c")
	held := claim(t, st, 3)
	settle(t, st, store.Release, 0, held[1:2])
	var req store.SettleRequest
	for _, d := range held {
		req.Outcomes = append(req.Outcomes, store.Outcome{Lease: d.Lease, Action: store.Complete})
	}
	res, err := st.Settle(t.Context(), req)
	if err != nil || !slices.Equal(res.Stale, []store.Lease{held[1].Lease}) {
		t.Errorf("stale: %v, %v; want only the released lease", res.Stale, err)
	}
	if got := value(t, st.DB(), `SELECT group_concat(id) FROM msgflux_deliveries JOIN msgflux_messages USING (seq)`); got != "b" {
		t.Errorf("unfinished: %s, want b", got)
	}
}

func purgeAll(t *testing.T, st store.Store, olderThan time.Duration) (removed int) {
	t.Helper()
	for res := (store.PurgeResult{More: true}); res.More; removed += res.Removed {
		var err error
		res, err = st.Purge(t.Context(), store.PurgeRequest{OlderThan: olderThan, Limit: 7, Cursor: res.Cursor})
		check(t, err)
	}
	return removed
}

func TestPurgeLeavesNoRowBehind(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	ctx, caps := t.Context(), st.Capabilities()
	check(t, caps.Keys.SetOrders(ctx, map[string]store.Order{consumer: store.Ordered}))
	tx := begin(t, st.DB())
	_, _, err := bind(t, st, tx).Insert(ctx, batch(40, func(i int) string { return fmt.Sprint("key ", i) }))
	check(t, errors.Join(err, tx.Commit()))
	_, err = st.DB().Exec(`UPDATE msgflux_receipts SET at = at - 2 * 3600e6`)
	check(t, err)
	_, err = caps.Scheduler.Schedule(ctx, store.ScheduleRequest{Message: messages("later").Messages[0], At: time.Unix(1, 0)})
	check(t, err)
	_, err = caps.Scheduler.Cancel(ctx, "later")
	check(t, err)

	settle(t, st, store.Complete, 1, claim(t, st, 20))
	if got := value(t, st.DB(), `SELECT count(*) FROM msgflux_finished`); got != "0" {
		t.Errorf("first-try successes left %s rows of history", got)
	}
	settle(t, st, store.Fail, 1, claim(t, st, 20))
	settle(t, st, store.Complete, 2, claim(t, st, 20))
	if removed := purgeAll(t, st, 0); removed != 41 {
		t.Errorf("removed %d, want 41", removed)
	}
	for _, table := range []string{"messages", "deliveries", "finished", "errors", "schedules", "receipts", "purgeable"} {
		if got := value(t, st.DB(), `SELECT count(*) FROM msgflux_`+table); got != "0" {
			t.Errorf("%s rows left in %s", got, table)
		}
	}
}

func TestAMessageFromTheFutureDoesNotStopPurge(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	publish(t, st, "future", "old", "young")
	_, err := st.DB().Exec(`UPDATE msgflux_messages SET stored_at = stored_at + 86400e6 * CASE id WHEN 'future' THEN 1 WHEN 'old' THEN -1 ELSE 0 END`)
	check(t, err)
	settle(t, st, store.Complete, 1, claim(t, st, 3))
	purgeAll(t, st, time.Hour)
	if got := value(t, st.DB(), `SELECT group_concat(id ORDER BY id) FROM msgflux_messages`); got != "future,young" {
		t.Errorf("kept %s", got)
	}
}

func TestOnlyNotifyWakesAnotherStore(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	other := sibling(t, st)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	woken, ended := make(chan []string, 100), make(chan error)
	go func() { ended <- other.Capabilities().Wakeups.Listen(ctx, func(names []string) { woken <- names }) }()
	<-woken
	for _, name := range []string{"a", "b", "a"} {
		publish(t, other, fmt.Sprint(tokens.Add(1)))
		claim(t, other, 1)
		check(t, st.Capabilities().Wakeups.Notify(ctx, []string{name}))
		if got := <-woken; !slices.Equal(got, []string{name}) {
			t.Errorf("woke %q, want %q", got, name)
		}
	}
	stop()
	if err := <-ended; !errors.Is(err, context.Canceled) {
		t.Errorf("Listen returned %v", err)
	}
}

func TestABackupTakenWhileRunningOpens(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	publish(t, st, "before")
	begin(t, st.DB()) // a writer at work
	backup := filepath.Join(t.TempDir(), "backup.db")
	_, err := st.DB().Exec(`VACUUM INTO ?`, backup)
	check(t, err)
	wantIDs(t, claim(t, open(t, backup, sqlitestore.WithoutAutoMigrate()), 10), "before")
}
