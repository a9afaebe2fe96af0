package storetest

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

const (
	// hourly is a rate that gives no new token within a case.
	hourly = 1.0 / 3600
	// midway is a time that never runs out in a case, and is well short of long.
	midway = long / 6
)

var (
	fair     = store.Share{Fair: true}
	oneApart = store.Share{Fair: true, Tenant: store.Limit{Concurrency: 1}} // each tenant runs one at a time
)

func withTenant(m store.Message, tenant string) store.Message {
	m.Tenant = tenant
	return m
}

// owned returns n messages of a tenant. Those of "a" have the ids a1, a2 and so on.
func owned(tenant string, n int) []store.Message {
	msgs := make([]store.Message, n)
	for i := range msgs {
		msgs[i] = withTenant(msg(fmt.Sprint(tenant, i+1)), tenant)
	}
	return msgs
}

func tenantsOf(ds []store.Delivery) []string {
	return each(ds, func(d store.Delivery) string { return d.Message.Tenant })
}

// variant is one of the settings in which a rule has to hold.
type variant[Setting any] struct {
	suffix  string
	setting Setting
	slow    bool // left out under -short
}

// inEach makes a case of the rule for each variant.
func inEach[Setting any](variants []variant[Setting], name, text string, check func(*probe, Setting)) []rule {
	return each(variants, func(v variant[Setting]) rule {
		return rule{name + v.suffix, text, func(p *probe) {
			if v.slow && testing.Short() {
				p.t.Skip("-short checks this rule in fewer settings")
			}
			check(p, v.setting)
		}}
	})
}

// setShare sets billing's share.
func (p *probe) setShare(share store.Share) {
	p.t.Helper()
	p.setShares(map[string]store.Share{billing: share})
}

func (p *probe) setShares(shares map[string]store.Share) {
	p.t.Helper()
	p.succeeds("Sharing.SetShares", func() error { return need(p, p.caps.Sharing).SetShares(p.ctx, shares) })
}

// subscribeWith subscribes billing under a share, which it sets first.
func (p *probe) subscribeWith(share store.Share) {
	p.t.Helper()
	p.setShare(share)
	p.subscribe(billing)
}

// spends requires that Spend, for a tenant of billing, reports about this wait.
func (p *probe) spends(tenant string, wait time.Duration) {
	p.t.Helper()
	res := call(p, p.caps.Sharing.Spend, store.SpendRequest{Consumer: billing, Tenant: tenant})
	ok := res.Wait == wait || wait > 0 && (res.Wait-wait).Abs() < 2*patience
	p.require(ok && !res.Unpaid, "Spend for tenant %q returned %+v, want a token in about %v", tenant, res, wait)
}

// pull claims exactly n of billing's deliveries, and returns them in the store's order.
func (p *probe) pull(n int) []store.Delivery {
	p.t.Helper()
	var ds []store.Delivery
	for len(ds) < n {
		got := p.next(upTo(n-len(ds), billing)).Deliveries
		p.require(len(got) > 0, "only %s could be claimed, want %d deliveries", show(deliveredIDs(ds)), n)
		ds = append(ds, got...)
	}
	return ds
}

// abandon claims one delivery, which must be this one, and lets its lease run out.
func (p *probe) abandon(id string) store.Delivery {
	p.t.Helper()
	ds := p.nextFor(brief, upTo(1, billing)).Deliveries
	sameList(p, "what was claimed", deliveredIDs(ds), id)
	outlast()
	return ds[0]
}

// gates requires that billing can claim nothing, and returns the gates of that claim.
func (p *probe) gates() []store.Gate {
	p.t.Helper()
	res := p.next(want(billing))
	sameSet(p, "what could be claimed", deliveredIDs(res.Deliveries))
	return res.Gates
}

// keptBack requires that billing can claim nothing, and is told to try again within the time given.
func (p *probe) keptBack(within time.Duration) {
	p.t.Helper()
	gates := p.gates()
	same(p, "the number of Gates", len(gates), 1)
	next := gates[0].Next
	p.require(next > 0 && next <= within+brief, "Gate.Next is %v, want above zero and at most %v", next, within)
}

// checkGates requires what holds for the gates of every claim.
func (p *probe) checkGates(res store.ClaimResult, wanted []string) {
	p.t.Helper()
	extra := without(each(res.Gates, func(g store.Gate) string { return g.Consumer }), wanted)
	p.require(len(extra) == 0, "Gates has %q, repeated or not asked for", extra)
	for _, g := range res.Gates {
		more := slices.Contains(res.More, g.Consumer)
		p.require(g.Next == 0 || g.Next > 0 && !more, "Gate.Next of %q is %v, and More naming it is %t", g.Consumer, g.Next, more)
	}
}

// racer returns a function in which several processes claim for billing at once. It
// returns what they got, together with what was left to claim afterwards.
func (p *probe) racer() func() []store.Delivery {
	stores := []store.Store{p.store, p.store}
	if p.harness.Another != nil {
		stores[1] = p.harness.Another(p.t, p.store)
	}
	return func() []store.Delivery {
		p.t.Helper()
		var mu sync.Mutex
		var all []store.Delivery
		p.together(6, func(i int) {
			req := store.ClaimRequest{Token: p.tokens.Add(1), Duration: long, Wants: []store.Want{upTo(2, billing)}}
			res := call(p, stores[i%2].Claim, req)
			mu.Lock()
			defer mu.Unlock()
			all = append(all, res.Deliveries...)
		})
		return append(all, p.drain(want(billing))...)
	}
}
