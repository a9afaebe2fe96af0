package storetest

import (
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// shareOf makes a share from a limit. With one tenant, all three ways must act alike.
type shareOf func(store.Limit) store.Share

var limitVariants = []variant[shareOf]{
	{"OfConsumer", func(l store.Limit) store.Share { return store.Share{Consumer: l} }, false},
	{"OfFairConsumer", func(l store.Limit) store.Share { return store.Share{Fair: true, Consumer: l} }, true},
	{"OfTenant", func(l store.Limit) store.Share { return store.Share{Fair: true, Tenant: l} }, false},
}

func limitRule(name, text string, check func(*probe, shareOf)) []rule {
	return inEach(limitVariants, name, text, check)
}

var limitRules = slices.Concat(
	limitRule("Concurrency", "No more than Concurrency are running. Every outcome but Keep gives a place back, once.", func(p *probe, share shareOf) {
		p.subscribeWith(share(store.Limit{Concurrency: 3}))
		p.put(owned("a", 8)...)
		ds := p.take(billing, "a1", "a2", "a3")
		p.settleAs(store.Keep, ds...)
		p.nothingFor(billing)
		p.complete(ds[0])
		p.settleStale(outcome(ds[0], store.Complete))
		fourth := p.takeOne(billing, "a4")
		same(p, "the Counts of a delivery that was kept back", fourth.Counts, store.Counts{})
		p.settle(outcome(ds[1], store.Fail), outcome(ds[2], store.Bury), outcome(fourth, store.Release))
		ds = p.take(billing, "a4", "a5", "a6")

		p.setShare(share(store.Limit{Concurrency: 2}))
		p.complete(ds[0])
		p.nothingFor(billing)
		p.setShare(share(store.Limit{Concurrency: 3}))
		p.take(billing, "a7")
		p.setShare(store.Share{})
		p.take(billing, "a8")
	}),

	limitRule("Lapses", "A lease that runs out gives its place back, even before it is taken over. One that is renewed keeps it.", func(p *probe, share shareOf) {
		p.subscribeWith(share(store.Limit{Concurrency: 1}))
		p.put(withTenant(msg("lapses"), "a"))
		lapsed := p.abandon("lapses")
		p.put(withTenant(typed("other", shipped), "a"))
		other := p.takeWant(want(billing, shipped), "other")
		p.nothingFor(billing)
		p.complete(other...)
		d := p.takeOne(billing, "lapses")
		same(p, "the Counts after one lapse", d.Counts, store.Counts{Lapses: 1})

		p.put(owned("a", 2)...)
		p.settleStale(outcome(lapsed, store.Complete))
		p.nothingFor(billing)
		p.complete(d)
		d = p.abandon("a1")
		sameSet(p, "the leases that Renew called stale", p.renew(midway, d))
		p.keptBack(midway)
	}),

	limitRule("CompleteInTx", "A delivery that is completed in a transaction gives its place back only if that commits.", func(p *probe, share shareOf) {
		p.subscribeWith(share(store.Limit{Concurrency: 1}))
		p.put(owned("a", 3)...)
		d := p.takeOne(billing, "a1")
		tx := p.begin()
		tx.completes(d, true)
		if !p.harness.SingleWriter {
			p.nothingFor(billing)
		}
		tx.rollback()
		p.nothingFor(billing)
		tx = p.begin()
		tx.completes(d, true)
		tx.commit()
		p.settleStale(outcome(d, store.Release))
		p.take(billing, "a2")
	}),

	limitRule("AtOnce", "Overlapping claims together pass neither a limit on concurrency nor a rate.", func(p *probe, share shareOf) {
		p.subscribeWith(share(store.Limit{Concurrency: 3, PerSecond: hourly, Burst: 13}))
		p.put(owned("a", 40)...)
		race := p.racer()
		for _, allowed := range []int{3, 3, 3, 3, 1, 0} {
			ds := race()
			same(p, "the number of deliveries that the claims got", len(ds), allowed)
			p.complete(ds...)
		}
	}),

	limitRule("Bucket", "Each delivery takes a token, also when it is delivered again. Nothing but time refills a bucket.", func(p *probe, share shareOf) {
		limited := share(store.Limit{PerSecond: hourly, Burst: 4})
		p.subscribeWith(limited)
		p.put(withTenant(msg("m"), "a"))
		p.abandon("m")
		p.settleAs(store.Release, p.takeOne(billing, "m"))
		p.run("m")
		p.purge(1) // the tenant now has nothing in the store
		p.setShare(limited)
		p.put(owned("a", 3)...)
		p.run("a1")
		p.keptBack(long)
	}),

	limitRule("Refill", "A bucket gains tokens at its rate, and holds up to its Capacity.", func(p *probe, share shareOf) {
		l := store.Limit{PerSecond: 225, Burst: 2} // its capacity is 6.5
		p.subscribeWith(share(l))
		p.put(owned("a", 60)...)
		p.pull(1)
		time.Sleep(100 * time.Millisecond) // over three times what it takes to fill up

		start, taken := time.Now(), 0
		claimAll := func() bool {
			taken += len(p.drain(want(billing)))
			passed := time.Since(start) + brief
			p.require(float64(taken) <= l.Capacity()+l.PerSecond*passed.Seconds(), "under %+v, claims got %d deliveries in %v", l, taken, passed)
			return taken >= 15
		}
		claimAll()
		p.require(taken >= int(l.Capacity()), "a full bucket gave %d deliveries, and its Capacity is %v", taken, l.Capacity())
		p.eventually("the bucket to gain tokens", claimAll)
	}),

	limitRule("Spend", "Spend takes a token from the bucket that claims use, even into debt, and returns the time until that is paid off.", func(p *probe, share shareOf) {
		p.subscribeWith(share(store.Limit{PerSecond: hourly, Burst: 3}))
		p.spends("a", 0)
		p.put(owned("a", 3)...)
		p.take(billing, "a1", "a2")
		p.spends("a", long)
		p.spends("a", 2*long)
		p.keptBack(3 * long)
	}),

	limitRule("Status", "Consumers shows the share in force. What a limit keeps back is pending, and counts for OldestDue.", func(p *probe, share shareOf) {
		need(p, p.caps.Admin)
		limited := share(store.Limit{Concurrency: 1, PerSecond: hourly, Burst: 1})
		p.subscribeWith(limited)
		p.put(owned("a", 3)...)
		p.take(billing, "a1")
		outlast()
		got := p.consumers()[billing]
		same(p, "the Share", got.Share, limited)
		same(p, "the counts", tallyOf(got), tally{Pending: 2, Processing: 1})
		p.require(got.OldestDue > 0 && got.OldestDue < 2*patience, "OldestDue is %v, want the short time since the insert", got.OldestDue)
		same(p, "the State of one that is kept back", p.deliveryStatus("a2").State, store.Pending)
	}),
)
