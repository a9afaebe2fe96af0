package memstore_test

import (
	"errors"
	"testing"

	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

func TestConflictingCommitFailsWhole(t *testing.T) {
	t.Parallel()
	for name, interfere := range map[string]func(fixture, store.Delivery){
		"id taken":    func(f fixture, _ store.Delivery) { f.insert(message("contested", "")) },
		"lease ended": func(f fixture, d store.Delivery) { f.settle(d, store.Bury, 0) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			f.insert(message("running", ""))
			d := f.claim(1)[0]
			transactions := f.Capabilities().Transactions

			tx := f.Begin()
			w, err := transactions.Bind(tx)
			f.check(err)
			_, receipt, err := w.Insert(t.Context(), store.InsertRequest{Messages: []store.Message{message("innocent", ""), message("contested", "")}})
			f.check(err)
			_, err = w.Complete(t.Context(), store.CompleteRequest{Lease: d.Lease})
			f.check(err)

			interfere(f, d)
			if tx.Commit() == nil {
				t.Fatal("Commit succeeded")
			}
			if found := f.find("innocent"); len(found) != 0 {
				t.Errorf("part of the transaction was applied: %+v", found)
			}
			if state := f.find("running")[0].Deliveries[0].State; state == store.Completed {
				t.Error("the delivery was completed")
			}
			fates, err := transactions.Fates(t.Context(), []store.Receipt{receipt})
			f.check(err)
			if fates[0] != store.RolledBack {
				t.Errorf("fate = %d, want RolledBack", fates[0])
			}
		})
	}
}

func TestEndedTransactionRefusesEverything(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	tx := f.Begin()
	w, err := f.Capabilities().Transactions.Bind(tx)
	f.check(err)
	_, receipt, err := w.Insert(t.Context(), store.InsertRequest{Messages: []store.Message{message("m", "")}})
	f.check(err)
	f.check(tx.Commit())

	_, writeErr := w.Cancel(t.Context(), "m")
	for name, err := range map[string]error{"Cancel": writeErr, "Commit": tx.Commit(), "Rollback": tx.Rollback()} {
		if !errors.Is(err, store.ErrRejected) {
			t.Errorf("%s returned %v, want ErrRejected", name, err)
		}
	}
	fates, err := f.Capabilities().Transactions.Fates(t.Context(), []store.Receipt{receipt})
	f.check(err)
	if claimed := f.claim(10); len(claimed) != 1 || fates[0] != store.Committed {
		t.Errorf("got %d deliveries and fate %d, want 1 and Committed", len(claimed), fates[0])
	}
}

func TestRefusesWhatIsNotItsOwn(t *testing.T) {
	t.Parallel()
	transactions := memstore.New().Capabilities().Transactions
	for name, tx := range map[string]*memstore.Tx{"nil": nil, "zero": {}, "another store's": memstore.New().Begin()} {
		if _, err := transactions.Bind(tx); err == nil {
			t.Errorf("Bind accepted a transaction that is %s", name)
		}
	}
	if _, err := transactions.Fates(t.Context(), []store.Receipt{"1"}); !errors.Is(err, store.ErrRejected) {
		t.Errorf("Fates of an unknown receipt returned %v, want ErrRejected", err)
	}
}

func TestUnsubscribeWhileATransactionIsOpen(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	tx := f.Begin()
	w, err := f.Capabilities().Transactions.Bind(tx)
	f.check(err)
	_, _, err = w.Insert(t.Context(), store.InsertRequest{Messages: []store.Message{message("m", "k")}})
	f.check(err)
	_, err = f.Capabilities().Admin.Unsubscribe(t.Context(), store.UnsubscribeRequest{Consumer: consumer})
	f.check(err)
	f.check(tx.Commit())

	if state := f.find("m")[0].Deliveries[0].State; state != store.Discarded {
		t.Errorf("state = %s, want discarded", state)
	}
}

func TestLateCommitOfAnOlderValueIsSuperseded(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.order(store.LatestOnly)
	tx := f.Begin()
	w, err := f.Capabilities().Transactions.Bind(tx)
	f.check(err)
	_, _, err = w.Insert(t.Context(), store.InsertRequest{Messages: []store.Message{message("older", "k")}})
	f.check(err)
	f.insert(message("newer", "k"))
	f.check(tx.Commit())

	if state := f.find("older")[0].Deliveries[0].State; state != store.Superseded {
		t.Errorf("state = %s, want superseded", state)
	}
	if claimed := f.claim(10); len(claimed) != 1 || claimed[0].Message.ID != "newer" {
		t.Errorf("claimed %+v, want only the newer", claimed)
	}
}
