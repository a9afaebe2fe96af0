package sqlitestore_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

var fair = store.Share{Fair: true}

func setShare(t testing.TB, st store.Store, consumer string, share store.Share) {
	t.Helper()
	check(t, st.Capabilities().Sharing.SetShares(t.Context(), map[string]store.Share{consumer: share}))
}

func change(t testing.TB, st store.Store, changes ...store.HoldChange) {
	t.Helper()
	check(t, st.Capabilities().Holds.Change(t.Context(), changes))
}

func ask(t testing.TB, st store.Store, consumer string, limit int, types ...string) store.ClaimResult {
	t.Helper()
	res, err := st.Claim(t.Context(), store.ClaimRequest{Token: tokens.Add(1), Duration: time.Hour, Wants: []store.Want{
		{Consumer: consumer, Types: types, Limit: limit, MaxBytes: 1 << 30},
	}})
	check(t, err)
	return res
}

// publishFor inserts n messages, and asks tenant for the tenant of each.
func publishFor(t testing.TB, st store.Store, n int, tenant func(i int) string) {
	t.Helper()
	req := batch(n, noKey)
	for i := range req.Messages {
		req.Messages[i].Tenant = tenant(i)
	}
	_, err := st.Insert(t.Context(), req)
	check(t, err)
}

func only(tenant string) func(int) string { return func(int) string { return tenant } }

func numbered(i int) string { return fmt.Sprint("tenant ", i) }

func tenantsOf(deliveries []store.Delivery) (tenants []string) {
	for _, d := range deliveries {
		tenants = append(tenants, d.Message.Tenant)
	}
	return tenants
}

// drainAll completes what claims give until one has nothing more to report.
func drainAll(t testing.TB, st store.Store) (n int) {
	t.Helper()
	for {
		res := ask(t, st, consumer, 300, messageType)
		if len(res.Deliveries) > 0 {
			settle(t, st, store.Complete, 1, res.Deliveries)
		} else if len(res.More) == 0 {
			return n
		}
		n += len(res.Deliveries)
	}
}

func wantValue(t *testing.T, st *sqlitestore.Store, query, want string) {
	t.Helper()
	if got := value(t, st.DB(), query); got != want {
		t.Fatalf("got %s, want %s, from %s", got, want, query)
	}
}

func TestALargeBacklogIsSortedInBatchesAndHoldsUpNoNewTenant(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	publishFor(t, st, 1200, only("large"))
	setShare(t, st, consumer, fair)
	publishFor(t, st, 1, only("new"))
	res := ask(t, st, consumer, 2, messageType)
	if got := tenantsOf(res.Deliveries); !slices.Equal(got, []string{"large", "new"}) || len(res.More) == 0 {
		t.Fatalf("the first claim gave %v and More %v", got, res.More)
	}
	wantValue(t, st, `SELECT count(*) FROM msgflux_queues`, "501")

	// Turning it off and on again halfway must neither strand nor double anything.
	setShare(t, st, consumer, store.Share{})
	settle(t, st, store.Complete, 1, append(res.Deliveries, claim(t, st, 99)...))
	setShare(t, st, consumer, fair)
	if n := drainAll(t, st); n != 1100 {
		t.Errorf("drained %d, want 1100", n)
	}
	setShare(t, st, consumer, store.Share{})
	execute(t, st, `UPDATE msgflux_tenants SET keep_until = 1`)
	purgeAll(t, st, 0)
	for _, table := range []string{"attributes", "shares", "past_epochs", "queues", "sortings", "turns", "tenants"} {
		wantValue(t, st, `SELECT count(*) FROM msgflux_`+table, "0")
	}
	wantValue(t, st, `SELECT count(*) FROM sqlite_schema WHERE type = 'trigger' AND name LIKE 'msgflux_queues%'`, "0")
}

