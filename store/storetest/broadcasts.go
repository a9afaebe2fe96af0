package storetest

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/msgflux-go/msgflux/store"
)

// cache is the consumer with broadcast subscriptions.
const cache = "cache"

var broadcastRules = needing(func(p *probe) { need(p, p.caps.Broadcasts) }, []rule{
	{"Subscribe", "Broadcast subscriptions are kept apart from the others, even under the same names, and a repeat changes nothing.", func(p *probe) {
		heard := append(each(awkward, func(name string) store.Subscription { return sub(name, name) }), sub(billing, placed))
		add := store.SubscribeRequest{Add: []store.Subscription{sub(billing, placed), sub(email, placed)}, AddBroadcast: heard}
		for _, req := range []store.SubscribeRequest{add, add, {}} {
			res := call(p, p.store.Subscribe, req)
			sameSet(p, "All", res.All, add.Add...)
			sameSet(p, "Broadcast", res.Broadcast, heard...)
		}
	}},

	{"EveryReader", "Each reader gets, intact and in order, what was inserted after its first Read. A repeat of a Read gives the same.", func(p *probe) {
		early := p.tuneIn()
		p.put(msg("first"))
		late := p.newReader()
		msgs := append(oddMessages(), batch("m", large)...)
		p.put(msgs...)
		p.put(msg("last"))
		again := *late
		for _, r := range []*reader{late, &again} {
			for i, b := range r.gets(append(ids(msgs), "last")...)[:len(msgs)] {
				p.intact(b.Message, msgs[i])
				same(p, "the ExpiresIn of a message without a TTL", b.ExpiresIn, 0)
			}
			r.gets()
		}
		early.gets(slices.Concat([]string{"first"}, ids(msgs), []string{"last"})...)
	}},

	{"MakesNoDelivery", "A message with only a broadcast subscription is Stored, holds its id and is finished. Purge leaves it in the log for BroadcastLife.", func(p *probe) {
		r := p.tuneIn()
		sameSet(p, "Waiting", p.put(rich("m")).Waiting, cache)
		repeat := p.insert(rich("m"), typed("x", unheard))
		sameList(p, "the statuses of a repeat and of another type", statuses(repeat.Placements), duplicate, unrouted)
		sameSet(p, "Waiting of that insert", repeat.Waiting)
		p.nothingFor(cache)
		if p.caps.Admin != nil {
			same(p, "the number of deliveries that Find shows", len(p.findOne("m").Deliveries), 0)
		}
		p.purge(1)
		p.put(msg("m"))
		bs := r.gets("m", "m")
		p.intact(bs[0].Message, rich("m"))
		p.intact(bs[1].Message, msg("m"))
	}},

	{"BesideDeliveries", "A message is in the log once, however many subscribe, and only if its type had a broadcast subscription. Its deliveries are as usual.", func(p *probe) {
		p.subscribe(billing)
		r := p.newReader()
		p.put(msg("before"))
		call(p, p.store.Subscribe, store.SubscribeRequest{AddBroadcast: []store.Subscription{sub(billing, placed), sub(cache, placed)}})
		sameSet(p, "Waiting", p.put(msg("both"), typed("durable", shipped)).Waiting, billing, cache)
		r.gets("both")
		p.purge(0)
		p.take(billing, "before", "both", "durable")
	}},

	{"Types", "Read returns only the types that it is asked for, compared byte for byte, and others do not use up its Limit.", func(p *probe) {
		r := p.tuneIn(awkward[:3]...)
		r.Types, r.Limit = awkward[:1], 2
		others := each(ids(batch("m", large)), func(id string) store.Message { return typed(id, awkward[1]) })
		p.put(append(others, typed("a", awkward[0]), typed("c", awkward[2]), typed("b", awkward[0]))...)
		r.gets("a", "b")
	}},

	{"Limits", "Read keeps to Limit and MaxBytes, always takes the first, reports More, and goes on where it stopped.", func(p *probe) {
		byCount, byBytes, tiny := p.tuneIn(), p.newReader(), p.newReader()
		msgs := batch("m", 20)
		byCount.Limit, byBytes.MaxBytes, tiny.MaxBytes = 7, 3*len(msgs[0].Payload), 1
		p.put(msgs[:9]...)
		p.put(msgs[9:]...)
		for _, r := range []*reader{byCount, byBytes, tiny} {
			r.gets(ids(msgs)...)
		}
	}},

	{"Schedules", "A schedule enters the log when it is promoted, and a broadcast subscription is enough for that.", func(p *probe) {
		s, r := need(p, p.caps.Scheduler), p.tuneIn()
		p.schedule(s, rich("second"), fromNow(-long))
		p.schedule(s, msg("first"), firstTime)
		p.schedule(s, msg("cancelled"), firstTime)
		p.schedule(s, msg("ahead"), lastTime)
		p.cancels(s, "cancelled", true)
		r.gets()
		sameSet(p, "Waiting", p.promote(2).Waiting, cache)
		p.intact(r.gets("first", "second")[1].Message, rich("second"))
	}},

	{"Fire", "An occurrence enters the log once.", func(p *probe) {
		r, due := p.tuneIn(), p.occurrences("tick", 1)[0]
		sameSet(p, "Waiting", p.fire("tick", due, msg("m"), true).Waiting, cache)
		p.fire("tick", due, msg("again"), false)
		r.gets("m")
	}},

	{"InsertLeased", "InsertLeased adds to the log as Insert does, and leases nothing for a broadcast subscription.", func(p *probe) {
		r := p.tuneIn()
		p.subscribe(billing)
		res, _ := p.insertLeased(long, []store.Message{msg("m")}, offerAll(billing, 1), offerAll(cache, 1))
		p.leased(res, offerAll(billing, 1))
		sameSet(p, "Waiting", res.Waiting, cache)
		r.gets("m")
	}},

	{"Transaction", "A broadcast appears with its transaction's commit, also to a reader that began meanwhile, and never after a rollback. Read waits for no writer.", func(p *probe) {
		r := p.tuneIn()
		tx := p.begin()
		tx.insert(msg("undone"))
		tx.rollback()
		tx = p.begin()
		res, _ := tx.insert(msg("b"), msg("a"))
		sameSet(p, "Waiting", res.Waiting, cache)
		r.gets()
		meanwhile := p.newReader()
		tx.commit()
		r.gets("b", "a")
		meanwhile.gets("b", "a")
	}},

	{"Savepoint", "A broadcast that was rolled back to a savepoint is never read. The rest of its transaction is.", func(p *probe) {
		r, tx := p.tuneIn(), p.begin()
		tx.exec("SAVEPOINT undone")
		tx.insert(msg("undone"))
		tx.exec("ROLLBACK TO SAVEPOINT undone")
		tx.insert(msg("kept"))
		r.gets()
		tx.exec("RELEASE SAVEPOINT undone")
		tx.commit()
		r.gets("kept")
	}},

	{"LateCommit", "An open transaction holds up no later broadcast. Its own are read once when it commits, also by a reader that is between two pages.", func(p *probe) {
		p.needManyWriters()
		prompt, paging := p.tuneIn(), p.newReader()
		tx := p.begin()
		tx.insert(msg("late 1"), msg("late 2"))
		p.put(msg("a"), msg("b"), msg("c"))
		prompt.gets("a", "b", "c")
		paging.Limit = 1
		got := paging.read().Broadcasts
		tx.insert(msg("late 3"))
		tx.commit()
		prompt.gets("late 1", "late 2", "late 3")

		order := broadcastIDs(append(got, paging.all()...))
		sameList(p, "what the paging reader got, but for the first insert,", without(order, []string{"late 1", "late 2"}), "a", "b", "c", "late 3")
		sameList(p, "what it got of the first insert", without(order, []string{"a", "b", "c", "late 3"}), "late 1", "late 2")
	}},

	{"AtOnce", "A reader that overlaps publishers gets each broadcast once, and each publisher's in order.", func(p *probe) {
		const publishers, rounds = 4, 12
		r := p.tuneIn()
		r.Limit = 5
		var got []store.Broadcast
		var done atomic.Int64
		p.together(publishers+1, func(i int) {
			if i == publishers {
				p.eventually("the publishers to end", func() bool {
					got = append(got, r.all()...)
					return done.Load() == publishers
				})
				return
			}
			defer done.Add(1)
			for _, m := range keyedBatch(fmt.Sprint(i), rounds) {
				p.put(m)
			}
		})
		byKey := map[string][]string{}
		for _, b := range append(got, r.all()...) {
			byKey[b.Message.Key] = append(byKey[b.Message.Key], b.Message.ID)
		}
		for i := range publishers {
			sameList(p, "what was read from one publisher", byKey[fmt.Sprint(i)], ids(keyedBatch(fmt.Sprint(i), rounds))...)
		}
	}},

	{"IgnoresTheConsumersTerms", "Pauses, orders, shares and holds mean nothing to a broadcast subscription.", func(p *probe) {
		p.subscribe(billing)
		call(p, p.store.Subscribe, store.SubscribeRequest{AddBroadcast: []store.Subscription{sub(billing, placed)}})
		if p.caps.Keys != nil {
			p.subscribeIn(store.LatestOnly)
		}
		if p.caps.Sharing != nil {
			p.setShare(oneApart)
		}
		if p.caps.Holds != nil {
			p.change(raising(wholly, long))
		}
		if p.caps.Admin != nil {
			p.setPaused(true, true)
		}
		r, msgs := p.newReader(), keyedBatch("k", 3)
		p.put(msgs...)
		r.gets(ids(msgs)...)
	}},

	{"Expiry", "Read gives the time that a broadcast has left, which is negative once it has expired.", func(p *probe) {
		need(p, p.caps.Expiry)
		r := p.tuneIn()
		p.putAndOutlast(withTTL(msg("live"), long), fleeting(msg("expired")))
		bs := r.gets("live", "expired")
		p.intact(bs[0].Message, withTTL(msg("live"), long))
		p.about("DueAt", bs[0].Message.DueAt, 0)
		p.roughly("ExpiresIn", bs[0].ExpiresIn, long)
		p.require(bs[1].ExpiresIn < 0, "the ExpiresIn of an expired broadcast is %v", bs[1].ExpiresIn)
	}},

	{"Admin", "Consumers shows a broadcast subscription after an ordinary one of the same name, and Unsubscribe ends it like any other.", func(p *probe) {
		need(p, p.caps.Admin)
		r := p.tuneIn()
		sameList(p, "Types", p.consumers()[cache].Types, store.TypeStatus{Name: placed, Broadcast: true}, store.TypeStatus{Name: shipped, Broadcast: true})
		p.subscribe(cache, placed)
		sameList(p, "Types", p.consumers()[cache].Types,
			store.TypeStatus{Name: placed}, store.TypeStatus{Name: placed, Broadcast: true}, store.TypeStatus{Name: shipped, Broadcast: true})
		p.unsubscribe(cache, placed, 2, 0)
		sameList(p, "the statuses", statuses(p.insert(msg("a"), typed("b", shipped)).Placements), unrouted, stored)
		r.gets("b")
		p.unsubscribe(cache, "", 1, 0)
		sameSet(p, "Broadcast", call(p, p.store.Subscribe, store.SubscribeRequest{}).Broadcast)
		same(p, "the number of consumers", len(p.consumers()), 0)
	}},
})

