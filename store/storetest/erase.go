package storetest

import (
	"fmt"
	"sync/atomic"

	"github.com/msgflux-go/msgflux/store"
)

var eraseRules = needing(operating, []rule{
	{"AnyState", "Erase removes a message in any state, for every consumer and with all that is recorded about it, so that its id starts afresh.", func(p *probe) {
		p.subscribe(email)
		ds := p.inEveryState()
		gone := []string{"completed", "dead", "failed", "released", "behind", "new"}
		p.erases(gone...)
		same(p, "the answer to a repeat", call(p, p.caps.Operator.Erase, store.EraseRequest{ID: "new", Limit: 1}), store.EraseResult{})
		p.complete(ds["leased"], p.takeOne(email, "leased"))
		p.nothingFor(billing)
		p.purge(1)
		p.nothingIsLeft()

		p.put(each(gone, rich)...)
		for _, d := range p.take(billing, gone...) {
			same(p, "the Counts of the new "+d.Message.ID, d.Counts, store.Counts{})
		}
		if p.caps.Admin != nil {
			sameList(p, "the errors of the new message", errorTexts(p.deliveryStatus("failed")))
		}
	}},

	{"ByKey", "Erase takes a key's newest messages first, at most Limit of them, and says how many are left. It leaves other keys alone.", func(p *probe) {
		msgs := keyedBatch("k", large)
		msgs[5].Key, msgs[70].Key, msgs[140].Key, msgs[141].Type = "K", "", "k ", shipped
		p.put(msgs...)
		p.complete(p.pull(3)...)
		p.erasesByKey(100, store.EraseResult{Erased: 100, Left: large - 103})
		p.stillHeld(ids(msgs[:48])...)
		p.erasesByKey(100, store.EraseResult{Erased: large - 103})
		p.erasesByKey(100, store.EraseResult{})
		p.take(billing, msgs[5].ID, msgs[70].ID, msgs[140].ID)
		p.purge(0)
	}},

	{"Schedules", "Erase removes waiting and cancelled schedules, by id or by key.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		msgs := []store.Message{msg("by id"), keyed("waiting", "k"), keyed("cancelled", "k")}
		for _, m := range msgs {
			p.schedule(s, m, firstTime)
		}
		p.cancels(s, "cancelled", true)
		p.put(keyed("inserted", "k"))
		p.erases("by id")
		p.erasesByKey(1, store.EraseResult{Erased: 1, Left: 2})
		p.erasesByKey(2, store.EraseResult{Erased: 2})
		p.promote(0)
		p.nothingFor(billing)
		p.put(msgs...)
	}},

	{"Broadcasts", "Erase takes a message out of the log, also one that Purge has removed from everywhere else.", func(p *probe) {
		r := p.tuneIn()
		p.put(keyed("purged", "k"), msg("purged too"))
		p.runAll()
		p.purge(2)
		p.put(msg("a"), msg("by id"), keyed("by key", "k"), msg("b"))
		p.erases("by id")
		call(p, p.caps.Operator.Erase, store.EraseRequest{ID: "purged too", Limit: 1})
		call(p, p.caps.Operator.Erase, store.EraseRequest{Key: "k", Limit: 10})
		r.gets("a", "b")
	}},

	{"Lines", "Erasing the first of a line, dead or not, lets the next one run. Erasing one behind it does not.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		p.put(each([]string{"dead", "blocked", "failed", "last"}, func(id string) store.Message { return keyed(id, "k") })...)
		p.settleAs(store.Bury, p.takeOne(billing, "dead"))
		p.erases("blocked")
		p.nothingFor(billing)
		p.erases("dead")
		p.settleAs(store.Fail, p.takeOne(billing, "failed"))
		p.erases("failed")
		p.run("last")
	}},

	{"Leased", "An erased delivery that is leased is marked, and its id is free at once. When its lease ends it leaves nothing behind, whatever the outcome.", func(p *probe) {
		all := []string{"completed", "failed", "buried", "released", "lapsed"}
		p.put(each(all, msg)...)
		ds := p.take(billing, all...)
		p.erases(all...)
		p.marked(ds...)
		sameSet(p, "the leases that Renew called stale", p.renew(long, ds...))
		p.put(rich("failed"))
		namesake := p.takeOne(billing, "failed")

		p.settle(outcome(ds[0], store.Complete), failFor(ds[1], brief), outcome(ds[2], store.Bury), outcome(ds[3], store.Release))
		p.renew(brief, ds[4])
		outlast()
		p.nothingFor(billing)
		p.marked()
		p.complete(namesake)
		if p.caps.Admin != nil {
			sameList(p, "the errors of a new message with an erased id", errorTexts(p.deliveryStatus("failed")))
			for _, id := range without(all, []string{"failed"}) {
				p.notFound(id)
			}
		}
		p.purge(1)
		p.nothingIsLeft()
	}},

	{"HoldsItsKey", "An erased delivery holds its key until its lease ends, also against a later message.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		p.put(keyed("first", "k"), keyed("second", "k"))
		d := p.takeOne(billing, "first")
		p.erasesByKey(10, store.EraseResult{Erased: 2})
		p.erasesByKey(10, store.EraseResult{})
		p.put(keyed("lapses", "k"), keyed("last", "k"))
		p.nothingFor(billing)
		p.settleAs(store.Bury, d)
		d = p.takeOne(billing, "lapses")
		p.erases("lapses")
		p.renew(brief, d)
		outlast()
		p.run("last")
	}},

	{"HoldsItsPlace", "An erased delivery keeps its place under a limit until its lease ends.", func(p *probe) {
		p.setShare(oneApart)
		p.put(owned("a", 3)...)
		d := p.takeOne(billing, "a1")
		p.erases("a1", "a2")
		p.nothingFor(billing)
		p.complete(d)
		p.run("a3")
	}},

	{"CompleteInTx", "Complete and CompleteAll report false for an erased delivery.", func(p *probe) {
		ds := p.leaseThree()
		p.erases("b")
		tx := p.begin()
		tx.completes(ds[1], false)
		if p.caps.BatchCompleter != nil {
			tx.completesAll(each(ds, completion), false)
		}
		tx.commit()
		p.settleAs(store.Release, ds...)
		p.take(billing, "a", "c")
	}},

	{"HoldErrors", "A hold whose error came from an erased message gets ErasedError, also from a change that arrives later. Other holds keep theirs.", func(p *probe) {
		p.setShare(fair)
		tenants := []string{"failed", "released", "running", "kept"}
		p.put(each(tenants, func(name string) store.Message { return withTenant(msg(name), name) })...)
		ds := p.take(billing, tenants...)
		raise := func(d store.Delivery) {
			c := raising(tenantScope(d.Message.Tenant), long)
			c.Probe, c.Error = d.Lease, "secret of "+d.Message.ID
			p.change(c)
		}
		for _, d := range []store.Delivery{ds[0], ds[1], ds[3]} {
			raise(d)
		}
		p.settle(because(outcome(ds[0], store.Fail), "secret of failed"), outcome(ds[1], store.Release))
		p.erases(tenants[:3]...)
		raise(ds[2])
		for _, tenant := range tenants[:3] {
			same(p, fmt.Sprintf("the Error of the hold that %q raised", tenant), p.shownHold(tenantScope(tenant)).Error, store.ErasedError)
		}
		same(p, "the Error of another hold", p.shownHold(tenantScope("kept")).Error, "secret of kept")
	}},

	{"AtOnce", "Erases that overlap each other and claims count each message once, and leave nothing to deliver.", func(p *probe) {
		p.put(keyedBatch("k", 60)...)
		var erased atomic.Int64
		erase := func() {
			p.eventually("nothing to be left", func() bool {
				res := call(p, p.caps.Operator.Erase, store.EraseRequest{Key: "k", Limit: 15})
				erased.Add(int64(res.Erased))
				return res.Left == 0
			})
		}
		p.together(3, func(i int) {
			if i > 0 {
				erase()
				return
			}
			for range 5 {
				p.settleAs(store.Release, p.claim(long, upTo(20, billing)).Deliveries...)
			}
		})
		same(p, "the sum of Erased", erased.Load(), 60)
		p.nothingFor(billing)
		p.nothingIsLeft()
	}},
})

// erases erases messages by id, each of which must exist.
func (p *probe) erases(ids ...string) {
	p.t.Helper()
	for _, id := range ids {
		got := call(p, p.caps.Operator.Erase, store.EraseRequest{ID: id, Limit: 10})
		same(p, fmt.Sprintf("the answer to erasing %q", id), got, store.EraseResult{Erased: 1})
		if p.caps.Admin != nil {
			p.notFound(id)
		}
	}
}

// erasesByKey makes one call for the key "k".
func (p *probe) erasesByKey(limit int, expected store.EraseResult) {
	p.t.Helper()
	same(p, "the answer to erasing a key", call(p, p.caps.Operator.Erase, store.EraseRequest{Key: "k", Limit: limit}), expected)
}

// nothingIsLeft requires that an operator sees no unfinished delivery of billing's.
func (p *probe) nothingIsLeft() {
	p.t.Helper()
	if p.caps.Admin != nil {
		same(p, "the counts", tallyOf(p.consumers()[billing]), tally{})
		same(p, "the number of dead letters", len(p.deadLetters(store.DeadFilter{}, 10)), 0)
	}
}
