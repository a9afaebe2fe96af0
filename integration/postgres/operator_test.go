package postgres_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux/store"
)

func (h *hooks) insert(msgs ...store.Message) {
	must(h.Insert(h.t.Context(), store.InsertRequest{Messages: msgs}))
}

func (h *hooks) order(order store.Order) {
	check(h.t, h.Keys.SetOrders(h.t.Context(), map[string]store.Order{"hooks": order}))
}

// take claims all that it can, which must be the messages with these ids.
func (h *hooks) take(ids ...string) (ds []store.Delivery) {
	h.t.Helper()
	var got []string
	for more := true; more; {
		res := h.claim(10_000)
		for _, d := range res.Deliveries {
			ds, got = append(ds, d), append(got, d.Message.ID)
		}
		more = len(res.More) > 0
	}
	if !slices.Equal(got, ids) {
		h.t.Fatalf("claimed %q, want %q", got, ids)
	}
	return ds
}

func (h *hooks) bury(d store.Delivery, text string) {
	o := store.Outcome{Lease: d.Lease, Action: store.Bury, Error: text, Counts: store.Counts{Attempts: 1, Failures: 1}}
	must(h.Settle(h.t.Context(), store.SettleRequest{Outcomes: []store.Outcome{o}}))
}

// tablesWith lists the tables in which any row has the word, as text or as bytes.
func (h *hooks) tablesWith(word string) (found []string) {
	rows := must(h.db.Query(h.t.Context(), `SELECT tablename::text FROM pg_tables WHERE schemaname = 'msgflux' ORDER BY 1`))
	for _, table := range must(pgx.CollectRows(rows, pgx.RowTo[string])) {
		if count(h.t, h.db, fmt.Sprintf(`SELECT count(*) FROM msgflux.%s r WHERE r::text ~ '%s|%[2]x'`, table, word)) > 0 {
			found = append(found, table)
		}
	}
	return found
}

func (h *hooks) secretIsIn(tables ...string) {
	h.t.Helper()
	if got := h.tablesWith("secret"); !slices.Equal(got, tables) {
		h.t.Fatalf("the secret is in the tables %q, want %q", got, tables)
	}
}

func secret(n int) store.Message {
	return store.Message{ID: fmt.Sprint("secret ", n), Type: "a", Key: "secret key", Tenant: "secret tenant", Headers: []byte("secret"), Payload: []byte("secret")}
}

func TestEraseLeavesNothingInAnyTable(t *testing.T) {
	t.Parallel()
	h, ctx := newHooks(t, store.Share{Fair: true}), t.Context()
	h.order(store.OrderedPastDead)
	must(h.Subscribe(ctx, store.SubscribeRequest{AddBroadcast: []store.Subscription{{Consumer: "cache", Type: "a"}}}))
	h.insert(secret(1), secret(2), secret(3), secret(4))
	must(h.Scheduler.Schedule(ctx, store.ScheduleRequest{Message: secret(5), At: time.Now().Add(time.Hour)}))
	h.bury(h.take("secret 1")[0], "secret error")
	d := h.take("secret 2")[0]
	check(t, h.Holds.Change(ctx, []store.HoldChange{{Scope: store.Scope{Consumer: "hooks"}, Action: store.RaiseHold, For: time.Hour, Probe: d.Lease, Error: "secret outage"}}))
	must(h.Settle(ctx, outcomes(store.Release, d)))
	h.take()
	must(h.Operator.Cancel(ctx, store.ActRequest{ID: "secret 4"}))
	h.secretIsIn("broadcasts", "deliveries", "history", "holds", "messages", "tenants", "touched_keys")

	for left := int64(3); left >= 0; left -= 3 {
		if res := must(h.Operator.Erase(ctx, store.EraseRequest{Key: "secret key", Limit: 2 + int(3-left)})); res.Left != left {
			t.Fatalf("Erase answered %+v, want %d left", res, left)
		}
	}
	h.secretIsIn()
}

func TestAnErasedHandlerKeepsOnlyItsKeyAndTenant(t *testing.T) {
	t.Parallel()
	h := newHooks(t, store.Share{Fair: true})
	h.order(store.Ordered)
	h.insert(secret(1))
	d := h.take("secret 1")[0]
	must(h.Operator.Erase(t.Context(), store.EraseRequest{ID: "secret 1", Limit: 1}))
	h.secretIsIn("deliveries")
	h.bury(d, "secret error")
	h.take()
	h.secretIsIn()
}

