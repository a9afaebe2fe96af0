package storetest

import (
	"slices"
	"sync/atomic"
	"testing"

	"github.com/msgflux-go/msgflux/store"
)

// roomy is a share that keeps nothing back.
var roomy = store.Share{Consumer: store.Limit{Concurrency: 1000}}

var batchRules = slices.Concat(
	[]rule{
		{"Fills", "A batch is as many due deliveries as it can hold, from whichever inserts, and counts once for Limit.", func(p *probe) {
			p.subscribeWith(roomy)
			msgs := batch("m", large)
			for part := range slices.Chunk(msgs, 40) {
				p.put(part...)
			}
			res := p.next(inBatches(2, 70))
			sameList(p, "the sizes of the batches", sizesOf(batchesOf(res.Deliveries)), 70, 70)
			sameSet(p, "More", res.More, billing)
			sameList(p, "what was claimed", deliveredIDs(res.Deliveries), ids(msgs[:140])...)
			p.takeBatches(70, 10)
		}},

		{"OneType", "A batch has one type, and is filled past deliveries of another.", func(p *probe) {
			p.subscribeWith(roomy)
			p.put(msg("a"), typed("x", shipped), msg("b"), typed("y", shipped), msg("c"), msg("d"))
			sameList(p, "the first batch", deliveredIDs(p.next(inBatches(1, 3)).Deliveries), "a", "b", "c")
			p.takeBatches(3, 2, 1)
		}},

		{"MixesTenants", "Without Fair, a batch holds deliveries of any tenants.", func(p *probe) {
			p.subscribeWith(roomy)
			p.put(slices.Concat(owned("a", 2), owned("b", 2))...)
			p.takeBatches(5, 4)
		}},

		{"OneTurn", "Under Fair a batch has one tenant, and is one turn and one running, whatever its size.", func(p *probe) {
			p.subscribeWith(fair)
			p.put(owned("a", 12)...)
			sameList(p, "the first batch", deliveredIDs(p.next(inBatches(1, 4)).Deliveries), ids(owned("a", 4))...)
			p.put(owned("b", 8)...)
			sameList(p, "the next claim", deliveredIDs(p.pull(1)), "b1")
			// Each tenant has one running, and a's turn is longer ago.
			sameList(p, "the tenants of the next batch", tenantsOf(p.next(inBatches(1, 4)).Deliveries), "a", "a", "a", "a")
			for _, b := range p.takeBatches(4, 4, 4, 3) {
				p.require(len(slices.Compact(tenantsOf(b))) == 1, "one batch has the tenants %q", tenantsOf(b))
			}
		}},

		{"MaxBytes", "MaxBytes ends a batch too.", func(p *probe) {
			p.subscribeWith(roomy)
			msgs := batch("m", 10)
			p.put(msgs...)
			w := inBatches(10, 10)
			w.MaxBytes = 3 * len(msgs[0].Payload)
			res := p.next(w)
			p.require(len(res.Deliveries) >= 1 && len(res.Deliveries) <= 3, "%d deliveries were claimed, when MaxBytes has room for 3", len(res.Deliveries))
			sameSet(p, "More", res.More, billing)
		}},

		{"Keys", "Under an order, batches have only the first in each line.", func(p *probe) {
			p.subscribeIn(store.Ordered)
			p.setShare(roomy)
			p.put(keyed("a1", "a"), keyed("a2", "a"), keyed("b1", "b"), keyed("b2", "b"))
			p.complete(p.takeWant(inBatches(10, 10), "a1", "b1")...)
			p.takeWant(inBatches(10, 10), "a2", "b2")
		}},

		{"Expiry", "An expired delivery is in no batch, and does not make one smaller.", func(p *probe) {
			need(p, p.caps.Expiry)
			p.subscribeWith(roomy)
			p.putAndOutlast(fleeting(msg("x")), msg("a"), fleeting(msg("y")), msg("b"), msg("c"))
			p.takeBatches(3, 3)
			p.haveExpired(2)
		}},
	},

	holdRule("Probe", "A probe is a batch of one.", func(p *probe, scope store.Scope) {
		if !scope.OfTenant && len(p.gates()) == 0 {
			p.setShare(roomy)
		}
		p.put(owned("a", 5)...)
		p.raiseBriefly(scope)
		d := p.takeBatches(5, 1)[0][0]
		p.probes(d, scope)
		p.change(lifting(scope, d))
		p.takeBatches(5, 4)
	}),

	limitRule("OnePlace", "A batch takes one place, for as long as its first delivery is running.", func(p *probe, share shareOf) {
		p.subscribeWith(share(store.Limit{Concurrency: 2}))
		p.put(owned("a", 13)...)
		batches := p.takeBatches(3, 3, 3)
		p.complete(batches[0][1:]...)
		p.takeBatches(3)
		p.complete(batches[1][0])
		p.takeBatches(3, 3)
		p.complete(batches[1][1:]...)
		p.takeBatches(3)
	}),

	limitRule("ComesBack", "A delivery that was in a batch counts like any other when it is claimed again.", func(p *probe, share shareOf) {
		p.subscribeWith(share(store.Limit{Concurrency: 1}))
		p.put(owned("a", 4)...)
		ds := p.takeBatches(4, 4)[0]
		p.settle(outcome(ds[0], store.Complete), outcome(ds[1], store.Release))
		p.renew(brief, ds[2:]...)
		outlast()
		p.complete(p.takeBatches(1, 1)[0]...)
		p.takeBatches(4, 2)
		p.put(withTenant(msg("later"), "a"))
		p.takeBatches(4)
	}),

	limitRule("OneToken", "A batch takes one token.", func(p *probe, share shareOf) {
		p.subscribeWith(share(store.Limit{PerSecond: hourly, Burst: 2}))
		p.put(owned("a", 13)...)
		p.complete(slices.Concat(p.takeBatches(4, 4, 4)...)...)
		p.takeBatches(4)
	}),

	limitRule("AtOnce", "Overlapping claims together take no more batches than the limit allows.", func(p *probe, share shareOf) {
		p.subscribeWith(share(store.Limit{Concurrency: 3}))
		p.put(owned("a", 40)...)
		var taken atomic.Int64
		take := func(int) { taken.Add(int64(len(batchesOf(p.drain(inBatches(1, 4)))))) }
		p.together(4, take)
		take(0)
		same(p, "the number of batches claimed", taken.Load(), 3)
	}),
)

