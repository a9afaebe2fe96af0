package storetest

import (
	"cmp"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var deadLetterRules = []rule{
	{"Describes", "DeadLetters lists dead letters and nothing else, each with its last error and time of death.", func(p *probe) {
		need(p, p.caps.Admin)
		p.subscribe(billing)
		p.put(keyed("dead", "k"), msg("failed"), msg("leased"))
		ds := p.take(billing, "dead", "failed", "leased")
		p.settle(because(failFor(ds[0], brief), "an earlier error"), outcome(ds[1], store.Fail))
		p.settle(because(outcome(p.awaitOne(long, "dead"), store.Bury), longestError))

		letters := p.deadLetters(store.DeadFilter{}, 10)
		same(p, "the number of dead letters", len(letters), 1)
		died := letters[0].Failure.At
		p.about("the time of death", died, 0)
		same(p, "the dead letter", letters[0], store.DeadLetter{
			Ref: refs(ds[0])[0], ID: "dead", Type: placed, Key: "k", Attempts: 2, Failure: store.Failure{At: died, Error: longestError},
		})
		same(p, "the number matched by an earlier error", len(p.deadLetters(store.DeadFilter{ErrorContains: "earlier"}, 10)), 0)
	}},

	{"Pages", "DeadLetters pages by rising Seq with none missed or repeated, also when a page ends inside a message or its last entry is gone.", func(p *probe) {
		a := need(p, p.caps.Admin)
		consumers := []string{"name", "Name", "a", "z"}
		for _, name := range consumers {
			p.subscribe(name)
		}
		msgs := batch("m", 4)
		p.put(msgs...)
		var dead []store.Delivery
		for _, name := range consumers {
			dead = append(dead, p.take(name, ids(msgs)...)...)
		}
		slices.Reverse(dead)
		p.settleAs(store.Bury, dead...)

		ref := func(l store.DeadLetter) store.DeliveryRef { return l.Ref }
		all := each(p.deadLetters(store.DeadFilter{}, 100), ref)
		sameSet(p, "the dead letters", all, refs(dead...)...)
		p.require(slices.IsSortedFunc(all, func(a, b store.DeliveryRef) int { return cmp.Compare(a.Seq, b.Seq) }), "the Seqs do not rise: %v", all)
		sameList(p, "the dead letters in pages of 3", each(p.deadLetters(store.DeadFilter{}, 3), ref), all...)

		call(p, a.Discard, all[5:6])
		sameList(p, "the page after a discarded letter", each(call(p, a.DeadLetters, store.DeadLettersRequest{After: all[5], Limit: 3}), ref), all[6:9]...)
	}},

	{"Filters", "Every field of a filter must match. ErrorContains is literal and keeps its case, Since is inclusive and Until exclusive.", func(p *probe) {
		a := need(p, p.caps.Admin)
		p.subscribe(billing)
		p.subscribe(email, shipped)
		p.put(msg("a"), msg("A"), typed("b", shipped))
		ds := append(p.take(billing, "a", "A", "b"), p.takeOne(email, "b"))
		for i, cause := range []string{`100% full`, `no such_file 'C:\tmp'`, `Timeout`, `timeout: such-file`} {
			p.settle(because(outcome(ds[i], store.Bury), cause))
			outlast()
		}
		second := p.deadLetters(store.DeadFilter{}, 10)[1].Failure.At

		for _, c := range []struct {
			filter  store.DeadFilter
			matches []store.Delivery
		}{
			{store.DeadFilter{ID: "a"}, ds[:1]},
			{store.DeadFilter{ID: "b"}, ds[2:]},
			{store.DeadFilter{Consumer: email}, ds[3:]},
			{store.DeadFilter{Consumer: "Email"}, nil},
			{store.DeadFilter{Type: placed}, ds[:2]},
			{store.DeadFilter{Type: shipped, Consumer: billing}, ds[2:3]},
			{store.DeadFilter{ErrorContains: "%"}, ds[:1]},
			{store.DeadFilter{ErrorContains: "such_file"}, ds[1:2]},
			{store.DeadFilter{ErrorContains: `'C:\t`}, ds[1:2]},
			{store.DeadFilter{ErrorContains: "timeout"}, ds[3:]},
			{store.DeadFilter{ErrorContains: "imeout", ID: "a"}, nil},
			{store.DeadFilter{Since: second}, ds[1:]},
			{store.DeadFilter{Until: second}, ds[:1]},
			{store.DeadFilter{Since: firstTime, Until: lastTime}, ds},
		} {
			got := each(p.deadLetters(c.filter, 10), func(l store.DeadLetter) store.DeliveryRef { return l.Ref })
			sameSet(p, fmt.Sprintf("the letters that match %+v", c.filter), got, refs(c.matches...)...)
			groups := call(p, a.DeadGroups, store.DeadGroupsRequest{Filter: c.filter, Limit: 10})
			same(p, fmt.Sprintf("the number of groups that match %+v", c.filter), len(groups), len(c.matches))
			p.countsDead(c.filter, len(c.matches))
		}
	}},

	{"Groups", "DeadGroups counts by consumer, type and last error, largest first, with the first and last time of death.", func(p *probe) {
		a := need(p, p.caps.Admin)
		p.subscribe(billing)
		p.subscribe(email, shipped)
		for i, g := range []struct {
			typ, cause string
			n          int
		}{{placed, "Timeout", 1}, {placed, "timeout", 3}, {shipped, "timeout", 4}, {placed, "timeout", 2}} {
			msgs := each(ids(batch(fmt.Sprint(i, "-"), g.n)), func(id string) store.Message { return typed(id, g.typ) })
			p.put(msgs...)
			p.settle(each(p.take(billing, ids(msgs)...), func(d store.Delivery) store.Outcome { return because(outcome(d, store.Bury), g.cause) })...)
			outlast()
		}
		for _, d := range p.drain(want(email))[:2] {
			p.settle(because(outcome(d, store.Bury), "timeout"))
		}

		groups := call(p, a.DeadGroups, store.DeadGroupsRequest{Limit: 10})
		describe := func(g store.DeadGroup) string { return fmt.Sprint(g.Count, " ", g.Consumer, " ", g.Type, " ", g.Error) }
		expected := []string{
			"5 billing shop.OrderPlaced timeout", "4 billing shop.OrderShipped timeout",
			"2 email shop.OrderShipped timeout", "1 billing shop.OrderPlaced Timeout",
		}
		sameList(p, "the groups", each(groups, describe), expected...)
		sameList(p, "the largest two", each(call(p, a.DeadGroups, store.DeadGroupsRequest{Limit: 2}), describe), expected[:2]...)
		letters := p.deadLetters(store.DeadFilter{Type: placed, ErrorContains: "timeout"}, 10)
		deaths := each(letters, func(l store.DeadLetter) time.Time { return l.Failure.At })
		p.sameTime("First", groups[0].First, slices.MinFunc(deaths, time.Time.Compare))
		p.sameTime("Last", groups[0].Last, slices.MaxFunc(deaths, time.Time.Compare))
	}},

	{"Replay", "Replay makes that consumer's dead letter due again, with Failures and Lapses at zero and its attempts and errors kept.", func(p *probe) {
		a := need(p, p.caps.Admin)
		d := p.buryTwice()
		same(p, "the number replayed", call(p, a.Replay, refs(d)), 1)
		same(p, "the number replayed by a repeat", call(p, a.Replay, refs(d)), 0)
		got := p.deliveryStatus("m")
		same(p, "the State", got.State, store.Pending)
		sameList(p, "Errors", errorTexts(got), "it broke")
		p.settleStale(outcome(d, store.Complete))

		again := p.takeOne(billing, "m")
		p.intact(again.Message, rich("m"))
		same(p, "Seq", again.Lease.Seq, d.Lease.Seq)
		same(p, "Counts", again.Counts, store.Counts{Attempts: 9})
		p.nothingFor(email)
		same(p, "the number of dead letters left", len(p.deadLetters(store.DeadFilter{}, 10)), 1)
	}},

	{"Discard", "Discard ends that consumer's dead letter as Discarded, which is finished.", func(p *probe) {
		a := need(p, p.caps.Admin)
		d := p.buryTwice()
		same(p, "the number discarded", call(p, a.Discard, refs(d)), 1)
		same(p, "the number discarded by a repeat", call(p, a.Discard, refs(d)), 0)
		same(p, "the number replayed after that", call(p, a.Replay, refs(d)), 0)
		same(p, "the State", p.deliveryStatus("m").State, store.Discarded)
		p.nothingFor(billing)
		p.purge(0)
		call(p, a.Discard, []store.DeliveryRef{{Seq: d.Lease.Seq, Consumer: email}})
		p.purge(1)
	}},

	{"OnlyTheDead", "Replay and Discard skip a ref that is not a dead letter.", func(p *probe) {
		a := need(p, p.caps.Admin)
		p.subscribe(billing)
		p.put(msg("leased"), msg("failed"), msg("completed"), msg("released"))
		ds := p.take(billing, "leased", "failed", "completed", "released")
		p.settle(outcome(ds[1], store.Fail), outcome(ds[2], store.Complete), outcome(ds[3], store.Release))
		living := append(refs(ds...), store.DeliveryRef{Seq: 1 << 40, Consumer: billing}, store.DeliveryRef{Seq: ds[0].Lease.Seq, Consumer: "stranger"})
		same(p, "the number replayed", call(p, a.Replay, living), 0)
		same(p, "the number discarded", call(p, a.Discard, living), 0)
		p.take(billing, "released")
		p.complete(ds[0])
	}},

	{"ReplayRacesDiscard", "Each dead letter is either replayed or discarded, once.", func(p *probe) {
		a := need(p, p.caps.Admin)
		p.subscribe(billing)
		p.put(batch("m", 40)...)
		dead := p.drain(want(billing))
		p.settleAs(store.Bury, dead...)
		var replayed, discarded atomic.Int64
		for some := range slices.Chunk(refs(dead...), 10) {
			p.together(4, func(i int) {
				if i%2 == 0 {
					replayed.Add(int64(call(p, a.Replay, some)))
				} else {
					discarded.Add(int64(call(p, a.Discard, some)))
				}
			})
		}
		same(p, "the number replayed or discarded", int(replayed.Load()+discarded.Load()), len(dead))
		same(p, "the number claimable", len(p.drain(want(billing))), int(replayed.Load()))
	}},
}

// deadLetters gathers all pages.
func (p *probe) deadLetters(filter store.DeadFilter, limit int) []store.DeadLetter {
	p.t.Helper()
	return pages(p, limit, func(last store.DeadLetter) []store.DeadLetter {
		return call(p, p.caps.Admin.DeadLetters, store.DeadLettersRequest{Filter: filter, After: last.Ref, Limit: limit})
	})
}

// buryTwice makes message "m" a dead letter of billing and of email, and returns
// billing's delivery.
func (p *probe) buryTwice() store.Delivery {
	p.t.Helper()
	p.subscribe(billing)
	p.subscribe(email)
	p.put(rich("m"))
	d := p.takeOne(billing, "m")
	o := outcome(d, store.Bury)
	o.Counts = store.Counts{Attempts: 9, Failures: 4, Lapses: 2}
	p.settle(o, outcome(p.takeOne(email, "m"), store.Bury))
	return d
}
