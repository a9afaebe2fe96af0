package storetest

import (
	"math"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var expiryRules = needing(func(p *probe) { need(p, p.caps.Expiry); p.subscribe(billing) }, []rule{
	{"KeepsTheTTL", "A store keeps a TTL, sets DueAt to the time of the insert whatever it is given, and reports the time that is left.", func(p *probe) {
		msgs := []store.Message{withTTL(rich("hour"), long+time.Microsecond), withTTL(msg("centuries"), longestTTL), msg("for ever")}
		for i := range msgs {
			msgs[i].DueAt = firstTime
		}
		p.put(msgs...)
		ds := p.take(billing, ids(msgs)...)
		for i, d := range ds[:2] {
			p.intact(d.Message, msgs[i])
			p.about("the DueAt of "+d.Message.ID, d.Message.DueAt, 0)
			p.roughly("the ExpiresIn of "+d.Message.ID, d.ExpiresIn, msgs[i].TTL)
		}
		p.sameTime("the DueAt of a message without a TTL", ds[2].Message.DueAt, time.Time{})
		same(p, "the ExpiresIn of a message without a TTL", ds[2].ExpiresIn, 0)
		if p.caps.Admin != nil {
			found := p.findOne("hour").Message
			p.intact(found, msgs[0])
			p.sameTime("the DueAt that Find shows", found.DueAt, ds[0].Message.DueAt)
		}
	}},

	{"EndsAtTheClaim", "Claim returns no expired delivery. It ends each as Expired, which is finished, and counts it once.", func(p *probe) {
		msgs := batch("m", large)
		var live []string
		for i := range msgs {
			if msgs[i] = fleeting(msgs[i]); i%50 == 49 {
				msgs[i].TTL = long * time.Duration(i/50)
				live = append(live, msgs[i].ID)
			}
		}
		p.putAndOutlast(msgs...)
		p.takeWant(upTo(2, billing), live...)
		p.nothingFor(billing)
		p.haveExpired(large - len(live))
		p.shownAs(store.Expired, msgs[0].ID, msgs[large-2].ID)
		if p.caps.Admin != nil {
			same(p, "the counts", tallyOf(p.consumers()[billing]), tally{Processing: int64(len(live))})
		}
		p.purge(large - len(live))
	}},

	{"EachConsumerApart", "A claim ends only deliveries of the consumers and types that it wants.", func(p *probe) {
		p.subscribe(email)
		p.putAndOutlast(fleeting(msg("a")), fleeting(typed("b", shipped)))
		p.takeWant(want(billing, placed))
		p.haveExpired(1)
		p.nothingFor(email)
		p.haveExpired(3)
		p.nothingFor(billing)
		p.haveExpired(4)
		p.purge(2)
	}},

	{"CountedOnce", "Overlapping claims end and count each expired delivery once.", func(p *probe) {
		p.putAndOutlast(each(batch("m", large), fleeting)...)
		p.together(4, func(int) { p.nothingFor(billing) })
		p.nothingFor(billing)
		p.haveExpired(large)
	}},

	{"RetriesDoNotRestartIt", "A failure or a release changes neither DueAt nor the moment of expiry.", func(p *probe) {
		p.put(withTTL(msg("m"), long))
		d := p.takeOne(billing, "m")
		for _, end := range []func(){func() { p.settle(failFor(d, brief)) }, func() { p.settleAs(store.Release, d) }} {
			outlast()
			end()
			again := p.awaitOne(long, "m")
			p.sameTime("DueAt", again.Message.DueAt, d.Message.DueAt)
			p.require(again.ExpiresIn > 0 && again.ExpiresIn <= d.ExpiresIn-4*brief, "ExpiresIn went from %v to %v in %v or more", d.ExpiresIn, again.ExpiresIn, 5*brief)
			d = again
		}
	}},

	{"WhileLeased", "Expiry ends no lease. A delivery that comes back after it, by a failure, a release or a lapse, is ended by the next claim.", func(p *probe) {
		ds := p.leasedPastExpiry(msg("completed"), msg("failed"), msg("released"), msg("lapsed"))
		p.nothingFor(billing)
		p.haveExpired(0)
		sameSet(p, "the leases that Renew called stale", p.renew(brief, ds...))
		p.settle(outcome(ds[0], store.Complete), failFor(ds[1], brief), outcome(ds[2], store.Release))
		outlast()
		p.nothingFor(billing)
		p.haveExpired(3)
		p.settleStale(outcome(ds[3], store.Complete))
		p.shownAs(store.Completed, "completed")
		p.shownAs(store.Expired, "failed", "released", "lapsed")
		p.purge(4)
	}},

	{"Expire", "The Expire action finishes a delivery as Expired, with its counts and its error if it has one. It is fenced like any other.", func(p *probe) {
		p.put(withTTL(msg("silent"), long), withTTL(msg("failing"), long))
		old := p.await(brief, billing, "silent", "failing")
		ds := p.await(long, billing, "silent", "failing")
		p.settleStale(outcome(old[0], store.Expire))
		p.settle(outcome(ds[0], store.Expire), because(outcome(ds[1], store.Expire), "too slow"))
		p.settleStale(outcome(ds[0], store.Expire), outcome(ds[1], store.Release))
		p.nothingFor(billing)
		p.haveExpired(0)
		p.shownAs(store.Expired, "silent", "failing")
		if p.caps.Admin != nil {
			sameList(p, "the errors of an Expire without one", errorTexts(p.deliveryStatus("silent")))
			sameList(p, "the errors of an Expire with one", errorTexts(p.deliveryStatus("failing")), "too slow")
			same(p, "Attempts", p.deliveryStatus("failing").Attempts, 1)
		}
		p.purge(2)
	}},

	{"MovesTheLineOn", "A delivery that expires frees its key, whether a claim or an outcome ends it.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		p.putAndOutlast(append(each(keyedBatch("k", 5), fleeting), withTTL(keyed("slow", "k"), long), fleeting(keyed("behind", "k")), keyed("last", "k"))...)
		p.settleAs(store.Expire, p.takeOne(billing, "slow"))
		p.run("last")
		p.haveExpired(6)
		p.purge(8)
	}},

	{"LastValue", "Under LatestOnly a key's last value expires too, and the key can be used again.", func(p *probe) {
		p.subscribeIn(store.LatestOnly)
		p.putAndOutlast(keyed("older", "k"), fleeting(keyed("last", "k")))
		p.nothingFor(billing)
		p.shownAs(store.Superseded, "older")
		p.shownAs(store.Expired, "last")
		p.put(keyed("next", "k"))
		p.run("next")
	}},

	{"DeadLetters", "A dead letter does not expire. Once replayed, that delivery never does, though another consumer's still can.", func(p *probe) {
		a := need(p, p.caps.Admin)
		p.subscribe(email)
		d := p.leasedPastExpiry(msg("m"))[0]
		p.settleAs(store.Bury, d)
		p.nothingFor(billing)
		p.shownAs(store.DeadLettered, "m")
		same(p, "the number replayed", call(p, a.Replay, refs(d)), 1)
		p.settle(failFor(p.takeOne(billing, "m"), brief))
		same(p, "ExpiresIn after a replay and a failure", p.awaitOne(long, "m").ExpiresIn, 0)
		p.nothingFor(email)
		p.haveExpired(1)
	}},

	{"TakesNoToken", "An expired delivery takes no token and no place of a limit.", func(p *probe) {
		one := store.Limit{Concurrency: 1, PerSecond: hourly, Burst: 1}
		for name, share := range map[string]store.Share{"whole": {Consumer: one}, "apart": {Fair: true, Tenant: one}} {
			p.setShares(map[string]store.Share{name: share})
			p.subscribe(name, name)
			msgs := each(batch(name, 22), func(m store.Message) store.Message { return withTenant(typed(m.ID, name), "a") })
			p.putAndOutlast(append(each(msgs[:20], fleeting), msgs[20:]...)...)
			p.takeWant(want(name, name), msgs[20].ID)
		}
		p.haveExpired(40)
	}},

	{"PassesTheProbesTurn", "An expired delivery is no probe, and a probe that ends with Expire passes its turn on.", func(p *probe) {
		p.raiseBriefly(wholly)
		p.putAndOutlast(fleeting(msg("expired")), withTTL(msg("first"), long), msg("second"))
		p.settleAs(store.Expire, p.takeProbe(wholly, "first"))
		p.takeProbe(wholly, "second")
	}},

	{"Schedules", "A schedule's DueAt is its At, and its TTL counts from then, however late it is promoted.", func(p *probe) {
		s, at := need(p, p.caps.Scheduler), fromNow(-long)
		p.schedule(s, fleeting(msg("live")), lastTime)
		p.schedule(s, withTTL(msg("live"), 2*long), at)
		p.schedule(s, msg("for ever"), at)
		p.schedule(s, withTTL(msg("too late"), midway), at)
		p.schedule(s, withTTL(msg("ancient"), longestTTL), firstTime)
		p.schedule(s, fleeting(msg("ahead")), lastTime)
		p.promote(4)
		ds := p.take(billing, "live", "for ever")
		p.haveExpired(2)
		for _, d := range ds {
			p.sameTime("the DueAt of "+d.Message.ID, d.Message.DueAt, at)
		}
		p.roughly("the ExpiresIn of a TTL of two hours, one hour after At,", ds[0].ExpiresIn, long)
		same(p, "the ExpiresIn of a schedule without a TTL", ds[1].ExpiresIn, 0)
		p.cancels(s, "ahead", true)
	}},

	{"Fire", "An occurrence's DueAt is its Due, and its TTL counts from then.", func(p *probe) {
		due := p.occurrences("tick", 3)
		p.fire("tick", due[0], fleeting(msg("too late")), true)
		p.fire("tick", due[1], withTTL(msg("live"), long), true)
		p.fire("tick", due[2], msg("for ever"), true)
		ds := p.take(billing, "live", "for ever")
		for i, d := range ds {
			p.sameTime("the DueAt of "+d.Message.ID, d.Message.DueAt, due[i+1])
		}
		p.roughly("ExpiresIn", ds[0].ExpiresIn, long)
		p.haveExpired(1)
	}},

	{"InsertLeased", "InsertLeased keeps a TTL as Insert does.", func(p *probe) {
		_, held := p.insertLeased(long, []store.Message{fleeting(msg("expired")), withTTL(msg("live"), long)}, offerAll(billing, 2))
		p.settleAs(store.Release, held...)
		outlast()
		p.roughly("ExpiresIn", p.takeOne(billing, "live").ExpiresIn, long)
	}},

	{"Transaction", "In a transaction a TTL counts from the insert, and not from the transaction's start.", func(p *probe) {
		tx := p.begin()
		tx.insert(withTTL(msg("early"), long), fleeting(msg("expired")))
		outlast()
		tx.insert(withTTL(msg("late"), long))
		tx.commit()
		outlast()
		ds := p.take(billing, "early", "late")
		apart := ds[1].Message.DueAt.Sub(ds[0].Message.DueAt)
		p.require(apart >= 4*brief, "two inserts %v or more apart have DueAts %v apart", 5*brief, apart)
		p.haveExpired(1)
	}},
})

