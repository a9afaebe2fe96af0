package sqlitestore

import (
	"context"
	"database/sql"
	"fmt"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

// Tx wraps a transaction for msgflux.InTx and msgflux.CompleteInTx. It must have
// been begun on this store's [Store.DB]; a write through any other is refused.
//
// A call that fails undoes its own writes and no others, but after a full disk
// or an I/O error SQLite may have ended the whole transaction: roll it back.
func (s *Store) Tx(tx *sql.Tx) store.Tx { return wrappedTx{tx, s.db} }

type wrappedTx struct {
	tx *sql.Tx
	db *database
}

func (wrappedTx) StoreTx() {}

// commit implements committer. The work is not interrupted by ctx, only stopped
// between statements, since SQLite would roll back the caller's whole transaction.
func (t wrappedTx) commit(ctx context.Context, work func(*session)) error {
	if t.db.isClosed() {
		return errClosed
	}
	var visited bool
	run := visit(func(c *conn) error {
		visited = true
		s := &session{ctx: ctx, conn: c}
		s.nest(work)
		return s.err
	})
	_, err := t.tx.ExecContext(context.WithValue(ctx, t.db, run), `SELECT 1`)
	if err == nil && !visited {
		return fmt.Errorf("%w: the transaction was not begun on this store's DB()", store.ErrRejected)
	}
	return t.db.explain(ctx, err)
}

type transactions struct{ db *database }

func (t transactions) Bind(tx store.Tx) (store.TxWriter, error) {
	wrapped, ok := tx.(wrappedTx)
	switch {
	case !ok || wrapped.db != t.db:
		return nil, fmt.Errorf("sqlitestore: %w: the transaction was not wrapped by this store's Tx", store.ErrRejected)
	case wrapped.tx == nil:
		return nil, fmt.Errorf("sqlitestore: %w: the transaction is nil", store.ErrRejected)
	}
	return txWriter{scheduleWriter{wrapped}, t.db}, nil
}

// receiptFormat spells a row of msgflux_receipts.
const receiptFormat = "%d-%d-%d"

func (t transactions) Fates(ctx context.Context, receipts []store.Receipt) ([]store.Fate, error) {
	fates := make([]store.Fate, len(receipts))
	ended := t.db.receipts.ended.Load() // before the snapshot, which then holds those commits
	err := t.db.read(ctx, t.db.readers, func(s *session) {
		for i, receipt := range receipts {
			var at, issuer, number int64
			_, err := fmt.Sscanf(string(receipt), receiptFormat, &at, &issuer, &number)
			switch {
			case err != nil || issuer != t.db.receipts.issuer:
				s.fail(fmt.Errorf("%w: receipt %q is not from this store", store.ErrRejected, receipt))
			case number > ended:
				fates[i] = store.Undecided
			case s.exists(`SELECT 1 FROM msgflux_receipts WHERE at = ? AND issuer = ? AND number = ?`, at, issuer, number):
				fates[i] = store.Committed
			default:
				fates[i] = store.RolledBack
			}
		}
	})
	return answer("fates", fates, err)
}

type txWriter struct {
	scheduleWriter
	db *database
}

func (w txWriter) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, store.Receipt, error) {
	var res store.InsertResult
	var receipt store.Receipt
	err := w.to.commit(ctx, func(s *session) {
		res = insert(s, nil, req.Messages...)
		issuer, number := w.db.receipts.issuer, w.db.receipts.issued.Add(1)
		s.exec(`INSERT INTO msgflux_receipts (at, issuer, number) VALUES (?, ?, ?)`, s.now, issuer, number)
		receipt = store.Receipt(fmt.Sprintf(receiptFormat, s.now, issuer, number))
	})
	if err != nil {
		return store.InsertResult{}, "", named("insert", err)
	}
	return res, receipt, nil
}

func (w txWriter) Complete(ctx context.Context, req store.CompleteRequest) (bool, error) {
	return w.complete(ctx, req)
}

func (t transactions) CompleteAll(ctx context.Context, tx store.Tx, reqs []store.CompleteRequest) (bool, error) {
	w, err := t.Bind(tx)
	if err != nil || len(reqs) == 0 {
		return err == nil, err
	}
	return w.(txWriter).complete(ctx, reqs...)
}

// complete needs no more than Settle's fence: the transaction is the only writer,
// so nobody can take a lease between the check and the commit.
func (w txWriter) complete(ctx context.Context, reqs ...store.CompleteRequest) (bool, error) {
	outcomes := make([]store.Outcome, len(reqs))
	for i, req := range reqs {
		outcomes[i] = store.Outcome{Lease: req.Lease, Action: store.Complete, Counts: req.Counts}
	}
	slices.SortFunc(outcomes, byLease)
	var current bool
	err := w.to.commit(ctx, func(s *session) {
		name := outcomes[0].Lease.Consumer
		if outcomes[len(outcomes)-1].Lease.Consumer != name {
			s.fail(fmt.Errorf("%w: the deliveries are not all of one consumer", store.ErrRejected))
		}
		t := newSettler(s, name, nil)
		if current = t.canComplete(s, outcomes); current {
			t.settleAll(s, outcomes)
		}
	})
	return answer("complete", current, err)
}
