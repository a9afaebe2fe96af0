package sqlitestore_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

// addOperatingBallast gives the ballast's dead letters their causes, and brings the broadcasts,
// the TTLs and the history from one number of rows up to another.
func addOperatingBallast(t *testing.T, st *sqlitestore.Store, from, to int) {
	t.Helper()
	series := fmt.Sprintf(` FROM generate_series(%d, %d);`, from+1, to)
	execute(t, st, `
		INSERT INTO msgflux_causes (id, route, cause, deaths) SELECT 1e9 + value, 3, value, 1`+series+`
		INSERT OR IGNORE INTO msgflux_causes (id, route, cause, deaths) VALUES (1, 1, 'no', 1e6);
		INSERT OR IGNORE INTO msgflux_deaths (route, seq, cause, at, error)
			SELECT route, seq, iif(route = 1, 1, 1e9 + seq % 1e7), 1, 'no' FROM msgflux_deliveries WHERE state = 5;
		INSERT OR REPLACE INTO msgflux_watermarks SELECT 'errors', coalesce(max(id), 0) FROM msgflux_errors;

		INSERT INTO msgflux_broadcasts (seq, stored_at, id, type, key, nonce, published_at, encoding)
			SELECT 4e15 + value, 4e15, value, 'other', value, 0, 0, 0`+series+`
		INSERT INTO msgflux_attributes (seq, due_at, ttl) SELECT 2e7 + value, 1, 1`+series+`
		INSERT INTO msgflux_exemptions (seq, consumer) SELECT 2e7 + value, 2`+series+`
		INSERT INTO msgflux_history (consumer, step, start) SELECT 2, 60e6, 4e15 + value`+series)
}

// operated is a consumer, and its type, that has no ballast.
const operated = "operated"

func (w workload) subscribeOperated(order store.Order) {
	must(w.t, w.st.Subscribe, store.SubscribeRequest{Add: []store.Subscription{{Consumer: operated, Type: operated}}})
	check(w.t, w.caps.Keys.SetOrders(w.t.Context(), map[string]store.Order{operated: order}))
}

func (w workload) expire() {
	w.subscribeOperated(store.Ordered)
	var req store.InsertRequest
	for i, id := range []string{"x:1", "gone", "x:2"} {
		req.Messages = append(req.Messages, w.message(operated, id))
		req.Messages[i].TTL = time.Microsecond
	}
	req.Messages[2].TTL = time.Hour
	must(w.t, w.st.Insert, req)
	settle(w.t, w.st, store.Expire, 1, w.claim(operated, operated, time.Hour, 1))
}

func (w workload) debounce() {
	t := w.t
	w.subscribeOperated(store.LatestOnly)
	check(t, w.caps.Debouncer.SetDebounces(t.Context(), map[string]store.Debounce{operated: {Quiet: time.Hour, MaxWait: time.Hour}}))
	w.insert(operated, "y:1", "y:2")
	w.claim(operated, operated, time.Hour, 0)
	must(t, w.caps.Operator.Cancel, store.ActRequest{ID: "y:2"})
	check(t, w.caps.Debouncer.SetDebounces(t.Context(), map[string]store.Debounce{operated: {}}))
}

func (w workload) broadcast() {
	const name = "news"
	t := w.t
	must(t, w.st.Subscribe, store.SubscribeRequest{AddBroadcast: []store.Subscription{{Consumer: name, Type: name}}})
	cursor := must(t, w.caps.Broadcasts.Read, store.ReadRequest{}).Cursor
	w.insert(name, "z:1", "z:2")
	must(t, w.caps.Broadcasts.Read, store.ReadRequest{Cursor: cursor, Types: []string{name}, Limit: 5, MaxBytes: 1 << 30})
	execute(t, w.st, `UPDATE msgflux_broadcasts SET stored_at = 1 WHERE type = 'news'`)
	must(t, w.caps.Admin.Unsubscribe, store.UnsubscribeRequest{Consumer: name})
}

func (w workload) completeBatch() {
	t := w.t
	w.insert(hooks, "g/1", "g/2")
	res := must(t, w.st.Claim, store.ClaimRequest{Token: tokens.Add(1), Duration: time.Hour, Wants: []store.Want{
		{Consumer: hooks, Types: []string{hooks}, Limit: 1, Batch: 2, MaxBytes: 1 << 30},
	}})
	tx := begin(t, w.st.DB())
	_, err := w.caps.BatchCompleter.CompleteAll(t.Context(), w.st.Tx(tx),
		[]store.CompleteRequest{{Lease: res.Deliveries[0].Lease}, {Lease: res.Deliveries[1].Lease}})
	check(t, errors.Join(err, tx.Commit()))
}

