package sqlitestore_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

const (
	smallPayload = 100
	largePayload = 20_000
	year         = 365 * 24 * time.Hour
)

func execute(t testing.TB, st *sqlitestore.Store, script string) {
	t.Helper()
	_, err := st.DB().Exec(script)
	check(t, err)
}

// prepareBallast makes the consumers and routes whose numbers addBallast uses. The
// workload's own are consumer 1 and route 1.
func prepareBallast(t *testing.T, st *sqlitestore.Store) {
	t.Helper()
	must(t, st.Subscribe, store.SubscribeRequest{Add: []store.Subscription{
		{Consumer: consumer, Type: messageType},
		{Consumer: consumer, Type: "unserved"},
		{Consumer: "archive", Type: "other"},
	}})
	must(t, st.Capabilities().Fleet.Declare, store.DeclareRequest{Process: "keeper", Duration: year, Asks: map[string]store.Terms{
		consumer: {Order: store.Ordered}, "archive": {Retention: 100 * year},
	}})
	prepareTenantBallast(t, st)
}

// addBallast brings each kind of row from one number up to another.
func addBallast(t *testing.T, st *sqlitestore.Store, from, to int) {
	t.Helper()
	const (
		future   = `4e15`
		delivery = `INSERT INTO msgflux_deliveries (seq, consumer, route, state, due, ordering, key, last_error) SELECT $seq, `
		failure  = `INSERT INTO msgflux_errors (id, seq, consumer, at, error) SELECT $seq, $seq, `
		schedule = `INSERT INTO msgflux_schedules (id, type, seq, due, cancelled_at) SELECT $id, $type, $seq, `
	)
	finished := func(consumer string) []string {
		return []string{
			`INSERT INTO msgflux_purgeable SELECT '[` + consumer + `]', $at, $seq`,
			`INSERT INTO msgflux_finished SELECT $seq, ` + consumer + `, 'completed', 2`,
		}
	}
	for i, kind := range []struct {
		name, messageType, consumers, key, storedAt string
		rows                                        []string
	}{
		{"another's dead", "other", "[2]", "NULL", "1", []string{failure + `2, 1, 'no'`, delivery + `2, 3, 5, NULL, 0, NULL, $seq`}},
		{"another's backlog", "other", "[2]", "value", "1", []string{delivery + `2, 3, 1, 1, 3, value, NULL`}},
		{"unserved", "unserved", "[1]", "NULL", "1", []string{delivery + `1, 2, 1, 1, 0, NULL, NULL`}},
		{"delayed", messageType, "[1]", "NULL", "1", []string{delivery + `1, 1, 2, ` + future + `, 0, NULL, NULL`}},
		{"one long line", messageType, "[1]", "'hot'", "1", []string{delivery + `1, 1, iif(value = 1, 2, 6), iif(value = 1, ` + future + `, NULL), 1, 'hot', NULL`}},
		{"dead", messageType, "[1]", "NULL", "1", []string{failure + `1, 1, 'no'`, delivery + `1, 1, 5, NULL, 0, NULL, $seq`}},
		{"young", messageType, "[1]", "NULL", future, finished("1")},
		{"retained", "other", "[2]", "NULL", "1", finished("2")},
		{"due for nobody", "unsubscribed", "[]", "NULL", "1", []string{schedule + `2, NULL`}},
		{"not due", messageType, "[]", "'hot'", "1", []string{schedule + future + ` + value / 100, NULL`}},
		{"cancelled", "other", "[]", "NULL", "1", []string{schedule + `NULL, 1`, `INSERT INTO msgflux_receipts SELECT ` + future + `, 1, value`}},
	} {
		sign := ""
		if kind.consumers == "[]" {
			sign = "-"
		}
		message := fmt.Sprintf(`
			INSERT INTO msgflux_messages (seq, stored_at, consumers, id, type, key, nonce, published_at, encoding, payload)
			SELECT %s$seq, $at, '%s', $id, $type, %s, 0, 0, 0, zeroblob(iif(value %% 500, %d, %d))`,
			sign, kind.consumers, kind.key, smallPayload, largePayload)
		fill := strings.NewReplacer("$seq", fmt.Sprintf("(%d + value)", (i+1)*10_000_000), "$at", kind.storedAt,
			"$id", fmt.Sprintf("format('%02d %%08d', value)", i), "$type", "'"+kind.messageType+"'")
		for _, insert := range append(kind.rows, message) {
			execute(t, st, fill.Replace(insert)+fmt.Sprintf(` FROM generate_series(%d, %d)`, from+1, to))
		}
	}
	addTenantBallast(t, st, from, to)
	addOperatingBallast(t, st, from, to)
}

