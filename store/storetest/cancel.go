package storetest

import (
	"fmt"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

// operating starts a case about an [store.Operator], with billing subscribed.
func operating(p *probe) {
	need(p, p.caps.Operator)
	p.require(p.caps.Holds != nil, "the store has Operator, so it must have Holds")
	p.subscribe(billing)
}

var cancelRules = needing(operating, []rule{
	{"EndsWhatWaits", "Cancel ends a pending, blocked or failed delivery as Cancelled, which is finished. It leaves finished ones and dead letters alone.", func(p *probe) {
		ds := p.inEveryState()
		waiting := []string{"behind", "failed", "released", "new"}
		p.cancelEnds(waiting...)
		for _, id := range append(waiting, "completed", "dead", "unknown") {
			p.acts(p.caps.Operator.Cancel, store.ActRequest{ID: id}, store.ActResult{})
		}
		p.marked()
		p.complete(ds["leased"])
		p.nothingFor(billing)
		p.shownAs(store.Cancelled, waiting...)
		p.shownAs(store.Completed, "completed")
		p.shownAs(store.DeadLettered, "dead")
		p.purge(6)
	}},

	{"LeavesItsNeighbours", "Cancel leaves the other messages of an insert as they were, waiting or leased.", func(p *probe) {
		msgs := batch("m", large)
		p.put(msgs...)
		ds := p.pull(10)
		gone := []string{msgs[10].ID, msgs[70].ID, msgs[large-1].ID}
		p.cancelEnds(gone...)
		p.cancelMarks(ds[4])
		p.marked(ds[4])
		p.settleAs(store.Release, ds...)
		p.take(billing, without(ids(msgs), append(gone, ds[4].Message.ID))...)
		p.purge(4)
	}},

	{"OneConsumerOrAll", "Cancel acts on the named consumer's delivery, or on all of the message's.", func(p *probe) {
		cancel := p.caps.Operator.Cancel
		p.subscribe(email)
		p.subscribe("third")
		p.put(msg("one"), msg("all"))
		p.acts(cancel, store.ActRequest{ID: "one", Consumer: "Billing"}, store.ActResult{})
		p.cancelEnds("one")
		d := p.take(email, "one", "all")[1]
		p.acts(cancel, store.ActRequest{ID: "all"}, store.ActResult{Changed: []string{billing, "third"}, Marked: []string{email}})
		p.marked()
		sameSet(p, "what Check lists for email", call(p, p.caps.Holds.Check, store.CheckRequest{Scopes: []store.Scope{{Consumer: email}}}).Cancelled, refs(d)...)
		p.nothingFor(billing)
		p.take("third", "one")
	}},

	{"LeavesSchedules", "Cancel leaves a waiting schedule alone.", func(p *probe) {
		p.schedule(need(p, p.caps.Scheduler), msg("m"), firstTime)
		p.acts(p.caps.Operator.Cancel, store.ActRequest{ID: "m"}, store.ActResult{})
		p.promote(1)
		p.run("m")
	}},

	{"MarksWhatRuns", "A leased delivery is only marked, and Check lists it. It can be renewed, kept and completed. Any other outcome ends it as Cancelled, without its error.", func(p *probe) {
		actions := []store.Action{store.Complete, store.Fail, store.Bury, store.Release}
		if p.caps.Expiry != nil {
			actions = append(actions, store.Expire)
		}
		msgs := batch("m", len(actions))
		p.put(msgs...)
		ds := p.take(billing, ids(msgs)...)
		p.cancelMarks(ds...)
		p.cancelMarks(ds[0])
		sameSet(p, "the leases that Renew called stale", p.renew(long, ds...))
		p.settleAs(store.Keep, ds...)
		p.nothingFor(billing)
		p.purge(0)
		p.shownAs(store.Processing, ids(msgs)...)
		for i, action := range actions {
			p.marked(ds[i:]...)
			p.settleAs(action, ds[i])
		}
		p.marked()
		p.nothingFor(billing)
		p.shownAs(store.Completed, msgs[0].ID)
		p.shownAs(store.Cancelled, ids(msgs[1:])...)
		if p.caps.Admin != nil {
			sameList(p, "the errors", slices.Concat(errorTexts(p.deliveryStatus(msgs[1].ID)), errorTexts(p.deliveryStatus(msgs[2].ID))))
		}
		p.purge(len(msgs))
	}},

	{"Lapses", "A lease that has run out does not keep Cancel from ending a delivery. A claim ends a marked one whose lease has lapsed.", func(p *probe) {
		p.put(msg("before"), msg("after"))
		ds := p.take(billing, "before", "after")
		p.cancelMarks(ds[1])
		p.renew(brief, ds...)
		outlast()
		p.cancelEnds("before")
		p.nothingFor(billing)
		p.settleStale(outcome(ds[0], store.Complete), outcome(ds[1], store.Complete))
		p.marked()
		p.shownAs(store.Cancelled, "before", "after")
		p.purge(2)
	}},

	{"MovesTheLineOn", "A cancelled delivery leaves its line, wherever it stood. A marked one holds its key until its lease ends.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		p.put(each([]string{"new", "failed", "blocked", "marked", "lapsed", "last"}, func(id string) store.Message { return keyed(id, "k") })...)
		p.cancelEnds("new")
		p.settleAs(store.Fail, p.takeOne(billing, "failed"))
		p.cancelEnds("blocked")
		p.nothingFor(billing)
		p.cancelEnds("failed")
		d := p.takeOne(billing, "marked")
		p.cancelMarks(d)
		p.nothingFor(billing)
		p.settleAs(store.Bury, d)
		d = p.takeOne(billing, "lapsed")
		p.cancelMarks(d)
		p.renew(brief, d)
		outlast()
		p.run("last")
		p.purge(6)
	}},

	{"WhileKeptBack", "Cancel reaches a delivery that a limit keeps back. A marked one keeps its place until its lease ends.", func(p *probe) {
		p.setShare(oneApart)
		p.put(owned("a", 3)...)
		d := p.takeOne(billing, "a1")
		p.cancelMarks(d)
		p.cancelEnds("a2")
		p.nothingFor(billing)
		p.settleAs(store.Fail, d)
		p.run("a3")
	}},

	{"Probe", "A probe that is cancelled passes its turn on.", func(p *probe) {
		p.put(msg("a"), msg("b"), msg("c"))
		p.raiseBriefly(wholly)
		d := p.takeProbe(wholly, "a")
		p.cancelMarks(d)
		p.cancelEnds("b")
		p.settleAs(store.Release, d)
		p.takeProbe(wholly, "c")
	}},

	{"Debounced", "Cancel ends a delivery that waits for quiet, and its key can be used again.", func(p *probe) {
		need(p, p.caps.Debouncer)
		p.subscribeIn(store.LatestOnly)
		p.setDebounce(endless)
		p.put(keyed("waits", "k"))
		p.nothingFor(billing)
		p.cancelEnds("waits")
		p.setDebounce(store.Debounce{})
		p.put(keyed("next", "k"))
		p.run("next")
	}},

	{"CompleteInTx", "A delivery whose Complete commits is completed, whether the Cancel came before or after.", func(p *probe) {
		ds := p.leaseApart("before", "after", "lapsed")
		p.cancelMarks(ds[0])
		p.renew(brief, ds[2])
		for _, d := range ds {
			p.require(p.tryCompleteInTx(d), "the Complete of %q did not commit", d.Message.ID)
		}
		outlast()
		for _, id := range []string{"after", "lapsed"} {
			sameSet(p, "Changed", call(p, p.caps.Operator.Cancel, store.ActRequest{ID: id}).Changed)
		}
		p.settleStale(outcome(ds[0], store.Fail), outcome(ds[1], store.Fail))
		p.nothingFor(billing)
		p.shownAs(store.Completed, "before", "after", "lapsed")
	}},

	{"RacesClaim", "A delivery that Cancel and Claim both want is either ended and never claimed, or claimed and marked.", func(p *probe) {
		for _, id := range ids(batch("m", 10)) {
			p.put(msg(id))
			var res store.ActResult
			var ds []store.Delivery
			p.together(2, func(i int) {
				if i == 0 {
					res = call(p, p.caps.Operator.Cancel, store.ActRequest{ID: id})
				} else {
					ds = p.drain(want(billing))
				}
			})
			p.require(len(res.Marked) == len(ds) && len(res.Changed) == 1-len(ds), "Cancel answered %+v, and the claim got %s", res, show(deliveredIDs(ds)))
			p.marked(ds...)
			p.settleAs(store.Release, ds...)
			p.nothingFor(billing)
		}
	}},

	{"RacesSettle", "A delivery that is released or fails while Cancel runs is cancelled, whichever comes first.", func(p *probe) {
		msgs := batch("m", 10)
		p.put(msgs...)
		for n, d := range p.take(billing, ids(msgs)...) {
			p.together(2, func(i int) {
				if i == 0 {
					call(p, p.caps.Operator.Cancel, store.ActRequest{ID: d.Message.ID})
				} else {
					p.settleAs([]store.Action{store.Release, store.Fail}[n%2], d)
				}
			})
		}
		p.nothingFor(billing)
		p.purge(len(msgs))
	}},
})

