package msgfluxtest

import (
	"context"
	"slices"
	"sync"

	"github.com/msgflux-go/msgflux/store"
)

// repeats is DeliverTwice. It works below the bus, by undoing the first completion
// of each delivery, so no option of a consumer can get round it. A released
// delivery stays first in its key's line.
type repeats struct {
	mu      sync.Mutex
	undone  map[store.DeliveryRef]bool   // nil until enabled
	refused map[store.Lease]store.Counts // completions in a transaction, until their outcome arrives
}

func (r *repeats) enable() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.undone == nil {
		r.undone, r.refused = map[store.DeliveryRef]bool{}, map[store.Lease]store.Counts{}
	}
}

// first reports whether this completion is the one to undo. r.mu is held.
func (r *repeats) first(l store.Lease) bool {
	if r.undone == nil || r.undone[refOf(l)] {
		return false
	}
	r.undone[refOf(l)] = true
	return true
}

// rewrite turns the outcomes of first completions into releases, and lists those.
func (r *repeats) rewrite(outcomes []store.Outcome) (rewritten []store.Outcome, released []store.Lease) {
	r.mu.Lock()
	defer r.mu.Unlock()
	rewritten = slices.Clone(outcomes)
	for i, o := range outcomes {
		counts, refused := r.refused[o.Lease]
		switch {
		case refused:
			delete(r.refused, o.Lease)
		case o.Action == store.Complete && r.first(o.Lease):
			counts = o.Counts
		default:
			continue
		}
		rewritten[i] = store.Outcome{Lease: o.Lease, Action: store.Release, Counts: counts}
		released = append(released, o.Lease)
	}
	return rewritten, released
}

// refuse reports whether a completion in a transaction should find its lease lost.
// Once committed it could not be undone, in any store.
func (r *repeats) refuse(req store.CompleteRequest) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.first(req.Lease) {
		r.refused[req.Lease] = req.Counts
	}
	_, refused := r.refused[req.Lease]
	return refused
}

func (r *repeats) refusedOf(leases []store.Lease) []store.Lease {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(leases), func(l store.Lease) bool { _, refused := r.refused[l]; return !refused })
}

type repeatingTransactions struct {
	store.Transactions
	repeats *repeats
}

func (t repeatingTransactions) Bind(tx store.Tx) (store.TxWriter, error) {
	w, err := t.Transactions.Bind(tx)
	if err != nil {
		return nil, err
	}
	return repeatingWriter{w, t.repeats}, nil
}

type repeatingWriter struct {
	store.TxWriter
	repeats *repeats
}

func (w repeatingWriter) Complete(ctx context.Context, req store.CompleteRequest) (bool, error) {
	if w.repeats.refuse(req) {
		return false, nil
	}
	return w.TxWriter.Complete(ctx, req)
}

type repeatingBatches struct {
	store.BatchCompleter
	repeats *repeats
}

func (b repeatingBatches) CompleteAll(ctx context.Context, tx store.Tx, reqs []store.CompleteRequest) (bool, error) {
	refused := false
	for _, req := range reqs {
		refused = b.repeats.refuse(req) || refused
	}
	if refused {
		return false, nil
	}
	return b.BatchCompleter.CompleteAll(ctx, tx, reqs)
}
