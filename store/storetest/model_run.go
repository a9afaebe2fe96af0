package storetest

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"pgregory.net/rapid"

	"github.com/msgflux-go/msgflux/store"
)

var modelRules = each([]int{1, 2, 3, 4}, func(seed int) rule {
	return rule{
		fmt.Sprint("Seed", seed),
		"After any sequence of calls, a store answers as a plain model of the contract does.",
		func(p *probe) { walkModel(p, seed, false) },
	}
})

// walk makes random calls on a store and on the model, and compares the answers.
type walk struct {
	*probe
	model   model
	given   []store.Delivery // every lease so far, stale ones too
	tenants []string         // nil in a walk without shares
	serial  int
	trace   []string
}

func walkModel(p *probe, seed int, sharing bool) {
	const steps = 120
	w := &walk{probe: p, model: model{messages: map[string]*modelMessage{}, holds: map[store.Scope]*modelHold{}}}
	defer func() {
		if p.failed.Load() {
			p.t.Logf("the calls so far:\n%s", strings.Join(w.trace, "\n"))
		}
	}()
	if p.caps.Keys != nil {
		w.model.orders = map[string]store.Order{email: store.Ordered}
		p.setOrders(w.model.orders)
	}
	w.add(sub(billing, placed))
	w.add(sub(email, placed))
	w.add(sub(email, shipped))

	moves := []func(*step){w.insert, w.insert, w.insert, w.claim, w.claim, w.claim, w.claim, w.settle, w.settle, w.settle, w.settle, w.renew, w.purge}
	if p.caps.Scheduler != nil {
		moves = append(moves, w.schedule, w.schedule, w.cancel, w.promote)
	}
	if p.caps.Admin != nil {
		moves = append(moves, w.repair)
	}
	if sharing {
		w.startSharing()
		moves = append(moves, w.claim, w.claim, w.reshare)
		if p.caps.Holds != nil {
			moves = append(moves, w.hold, w.hold)
		}
	}

	// rapid.Check takes its seed and its number of runs from flags, which belong to
	// the caller's tests. An example is the same every time.
	for i, s := range rapid.SliceOfN(anyStep, steps, steps).Example(seed) {
		if i == steps/2 {
			w.add(sub(billing, shipped))
		}
		pick(s, moves...)(s)
	}
	if sharing {
		w.stopSharing()
	}
	for _, consumer := range []string{billing, email} {
		w.logf("drain %s", consumer)
		p.take(consumer, slices.Collect(maps.Keys(w.model.claimable(want(consumer))))...)
	}
}

// step holds the choices of one move. What they choose among depends on what the
// store has answered so far.
type step struct {
	choices []int
	used    int
}

var anyStep = rapid.Map(rapid.SliceOfN(evenChoice, 31, 31), func(choices []int) *step { return &step{choices: choices} })

// evenChoice is built from bits because rapid's integers favour small values.
var evenChoice = rapid.Map(rapid.SliceOfN(rapid.Bool(), 12, 12), func(bits []bool) (n int) {
	for _, bit := range bits {
		if n *= 2; bit {
			n++
		}
	}
	return n
})

func pick[T any](s *step, options ...T) T {
	s.used++
	return options[s.choices[s.used%len(s.choices)]%len(options)]
}

func (w *walk) logf(format string, args ...any) {
	w.trace = append(w.trace, fmt.Sprintf(format, args...))
}

func (w *walk) add(s store.Subscription) {
	w.logf("subscribe %+v", s)
	w.subscribe(s.Consumer, s.Type)
	w.model.subscriptions = append(w.model.subscriptions, s)
}

// reusedIDs are few, so that duplicates, replacements and reuse after a purge are common.
var reusedIDs = strings.Fields("a b c d e f g h")

func (w *walk) message(s *step, reuse bool) store.Message {
	w.serial++
	id := fmt.Sprint("m", w.serial)
	if reuse {
		id = pick(s, reusedIDs...)
	}
	m := withKey(typed(id, pick(s, placed, shipped)), pick(s, "", "", "j", "k", fmt.Sprint("key", w.serial%7)))
	if w.tenants != nil {
		m.Tenant = pick(s, w.tenants...)
	}
	return withNonce(m, int64(w.serial))
}