// reader is one process's place in the log, as the request of its next Read.
type reader struct {
	store.ReadRequest
	p *probe
}

// tuneIn gives cache a broadcast subscription to the types, or else to placed and
// shipped, and returns a new reader.
func (p *probe) tuneIn(types ...string) *reader {
	p.t.Helper()
	need(p, p.caps.Broadcasts)
	add := each(want(cache, types...).Types, func(typ string) store.Subscription { return sub(cache, typ) })
	call(p, p.store.Subscribe, store.SubscribeRequest{AddBroadcast: add})
	return p.newReader()
}

func (p *probe) newReader() *reader {
	p.t.Helper()
	w := want(cache)
	r := &reader{store.ReadRequest{Types: w.Types, Limit: w.Limit, MaxBytes: w.MaxBytes}, p}
	sameList(p, "what a new reader got", broadcastIDs(r.read().Broadcasts))
	return r
}

// read makes one call, and checks what holds for every call.
func (r *reader) read() store.ReadResult {
	p := r.p
	p.t.Helper()
	res := call(p, p.caps.Broadcasts.Read, r.ReadRequest)
	p.require(res.Cursor != "", "Read gave an empty Cursor")
	p.require(!res.Gap, "Read reported a Gap for a cursor that is not old")
	p.require(len(res.Broadcasts) <= r.Limit, "Read gave %d broadcasts, with a Limit of %d", len(res.Broadcasts), r.Limit)
	size := 0
	for _, b := range res.Broadcasts {
		p.require(size < r.MaxBytes, "Read added %q after %d bytes, with a MaxBytes of %d", b.Message.ID, size, r.MaxBytes)
		size += len(b.Message.Payload)
	}
	r.Cursor = res.Cursor
	return res
}

// all reads until More is absent.
func (r *reader) all() []store.Broadcast {
	r.p.t.Helper()
	var all []store.Broadcast
	for range 1000 {
		res := r.read()
		if all = append(all, res.Broadcasts...); !res.More {
			return all
		}
	}
	r.p.failf("Read still reported More after a thousand calls")
	return nil
}

// gets requires that exactly these messages can be read, in this order.
func (r *reader) gets(ids ...string) []store.Broadcast {
	r.p.t.Helper()
	all := r.all()
	sameList(r.p, "what was read", broadcastIDs(all), ids...)
	return all
}

func broadcastIDs(bs []store.Broadcast) []string {
	return each(bs, func(b store.Broadcast) string { return b.Message.ID })
}
