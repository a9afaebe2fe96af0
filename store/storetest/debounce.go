package storetest

import (
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var (
	endless = store.Debounce{Quiet: midway, MaxWait: long} // no key goes quiet within a case
	patient = store.Debounce{Quiet: grace, MaxWait: long}  // only the quiet period ends a wait
	hurried = store.Debounce{Quiet: grace, MaxWait: grace} // a wait ends as long after its first message
)

var debounceRules = needing(func(p *probe) { need(p, p.caps.Debouncer); p.subscribeIn(store.LatestOnly) }, []rule{
	{"Waits", "A delivery with a key waits for its quiet period, which Gate.Next reports. One without a key, and other consumers, do not.", func(p *probe) {
		p.setDebounces(map[string]store.Debounce{billing: endless, "not subscribed": endless})
		p.setOrders(map[string]store.Order{email: store.LatestOnly})
		p.subscribe(email)
		same(p, "the number of Gates with nothing waiting", len(p.gates()), 1)
		p.put(keyed("k1", "k"), keyed("k2", "k"), msg("no key"))
		p.complete(p.takeOne(billing, "no key"))
		p.keptBack(endless.Quiet)
		p.take(email, "k2", "no key")
		if p.caps.Admin != nil {
			c := p.consumers()[billing]
			same(p, "Debounce", c.Debounce, endless)
			same(p, "OldestDue", c.OldestDue, 0)
			p.require(c.Pending+c.Blocked > 0 && c.Failed == 0, "the counts are %+v, want it pending or blocked", tallyOf(c))
			state := p.deliveryStatus("k2").State
			p.require(state == store.Pending || state == store.Blocked, "the State is %q, want pending or blocked", state)
		}
	}},

	{"QuietAfterTheLatest", "Each message of a key starts the quiet period again, and the last value runs when that is over.", func(p *probe) {
		p.setDebounce(patient)
		sent := map[string]time.Time{}
		last := ""
		collect := func() bool {
			for _, d := range p.drain(want(billing)) {
				p.notWithin(patient.Quiet, sent[d.Message.ID], d)
				p.complete(d)
				last = d.Message.ID
			}
			return last == "k5"
		}
		for i := range 6 {
			id := fmt.Sprint("k", i)
			sent[id] = time.Now()
			p.put(keyed(id, "k"))
			if i%2 == 0 {
				collect()
			}
			outlast()
		}
		p.eventually("the last value to run", collect)
		p.purge(6)
	}},

	{"KeysApart", "A message of one key does not put off another key.", func(p *probe) {
		p.setDebounce(patient)
		p.put(keyed("quiet", "a"))
		time.Sleep(patient.Quiet + brief)
		p.put(keyed("busy", "b"))
		sameSet(p, "what could be claimed, apart from the busy key,", without(deliveredIDs(p.drain(want(billing))), []string{"busy"}), "quiet")
	}},

	{"MaxWait", "A key is due MaxWait after its earliest message that has not been leased, however new its latest is.", func(p *probe) {
		p.setDebounce(hurried)
		p.put(keyed("k1", "k"))
		time.Sleep(hurried.MaxWait + brief)
		p.put(keyed("k2", "k"))
		p.put(keyed("k3", "k"))
		running := p.takeOne(billing, "k3")

		// Behind a running delivery, claims in between can replace one message after another.
		for _, id := range []string{"k4", "k5", "k6"} {
			if id == "k6" {
				time.Sleep(hurried.MaxWait + brief)
			}
			p.put(keyed(id, "k"))
			p.nothingFor(billing)
		}
		p.complete(running)
		p.run("k6")
	}},

	{"StartsAfresh", "A delivery that has been leased does not count as the earliest, whatever became of it. The next one waits in full, and no longer.", func(p *probe) {
		p.setDebounce(hurried)
		p.put(keyed("first", "k"))
		d := p.awaitOne(long, "first")
		for _, action := range []store.Action{store.Complete, store.Fail, store.Bury} {
			p.settleAs(action, d)
			start, id := time.Now(), fmt.Sprint("after action ", action)
			p.put(keyed(id, "k"))
			d = p.awaitOne(long, id)
			p.notWithin(hurried.Quiet, start, d)
		}
	}},

	{"BehindARunningOne", "A message that arrives while its key is running waits for its own quiet period too.", func(p *probe) {
		p.put(keyed("running", "k"))
		d := p.takeOne(billing, "running")
		p.setDebounce(endless)
		p.put(keyed("next", "k"))
		p.complete(d)
		p.keptBack(endless.Quiet)
	}},

	{"OnlyTheFirstLease", "A delivery that has been leased does not wait again after a release, a failure, a lapse or a replay.", func(p *probe) {
		all := []string{"released", "failed", "lapsed", "dead"}
		ds := p.leaseApart(all...)
		p.setDebounce(endless)
		p.settle(outcome(ds[0], store.Release), failFor(ds[1], brief), outcome(ds[3], store.Bury))
		p.renew(brief, ds[2])
		outlast()
		p.take(billing, all[:3]...)
		if a := p.caps.Admin; a != nil {
			call(p, a.Replay, refs(ds[3]))
			p.take(billing, "dead")
		}
	}},

	{"EachTypeRuns", "The latest message of each of a key's types runs, one at a time and by Seq.", func(p *probe) {
		p.setDebounce(patient)
		p.put(keyed("placed 1", "k"), withKey(typed("shipped", shipped), "k"), keyed("placed 2", "k"))
		p.complete(p.awaitOne(long, "shipped"))
		p.complete(p.awaitOne(long, "placed 2"))
		p.purge(3)
	}},

	{"Replaced", "SetDebounces replaces the debounce of the consumers that it names, and the zero Debounce removes it.", func(p *probe) {
		p.setDebounce(endless)
		p.setDebounce(patient)
		p.setDebounces(map[string]store.Debounce{email: endless})
		start := time.Now()
		p.put(keyed("a", "a"))
		p.notWithin(patient.Quiet, start, p.awaitOne(long, "a"))
		p.setDebounce(endless)
		p.setDebounce(store.Debounce{})
		p.put(keyed("b", "b"))
		p.take(billing, "b")
		same(p, "the number of Gates", len(p.gates()), 0)
	}},

	{"ApartFromTheOrder", "A debounce applies only under LatestOnly, and no change of order removes it.", func(p *probe) {
		p.setDebounce(endless)
		for _, order := range []store.Order{store.Ordered, store.Unordered} {
			id := fmt.Sprint("under order ", order)
			p.subscribeIn(order)
			p.put(keyed(id, id))
			p.run(id)
		}
		p.subscribeIn(store.LatestOnly)
		if p.caps.Fleet != nil {
			p.declareOrder(store.LatestOnly)
		}
		p.put(keyed("waits", "k"))
		p.keptBack(endless.Quiet)
	}},

	{"EveryWayIn", "A message waits whether it was promoted, fired, offered or inserted in a transaction. A schedule's wait counts from its promotion.", func(p *probe) {
		p.setDebounce(endless)
		p.put(keyed("inserted", "a"))
		if s := p.caps.Scheduler; s != nil {
			p.schedule(s, keyed("promoted", "b"), fromNow(-2*long))
			p.promote(1)
		}
		if p.caps.Periodic != nil {
			p.fire("tick", p.occurrences("tick", 1)[0], keyed("fired", "c"), true)
		}
		if p.caps.Leaser != nil {
			res, _ := p.insertLeased(long, []store.Message{keyed("offered", "d")}, offerAll(billing, 1))
			p.leased(res)
		}
		if p.caps.Transactions != nil {
			tx := p.begin()
			tx.insert(keyed("committed", "e"))
			tx.commit()
		}
		p.keptBack(endless.Quiet)
	}},

	{"Rollback", "A message that is rolled back neither replaces its key's value nor puts it off.", func(p *probe) {
		p.setDebounce(patient)
		p.put(keyed("kept", "k"))
		time.Sleep(patient.Quiet + brief)
		tx := p.begin()
		tx.insert(keyed("undone", "k"))
		tx.rollback()
		p.run("kept")
	}},

	{"WithAShare", "A delivery that waits for quiet takes no place and no token, and holds back nothing else of its tenant. It runs when its time comes.", func(p *probe) {
		p.setShare(store.Share{Fair: true, Tenant: store.Limit{Concurrency: 1, PerSecond: hourly, Burst: 1}})
		p.setDebounce(patient)
		p.put(withTenant(keyed("b1", "b"), "b"))
		p.complete(p.awaitOne(long, "b1"))
		p.setDebounce(endless)
		p.put(withTenant(keyed("waits", "a"), "a"))
		p.keptBack(endless.Quiet)
		p.put(owned("a", 1)...)
		p.take(billing, "a1")
	}},

	{"Expiry", "A message can expire while it waits for quiet, which frees its key.", func(p *probe) {
		need(p, p.caps.Expiry)
		p.setDebounce(patient)
		p.putAndOutlast(fleeting(keyed("expired", "k")))
		p.eventually("the message to expire", func() bool {
			p.nothingFor(billing)
			return p.expired.Load() == 1
		})
		p.put(keyed("next", "k"))
		p.awaitOne(long, "next")
	}},

	{"AtOnce", "While messages keep arriving, no key runs twice at once or goes back, and each key's last value runs.", func(p *probe) {
		p.setDebounce(store.Debounce{Quiet: brief, MaxWait: 3 * brief})
		p.raceKeys()
	}},
})

// setDebounce sets billing's debounce.
func (p *probe) setDebounce(d store.Debounce) {
	p.t.Helper()
	p.setDebounces(map[string]store.Debounce{billing: d})
}

func (p *probe) setDebounces(debounces map[string]store.Debounce) {
	p.t.Helper()
	p.succeeds("Debouncer.SetDebounces", func() error { return p.caps.Debouncer.SetDebounces(p.ctx, debounces) })
}

// notWithin requires that d, which has just been claimed, waited this long since start.
func (p *probe) notWithin(wait time.Duration, start time.Time, d store.Delivery) {
	p.t.Helper()
	took := time.Since(start)
	p.require(took >= wait-brief, "%q was claimed %v after its insert, want %v or more", d.Message.ID, took, wait)
}