func (w workload) operate() {
	t, operator := w.t, w.caps.Operator
	w.subscribeOperated(store.LatestOnly)
	w.insert(operated, "again:1")
	held := w.claim(operated, operated, time.Hour, 1)
	settle(t, w.st, store.Fail, 1, held)
	must(t, operator.RunNow, store.ActRequest{ID: "again:1"})
	settle(t, w.st, store.Complete, 2, w.claim(operated, operated, time.Hour, 1))

	seq := held[0].Lease.Seq
	must(t, operator.Backfill, store.BackfillRequest{Consumer: "nobody", Limit: 2})
	must(t, operator.Backfill, store.BackfillRequest{Consumer: operated, Cursor: store.BackfillCursor{After: seq - 1, Last: seq}, Limit: 2})
	settle(t, w.st, store.Complete, 1, w.claim(operated, operated, time.Hour, 1))

	w.insert(operated, "t/erased:1")
	held = w.claim(operated, operated, time.Hour, 1)
	must(t, w.caps.Scheduler.Schedule, store.ScheduleRequest{Message: w.message(operated, "erased"), At: time.Unix(4e9, 0)})
	must(t, operator.RunNow, store.ActRequest{ID: "erased"})
	must(t, operator.Erase, store.EraseRequest{ID: "erased", Limit: 5})
	must(t, operator.Erase, store.EraseRequest{Key: "t/erased", Limit: 5})
	must(t, w.caps.Holds.Check, store.CheckRequest{Scopes: []store.Scope{{Consumer: operated}}})
	settle(t, w.st, store.Release, 1, held)
}

// inspect also has a dead letter that has no cause, like one that an older release buried.
func (w workload) inspect() {
	t, admin, inspector := w.t, w.caps.Admin, w.caps.Inspector
	w.subscribeOperated(store.Ordered)
	w.insert(operated, "v:1", "v:2", "uncaused")
	settle(t, w.st, store.Bury, 1, w.claim(operated, operated, time.Hour, 2))
	execute(t, w.st, `
		DELETE FROM msgflux_deaths WHERE (route, seq) = (SELECT route, seq FROM msgflux_deliveries ORDER BY seq DESC);
		UPDATE msgflux_watermarks SET value = value - 1 WHERE name = 'errors'`)
	cause := must(t, admin.DeadGroups, store.DeadGroupsRequest{Filter: store.DeadFilter{ID: "v:1"}, Limit: 1})[0].Cause
	for _, filter := range []store.DeadFilter{{}, {Cause: cause}, {Cause: cause, Since: time.Unix(1, 0)}, {Consumer: operated, ErrorContains: "card"}} {
		must(t, admin.DeadLetters, store.DeadLettersRequest{Filter: filter, Limit: 2})
		must(t, admin.DeadGroups, store.DeadGroupsRequest{Filter: filter, Limit: 2})
	}
	must(t, inspector.CountDead, store.DeadFilter{Consumer: consumer})
	for _, state := range []store.State{"", store.Pending, store.Processing, store.Failed, store.Blocked, store.DeadLettered} {
		must(t, inspector.Deliveries, store.DeliveriesRequest{Consumer: operated, State: state, Limit: 2})
	}
	must(t, inspector.Deliveries, store.DeliveriesRequest{Key: "v", State: store.Pending, Limit: 2})
	must(t, inspector.Tenants, store.TenantsRequest{Consumer: operated, Limit: 2})
	must(t, inspector.CountSchedules, "")
	must(t, inspector.CountSchedules, operated)
	_, err := inspector.Periodics(t.Context())
	check(t, err)
	_, err = inspector.Processes(t.Context())
	check(t, err)
	must(t, w.st.Purge, store.PurgeRequest{OlderThan: year, Limit: 1})
	must(t, admin.Unsubscribe, store.UnsubscribeRequest{Consumer: operated})

	execute(t, w.st, `DELETE FROM msgflux_watermarks WHERE name = 'backlog'; DELETE FROM msgflux_history WHERE start < 4e15`)
	check(t, w.caps.History.Record(t.Context(), store.RecordRequest{Tallies: map[string]store.Tally{operated: {Completed: 1}}}))
	must(t, w.caps.History.Read, store.HistoryRequest{Step: time.Minute, Steps: 60})
}
