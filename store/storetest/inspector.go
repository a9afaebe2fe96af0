package storetest

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var inspectorRules = needing(func(p *probe) { need(p, p.caps.Inspector); need(p, p.caps.Admin); p.subscribe(billing) }, []rule{
	{"Deliveries", "Deliveries lists what is unfinished by rising Seq, in one state or in all, with its message's names and its last error.", func(p *probe) {
		ds := p.inEveryState()
		behind := store.Pending
		if p.caps.Keys != nil {
			behind = store.Blocked
		}
		states := map[string]store.State{
			"dead": store.DeadLettered, "failed": store.Failed, "leased": store.Processing,
			"released": store.Pending, "behind": behind, "new": store.Pending,
		}
		all := p.openDeliveries(store.DeliveriesRequest{Consumer: billing, Limit: 10})
		sameList(p, "the deliveries", openIDs(all), "dead", "failed", "leased", "released", "behind", "new")
		for _, d := range all {
			same(p, "the State of "+d.ID, d.State, states[d.ID])
			same(p, "whether "+d.ID+" has a Due", !d.Due.IsZero(), d.ID == "failed")
			same(p, "whether "+d.ID+" has a Failure", d.Failure.Error != "" || !d.Failure.At.IsZero(), d.ID == "failed" || d.ID == "dead")
		}
		for _, state := range []store.State{store.Pending, store.Blocked, store.Processing, store.Failed, store.DeadLettered} {
			expected := slices.DeleteFunc(openIDs(all), func(id string) bool { return states[id] != state })
			sameList(p, fmt.Sprintf("those that are %s", state), openIDs(p.openDeliveries(store.DeliveriesRequest{Consumer: billing, State: state, Limit: 1})), expected...)
		}

		got, m := all[1], rich("failed")
		p.about("Due", got.Due, long)
		p.about("the time of the Failure", got.Failure.At, 0)
		p.sameTime("PublishedAt", got.PublishedAt, m.PublishedAt)
		p.sameTenant("Tenant", store.Message{Tenant: got.Tenant}, m)
		same(p, "the failed delivery", got, store.OpenDelivery{
			Ref: refs(ds["failed"])[0], ID: m.ID, Type: m.Type, Key: m.Key, Tenant: got.Tenant, PublishedAt: got.PublishedAt,
			State: store.Failed, Attempts: 1, Due: got.Due, Failure: store.Failure{At: got.Failure.At, Error: "it broke"},
		})
	}},

	{"ComingBack", "A lapsed delivery is listed as pending, and one that runs again as processing, with its latest error.", func(p *probe) {
		p.put(msg("again"))
		p.settle(because(failFor(p.takeOne(billing, "again"), brief), "earlier"))
		p.settle(because(failFor(p.awaitOne(long, "again"), brief), longestError))
		p.awaitOne(long, "again")
		p.put(msg("lapsed"))
		p.abandon("lapsed")
		running := p.openDeliveries(store.DeliveriesRequest{Consumer: billing, State: store.Processing, Limit: 10})
		sameList(p, "those that are processing", openIDs(running), "again")
		same(p, "the last error", running[0].Failure.Error, longestError)
		sameList(p, "those that are pending", openIDs(p.openDeliveries(store.DeliveriesRequest{Consumer: billing, State: store.Pending, Limit: 10})), "lapsed")
	}},

	{"Pages", "Deliveries pages with none missed or repeated, also across the holes that finished ones leave.", func(p *probe) {
		msgs := batch("m", large)
		p.put(msgs...)
		ds := p.pull(100)
		p.complete(ds[10:90]...)
		p.settleAs(store.Fail, ds[3], ds[95])
		p.settleAs(store.Release, ds[5], ds[97])
		sameList(p, "the deliveries", openIDs(p.openDeliveries(store.DeliveriesRequest{Consumer: billing, Limit: 7})), without(ids(msgs), deliveredIDs(ds[10:90]))...)
		page := call(p, p.caps.Inspector.Deliveries, store.DeliveriesRequest{Consumer: billing, After: refs(ds[10])[0], Limit: 2})
		sameList(p, "the page after a finished delivery", openIDs(page), deliveredIDs(ds[90:92])...)
	}},

	{"ByKey", "Deliveries finds a key's deliveries, byte for byte, for one consumer or for all, also when a page ends inside a message.", func(p *probe) {
		for _, name := range awkward[:2] {
			p.subscribe(name)
		}
		p.put(keyed("a", "k"), keyed("other", "K"), msg("none"), keyed("b", "k"), keyed("c", "k"))
		p.complete(p.take(billing, "a", "other", "none", "b", "c")[3])
		ref := func(d store.OpenDelivery) store.DeliveryRef { return d.Ref }
		all := p.openDeliveries(store.DeliveriesRequest{Key: "k", Limit: 100})
		sameList(p, "the key's deliveries", openIDs(all), "a", "a", "a", "b", "b", "c", "c", "c")
		sameList(p, "the same in pages of 2", each(p.openDeliveries(store.DeliveriesRequest{Key: "k", Limit: 2}), ref), each(all, ref)...)
		sameList(p, "billing's", openIDs(p.openDeliveries(store.DeliveriesRequest{Consumer: billing, Key: "k", Limit: 10})), "a", "c")
		sameList(p, "those that are processing", openIDs(p.openDeliveries(store.DeliveriesRequest{Key: "k", State: store.Processing, Limit: 10})), "a", "c")
	}},

	{"Causes", "Dead letters are grouped, filtered and counted by the store.Cause of their last error.", func(p *probe) {
		a := p.caps.Admin
		texts := []string{"order 17 was declined", "order 18 was declined", "order 19 was declined", "HTTP 503 for order 1", "HTTP 503 for order 2", "HTTP 404 for order 3"}
		msgs := batch("m", len(texts))
		p.put(msgs...)
		ds := p.take(billing, ids(msgs)...)
		for i, text := range texts {
			p.settle(because(outcome(ds[i], store.Bury), text))
		}
		groups := call(p, a.DeadGroups, store.DeadGroupsRequest{Limit: 10})
		same(p, "the number of groups", len(groups), 3)
		for i, members := range [][]string{texts[:3], texts[3:5], texts[5:]} {
			g, filter := groups[i], store.DeadFilter{Cause: store.Cause(members[0])}
			same(p, "a group's Cause", g.Cause, filter.Cause)
			same(p, "the Count of "+g.Cause, store.Count{N: g.Count, Estimated: g.Estimated}, store.Count{N: int64(len(members))})
			p.require(slices.Contains(members, g.Error), "the Error of a group is %q, want one of %q", g.Error, members)
			sameList(p, "the letters with that cause", each(p.deadLetters(filter, 2), func(l store.DeadLetter) string { return l.Failure.Error }), members...)
			same(p, "the number of groups with that cause", len(call(p, a.DeadGroups, store.DeadGroupsRequest{Filter: filter, Limit: 10})), 1)
		}
		p.countsDead(store.DeadFilter{Cause: "order"}, 0)
		p.countsDead(store.DeadFilter{Cause: groups[0].Cause, ErrorContains: "18"}, 1)

		call(p, a.Replay, refs(ds[0]))
		p.countsDead(store.DeadFilter{Cause: groups[0].Cause}, 2)
		p.settle(because(outcome(p.takeOne(billing, msgs[0].ID), store.Bury), texts[5]))
		p.countsDead(store.DeadFilter{Cause: groups[2].Cause}, 2)
		p.countsDead(store.DeadFilter{}, len(texts))
	}},

	{"CountSchedules", "CountSchedules counts the schedules that are waiting, due or not, of one type or of all.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.schedule(s, msg("promoted"), firstTime)
		p.promote(1)
		for _, m := range []store.Message{msg("a"), msg("a"), msg("cancelled"), typed("b", shipped)} {
			p.schedule(s, m, lastTime)
		}
		p.schedule(s, msg("due"), firstTime)
		p.cancels(s, "cancelled", true)
		for typ, n := range map[string]int64{"": 3, placed: 2, shipped: 1, unheard: 0} {
			same(p, fmt.Sprintf("the count for type %q", typ), call(p, p.caps.Inspector.CountSchedules, typ), store.Count{N: n})
		}
	}},

	{"Tenants", "Tenants lists those with the most deliveries that are pending, blocked or failed, whether the consumer is Fair or not.", func(p *probe) {
		need(p, p.caps.Sharing)
		p.subscribe(email)
		p.put(slices.Concat(owned("b", 4), owned("gone", 1))...)
		ds := p.take(billing, "b1", "b2", "b3", "b4", "gone1")
		p.settle(outcome(ds[0], store.Fail), outcome(ds[1], store.Bury), outcome(ds[2], store.Complete), outcome(ds[4], store.Complete))
		if p.caps.Keys != nil {
			p.subscribeIn(store.Ordered)
		}
		p.put(slices.Concat(owned("", 2), owned("a", 70), each(owned("A", 3), func(m store.Message) store.Message { return withKey(m, "k") }))...)
		var expected []store.TenantBacklog
		for i, tenant := range []string{"a", "A", "", "b"} {
			expected = append(expected, store.TenantBacklog{Tenant: tenant, Waiting: store.Count{N: []int64{70, 3, 2, 1}[i]}})
		}
		for _, share := range []store.Share{{}, fair} {
			p.setShare(share)
			p.takeWant(want(billing, unheard))
			sameList(p, "the tenants", call(p, p.caps.Inspector.Tenants, store.TenantsRequest{Consumer: billing, Limit: 10}), expected...)
			sameList(p, "the first two", call(p, p.caps.Inspector.Tenants, store.TenantsRequest{Consumer: billing, Limit: 2}), expected[:2]...)
		}
	}},

	{"Periodics", "Periodics lists the defined names, each with its spec, type and mark, and the Due of the latest Fire that moved the mark.", func(p *probe) {
		due := p.occurrences("b", 2)
		p.fire("b", due[1], msg("m"), true)
		p.fire("b", due[0], msg("too old"), false)
		defined := call(p, p.caps.Periodic.Define, store.DefineRequest{Name: "B", Spec: "0 3 * * *", Type: shipped})
		list := listing(p, p.caps.Inspector.Periodics)
		describe := func(s store.PeriodicStatus) string { return s.Name + "|" + s.Spec + "|" + s.Type }
		sameList(p, "the names, specs and types", each(list, describe), "B|0 3 * * *|"+defined.Type, "b|"+everySecond+"|")
		p.sameTime("the Mark of a name that never fired", list[0].Mark, defined.Mark)
		p.sameTime("its Fired", list[0].Fired, time.Time{})
		p.about("Now", list[0].Now, 0)
		p.sameTime("the Mark of the other", list[1].Mark, due[1])
		p.define("b", "another spec")
		p.sameTime("its Fired, after a change of spec,", listing(p, p.caps.Inspector.Periodics)[1].Fired, due[1])
	}},

	{"Processes", "Processes lists the current announcements by process, each with what it serves by consumer and type.", func(p *probe) {
		p.subscribe(email)
		serves := []store.Subscription{sub(billing, placed), sub(billing, shipped), sub(email, placed)}
		p.announce("b", long, serves[2], serves[1], serves[0])
		p.announce("B", long, serves...)
		p.announce("B", midway, serves[1])
		p.announce("ran out", brief, serves...)
		p.announce("stopped", long, serves...)
		p.announce("stopped", long)
		outlast()
		list := listing(p, p.caps.Inspector.Processes)
		sameList(p, "the processes", each(list, func(pr store.Process) string { return pr.Name }), "B", "b")
		sameList(p, "what the first serves", list[0].Serves, serves[1])
		sameList(p, "what the second serves", list[1].Serves, serves...)
		p.about("the first's Until", list[0].Until, midway)
	}},

	{"FindBefore", "With Before, Find leaves out the schedules and goes on below that Seq.", func(p *probe) {
		placements := p.put(keyed("a", "k"), keyed("b", "k"), keyed("c", "k"), keyed("d", "k")).Placements
		if s := p.caps.Scheduler; s != nil {
			p.schedule(s, keyed("waiting", "k"), lastTime)
		}
		finds := func(req store.FindRequest, ids ...string) {
			found := each(call(p, p.caps.Admin.Find, req), func(m store.MessageStatus) string { return m.Message.ID })
			sameList(p, fmt.Sprintf("what %+v found", req), found, ids...)
		}
		finds(store.FindRequest{Key: "k", Before: placements[3].Seq, Limit: 2}, "c", "b")
		finds(store.FindRequest{Key: "k", Before: placements[1].Seq, Limit: 2}, "a")
		finds(store.FindRequest{ID: "b", Before: placements[1].Seq, Limit: 2})
	}},

	{"Oldest", "Oldest is the age of the oldest delivery that is neither finished nor dead, whether it is waiting, leased or failed.", func(p *probe) {
		oldest := func() time.Duration { return p.consumers()[billing].Oldest }
		p.put(msg("dead"))
		p.settleAs(store.Bury, p.takeOne(billing, "dead"))
		outlast()
		same(p, "Oldest with only a dead letter", oldest(), 0)
		start := time.Now()
		p.put(msg("m"))
		made := time.Now()
		var d store.Delivery
		for _, step := range []func(){outlast, func() { d = p.takeOne(billing, "m") }, func() { p.settleAs(store.Fail, d) }} {
			step()
			least := time.Since(made) - brief
			got := oldest()
			most := time.Since(start) + brief
			p.require(got >= least && got <= most, "Oldest is %v, want from %v to %v", got, least, most)
		}
	}},

	{"KeysHeld", "KeysHeld counts the dead letters that hold their keys, whether anything waits behind them or not.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		p.put(keyed("a1", "a"), keyed("a2", "a"), keyed("b", "b"), keyed("c", "c"), msg("no key"))
		ds := p.take(billing, "a1", "b", "c", "no key")
		p.settleAs(store.Bury, ds...)
		same(p, "KeysHeld", p.consumers()[billing].KeysHeld, 3)
		call(p, p.caps.Admin.Replay, refs(ds[2]))
		same(p, "KeysHeld after a replay", p.consumers()[billing].KeysHeld, 2)
		p.subscribeIn(store.OrderedPastDead)
		p.take(billing, "a2", "c")
		same(p, "KeysHeld under OrderedPastDead", p.consumers()[billing].KeysHeld, 0)
	}},

	{"OpenTransaction", "The reads wait for no transaction, and show nothing that it has not committed.", func(p *probe) {
		p.put(msg("leased"))
		d, tx := p.takeOne(billing, "leased"), p.begin()
		tx.completes(d, true)
		tx.insert(msg("hidden"))
		if p.caps.Scheduler != nil {
			p.schedule(tx, msg("scheduled"), lastTime)
		}
		p.promptly("a read", func() {
			sameList(p, "the deliveries", openIDs(p.openDeliveries(store.DeliveriesRequest{Consumer: billing, Limit: 10})), "leased")
			same(p, "the count of schedules", call(p, p.caps.Inspector.CountSchedules, ""), store.Count{})
			sameList(p, "the tenants", call(p, p.caps.Inspector.Tenants, store.TenantsRequest{Consumer: billing, Limit: 10}))
			p.countsDead(store.DeadFilter{}, 0)
		})
	}},
})

