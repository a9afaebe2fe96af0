package storetest

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var fleetRules = []rule{
	{"StrictestOrder", "Declare puts in force the strictest order that any process asks for, whichever declared last.", func(p *probe) {
		need(p, p.caps.Keys)
		rising := []store.Order{store.Unordered, store.LatestOnly, store.OrderedPastDead, store.Ordered}
		for i, first := range rising {
			for j, second := range rising {
				consumer := fmt.Sprint("consumer ", i, j)
				p.declare("first", long, asks{consumer: {Order: first}})
				got := p.declare("second", long, asks{consumer: {Order: second}}).InForce[consumer]
				same(p, fmt.Sprintf("the order in force after %d and then %d", first, second), got.Order, rising[max(i, j)])
			}
		}
	}},

	{"OrderTakesEffect", "The order in force decides how deliveries are claimed, also for a consumer that subscribes later.", func(p *probe) {
		p.declareOrder(store.Ordered)
		p.agrees("careless", store.Terms{}, store.Terms{Order: store.Ordered})
		p.subscribe(billing)
		p.subscribe(email)
		p.put(keyed("k1", "k"), keyed("k2", "k"))
		p.run("k1", "k2")
		p.take(email, "k1", "k2")
		if p.caps.Admin != nil {
			same(p, "the Order that Consumers shows", p.consumers()[billing].Order, store.Ordered)
		}
	}},

	{"EachConsumerApart", "InForce has the terms of each consumer that the request named, and no other. Names are compared byte for byte.", func(p *probe) {
		all := asks{}
		for i, name := range awkward {
			all[name] = store.Terms{Retention: time.Duration(i+1) * long}
			p.declare(name, long, asks{name: all[name]})
		}
		for name, terms := range all {
			same(p, fmt.Sprintf("the terms of %q", name), p.declare("modest", long, asks{name: {}}).InForce[name], terms)
		}
		got := p.declare("greedy", long, all).InForce
		p.require(maps.Equal(got, all), "InForce is %v, want %v", got, all)
	}},

	{"OnlyCurrentDeclarations", "A declaration counts until its process replaces it or its time runs out.", func(p *probe) {
		need(p, p.caps.Keys)
		strict, modest := store.Terms{Order: store.Ordered, Retention: 2 * long}, store.Terms{Retention: long}
		for _, end := range []func(){
			func() { p.declare("strict", long, asks{billing: modest}) },
			func() { p.declare("strict", long, asks{email: strict}) },
			func() { p.declare("strict", long, nil) },
			func() { p.declare("strict", brief, asks{billing: strict}); outlast() },
		} {
			p.agrees("strict", strict, strict)
			p.agrees("strict", strict, strict)
			p.agrees("modest", modest, strict)
			end()
			p.agrees("modest", modest, modest)
		}
		p.subscribe(billing)
		p.put(keyed("k1", "k"), keyed("k2", "k"))
		p.take(billing, "k1", "k2")
	}},

	{"TermsOutliveDeclarations", "Terms stay in force when every process has stopped or died, until a later Declare names the consumer.", func(p *probe) {
		need(p, p.caps.Keys)
		p.subscribe(billing)
		terms := asks{billing: {Order: store.Ordered, Retention: long}}
		p.declare("stops", long, terms)
		p.declare("dies", brief, terms)
		p.declare("stops", long, nil)
		p.purge(0)
		p.declare("bystander", long, asks{email: {}})
		p.put(keyed("k1", "k"), keyed("k2", "k"))
		p.run("k1", "k2")
		p.purge(0)
		p.declare("successor", long, asks{billing: {}})
		p.purge(2)
	}},

	{"AnnouncedWithoutDeclaring", "The order is not weakened while a process that has not declared has a current announcement for the consumer.", func(p *probe) {
		need(p, p.caps.Admin)
		need(p, p.caps.Fleet)
		p.subscribeIn(store.OrderedPastDead)
		p.announce("elsewhere", long, sub(email, placed))
		p.announce("silent", long, sub(billing, shipped))
		p.agrees("declares", store.Terms{}, store.Terms{Order: store.OrderedPastDead})
		p.put(keyed("k1", "k"), keyed("k2", "k"))
		p.run("k1", "k2")
		ordered := store.Terms{Order: store.Ordered}
		p.agrees("declares", ordered, ordered)

		p.announce("declares", long, sub(billing, placed))
		p.announce("silent", brief, sub(billing, shipped))
		outlast()
		p.agrees("declares", store.Terms{}, store.Terms{})
	}},

	{"Concurrent", "However declarations overlap, the strictest terms among them end up in force.", func(p *probe) {
		need(p, p.caps.Keys)
		need(p, p.caps.Fleet)
		const rivals = 4
		p.subscribe(billing)
		for round := range 2 * rivals {
			p.together(rivals, func(i int) {
				var terms store.Terms
				if i == round%rivals {
					terms = store.Terms{Order: store.Ordered, Retention: long}
				}
				p.declare(fmt.Sprint("process ", i), long, asks{billing: terms, email: terms})
			})
			msgs := keyedBatch(fmt.Sprint("key", round), 2)
			p.put(msgs...)
			p.run(ids(msgs)...)
			p.purge(0)
		}
	}},

	{"Unserved", "Unserved lists the named consumers' subscriptions that have a claimable delivery and no current announcement.", func(p *probe) {
		need(p, p.caps.Admin)
		unserved := func(expected ...store.Subscription) {
			p.t.Helper()
			sameSet(p, "Unserved", p.declare("process", long, asks{billing: {}}).Unserved, expected...)
		}
		p.subscribe(billing, placed, shipped, unheard)
		p.subscribe(email)
		unserved()
		p.put(msg("a"), msg("b"), typed("failed", shipped), typed("dead", shipped), typed("leased", shipped))
		unserved(sub(billing, placed), sub(billing, shipped))

		p.announce("other", long, sub(billing, placed), sub(email, shipped))
		unserved(sub(billing, shipped))
		ds := p.takeWant(want(billing, shipped), "failed", "dead", "leased")
		p.settle(outcome(ds[0], store.Fail), outcome(ds[1], store.Bury))
		unserved()

		p.announce("other", brief, sub(billing, placed))
		outlast()
		unserved(sub(billing, placed))
	}},
}