func must[Request, Result any](t testing.TB, call func(context.Context, Request) (Result, error), req Request) Result {
	t.Helper()
	res, err := call(t.Context(), req)
	check(t, err)
	return res
}

// workload runs every statement of the store, the same way each time, and leaves no
// message behind.
type workload struct {
	t       *testing.T
	st      *sqlitestore.Store
	caps    store.Capabilities
	payload []byte
}

func runWorkload(t *testing.T, st *sqlitestore.Store, payload int) {
	t.Helper()
	w := workload{t, st, st.Capabilities(), make([]byte, payload)}
	w.deliver()
	w.schedule()
	w.transact()
	w.lineUp()
	w.share()
	w.hold()
	w.changeShares()
	w.expire()
	w.debounce()
	w.broadcast()
	w.completeBatch()
	w.operate()
	w.inspect()
	w.report()
	execute(t, st, `UPDATE msgflux_backfill SET seq = 10`)
	if removed := purgeAll(t, st, 0); removed != 41 {
		t.Fatalf("purged %d messages, want all 41 of the workload", removed)
	}
}

// message has the part of its id before a colon as its key, and the part before a slash
// as its tenant.
func (w workload) message(messageType, id string) store.Message {
	m := store.Message{ID: id, Type: messageType, Payload: w.payload}
	if key, _, ok := strings.Cut(id, ":"); ok {
		m.Key = key
	}
	if tenant, _, ok := strings.Cut(id, "/"); ok {
		m.Tenant = tenant
	}
	return m
}

func (w workload) insert(messageType string, ids ...string) {
	var req store.InsertRequest
	for _, id := range ids {
		req.Messages = append(req.Messages, w.message(messageType, id))
	}
	must(w.t, w.st.Insert, req)
}

func (w workload) claim(consumer, messageType string, lease time.Duration, want int) []store.Delivery {
	w.t.Helper()
	res := must(w.t, w.st.Claim, store.ClaimRequest{Token: tokens.Add(1), Duration: lease, Wants: []store.Want{
		{Consumer: consumer, Types: []string{messageType}, Limit: 10, MaxBytes: 1 << 30},
	}})
	if len(res.Deliveries) != want {
		w.t.Fatalf("claimed %d deliveries for %s, want %d", len(res.Deliveries), consumer, want)
	}
	return res.Deliveries
}

func (w workload) take(want int) []store.Delivery {
	w.t.Helper()
	return w.claim(consumer, messageType, time.Hour, want)
}

func (w workload) deliver() {
	t, admin := w.t, w.caps.Admin
	w.insert(messageType, "a", "b", "c", "k:1", "k:2")
	must(t, w.st.Insert, store.InsertRequest{Messages: []store.Message{{ID: "a", Type: messageType, Nonce: 1}}})
	held := w.take(4)
	must(t, w.st.Renew, store.RenewRequest{Leases: []store.Lease{held[0].Lease}, Duration: time.Hour})
	settle(t, w.st, store.Complete, 1, held[:2])
	settle(t, w.st, store.Release, 0, held[2:])
	for range store.KeptErrors {
		settle(t, w.st, store.Fail, 1, w.take(2))
	}
	held = w.take(2)
	settle(t, w.st, store.Bury, 2, held)
	refs := []store.DeliveryRef{{Consumer: consumer, Seq: held[0].Lease.Seq}, {Consumer: consumer, Seq: held[1].Lease.Seq}}
	for _, req := range []store.DeadLettersRequest{
		{Limit: 2},
		{Limit: 2, Filter: store.DeadFilter{Consumer: consumer}},
		{Limit: 2, Filter: store.DeadFilter{ID: "c"}},
		{Limit: 2, After: refs[0]},
	} {
		must(t, admin.DeadLetters, req)
	}
	must(t, admin.DeadGroups, store.DeadGroupsRequest{Filter: store.DeadFilter{ID: "c"}, Limit: 2})
	must(t, admin.Find, store.FindRequest{ID: "c", Limit: 1})
	must(t, admin.Find, store.FindRequest{Key: "k", Limit: 2})
	must(t, admin.Discard, refs[:1])
	must(t, admin.Replay, refs[1:])
	settle(t, w.st, store.Complete, 3, w.take(1))
	settle(t, w.st, store.Complete, 1, w.take(1))
}

