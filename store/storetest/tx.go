package storetest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/msgflux-go/msgflux/store"
)

var transactionRules = []rule{
	{"Bind", "Bind refuses a transaction that this store did not make.", func(p *probe) {
		for _, tx := range []store.Tx{nil, foreignTx{}} {
			_, err := need(p, p.caps.Transactions).Bind(tx)
			p.require(err != nil, "Bind accepted a %T", tx)
		}
	}},

	{"Commit", "What a transaction inserts is invisible and Undecided until it commits, and then delivered and Committed.", func(p *probe) {
		p.subscribe(billing)
		p.subscribe(email, shipped)
		tx := p.begin()
		msgs := append(oddMessages(), batch("m", large)...)
		res, receipt := tx.insert(msgs...)
		sameList(p, "the statuses", slices.Compact(statuses(res.Placements)), stored)
		sameSet(p, "Waiting", res.Waiting, billing, email)

		sameList(p, "the fates before the commit", p.fates(receipt), store.Undecided)
		if !p.harness.SingleWriter {
			p.nothingFor(billing)
		}
		if p.caps.Admin != nil {
			p.notFound("rich")
		}
		tx.commit()
		p.awaitFates([]store.Receipt{receipt}, store.Committed)
		for i, d := range p.take(billing, ids(msgs)...) {
			p.intact(d.Message, msgs[i])
			same(p, "the Seq in the lease of "+d.Message.ID, d.Lease.Seq, res.Placements[i].Seq)
		}
	}},

	{"Rollback", "A rollback leaves nothing of an insert behind. Its fate is RolledBack, even if its id is stored later.", func(p *probe) {
		p.subscribe(billing)
		tx := p.begin()
		_, receipt := tx.insert(msg("a"), msg("b"))
		tx.rollback()
		p.nothingFor(billing)
		p.put(msg("a"), msg("b"))
		p.awaitFates([]store.Receipt{receipt}, store.RolledBack)
	}},

	{"FateOfAFirstWrite", "A batch that is its transaction's first write is Undecided until the commit, like any other insert.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("earlier"))
		for _, round := range []string{"a", "b", "c"} {
			tx := p.begin()
			_, receipt := tx.insert(msg(round+"1"), msg(round+"2"))
			p.awaitFates([]store.Receipt{receipt}, store.Undecided)
			tx.commit()
			p.awaitFates([]store.Receipt{receipt}, store.Committed)
		}
	}},

	{"FatesOfEmptyInserts", "An insert that stored nothing has a receipt too. Fates answers for each receipt, in order, as often as it is asked.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("held"))
		var receipts []store.Receipt
		for _, end := range []func(*openTx){(*openTx).commit, (*openTx).rollback, nil} {
			tx := p.begin()
			for _, m := range []store.Message{typed("m", unheard), withNonce(msg("held"), 7)} {
				_, receipt := tx.insert(m)
				receipts = append(receipts, receipt)
			}
			if end != nil {
				end(tx)
			}
		}
		for range 2 {
			p.awaitFates(receipts, store.Committed, store.Committed, store.RolledBack, store.RolledBack, store.Undecided, store.Undecided)
		}
	}},

	{"KeptReceipt", "With KeepReceipt, a commit that has yet to be reported is still known after its message is purged.", func(p *probe) {
		p.subscribe(billing)
		var receipts []store.Receipt
		for _, end := range []func(*openTx){(*openTx).rollback, (*openTx).commit} {
			tx := p.begin()
			_, receipt, err := tx.Insert(p.ctx, store.InsertRequest{Messages: []store.Message{msg("m")}, KeepReceipt: true})
			p.noError("TxWriter.Insert", err)
			receipts = append(receipts, receipt)
			end(tx)
		}
		p.complete(p.take(billing, "m")...)
		p.purge(1)
		p.awaitFates(receipts, store.RolledBack, store.Committed)
	}},

	{"Savepoint", "An insert that was rolled back to a savepoint is never delivered and ends as RolledBack. The rest commits.", func(p *probe) {
		p.subscribe(billing)
		tx := p.begin()
		var receipts []store.Receipt
		insert := func(m store.Message) {
			_, receipt := tx.insert(m)
			receipts = append(receipts, receipt)
		}
		insert(msg("before"))
		tx.exec("SAVEPOINT undone")
		insert(msg("undone"))
		insert(msg("redone"))
		insert(typed("memory only", unheard))
		tx.exec("ROLLBACK TO SAVEPOINT undone")
		insert(msg("redone"))
		tx.exec("SAVEPOINT kept")
		insert(msg("kept"))
		tx.exec("RELEASE SAVEPOINT kept")
		tx.commit()
		p.awaitFates(receipts, store.Committed, store.RolledBack, store.RolledBack, store.RolledBack, store.Committed, store.Committed)
		p.take(billing, "before", "redone", "kept")
	}},

	{"DuplicateLeavesItUsable", "A transaction sees the store's ids and its own as duplicates, and goes on.", func(p *probe) {
		p.subscribe(billing)
		seq := p.put(withNonce(msg("held"), 5)).Placements[0].Seq
		tx := p.begin()
		first, _ := tx.insert(withNonce(msg("own"), 6))
		res, _ := tx.insert(withNonce(typed("held", shipped), 7), withNonce(typed("own", shipped), 8), typed("x", unheard), msg("new"))
		sameList(p, "Placements", each(res.Placements[:3], withoutHolder),
			store.Placement{Status: store.Duplicate, Seq: seq, HolderType: placed, HolderNonce: 5},
			store.Placement{Status: store.Duplicate, Seq: first.Placements[0].Seq, HolderType: placed, HolderNonce: 6},
			store.Placement{Status: store.Unrouted})
		tx.commit()
		p.take(billing, "held", "own", "new")
	}},

	{"SameIDInTwo", "Of two transactions that insert one id, exactly one stores it.", func(p *probe) {
		p.subscribe(billing)
		first := p.begin()
		first.insert(withNonce(msg("m"), 1))
		var winners []int64
		rival := p.startRival(func() {
			tx := p.begin()
			res, _, err := tx.Insert(p.ctx, store.InsertRequest{Messages: []store.Message{withNonce(msg("m"), 2)}})
			if err == nil && tx.tryCommit() && res.Placements[0].Status == store.Stored {
				winners = append(winners, 2)
			}
			tx.rollback()
		})
		committed := first.tryCommit()
		rival.wait()
		if committed {
			winners = append(winners, 1)
		}
		sameList(p, "the transactions that stored the id and committed", winners, p.takeOne(billing, "m").Message.Nonce)
	}},

	{"SameIDAfterRollback", "An insert is not told Duplicate for a holder that never commits. If it waits for that, it still heeds its context.", func(p *probe) {
		p.subscribe(billing)
		tx := p.begin()
		tx.insert(msg("m"), msg("impatient"))
		p.start(func() {
			ctx, cancel := context.WithTimeout(p.ctx, grace)
			defer cancel()
			_, _ = p.store.Insert(ctx, store.InsertRequest{Messages: []store.Message{msg("impatient")}})
		}).wait()
		rival := p.startRival(func() { p.put(msg("m")) })
		tx.rollback()
		rival.wait()
	}},

	{"LateCommit", "An open transaction holds up no read of subscriptions and, unless there is a single writer, no other message. Its own arrive when it commits.", func(p *probe) {
		p.subscribe(billing, placed)
		tx := p.begin()
		tx.insert(msg("late"))
		sameSet(p, "the subscriptions", p.subscriptions(), sub(billing, placed))
		if !p.harness.SingleWriter {
			p.subscribe(email, shipped)
			p.put(msg("overtaking"))
			p.run("overtaking")
			p.purge(1)
		}
		tx.commit()
		p.purge(0)
		p.run("late")
		p.purge(1)
	}},

	{"Schedules", "Schedule and Cancel take effect with the commit and not after a rollback. Without a Scheduler they return ErrUnsupported.", func(p *probe) {
		need(p, p.caps.Transactions)
		if p.caps.Scheduler == nil {
			tx := p.begin()
			_, err := tx.Schedule(p.ctx, store.ScheduleRequest{Message: msg("m"), At: firstTime})
			p.require(errors.Is(err, errors.ErrUnsupported), "Schedule returned %v", err)
			_, err = tx.Cancel(p.ctx, "m")
			p.require(errors.Is(err, errors.ErrUnsupported), "Cancel returned %v", err)
			return
		}
		p.subscribe(billing)
		write := func(round string) *openTx {
			p.schedule(p.caps.Scheduler, msg(round+" old"), firstTime)
			tx := p.begin()
			p.cancels(tx, round+" old", true)
			p.cancels(tx, "unknown", false)
			p.schedule(tx, msg(round+" new"), firstTime)
			p.schedule(tx, msg(round+" fleeting"), firstTime)
			p.cancels(tx, round+" fleeting", true)
			got := call(p, tx.Schedule, store.ScheduleRequest{Message: typed(round+" new", shipped), At: firstTime})
			same(p, "the Status of a schedule of another type", statusName(got.Status), duplicate)
			return tx
		}
		write("committed").commit()
		write("undone").rollback()
		p.promote(2)
		p.take(billing, "committed new", "undone old")
	}},

	{"CancelRacesPromote", "A schedule is either promoted or cancelled by a transaction that commits, never both.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.subscribe(billing)
		p.schedule(s, msg("m"), firstTime)
		tx := p.begin()
		p.cancels(tx, "m", true)
		rival := p.startRival(func() { call(p, s.Promote, store.PromoteRequest{Limit: 1}) })
		committed := tx.tryCommit()
		rival.wait()
		call(p, s.Promote, store.PromoteRequest{Limit: 1})
		delivered := len(p.drain(want(billing))) > 0
		p.require(committed != delivered, "the cancellation committed: %t; the message was delivered: %t", committed, delivered)
	}},
}