var runNowRules = needing(operating, []rule{
	{"OnlyTheFailed", "RunNow makes a failed delivery due, with its counts as they were, and leaves those in other states alone.", func(p *probe) {
		p.inEveryState()
		for _, id := range []string{"completed", "dead", "leased", "released", "behind", "new", "unknown"} {
			p.acts(p.caps.Operator.RunNow, store.ActRequest{ID: id}, store.ActResult{})
		}
		p.acts(p.caps.Operator.RunNow, store.ActRequest{ID: "failed"}, store.ActResult{Changed: []string{billing}})
		claimable := []string{"failed", "released", "new"}
		if p.caps.Keys == nil {
			claimable = append(claimable, "behind")
		}
		same(p, "Counts", p.take(billing, claimable...)[0].Counts, store.Counts{Attempts: 1, Failures: 1})
	}},

	{"OneConsumerOrAll", "RunNow acts on the named consumer's delivery, or on all of the message's, and on no other message.", func(p *probe) {
		p.subscribe(email)
		all := []string{"one", "all", "other"}
		p.put(each(all, msg)...)
		p.settleAs(store.Fail, append(p.take(billing, all...), p.take(email, all...)...)...)
		p.acts(p.caps.Operator.RunNow, store.ActRequest{ID: "one", Consumer: email}, store.ActResult{Changed: []string{email}})
		p.acts(p.caps.Operator.RunNow, store.ActRequest{ID: "all"}, store.ActResult{Changed: []string{billing, email}})
		p.take(billing, "all")
		p.take(email, "one", "all")
	}},

	{"Fair", "RunNow reaches a tenant that has nothing else due, and its limit still holds.", func(p *probe) {
		p.setShare(oneApart)
		p.put(owned("a", 2)...)
		p.settleAs(store.Fail, p.takeOne(billing, "a1"))
		p.settleAs(store.Fail, p.takeOne(billing, "a2"))
		p.nothingFor(billing)
		for _, id := range []string{"a2", "a1"} {
			p.acts(p.caps.Operator.RunNow, store.ActRequest{ID: id}, store.ActResult{Changed: []string{billing}})
			outlast()
		}
		p.run("a2", "a1")
	}},

	{"Schedules", "With no consumer named, RunNow makes now the due time of a waiting schedule, unless that is earlier.", func(p *probe) {
		s, runNow := need(p, p.caps.Scheduler), p.caps.Operator.RunNow
		for _, id := range []string{"ahead", "cancelled", "named"} {
			p.schedule(s, rich(id), lastTime)
		}
		p.schedule(s, msg("overdue"), firstTime)
		p.cancels(s, "cancelled", true)
		p.acts(runNow, store.ActRequest{ID: "cancelled"}, store.ActResult{})
		p.acts(runNow, store.ActRequest{ID: "named", Consumer: billing}, store.ActResult{})
		p.acts(runNow, store.ActRequest{ID: "ahead"}, store.ActResult{Schedule: true})
		outlast()
		p.acts(runNow, store.ActRequest{ID: "overdue"}, store.ActResult{Schedule: true})
		p.promote(2)
		ds := p.take(billing, "overdue", "ahead")
		p.require(ds[0].Lease.Seq < ds[1].Lease.Seq, "the overdue schedule lost its earlier time")
		p.intact(ds[1].Message, rich("ahead"))
		if p.caps.Expiry != nil {
			p.about("the DueAt of the hastened schedule", ds[1].Message.DueAt, 0)
		}
	}},
})