func (w *walk) insert(s *step) {
	msgs := []store.Message{w.message(s, true)}
	for range pick(s, 0, 0, 1, 2, 3, 5, 8, 70) {
		msgs = append(msgs, w.message(s, false))
	}
	slices.Reverse(msgs[:pick(s, 0, len(msgs)/2, len(msgs))])
	if pick(s, false, false, true) {
		msgs = append(msgs, typed("lost", unheard))
	}
	before := len(w.model.deliveries)
	expected := each(msgs, w.model.insert)

	if w.caps.Leaser == nil || pick(s, false, true) {
		w.logf("insert %s", show(each(msgs, describe)))
		sameList(w.probe, "the statuses", statuses(w.probe.insert(msgs...).Placements), expected...)
		return
	}
	offer := offerAll(pick(s, billing, email), pick(s, 1, (len(msgs)+1)/2, len(msgs)))
	w.logf("insert %s, offering the first %d to %s", show(each(msgs, describe)), len(offer.Messages), offer.Consumer)
	res, held := w.insertLeased(long, msgs, offer)
	sameList(w.probe, "the statuses", statuses(res.Placements), expected...)
	leasable := map[string]*modelDelivery{}
	for _, d := range w.model.deliveries[before:] {
		if d.consumer == offer.Consumer && !w.model.declines(d.consumer) && !w.model.inLine(d) && slices.Contains(ids(msgs[:len(offer.Messages)]), d.message.ID) {
			leasable[d.message.ID] = d
		}
	}
	w.record(held, leasable, long, true)
}

func describe(m store.Message) string {
	return m.ID + " " + m.Type + " key=" + m.Key + " tenant=" + m.Tenant
}

func (w *walk) claim(s *step) {
	wanted := want(pick(s, billing, email), pick(s, nil, nil, []string{placed}, []string{shipped})...)
	wanted.Limit = pick(s, 1, 2, 5, 20, 100)
	lease := pick(s, long, long, long, brief)
	w.logf("claim up to %d of %s for %s, for %v", wanted.Limit, wanted.Types, wanted.Consumer, lease)
	res := w.probe.claim(lease, wanted)
	w.record(res.Deliveries, w.model.claimable(wanted), lease, len(res.More) == 0)
}

// record checks new leases against those allowed, and enters them in the model.
func (w *walk) record(ds []store.Delivery, allowed map[string]*modelDelivery, lease time.Duration, all bool) {
	w.logf("    leased %s", show(deliveredIDs(ds)))
	for _, got := range ds {
		d := allowed[got.Message.ID]
		w.require(d != nil, "%q was leased, and should not have been", got.Message.ID)
		w.require(!w.model.keptBack(d), "%q was leased, though a limit or a hold keeps it back", got.Message.ID)
		if d.state == store.Processing {
			d.counts.Lapses++
		}
		w.intact(got.Message, d.message.Message)
		same(w.probe, "the Counts of "+got.Message.ID, got.Counts, d.counts)
		d.state, d.lease, d.lapsed = store.Processing, got.Lease, false
		same(w.probe, "ProbesConsumer and ProbesTenant of "+got.Message.ID, [2]bool{got.ProbesConsumer, got.ProbesTenant}, w.model.noteProbe(d))
	}
	if all {
		left := without(slices.Sorted(maps.Keys(allowed)), deliveredIDs(ds))
		left = slices.DeleteFunc(left, func(id string) bool { return w.model.keptBack(allowed[id]) })
		w.require(len(left) == 0, "%s should have been leased too", show(left))
	}
	for _, got := range ds {
		allowed[got.Message.ID].lapsed = lease == brief
	}
	w.given = append(w.given, ds...)
	if lease == brief && len(ds) > 0 {
		outlast()
	}
}

