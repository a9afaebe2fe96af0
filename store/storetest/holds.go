package storetest

import (
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var holdRules = slices.Concat(
	holdRule("Stops", "Until a hold's time is up or it is lifted, nothing in its scope is claimed. Leases, counts and other consumers are unaffected.", func(p *probe, scope store.Scope) {
		p.subscribe(email)
		p.put(owned("a", 4)...)
		ds := p.pull(3)
		p.change(raising(scope, midway))
		p.isHeld(scope, true)
		sameSet(p, "the leases that Renew called stale", p.renew(long, ds...))
		p.settle(outcome(ds[0], store.Complete), outcome(ds[1], store.Release), failFor(ds[2], brief))
		p.put(withTenant(typed("new", shipped), "a"))
		outlast()
		p.keptBack(midway)
		p.take(email, "a1", "a2", "a3", "a4", "new")

		p.change(raising(scope, brief)) // which does not bring its time forward
		outlast()
		p.keptBack(midway)
		p.change(lifting(scope, operator), lifting(scope, operator))
		p.isHeld(scope, false)
		ds = p.take(billing, "a4", "a2", "a3", "new")
		p.probes(ds[0])
		same(p, "the Counts of a delivery that was held", ds[0].Counts, store.Counts{})
	}),

	holdRule("InOrder", "Change applies its changes in order. Only RaiseHold makes a hold.", func(p *probe, scope store.Scope) {
		p.put(owned("a", 2)...)
		d := p.pull(1)[0]
		p.change(raising(scope, long), lifting(scope, operator), renewing(scope, d))
		p.isHeld(scope, false)
		p.change(raising(scope, long), lifting(scope, operator), raising(scope, brief))
		outlast()
		p.takeProbe(scope, "a2")
	}),

	holdRule("Shown", "A hold shows when it was first raised, when its time is up, and its latest error.", func(p *probe, scope store.Scope) {
		p.put(owned("a", 1)...)
		p.raiseBriefly(scope)
		first := p.shownHold(scope)
		p.about("Since", first.Since, 0)
		same(p, "the Error", first.Error, raising(scope, brief).Error)

		d := p.takeProbe(scope, "a1")
		p.change(renewing(scope, operator))
		same(p, "the Error after a renewal that no probe asked for", p.shownHold(scope).Error, first.Error)
		p.change(renewing(scope, d))
		same(p, "the Error after a renewal", p.shownHold(scope).Error, renewing(scope, d).Error)

		again := raising(scope, long)
		again.Error = longestError
		p.change(raising(scope, brief), again)
		got := p.shownHold(scope)
		p.sameTime("Since, after it was raised again,", got.Since, first.Since)
		p.about("Until", got.Until, long)
		p.require(got.Error == longestError, "the Error is %.60q (%d bytes), want the latest one whole", got.Error, len(got.Error))

		p.change(raising(scope, brief), renewing(scope, d))
		p.sameTime("Until, after shorter changes,", p.shownHold(scope).Until, got.Until)
	}),

	holdRule("OutlastsItsWork", "A hold stays when its time is up and its scope has no work, and Purge leaves it for HoldLife.", func(p *probe, scope store.Scope) {
		p.raiseBriefly(scope)
		p.nothingFor(billing)
		p.purge(0)
		p.isHeld(scope, true)
		p.put(owned("a", 2)...)
		p.takeProbe(scope, "a1")
	}),

	holdRule("InsertLeased", "InsertLeased declines the offers of a consumer that is held, even when the hold's time is up.", func(p *probe, scope store.Scope) {
		p.subscribe(email)
		p.raiseBriefly(scope)
		res, _ := p.insertLeased(long, owned("a", 2), offerAll(billing, 2), offerAll(email, 2))
		p.leased(res, offerAll(email, 2))
		sameSet(p, "Waiting", res.Waiting, billing)
		p.takeProbe(scope, "a1")
	}),

	holdRule("Unsubscribe", "A consumer's holds end with its last subscription. Change skips a consumer that has none.", func(p *probe, scope store.Scope) {
		need(p, p.caps.Admin)
		p.change(raising(scope, long))
		p.unsubscribe(billing, shipped, 1, 0)
		p.isHeld(scope, true)
		p.unsubscribe(billing, placed, 1, 0)
		p.isHeld(scope, false)
		p.change(raising(scope, long))
		p.subscribe(billing)
		p.put(owned("a", 2)...)
		p.takeFreely("a1", "a2")
	}),

	[]rule{
		{"Gate", "A consumer without a share has a gate while it is held as a whole, unless it is paused.", func(p *probe) {
			p.subscribe(billing)
			p.change(raising(wholly, long))
			gates := p.gates()
			same(p, "the number of Gates", len(gates), 1)
			same(p, "the Share in the gate", gates[0].Share, store.Share{})
			if p.caps.Admin != nil {
				p.setPaused(true, true)
				sameSet(p, "Gates while it is paused", p.gates())
				p.setPaused(false, true)
			}
			p.change(lifting(wholly, operator))
			sameSet(p, "Gates after the hold", p.gates())
		}},

		{"Skipped", "Change skips an unknown consumer, and a tenant of one that is not Fair. It applies the other changes.", func(p *probe) {
			p.subscribe(billing)
			p.subscribe(email)
			unknown, other := store.Scope{Consumer: "unknown"}, store.Scope{Consumer: email}
			p.change(raising(unknown, long), raising(tenantScope("a"), long), raising(other, long))
			p.subscribe(unknown.Consumer)
			sameSet(p, "Held", p.check(unknown, tenantScope("a"), other).Held, other)
			p.put(owned("a", 2)...)
			p.takeFreely("a1", "a2")
		}},

		{"CheckPaused", "Check names, once each, the request's consumers that are paused.", func(p *probe) {
			need(p, p.caps.Holds)
			need(p, p.caps.Admin)
			p.subscribe(billing)
			p.subscribe(email)
			others := []store.Scope{{Consumer: email}, {Consumer: "unknown"}}
			p.setPaused(true, true)
			res := p.check(append(others, tenantScope("a"), tenantScope(""))...)
			sameSet(p, "Paused", res.Paused, billing)
			sameSet(p, "Held", res.Held)
			sameSet(p, "Paused, of other consumers", call(p, p.caps.Holds.Check, store.CheckRequest{Scopes: others}).Paused)
			p.setPaused(false, true)
			sameSet(p, "Paused after it has resumed", p.check().Paused)
		}},
	},

	fairHoldRule("TenantsApart", "A tenant's hold stops no other tenant, and no other consumer. The tenant \"\" is not the whole consumer.", func(p *probe) {
		p.setShares(map[string]store.Share{email: fair})
		p.subscribe(email)
		p.change(raising(tenantScope(""), long), raising(tenantScope("a"), midway), raising(tenantScope("unasked"), long))
		p.put(slices.Concat(owned("", 2), owned("a", large), owned("b", 2))...)
		p.takeFreely("b1", "b2")
		p.keptBack(midway)
		same(p, "the number of deliveries to another consumer", len(p.drain(want(email))), large+4)
		res := p.check(tenantScope(""), tenantScope("a"), tenantScope("b"), store.Scope{Consumer: email}, store.Scope{Consumer: email, OfTenant: true})
		sameSet(p, "Held", res.Held, tenantScope(""), tenantScope("a"))

		p.change(raising(wholly, long), lifting(tenantScope(""), operator))
		p.nothingFor(billing)
		p.change(lifting(wholly, operator))
		p.takeFreely("1", "2")
	}),

	fairHoldRule("EndWithFair", "Tenants' holds last through a change of limits, and end when the consumer stops being Fair. Its own hold stays.", func(p *probe) {
		p.put(owned("a", 2)...)
		p.change(raising(tenantScope("a"), long))
		p.setShare(oneApart)
		p.nothingFor(billing)
		for _, unfair := range []store.Share{{Consumer: store.Limit{Concurrency: 5}}, {}} {
			p.change(raising(tenantScope("a"), long), raising(wholly, long))
			p.setShare(unfair)
			sameSet(p, "Held", p.check(tenantScope("a")).Held, wholly)
			p.setShare(fair)
		}
		p.change(lifting(wholly, operator))
		p.takeFreely("a1", "a2")
	}),

	fairHoldRule("Tenants", "Tenants lists one consumer's held tenants byte for byte by name, from From and up to Limit. Consumers counts them.", func(p *probe) {
		p.setShares(map[string]store.Share{email: fair})
		p.subscribe(email)
		names := append([]string{""}, awkward...)
		p.change(each(names, func(name string) store.HoldChange { return raising(tenantScope(name), long) })...)
		p.change(raising(wholly, long), raising(store.Scope{Consumer: email, OfTenant: true, Tenant: "other"}, long))
		scopes := each(slices.Sorted(slices.Values(names)), tenantScope)
		sameList(p, "the whole list", scopesOf(p.heldTenants("", 100)), scopes...)
		sameList(p, "a page", scopesOf(p.heldTenants(scopes[5].Tenant, 4)), scopes[5:9]...)
		sameSet(p, "Held", p.check(scopes[1:]...).Held, append(scopes[1:], wholly)...)
		if p.caps.Admin != nil {
			all := p.consumers()
			same(p, "HeldTenants", all[billing].HeldTenants, int64(len(names)))
			same(p, "the Hold of a consumer of which only a tenant is held", all[email].Hold, nil)
		}
	}),
)

var probeRules = slices.Concat(
	holdRule("OneAtATime", "When a hold's time is up, overlapping claims get one probe, and nothing more while its lease lasts. Its LiftHold ends the hold.", func(p *probe, scope store.Scope) {
		p.put(owned("a", 4)...)
		p.pull(1) // a lease from before the hold is no probe
		p.raiseBriefly(scope)
		race := p.racer()
		var d store.Delivery
		for round := range 3 {
			if round > 0 {
				p.settleAs(store.Release, d)
			}
			ds := race()
			sameList(p, "what the claims got", deliveredIDs(ds), "a2")
			d = ds[0]
			p.probes(d, scope)
		}
		p.settleAs(store.Keep, d)
		p.keptBack(long)
		p.isHeld(scope, true)
		p.change(lifting(scope, d))
		p.isHeld(scope, false)
		p.takeFreely("a3", "a4")
	}),

	holdRule("PassesItsTurn", "When a probe's lease ends or runs out with no verdict, the next claim takes another probe. A lease that is renewed has not run out.", func(p *probe, scope store.Scope) {
		p.put(owned("a", 4)...)
		p.raiseBriefly(scope)
		p.complete(p.takeProbe(scope, "a1"))
		p.settleAs(store.Bury, p.takeProbe(scope, "a2"))
		p.settleAs(store.Fail, p.takeProbe(scope, "a3"))
		p.probes(p.abandon("a4"), scope)
		d := p.abandon("a4")
		p.probes(d, scope)
		same(p, "Lapses", d.Counts.Lapses, 1)
		p.put(withTenant(msg("waits"), "a"))
		sameSet(p, "the leases that Renew called stale", p.renew(midway, d))
		p.keptBack(midway)
	}),

	holdRule("Renews", "No probe goes before the hold's time. RenewHold makes it last its latest For again, even after the probe's lease has ended.", func(p *probe, scope store.Scope) {
		const while = 80 * time.Millisecond
		p.put(owned("a", 2)...)
		probeAfter := func(id string, changes ...store.HoldChange) store.Delivery {
			start := time.Now()
			p.change(changes...)
			d := p.awaitOne(long, id)
			waited := time.Since(start)
			p.require(waited >= while-5*brief, "the hold was for %v, yet %q was claimed after %v", while, id, waited)
			p.probes(d, scope)
			return d
		}
		d := probeAfter("a1", raising(scope, brief), raising(scope, while))
		p.settleAs(store.Fail, d)
		probeAfter("a2", renewing(scope, d))
	}),

	holdRule("StaleVerdicts", "Only the latest probe of a hold can renew or lift it, whether its lease is current or not.", func(p *probe, scope store.Scope) {
		p.put(owned("a", 3)...)
		bystander := p.pull(1)[0]
		p.raiseBriefly(scope)
		p.change(lifting(scope, bystander))
		first := p.takeProbe(scope, "a2")
		p.settleAs(store.Release, first)
		latest := p.takeProbe(scope, "a2")
		sameClaim := store.Delivery{Lease: store.Lease{Consumer: billing, Seq: bystander.Lease.Seq, Token: latest.Lease.Token}}
		p.change(lifting(scope, first), lifting(scope, sameClaim), renewing(scope, first))
		p.isHeld(scope, true)
		if scope.OfTenant || p.caps.Admin != nil {
			same(p, "the Error after a stale renewal", p.shownHold(scope).Error, raising(scope, brief).Error)
		}
		p.complete(latest)
		p.change(lifting(scope, latest))
		p.isHeld(scope, false)

		p.change(raising(scope, long), lifting(scope, latest)) // a new hold, which has had no probe
		p.nothingFor(billing)
	}),

	holdRule("UnfailedFirst", "A probe is the longest-due delivery that has not failed, among the first ProbeSearch at least. If all have failed, it is the longest due.", func(p *probe, scope store.Scope) {
		const failed = store.ProbeSearch - 2
		p.put(owned("a", failed)...)
		ds := p.pull(failed)
		p.settle(failFor(ds[1], brief))
		outlast()
		p.settle(each(slices.Delete(ds, 1, 2), func(d store.Delivery) store.Outcome { return failFor(d, brief) })...)
		outlast()
		p.put(withTenant(msg("z"), "a"), withTenant(msg("y"), "a"))
		p.raiseBriefly(scope)
		p.settleAs(store.Fail, p.takeProbe(scope, "z"))
		p.settleAs(store.Fail, p.takeProbe(scope, "y"))
		p.change(lifting(scope, p.takeProbe(scope, "a2")))
		same(p, "the number of deliveries after the hold", len(p.drain(want(billing))), failed-1)
	}),

	holdRule("Claimable", "A probe keeps to the wanted types, to its key's line and to a pause.", func(p *probe, scope store.Scope) {
		need(p, p.caps.Admin)
		p.setOrders(map[string]store.Order{billing: store.Ordered})
		p.put(withTenant(keyed("k1", "k"), "a"), withTenant(keyed("k2", "k"), "a"), withTenant(typed("other", shipped), "a"))
		p.settle(failFor(p.takeWant(want(billing, placed), "k1")[0], brief))
		p.raiseBriefly(scope)
		p.setPaused(true, true)
		p.nothingFor(billing)
		p.setPaused(false, true)
		p.probes(p.takeWant(want(billing, placed), "k1")[0], scope)
		p.nothingFor(billing)
	}),

	holdRule("KeepsToTheShare", "A probe needs a place and a token like any other delivery.", func(p *probe, scope store.Scope) {
		l := store.Limit{Concurrency: 1, PerSecond: hourly, Burst: 2}
		if scope.OfTenant {
			p.setShare(store.Share{Fair: true, Tenant: l})
		} else {
			isFair := len(p.gates()) > 0
			p.setShare(store.Share{Fair: isFair, Consumer: l})
		}
		p.put(owned("a", 3)...)
		d := p.takeOne(billing, "a1")
		p.raiseBriefly(scope)
		p.nothingFor(billing)
		p.complete(d)
		p.complete(p.takeProbe(scope, "a2"))
		p.keptBack(long)
	}),

	fairHoldRule("TenantsInTurn", "The probes of a whole Fair consumer come from the tenants in turn, and never from one whose own hold's time is not up.", func(p *probe) {
		p.put(slices.Concat(owned("held", 3), owned("a", 3), owned("b", 3))...)
		p.change(raising(tenantScope("held"), long))
		p.raiseBriefly(wholly)
		for range 2 {
			var round []store.Delivery
			for range 2 {
				ds := p.drain(want(billing))
				same(p, "the number of probes", len(ds), 1)
				p.probes(ds[0], wholly)
				p.settleAs(store.Fail, ds...)
				round = append(round, ds...)
			}
			sameSet(p, "the tenants of two probes in a row", tenantsOf(round), "a", "b")
		}
	}),

	fairHoldRule("EachHoldItsOwn", "Each hold has a probe of its own. One delivery can be the probe of both its tenant and its consumer.", func(p *probe) {
		a, b := tenantScope("a"), tenantScope("b")
		p.put(slices.Concat(owned("a", 3), owned("b", 3), owned("c", 2))...)
		p.raiseBriefly(a, b)
		ds := p.take(billing, "a1", "b1", "c1", "c2")
		for _, d := range ds {
			p.probes(d, a, b)
		}
		p.change(lifting(b, ds[0]))
		p.isHeld(b, true)

		p.raiseBriefly(wholly)
		p.complete(ds[0])
		both := p.takeOne(billing, "a2")
		p.probes(both, wholly, a)
		p.change(lifting(wholly, both))
		p.nothingFor(billing)
		p.change(lifting(a, both))
		p.takeFreely("a3")
	}),
)
