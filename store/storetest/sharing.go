package storetest

import (
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

var sharingRules = []rule{
	{"Gates", "A claim has a gate, with the share in force, for each wanted consumer that has a share. SetShares leaves other consumers alone.", func(p *probe) {
		full := store.Share{
			Fair:     true,
			Consumer: store.Limit{Concurrency: 7, PerSecond: 1e9, Burst: 1 << 20},
			Tenant:   store.Limit{Concurrency: 3, PerSecond: 1e-6, Burst: 2},
		}
		inForce := func(expected ...store.Gate) {
			p.t.Helper()
			gates := p.claim(long, want(billing), want(email), want("plain")).Gates
			sameSet(p, "Gates, apart from Next", each(gates, func(g store.Gate) store.Gate {
				return store.Gate{Consumer: g.Consumer, Share: g.Share}
			}), expected...)
		}
		p.setShares(map[string]store.Share{billing: full, email: fair, "unwanted": fair})
		for _, name := range []string{billing, email, "unwanted", "plain"} {
			p.subscribe(name)
		}
		inForce(store.Gate{Consumer: billing, Share: full}, store.Gate{Consumer: email, Share: fair})
		p.put(msg("m"))
		p.setShare(oneApart)
		inForce(store.Gate{Consumer: billing, Share: oneApart}, store.Gate{Consumer: email, Share: fair})
		p.setShare(store.Share{})
		inForce(store.Gate{Consumer: email, Share: fair})
	}},

	{"AwkwardTenants", "Tenants are kept whole and compared byte for byte. Messages without one form a tenant too.", func(p *probe) {
		p.subscribeWith(oneApart)
		names := append([]string{""}, awkward...)
		msgs := batch("m", 2*len(names))
		for i := range msgs {
			msgs[i].Tenant = names[i%len(names)]
		}
		p.put(msgs...)
		for half := range slices.Chunk(msgs, len(names)) {
			ds := p.take(billing, ids(half)...)
			sameList(p, "the tenants", tenantsOf(ds), names...)
			p.complete(ds...)
		}
	}},

	{"FewestRunning", "Each delivery goes to the tenant with the fewest running, counting those of the same claim, and is listed in that order.", func(p *probe) {
		p.subscribeWith(fair)
		p.put(owned("a", 9)...)
		first := p.pull(3)
		p.put(owned("", 9)...)
		sameList(p, "the tenants, beside one with 3 running", tenantsOf(p.pull(3)), "", "", "")
		for pair := range slices.Chunk(tenantsOf(p.pull(6)), 2) {
			sameSet(p, "the tenants of two deliveries in a row", pair, "a", "")
		}
		p.complete(first[:2]...)
		sameList(p, "the tenants, after one has completed 2", tenantsOf(p.pull(2)), "a", "a")
	}},

	{"InTurn", "Of tenants with as many running, the one whose last turn is longest ago goes first. One that has had none goes before those.", func(p *probe) {
		p.subscribeWith(fair)
		p.put(slices.Concat(owned("a", 5), owned("b", 5), owned("c", 5))...)
		oneByOne := func(n int) (tenants []string) {
			for range n {
				d := p.pull(1)[0]
				p.complete(d)
				tenants = append(tenants, d.Message.Tenant)
			}
			return tenants
		}
		round := oneByOne(3)
		sameSet(p, "the tenants of the first round", round, "a", "b", "c")
		sameList(p, "the second round", oneByOne(3), round...)
		p.put(owned("new", 2)...)
		round = append([]string{"new"}, round...)
		sameList(p, "the rounds with a new tenant", oneByOne(8), slices.Concat(round, round)...)
	}},

	{"OnlyLeasesRun", "A delivery that is failed, dead or released, or whose lease has run out, does not count as running.", func(p *probe) {
		p.subscribeWith(fair)
		p.put(owned("a", 8)...)
		ds := p.pull(3)
		p.abandon("a4")
		p.settle(outcome(ds[0], store.Fail), outcome(ds[1], store.Bury), outcome(ds[2], store.Release))
		p.put(owned("b", 8)...)
		sameSet(p, "the tenants", tenantsOf(p.pull(4)), "a", "a", "b", "b")
	}},

	{"ByDueTime", "A tenant that is alone gets all of a claim, by due time. A failing delivery holds back no other.", func(p *probe) {
		p.subscribeWith(fair)
		msgs := each(batch("m", large), func(m store.Message) store.Message { return withTenant(m, "a") })
		p.put(msgs...)
		ds := p.pull(3)
		sameList(p, "the first three", deliveredIDs(ds), ids(msgs[:3])...)
		p.settle(outcome(ds[0], store.Fail), failFor(ds[1], brief), outcome(ds[2], store.Release))
		outlast()
		sameList(p, "the rest", deliveredIDs(p.drain(want(billing))), append(ids(msgs[2:]), msgs[1].ID)...)
	}},

	{"Types", "Turns go round the tenants that have a wanted type due. What a tenant has running counts whatever its type.", func(p *probe) {
		p.subscribeWith(fair)
		p.put(slices.Concat(owned("a", 2), owned("other", 3))...)
		running := p.take(billing, "a1", "a2", "other1", "other2", "other3")
		p.settleAs(store.Release, running[2:]...)
		p.put(withTenant(typed("x", shipped), "a"), withTenant(typed("y", shipped), "b"), withTenant(typed("z", shipped), "b"))
		sameList(p, "the deliveries of one type", deliveredIDs(p.drain(want(billing, shipped))), "y", "z", "x")
		p.take(billing, "other1", "other2", "other3")
	}},

	{"MaxBytes", "MaxBytes bounds a fair claim over all tenants. What it leaves behind costs no turn and no token.", func(p *probe) {
		p.subscribeWith(store.Share{Fair: true, Consumer: store.Limit{PerSecond: hourly, Burst: 6}, Tenant: store.Limit{PerSecond: hourly, Burst: 2}})
		p.put(slices.Concat(owned("a", 2), owned("b", 2), owned("c", 2))...)
		w := want(billing)
		w.MaxBytes = 1
		var ds []store.Delivery
		for range 3 {
			res := p.next(w)
			same(p, "the number of deliveries", len(res.Deliveries), 1)
			sameList(p, "More", res.More, billing)
			ds = append(ds, res.Deliveries...)
		}
		sameSet(p, "the first round", deliveredIDs(ds), "a1", "b1", "c1")
		p.take(billing, "a2", "b2", "c2")
	}},

	{"OnAndOff", "Fair applies to the backlog from the next claim, and so does its end. Leases, delays and dead letters stay as they are.", func(p *probe) {
		p.subscribeWith(store.Share{})
		p.put(msg("leased"), msg("failed"), msg("dead"))
		old := p.take(billing, "leased", "failed", "dead")
		p.settle(outcome(old[1], store.Fail), outcome(old[2], store.Bury))
		msgs := slices.Concat(owned("a", 4), owned("b", 4))
		p.put(msgs...)

		for range 2 {
			p.setShare(fair)
			ds := p.pull(4)
			sameSet(p, "what was claimed under Fair", deliveredIDs(ds), "a1", "a2", "b1", "b2")
			p.settleAs(store.Release, ds[:2]...)
			p.setShare(store.Share{})
			p.settleAs(store.Release, ds[2:]...)
			ds = p.drain(want(billing))
			sameSet(p, "what was claimed after Fair", deliveredIDs(ds), ids(msgs)...)
			p.settleAs(store.Release, ds...)
		}
		p.put(withTenant(msg("late"), "c"))
		sameSet(p, "the longest due", deliveredIDs(p.pull(len(msgs))), ids(msgs)...)
		p.complete(old[0])
	}},

	{"BehindABacklog", "A message does not wait for another tenant's backlog, whether that is older than the share or not.", func(p *probe) {
		const backlog, leeway = 4 * large, 10
		p.subscribeWith(store.Share{})
		p.put(owned("older", backlog)...)
		p.setShare(fair)
		p.put(owned("newer", backlog)...)
		p.put(withTenant(msg("m"), "quiet"))
		p.require(slices.Contains(tenantsOf(p.pull(leeway)), "quiet"), "it was not among the first %d deliveries", leeway)
		same(p, "the number of the other deliveries", len(p.drain(want(billing))), 2*backlog+1-leeway)
	}},

	{"TenantsApart", "A tenant at its limit keeps back neither other tenants nor its own work for another consumer.", func(p *probe) {
		p.setShares(map[string]store.Share{billing: {Fair: true, Tenant: store.Limit{PerSecond: hourly, Burst: 2}}, email: oneApart})
		p.subscribe(billing)
		p.subscribe(email)
		p.put(owned("a", large)...)
		p.take(billing, "a1", "a2")
		p.take(email, "a1")
		p.put(owned("b", 3)...)
		p.take(billing, "b1", "b2")
		p.take(email, "b1")
	}},

	{"BothLimits", "The consumer's limit covers all tenants together, and each tenant keeps to its own within it.", func(p *probe) {
		p.subscribeWith(store.Share{Fair: true, Consumer: store.Limit{Concurrency: 3}, Tenant: store.Limit{Concurrency: 2}})
		p.put(owned("a", 4)...)
		ds := p.take(billing, "a1", "a2")
		p.put(owned("b", 4)...)
		p.take(billing, "b1")
		p.complete(ds[0])
		p.take(billing, "a3")
	}},

	{"SpendsBoth", "Spend takes from the consumer's bucket and from one tenant's, and returns the longer wait. " +
		"It takes neither while the tenant's token is further off. With no rate it returns zero.", func(p *probe) {
		p.subscribeWith(store.Share{})
		p.spends("a", 0)
		p.setShare(oneApart)
		p.spends("a", 0)
		p.spends("a", 0)
		p.setShare(store.Share{Fair: true, Consumer: store.Limit{PerSecond: hourly / 3, Burst: 3}, Tenant: store.Limit{PerSecond: hourly, Burst: 1}})
		p.spends("a", 0)
		for range 2 {
			res := call(p, p.caps.Sharing.Spend, store.SpendRequest{Consumer: billing, Tenant: "a"})
			p.require(res.Unpaid && (res.Wait-long).Abs() < 2*patience, "Spend returned %+v, want Unpaid and a wait of about %v", res, long)
		}
		p.spends("b", 0)
		p.spends("", 0)
		p.spends("a", 3*long)

		// That token was taken as of the end of the wait, so the next is an hour later still.
		p.setShare(store.Share{Fair: true, Tenant: store.Limit{PerSecond: hourly, Burst: 1}})
		p.spends("a", 4*long)
	}},

	{"Ordered", "A key's line holds under Fair, also across tenants. A delivery that is blocked takes no place.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		p.setShare(oneApart)
		p.put(withTenant(keyed("k1", "k"), "a"), withTenant(keyed("k2", "k"), "b"), withTenant(keyed("k3", "k"), "a"), withTenant(msg("free"), "b"))
		ds := p.take(billing, "k1", "free")
		p.settleAs(store.Release, ds[0])
		p.complete(p.takeOne(billing, "k1"))
		p.nothingFor(billing)
		p.complete(ds[1])
		p.run("k2", "k3")
	}},

	{"LatestOnly", "A delivery that a limit keeps back is superseded like any other, also by another tenant's.", func(p *probe) {
		p.subscribeIn(store.LatestOnly)
		p.setShare(oneApart)
		p.put(owned("a", 1)...)
		running := p.takeOne(billing, "a1")
		p.put(withTenant(keyed("j1", "j"), "a"), withTenant(keyed("k1", "k"), "a"))
		p.nothingFor(billing)
		p.put(withTenant(keyed("j2", "j"), "a"), withTenant(keyed("k2", "k"), "b"))
		p.run("k2")
		p.complete(running)
		p.run("j2")
	}},

	{"Schedules", "A promoted schedule belongs to its tenant.", func(p *probe) {
		p.arrivesForItsTenant(func(m store.Message) {
			p.schedule(need(p, p.caps.Scheduler), m, firstTime)
			p.promote(1)
		})
	}},

	{"Transaction", "A message that is inserted in a transaction belongs to its tenant.", func(p *probe) {
		p.arrivesForItsTenant(func(m store.Message) {
			tx := p.begin()
			tx.insert(m)
			tx.commit()
		})
	}},

	{"InsertLeased", "While a consumer has a share, InsertLeased declines its offers and names it in Waiting.", func(p *probe) {
		p.subscribe(email)
		p.subscribeWith(store.Share{Consumer: store.Limit{Concurrency: 100}})
		res, _ := p.insertLeased(long, owned("x", 1), offerAll(billing, 1), offerAll(email, 1))
		p.leased(res, offerAll(email, 1))
		p.complete(p.takeOne(billing, "x1"))
		p.arrivesForItsTenant(func(m store.Message) {
			res, _ := p.insertLeased(long, []store.Message{m}, offerAll(billing, 1), offerAll(email, 1))
			p.leased(res, offerAll(email, 1))
			sameSet(p, "Waiting", res.Waiting, billing)
		})
		p.setShare(store.Share{})
		res, _ = p.insertLeased(long, owned("y", 1), offerAll(billing, 1))
		p.leased(res, offerAll(billing, 1))
	}},

	{"Replay", "A replayed dead letter belongs to its tenant, and keeps to that tenant's limit.", func(p *probe) {
		admin := need(p, p.caps.Admin)
		p.subscribeWith(oneApart)
		p.put(slices.Concat(owned("a", 2), owned("b", 1))...)
		dead := p.take(billing, "a1", "b1")
		p.settleAs(store.Bury, dead...)
		running := p.takeOne(billing, "a2")
		same(p, "the number replayed", call(p, admin.Replay, refs(dead...)), 2)
		p.run("b1")
		p.complete(running)
		p.run("a1")
	}},

	{"Kept", "A delivery whose outcome is Keep still counts as its own tenant's.", func(p *probe) {
		p.staysWithItsTenant(func(running []store.Delivery) { p.settleAs(store.Keep, running...) })
	}},

	{"NewOrder", "A running delivery still counts as its own tenant's after its consumer has got an order.", func(p *probe) {
		p.staysWithItsTenant(func([]store.Delivery) { p.setOrders(map[string]store.Order{billing: store.Ordered}) })
	}},

	{"Paused", "A paused consumer gets no delivery and no gate, and spends no token.", func(p *probe) {
		need(p, p.caps.Admin)
		p.subscribeWith(store.Share{Fair: true, Consumer: store.Limit{PerSecond: hourly, Burst: 2}})
		p.put(owned("a", 3)...)
		p.setPaused(true, true)
		sameSet(p, "Gates", p.gates())
		p.setPaused(false, true)
		p.take(billing, "a1", "a2")
	}},

	{"Unsubscribe", "Unsubscribe ends the deliveries of a Fair consumer, and those that were running give their places back.", func(p *probe) {
		need(p, p.caps.Admin)
		p.subscribeWith(oneApart)
		p.put(slices.Concat(owned("a", 2), owned("b", 2))...)
		p.take(billing, "a1", "b1")
		p.put(withTenant(typed("other", shipped), "a"))
		p.unsubscribe(billing, placed, 1, 4)
		p.run("other")
		p.purge(5)
	}},

	{"Unserved", "Declare reports a Fair consumer's subscription that has work and no process.", func(p *probe) {
		need(p, p.caps.Admin)
		p.subscribeWith(fair)
		p.put(owned("a", 2)...)
		p.pull(1)
		sameSet(p, "Unserved", p.declare("process", long, asks{billing: {}}).Unserved, sub(billing, placed))
	}},
}

// arrivesForItsTenant has add store messages for a tenant that is at its limit, and for one that is not.
func (p *probe) arrivesForItsTenant(add func(store.Message)) {
	p.t.Helper()
	p.subscribeWith(oneApart)
	p.put(owned("a", 1)...)
	running := p.takeOne(billing, "a1")
	add(withTenant(msg("waits"), "a"))
	add(withTenant(msg("goes"), "b"))
	p.run("goes")
	p.complete(running)
	p.run("waits")
}

// staysWithItsTenant has change act while two tenants are at their limit, through one claim.
func (p *probe) staysWithItsTenant(change func(running []store.Delivery)) {
	p.t.Helper()
	p.subscribeWith(oneApart)
	p.put(each(slices.Concat(owned("a", 2), owned("b", 2)), func(m store.Message) store.Message { return withKey(m, m.ID) })...)
	running := p.take(billing, "a1", "b1")
	change(running)
	p.nothingFor(billing)
	p.complete(running[0])
	p.run("a2")
}
