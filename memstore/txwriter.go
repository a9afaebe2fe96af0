package memstore

import (
	"context"
	"strconv"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// txWriter drafts writes as the store does, and leaves them in the transaction.
type txWriter struct{ *Tx }

func (w txWriter) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, store.Receipt, error) {
	var res store.InsertResult
	if err := w.lock(ctx); err != nil {
		return res, "", err
	}
	defer w.store.mu.Unlock()

	now := time.Now()
	drafts := make([]*message, len(req.Messages))
	res.Placements = make([]store.Placement, len(req.Messages))
	for i, msg := range req.Messages {
		drafts[i], res.Placements[i] = w.store.draftInsert(dueNow(msg, now), w.holder(msg.ID))
		w.buffer(drafts[i])
	}
	res.Waiting = w.store.waiting(drafts...)

	// With no savepoints, every insert shares the fate of its transaction.
	w.store.uncommitted[w.id] = store.Undecided
	return res, store.Receipt(strconv.FormatInt(w.id, 10)), nil
}

func (w txWriter) Schedule(ctx context.Context, req store.ScheduleRequest) (store.Placement, error) {
	if err := w.lock(ctx); err != nil {
		return store.Placement{}, err
	}
	defer w.store.mu.Unlock()

	m, placement := w.store.draftSchedule(req, w.holder(req.Message.ID))
	w.buffer(m)
	return placement, nil
}

func (w txWriter) Cancel(ctx context.Context, id string) (bool, error) {
	if err := w.lock(ctx); err != nil {
		return false, err
	}
	defer w.store.mu.Unlock()

	m := draftCancel(w.holder(id))
	w.buffer(m)
	return m != nil, nil
}

func (w txWriter) Complete(ctx context.Context, req store.CompleteRequest) (bool, error) {
	return w.completeAll(ctx, req)
}

// completeAll completes all of the deliveries at the commit, or reports false.
func (w txWriter) completeAll(ctx context.Context, reqs ...store.CompleteRequest) (bool, error) {
	if err := w.lock(ctx); err != nil {
		return false, err
	}
	defer w.store.mu.Unlock()

	for _, req := range reqs {
		_, repeat := w.completes[req.Lease]
		if d := w.store.held(req.Lease); repeat || d == nil || d.erased() {
			return false, nil
		}
	}
	for _, req := range reqs {
		w.completes[req.Lease] = req.Counts
	}
	return true, nil
}

// lock takes the store's mutex, unless ctx or the transaction has ended.
func (w txWriter) lock(ctx context.Context) error {
	if err := w.store.lock(ctx); err != nil {
		return err
	}
	if w.ended {
		w.store.mu.Unlock()
		return errTxEnded
	}
	return nil
}

// holder returns the holder of an id as the transaction sees it.
func (w txWriter) holder(id string) *message {
	if m := w.latest[id]; m != nil {
		return m
	}
	return w.store.messages[id]
}

// buffer keeps a draft for the commit. It ignores nil.
func (w txWriter) buffer(m *message) {
	if m == nil {
		return
	}
	if w.latest[m.ID] == nil {
		w.displaced[m.ID] = w.store.messages[m.ID]
	}
	w.latest[m.ID] = m
	w.drafts = append(w.drafts, m)
}
