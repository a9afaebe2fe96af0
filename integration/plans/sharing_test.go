package plans_test

import (
	"os"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux/store"
)

func (p *process) change(scope store.Scope, action store.HoldAction, probe store.Lease) {
	c := store.HoldChange{Scope: scope, Action: action, Probe: probe}
	if action == store.RaiseHold {
		c.For, c.Error = time.Microsecond, "down"
	}
	check(p.t, p.Holds.Change(p.ctx, []store.HoldChange{c}))
}

// outage holds a scope, has one probe fail, and has the next lift the hold.
func (p *process) outage(scope store.Scope, typ string) {
	p.t.Helper()
	p.change(scope, store.RaiseHold, store.Lease{})
	must(p.Holds.Check(p.ctx, store.CheckRequest{Scopes: []store.Scope{scope}}))
	for _, verdict := range []store.HoldAction{store.RenewHold, store.LiftHold} {
		ds := must(p.Claim(p.ctx, claimOf(scope.Consumer, typ, page))).Deliveries
		probes := 0
		for _, d := range ds {
			if d.ProbesConsumer || d.ProbesTenant {
				probes++
				must(p.Claim(p.ctx, claimOf(scope.Consumer, typ, page)))
				p.change(scope, verdict, d.Lease)
			}
		}
		if probes != 1 {
			p.t.Fatalf("%+v got %d probes", scope, probes)
		}
		p.settle(store.Release, ds...)
	}
}

func (p *process) fairDeliveries() {
	check(p.t, p.Sharing.SetShares(p.ctx, map[string]store.Share{"fair": fairShare, "worker": {}}))
	for range 4 {
		must(p.Insert(p.ctx, p.messages("hook", 6)))
	}
	running := p.take("fair", "hook", 4)
	must(p.Sharing.Spend(p.ctx, store.SpendRequest{Consumer: "fair", Tenant: "tenant 0"}))
	p.outage(store.Scope{Consumer: "fair", OfTenant: true, Tenant: "tenant 0"}, "hook")
	p.outage(store.Scope{Consumer: "fair"}, "hook")
	p.settle(store.Complete, append(running, p.take("fair", "hook", 20)...)...)
}

// changingShares takes a consumer from fair through limited and held back to plain.
func (p *process) changingShares() {
	must(p.Subscribe(p.ctx, store.SubscribeRequest{Add: []store.Subscription{{Consumer: "fickle", Type: "call"}}}))
	must(p.Insert(p.ctx, p.messages("call", 12)))
	for _, share := range []store.Share{{Fair: true}, {Consumer: fairShare.Consumer}, {}} {
		check(p.t, p.Sharing.SetShares(p.ctx, map[string]store.Share{"fickle": share}))
		p.outage(store.Scope{Consumer: "fickle"}, "call")
		p.settle(store.Complete, p.take("fickle", "call", 4)...)
	}
	must(p.Holds.Tenants(p.ctx, store.HeldTenantsRequest{Consumer: "fair", Limit: page}))
	p.exec(`UPDATE tenants SET place = 0 WHERE tenant LIKE 'tenant _'`) // for the purge to remove
}

// gated names the statements of a fair consumer's claim.
var gated = []string{"sortSQL", "placeSQL", "admitSQL", "turnsSQL", "recordSQL"}

// A claim must not pay for the tenants that it cannot serve. Nor must it pay for earlier
// claims under an old snapshot, even while one tenant is stuck at its limit. With
// MSGFLUX_TEST_LARGE=1 there are 100,000 tenants of each kind.
func TestAFairClaimCostsTheSameWithManyTenantsAndAnOldSnapshot(t *testing.T) {
	t.Parallel()
	many := 10_000
	if os.Getenv("MSGFLUX_TEST_LARGE") != "" {
		many = 100_000
	}
	db := newDatabase(t, 20)
	db.add(100, tenantBallast)
	p := db.start()
	stuck := p.messages("hook", fairShare.Tenant.Concurrency+1)
	for i := range stuck.Messages {
		stuck.Messages[i].Tenant = "stuck"
	}
	must(p.Insert(p.ctx, stuck))
	p.take("fair", "hook", fairShare.Tenant.Concurrency)

	round := func() costs {
		db.meter.take()
		must(p.Insert(p.ctx, p.messages("hook", 6)))
		p.settle(store.Complete, p.take("fair", "hook", 6)...)
		return db.meter.take()
	}
	round()
	base := round()
	// Cursors and the ring's front trail the present a little, so the cost settles only after a pause.
	settles := func(state string) {
		eventually(t, state+" cost no more than 100", func() bool {
			now := round()
			for _, name := range gated {
				if got, want := now[name].buffers, base[name].buffers; got > 2*want+30 {
					t.Logf("%s: %s takes %.0f buffers, against %.0f", state, name, got, want)
					return false
				}
			}
			for _, name := range gated {
				t.Logf("%s: %-9s buffers %3.0f → %3.0f", state, name, base[name].buffers, now[name].buffers)
			}
			return true
		})
	}
	db.add(many-100, tenantBallast)
	settles("many tenants")

	snapshot := must(db.pool.BeginTx(t.Context(), pgx.TxOptions{IsoLevel: pgx.RepeatableRead}))
	defer func() { check(t, snapshot.Rollback(t.Context())) }()
	must(snapshot.Exec(t.Context(), `SELECT pg_current_xact_id(), count(*) FROM tenants`))
	for range 200 {
		round()
	}
	settles("many tenants under an old snapshot")
}