var completeAllRules = needing(func(p *probe) { need(p, p.caps.BatchCompleter); p.subscribe(billing) }, []rule{
	{"Commit", "After CompleteAll commits, each of its deliveries is finished with its own counts, and no other is.", func(p *probe) {
		size := 10_000
		if testing.Short() {
			size = large
		}
		p.put(batch("m", size+1)...)
		ds := p.drain(want(billing))
		reqs := each(ds[1:], completion)
		reqs[0].Counts.Attempts++
		slices.Reverse(reqs)
		tx := p.begin()
		tx.completesAll(reqs, true)
		tx.commit()
		p.settleStale(each(ds[1:], func(d store.Delivery) store.Outcome { return outcome(d, store.Release) })...)
		p.settleAs(store.Release, ds[0])
		p.take(billing, ds[0].Message.ID)
		p.shownAs(store.Completed, ds[1].Message.ID, ds[size].Message.ID)
		if p.caps.Admin != nil {
			same(p, "the Attempts of the first", p.deliveryStatus(ds[1].Message.ID).Attempts, attemptsInTx+1)
			same(p, "the Attempts of the last", p.deliveryStatus(ds[size].Message.ID).Attempts, attemptsInTx)
		}
		p.purge(size)
	}},

	{"Rollback", "After CompleteAll is rolled back, every lease is still current.", func(p *probe) {
		ds, tx := p.leaseThree(), p.begin()
		tx.completesAll(each(ds, completion), true)
		tx.rollback()
		p.allComeBack(ds)
	}},

	{"Savepoint", "A CompleteAll that was rolled back to a savepoint has no effect, though its transaction commits.", func(p *probe) {
		ds, tx := p.leaseThree(), p.begin()
		tx.exec("SAVEPOINT undone")
		tx.completesAll(each(ds, completion), true)
		tx.exec("ROLLBACK TO SAVEPOINT undone")
		tx.commit()
		p.allComeBack(ds)
	}},

	{"AllOrNone", "If any lease is not current, CompleteAll reports false, changes nothing and leaves the transaction usable.", func(p *probe) {
		ds := p.leaseThree()
		p.settleAs(store.Release, ds[1])
		current := p.takeOne(billing, "b")
		tx := p.begin()
		tx.completesAll(each(ds, completion), false)
		tx.insert(typed("x", unheard))
		tx.commit()
		p.allComeBack([]store.Delivery{ds[0], current, ds[2]})
	}},

	{"AfterComplete", "CompleteAll reports false, and changes nothing, if a transaction has already completed one of its deliveries.", func(p *probe) {
		ds := p.leaseThree()
		p.require(p.tryCompleteInTx(ds[1]), "Complete did not commit")
		tx := p.begin()
		tx.completesAll(each(ds, completion), false)
		tx.commit()
		p.allComeBack([]store.Delivery{ds[0], ds[2]})
	}},

	{"RacesComplete", "Of a CompleteAll and a Complete that share a delivery, exactly one commits.", func(p *probe) {
		ds, tx := p.leaseThree(), p.begin()
		tx.completesAll(each(ds, completion), true)
		var single bool
		rival := p.startRival(func() { single = p.tryCompleteInTx(ds[1]) })
		all := tx.tryCommit()
		rival.wait()
		p.require(all != single, "CompleteAll committed: %t; Complete committed: %t", all, single)
	}},

	{"HoldsUpNothing", "While its transaction is open, CompleteAll holds up neither renewal nor other deliveries.", func(p *probe) {
		p.needManyWriters()
		ds, tx := p.leaseThree(), p.begin()
		tx.completesAll(each(ds[:2], completion), true)
		sameSet(p, "the leases that Renew called stale", p.renew(long, ds...))
		p.settleAs(store.Release, ds[2])
		p.run("c")
		tx.commit()
	}},

	{"ProcessDiesAfterCommit", "With no Settle after the commit, the claim after the lapse finishes the deliveries and moves their lines on.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		p.put(keyed("a1", "a"), keyed("b1", "b"), keyed("a2", "a"), keyed("b2", "b"))
		ds := p.take(billing, "a1", "b1")
		p.renew(brief, ds...)
		tx := p.begin()
		tx.completesAll(each(ds, completion), true)
		tx.commit()
		p.await(long, billing, "a2", "b2")
		p.purge(2)
	}},

	{"ForeignTx", "CompleteAll refuses a transaction that this store did not make.", func(p *probe) {
		ds := p.leaseThree()
		for _, tx := range []store.Tx{nil, foreignTx{}} {
			_, err := p.caps.BatchCompleter.CompleteAll(p.ctx, tx, each(ds, completion))
			p.require(err != nil, "CompleteAll accepted a %T", tx)
		}
		p.allComeBack(ds)
	}},
})

