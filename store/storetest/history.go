package storetest

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

type tallies = map[string]store.Tally

// sample has a different number in each field. Its seconds add up exactly.
var sample = store.Tally{Completed: 1, Failed: 2, Dead: 3, Expired: 4, Dispatches: 5, Waited: 6.5, Ran: 0.25}

var historyRules = needing(func(p *probe) { need(p, p.caps.History); p.subscribe(billing) }, []rule{
	{"Adds", "Record adds each consumer's tally to its minute and its hour. Read gives one consumer's, or all by consumer and time.", func(p *probe) {
		huge := store.Tally{Completed: 1 << 40, Dispatches: 1 << 40, Waited: 1 << 40, Ran: 1 << 39}
		many := tallies{billing: sample}
		for _, name := range awkward {
			p.subscribe(name)
			many[name] = huge
		}
		same(p, "the sum of an empty history", sumOf(p.history("", time.Hour, 2)), store.Tally{})
		p.record(0, many)
		p.record(0, nil)
		p.record(0, tallies{billing: sample})
		for _, step := range []time.Duration{time.Minute, time.Hour} {
			same(p, fmt.Sprint("the sum of billing's points by ", step), sumOf(p.history(billing, step, 3)), plus(sample, sample))
			all := p.history("", step, 3)
			for _, name := range awkward {
				own := slices.DeleteFunc(slices.Clone(all), func(pt store.Point) bool { return pt.Consumer != name })
				same(p, fmt.Sprintf("the sum of the points of %q by %v", name, step), sumOf(own), huge)
			}
		}
		same(p, "the number of points of an unknown consumer", len(p.history("stranger", time.Minute, 3)), 0)
	}},

	{"Ago", "A tally goes to the minute and the hour that lie Ago back. A day is kept by the minute and a week by the hour, and Steps bounds a read.", func(p *probe) {
		const day = 24 * time.Hour
		agos := []time.Duration{7 * day, day, 10 * time.Minute}
		for _, ago := range agos {
			p.record(ago, tallies{billing: sample})
		}
		for _, c := range []struct {
			step  time.Duration
			steps int
			agos  []time.Duration
		}{
			{time.Minute, 10, nil}, {time.Minute, 15, agos[2:]}, {time.Minute, 24*60 + 5, agos[1:]},
			{time.Hour, 24, agos[2:]}, {time.Hour, 7*24 + 2, agos},
		} {
			points := slices.DeleteFunc(p.history(billing, c.step, c.steps), func(pt store.Point) bool { return pt.Tally == store.Tally{} })
			same(p, fmt.Sprintf("the number of tallies in %d steps of %v", c.steps, c.step), len(points), len(c.agos))
			for i, pt := range points {
				same(p, "a point's Tally", pt.Tally, sample)
				late := time.Since(pt.Start) - c.agos[i]
				p.require(late > -skew && late < c.step+2*patience, "a tally from %v ago is in the %v from %v", c.agos[i], c.step, pt.Start.UTC())
			}
		}
	}},

	{"Backlog", "The first Record in a minute notes every consumer's deliveries that are neither finished nor dead. Later ones leave that count.", func(p *probe) {
		p.inEveryState()
		p.subscribe(email, unheard)
		p.put(typed("x", unheard))
		p.record(0, nil)
		p.put(typed("y", unheard))
		p.record(0, tallies{email: sample})

		first := p.counted(email, time.Minute)
		same(p, "email's first Backlog", first[0].Backlog, 1)
		for _, step := range []time.Duration{time.Minute, time.Hour} {
			pt := p.counted(billing, step)[0]
			same(p, fmt.Sprint("billing's Backlog by ", step), pt.Backlog, 5)
			p.about("CountedAt", pt.CountedAt, 0)
		}
		hours := p.counted(email, time.Hour)
		same(p, "the Backlog of email's latest hour", hours[len(hours)-1].Backlog, first[len(first)-1].Backlog)
	}},

	{"AtOnce", "Overlapping calls of Record lose no tally, and do not add up their counts of the backlog.", func(p *probe) {
		p.subscribe(email)
		p.put(msg("a"), msg("b"))
		var total store.Tally
		for range 6 {
			total = plus(total, sample)
		}
		p.together(6, func(int) { p.record(0, tallies{billing: sample, email: sample}) })
		for _, step := range []time.Duration{time.Minute, time.Hour} {
			same(p, fmt.Sprint("the sum by ", step), sumOf(p.history(email, step, 3)), total)
			same(p, fmt.Sprint("the Backlog by ", step), p.counted(billing, step)[0].Backlog, 2)
		}
	}},

	{"OutlivesMessages", "Purge removes no history.", func(p *probe) {
		p.put(msg("m"))
		p.run("m")
		p.record(0, tallies{billing: sample})
		p.purge(1)
		same(p, "the sum", sumOf(p.history(billing, time.Minute, 3)), sample)
	}},

	{"Waited", "Delivery.Waited counts from when the delivery became due: its insert, or the end of its delay.", func(p *probe) {
		waits := func(delay time.Duration, makeDue func()) store.Delivery {
			start := time.Now()
			makeDue()
			time.Sleep(delay + grace)
			d := p.takeOne(billing, "m")
			least, most := grace-brief, time.Since(start)-delay+brief
			p.require(d.Waited >= least && d.Waited <= most, "Waited is %v, want from %v to %v", d.Waited, least, most)
			return d
		}
		d := waits(0, func() { p.put(msg("m")) })
		waits(grace, func() { p.settle(failFor(d, grace)) })
	}},
})

