package storetest

import (
	"fmt"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// wholly is the scope of all of billing.
var wholly = store.Scope{Consumer: billing}

// tenantScope is the scope of one of billing's tenants.
func tenantScope(tenant string) store.Scope {
	return store.Scope{Consumer: billing, OfTenant: true, Tenant: tenant}
}

// holdSetting is a scope that covers the tenant "a", with the share that billing has.
type holdSetting struct {
	scope store.Scope
	share store.Share
}

var holdVariants = []variant[holdSetting]{
	{"OfConsumer", holdSetting{wholly, store.Share{}}, false},
	{"OfFairConsumer", holdSetting{wholly, fair}, true},
	{"OfTenant", holdSetting{tenantScope("a"), fair}, false},
}

// holdRule makes a case for each kind of hold. It starts with billing subscribed.
func holdRule(name, text string, check func(*probe, store.Scope)) []rule {
	return inEach(holdVariants, name, text, func(p *probe, s holdSetting) {
		need(p, p.caps.Holds)
		if s.share.Fair {
			p.setShare(s.share)
		}
		p.subscribe(billing)
		check(p, s.scope)
	})
}

// fairHoldRule makes a case that starts with billing subscribed and Fair.
func fairHoldRule(name, text string, check func(*probe)) []rule {
	return []rule{{name, text, func(p *probe) {
		need(p, p.caps.Holds)
		p.subscribeWith(fair)
		check(p)
	}}}
}

func raising(scope store.Scope, d time.Duration) store.HoldChange {
	return store.HoldChange{Scope: scope, Action: store.RaiseHold, For: d, Error: "it is down"}
}

func renewing(scope store.Scope, by store.Delivery) store.HoldChange {
	return store.HoldChange{Scope: scope, Action: store.RenewHold, Probe: by.Lease, Error: "it is still down"}
}

func lifting(scope store.Scope, by store.Delivery) store.HoldChange {
	return store.HoldChange{Scope: scope, Action: store.LiftHold, Probe: by.Lease}
}

// operator stands where a probe would, for a change that no probe asks for.
var operator store.Delivery

func (p *probe) change(changes ...store.HoldChange) {
	p.t.Helper()
	p.succeeds("Holds.Change", func() error { return need(p, p.caps.Holds).Change(p.ctx, changes) })
}

// raiseBriefly raises holds, and returns when their time is up.
func (p *probe) raiseBriefly(scopes ...store.Scope) {
	p.t.Helper()
	p.change(each(scopes, func(s store.Scope) store.HoldChange { return raising(s, brief) })...)
	outlast()
}

// takeProbe requires that this message alone is claimable, as the probe of the scope.
func (p *probe) takeProbe(scope store.Scope, id string) store.Delivery {
	p.t.Helper()
	d := p.takeOne(billing, id)
	p.probes(d, scope)
	return d
}

// probes requires that d is marked as the probe of these scopes and no other.
func (p *probe) probes(d store.Delivery, scopes ...store.Scope) {
	p.t.Helper()
	same(p, fmt.Sprintf("ProbesConsumer of %q", d.Message.ID), d.ProbesConsumer, slices.Contains(scopes, wholly))
	same(p, fmt.Sprintf("ProbesTenant of %q", d.Message.ID), d.ProbesTenant, slices.Contains(scopes, tenantScope(d.Message.Tenant)))
}

// takeFreely requires that exactly these messages are claimable, and that none is a probe.
func (p *probe) takeFreely(ids ...string) {
	p.t.Helper()
	for _, d := range p.take(billing, ids...) {
		p.probes(d)
	}
}

// check asks about billing as a whole, and about these scopes.
func (p *probe) check(scopes ...store.Scope) store.CheckResult {
	p.t.Helper()
	return call(p, p.caps.Holds.Check, store.CheckRequest{Scopes: append(without(scopes, []store.Scope{wholly}), wholly)})
}

func (p *probe) isHeld(scope store.Scope, expected bool) {
	p.t.Helper()
	same(p, fmt.Sprintf("whether Check finds %+v held", scope), slices.Contains(p.check(scope).Held, scope), expected)
}

func (p *probe) heldTenants(from string, limit int) []store.Hold {
	p.t.Helper()
	return call(p, p.caps.Holds.Tenants, store.HeldTenantsRequest{Consumer: billing, From: from, Limit: limit})
}

// shownHold returns the hold on a scope, as an operator sees it.
func (p *probe) shownHold(scope store.Scope) store.Hold {
	p.t.Helper()
	var found []store.Hold
	if scope.OfTenant {
		found = p.heldTenants(scope.Tenant, 1)
	} else {
		need(p, p.caps.Admin)
		if h := p.consumers()[billing].Hold; h != nil {
			found = append(found, *h)
		}
	}
	sameList(p, "the scopes of the holds shown", scopesOf(found), scope)
	return found[0]
}

func scopesOf(holds []store.Hold) []store.Scope {
	return each(holds, func(h store.Hold) store.Scope { return h.Scope })
}