// inBatches asks for up to limit of billing's batches of a size.
func inBatches(limit, size int) store.Want {
	w := upTo(limit, billing)
	w.Batch = size
	return w
}

// batchesOf splits one consumer's deliveries into their batches.
func batchesOf(ds []store.Delivery) [][]store.Delivery {
	var batches [][]store.Delivery
	for _, d := range ds {
		if !d.Joins || len(batches) == 0 {
			batches = append(batches, nil)
		}
		batches[len(batches)-1] = append(batches[len(batches)-1], d)
	}
	return batches
}

func sizesOf(batches [][]store.Delivery) []int {
	return each(batches, func(b []store.Delivery) int { return len(b) })
}

// takeBatches claims all that billing can, in batches of up to size. It requires batches
// of the sizes given, in any order.
func (p *probe) takeBatches(size int, sizes ...int) [][]store.Delivery {
	p.t.Helper()
	batches := batchesOf(p.drain(inBatches(1000, size)))
	sameSet(p, "the sizes of the batches", sizesOf(batches), sizes...)
	return batches
}

// checkBatches requires what holds for the batches of every claim.
func (p *probe) checkBatches(res store.ClaimResult, wants []store.Want) {
	p.t.Helper()
	for _, b := range batchesOf(res.Deliveries) {
		first := b[0]
		w := wants[slices.IndexFunc(wants, func(w store.Want) bool { return w.Consumer == first.Lease.Consumer })]
		p.require(!first.Joins, "the first delivery of a claim has Joins set")
		p.require(len(b) <= max(w.Batch, 1), "Claim gave a batch of %d, with a Batch of %d", len(b), w.Batch)
		for _, d := range b {
			alike := d.Lease.Consumer == w.Consumer && d.Message.Type == first.Message.Type
			p.require(alike, "%q joins the batch of %q, which has another consumer or type", d.Message.ID, first.Message.ID)
		}
	}
}

// leaseThree inserts "a", "b" and "c", and leases them for billing.
func (p *probe) leaseThree() []store.Delivery {
	p.t.Helper()
	p.put(msg("a"), msg("b"), msg("c"))
	return p.take(billing, "a", "b", "c")
}

// allComeBack requires that the leases are current, and that their release takes effect.
func (p *probe) allComeBack(ds []store.Delivery) {
	p.t.Helper()
	p.settleAs(store.Release, ds...)
	p.take(billing, deliveredIDs(ds)...)
}

func (tx *openTx) completesAll(reqs []store.CompleteRequest, expected bool) {
	tx.p.t.Helper()
	ok, err := tx.p.caps.BatchCompleter.CompleteAll(tx.p.ctx, tx.tx.Tx, reqs)
	tx.p.noError("CompleteAll", err)
	same(tx.p, "the answer to CompleteAll", ok, expected)
}
