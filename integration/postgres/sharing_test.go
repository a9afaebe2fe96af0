package postgres_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/store"
)

// hooks is a store with one consumer, "hooks", of the types "a" and "b".
type hooks struct {
	*pgstore.Store
	store.Capabilities
	t    *testing.T
	db   *pgxpool.Pool
	sent int
}

func newHooks(t *testing.T, share store.Share) *hooks {
	url := pgtest.URL(t)
	st := open(t, url)
	h := &hooks{Store: st, Capabilities: st.Capabilities(), t: t, db: newPool(t, url, 2)}
	must(h.Subscribe(t.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: "hooks", Type: "a"}, {Consumer: "hooks", Type: "b"}}}))
	h.share(share)
	return h
}

func (h *hooks) share(share store.Share) {
	check(h.t, h.Sharing.SetShares(h.t.Context(), map[string]store.Share{"hooks": share}))
}

// send inserts n messages at once. Their ids rise.
func (h *hooks) send(typ string, n int, tenant func(i int) string) []store.Message {
	var req store.InsertRequest
	for i := range n {
		h.sent++
		req.Messages = append(req.Messages, store.Message{ID: fmt.Sprintf("%07d", h.sent), Type: typ, Tenant: tenant(i)})
	}
	must(h.Insert(h.t.Context(), req))
	return req.Messages
}

func only(tenant string) func(int) string { return func(int) string { return tenant } }

func (h *hooks) claim(limit int) store.ClaimResult {
	return must(h.Claim(h.t.Context(), store.ClaimRequest{Token: 1 + rand.Int64N(1<<62), Duration: time.Hour, Wants: []store.Want{
		{Consumer: "hooks", Types: []string{"a", "b"}, Limit: limit, MaxBytes: 1 << 30},
	}}))
}

func (h *hooks) awaitSorting() {
	eventually(h.t, "the backlog is sorted", func() bool {
		return count(h.t, h.db, `SELECT count(*) FROM msgflux.deliveries WHERE state = 0 AND sorted IS NULL`) == 0
	})
}

func (h *hooks) purge() {
	for more := true; more; {
		more = must(h.Purge(h.t.Context(), store.PurgeRequest{Limit: 100})).More
	}
}

func TestATenantInsideABacklogIsFoundWithoutFurtherClaims(t *testing.T) {
	t.Parallel()
	h := newHooks(t, store.Share{Fair: true})
	h.send("a", 10_000, only("big"))
	h.send("a", 1, only("inside"))
	h.send("a", 10_000, only("big"))
	h.send("a", 1, only("behind"))

	if ds := h.claim(2).Deliveries; len(ds) != 2 || ds[1].Message.Tenant != "behind" {
		t.Fatalf("the first claim got %+v, want the last message as the second", ds)
	}
	h.awaitSorting()
	if got := h.claim(1).Deliveries[0].Message.Tenant; got != "inside" {
		t.Errorf("the second claim served %q", got)
	}
}

// The conformance suite's model has small claims. These read many runs of many sizes.
func TestLargeFairClaimsServeWhoeverRunsFewest(t *testing.T) {
	t.Parallel()
	for seed := range uint64(4) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			rng := rand.New(rand.NewPCG(seed, 0))
			limit := []int{0, 90}[seed%2]
			h := newHooks(t, store.Share{Fair: true, Tenant: store.Limit{Concurrency: limit}})
			waiting, running := map[string][]string{}, map[string]int{}
			for range 60 {
				first, spread := rng.IntN(4), 1+rng.IntN(4)*rng.IntN(10)
				for _, m := range h.send([]string{"a", "b"}[rng.IntN(2)], 1+rng.IntN(100), func(int) string { return fmt.Sprint(first + rng.IntN(spread)) }) {
					waiting[m.Tenant] = append(waiting[m.Tenant], m.ID)
				}
			}
			// fewest returns the least that a tenant who may be served has running.
			fewest := func() (n int, found bool) {
				for tenant, ids := range waiting {
					if len(ids) > 0 && (limit == 0 || running[tenant] < limit) && (!found || running[tenant] < n) {
						n, found = running[tenant], true
					}
				}
				return n, found
			}
			first := h.claim(1).Deliveries[0].Message
			waiting[first.Tenant], running[first.Tenant] = waiting[first.Tenant][1:], 1
			h.awaitSorting()

			var leased []store.Delivery
			for left := h.sent - 1; left > 0; {
				room := 1 + rng.IntN(500)
				ds := h.claim(room).Deliveries
				for _, d := range ds {
					tenant := d.Message.Tenant
					if n, found := fewest(); !found || running[tenant] != n || waiting[tenant][0] != d.Message.ID {
						t.Fatalf("got %s of tenant %s, whose first is %s, with these running: %v", d.Message.ID, tenant, waiting[tenant][0], running)
					}
					waiting[tenant], running[tenant], left = waiting[tenant][1:], running[tenant]+1, left-1
				}
				if _, found := fewest(); len(ds) > room || len(ds) < room && found {
					t.Fatalf("a claim of %d got %d", room, len(ds))
				}
				var done store.SettleRequest
				leased = slices.DeleteFunc(append(leased, ds...), func(d store.Delivery) bool {
					if rng.IntN(3) == 0 {
						return false
					}
					running[d.Message.Tenant]--
					done.Outcomes = append(done.Outcomes, store.Outcome{Lease: d.Lease, Action: store.Complete})
					return true
				})
				must(h.Settle(t.Context(), done))
			}
		})
	}
}

