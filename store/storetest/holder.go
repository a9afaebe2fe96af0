package storetest

import (
	"bytes"

	"github.com/msgflux-go/msgflux/store"
)

var holderRules = []rule{
	{"Insert", "A Duplicate with another nonce has the Key, Tenant, Payload and Encoding of its id's holder, finished or not.", func(p *probe) {
		p.needHolders()
		holders := each(oddMessages(), func(m store.Message) store.Message { return withNonce(m, 5) })
		p.put(holders...)
		rivals := append([]store.Message{msg("new")}, each(holders, rivalOf)...)
		p.heldBy(p.insert(rivals...).Placements[1:], holders...)
		p.complete(p.drain(want(billing))...)
		p.heldBy(p.insert(rivals...).Placements[1:], holders...)
	}},

	{"Schedules", "A waiting, cancelled or promoted schedule is a holder like any other.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.needHolders()
		holders := each([]string{"waiting", "cancelled", "promoted"}, rich)
		p.schedule(s, holders[0], lastTime)
		p.schedule(s, holders[1], lastTime)
		p.cancels(s, "cancelled", true)
		p.schedule(s, holders[2], firstTime)
		p.promote(1)
		p.heldBy(p.insert(each(holders, rivalOf)...).Placements, holders...)
	}},

	{"InsertLeased", "InsertLeased reports holders as Insert does.", func(p *probe) {
		p.needHolders()
		p.put(rich("m"))
		res, _ := p.insertLeased(long, []store.Message{rivalOf(rich("m"))}, offerAll(billing, 1))
		p.heldBy(res.Placements, rich("m"))
	}},

	{"Transaction", "An insert in a transaction reports holders as Insert does, the transaction's own messages included.", func(p *probe) {
		p.needHolders()
		p.put(rich("held"))
		tx := p.begin()
		tx.insert(rich("own"))
		res, _ := tx.insert(rivalOf(rich("held")), rivalOf(rich("own")))
		p.heldBy(res.Placements, rich("held"), rich("own"))
	}},

	{"AtOnce", "Of overlapping inserts of one id, those that lose are told what the winner stored.", func(p *probe) {
		p.needHolders()
		for _, id := range ids(batch("m", 10)) {
			msgs := []store.Message{rich(id), rivalOf(rich(id))}
			got := make([]store.Placement, 2)
			p.together(2, func(i int) { got[i] = p.insert(msgs[i]).Placements[0] })
			if got[0].Status == store.Stored {
				p.heldBy(got[1:], msgs[0])
			} else {
				p.heldBy(got[:1], msgs[1])
			}
		}
	}},
}

// needHolders subscribes billing, and skips the case if the store leaves Holder
// nil. A store that sets it at all must always do so.
func (p *probe) needHolders() {
	p.t.Helper()
	p.subscribe(billing)
	p.put(rich("sample"))
	if p.insert(rivalOf(rich("sample"))).Placements[0].Holder == nil {
		p.t.Skip("the store does not report Placement.Holder")
	}
}

// rivalOf returns another message with m's id and type.
func rivalOf(m store.Message) store.Message {
	return store.Message{ID: m.ID, Type: m.Type, Key: "rival", Payload: []byte("rival"), Encoding: 7, Nonce: 7}
}

// heldBy requires each placement to describe the holder at its index.
func (p *probe) heldBy(placements []store.Placement, holders ...store.Message) {
	p.t.Helper()
	for i, m := range holders {
		got := placements[i].Holder
		p.require(got != nil, "the Holder of %q is nil, though the store reports others", m.ID)
		same(p, "the Key in the Holder of "+m.ID, got.Key, m.Key)
		p.sameTenant("the Tenant in the Holder of "+m.ID, *got, m)
		same(p, "the Encoding in the Holder of "+m.ID, got.Encoding, m.Encoding)
		p.require(bytes.Equal(got.Payload, m.Payload), "the Payload in the Holder of %q is %.60q, want %.60q", m.ID, got.Payload, m.Payload)
	}
}
