package storetest

import (
	"fmt"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// stuck is how long a call may take beside an open transaction before it counts as waiting for it.
const stuck = 10 * time.Second

// txWrite is something that an application does in its transaction, to one id.
type txWrite func(p *probe, tx *openTx, id string)

// The ids that end in "held" belong to waiting schedules, or without a Scheduler to messages.
var txWrites = []variant[txWrite]{
	{"Insert", func(_ *probe, tx *openTx, id string) { tx.insert(keyed(id, id)) }, false},
	{"Duplicate", func(_ *probe, tx *openTx, id string) { tx.insert(withNonce(msg(id+" held"), 7)) }, true},
	{"Schedule", func(p *probe, tx *openTx, id string) { p.schedule(tx.scheduling(), msg(id), lastTime) }, false},
	{"Reschedule", func(p *probe, tx *openTx, id string) { p.schedule(tx.scheduling(), msg(id+" held"), lastTime) }, true},
	{"Cancel", func(p *probe, tx *openTx, id string) { p.cancels(tx.scheduling(), id+" held", true) }, true},
	{"CancelOfNothing", func(p *probe, tx *openTx, id string) { p.cancels(tx.scheduling(), id, false) }, true},
}

var isolationRules = slices.Concat(
	inEach(txWrites, "After", "What an open transaction has done to one id holds up no call, and no other transaction, that is about other ids.", func(p *probe, write txWrite) {
		p.holdIDs("m5", "m6")
		tx := p.begin()
		write(p, tx, "m5")

		// A database that locks ranges takes the ids on either side, or all up to the end.
		for _, id := range []string{"m4", "m5 a", "m5 z", "z"} {
			p.promptly(fmt.Sprintf("the Insert of %q", id), func() { p.put(keyed(id, id)) })
			p.promptly(fmt.Sprintf("the delivery of %q", id), func() { p.run(id) })
			if s := p.caps.Scheduler; s != nil {
				p.promptly(fmt.Sprintf("the Schedule of %q", id+"s"), func() { p.schedule(s, msg(id+"s"), firstTime) })
				p.promptly("Promote", func() { p.promote(1) })
				p.promptly(fmt.Sprintf("the delivery of %q", id+"s"), func() { p.run(id + "s") })
			}
		}
		p.promptly("a second transaction", func() {
			other := p.begin()
			other.insert(msg("m5 b"))
			write(p, other, "m6")
			other.commit()
		})
		tx.commit()
	}),

	[]rule{{"TwoAtOnce", "Transactions that schedule and insert different ids do not deadlock.", func(p *probe) {
		p.holdIDs()
		for round := range 10 {
			txs := []*openTx{p.begin(), p.begin()}
			p.promptly("one of two transactions", func() {
				p.together(2, func(i int) {
					id := fmt.Sprint("m", round, "-", i)
					if p.caps.Scheduler != nil {
						p.schedule(txs[i], msg(id+" later"), lastTime)
					}
					txs[i].insert(msg(id))
				})
			})
			txs[0].commit()
			txs[1].commit()
		}
		same(p, "the number of messages delivered", len(p.runAll()), 20)
	}}},
)

// holdIDs starts a case about writers that overlap. It takes each id, with " held" after it.
func (p *probe) holdIDs(ids ...string) {
	p.t.Helper()
	need(p, p.caps.Transactions)
	p.needManyWriters()
	p.subscribe(billing)
	for _, id := range ids {
		if s := p.caps.Scheduler; s != nil {
			p.schedule(s, msg(id+" held"), lastTime)
		} else {
			p.put(msg(id + " held"))
			p.runAll()
		}
	}
}

// scheduling skips the case if the store has no Scheduler.
func (tx *openTx) scheduling() store.ScheduleWriter {
	tx.p.t.Helper()
	need(tx.p, tx.p.caps.Scheduler)
	return tx
}

// promptly runs fn, which must not wait for a transaction that the case has open.
func (p *probe) promptly(what string, fn func()) {
	p.t.Helper()
	k := p.start(fn)
	select {
	case <-k.done:
	case <-time.After(stuck):
		p.failf("%s was still waiting after %v, while a transaction was open", what, stuck)
	}
	k.wait()
}