type foreignTx struct{}

func (foreignTx) StoreTx() {}

// openTx is a transaction with its writer. The case's end rolls it back.
type openTx struct {
	store.TxWriter
	p     *probe
	tx    Tx
	ended atomic.Bool
}

func (p *probe) begin() *openTx {
	p.t.Helper()
	transactions := need(p, p.caps.Transactions)
	p.require(p.harness.Begin != nil, "the store has Transactions, so Harness.Begin must be set")
	tx := &openTx{p: p, tx: p.harness.Begin(p.t, p.store)}
	p.mu.Lock()
	p.txs = append(p.txs, tx)
	p.mu.Unlock()

	var err error
	tx.TxWriter, err = transactions.Bind(tx.tx.Tx)
	p.noError("Bind", err)
	return tx
}

func (p *probe) rollBackAll() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, tx := range p.txs {
		tx.rollback()
	}
}

func (tx *openTx) insert(msgs ...store.Message) (store.InsertResult, store.Receipt) {
	tx.p.t.Helper()
	res, receipt, err := tx.Insert(tx.p.ctx, store.InsertRequest{Messages: msgs})
	tx.p.noError("TxWriter.Insert", err)
	same(tx.p, "the number of Placements", len(res.Placements), len(msgs))
	return res, receipt
}