func TestANewRateReachesMoreTenantsThanOneBatch(t *testing.T) {
	t.Parallel()
	const tenants = 600
	st := newStore(t)
	setShare(t, st, consumer, store.Share{Fair: true, Tenant: store.Limit{PerSecond: 1e-4, Burst: 1}})
	publishFor(t, st, 2*tenants, func(i int) string { return numbered(i % tenants) })
	if n := drainAll(t, st); n != tenants {
		t.Fatalf("drained %d under the rate, want one for each tenant", n)
	}
	setShare(t, st, consumer, fair)
	if n := drainAll(t, st); n != tenants {
		t.Errorf("drained %d without the rate, want the other %d", n, tenants)
	}
}

func TestCallsThatChangeNothingWaitForNoWriter(t *testing.T) {
	t.Parallel()
	one, slow := store.Limit{Concurrency: 1}, store.Limit{PerSecond: 1e-4, Burst: 1}
	for name, tc := range map[string]struct {
		share store.Share
		held  *store.Scope
	}{
		"concurrency":        {share: store.Share{Consumer: one}},
		"rate":               {share: store.Share{Consumer: slow}},
		"tenant concurrency": {share: store.Share{Fair: true, Tenant: one}},
		"tenant rate":        {share: store.Share{Fair: true, Tenant: slow}},
		"hold":               {held: &store.Scope{Consumer: consumer}},
		"tenant hold":        {share: fair, held: &store.Scope{Consumer: consumer, OfTenant: true, Tenant: "a"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			st := newStore(t)
			setShare(t, st, consumer, tc.share)
			publishFor(t, st, 2, only("a"))
			claim(t, st, 1)
			if tc.held != nil {
				change(t, st, store.HoldChange{Scope: *tc.held, Action: store.RaiseHold, For: time.Hour})
			}
			publishFor(t, st, 1, only("a"))

			begin(t, st.DB()) // a write would now wait, and then fail
			setShare(t, st, consumer, tc.share)
			setShare(t, st, "unknown", store.Share{})
			must(t, st.Capabilities().Holds.Check, store.CheckRequest{Scopes: []store.Scope{{Consumer: consumer}}})
			if res := ask(t, st, consumer, 5, messageType); len(res.Deliveries) > 0 || len(res.Gates) != 1 || res.Gates[0].Next < 30*time.Minute {
				t.Errorf("got %+v, want nothing but a long wait", res)
			}
		})
	}
}

func TestAGatedClaimIsSyncedOnlyForKeys(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	setShare(t, st, consumer, fair)
	for _, order := range []store.Order{store.Unordered, store.Ordered} {
		check(t, st.Capabilities().Keys.SetOrders(t.Context(), map[string]store.Order{consumer: order}))
		publishFor(t, st, 1, only("a"))
		got := claim(t, st, 1)
		if synced, err := st.LastCommitSynced(); err != nil || len(got) != 1 || synced != (order == store.Ordered) {
			t.Errorf("under order %v, a claim of %d was synced: %v (%v)", order, len(got), synced, err)
		}
	}
}

func TestDroppedTriggersAreMadeAgainAtTheNextStart(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	setShare(t, st, consumer, fair)
	execute(t, st, `DROP TRIGGER msgflux_queues_add`)
	publishFor(t, st, 3, numbered)
	setShare(t, st, consumer, fair)
	publishFor(t, st, 2, numbered)
	if n := drainAll(t, st); n != 5 {
		t.Errorf("drained %d, want 5", n)
	}
}

