package storetest

import (
	"fmt"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var adminRules = []rule{
	{"Consumers", "Consumers lists each subscribed consumer and its types by name, with its own deliveries counted by state.", func(p *probe) {
		a := need(p, p.caps.Admin)
		same(p, "the number of consumers in an empty store", len(p.consumers()), 0)
		p.subscribe(email, unheard)
		p.subscribe(billing, shipped, placed)
		msgs := batch("m", large)
		p.put(msgs...)
		ds := p.take(billing, ids(msgs)...)
		p.settleAs(store.Bury, ds[0])
		p.settleAs(store.Fail, ds[1:3]...)
		p.complete(ds[3:70]...)
		p.put(msg("lapsed"))
		p.awaitOne(brief, "lapsed")
		p.settle(failFor(ds[70], brief), outcome(ds[71], store.Release))
		p.put(batch("new", 70)...)
		outlast()

		all, err := a.Consumers(p.ctx)
		p.noError("Consumers", err)
		sameList(p, "the consumers", each(all, func(c store.ConsumerStatus) string { return c.Name }), billing, email)
		sameList(p, "billing's types", all[0].Types, store.TypeStatus{Name: placed}, store.TypeStatus{Name: shipped})
		same(p, "billing's counts", tallyOf(all[0]), tally{Pending: 72, Processing: large - 72, Failed: 3, Dead: 1})
		same(p, "email's counts", tallyOf(all[1]), tally{})
	}},

	{"OldestDue", "OldestDue is how long the longest-due delivery has been claimable, and zero if none is.", func(p *probe) {
		need(p, p.caps.Admin)
		p.subscribe(billing)
		p.put(msg("leased"), msg("failed"), msg("dead"))
		ds := p.take(billing, "leased", "failed", "dead")
		p.settle(outcome(ds[1], store.Fail), outcome(ds[2], store.Bury))
		outlast()
		same(p, "OldestDue with nothing claimable", p.consumers()[billing].OldestDue, 0)

		start := time.Now()
		p.put(msg("old"))
		time.Sleep(grace)
		p.put(msg("young"))
		age := p.consumers()[billing].OldestDue
		least, most := grace-5*brief, time.Since(start)+5*brief
		p.require(age >= least && age <= most, "OldestDue is %v, want between %v and %v", age, least, most)
	}},

	{"Blocked", "Consumers shows a consumer's order and, after a claim, counts those in line behind a key as Blocked.", func(p *probe) {
		need(p, p.caps.Admin)
		p.subscribeIn(store.Ordered)
		p.setOrders(map[string]store.Order{"never subscribed": store.LatestOnly})
		p.put(keyed("k1", "k"), keyed("k2", "k"), keyed("k3", "k"))
		p.takeOne(billing, "k1")
		all := p.consumers()
		same(p, "the number of consumers", len(all), 1)
		same(p, "Order", all[billing].Order, store.Ordered)
		same(p, "the counts", tallyOf(all[billing]), tally{Processing: 1, Blocked: 2})
		same(p, "OldestDue", all[billing].OldestDue, 0)
		same(p, "the State of the last in line", p.deliveryStatus("k3").State, store.Blocked)
	}},

	{"Announce", "Processes counts the current announcements of a subscription. Each replaces what its process announced before.", func(p *probe) {
		need(p, p.caps.Admin)
		p.subscribe(billing)
		served := func(first, second int) {
			p.t.Helper()
			sameList(p, "billing's types", p.consumers()[billing].Types,
				store.TypeStatus{Name: placed, Processes: first}, store.TypeStatus{Name: shipped, Processes: second})
		}
		served(0, 0)
		p.announce("a", long, sub(billing, placed), sub(billing, shipped))
		p.announce("A", long, sub(billing, placed))
		p.announce("A", long, sub(billing, placed))
		p.announce("gone", brief, sub(billing, placed))
		outlast()
		served(2, 1)
		p.purge(0)
		served(2, 1)
		p.announce("a", long, sub(billing, shipped))
		served(1, 1)
		p.announce("A", long)
		served(0, 1)
	}},

	{"FindByID", "Find shows a message intact, with the state of each delivery that it was given, finished or not, by consumer name.", func(p *probe) {
		need(p, p.caps.Admin)
		names := []string{"a", "b", "c", "d", "e", "f"}
		for _, name := range slices.Backward(names) {
			p.subscribe(name, placed)
		}
		seq := p.put(msg("Name"), rich("name"), msg("name ")).Placements[1].Seq
		p.subscribe("late")
		for i, action := range []store.Action{store.Complete, store.Fail, store.Bury, store.Keep, store.Complete} {
			o := outcome(p.take(names[i], "name", "Name", "name ")[0], action)
			o.Counts.Attempts = i
			p.settle(o)
		}

		found := p.findOne("name")
		p.intact(found.Message, rich("name"))
		same(p, "Seq", found.Seq, seq)
		p.require(found.ScheduledFor.IsZero() && !found.Cancelled, "an inserted message shows as a schedule: %+v", found)
		sameList(p, "the deliveries", each(found.Deliveries, func(d store.DeliveryStatus) string {
			return fmt.Sprintf("%s %s attempts=%d errors=%d due=%t", d.Consumer, d.State, d.Attempts, len(d.Errors), !d.Due.IsZero())
		}),
			"a completed attempts=1 errors=0 due=false",
			"b failed attempts=1 errors=1 due=true",
			"c dead attempts=2 errors=1 due=false",
			"d processing attempts=3 errors=0 due=false",
			"e completed attempts=4 errors=0 due=false",
			"f pending attempts=0 errors=0 due=false")
		p.about("the Due of the failed delivery", found.Deliveries[1].Due, long)
		p.notFound("n_me")
	}},

	{"KeptErrors", "A delivery keeps its last KeptErrors errors, oldest first, also once it is completed, until it is purged.", func(p *probe) {
		need(p, p.caps.Admin)
		p.subscribe(billing)
		p.put(msg("m"))
		causes := append(slices.Clone(awkward[6:6+store.KeptErrors+1]), longestError)
		for _, cause := range causes {
			p.settle(because(failFor(p.awaitOne(long, "m"), time.Microsecond), cause))
		}
		p.settleAs(store.Release, p.awaitOne(long, "m"))
		d := p.takeOne(billing, "m")
		p.complete(d)
		p.settleStale(outcome(d, store.Bury))

		got := p.deliveryStatus("m")
		same(p, "Attempts", got.Attempts, len(causes)+2)
		sameList(p, "Errors", errorTexts(got), causes[2:]...)
		for _, failure := range got.Errors {
			p.about("the time of an error", failure.At, 0)
		}
		p.purge(1)
		p.notFound("m")
		p.put(msg("m"))
		sameList(p, "the Errors of a new message with that id", errorTexts(p.deliveryStatus("m")))
	}},

	{"FindByKey", "Find lists up to Limit messages of a key: schedules that were not promoted first, then by falling Seq.", func(p *probe) {
		a := need(p, p.caps.Admin)
		p.subscribe(billing)
		find := func(limit int) []string {
			found := call(p, a.Find, store.FindRequest{Key: "k_", Limit: limit})
			return each(found, func(m store.MessageStatus) string { return m.Message.ID })
		}
		p.put(keyed("b", "k_"), keyed("other 1", "K_"), keyed("other 2", "k_ "), keyed("other 3", "kk"), keyed("c", "k_"), msg("k_"))
		p.put(keyed("a", "k_"))
		sameList(p, "what Find gave", find(10), "a", "c", "b")
		sameList(p, "what Find gave with a Limit", find(2), "a", "c")

		if s := p.caps.Scheduler; s != nil {
			p.schedule(s, keyed("waiting", "k_"), lastTime)
			p.schedule(s, keyed("promoted", "k_"), firstTime)
			p.promote(1)
			sameList(p, "what Find gave", find(3), "waiting", "promoted", "a")
		}
	}},

	{"FindSchedules", "Find shows the due time of a waiting schedule alone, marks a cancelled one, and gives neither a Seq or deliveries.", func(p *probe) {
		need(p, p.caps.Admin)
		s := need(p, p.caps.Scheduler)
		p.subscribe(billing)
		p.schedule(s, rich("waiting"), lastTime)
		p.schedule(s, rich("cancelled"), lastTime)
		p.schedule(s, rich("promoted"), firstTime)
		p.cancels(s, "cancelled", true)
		p.promote(1)
		for id, due := range map[string]time.Time{"waiting": lastTime, "cancelled": {}, "promoted": {}} {
			found := p.findOne(id)
			p.intact(found.Message, rich(id))
			p.sameTime("the ScheduledFor of "+id, found.ScheduledFor, due)
			same(p, "Cancelled, for "+id+",", found.Cancelled, id == "cancelled")
			same(p, "whether "+id+" has a Seq", found.Seq != 0, id == "promoted")
			same(p, "whether "+id+" has deliveries", len(found.Deliveries) > 0, id == "promoted")
		}
	}},

	{"Schedules", "Schedules pages through the waiting schedules, of one type if asked, by due time and then id.", func(p *probe) {
		a, s := need(p, p.caps.Admin), need(p, p.caps.Scheduler)
		p.subscribe(billing)
		p.schedule(s, msg("promoted"), firstTime)
		p.promote(1)
		p.schedule(s, msg("cancelled"), lastTime)
		p.cancels(s, "cancelled", true)
		at := fromNow(long).UTC()
		all := []store.Schedule{
			{ID: "z", Type: placed, At: firstTime},
			{ID: "B", Type: shipped, Key: "k", At: at},
			{ID: "a", Type: placed, At: at},
			{ID: "c", Type: shipped, At: at},
			{ID: "A", Type: placed, At: at.Add(time.Microsecond)},
			{ID: "y", Type: shipped, At: lastTime},
		}
		for _, sch := range slices.Backward(all) {
			p.schedule(s, withKey(typed(sch.ID, sch.Type), sch.Key), sch.At)
		}
		list := func(typ string) []store.Schedule {
			return pages(p, 2, func(last store.Schedule) []store.Schedule {
				page := call(p, a.Schedules, store.SchedulesRequest{Type: typ, AfterAt: last.At, AfterID: last.ID, Limit: 2})
				return each(page, func(sch store.Schedule) store.Schedule {
					sch.At = sch.At.UTC()
					return sch
				})
			})
		}
		sameList(p, "the schedules", list(""), all...)
		sameList(p, "the schedules of one type", list(shipped), all[1], all[3], all[5])
	}},

	{"Pause", "A paused consumer gets no new lease, while its deliveries go on being inserted and its current leases work.", func(p *probe) {
		need(p, p.caps.Admin)
		p.setPaused(true, false)
		p.subscribe(billing)
		p.subscribe(email)
		p.put(msg("running"), msg("lapsed"))
		running := p.await(brief, billing, "running", "lapsed")[0]
		p.setPaused(true, true)
		p.setPaused(true, true)
		p.subscribe(billing) // as a restart does
		p.put(msg("new"))
		outlast()
		same(p, "Paused", p.consumers()[billing].Paused, true)
		p.nothingFor(billing)
		p.take(email, "running", "lapsed", "new")
		sameSet(p, "the leases that Renew called stale", p.renew(brief, running))
		p.complete(running)

		p.setPaused(false, true)
		same(p, "Paused after resuming", p.consumers()[billing].Paused, false)
		p.await(long, billing, "lapsed", "new")
	}},

	{"Unsubscribe", "Unsubscribe ends one subscription and discards its unfinished deliveries, in whatever state, and touches nothing else.", func(p *probe) {
		need(p, p.caps.Admin)
		p.subscribe(billing)
		p.subscribe(email, placed)
		p.put(msg("leased"), typed("spared", shipped), msg("failed"), msg("dead"), msg("completed"))
		ds := p.take(billing, "leased", "spared", "failed", "dead", "completed")
		p.settle(outcome(ds[2], store.Fail), outcome(ds[3], store.Bury), outcome(ds[4], store.Complete))
		p.put(batch("m", large)...)
		p.complete(p.drain(want(email))...)

		p.unsubscribe(billing, placed, 1, large+3)
		p.unsubscribe(billing, placed, 0, 0)
		p.unsubscribe("stranger", "", 0, 0)
		sameSet(p, "the subscriptions", p.subscriptions(), sub(billing, shipped), sub(email, placed))
		for id, state := range map[string]store.State{"leased": store.Discarded, "dead": store.Discarded, "m0001": store.Discarded, "completed": store.Completed} {
			same(p, "the State of "+id, p.deliveryStatus(id).State, state)
		}
		p.settleStale(outcome(ds[0], store.Release))
		sameSet(p, "Waiting", p.put(msg("later")).Waiting, email)
		p.nothingFor(billing)
		p.complete(ds[1])
		p.purge(large + 5)
	}},

	{"UnsubscribeAll", "With no type, Unsubscribe ends all of a consumer's subscriptions. The consumer is then gone, and no longer paused.", func(p *probe) {
		need(p, p.caps.Admin)
		p.subscribe(billing)
		p.put(msg("a"), typed("b", shipped))
		p.setPaused(true, true)
		p.unsubscribe(billing, "", 2, 2)
		same(p, "the number of consumers", len(p.consumers()), 0)
		sameList(p, "the statuses", statuses(p.insert(msg("c")).Placements), unrouted)
		p.setPaused(true, false)
		p.subscribe(billing)
		p.put(msg("d"))
		p.take(billing, "d")
	}},

	{"UnsubscribeMovesLinesOn", "Discarding the deliveries of one type moves their keys' lines on.", func(p *probe) {
		need(p, p.caps.Admin)
		p.subscribeIn(store.Ordered)
		p.put(keyed("k1", "k"), withKey(typed("k2", shipped), "k"), keyed("k3", "k"), withKey(typed("k4", shipped), "k"))
		p.takeOne(billing, "k1")
		p.unsubscribe(billing, placed, 1, 2)
		p.run("k2", "k4")
	}},
}