var retentionRules = []rule{
	{"LongestOfTheProcesses", "Purge keeps a consumer's messages for the longest retention that its processes ask for, and a service can shorten its own.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("before"))
		p.run("before")
		patient := store.Terms{Retention: long}
		p.agrees("patient", patient, patient)
		p.agrees("hasty", store.Terms{Retention: brief}, patient)
		p.put(msg("after"))
		p.run("after")
		p.purge(0)
		p.stillHeld("before", "after")

		p.agrees("patient", store.Terms{}, store.Terms{Retention: brief})
		same(p, "the number removed as an hour old", p.purgePass(long, 10), 0)
		p.purge(2)
	}},

	{"LongestOfTheConsumers", "Purge keeps a message for the longest retention among its own consumers, and gets past those that it keeps.", func(p *probe) {
		p.declare("archive", long, asks{billing: {Retention: math.MaxInt64}})
		p.declare("mailer", long, asks{email: {Retention: brief}})
		p.subscribe(billing, placed)
		p.subscribe(email)
		kept, mixed := batch("kept", large), batch("mixed", 20)
		for i := 0; i < len(mixed); i += 2 {
			mixed[i].Type = shipped
		}
		p.put(kept...)
		p.put(mixed...)
		p.complete(slices.Concat(p.drain(want(billing)), p.drain(want(email)))...)
		outlast()
		same(p, "the number removed by a pass", p.purgePass(brief, 7), len(mixed)/2)
		p.stillHeld(append(ids(kept), mixed[1].ID)...)
		p.declare("archive", long, asks{billing: {}})
		p.purge(large + len(mixed)/2)
	}},

	{"Schedules", "Purge keeps a cancelled schedule for the longest retention among the subscribers of its type, and a promoted one like any message.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.declare("process", long, asks{billing: {Retention: long}, email: {}})
		p.subscribe(billing, placed)
		p.subscribe(email)
		for _, typ := range []string{placed, shipped, unheard} {
			p.schedule(s, typed(typ, typ), firstTime)
			p.cancels(s, typ, true)
		}
		p.schedule(s, msg("promoted"), firstTime)
		p.promote(1)
		p.complete(p.takeOne(billing, "promoted"), p.takeOne(email, "promoted"))
		p.purge(2)
		p.stillHeld(placed, "promoted")
		p.declare("process", long, asks{billing: {}})
		p.purge(2)
	}},
}

// asks is what a process asks for, by consumer name.
type asks = map[string]store.Terms

func (p *probe) declare(process string, d time.Duration, asked asks) store.DeclareResult {
	p.t.Helper()
	res := call(p, need(p, p.caps.Fleet).Declare, store.DeclareRequest{Process: process, Asks: asked, Duration: d})
	sameSet(p, "the consumers in InForce", slices.Collect(maps.Keys(res.InForce)), slices.Collect(maps.Keys(asked))...)
	return res
}

// agrees has a process ask for terms for billing, and checks those then in force.
func (p *probe) agrees(process string, asked, inForce store.Terms) {
	p.t.Helper()
	got := p.declare(process, long, asks{billing: asked}).InForce[billing]
	same(p, fmt.Sprintf("what is in force after %q asked for %+v", process, asked), got, inForce)
}

// declareOrder changes billing's order, as the only process that asks for one.
func (p *probe) declareOrder(order store.Order) {
	p.t.Helper()
	need(p, p.caps.Keys)
	p.agrees("process", store.Terms{Order: order}, store.Terms{Order: order})
}

func (p *probe) announce(process string, d time.Duration, serves ...store.Subscription) {
	p.t.Helper()
	req := store.AnnounceRequest{Process: process, Serves: serves, Duration: d}
	p.succeeds("Admin.Announce", func() error { return p.caps.Admin.Announce(p.ctx, req) })
}
