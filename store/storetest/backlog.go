package storetest

import (
	"fmt"

	"github.com/msgflux-go/msgflux/store"
)

// These rules are about the deliveries that a consumer has when Declare gives it an order.
var backlogRules = []rule{
	{"Waiting", "The waiting deliveries of a key line up by Seq, ahead of later ones. Other consumers and messages without a key are unaffected.", func(p *probe) {
		p.subscribe(billing)
		p.subscribe(email)
		p.put(keyed("z", "k"), msg("a"), withKey(typed("y", shipped), "k"), msg("b"), keyed("j", "j"))
		p.put(keyed("x", "k"))
		p.declareOrder(store.Ordered)
		p.put(keyed("w", "k"))
		ds := p.take(billing, "z", "a", "b", "j")
		p.declareOrder(store.Ordered)
		p.nothingFor(billing)
		p.complete(ds...)
		p.run("y", "x", "w")
		p.complete(p.take(email, "z", "y", "x", "w", "a", "b", "j")...)
		p.purge(7)
	}},

	{"Failed", "A failed delivery lines up by Seq, and keeps its delay and its counts.", func(p *probe) {
		p.subscribe(billing)
		ds := p.leaseBacklog("k1", "k2", "j1", "j2", "j3", "i1", "i2")
		p.settleAs(store.Release, ds["k2"], ds["j1"], ds["j3"], ds["i2"])
		p.settle(failFor(ds["k1"], long), failFor(ds["j2"], long), failFor(ds["i1"], brief))
		outlast()
		p.declareOrder(store.Ordered)
		firsts := p.take(billing, "i1", "j1")
		same(p, "the Counts of the failed delivery", firsts[0].Counts, store.Counts{Attempts: 1, Failures: 1})
		p.complete(firsts...)
		p.run("i2")
		p.purge(3)
	}},

	{"Leased", "Leases stay current, and nothing else of a key is claimed while any of its deliveries is leased.", func(p *probe) {
		p.subscribe(billing)
		ds := p.leaseBacklog("k1", "k2", "k3")
		p.put(keyed("k4", "k"))
		p.declareOrder(store.Ordered)
		p.put(keyed("k5", "k"))
		p.nothingFor(billing)
		sameSet(p, "the leases that Renew called stale", p.renew(long, ds["k1"], ds["k2"], ds["k3"]))
		p.complete(ds["k1"])
		p.nothingFor(billing)
		p.settleAs(store.Release, ds["k2"])
		p.nothingFor(billing)
		p.complete(ds["k3"])
		p.run("k2", "k4", "k5")
		p.purge(5)
	}},

	{"LeasedOutOfTurn", "A delivery that was leased ahead of its turn holds its key until the lease ends, and then takes its place by Seq.", func(p *probe) {
		p.subscribe(billing)
		ds := p.leaseBacklog("k1", "k2", "k3")
		p.settleAs(store.Release, ds["k1"], ds["k3"])
		p.declareOrder(store.Ordered)
		p.nothingFor(billing)
		p.settle(failFor(ds["k2"], brief))
		outlast()
		p.run("k1", "k2", "k3")
	}},

	{"Lapsed", "Deliveries of one key whose leases lapse together are taken over one at a time, by Seq.", func(p *probe) {
		p.subscribe(billing)
		p.put(keyed("k1", "k"), keyed("k2", "k"), keyed("k3", "k"))
		p.await(brief, billing, "k1", "k2", "k3")
		p.declareOrder(store.Ordered)
		outlast()
		p.run("k1", "k2", "k3")

		p.declareOrder(store.Unordered)
		ds := p.leaseBacklog("j1", "j2")
		p.declareOrder(store.Ordered)
		p.nothingFor(billing)
		sameSet(p, "the leases that Renew called stale", p.renew(brief, ds["j1"], ds["j2"]))
		outlast()
		p.run("j1", "j2")
	}},

	{"Dead", "A dead letter from before the change holds no key, and joins its line when it is replayed. Under Ordered, one that dies afterwards holds its key.", func(p *probe) {
		p.subscribe(billing)
		ds := p.leaseBacklog("k1", "k2", "k3", "j1", "j2")
		p.settleAs(store.Bury, ds["k1"])
		p.settleAs(store.Release, ds["k2"], ds["k3"], ds["j2"])
		p.declareOrder(store.Ordered)
		first := p.takeOne(billing, "k2")
		p.settleAs(store.Bury, ds["j1"])
		p.nothingFor(billing)
		if a := p.caps.Admin; a != nil {
			same(p, "the number replayed", call(p, a.Replay, refs(ds["k1"])), 1)
			p.nothingFor(billing)
			p.complete(first)
			p.run("k1", "k3")
			same(p, "the number discarded", call(p, a.Discard, refs(ds["j1"])), 1)
			p.run("j2")
		}
	}},

	{"LatestOnly", "Under LatestOnly the backlog's stale values end as Superseded, so that none runs after a newer one.", func(p *probe) {
		p.subscribe(billing)
		ds := p.leaseBacklog("f1", "f2", "r1", "r2", "o1", "o2")
		p.settleAs(store.Fail, ds["f1"])
		p.settleAs(store.Release, ds["f2"], ds["r2"], ds["o1"]) // r1 and o2 go on running
		p.put(keyed("w1", "w"), keyed("w2", "w"), keyed("n1", "n"))
		p.declareOrder(store.LatestOnly)
		p.put(keyed("n2", "n"))
		p.complete(p.take(billing, "f2", "w2", "n2")...)
		p.complete(ds["o2"])
		p.nothingFor(billing)
		p.settleAs(store.Fail, ds["r1"])
		p.run("r2")
		if p.caps.Admin != nil {
			for _, id := range []string{"f1", "r1", "o1", "w1", "n1"} {
				same(p, "the State of "+id, p.deliveryStatus(id).State, store.Superseded)
			}
		}
		p.purge(10)
	}},

	{"OrderedAgain", "When an order returns after a time without one, what arrived meanwhile lines up behind what was still in line.", func(p *probe) {
		p.declareOrder(store.Ordered)
		p.subscribe(billing)
		p.put(keyed("k1", "k"), keyed("k2", "k"))
		first := p.takeOne(billing, "k1")
		p.declareOrder(store.Unordered)
		p.put(keyed("k3", "k"), keyed("k4", "k"))
		p.declareOrder(store.Ordered)
		p.put(keyed("k5", "k"))
		p.nothingFor(billing)
		p.complete(first)
		p.run("k2", "k3", "k4", "k5")
	}},

	{"Large", "A store that lines a backlog up over several claims reports More until it is done, and gives nothing out of turn meanwhile.", func(p *probe) {
		need(p, p.caps.Fleet)
		p.subscribe(billing)
		const keys = 1100
		round := func(name string) []store.Message {
			msgs := batch(name, keys)
			for i := range msgs {
				msgs[i].Key = fmt.Sprint(i)
			}
			p.put(msgs...)
			return msgs
		}
		// The first of each key comes due after the second, so the order of due times misleads.
		first := round("first")
		leased := p.take(billing, ids(first)...)
		second := round("second")
		p.settle(each(leased, func(d store.Delivery) store.Outcome { return failFor(d, brief) })...)
		outlast()
		p.declareOrder(store.OrderedPastDead)
		p.put(keyed("third", fmt.Sprint(keys-1)))
		p.complete(p.take(billing, ids(first)...)...)
		p.complete(p.take(billing, ids(second)...)...)
		p.run("third")
	}},
}

// leaseBacklog inserts messages whose keys are the first letters of their ids, and
// leases them all for billing, which must be unordered.
func (p *probe) leaseBacklog(ids ...string) map[string]store.Delivery {
	p.t.Helper()
	p.put(each(ids, func(id string) store.Message { return keyed(id, id[:1]) })...)
	byID := map[string]store.Delivery{}
	for _, d := range p.take(billing, ids...) {
		byID[d.Message.ID] = d
	}
	return byID
}
