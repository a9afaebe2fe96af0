package storetest

import (
	"math"
	"sync/atomic"

	"github.com/msgflux-go/msgflux/store"
)

var purgeRules = []rule{
	{"FreesTheID", "Purge removes a finished message with all that is recorded about it, so that its id starts afresh.", func(p *probe) {
		p.purge(0)
		p.subscribe(billing)
		p.put(msg("m"))
		p.settle(failFor(p.takeOne(billing, "m"), brief))
		old := p.awaitOne(long, "m")
		p.complete(old)
		p.purge(1)
		p.purge(0)

		p.put(rich("m"))
		d := p.takeOne(billing, "m")
		p.intact(d.Message, rich("m"))
		same(p, "Counts", d.Counts, store.Counts{})
		p.settleStale(outcome(old, store.Complete))
	}},

	{"KeepsTheYoung", "Purge keeps a message until OlderThan has passed since it was inserted, whatever its PublishedAt says.", func(p *probe) {
		p.subscribe(billing)
		old, future := msg("old"), msg("future")
		old.PublishedAt, future.PublishedAt = firstTime, lastTime
		p.put(old, future)
		p.complete(p.take(billing, "old", "future")...)
		same(p, "the number removed as an hour old", p.purgePass(long, 10), 0)
		same(p, "the number removed as centuries old", p.purgePass(math.MaxInt64, 10), 0)
		p.stillHeld("old", "future")
		p.purge(2)
	}},

	{"KeepsUnfinished", "Purge never removes a message while any consumer's delivery of it is waiting or leased.", func(p *probe) {
		p.subscribe(billing)
		p.subscribe(email)
		all := []string{"leased", "failed", "released", "done"}
		p.put(each(all, msg)...)
		ds := p.take(billing, all...)
		p.settle(outcome(ds[1], store.Fail), outcome(ds[3], store.Complete))
		p.put(msg("lapsed"))
		p.awaitOne(brief, "lapsed")
		p.settleAs(store.Release, ds[2])
		p.put(msg("new"))
		all = append(all, "lapsed", "new")
		p.purge(0)

		p.complete(p.take(email, all...)...)
		p.purge(1)
		p.stillHeld(without(all, []string{"done"})...)
		p.complete(append(p.take(billing, "released", "lapsed", "new"), ds[0])...)
		p.purge(4)
	}},

	{"KeepsDeadLetters", "Purge never removes a dead letter.", func(p *probe) {
		p.subscribe(billing)
		p.subscribe(email)
		p.put(msg("dead"))
		p.settleAs(store.Bury, p.takeOne(billing, "dead"))
		p.complete(p.takeOne(email, "dead"))
		p.purge(0)
		p.stillHeld("dead")
	}},

	{"GetsPastWhatStays", "A pass removes every finished message, at most Limit in a call, however many older ones have to stay.", func(p *probe) {
		p.subscribe(billing)
		msgs := batch("m", large)
		p.put(msgs...)
		ds := p.take(billing, ids(msgs)...)
		p.complete(ds[80:130]...)
		p.complete(ds[large-1])
		outlast()
		same(p, "the number removed by a pass", p.purgePass(brief, 7), 51)
		p.complete(ds[:3]...)
		same(p, "the number removed by the next pass", p.purgePass(brief, 7), 3)
		p.stillHeld(append(ids(msgs[3:80]), ids(msgs[130:large-1])...)...)
	}},

	{"Concurrent", "Overlapping purges remove and count each message once.", func(p *probe) {
		p.subscribe(billing)
		p.put(batch("m", large)...)
		p.complete(p.drain(want(billing))...)
		outlast()
		var removed atomic.Int64
		p.together(3, func(int) { removed.Add(int64(p.purgePass(brief, 20))) })
		same(p, "the number removed by all passes", int(removed.Load())+p.purgePass(brief, 20), large)
	}},
}
