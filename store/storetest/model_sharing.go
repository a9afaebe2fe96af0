package storetest

import (
	"fmt"
	"maps"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

// The part of the model, and of the walk, that is about limits on concurrency and holds.
// It leaves out rates, which need a clock, and the order of turns.

type modelHold struct {
	timeUp bool
	probe  store.Lease // the latest
}

// scopes returns the consumer and the tenant that d belongs to.
func (d *modelDelivery) scopes() [2]store.Scope {
	return [2]store.Scope{{Consumer: d.consumer}, {Consumer: d.consumer, OfTenant: true, Tenant: d.message.Tenant}}
}

func (d *modelDelivery) running() bool { return d != nil && d.state == store.Processing && !d.lapsed }

// shut reports whether a limit or a hold keeps back everything in the scope.
func (m *model) shut(scope store.Scope) bool {
	if h := m.holds[scope]; h != nil && (!h.timeUp || m.held(h.probe).running()) {
		return true
	}
	limit := m.shares[scope.Consumer].Consumer.Concurrency
	if scope.OfTenant {
		limit = m.shares[scope.Consumer].Tenant.Concurrency
	}
	if limit == 0 {
		return false
	}
	for _, d := range m.deliveries {
		if scopes := d.scopes(); d.running() && slices.Contains(scopes[:], scope) {
			limit--
		}
	}
	return limit <= 0
}

func (m *model) keptBack(d *modelDelivery) bool {
	return m.shut(d.scopes()[0]) || m.shut(d.scopes()[1])
}

// noteProbe makes d the probe of the holds that cover it, and returns whether its
// consumer and its tenant have one.
func (m *model) noteProbe(d *modelDelivery) (probes [2]bool) {
	for i, scope := range d.scopes() {
		if h := m.holds[scope]; h != nil {
			h.probe, probes[i] = d.lease, true
		}
	}
	return probes
}

// declines reports whether InsertLeased declines all of a consumer's offers.
func (m *model) declines(consumer string) bool {
	return m.shares[consumer] != store.Share{} || m.holds[store.Scope{Consumer: consumer}] != nil
}

var walkTenants = []string{"", "a", "b"}

// startSharing gives both consumers a share from the start, since a store need not
// count the leases that are older than one.
func (w *walk) startSharing() {
	w.tenants = walkTenants
	w.model.shares = map[string]store.Share{billing: oneApart, email: fair}
	w.setShares(w.model.shares)
}

func (w *walk) reshare(s *step) {
	consumer := pick(s, billing, email)
	share := store.Share{Consumer: store.Limit{Concurrency: pick(s, 3, 20, 1000)}}
	if share.Fair = pick(s, true, true, false); share.Fair {
		share.Tenant.Concurrency = pick(s, 0, 1, 4)
	}
	if share.Fair && !w.model.shares[consumer].Fair { // nor need it know the tenants of older leases
		w.releaseAll(consumer)
	}
	w.logf("give %s the share %+v", consumer, share)
	w.setShares(map[string]store.Share{consumer: share})
	w.model.shares[consumer] = share
	maps.DeleteFunc(w.model.holds, func(scope store.Scope, _ *modelHold) bool {
		return scope.Consumer == consumer && scope.OfTenant && !share.Fair
	})
}

func (w *walk) releaseAll(consumer string) {
	w.logf("release all that %s has leased", consumer)
	var ds []store.Delivery
	for _, d := range w.given {
		if d.Lease.Consumer == consumer && w.model.settle(outcome(d, store.Release)) {
			ds = append(ds, d)
		}
	}
	w.settleAs(store.Release, ds...)
}

// hold lifts a scope's hold if it has one, and otherwise raises one.
func (w *walk) hold(s *step) {
	scope := store.Scope{Consumer: pick(s, billing, email)}
	if scope.OfTenant = pick(s, true, true, false); scope.OfTenant {
		scope.Tenant = pick(s, walkTenants...)
	}
	if h := w.model.holds[scope]; h != nil {
		w.logf("lift the hold on %+v", scope)
		w.change(lifting(scope, store.Delivery{Lease: h.probe}))
		delete(w.model.holds, scope)
		return
	}
	length := pick(s, brief, brief, long)
	w.logf("hold %+v for %v", scope, length)
	w.change(raising(scope, length))
	outlast()
	if !scope.OfTenant || w.model.shares[scope.Consumer].Fair {
		w.model.holds[scope] = &modelHold{timeUp: length == brief}
	}
}

// stopSharing removes every share and hold, after which nothing may be missing.
func (w *walk) stopSharing() {
	w.logf("remove the shares and holds")
	w.setShares(map[string]store.Share{billing: {}, email: {}})
	if w.caps.Holds != nil {
		w.change(lifting(wholly, operator), lifting(store.Scope{Consumer: email}, operator))
	}
	w.model.shares, w.model.holds = nil, nil
}

var sharingWalks = each([]int{5, 6, 7}, func(seed int) rule {
	return rule{
		fmt.Sprint("SharingSeed", seed),
		"After any sequence of calls, a store keeps to limits and holds as a plain model of the contract does.",
		func(p *probe) { walkModel(p, seed, true) },
	}
})