// The first release knows nothing of tenants. Its writes are spelled out here, and run
// on another connection.
func TestTenantsSurviveTheWritesOfTheFirstRelease(t *testing.T) {
	t.Parallel()
	const some = ` WHERE seq = (SELECT seq FROM msgflux_deliveries WHERE %s ORDER BY seq %% 7, seq LIMIT 1)`
	old := []string{
		`UPDATE msgflux_sequence SET last = last + 1;
		INSERT INTO msgflux_messages (seq, stored_at, consumers, id, type, nonce, published_at, encoding)
			SELECT last, 1, '[1]', '/' || last, type, 0, 0, 0 FROM msgflux_sequence, msgflux_routes;
		INSERT OR FAIL INTO msgflux_deliveries (seq, consumer, route, state, due, ordering) SELECT last, 1, 1, 1, 2, 0 FROM msgflux_sequence`,

		`UPDATE msgflux_sequence SET last = last + 1;
		UPDATE msgflux_messages SET seq = (SELECT last FROM msgflux_sequence), consumers = '[1]' WHERE id = (SELECT min(id) FROM msgflux_schedules);
		DELETE FROM msgflux_schedules WHERE id = (SELECT min(id) FROM msgflux_schedules);
		INSERT OR FAIL INTO msgflux_deliveries (seq, consumer, route, state, due, ordering)
			SELECT seq, 1, 1, 1, 2, 0 FROM msgflux_messages, msgflux_sequence WHERE seq = last`,

		`UPDATE OR FAIL msgflux_deliveries SET state = 3, token = 1, due = 4e15` + fmt.Sprintf(some, `state < 3`),
		`UPDATE OR FAIL msgflux_deliveries SET due = 3` + fmt.Sprintf(some, `token = 1`),
		`UPDATE msgflux_deliveries SET state = 2, token = NULL, due = 1` + fmt.Sprintf(some, `token = 1`),
		`UPDATE msgflux_deliveries SET state = 5, token = NULL, due = NULL` + fmt.Sprintf(some, `token = 1`),
		`UPDATE msgflux_deliveries SET state = 1, due = 4` + fmt.Sprintf(some, `state = 5`),
		`DELETE FROM msgflux_deliveries` + fmt.Sprintf(some, `token = 1`),
		`DELETE FROM msgflux_messages WHERE seq > 0 AND seq NOT IN (SELECT seq FROM msgflux_deliveries)`,
	}
	st := newStore(t)
	other, random := sibling(t, st), rand.New(rand.NewPCG(1, 2))
	setShare(t, st, consumer, fair)
	w := workload{t: t}
	serve := func(action store.Action, deliveries []store.Delivery) {
		for _, d := range deliveries {
			if want := w.message(messageType, d.Message.ID).Tenant; d.Message.Tenant != want {
				t.Fatalf("%s came as one of tenant %q", d.Message.ID, d.Message.Tenant)
			}
		}
		if len(deliveries) > 0 {
			settle(t, st, action, 1, deliveries)
		}
	}
	for i := range 300 {
		m := w.message(messageType, fmt.Sprintf("%d/%d", random.IntN(4), i))
		switch n := random.IntN(len(old) + 4); n - len(old) {
		case 0:
			must(t, st.Insert, store.InsertRequest{Messages: []store.Message{m}})
		case 1:
			must(t, st.Capabilities().Scheduler.Schedule, store.ScheduleRequest{Message: m, At: time.Unix(1, 0)})
		case 2:
			serve(store.Complete, claim(t, st, 1))
		case 3:
			serve(store.Release, claim(t, st, 3))
		default:
			execute(t, other, `BEGIN;`+old[n]+`;COMMIT`)
		}
		wantValue(t, st, `
			SELECT (SELECT json_group_array(json_array(seq, tenant, due, state) ORDER BY seq) FROM msgflux_queues) = (
				SELECT json_group_array(json_array(seq, substr(id, 1, instr(id, '/') - 1), due, state) ORDER BY seq)
				FROM msgflux_deliveries JOIN msgflux_messages USING (seq) WHERE due IS NOT NULL)`, "1")
	}
	execute(t, other, `UPDATE msgflux_deliveries SET state = 1, token = NULL, due = 5`)
	serve(store.Complete, claim(t, st, 1000))
	wantValue(t, st, `SELECT count(*) FROM msgflux_deliveries`, "0")
	wantValue(t, st, `SELECT count(*) FROM msgflux_attributes WHERE seq NOT IN (SELECT seq FROM msgflux_messages)`, "0")
}
