package storetest

import "github.com/msgflux-go/msgflux/store"

var completeRules = []rule{
	{"Commit", "After Complete commits, the Fail, Bury or Release that follows is stale, and the delivery is finished.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("a"), msg("b"), msg("c"), msg("sibling"))
		ds := p.take(billing, "a", "b", "c", "sibling")
		for _, d := range ds[:3] {
			tx := p.begin()
			tx.completes(d, true)
			tx.insert(msg("after " + d.Message.ID))
			tx.commit()
		}
		stale := p.trySettle(failFor(ds[0], brief), outcome(ds[1], store.Bury), outcome(ds[2], store.Release), outcome(ds[3], store.Release))
		sameSet(p, "the leases that Settle called stale", stale, leases(ds[:3]...)...)
		if p.caps.Admin != nil {
			got := p.deliveryStatus("b")
			same(p, "the State", got.State, store.Completed)
			same(p, "Attempts", got.Attempts, attemptsInTx)
		}
		p.purge(3)
		p.take(billing, "sibling", "after a", "after b", "after c")
	}},

	{"Rollback", "After Complete is rolled back the lease is still current, and the Fail that follows takes effect.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("m"))
		d := p.takeOne(billing, "m")
		tx := p.begin()
		tx.completes(d, true)
		tx.rollback()
		p.settle(failFor(d, brief))
		same(p, "Counts", p.awaitOne(long, "m").Counts, store.Counts{Attempts: 1, Failures: 1})
	}},

	{"Savepoint", "A Complete that was rolled back to a savepoint has no effect, though its transaction commits.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("m"))
		d := p.takeOne(billing, "m")
		tx := p.begin()
		tx.exec("SAVEPOINT undone")
		tx.completes(d, true)
		tx.exec("ROLLBACK TO SAVEPOINT undone")
		tx.commit()
		p.settle(failFor(d, brief))
		p.awaitOne(long, "m")
	}},

	{"Fencing", "Under a lease that is not current, Complete reports false, changes nothing and leaves the transaction usable.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("taken over"), msg("released"), msg("completed"))
		old := p.await(brief, billing, "taken over", "released", "completed")
		current := p.await(long, billing, "taken over", "released", "completed")
		p.settle(outcome(current[1], store.Release), outcome(current[2], store.Complete))
		tx := p.begin()
		for _, d := range []store.Delivery{old[0], current[1], current[2]} {
			tx.completes(d, false)
		}
		tx.insert(msg("new"))
		tx.commit()
		p.settleAs(store.Release, current[0])
		p.take(billing, "taken over", "released", "new")
	}},

	{"ProcessDiesAfterCommit", "A delivery whose Complete committed is never claimed. With no Settle, it is finished by the claim after its lease lapses.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("m"), msg("sibling"))
		d := p.await(brief, billing, "m", "sibling")[0]
		tx := p.begin()
		tx.completes(d, true)
		tx.commit()
		outlast()
		p.take(billing, "sibling")
		p.purge(1)
	}},

	{"MovesTheLineOn", "After Complete commits, the key's line moves on at the following Settle, or at the claim after the lapse.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		p.put(keyed("k1", "k"), keyed("k2", "k"), keyed("k3", "k"))
		commit := func(d store.Delivery) store.Delivery {
			tx := p.begin()
			tx.completes(d, true)
			tx.commit()
			return d
		}
		p.settleStale(outcome(commit(p.takeOne(billing, "k1")), store.Bury))
		commit(p.awaitOne(brief, "k2"))
		outlast()
		p.run("k3")
	}},

	{"HoldsUpNothing", "An open Complete holds up neither the renewal of its lease nor the deliveries inserted beside it.", func(p *probe) {
		p.needManyWriters()
		p.subscribe(billing)
		p.put(msg("m"), msg("sibling"))
		ds := p.take(billing, "m", "sibling")
		tx := p.begin()
		tx.completes(ds[0], true)
		sameSet(p, "the leases that Renew called stale", p.renew(long, ds...))
		p.settleAs(store.Release, ds[1])
		p.run("sibling")
		tx.commit()
		p.settleStale(outcome(ds[0], store.Fail))
	}},

	{"TwoWithOneLease", "Of two transactions that complete a delivery under one lease, exactly one commits it.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("m"))
		d := p.takeOne(billing, "m")
		first, second := p.raceCommit(d, func() bool { return p.tryCompleteInTx(d) })
		p.require(first != second, "the first committed: %t; the second committed: %t", first, second)
		p.settleStale(outcome(d, store.Fail))
	}},

	{"TwoAcrossATakeover", "Of all the transactions that complete one delivery at most one commits, also when its lease lapses while the first is open.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("m"))
		d := p.awaitOne(brief, "m")
		outlast()
		first, second := p.raceCommit(d, func() bool {
			taken := p.drain(want(billing))
			if len(taken) == 0 {
				return false
			}
			committed := p.tryCompleteInTx(taken[0])
			p.trySettle(failFor(taken[0], brief))
			return committed
		})
		p.require(!first || !second, "both committed")
		p.trySettle(failFor(d, brief))
		p.finishedIf(first || second)
	}},

	{"FailRacesCommit", "A Fail that arrives while the transaction is still open takes effect only if that does not commit.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("m"))
		d := p.takeOne(billing, "m")
		committed, _ := p.raceCommit(d, func() bool { return len(p.trySettle(failFor(d, brief))) == 0 })
		p.finishedIf(committed)
	}},
}

// attemptsInTx is the count that cases store through Complete.
const attemptsInTx = 7

func completion(d store.Delivery) store.CompleteRequest {
	return store.CompleteRequest{Lease: d.Lease, Counts: store.Counts{Attempts: attemptsInTx}}
}

func (tx *openTx) completes(d store.Delivery, expected bool) {
	tx.p.t.Helper()
	same(tx.p, "the answer to Complete for "+d.Message.ID, call(tx.p, tx.Complete, completion(d)), expected)
}

// tryCompleteInTx reports whether a new transaction completed d and committed.
func (p *probe) tryCompleteInTx(d store.Delivery) bool {
	p.t.Helper()
	tx := p.begin()
	defer tx.rollback()
	ok, err := tx.Complete(p.ctx, completion(d))
	return err == nil && ok && tx.tryCommit()
}

// raceCommit completes d in a transaction, lets rival run or block, and then
// commits. It returns whether that worked, and the rival's answer.
func (p *probe) raceCommit(d store.Delivery, rival func() bool) (committed, answer bool) {
	p.t.Helper()
	tx := p.begin()
	tx.completes(d, true)
	k := p.startRival(func() { answer = rival() })
	committed = tx.tryCommit()
	k.wait()
	return committed, answer
}

// finishedIf requires billing's message "m" to come back unless a Complete committed.
func (p *probe) finishedIf(committed bool) {
	p.t.Helper()
	if committed {
		outlast()
		p.nothingFor(billing)
		p.purge(1)
	} else {
		p.awaitOne(long, "m")
	}
}

// needManyWriters skips a case about writes that get past an open transaction.
func (p *probe) needManyWriters() {
	p.t.Helper()
	if p.harness.SingleWriter {
		p.t.Skip("with a single writer, no write overlaps a transaction")
	}
}