// longestTTL is the longest duration in whole microseconds.
const longestTTL = math.MaxInt64 / time.Microsecond * time.Microsecond

func withTTL(m store.Message, ttl time.Duration) store.Message {
	m.TTL = ttl
	return m
}

// fleeting gives a message the shortest TTL.
func fleeting(m store.Message) store.Message { return withTTL(m, time.Microsecond) }

// putAndOutlast returns when the fleeting ones among the messages have expired.
func (p *probe) putAndOutlast(msgs ...store.Message) {
	p.t.Helper()
	p.put(msgs...)
	outlast()
}

func (p *probe) countExpired(res store.ClaimResult, wanted []string) {
	p.t.Helper()
	for consumer, n := range res.Expired {
		p.require(slices.Contains(wanted, consumer), "Expired has %q, which was not asked for", consumer)
		p.expired.Add(int64(n))
	}
}

// haveExpired requires that the case's claims have ended n deliveries so far.
func (p *probe) haveExpired(n int) {
	p.t.Helper()
	same(p, "the sum of Expired over all claims", int(p.expired.Load()), n)
}

// leasedPastExpiry has billing lease the messages before they expire, and returns after
// they have. It comes first in a case. If the machine was too slow for the TTL, it clears
// the store and tries a longer one.
func (p *probe) leasedPastExpiry(msgs ...store.Message) []store.Delivery {
	p.t.Helper()
	for ttl := grace; ; ttl *= 2 {
		start := time.Now()
		p.put(each(msgs, func(m store.Message) store.Message { return withTTL(m, ttl) })...)
		ds := p.drain(want(billing))
		p.require(len(ds) == len(msgs) || time.Since(start) >= ttl-brief, "only %s could be claimed before a TTL of %v was over", show(deliveredIDs(ds)), ttl)
		time.Sleep(ttl + brief)
		if len(ds) == len(msgs) {
			p.expired.Store(0)
			return each(msgs, func(m store.Message) store.Delivery { return ds[slices.Index(deliveredIDs(ds), m.ID)] })
		}
		p.complete(ds...)
		p.nothingFor(email)
		p.purge(len(msgs))
	}
}
