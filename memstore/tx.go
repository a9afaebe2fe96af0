package memstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var errTxEnded = fmt.Errorf("memstore: the transaction has been committed or rolled back: %w", store.ErrRejected)

// Tx stands in for a database transaction, so that code that uses InTx and
// CompleteInTx can be tested without a database. It is safe for concurrent use.
//
// Its writes wait in a buffer until [Tx.Commit]. It locks nothing, so where a
// database would make a rival wait, here the rival goes ahead and Commit fails.
//
// The store keeps a few bytes for good about each transaction that got a receipt
// and did not commit, since its fate may be asked for at any time.
type Tx struct {
	store *Store
	id    int64

	// These are guarded by the store's mutex.
	ended     bool
	drafts    []*message          // in call order
	latest    map[string]*message // the last draft of each id
	displaced map[string]*message // the holder, or nil, that each id had before its first draft
	completes map[store.Lease]store.Counts
}

// Begin starts a transaction.
func (s *Store) Begin() *Tx {
	s.mu.Lock()
	defer s.mu.Unlock()

	s.lastTx++
	return &Tx{
		store:     s,
		id:        s.lastTx,
		latest:    map[string]*message{},
		displaced: map[string]*message{},
		completes: map[store.Lease]store.Counts{},
	}
}

// StoreTx implements [store.Tx].
func (*Tx) StoreTx() {}

// Commit applies all of the transaction's writes. It applies none, and returns
// an error, if since a write someone else has taken or changed its id, or the
// lease of a delivery that it completes has ended.
func (tx *Tx) Commit() error {
	s := tx.store
	s.mu.Lock()
	defer s.mu.Unlock()

	if tx.ended {
		return errTxEnded
	}
	if err := tx.conflict(); err != nil {
		tx.abort()
		return err
	}
	now := time.Now()
	bySeq := func(a, b store.Lease) int { return cmp.Compare(a.Seq, b.Seq) }
	for _, lease := range slices.SortedFunc(maps.Keys(tx.completes), bySeq) {
		s.settle(s.held(lease), store.Outcome{Action: store.Complete, Counts: tx.completes[lease]}, now)
	}
	for _, m := range tx.drafts {
		s.put(m, now)
	}
	tx.ended = true
	delete(s.uncommitted, tx.id)
	return nil
}

// Rollback drops the transaction's writes. After Commit it changes nothing and
// returns an error, so it can be deferred.
func (tx *Tx) Rollback() error {
	tx.store.mu.Lock()
	defer tx.store.mu.Unlock()

	if tx.ended {
		return errTxEnded
	}
	tx.abort()
	return nil
}

func (tx *Tx) abort() {
	tx.ended = true
	if _, hasReceipt := tx.store.uncommitted[tx.id]; hasReceipt {
		tx.store.uncommitted[tx.id] = store.RolledBack
	}
}

func (tx *Tx) conflict() error {
	for id, holder := range tx.displaced {
		if tx.store.messages[id] != holder {
			return fmt.Errorf("memstore: rolled back: message %q was written outside the transaction meanwhile", id)
		}
	}
	for lease := range tx.completes {
		if tx.store.held(lease) == nil {
			return fmt.Errorf("memstore: rolled back: the lease of consumer %q ended before the commit", lease.Consumer)
		}
	}
	return nil
}

type transactions struct{ *Store }

func (s transactions) Bind(tx store.Tx) (store.TxWriter, error) {
	own, ok := tx.(*Tx)
	switch {
	case !ok:
		return nil, fmt.Errorf("memstore: got a %T for a transaction; make one with the store's Begin", tx)
	case own == nil:
		return nil, errors.New("memstore: the transaction is nil; make one with the store's Begin")
	case own.store != s.Store:
		return nil, errors.New("memstore: the transaction was not begun on this store")
	}
	return txWriter{own}, nil
}

func (s transactions) CompleteAll(ctx context.Context, tx store.Tx, reqs []store.CompleteRequest) (bool, error) {
	w, err := s.Bind(tx)
	if err != nil {
		return false, err
	}
	return w.(txWriter).completeAll(ctx, reqs...)
}

func (s transactions) Fates(ctx context.Context, receipts []store.Receipt) ([]store.Fate, error) {
	if err := s.lock(ctx); err != nil {
		return nil, err
	}
	defer s.mu.Unlock()

	fates := make([]store.Fate, len(receipts))
	for i, receipt := range receipts {
		id, err := strconv.ParseInt(string(receipt), 10, 64)
		if err != nil || id < 1 || id > s.lastTx {
			return nil, fmt.Errorf("memstore: receipt %q is not from this store: %w", receipt, store.ErrRejected)
		}
		fate, listed := s.uncommitted[id]
		if !listed {
			fate = store.Committed
		}
		fates[i] = fate
	}
	return fates, nil
}
