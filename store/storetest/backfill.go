package storetest

import (
	"cmp"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var backfillRules = needing(operating, []rule{
	{"NewConsumer", "Backfill gives a new consumer the retained messages of its types, intact and by rising Seq. Other consumers see nothing.", func(p *probe) {
		msgs := append(oddMessages(), batch("m", large)...)
		seqs := p.put(msgs...).Placements
		p.complete(p.pull(100)...)
		p.subscribe("third", unheard)
		p.put(typed("x", unheard))
		p.backfills(store.BackfillRequest{Consumer: email, Limit: 1000}, 0)
		p.subscribe(email)
		p.backfills(store.BackfillRequest{Consumer: email, Limit: 40}, len(msgs))
		ds := p.drain(want(email, placed, shipped, unheard))
		sameList(p, "what was claimed", deliveredIDs(ds), ids(msgs)...)
		for i, d := range ds {
			p.intact(d.Message, msgs[i])
			same(p, "the Seq of "+d.Message.ID, d.Lease.Seq, seqs[i].Seq)
		}
		p.take(billing, ids(msgs[100:])...)
	}},

	{"Fresh", "A delivery that is given again has no counts and no errors, is not reached by its earlier lease, and keeps its message from being purged.", func(p *probe) {
		p.put(msg("m"))
		p.settle(failFor(p.takeOne(billing, "m"), brief))
		old := p.awaitOne(long, "m")
		p.cancelMarks(old)
		p.complete(old)
		p.backfillsBilling(1)
		p.settleStale(outcome(old, store.Complete))
		p.purge(0)
		if p.caps.Admin != nil {
			same(p, "the number of deliveries that Find shows", len(p.findOne("m").Deliveries), 1)
			got := p.deliveryStatus("m")
			p.require(got.State == store.Pending && got.Attempts == 0 && len(got.Errors) == 0, "Find shows %+v, want it pending and untried", got)
		}
		d := p.takeOne(billing, "m")
		same(p, "Counts", d.Counts, store.Counts{})
		p.marked()
		p.settleAs(store.Release, d)
		p.run("m")
		p.shownAs(store.Completed, "m")
		p.purge(1)
	}},

	{"SkipsTheUnfinished", "Backfill skips what the consumer has unfinished, dead letters included. It gives again what was cancelled.", func(p *probe) {
		ds := p.inEveryState()
		p.cancelEnds("new")
		p.backfillsBilling(2)
		p.backfillsBilling(0)
		p.complete(ds["leased"])
		sameSet(p, "what ran", p.runAll(), "completed", "new", "released", "behind")
		p.shownAs(store.Completed, "new")
	}},

	{"Selects", "Type selects one type. Since is inclusive and Until exclusive, and both go by PublishedAt.", func(p *probe) {
		msgs := []store.Message{msg("a"), typed("b", shipped), msg("c"), msg("d")}
		at := msgs[0].PublishedAt
		msgs[0].PublishedAt, msgs[2].PublishedAt, msgs[3].PublishedAt = lastTime, at.Add(time.Microsecond), firstTime
		p.put(msgs...)
		p.runAll()
		for _, c := range []struct {
			req store.BackfillRequest
			ids []string
		}{
			{store.BackfillRequest{Type: shipped}, []string{"b"}},
			{store.BackfillRequest{Since: at}, []string{"a", "b", "c"}},
			{store.BackfillRequest{Until: at}, []string{"d"}},
			{store.BackfillRequest{Since: at, Until: at.Add(time.Microsecond)}, []string{"b"}},
			{store.BackfillRequest{Type: placed, Since: at, Until: lastTime}, []string{"c"}},
		} {
			c.req.Consumer, c.req.Limit = billing, 1
			p.backfills(c.req, len(c.ids))
			sameList(p, fmt.Sprintf("what %+v gave", c.req), p.runAll(), c.ids...)
		}
		p.subscribe(email, shipped)
		p.backfills(store.BackfillRequest{Consumer: email, Type: placed, Limit: 10}, 0)
	}},

	{"Cursor", "A cursor continues the work and leaves out later messages. A repeat gives again only what has been finished meanwhile.", func(p *probe) {
		p.put(msg("a"), msg("b"), msg("c"), msg("d"), msg("e"))
		p.runAll()
		req := store.BackfillRequest{Consumer: billing, Limit: 2}
		first := call(p, p.caps.Operator.Backfill, req)
		p.require(first.More && first.Left > 0, "the first of three calls answered %+v", first)
		rest := without([]string{"a", "b", "c", "d", "e"}, p.runAll())
		same(p, "the number left by the first call", len(rest), 5-first.Queued)
		p.put(msg("later"))
		p.run("later")

		req.Cursor = first.Cursor
		p.backfills(req, len(rest))
		p.complete(p.take(billing, rest...)[0])
		p.backfills(req, 1)
		p.take(billing, rest[0])
	}},

	{"OnlyRetained", "Backfill gives no schedule that has not been promoted, and nothing that was erased or purged.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.put(msg("purged"))
		p.run("purged")
		p.purge(1)
		p.schedule(s, msg("promoted"), firstTime)
		p.schedule(s, msg("waiting"), lastTime)
		p.schedule(s, msg("cancelled"), lastTime)
		p.cancels(s, "cancelled", true)
		p.promote(1)
		p.put(msg("erased"))
		p.complete(p.take(billing, "promoted", "erased")[0])
		p.erases("erased")
		p.subscribe(email)
		p.backfills(store.BackfillRequest{Consumer: email, Limit: 10}, 1)
		p.take(email, "promoted")
	}},

	{"Broadcasts", "Backfill adds nothing to the log, and makes no delivery for a broadcast subscription.", func(p *probe) {
		r := p.tuneIn()
		p.put(msg("m"))
		p.run("m")
		p.backfills(store.BackfillRequest{Consumer: cache, Limit: 10}, 0)
		p.nothingFor(cache)
		p.backfillsBilling(1)
		r.gets("m")
	}},

	{"NoExpiry", "A delivery that Backfill makes never expires.", func(p *probe) {
		need(p, p.caps.Expiry)
		p.putAndOutlast(fleeting(msg("m")))
		p.nothingFor(billing)
		p.backfillsBilling(1)
		p.settle(failFor(p.takeOne(billing, "m"), brief))
		same(p, "ExpiresIn", p.awaitOne(long, "m").ExpiresIn, 0)
	}},

	{"CompleteInTx", "A delivery that was completed in a transaction runs again, and can be completed in one again.", func(p *probe) {
		p.put(msg("m"))
		for range 2 {
			p.settleAs(store.Release, p.takeOne(billing, "m"))
			d := p.takeOne(billing, "m")
			p.require(p.tryCompleteInTx(d), "Complete did not commit")
			p.settleStale(outcome(d, store.Complete))
			p.backfillsBilling(1)
		}
		p.run("m")
	}},

	{"Ordered", "In a line, a delivery that Backfill makes goes behind the first, ahead of any other with a higher Seq.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		p.put(keyed("k1", "k"), keyed("k2", "k"), keyed("k3", "k"), keyed("k4", "k"))
		p.complete(p.takeOne(billing, "k1"))
		p.complete(p.takeOne(billing, "k2"))
		first := p.takeOne(billing, "k3")
		p.backfillsBilling(2)
		p.nothingFor(billing)
		p.complete(first)
		p.run("k1", "k2", "k4")
		p.backfillsBilling(4)
		p.run("k1", "k2", "k3", "k4")
	}},

	{"LatestOnly", "Under LatestOnly, Backfill gives only a key's newest message of each type, even when the request leaves that one out.", func(p *probe) {
		newest := keyed("newest", "k")
		newest.PublishedAt = lastTime
		p.put(keyed("older", "k"), withKey(typed("shipped", shipped), "k"), msg("a"), msg("b"), newest)
		p.runAll()
		p.subscribeIn(store.LatestOnly)
		p.backfills(store.BackfillRequest{Consumer: billing, Until: lastTime, Limit: 1}, 3)
		sameSet(p, "what ran", p.runAll(), "shipped", "a", "b")
		p.backfillsBilling(4)
		sameSet(p, "what ran", p.runAll(), "shipped", "a", "b", "newest")
	}},

	{"KeepsToTheShare", "What Backfill gives goes by its tenant's turns and limits.", func(p *probe) {
		p.setShare(oneApart)
		p.put(slices.Concat(owned("a", 2), owned("b", 1))...)
		p.runAll()
		p.backfillsBilling(3)
		p.complete(p.take(billing, "a1", "b1")...)
		p.run("a2")
	}},

	{"AtOnce", "Overlapping backfills make each delivery once.", func(p *probe) {
		p.put(batch("m", 60)...)
		p.runAll()
		var queued atomic.Int64
		p.together(3, func(int) { queued.Add(int64(p.backfill(store.BackfillRequest{Consumer: billing, Limit: 20}))) })
		same(p, "the sum of Queued", queued.Load(), 60)
		sameSet(p, "what ran", p.runAll(), ids(batch("m", 60))...)
	}},

	{"RacesPurge", "A message that Backfill and Purge both want is either queued and delivered, or removed.", func(p *probe) {
		for round := range 4 {
			p.put(batch(fmt.Sprint(round, "-"), 30)...)
			p.runAll()
			outlast()
			var queued, removed int
			p.together(2, func(i int) {
				if i == 0 {
					queued = p.backfill(store.BackfillRequest{Consumer: billing, Limit: 10})
				} else {
					removed = p.purgePass(brief, 10)
				}
			})
			same(p, "the number queued, removed, or left for the next pass", queued+removed+p.purgePass(brief, 100), 30)
			same(p, "the number that ran", len(p.runAll()), queued)
			p.purge(queued)
		}
	}},
})

// backfill repeats the call while More is set, and returns the sum of Queued.
func (p *probe) backfill(req store.BackfillRequest) int {
	p.t.Helper()
	queued := 0
	for range 1000 {
		res := call(p, p.caps.Operator.Backfill, req)
		p.require(res.Queued <= res.Looked && res.Looked <= req.Limit, "Backfill answered %+v, with a Limit of %d", res, req.Limit)
		if queued += res.Queued; !res.More {
			return queued
		}
		same(p, "the cursor's Last", res.Cursor.Last, cmp.Or(req.Cursor.Last, res.Cursor.Last))
		req.Cursor = res.Cursor
	}
	p.failf("Backfill still reported More after a thousand calls")
	return 0
}

func (p *probe) backfills(req store.BackfillRequest, queued int) {
	p.t.Helper()
	same(p, fmt.Sprintf("the sum of Queued for %+v", req), p.backfill(req), queued)
}

// backfillsBilling gives billing all that is retained, which must make n deliveries.
func (p *probe) backfillsBilling(n int) {
	p.t.Helper()
	same(p, "the sum of Queued", p.backfill(store.BackfillRequest{Consumer: billing, Limit: 1000}), n)
}