func (w *walk) settle(s *step) {
	if len(w.given) == 0 {
		return
	}
	// Some of the current leases, and any one other: if possible, one that was taken over.
	others := slices.DeleteFunc(slices.Clone(w.given), func(d store.Delivery) bool { return !w.model.takenOver(d.Lease) })
	if len(others) == 0 {
		others = w.given
	}
	chosen := []store.Delivery{pick(s, others...)}
	every := pick(s, 1, 2, 5)
	for i, d := range w.given {
		if i%every == 0 && d.Lease != chosen[0].Lease && w.model.held(d.Lease) != nil {
			chosen = append(chosen, d)
		}
	}
	var stale []store.Lease
	outcomes := each(chosen, func(d store.Delivery) store.Outcome {
		o := outcome(d, pick(s, append([]store.Action{store.Complete, store.Complete, store.Complete}, actions...)...))
		if o.Action == store.Fail {
			o.Delay = pick(s, brief, brief, brief, long)
		}
		w.logf("settle %s for %s: %s %v", d.Message.ID, d.Lease.Consumer, actionNames[o.Action], o.Delay)
		if !w.model.settle(o) {
			stale = append(stale, o.Lease)
		}
		return o
	})
	sameSet(w.probe, "the leases that Settle called stale", w.trySettle(outcomes...), stale...)
	if slices.ContainsFunc(outcomes, func(o store.Outcome) bool { return o.Delay == brief }) {
		outlast()
	}
}

var actionNames = map[store.Action]string{
	store.Complete: "Complete", store.Fail: "Fail", store.Bury: "Bury", store.Release: "Release", store.Keep: "Keep",
}

// renew takes all the leases of one token, since a store may extend them all anyway.
func (w *walk) renew(s *step) {
	if len(w.given) == 0 {
		return
	}
	token := pick(s, w.given[len(w.given)/2:]...).Lease.Token
	ds := slices.DeleteFunc(slices.Clone(w.given), func(d store.Delivery) bool { return d.Lease.Token != token })
	w.logf("renew %s for %s", show(deliveredIDs(ds)), ds[0].Lease.Consumer)
	var stale []store.Lease
	for _, lease := range leases(ds...) {
		if d := w.model.held(lease); d != nil {
			d.lapsed = false
		} else {
			stale = append(stale, lease)
		}
	}
	sameSet(w.probe, "the leases that Renew called stale", w.probe.renew(long, ds...), stale...)
}

func (w *walk) purge(*step) {
	w.logf("purge")
	w.probe.purge(w.model.purge())
}

func (w *walk) schedule(s *step) {
	m := w.message(s, true)
	at, rank := lastTime, 0
	if pick(s, true, true, false) {
		at, rank = firstTime.Add(time.Duration(w.serial)*time.Second), w.serial
	}
	w.logf("schedule %s at %v", describe(m), at)
	got := call(w.probe, w.caps.Scheduler.Schedule, store.ScheduleRequest{Message: m, At: at})
	same(w.probe, "the Status", statusName(got.Status), w.model.schedule(m, rank))
}

func (w *walk) cancel(s *step) {
	id := pick(s, reusedIDs...)
	w.logf("cancel %s", id)
	w.cancels(w.caps.Scheduler, id, w.model.cancel(id))
}

func (w *walk) promote(*step) {
	w.logf("promote")
	w.probe.promote(w.model.promote())
}

// repair replays or discards each dead letter.
func (w *walk) repair(s *step) {
	var replay, discard []store.DeliveryRef
	for _, d := range w.model.deliveries {
		if d.state != store.DeadLettered {
			continue
		}
		ref := store.DeliveryRef{Seq: d.lease.Seq, Consumer: d.consumer}
		if pick(s, true, false) {
			w.logf("replay %s for %s", d.message.ID, d.consumer)
			replay, d.state, d.counts = append(replay, ref), store.Pending, store.Counts{Attempts: d.counts.Attempts}
		} else {
			w.logf("discard %s for %s", d.message.ID, d.consumer)
			discard, d.state = append(discard, ref), store.Completed
		}
	}
	if len(replay) > 0 {
		same(w.probe, "the number replayed", call(w.probe, w.caps.Admin.Replay, replay), len(replay))
	}
	if len(discard) > 0 {
		same(w.probe, "the number discarded", call(w.probe, w.caps.Admin.Discard, discard), len(discard))
	}
}