func (w workload) schedule() {
	t, scheduler := w.t, w.caps.Scheduler
	for _, id := range []string{"soon", "soon", "never"} {
		must(t, scheduler.Schedule, store.ScheduleRequest{Message: w.message(messageType, id), At: time.Unix(1, 0)})
	}
	must(t, w.caps.Admin.Schedules, store.SchedulesRequest{Type: messageType, Limit: 3})
	must(t, w.caps.Admin.Schedules, store.SchedulesRequest{Limit: 1, AfterAt: time.UnixMicro(2), AfterID: "zzz"})
	must(t, scheduler.Cancel, "never")
	must(t, scheduler.Promote, store.PromoteRequest{Limit: 10})

	must(t, w.caps.Periodic.Define, store.DefineRequest{Name: "tick", Spec: "hourly", Type: messageType})
	execute(t, w.st, `UPDATE msgflux_periodic SET mark = 0`)
	must(t, w.caps.Periodic.Fire, store.FireRequest{Name: "tick", Due: time.Unix(1, 0), Message: w.message(messageType, "tick")})
	settle(t, w.st, store.Complete, 1, w.take(2))
}

func (w workload) transact() {
	t := w.t
	tx := begin(t, w.st.DB())
	_, receipt, err := bind(t, w.st, tx).Insert(t.Context(), store.InsertRequest{Messages: []store.Message{w.message(messageType, "tx")}})
	check(t, errors.Join(err, tx.Commit()))
	must(t, w.caps.Transactions.Fates, []store.Receipt{receipt})
	execute(t, w.st, `UPDATE msgflux_receipts SET at = 1 WHERE at < 4e15`)

	held := w.take(1)
	tx = begin(t, w.st.DB())
	must(t, bind(t, w.st, tx).Complete, store.CompleteRequest{Lease: held[0].Lease})
	check(t, tx.Commit())
}

// lineUp takes a consumer with a backlog through each order, and then removes it.
func (w workload) lineUp() {
	const name, event = "late", "shop.Late"
	t := w.t
	declare := func(order store.Order) {
		must(t, w.caps.Fleet.Declare, store.DeclareRequest{Process: "p", Duration: time.Hour, Asks: map[string]store.Terms{name: {Order: order}}})
	}
	must(t, w.st.Subscribe, store.SubscribeRequest{Add: []store.Subscription{{Consumer: name, Type: event}}})
	check(t, w.caps.Admin.Announce(t.Context(), store.AnnounceRequest{
		Process: "p", Duration: time.Hour, Serves: []store.Subscription{{Consumer: name, Type: event}},
	}))
	w.insert(event, "j:1", "j:2")
	w.claim(name, event, time.Nanosecond, 2)
	w.insert(event, "j:3")
	declare(store.Ordered)
	settle(t, w.st, store.Bury, 1, w.claim(name, event, time.Hour, 1))
	declare(store.Unordered)
	w.insert(event, "i:1", "i:2", "h:1")
	declare(store.LatestOnly)
	w.insert(event, "h:2", "g:1")
	must(t, w.caps.Admin.Unsubscribe, store.UnsubscribeRequest{Consumer: name})
	declare(store.Unordered)

	// The line-up of the unserved type's backlog goes on for one batch.
	execute(t, w.st, `INSERT INTO msgflux_lineups VALUES (2, 1, 0)`)
	must(t, w.caps.Fleet.Declare, store.DeclareRequest{Process: "p", Duration: time.Hour, Asks: map[string]store.Terms{consumer: {Order: store.Ordered}}})
	execute(t, w.st, `DELETE FROM msgflux_lineups`)
	must(t, w.caps.Fleet.Declare, store.DeclareRequest{Process: "p"})
}

func (w workload) report() {
	t := w.t
	_, err := w.caps.Admin.Consumers(t.Context())
	check(t, err)
	_, err = w.caps.Admin.SetPaused(t.Context(), consumer, false)
	check(t, errors.Join(err, w.caps.Wakeups.Notify(t.Context(), []string{consumer})))
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	if err := w.caps.Wakeups.Listen(ctx, func([]string) { stop() }); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
}