// ignoringMarks runs fn as code for schema version 1 would, which knows of no marks.
func (h *hooks) ignoringMarks(fn func()) {
	runScript(h.t, h.db, `CREATE TABLE public.hidden AS TABLE msgflux.cancellations; DELETE FROM msgflux.cancellations`)
	fn()
	runScript(h.t, h.db, `INSERT INTO msgflux.cancellations TABLE public.hidden; DROP TABLE public.hidden`)
}

func TestMarksThatAReleasedReplicaIgnoredStillTakeEffect(t *testing.T) {
	t.Parallel()
	h, ctx := newHooks(t, store.Share{}), t.Context()
	h.order(store.Ordered)
	h.insert(store.Message{ID: "released", Type: "a"}, store.Message{ID: "buried", Type: "a", Key: "k"}, secret(1), store.Message{ID: "next", Type: "a", Key: "k"})
	ds := h.take("released", "buried", "secret 1")
	must(h.Operator.Cancel(ctx, store.ActRequest{ID: "released"}))
	must(h.Operator.Cancel(ctx, store.ActRequest{ID: "buried"}))
	must(h.Operator.Erase(ctx, store.EraseRequest{ID: "secret 1", Limit: 1}))
	h.ignoringMarks(func() {
		must(h.Settle(ctx, outcomes(store.Release, ds[0])))
		h.bury(ds[1], "boom")
		h.bury(ds[2], "secret error")
	})
	h.take()
	must(h.Purge(ctx, store.PurgeRequest{OlderThan: time.Hour, Limit: 100}))
	h.take("next")
	h.secretIsIn()
	if n := count(t, h.db, `SELECT count(*) FROM msgflux.overview WHERE state = 'cancelled'`); n != 2 {
		t.Errorf("%d deliveries are cancelled, want 2", n)
	}
	if n := count(t, h.db, `SELECT count(*) FROM msgflux.cancellations`); n != 0 {
		t.Errorf("%d marks are left", n)
	}
}

// A released replica's purge finds finished messages and locks them in one statement. This one
// stops in between, for as long as the test holds a lock.
const stalledPurgeSQL = `
	DELETE FROM msgflux.messages WHERE ctid = ANY (ARRAY(
		SELECT ctid FROM msgflux.messages WHERE ctid = ANY (ARRAY(
			SELECT m.ctid FROM msgflux.messages m, pg_advisory_xact_lock(1) WHERE NOT EXISTS (SELECT FROM msgflux.deliveries)))
		FOR UPDATE SKIP LOCKED))`

func TestAPurgeThatIsUnderWayMissesWhatBackfillQueues(t *testing.T) {
	t.Parallel()
	h, ctx := newHooks(t, store.Share{}), t.Context()
	h.insert(store.Message{ID: "m", Type: "a"})
	must(h.Settle(ctx, outcomes(store.Complete, h.take("m")...)))

	blocker := must(h.db.Begin(ctx))
	must(blocker.Exec(ctx, `SELECT pg_advisory_xact_lock(1)`))
	purged := make(chan error, 1)
	go func() { _, err := h.db.Exec(ctx, stalledPurgeSQL); purged <- err }()
	eventually(t, "the purge waits", func() (waits bool) {
		check(t, blocker.QueryRow(ctx, `SELECT count(*) > 0 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))`).Scan(&waits))
		return waits
	})
	must(h.Operator.Backfill(ctx, store.BackfillRequest{Consumer: "hooks", Limit: 10}))
	check(t, blocker.Rollback(ctx))
	check(t, receive(t, purged))
	h.take("m")
}

func TestEraseStopsAtABusyRunAndWaitsForIt(t *testing.T) {
	t.Parallel()
	h, ctx := newHooks(t, store.Share{}), t.Context()
	for n := range 3 {
		h.insert(secret(n))
	}
	blocker := must(h.db.Begin(ctx))
	must(blocker.Exec(ctx, `SELECT FROM msgflux.deliveries WHERE seq = (SELECT seq FROM msgflux.messages WHERE id = 'secret 1') FOR UPDATE`))
	req := store.EraseRequest{Key: "secret key", Limit: 10}
	if res := must(h.Operator.Erase(ctx, req)); res != (store.EraseResult{Erased: 1, Left: 2}) {
		t.Errorf("Erase answered %+v, want only the message that is newer than the busy one", res)
	}
	answer := make(chan store.EraseResult, 1)
	go func() {
		res, err := h.Operator.Erase(ctx, req)
		if err != nil {
			t.Error(err)
		}
		answer <- res
	}()
	select {
	case res := <-answer:
		t.Fatalf("Erase answered %+v while the run was busy", res)
	case <-time.After(200 * time.Millisecond):
	}
	check(t, blocker.Rollback(ctx))
	if res := <-answer; res != (store.EraseResult{Erased: 2}) {
		t.Errorf("Erase answered %+v, want the other two", res)
	}
}

