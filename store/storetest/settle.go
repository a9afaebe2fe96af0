package storetest

import (
	"fmt"
	"math"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var actions = []store.Action{store.Complete, store.Fail, store.Bury, store.Release, store.Keep}

var renewRules = []rule{
	{"Extends", "Renew extends every lease in the request, also one that has lapsed but was not taken over, and no lease with another token.", func(p *probe) {
		p.subscribe(billing)
		p.subscribe(email)
		msgs := batch("m", large)
		p.put(msgs...)
		held := p.await(brief, billing, ids(msgs)...)
		p.await(brief, email, ids(msgs)...)
		outlast()
		for range 2 {
			sameSet(p, "the leases that Renew called stale", p.renew(long, held...))
		}
		p.nothingFor(billing)
		p.take(email, ids(msgs)...)
		p.complete(held...)
	}},

	{"LastsItsDuration", "A renewed lease lasts for the request's duration from now, and then lapses.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("m"))
		d := p.awaitOne(brief, "m")
		p.notBefore("the renewal", func(lease time.Duration) {
			sameSet(p, "the leases that Renew called stale", p.renew(lease, d))
		})
	}},

	{"Fencing", "Renewing a lease that was taken over changes nothing and is reported stale.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("m"))
		old := p.awaitOne(brief, "m")
		p.awaitOne(brief, "m")
		sameSet(p, "the leases that Renew called stale", p.renew(long, old), old.Lease)
		outlast()
		p.take(billing, "m")
	}},

	{"SettledAreStale", "Renew reports exactly the leases that have ended, and does not put off their deliveries.", func(p *probe) {
		p.subscribe(billing)
		p.put(each([]string{"completed", "failed", "dead", "released", "kept", "running"}, msg)...)
		ds := p.take(billing, "completed", "failed", "dead", "released", "kept", "running")
		p.settle(outcome(ds[0], store.Complete), failFor(ds[1], brief), outcome(ds[2], store.Bury),
			outcome(ds[3], store.Release), outcome(ds[4], store.Keep))
		sameSet(p, "the leases that Renew called stale", p.renew(long, ds...), leases(ds[:4]...)...)
		outlast()
		p.take(billing, "failed", "released")
	}},
}

