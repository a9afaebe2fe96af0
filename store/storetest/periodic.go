package storetest

import (
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var periodicRules = []rule{
	{"Define", "Define moves the mark to now when the name is new or its spec differs, and otherwise leaves it.", func(p *probe) {
		first := p.define("report", "@daily")
		p.about("Now", first.Now, 0)
		p.about("the Mark of a new name", first.Mark, 0)
		p.require(!first.Mark.After(first.Now), "the Mark %v is after Now, %v", first.Mark, first.Now)
		outlast()
		repeat := p.define("report", "@daily")
		p.sameTime("the Mark after a repeat", repeat.Mark, first.Mark)
		p.require(repeat.Now.After(first.Now), "Now stands still at %v", repeat.Now)

		mark := first.Mark
		for _, c := range [][2]string{{"report", "@DAILY"}, {"report", "@DAILY "}, {"Report", "@DAILY "}, {"report ", "@DAILY "}} {
			outlast()
			next := p.define(c[0], c[1]).Mark
			p.require(next.After(mark), "defining %q as %q left the Mark at %v", c[0], c[1], next)
			mark = next
		}
	}},

	{"OneOwner", "A name belongs to the first type that defines it. Define with another type changes nothing, and reports the owner.", func(p *probe) {
		define := func(name, spec, typ string) store.PeriodicState {
			outlast()
			return call(p, need(p, p.caps.Periodic).Define, store.DefineRequest{Name: name, Spec: spec, Type: typ})
		}
		if define("sample", everySecond, placed).Type == "" {
			p.t.Skip("the store does not report PeriodicState.Type")
		}
		mark := define("report", "@daily", "").Mark
		for _, c := range [][2]string{{"@daily", placed}, {"@hourly", shipped}, {"@daily", ""}, {"@daily", placed}} {
			state := define("report", c[0], c[1])
			what := fmt.Sprintf("after a Define as %q with type %q, the", c[0], c[1])
			same(p, what+" Type", state.Type, placed)
			p.sameTime(what+" Mark", state.Mark, mark)
		}
		p.require(define("report", "@hourly", placed).Mark.After(mark), "the owner could not change the spec")

		owners := make([]string, 4)
		p.together(len(owners), func(i int) { owners[i] = define("contested", everySecond, fmt.Sprint("type ", i)).Type })
		p.require(len(slices.Compact(slices.Clone(owners))) == 1, "overlapping calls were told of the owners %q", owners)
	}},

	{"Fires", "Fire inserts the message and moves the mark to Due, which a repeated Define keeps.", func(p *probe) {
		p.subscribe(billing)
		p.subscribe(email)
		name := awkward[len(awkward)-1]
		due := p.occurrences(name, 2)
		for i, id := range []string{"first", "second"} {
			res := p.fire(name, due[i], rich(id), true)
			p.sameTime("the Mark", res.Mark, due[i])
			p.about("Now", res.Now, 0)
			sameSet(p, "Waiting", res.Waiting, billing, email)
			p.intact(p.takeOne(billing, id).Message, rich(id))
			p.sameTime("the Mark after Define", p.define(name, everySecond).Mark, due[i])
		}
	}},

	{"OnlyAfterTheMark", "Fire changes nothing unless Due is after the mark, so no occurrence is published twice, even after a purge.", func(p *probe) {
		p.subscribe(billing)
		due := p.occurrences("report", 2)
		p.fire("report", due[1], msg("m"), true)
		p.complete(p.takeOne(billing, "m"))
		p.purge(1)
		for _, at := range []time.Time{due[1], due[0], firstTime} {
			res := p.fire("report", at, msg("again"), false)
			p.sameTime("the Mark", res.Mark, due[1])
			sameSet(p, "Waiting", res.Waiting)
		}
		p.nothingFor(billing)
	}},

	{"NotEarlyOrUndefined", "Fire changes nothing if Due is still ahead by the store's clock, or the name is not defined.", func(p *probe) {
		p.subscribe(billing)
		mark := p.define("report", everySecond).Mark
		res := p.fire("report", fromNow(long), msg("early"), false)
		p.sameTime("the Mark", res.Mark, mark)
		p.about("Now", res.Now, 0)
		p.fire("undefined", fromNow(-long), msg("undefined"), false)
		p.nothingFor(billing)
	}},

	{"Unrouted", "Fire moves the mark even if the message is unrouted.", func(p *probe) {
		due := p.occurrences("report", 1)[0]
		res := p.fire("report", due, msg("m"), true)
		p.sameTime("the Mark", res.Mark, due)
		sameSet(p, "Waiting", res.Waiting)
		p.subscribe(billing)
		p.fire("report", due, msg("m"), false)
		p.nothingFor(billing)
	}},

	{"ReplicasRace", "Of the replicas that define a name and fire an occurrence at once, exactly one publishes it.", func(p *probe) {
		need(p, p.caps.Periodic)
		p.subscribe(billing)
		const replicas = 4
		p.together(replicas, func(int) { p.define("report", everySecond) })
		for n, due := range p.occurrences("report", 5) {
			var fired atomic.Int64
			p.together(replicas, func(i int) {
				res := call(p, p.caps.Periodic.Fire, store.FireRequest{Name: "report", Due: due, Message: msg(fmt.Sprint(n, "-", i))})
				if res.Fired {
					fired.Add(1)
				}
			})
			same(p, "the number of replicas that fired", fired.Load(), 1)
			same(p, "the number of messages published", len(p.drain(want(billing))), 1)
		}
	}},
}

const everySecond = "@every 1s"

func (p *probe) define(name, spec string) store.PeriodicState {
	p.t.Helper()
	return call(p, need(p, p.caps.Periodic).Define, store.DefineRequest{Name: name, Spec: spec})
}

// occurrences defines a name, and returns n rising times between its mark and
// the store's now.
func (p *probe) occurrences(name string, n int) []time.Time {
	p.t.Helper()
	mark := p.define(name, everySecond).Mark.Truncate(time.Millisecond)
	due := make([]time.Time, n)
	for i := range due {
		due[i] = mark.Add(time.Duration(i+1) * time.Millisecond)
	}
	p.eventually("the store's clock to pass the mark", func() bool { return p.define(name, everySecond).Now.After(due[n-1]) })
	return due
}

func (p *probe) fire(name string, due time.Time, m store.Message, expected bool) store.FireResult {
	p.t.Helper()
	res := call(p, p.caps.Periodic.Fire, store.FireRequest{Name: name, Due: due, Message: m})
	same(p, fmt.Sprintf("Fired, for message %q,", m.ID), res.Fired, expected)
	return res
}