func (p *probe) record(ago time.Duration, t tallies) {
	p.t.Helper()
	p.succeeds("History.Record", func() error {
		return p.caps.History.Record(p.ctx, store.RecordRequest{Tallies: t, Ago: ago})
	})
}

// history reads points, and checks what holds for every read.
func (p *probe) history(consumer string, step time.Duration, steps int) []store.Point {
	p.t.Helper()
	res := call(p, p.caps.History.Read, store.HistoryRequest{Consumer: consumer, Step: step, Steps: steps})
	p.about("Now", res.Now, 0)
	oldest := res.Now.Truncate(step).Add(-time.Duration(steps-1) * step)
	for i, pt := range res.Points {
		what := fmt.Sprintf("the point of %q at %v", pt.Consumer, pt.Start.UTC())
		p.require(consumer == "" || pt.Consumer == consumer, "%s was not asked for", what)
		p.require(pt.Start.Equal(pt.Start.Truncate(step)), "%s does not start at a multiple of %v", what, step)
		p.require(!pt.Start.Before(oldest) && !pt.Start.After(res.Now), "%s is not in the %d steps of %v up to %v", what, steps, step, res.Now.UTC())
		if i > 0 {
			before := res.Points[i-1]
			p.require(cmp.Or(cmp.Compare(before.Consumer, pt.Consumer), before.Start.Compare(pt.Start)) < 0, "%s is repeated or out of order", what)
		}
	}
	return res.Points
}

// counted returns the latest points that have a count of the backlog. There must be one.
func (p *probe) counted(consumer string, step time.Duration) []store.Point {
	p.t.Helper()
	points := slices.DeleteFunc(p.history(consumer, step, 3), func(pt store.Point) bool { return pt.CountedAt.IsZero() })
	p.require(len(points) > 0, "no point of %q by %v has a count of the backlog", consumer, step)
	return points
}

func plus(a, b store.Tally) store.Tally {
	return store.Tally{
		Completed: a.Completed + b.Completed, Failed: a.Failed + b.Failed, Dead: a.Dead + b.Dead, Expired: a.Expired + b.Expired,
		Dispatches: a.Dispatches + b.Dispatches, Waited: a.Waited + b.Waited, Ran: a.Ran + b.Ran,
	}
}

func sumOf(points []store.Point) (sum store.Tally) {
	for _, pt := range points {
		sum = plus(sum, pt.Tally)
	}
	return sum
}