var settleRules = []rule{
	{"CompleteAndBury", "A completed or buried delivery is never claimed again, even if its lease had lapsed. Other consumers are unaffected.", func(p *probe) {
		p.subscribe(billing)
		p.subscribe(email)
		p.put(msg("completed"), msg("dead"))
		ds := p.await(brief, billing, "completed", "dead")
		outlast()
		p.settle(outcome(ds[0], store.Complete), because(outcome(ds[1], store.Bury), longestError))
		p.nothingFor(billing)
		p.take(email, "completed", "dead")
	}},

	{"NotBeforeTheDelay", "A failed delivery is due again after its own delay, and not before.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("m"), msg("hour"), msg("centuries"))
		ds := p.await(brief, billing, "m", "hour", "centuries")
		p.notBefore("the delay", func(delay time.Duration) {
			p.settle(failFor(ds[0], delay), failFor(ds[1], long), failFor(ds[2], math.MaxInt64))
		})
		p.nothingFor(billing)
	}},

	{"CountsAreReplaced", "An outcome's Counts replace the stored ones. Release is due at once, and neither it nor Fail counts as a lapse.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("m"))
		d := p.takeOne(billing, "m")
		for _, counts := range []store.Counts{{Attempts: 100_000, Failures: 70_000, Lapses: 40_000}, {Attempts: 3, Failures: 2, Lapses: 1}, {}} {
			p.settle(store.Outcome{Lease: d.Lease, Action: store.Release, Counts: counts})
			d = p.takeOne(billing, "m")
			same(p, "Counts after a Release", d.Counts, counts)

			counts.Attempts++
			p.settle(store.Outcome{Lease: d.Lease, Action: store.Fail, Counts: counts, Error: "no delay"})
			d = p.awaitOne(long, "m")
			same(p, "Counts after a Fail", d.Counts, counts)
		}
	}},

	{"Keep", "Keep changes the counts of that delivery alone. Its lease goes on, and runs out when it would have.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("m"), msg("sibling"))
		ds := p.await(brief, billing, "m", "sibling")
		keep := store.Outcome{Lease: ds[0].Lease, Action: store.Keep, Counts: store.Counts{Attempts: 4, Failures: 3, Lapses: 2}}
		p.settle(keep)
		p.settle(keep) // a repeat changes no row, which some drivers report as no match
		outlast()
		again := p.take(billing, "m", "sibling")
		same(p, "Counts after Keep and a lapse", again[0].Counts, store.Counts{Attempts: 4, Failures: 3, Lapses: 3})
		same(p, "the sibling's Counts", again[1].Counts, store.Counts{Lapses: ds[1].Counts.Lapses + 1})

		p.settleAs(store.Keep, again[0])
		p.nothingFor(billing)
		sameSet(p, "the leases that Renew called stale", p.renew(long, again...))
		p.complete(again...)
	}},

	{"Fencing", "An outcome under a lease that was taken over changes nothing and is reported stale.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("m"))
		old := p.awaitOne(brief, "m")
		current := p.awaitOne(brief, "m")
		for _, action := range actions {
			p.settleStale(outcome(old, action))
		}
		sameSet(p, "the leases that Renew called stale", p.renew(brief, current))
		outlast()
		same(p, "Counts after the stale outcomes", p.takeOne(billing, "m").Counts, store.Counts{Lapses: 2})
	}},

	{"WholeLeaseMustMatch", "A lease is current only if its consumer, Seq and token all match. Stale outcomes do not hinder the others.", func(p *probe) {
		p.subscribe(billing)
		p.subscribe(email)
		p.put(msg("a"), msg("b"))
		ds := p.take(billing, "a", "b")
		unclaimed := p.put(msg("c")).Placements[0].Seq
		l := ds[0].Lease
		wrong := []store.Lease{
			{Consumer: email, Seq: l.Seq, Token: l.Token},
			{Consumer: "stranger", Seq: l.Seq, Token: l.Token},
			{Consumer: billing, Seq: unclaimed, Token: l.Token},
			{Consumer: billing, Seq: l.Seq + 1<<32, Token: l.Token},
			{Consumer: billing, Seq: l.Seq, Token: l.Token + 1<<32},
		}
		outcomes := each(wrong, func(l store.Lease) store.Outcome { return store.Outcome{Lease: l, Action: store.Complete} })
		sameSet(p, "the leases that Settle called stale", p.trySettle(append(outcomes, outcome(ds[1], store.Release))...), wrong...)
		sameSet(p, "the leases that Renew called stale", call(p, p.store.Renew, store.RenewRequest{Leases: wrong, Duration: long}).Stale, wrong...)
		p.complete(ds[0])
		p.take(billing, "b", "c")
		p.take(email, "a", "b", "c")
	}},

	{"OldAndNewLeaseTogether", "When one request has an old and a current lease of a delivery, only the current one counts.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("m"))
		old := p.awaitOne(brief, "m")
		current := p.awaitOne(long, "m")
		sameSet(p, "the leases that Renew called stale", p.renew(long, current, old), old.Lease)
		sameSet(p, "the leases that Settle called stale", p.trySettle(outcome(old, store.Complete), outcome(current, store.Release)), old.Lease)
		p.take(billing, "m")
	}},

	{"EndsTheLease", "Every action but Keep ends the lease, so any further outcome under it is stale and changes nothing.", func(p *probe) {
		p.subscribe(billing)
		msgs := batch("m", 4)
		p.put(msgs...)
		ds := p.take(billing, ids(msgs)...)
		for i, action := range actions[:4] {
			p.settleAs(action, ds[i])
		}
		for _, action := range actions {
			p.settleStale(each(ds, func(d store.Delivery) store.Outcome { return outcome(d, action) })...)
		}
		same(p, "the Counts of the released delivery", p.takeOne(billing, msgs[3].ID).Counts, store.Counts{Attempts: 1})
	}},

	{"PartOfALargeInsert", "Each outcome applies to its own delivery alone, whatever was inserted or claimed with it.", func(p *probe) {
		p.subscribe(billing)
		msgs := batch("m", large)
		p.put(msgs...)
		var first, second []store.Outcome
		var back []string
		var counts []store.Counts
		completed := 0
		for i, d := range p.await(brief, billing, ids(msgs)...) {
			o := outcome(d, actions[i%7%5])
			o.Counts.Attempts = i
			switch {
			case i%7 == 6: // never settled
				o = store.Outcome{Action: store.Keep, Counts: d.Counts}
			case i%2 == 0:
				first = append(first, o)
			default:
				second = append(second, o)
			}
			switch o.Action {
			case store.Complete:
				completed++
			case store.Keep:
				o.Counts.Lapses++
				fallthrough
			case store.Release:
				back, counts = append(back, d.Message.ID), append(counts, o.Counts)
			}
		}
		p.settle(first...)
		p.settle(second...)
		p.purge(completed)
		for i, d := range p.take(billing, back...) {
			same(p, "the Counts of "+back[i], d.Counts, counts[i])
		}
	}},

	{"SiblingsAtOnce", "Overlapping calls that settle different deliveries of one claim all take effect.", func(p *probe) {
		p.subscribe(billing)
		msgs := batch("m", large)
		p.put(msgs...)
		ds := p.take(billing, ids(msgs)...)
		const rivals = 6
		p.together(rivals, func(i int) {
			var own []store.Delivery
			for j := i; j < large; j += rivals {
				own = append(own, ds[j])
			}
			p.complete(own[:10]...)
			sameSet(p, "the leases that Renew called stale", p.renew(long, own[10:]...))
			p.complete(own[10:]...)
		})
		p.purge(large)
	}},

	{"RacesATakeover", "When an outcome races the takeover of its lapsed lease, exactly one of them wins.", func(p *probe) {
		p.subscribe(billing)
		for round := range 4 {
			msgs := batch(fmt.Sprintf("r%d-", round), 20)
			p.put(msgs...)
			old := p.await(brief, billing, ids(msgs)...)
			outlast()
			var stale []store.Lease
			var taken []store.Delivery
			p.together(2, func(i int) {
				if i == round%2 {
					taken = p.drain(upTo(7, billing))
				} else {
					stale = p.trySettle(each(old, func(d store.Delivery) store.Outcome { return outcome(d, store.Complete) })...)
				}
			})
			seq := func(l store.Lease) int64 { return l.Seq }
			sameSet(p, "the Seqs whose outcome was stale, against those taken over", each(stale, seq), each(leases(taken...), seq)...)
			p.complete(taken...)
		}
	}},
}
