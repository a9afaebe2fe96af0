package storetest

import (
	"bytes"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var claimRules = []rule{
	{"Leases", "Claim leases each due delivery once, with counts at zero, and finds nothing for a consumer that has none.", func(p *probe) {
		p.nothingFor("stranger")
		p.subscribe(billing)
		p.nothingFor(billing)
		seq := p.put(msg("m")).Placements[0].Seq
		d := p.takeOne(billing, "m")
		same(p, "the lease's Seq", d.Lease.Seq, seq)
		same(p, "Counts", d.Counts, store.Counts{})
		outlast()
		p.nothingFor(billing)
	}},

	{"LongestDueFirst", "Claim takes and lists the deliveries that have been due longest first, whatever their type.", func(p *probe) {
		p.subscribe(billing)
		for _, limit := range []int{1, 4, 100} {
			msgs := batch(fmt.Sprintf("limit%d-", limit), 6)
			msgs[0].Type, msgs[3].Type, msgs[4].Type = shipped, shipped, shipped
			for _, m := range msgs {
				p.put(m)
			}
			sameList(p, "the order of claims", deliveredIDs(p.drain(upTo(limit, billing))), ids(msgs)...)
		}

		p.put(batch("early", 70)...)
		outlast()
		p.put(msg("late"))
		order := deliveredIDs(p.drain(upTo(9, billing)))
		same(p, "the place of a message inserted after 70 others", slices.Index(order, "late"), 70)
	}},

	{"FailedTakesItsTurn", "A failed delivery is due from the end of its delay: behind what was due before, ahead of what came after.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("failed"))
		d := p.takeOne(billing, "failed")
		p.put(msg("before"))
		p.settle(failFor(d, brief))
		outlast()
		p.put(msg("after"))
		sameList(p, "the order of claims", deliveredIDs(p.drain(upTo(1, billing))), "before", "failed", "after")
	}},

	{"ReleasedKeepsItsPlace", "A released delivery is due ahead of those that were made after it, whatever their type and however it came to be leased.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("failed once"))
		p.settle(failFor(p.takeOne(billing, "failed once"), brief))
		outlast()
		p.put(typed("renewed", shipped))
		ds := p.take(billing, "failed once", "renewed")
		outlast()
		p.put(msg("later"))
		p.put(typed("last", shipped))
		outlast()
		sameSet(p, "the leases that Renew called stale", p.renew(long, ds...))
		p.settleAs(store.Release, ds[1])
		p.settleAs(store.Release, ds[0])
		order := deliveredIDs(p.drain(upTo(1, billing)))
		sameList(p, "the order of claims", order, "failed once", "renewed", "later", "last")
	}},

	{"Limit", "Claim takes at most Limit deliveries, and reports More whenever it leaves a claimable one.", func(p *probe) {
		p.subscribe(billing)
		for _, limit := range []int{7, 63, 64, 65, 100, large} {
			msgs := batch(fmt.Sprintf("limit%d-", limit), large)
			p.put(msgs[:large-3]...)
			p.put(msgs[large-3:]...)
			p.takeWant(upTo(limit, billing), ids(msgs)...)
		}
	}},

	{"MaxBytes", "Claim adds no delivery once the payloads have reached MaxBytes, always takes the first, and reports More.", func(p *probe) {
		p.subscribe(billing)
		for _, c := range []struct{ maxBytes, most int }{{1, 1}, {1000, 1}, {1001, 2}, {3500, 4}} {
			msgs := batch(fmt.Sprintf("max%d-", c.maxBytes), 6)
			for i := range msgs {
				msgs[i].Payload = bytes.Repeat([]byte{'x'}, 1000)
			}
			p.put(msgs...)
			w := want(billing)
			w.MaxBytes = c.maxBytes
			for left := len(msgs); left > 0; {
				res := p.next(w)
				n := len(res.Deliveries)
				p.require(n >= 1 && n <= c.most, "with payloads of 1000 bytes and MaxBytes %d, Claim took %d, want 1 to %d", c.maxBytes, n, c.most)
				left -= n
				p.require(left == 0 || len(res.More) > 0, "Claim left %d deliveries and did not report More", left)
			}
		}
	}},

	{"OnlyListedTypes", "Claim leaves types that are not listed untouched, however many are in the way and even when their leases have lapsed.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("lapsed"))
		p.awaitOne(brief, "lapsed")
		msgs := batch("m", large)
		msgs[large-2].Type = shipped
		p.put(msgs...)
		outlast()

		w := want(billing, shipped)
		w.Limit = 1
		p.takeWant(w, msgs[large-2].ID)
		rest := p.take(billing, append([]string{"lapsed"}, ids(slices.Delete(slices.Clone(msgs), large-2, large-1))...)...)
		same(p, "the Counts of the lapsed delivery", rest[0].Counts, store.Counts{Lapses: 1})
		same(p, "the Counts of a delivery that was passed over", rest[1].Counts, store.Counts{})
	}},

	{"SeveralConsumers", "Each Want has its own types and limits, and More names the consumers that have some left.", func(p *probe) {
		p.subscribe(billing)
		p.subscribe(email)
		p.subscribe("absent")
		p.put(append(batch("m", 5), typed("s", shipped))...)

		got := map[string]int{}
		wants := []store.Want{upTo(2, billing), want(email, shipped), want("stranger")}
		p.eventually("More to be absent", func() bool {
			res := p.claim(long, wants...)
			for _, d := range res.Deliveries {
				got[d.Lease.Consumer]++
			}
			wants = slices.DeleteFunc(slices.Clone(wants), func(w store.Want) bool { return !slices.Contains(res.More, w.Consumer) })
			return len(wants) == 0
		})
		same(p, "the number claimed for billing", got[billing], 6)
		same(p, "the number claimed for email", got[email], 1)
		same(p, "the number left for a consumer that was not asked for", len(p.drain(want("absent"))), 6)
	}},

	{"LapsedLease", "A delivery whose lease has lapsed is due again. Each takeover adds one to Lapses and changes no other count.", func(p *probe) {
		p.subscribe(billing)
		p.put(rich("m"))
		for lapses := range 3 {
			d := p.awaitOne(brief, "m")
			same(p, "Counts", d.Counts, store.Counts{Lapses: lapses})
			p.intact(d.Message, rich("m"))
		}
	}},

	{"LeaseLastsItsDuration", "A lease is not taken over before its duration has passed.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("m"))
		p.notBefore("the lease", func(d time.Duration) { p.awaitOne(d, "m") })
	}},

	{"PartOfALapsedBatch", "Taking over some of the deliveries of a lapsed claim leaves the leases of the others current.", func(p *probe) {
		p.subscribe(billing)
		msgs := batch("m", large)
		p.put(msgs...)
		old := p.await(brief, billing, ids(msgs)...)
		outlast()
		taken := p.next(upTo(10, billing)).Deliveries
		p.require(len(taken) > 0, "no lapsed delivery was claimable")

		var lost []store.Delivery
		for _, d := range taken {
			before := old[slices.Index(ids(msgs), d.Message.ID)]
			same(p, "the Lapses of "+d.Message.ID, d.Counts.Lapses, before.Counts.Lapses+1)
			lost = append(lost, before)
		}
		stale := p.trySettle(each(old, func(d store.Delivery) store.Outcome { return outcome(d, store.Complete) })...)
		sameSet(p, "the leases that Settle called stale", stale, leases(lost...)...)
		p.complete(taken...)
		p.nothingFor(billing)
		p.purge(large)
	}},

	{"Exclusive", "Overlapping claims never get the same delivery, be it new or lapsed.", func(p *probe) {
		p.subscribe(billing)
		lapsed := batch("lapsed", 70)
		p.put(lapsed...)
		p.await(brief, billing, ids(lapsed)...)
		p.put(batch("new", large)...)
		for _, m := range batch("lone", 10) {
			p.put(m)
		}

		var claimed sync.Map
		var count atomic.Int64
		p.together(6, func(i int) {
			p.eventually("every delivery to be claimed", func() bool {
				for _, d := range p.drain(upTo(3+13*i, billing)) {
					_, twice := claimed.LoadOrStore(d.Message.ID, true)
					p.require(!twice, "two claims got %q", d.Message.ID)
					count.Add(1)
				}
				return count.Load() == 70+large+10
			})
		})
		p.nothingFor(billing)
	}},
}

// notBefore has hold put billing's message "m" off for a while, and requires that
// it is not claimable sooner. A slow machine can only make it later.
func (p *probe) notBefore(what string, hold func(time.Duration)) {
	p.t.Helper()
	const while = 150 * time.Millisecond
	start := time.Now()
	hold(while)
	p.awaitOne(long, "m")
	waited := time.Since(start)
	p.require(waited >= while-5*brief, "%s was for %v, yet the delivery was claimed after %v", what, while, waited)
}
