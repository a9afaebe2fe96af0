package storetest

import (
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// skew is the most that the store's clock may be ahead of the test's.
const skew = 10 * time.Second

var schedulerRules = []rule{
	{"NotEarly", "Promote takes no schedule before its time, and nothing is delivered before it is promoted.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.subscribe(billing)
		p.schedule(s, msg("hour"), fromNow(long).In(time.FixedZone("", -8*3600)))
		p.schedule(s, msg("year 9999"), lastTime)
		p.promote(0)
		p.schedule(s, msg("soon"), fromNow(grace))
		p.nothingFor(billing)
		p.eventually("a schedule to fall due", func() bool { return call(p, s.Promote, store.PromoteRequest{Limit: 10}).Promoted > 0 })
		p.take(billing, "soon")

		// No case lasts until the first of these. A slow one may reach the second,
		// so the time is read after the call.
		for _, ahead := range []time.Duration{2 * patience, skew + time.Second} {
			at := fromNow(ahead)
			p.schedule(s, msg(ahead.String()), at)
			promoted := call(p, s.Promote, store.PromoteRequest{Limit: 10}).Promoted
			early := time.Until(at)
			p.require(promoted == 0 || early <= skew, "a schedule was promoted at least %v early", early)
		}
	}},

	{"Promotes", "Promote inserts a due schedule once, intact, with a new Seq, for the subscriptions of that moment.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.subscribe(billing)
		msgs := oddMessages()
		for i, m := range msgs {
			p.schedule(s, m, []time.Time{fromNow(-long).In(time.FixedZone("", 8*3600)), firstTime, {}}[i%3])
		}
		p.subscribe(email)
		before := p.put(msg("plain")).Placements[0].Seq
		p.take(billing, "plain")

		sameSet(p, "Waiting", p.promote(len(msgs)).Waiting, billing, email)
		sameSet(p, "Waiting of a repeat", p.promote(0).Waiting)
		for i, d := range p.take(billing, ids(msgs)...) {
			p.intact(d.Message, msgs[i])
			p.require(d.Lease.Seq > before, "%q was promoted with Seq %d, after an insert that got %d", d.Message.ID, d.Lease.Seq, before)
		}
		p.take(email, append(ids(msgs), "plain")...)
	}},

	{"EarliestFirst", "Promote takes at most Limit schedules, the earliest first, and numbers them in that order.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.subscribe(billing)
		base := fromNow(-long)
		for _, i := range []int{2, 4, 0, 3, 1} {
			p.schedule(s, typed(fmt.Sprint(9-i), []string{placed, shipped}[i%2]), base.Add(time.Duration(i)*time.Microsecond))
		}
		same(p, "Promoted", call(p, s.Promote, store.PromoteRequest{Limit: 3}).Promoted, 3)
		seqs := each(p.take(billing, "9", "8", "7"), func(d store.Delivery) int64 { return d.Lease.Seq })
		p.require(slices.IsSorted(seqs), "in the order of their times, the schedules got Seqs %d", seqs)
		p.promote(2)
	}},

	{"SameInstant", "Schedules that one process made for the same instant are promoted in the order in which it made them, also where Limit falls among them.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.subscribe(billing)
		at := fromNow(-long)
		all := []string{"f", "b", "j", "a", "h", "d", "k", "c", "i", "e", "g"} // neither rising nor falling
		for i, id := range all {
			p.schedule(s, typed(id, []string{shipped, placed, placed}[i%3]), at)
		}
		for part := range slices.Chunk(all, 4) {
			same(p, "Promoted", call(p, s.Promote, store.PromoteRequest{Limit: 4}).Promoted, len(part))
			seqs := each(p.take(billing, part...), func(d store.Delivery) int64 { return d.Lease.Seq })
			p.require(slices.IsSorted(seqs), "in the order in which they were made, the schedules got Seqs %d", seqs)
		}
	}},

	{"UnroutedWaits", "A due schedule whose type has no subscription keeps waiting, and does not hold up the others.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.subscribe(billing)
		for _, id := range []string{"a", "b", "c"} {
			p.schedule(s, typed(id, unheard), fromNow(-2*long))
		}
		p.schedule(s, msg("routed"), fromNow(-long))
		same(p, "Promoted", call(p, s.Promote, store.PromoteRequest{Limit: 2}).Promoted, 1)
		p.promote(0)
		p.cancels(s, "c", true)
		p.subscribe(email, unheard)
		p.promote(2)
		p.takeWant(want(email, unheard), "a", "b")
	}},

	{"Next", "Next is zero when no schedule lies ahead, and otherwise positive and at most the time until the earliest.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.subscribe(billing)
		same(p, "Next", p.promote(0).Next, 0)
		p.schedule(s, msg("year 9999"), lastTime)
		next := p.promote(0).Next
		p.require(next > 0, "with a schedule in the year 9999, Next is %v", next)
		p.schedule(s, typed("stuck", unheard), fromNow(-long))
		p.schedule(s, msg("due"), fromNow(-long))
		p.schedule(s, msg("hour"), fromNow(long))
		next = p.promote(1).Next
		p.require(next > 0 && next <= long+patience, "with a schedule an hour ahead, Next is %v", next)
	}},

	{"Replaces", "Schedule replaces a waiting schedule of the same id and type, and a cancelled one of any type.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.subscribe(billing)
		p.schedule(s, msg("sooner"), fromNow(long))
		at := fromNow(-long)
		p.schedule(s, rich("sooner"), at)
		p.schedule(s, rich("sooner"), at)
		p.schedule(s, msg("later"), at)
		p.schedule(s, msg("later"), fromNow(long))
		p.schedule(s, rich("revived"), fromNow(long))
		p.cancels(s, "revived", true)
		p.schedule(s, typed("revived", shipped), at)
		p.purge(0)

		p.promote(2)
		ds := p.take(billing, "sooner", "revived")
		p.intact(ds[0].Message, rich("sooner"))
		p.intact(ds[1].Message, typed("revived", shipped))
	}},

	{"RepeatKeepsCancelled", "A late repeat of Schedule, known by its Nonce and type, does not bring back what was cancelled meanwhile.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.subscribe(billing)
		req := store.ScheduleRequest{Message: withNonce(msg("a"), 5), At: fromNow(-long)}
		p.schedule(s, req.Message, req.At)
		p.cancels(s, "a", true)
		same(p, "the Placement of the repeat", withoutHolder(call(p, s.Schedule, req)),
			store.Placement{Status: store.Duplicate, HolderType: placed, HolderNonce: 5, HolderCancelled: true})
		p.promote(0)
		p.schedule(s, withNonce(msg("a"), 6), req.At)
		p.promote(1)
	}},

	{"SharesIDs", "Schedules and messages share one space of ids. Any holder that Schedule may not replace makes a Duplicate.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.subscribe(billing)
		p.put(withNonce(msg("inserted"), 5))
		p.schedule(s, withNonce(msg("promoted"), 5), fromNow(-long))
		p.promote(1)
		p.schedule(s, withNonce(msg("waiting"), 5), fromNow(long))
		p.schedule(s, withNonce(msg("cancelled"), 5), fromNow(long))
		p.cancels(s, "cancelled", true)
		ds := p.take(billing, "inserted", "promoted")

		for id, seq := range map[string]int64{"inserted": ds[0].Lease.Seq, "promoted": ds[1].Lease.Seq, "waiting": 0, "cancelled": 0} {
			holder := store.Placement{Status: store.Duplicate, Seq: seq, HolderType: placed, HolderNonce: 5, HolderCancelled: id == "cancelled"}
			same(p, "the Placement of an insert of "+id, withoutHolder(p.insert(typed(id, shipped)).Placements[0]), holder)
			if id == "cancelled" {
				continue
			}
			req := store.ScheduleRequest{Message: msg(id), At: fromNow(-long)}
			if id == "waiting" {
				req.Message.Type = shipped
			}
			same(p, "the Placement of a schedule of "+id, withoutHolder(call(p, s.Schedule, req)), holder)
		}
		p.promote(0)
		p.nothingFor(billing)
	}},

	{"Cancel", "Cancel stops a waiting schedule, due or not, and reports true only if this call did so.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.subscribe(billing)
		p.put(msg("inserted"))
		for _, id := range awkward[:6] {
			p.schedule(s, msg(id), fromNow(-long))
		}
		p.cancels(s, awkward[0], true)
		p.cancels(s, awkward[0], false)
		p.cancels(s, "%", false)
		p.cancels(s, "inserted", false)
		p.promote(5)
		p.cancels(s, awkward[1], false)
		p.take(billing, append([]string{"inserted"}, awkward[1:6]...)...)
	}},

	{"Purge", "Purge keeps waiting schedules, and counts the age of the others from when they were promoted or cancelled.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.subscribe(billing)
		p.schedule(s, msg("promoted"), firstTime)
		p.promote(1)
		p.complete(p.takeOne(billing, "promoted"))
		for id, at := range map[string]time.Time{"overdue": firstTime, "waiting": lastTime, "cancelled overdue": firstTime, "cancelled": lastTime} {
			p.schedule(s, msg(id), at)
		}
		p.cancels(s, "cancelled overdue", true)
		p.cancels(s, "cancelled", true)
		same(p, "the number removed as an hour old", p.purgePass(long, 10), 0)
		p.purge(3)
		p.stillHeld("overdue", "waiting")
		p.put(msg("promoted"), msg("cancelled overdue"), msg("cancelled"))
	}},

	{"CancelRacesPromote", "For each schedule exactly one Promote or one Cancel wins.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.subscribe(billing)
		all := ids(batch("m", 20))
		var promoted atomic.Int64
		var cancelled [2][]string
		for round, id := range all {
			p.schedule(s, msg(id), firstTime)
			p.together(4, func(i int) {
				cancels := i < len(cancelled)
				if cancels == (round%2 == 0) { // the sides take turns to start late, by ever more
					time.Sleep(time.Duration(round) * 100 * time.Microsecond)
				}
				if !cancels {
					promoted.Add(int64(call(p, s.Promote, store.PromoteRequest{Limit: 1}).Promoted))
				} else if call(p, s.Cancel, id) {
					cancelled[i] = append(cancelled[i], id)
				}
			})
		}
		promoted.Add(int64(call(p, s.Promote, store.PromoteRequest{Limit: len(all)}).Promoted))

		delivered := deliveredIDs(p.drain(want(billing)))
		sameSet(p, "the delivered and the cancelled together", slices.Concat(delivered, cancelled[0], cancelled[1]), all...)
		same(p, "the sum of Promoted", int(promoted.Load()), len(delivered))
	}},

	{"ScheduleRacesInsert", "When Schedule and Insert race for one id, exactly one stores it.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.subscribe(billing)
		msgs := batch("m", 10)
		for _, m := range msgs {
			got := make([]store.Placement, 2)
			p.together(2, func(i int) {
				if i == 0 {
					got[i] = p.insert(m).Placements[0]
				} else {
					got[i] = call(p, s.Schedule, store.ScheduleRequest{Message: m, At: firstTime})
				}
			})
			sameSet(p, "the statuses of the two", statuses(got), stored, duplicate)
		}
		call(p, s.Promote, store.PromoteRequest{Limit: len(msgs)})
		p.take(billing, ids(msgs)...)
	}},
}

// schedule stores a schedule that must be accepted.
func (p *probe) schedule(w store.ScheduleWriter, m store.Message, at time.Time) {
	p.t.Helper()
	got := call(p, w.Schedule, store.ScheduleRequest{Message: m, At: at})
	same(p, fmt.Sprintf("the Placement of schedule %q", m.ID), got, store.Placement{Status: store.Stored})
}

func (p *probe) cancels(w store.ScheduleWriter, id string, expected bool) {
	p.t.Helper()
	same(p, fmt.Sprintf("the answer to Cancel(%q)", id), call(p, w.Cancel, id), expected)
}

// promote takes all that is due, which must be n schedules.
func (p *probe) promote(n int) store.PromoteResult {
	p.t.Helper()
	res := call(p, p.caps.Scheduler.Promote, store.PromoteRequest{Limit: 1000})
	same(p, "Promoted", res.Promoted, n)
	return res
}
