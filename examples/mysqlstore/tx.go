package mysqlstore

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Tx wraps a transaction for msgflux.InTx and msgflux.CompleteInTx. The transaction must be
// on the store's database. Roll it back after an error: a deadlock has ended it already.
func (s *Store) Tx(tx *sql.Tx) store.Tx { return txWriter{s, tx} }

// txWriter is both the [store.Tx] and its [store.TxWriter].
type txWriter struct {
	store *Store
	tx    *sql.Tx
}

func (txWriter) StoreTx() {}

// Bind implements [store.Transactions].
func (s *Store) Bind(tx store.Tx) (store.TxWriter, error) {
	w, ok := tx.(txWriter)
	if !ok || w.store != s || w.tx == nil {
		return nil, errors.New("mysqlstore: pass an open *sql.Tx through this store's Tx method")
	}
	return w, nil
}

// undoTimeout bounds the undoing of a failed call. After it the driver drops the connection.
const undoTimeout = time.Second

// atomically undoes fn if it fails half way, since the application may still commit.
func (w txWriter) atomically(ctx context.Context, fn func(*session)) error {
	q := &session{ctx: ctx, on: w.tx}
	if q.exec(`SAVEPOINT msgflux`); q.err != nil {
		return wrap(q.err)
	}
	if fn(q); q.err != nil {
		ctx, stop := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
		defer stop()
		_, _ = w.tx.ExecContext(ctx, `ROLLBACK TO SAVEPOINT msgflux`) // fails only if the transaction is gone
	}
	return wrap(q.err)
}

func (w txWriter) Insert(ctx context.Context, req store.InsertRequest) (res store.InsertResult, _ store.Receipt, err error) {
	r, err := w.store.routes(ctx)
	if err != nil {
		return res, "", err
	}
	receipt := store.Receipt(rand.Text())
	err = w.atomically(ctx, func(q *session) {
		res = insert(q, r, req.Messages)
		q.exec(`INSERT INTO msgflux_receipts (id, made_at) VALUES (?, `+now+`)`, receipt)
	})
	return res, receipt, err
}

func (w txWriter) Schedule(ctx context.Context, req store.ScheduleRequest) (p store.Placement, err error) {
	err = w.atomically(ctx, func(q *session) { p = schedule(q, req) })
	return p, err
}

func (w txWriter) Cancel(ctx context.Context, id string) (bool, error) {
	// Look from outside first. Updating a row that is missing would lock a gap.
	if fate, err := fates(ctx, w.store.reads, "msgflux_messages", []string{id}); err != nil || fate[0] == store.RolledBack {
		return false, err
	}
	q := &session{ctx: ctx, on: w.tx}
	changed := q.exec(cancelSchedule, id)
	return changed == 1, wrap(q.err)
}

// Complete deletes the delivery. The row stays locked until the transaction ends, so
// claims skip it and a second Complete waits.
func (w txWriter) Complete(ctx context.Context, req store.CompleteRequest) (bool, error) {
	// Look from outside first. Deleting a row that is gone would lock a gap.
	outside := &session{ctx: ctx, on: w.store.reads}
	if current, _ := fence(outside, []store.Lease{req.Lease}, ""); len(current) == 0 {
		return false, wrap(outside.err)
	}
	q := &session{ctx: ctx, on: w.tx}
	removed := q.exec(fmt.Sprintf(removeDeliveries, "(?, ?, ?)"), leaseValues(req.Lease)...)
	return removed == 1, wrap(q.err)
}

// Fates implements [store.Transactions].
func (s *Store) Fates(ctx context.Context, receipts []store.Receipt) ([]store.Fate, error) {
	return fates(ctx, s.reads, "msgflux_receipts", receipts)
}

// fates tells for each id whether its row is committed, only written, or not there at all.
// It reads twice and locks nothing.
func fates[ID ~string](ctx context.Context, pool *sql.DB, table string, ids []ID) ([]store.Fate, error) {
	read := func(level string) (map[ID]bool, error) {
		found := map[ID]bool{}
		return found, transactAt(ctx, pool, level, func(q *session) {
			lists(ids, "?", itself, func(list string, args []any) {
				for _, id := range query(q, value[ID], `SELECT id FROM `+table+` FORCE INDEX (PRIMARY) WHERE id IN (`+list+`)`, args...) {
					found[id] = true
				}
			})
		})
	}
	written, err := read("READ UNCOMMITTED")
	if err != nil {
		return nil, err
	}
	committed, err := read("READ COMMITTED")
	all := make([]store.Fate, len(ids)) // Undecided
	for i, id := range ids {
		if committed[id] {
			all[i] = store.Committed
		} else if !written[id] {
			all[i] = store.RolledBack
		}
	}
	return all, err
}