func TestEraseStopsWaitingWhenItsContextEnds(t *testing.T) {
	t.Parallel()
	h, ctx := newHooks(t, store.Share{}), t.Context()
	h.insert(secret(0))
	blocker := must(h.db.Begin(ctx))
	must(blocker.Exec(ctx, `SELECT FROM msgflux.deliveries FOR UPDATE`))
	brief, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
	defer cancel()
	if res, err := h.Operator.Erase(brief, store.EraseRequest{Key: "secret key", Limit: 10}); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("Erase answered %+v and %v while the run was busy, want a deadline", res, err)
	}
	check(t, blocker.Rollback(ctx))
}

// Each claim spans three consumers, and so holds the rows of one while it waits for the lock of the next.
func TestActionsAmidClaimsNeitherDeadlockNorStrandAnything(t *testing.T) {
	t.Parallel()
	h, ctx := newHooks(t, store.Share{Fair: true}), t.Context()
	names := []string{"alone", "hooks", "latest"}
	var wants []store.Want
	for _, name := range names {
		must(h.Subscribe(ctx, store.SubscribeRequest{Add: []store.Subscription{{Consumer: name, Type: "a"}}}))
		wants = append(wants, store.Want{Consumer: name, Types: []string{"a"}, Limit: 7, MaxBytes: 1 << 20})
	}
	check(t, h.Keys.SetOrders(ctx, map[string]store.Order{"hooks": store.Ordered, "latest": store.LatestOnly}))
	succeeds := func(_ any, err error) {
		if err != nil {
			t.Error(err)
		}
	}
	work := func(actions ...store.Action) (busy bool) {
		res, err := h.Claim(ctx, store.ClaimRequest{Token: 1 + rand.Int64N(1<<62), Duration: time.Hour, Wants: wants})
		succeeds(nil, err)
		var req store.SettleRequest
		for i, d := range res.Deliveries {
			req.Outcomes = append(req.Outcomes, store.Outcome{Lease: d.Lease, Action: actions[i%len(actions)]})
		}
		succeeds(h.Settle(ctx, req))
		return len(res.Deliveries)+len(res.More) > 0
	}

	var workers, operators sync.WaitGroup
	var done atomic.Bool
	for range 2 {
		workers.Go(func() {
			for !done.Load() {
				work(store.Release, store.Complete, store.Fail)
			}
		})
	}
	for operator := range 2 {
		operators.Go(func() {
			for round := range 25 {
				var req store.InsertRequest
				for n := range 12 {
					req.Messages = append(req.Messages, store.Message{ID: fmt.Sprint(operator, round, n), Type: "a", Key: fmt.Sprint(n % 5), Tenant: fmt.Sprint(n % 3)})
				}
				succeeds(h.Insert(ctx, req))
				succeeds(h.Operator.Cancel(ctx, store.ActRequest{ID: req.Messages[round%12].ID}))
				succeeds(h.Operator.RunNow(ctx, store.ActRequest{ID: req.Messages[0].ID}))
				succeeds(h.Operator.Erase(ctx, store.EraseRequest{Key: fmt.Sprint(round % 5), Limit: 5}))
				succeeds(h.Operator.Backfill(ctx, store.BackfillRequest{Consumer: names[round%3], Limit: 20}))
				succeeds(h.Purge(ctx, store.PurgeRequest{Limit: 5}))
			}
		})
	}
	operators.Wait()
	done.Store(true)
	workers.Wait()

	eventually(t, "all is delivered", func() bool {
		return !work(store.Complete) && count(t, h.db, `SELECT count(*) FROM msgflux.deliveries`) == 0
	})
	h.purge()
	if n := count(t, h.db, `
		SELECT count(*) FROM (SELECT seq FROM msgflux.history UNION ALL SELECT seq FROM msgflux.cancellations) r
		WHERE NOT EXISTS (SELECT FROM msgflux.messages m WHERE m.seq = r.seq)`); n > 0 {
		t.Errorf("%d records have outlived their messages", n)
	}
}

func TestAnErasedHandlerDoesNotSupersedeWhatIsBackfilled(t *testing.T) {
	t.Parallel()
	h, ctx := newHooks(t, store.Share{}), t.Context()
	h.order(store.LatestOnly)
	h.insert(secret(1), secret(2))
	d := h.take("secret 2")[0]
	must(h.Operator.Erase(ctx, store.EraseRequest{ID: "secret 2", Limit: 1}))
	must(h.Operator.Backfill(ctx, store.BackfillRequest{Consumer: "hooks", Limit: 10}))
	h.take()
	must(h.Settle(ctx, outcomes(store.Complete, d)))
	h.take("secret 1")
}
