package postgres_test

import (
	"context"
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/store"
)

func TestCountingNeedsNoSharedConnectionAndDelaysNoOutcome(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	pool := newPool(t, url, 1)
	st := borrow(t, pool)
	h := &hooks{Store: st, Capabilities: st.Capabilities(), t: t, db: newPool(t, url, 1)}
	must(st.Subscribe(ctx, store.SubscribeRequest{Add: []store.Subscription{{Consumer: "hooks", Type: "a"}}}))
	h.insert(store.Message{ID: "m", Type: "a"})
	d := h.take("m")[0]

	// The application has the whole pool, and the counts take long.
	app := must(pool.Begin(ctx))
	defer func() { _ = app.Rollback(t.Context()) }()
	check(t, h.History.Record(ctx, store.RecordRequest{}))
	must(app.Exec(ctx, `LOCK msgflux.processes`))
	const readers = 5
	counted := make(chan error, readers)
	for range readers {
		go func() { _, err := h.Admin.Consumers(ctx); counted <- err }()
	}
	eventually(t, "a count is under way", func() bool {
		return count(t, h.db, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'`) > 0
	})
	must(st.Renew(ctx, store.RenewRequest{Leases: []store.Lease{d.Lease}, Duration: time.Hour}))
	must(st.Settle(ctx, outcomes(store.Complete, d)))

	must(app.Exec(ctx, `ROLLBACK AND CHAIN`))
	for range readers {
		check(t, receive(t, counted))
	}
}

func TestPurgeGivesCausesToWhatAReleasedReplicaBuried(t *testing.T) {
	t.Parallel()
	h := newHooks(t, store.Share{})
	h.send("a", 250, only(""))
	for _, d := range h.claim(250).Deliveries {
		h.bury(d, "an earlier death")
	}
	// Half were buried by it first. It replayed the others and buried them again.
	runScript(t, h.db, `
		UPDATE msgflux.history SET errors = ('order ' || seq || ' was declined') || errors, errors_at = errors_at[1] + 1 || errors_at;
		UPDATE msgflux.history SET cause = NULL, cause_at = NULL WHERE seq % 2 = 0`)
	groups := func() []store.DeadGroup {
		return must(h.Admin.DeadGroups(t.Context(), store.DeadGroupsRequest{Limit: 1000}))
	}
	if before := groups(); len(before) != 250 || before[0].Cause != before[0].Error {
		t.Errorf("before a purge there are %d groups such as %+v, want one for each last error", len(before), before[0])
	}
	h.purge()
	if after := groups(); len(after) != 1 || after[0].Count != 250 || after[0].Cause != "order <n> was declined" {
		t.Errorf("after a purge there are %d groups such as %+v, want one", len(after), after[0])
	}
}

func TestDeliveriesAreFoundBehindManyOthers(t *testing.T) {
	t.Parallel()
	h, ctx := newHooks(t, store.Share{}), t.Context()
	var wanted []string
	for part := range 3 {
		// Finished messages of the same key, and another consumer's runs.
		runScript(t, h.db, `
			WITH added AS (
				INSERT INTO msgflux.messages (seq, at, published, nonce, encoding, id, type, key)
				SELECT nextval('msgflux.blocks'), now(), 0, 0, 0, gen_random_uuid(), 'a', 'k' FROM generate_series(1, 2100) RETURNING seq
			)
			INSERT INTO msgflux.deliveries (seq, mask, consumer, due, since, size, state, type) SELECT seq, 1, 1, now(), now(), 0, 0, 'a' FROM added`)
		var msgs []store.Message
		for n := range 70 {
			msgs = append(msgs, store.Message{ID: fmt.Sprint(part, "-", n), Type: []string{"a", "b"}[n%2], Key: "k"})
			wanted = append(wanted, msgs[n].ID)
		}
		h.insert(msgs...)
	}
	// Erased deliveries that are still running must not end a page early.
	ds := h.claim(1000).Deliveries
	for _, id := range wanted[5:40] {
		must(h.Operator.Erase(ctx, store.EraseRequest{ID: id, Limit: 1}))
	}
	wanted = slices.Delete(wanted, 5, 40)

	for _, req := range []store.DeliveriesRequest{{Consumer: "hooks"}, {Key: "k", State: store.Processing}, {Key: "k", State: store.DeadLettered}} {
		if req.State == store.DeadLettered {
			must(h.Settle(ctx, outcomes(store.Bury, ds...)))
		}
		var got []string
		for req.Limit = 25; ; {
			page := must(h.Inspector.Deliveries(ctx, req))
			for _, d := range page {
				got, req.After = append(got, d.ID), d.Ref
			}
			if len(page) < req.Limit {
				break
			}
		}
		if !slices.Equal(got, wanted) {
			t.Errorf("%+v listed %q, want %q", req, got, wanted)
		}
	}
}

func TestTenantsOfALargeBacklogAreEstimated(t *testing.T) {
	t.Parallel()
	h := newHooks(t, store.Share{})
	fill := func(inserts int) []store.TenantBacklog {
		for range inserts {
			h.send("a", 10_000, func(i int) string { return []string{"large", "large", "large", "small"}[i%4] })
		}
		return must(h.Inspector.Tenants(t.Context(), store.TenantsRequest{Consumer: "hooks", Limit: 1}))
	}
	if got := fill(10); !slices.Equal(got, []store.TenantBacklog{{Tenant: "large", Waiting: store.Count{N: 75_000}}}) {
		t.Errorf("at the limit the largest tenant is %+v, want it counted exactly", got)
	}
	if got := fill(2)[0]; got.Tenant != "large" || !got.Waiting.Estimated || math.Abs(float64(got.Waiting.N)-90_000) > 2000 {
		t.Errorf("past the limit the largest tenant is %+v, want an estimate of 90,000", got)
	}
}

func TestRecordForgetsOldFigures(t *testing.T) {
	t.Parallel()
	h := newHooks(t, store.Share{})
	for _, ago := range []time.Duration{store.HourHistory + time.Hour, store.MinuteHistory + time.Hour, store.MinuteHistory - time.Hour} {
		runScript(t, h.db, `UPDATE msgflux.counted_minutes SET start = start - 3600`)
		check(t, h.History.Record(t.Context(), store.RecordRequest{Ago: ago, Tallies: map[string]store.Tally{"hooks": {Completed: 1}}}))
	}
	for rows, want := range map[string]int{
		"figures WHERE completed > 0 AND step = 60": 1, "figures WHERE completed > 0 AND step = 3600": 2, "counted_minutes": 1,
	} {
		if got := count(t, h.db, "SELECT count(*) FROM msgflux."+rows); got != want {
			t.Errorf("%d rows are left of %s, want %d", got, rows, want)
		}
	}
}

func TestARoleThatMayOnlyReadCanInspect(t *testing.T) {
	t.Parallel()
	h, ctx := newHooks(t, store.Share{}), t.Context()
	h.insert(secret(1), secret(2))
	h.bury(h.claim(1).Deliveries[0], "boom")
	check(t, h.History.Record(ctx, store.RecordRequest{}))

	caps := open(t, withParam(t, newLogin(t, h.db, grantReading), "default_transaction_read_only", "on")).Capabilities()
	for what, n := range map[string]int{
		"consumers":  len(must(caps.Admin.Consumers(ctx))),
		"groups":     len(must(caps.Admin.DeadGroups(ctx, store.DeadGroupsRequest{Limit: 10}))),
		"dead":       int(must(caps.Inspector.CountDead(ctx, store.DeadFilter{})).N),
		"deliveries": len(must(caps.Inspector.Deliveries(ctx, store.DeliveriesRequest{Consumer: "hooks", State: store.Pending, Limit: 10}))),
		"tenants":    len(must(caps.Inspector.Tenants(ctx, store.TenantsRequest{Consumer: "hooks", Limit: 10}))),
		"points":     len(must(caps.History.Read(ctx, store.HistoryRequest{Step: time.Hour, Steps: 2})).Points),
	} {
		if n != 1 {
			t.Errorf("it read %d %s, want 1", n, what)
		}
	}
	must(caps.Inspector.CountSchedules(ctx, ""))
	must(caps.Inspector.Periodics(ctx))
	must(caps.Inspector.Processes(ctx))
}

func TestGroupsOfManyDeadLettersAreEstimated(t *testing.T) {
	t.Parallel()
	h := newHooks(t, store.Share{})
	bury := func(from, to int, cause string) store.DeadGroup {
		runScript(t, h.db, fmt.Sprintf(`
			DELETE FROM msgflux.history WHERE seq >= %d;
			INSERT INTO msgflux.history (seq, consumer, type, ending, errors, errors_at, cause, cause_at)
			SELECT n, id, 'a', 'dead', '{boom}', '{1}', %[3]s, 1 FROM generate_series(%[1]d, %[2]d) n, msgflux.consumers`, from, to, cause))
		return must(h.Admin.DeadGroups(t.Context(), store.DeadGroupsRequest{Limit: 1}))[0]
	}
	bury(1, 60_000, `'common'`)
	for _, c := range []struct {
		to        int
		cause     string
		estimated bool
	}{{store.ExactUpTo, `n`, false}, {store.ExactUpTo + 500, `n % 100`, true}, {store.ExactUpTo + 500, `n`, true}} {
		got := bury(60_001, c.to, c.cause)
		if off := math.Abs(float64(got.Count - 60_000)); got.Cause != "common" || got.Estimated != c.estimated || off > 3000 || off > 0 && !c.estimated {
			t.Errorf("with %+v the largest group is %+v, want 60,000", c, got)
		}
	}
}