// inEveryState gives billing a delivery in each state, named for it, and returns those that
// were leased. With Keys, "behind" is in line behind "leased". Otherwise it is just waiting.
func (p *probe) inEveryState() map[string]store.Delivery {
	p.t.Helper()
	if p.caps.Keys != nil {
		p.subscribeIn(store.Ordered)
	}
	all := []string{"completed", "dead", "failed", "leased", "released"}
	p.put(each(all, rich)...)
	ds := p.take(billing, all...)
	p.put(keyed("behind", rich("leased").Key))
	if p.caps.Keys != nil {
		p.nothingFor(billing)
	}
	p.settle(outcome(ds[0], store.Complete), outcome(ds[1], store.Bury), outcome(ds[2], store.Fail), outcome(ds[4], store.Release))
	p.put(msg("new"))
	byID := map[string]store.Delivery{}
	for _, d := range ds {
		byID[d.Message.ID] = d
	}
	return byID
}

// openDeliveries gathers all pages.
func (p *probe) openDeliveries(req store.DeliveriesRequest) []store.OpenDelivery {
	p.t.Helper()
	all := pages(p, req.Limit, func(last store.OpenDelivery) []store.OpenDelivery {
		req.After = last.Ref
		return call(p, p.caps.Inspector.Deliveries, req)
	})
	rising := slices.IsSortedFunc(all, func(a, b store.OpenDelivery) int { return cmp.Compare(a.Ref.Seq, b.Ref.Seq) })
	p.require(rising, "the Seqs of %s do not rise", show(openIDs(all)))
	return all
}

func openIDs(ds []store.OpenDelivery) []string {
	return each(ds, func(d store.OpenDelivery) string { return d.ID })
}

// countsDead asks nothing of a store without Inspector.
func (p *probe) countsDead(filter store.DeadFilter, n int) {
	p.t.Helper()
	if p.caps.Inspector != nil {
		same(p, fmt.Sprintf("CountDead for %+v", filter), call(p, p.caps.Inspector.CountDead, filter), store.Count{N: int64(n)})
	}
}