// A claim cannot see the page that is being sorted, and may empty a queue that the page adds to.
// Fair may also be turned off before the page is committed.
func TestNothingIsStrandedByClaimsBesideTheSortingOfABacklog(t *testing.T) {
	t.Parallel()
	for name, then := range map[string]store.Share{"while it stays fair": {Fair: true}, "once Fair is off": {}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := newHooks(t, store.Share{})
			for round := range 3 {
				const total = 3000
				h.share(store.Share{Fair: true})
				h.send("a", total, func(i int) string { return fmt.Sprint(i % (3 + 500*round)) })
				got := map[string]int{}
				for more := true; more; h.share(then) {
					res := h.claim(700)
					for _, d := range res.Deliveries {
						got[d.Message.ID]++
					}
					more = len(res.More) > 0
				}
				if most := slices.Max(slices.Collect(maps.Values(got))); len(got) != total || most != 1 {
					t.Fatalf("in round %d, %d of %d ran, and one %d times", round, len(got), total, most)
				}
			}
		})
	}
}

// A claim's statements pass tenants on as the text of an array.
func TestTenantsWhoseNamesLookLikeArraysTakeTheirTurns(t *testing.T) {
	t.Parallel()
	names := []string{"", "NULL", "null", "{a,b}", `"`, `\`, `a "b" \c`, "é,"}
	h := newHooks(t, store.Share{Fair: true, Tenant: store.Limit{Concurrency: 1}})
	h.send("a", 3*len(names), func(i int) string { return names[i%len(names)] })
	for round := range 3 {
		var got []string
		var done store.SettleRequest
		for _, d := range slices.Concat(h.claim(100).Deliveries, h.claim(100).Deliveries) {
			got, done.Outcomes = append(got, d.Message.Tenant), append(done.Outcomes, store.Outcome{Lease: d.Lease, Action: store.Complete})
		}
		if !slices.Equal(got, names) {
			t.Fatalf("round %d served %q, want %q", round, got, names)
		}
		must(h.Settle(t.Context(), done))
	}
}

func TestALargeSortedBacklogRunsOnceFairIsOff(t *testing.T) {
	t.Parallel()
	const total = 3000
	h := newHooks(t, store.Share{Fair: true})
	h.send("a", total, func(i int) string { return fmt.Sprint(i % 1500) })
	got := map[string]bool{h.claim(1).Deliveries[0].Message.ID: true}
	h.awaitSorting()
	// This is how the code for schema version 1 finds work.
	if n := count(t, h.db, `SELECT sum(bit_count(mask::bit(64))) FROM msgflux.deliveries WHERE state <= 2 AND due <= now()`); n != total-1 {
		t.Errorf("an earlier release would find %d deliveries", n)
	}

	h.share(store.Share{})
	for more := true; more; {
		res := h.claim(200)
		for _, d := range res.Deliveries {
			got[d.Message.ID] = true
		}
		more = len(res.More) > 0
	}
	if len(got) != total {
		t.Errorf("%d of %d ran", len(got), total)
	}
	const left = `SELECT (SELECT count(*) FROM msgflux.tenants) + (SELECT count(*) FROM msgflux.consumers WHERE has_queues)`
	if n := count(t, h.db, left); n > 0 {
		t.Errorf("%d traces of the queues are left", n)
	}
}

func TestPurgeRemovesIdleTenantsAndForgottenHolds(t *testing.T) {
	t.Parallel()
	h := newHooks(t, store.Share{Fair: true, Tenant: store.Limit{PerSecond: 1.0 / 600, Burst: 10}})
	h.send("a", 1, only("refilled"))
	h.send("a", 10, only("spent"))
	h.send("a", 11, only("waiting"))
	h.send("b", 11, only("unsubscribed"))
	h.claim(100)
	must(h.Admin.Unsubscribe(t.Context(), store.UnsubscribeRequest{Consumer: "hooks", Type: "b"}))
	must(h.db.Exec(t.Context(), `UPDATE msgflux.tenants SET place = place - 3600e6`))
	h.purge()
	var kept []string
	check(t, h.db.QueryRow(t.Context(), `SELECT array_agg(tenant ORDER BY tenant) FROM msgflux.tenants`).Scan(&kept))
	if want := []string{"spent", "waiting"}; !slices.Equal(kept, want) {
		t.Errorf("the tenants %q are kept, want %q", kept, want)
	}

	raise := func(scope store.Scope, d time.Duration) store.HoldChange {
		return store.HoldChange{Scope: scope, Action: store.RaiseHold, For: d, Error: "down"}
	}
	check(t, h.Holds.Change(t.Context(), []store.HoldChange{
		raise(store.Scope{Consumer: "hooks"}, time.Second),
		raise(store.Scope{Consumer: "hooks", OfTenant: true, Tenant: "gone"}, time.Second),
		raise(store.Scope{Consumer: "hooks", OfTenant: true, Tenant: "recent"}, 2*time.Hour),
	}))
	must(h.db.Exec(t.Context(), `UPDATE msgflux.holds SET until = until - $1`, (store.HoldLife + time.Hour).Microseconds()))
	h.purge()
	if c := must(h.Admin.Consumers(t.Context()))[0]; c.Hold != nil || c.HeldTenants != 1 {
		t.Errorf("the consumer has the hold %+v and %d held tenants, want none and one", c.Hold, c.HeldTenants)
	}
}

func TestSettingTheSharesInForceLeavesTheRoutesAlone(t *testing.T) {
	t.Parallel()
	share := store.Share{Consumer: store.Limit{PerSecond: 1.0 / 3, Burst: 2}}
	h := newHooks(t, share)
	const version = `SELECT last_value FROM msgflux.routes_version`
	before := count(t, h.db, version)
	check(t, h.Sharing.SetShares(t.Context(), map[string]store.Share{"hooks": share, "plain": {}}))
	if after := count(t, h.db, version); after != before {
		t.Errorf("the routes went from version %d to %d", before, after)
	}
}