// acts requires an answer of Cancel or RunNow.
func (p *probe) acts(action method[store.ActRequest, store.ActResult], req store.ActRequest, expected store.ActResult) {
	p.t.Helper()
	got, what := call(p, action, req), fmt.Sprintf("in the answer of %s to %+v, ", nameOf(action), req)
	sameSet(p, what+"Changed", got.Changed, expected.Changed...)
	sameSet(p, what+"Marked", got.Marked, expected.Marked...)
	same(p, what+"Schedule", got.Schedule, expected.Schedule)
}

// cancelEnds cancels billing's deliveries of the messages, which must end at once.
func (p *probe) cancelEnds(ids ...string) {
	p.t.Helper()
	for _, id := range ids {
		p.acts(p.caps.Operator.Cancel, store.ActRequest{ID: id, Consumer: billing}, store.ActResult{Changed: []string{billing}})
	}
}

// cancelMarks cancels billing's leased deliveries, which must only be marked.
func (p *probe) cancelMarks(ds ...store.Delivery) {
	p.t.Helper()
	for _, d := range ds {
		p.acts(p.caps.Operator.Cancel, store.ActRequest{ID: d.Message.ID, Consumer: billing}, store.ActResult{Marked: []string{billing}})
	}
}

// marked requires that Check lists exactly these of billing's deliveries as cancelled.
func (p *probe) marked(ds ...store.Delivery) {
	p.t.Helper()
	sameSet(p, "what Check lists as Cancelled", p.check().Cancelled, refs(ds...)...)
}