// exec runs a savepoint statement, or skips the case if there are none.
func (tx *openTx) exec(sql string) {
	tx.p.t.Helper()
	if tx.tx.Exec == nil {
		tx.p.t.Skip("the store's transactions have no savepoints")
	}
	tx.p.noError(sql, tx.tx.Exec(sql))
}

func (tx *openTx) commit() {
	tx.p.t.Helper()
	tx.ended.Store(true)
	tx.p.noError("Commit", tx.tx.Commit())
}

// tryCommit is for a transaction that may have lost a race.
func (tx *openTx) tryCommit() bool {
	return !tx.ended.Swap(true) && tx.tx.Commit() == nil
}

// rollback ignores errors: what counts is that nothing of the transaction shows.
func (tx *openTx) rollback() {
	if !tx.ended.Swap(true) {
		_ = tx.tx.Rollback()
	}
}

func (p *probe) fates(receipts ...store.Receipt) []store.Fate {
	p.t.Helper()
	fates := call(p, p.caps.Transactions.Fates, receipts)
	same(p, "the number of fates", len(fates), len(receipts))
	return fates
}

// awaitFates polls until the fates are as expected. On the way each may only be Undecided.
func (p *probe) awaitFates(receipts []store.Receipt, expected ...store.Fate) {
	p.t.Helper()
	const legend = "(0 is Undecided, 1 Committed, 2 RolledBack)"
	p.eventually(fmt.Sprintf("the fates to be %d %s", expected, legend), func() bool {
		p.t.Helper()
		fates := p.fates(receipts...)
		for i, fate := range fates {
			p.require(fate == store.Undecided || fate == expected[i], "the fates are %d, want %d %s", fates, expected, legend)
		}
		return slices.Equal(fates, expected)
	})
}
