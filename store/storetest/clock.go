package storetest

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// wrongClocks are the errors of a process's clock. They are longer than any wait in a case.
var wrongClocks = []variant[time.Duration]{{"Behind", -5 * long, false}, {"Ahead", 5 * long, false}}

// clockRule makes a case for each wrong clock. The case's own instance has the right one.
// It calls elsewhere to act as a process with the wrong one.
func clockRule(name, what string, check func(p *probe, elsewhere func(func(q *probe)))) []rule {
	text := fmt.Sprintf("The database's clock decides %s, however wrong the clock of the calling process is.", what)
	return inEach(wrongClocks, name, text, func(p *probe, offset time.Duration) {
		p.subscribe(billing)
		check(p, func(fn func(*probe)) { p.withClock(offset, fn) })
	})
}

// withClock runs fn on another instance, for which time.Now is off by the offset and stands
// still. Package synctest does that to all the goroutines of a bubble. The database is
// outside the bubble, and keeps the true time.
func (p *probe) withClock(offset time.Duration, fn func(*probe)) {
	p.t.Helper()
	wrong := time.Now().Add(offset)
	synctest.Test(p.t, func(t *testing.T) {
		time.Sleep(time.Until(wrong))
		q := newProbe(t, p.harness, p.rule, p.harness.Another(t, p.store))
		q.tokens.Store(p.tokens.Add(1000) - 1000)
		q.perform(fn)
	})
}

var clockRules = slices.Concat(
	clockRule("Insert", "when a new delivery is due and how old its message is", func(p *probe, elsewhere func(func(*probe))) {
		elsewhere(func(q *probe) { q.put(msg("m")) })
		p.run("m")
		same(p, "the number removed as an hour old", p.purgePass(long, 10), 0)
		p.purge(1)
	}),

	clockRule("Claim", "what a claim may take and how long its leases last", func(p *probe, elsewhere func(func(*probe))) {
		p.put(msg("leased"), msg("failed"))
		p.settleAs(store.Fail, p.take(billing, "leased", "failed")[1])
		p.put(msg("long"), typed("brief", shipped))
		elsewhere(func(q *probe) {
			q.takeWant(want(billing, placed), "long")
			sameList(q, "what was claimed", deliveredIDs(q.nextFor(brief, want(billing, shipped)).Deliveries), "brief")
		})
		outlast()
		p.take(billing, "brief")
	}),

	clockRule("RenewAndSettle", "how long a renewal and a delay last", func(p *probe, elsewhere func(func(*probe))) {
		all := []string{"renewed", "failed", "renewed briefly", "failed briefly", "released"}
		ds := p.leaseApart(all...)
		elsewhere(func(q *probe) {
			q.renew(long, ds[0])
			q.renew(brief, ds[2])
			q.settle(failFor(ds[1], long), failFor(ds[3], brief), outcome(ds[4], store.Release))
		})
		outlast()
		p.take(billing, all[2:]...)
	}),

	clockRule("Purge", "which messages are old enough to go", func(p *probe, elsewhere func(func(*probe))) {
		p.put(msg("m"))
		p.run("m")
		outlast()
		elsewhere(func(q *probe) {
			same(q, "the number removed as an hour old", q.purgePass(long, 10), 0)
			same(q, "the number removed as a moment old", q.purgePass(brief, 10), 1)
		})
	}),

	clockRule("Scheduler", "which schedules are due and how old a cancelled one is", func(p *probe, elsewhere func(func(*probe))) {
		s := need(p, p.caps.Scheduler)
		p.schedule(s, msg("due"), fromNow(-long))
		p.schedule(s, msg("ahead"), fromNow(long))
		p.schedule(s, msg("cancelled"), lastTime)
		elsewhere(func(q *probe) {
			q.cancels(q.caps.Scheduler, "cancelled", true)
			next := q.promote(1).Next
			q.require(next > 0 && next <= long+skew, "Next is %v, with a schedule an hour ahead", next)
		})
		p.run("due")
		same(p, "the number removed as an hour old", p.purgePass(long, 10), 0)
		p.purge(2)
	}),

	clockRule("InsertLeased", "how long the leases of InsertLeased last", func(p *probe, elsewhere func(func(*probe))) {
		need(p, p.caps.Leaser)
		elsewhere(func(q *probe) {
			q.insertLeased(long, []store.Message{msg("long")}, offerAll(billing, 1))
			q.insertLeased(brief, []store.Message{msg("brief")}, offerAll(billing, 1))
		})
		outlast()
		p.take(billing, "brief")
	}),

	clockRule("Periodic", "a name's mark and which occurrences may fire", func(p *probe, elsewhere func(func(*probe))) {
		due, ahead := p.occurrences("tick", 1)[0], fromNow(long).Truncate(time.Millisecond)
		var state store.PeriodicState
		elsewhere(func(q *probe) {
			state = q.define("new", everySecond)
			q.fire("tick", ahead, msg("early"), false)
			q.fire("tick", due, msg("m"), true)
		})
		p.about("the Mark", state.Mark, 0)
		p.about("Now", state.Now, 0)
		p.run("m")
	}),

	clockRule("Holds", "how long a hold lasts", func(p *probe, elsewhere func(func(*probe))) {
		need(p, p.caps.Holds)
		p.put(msg("m"))
		elsewhere(func(q *probe) { q.change(raising(wholly, long)) })
		p.keptBack(long)
	}),

	clockRule("Rates", "how fast a bucket fills", func(p *probe, elsewhere func(func(*probe))) {
		p.setShare(store.Share{Consumer: store.Limit{PerSecond: hourly, Burst: 1}})
		p.put(msg("a"), msg("b"))
		elsewhere(func(q *probe) { q.take(billing, "a") })
		p.keptBack(long)
		elsewhere(func(q *probe) { q.keptBack(long) })
	}),

	clockRule("Expiry", "when a message expires", func(p *probe, elsewhere func(func(*probe))) {
		need(p, p.caps.Expiry)
		p.putAndOutlast(withTTL(msg("live"), long), fleeting(msg("expired")))
		elsewhere(func(q *probe) {
			q.roughly("ExpiresIn", q.takeOne(billing, "live").ExpiresIn, long)
			q.put(withTTL(msg("theirs"), long))
		})
		p.roughly("ExpiresIn", p.takeOne(billing, "theirs").ExpiresIn, long)
	}),

	clockRule("Admin", "the time of an error and how long an announcement lasts", func(p *probe, elsewhere func(func(*probe))) {
		need(p, p.caps.Admin)
		p.put(msg("m"))
		d := p.takeOne(billing, "m")
		elsewhere(func(q *probe) {
			q.settleAs(store.Bury, d)
			q.announce("running", long, sub(billing, placed))
			q.announce("gone", brief, sub(billing, shipped))
		})
		outlast()
		p.about("the time of the error", p.deliveryStatus("m").Errors[0].At, 0)
		sameList(p, "Types", p.consumers()[billing].Types, store.TypeStatus{Name: placed, Processes: 1}, store.TypeStatus{Name: shipped})
	}),

	clockRule("History", "which minute a tally belongs to", func(p *probe, elsewhere func(func(*probe))) {
		need(p, p.caps.History)
		elsewhere(func(q *probe) { q.record(0, tallies{billing: sample}) })
		same(p, "the sum of the latest minutes", sumOf(p.history(billing, time.Minute, 3)), sample)
	}),
)
