package msgflux

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/txwatch"
	"github.com/msgflux-go/msgflux/store"
)

// CompleteInTx completes the handler's at-least-once delivery inside the
// handler's own transaction. Its writes in that transaction, the messages that it
// publishes there with [InTx], and the completion then commit together, exactly
// once. Effects anywhere else may still happen more than once.
//
// ctx must be the handler's. If CompleteInTx fails, roll back: [ErrLeaseLost]
// means that the delivery may belong to another process, or is complete already.
//
// End the transaction before returning. From this call on, the store decides and
// the handler's result does not: if the transaction committed the delivery is
// done, and otherwise the dispatch has failed, with no in-process retry. Only
// [Permanent] still counts, and makes that failure a dead letter.
//
// In a batch handler it completes the whole batch, whatever [BatchErrors] says afterwards. If
// such a handler fails and its transaction has not committed, the batch is tried again in parts.
func CompleteInTx(ctx context.Context, tx store.Tx) error {
	job := dispatch.FromContext(ctx)
	if job == nil {
		return errors.New("msgflux: CompleteInTx needs the context of a handler")
	}
	lead, durable := job.Lead().Origin.(*durableJob)
	if !durable {
		return fmt.Errorf("msgflux: CompleteInTx is for at-least-once consumers, and %q is at-most-once or broadcast", job.Route.Consumer)
	}
	caps := lead.consumer.source.caps
	writer, err := txWriter(caps.Transactions, tx, "CompleteInTx")
	if err != nil {
		return err
	}

	// The messages of an abandoned batch are in other calls by now, and must not be marked.
	if !job.Seat().Calling.Load() {
		return ErrLeaseLost
	}
	var reqs []store.CompleteRequest
	current, now := true, time.Now()
	for _, member := range job.Members() {
		j := member.Origin.(*durableJob)
		j.lease.InTx.Store(true)
		current = current && !j.lease.Lost(now)
		reqs = append(reqs, store.CompleteRequest{Lease: j.lease.Lease, Counts: j.counts()})
	}
	if current = current && job.Seat().Calling.Load(); current && len(reqs) > 1 && caps.BatchCompleter != nil {
		current, err = caps.BatchCompleter.CompleteAll(ctx, tx, reqs)
	} else {
		for i := 0; current && err == nil && i < len(reqs); i++ {
			current, err = writer.Complete(ctx, reqs[i])
		}
	}
	if err != nil {
		return fmt.Errorf("msgflux: CompleteInTx: %w", err)
	} else if !current {
		return ErrLeaseLost
	}
	return nil
}

func txWriter(capability store.Transactions, tx store.Tx, feature string) (store.TxWriter, error) {
	if capability == nil {
		return nil, unsupported(feature, "Transactions")
	}
	if isNil(reflect.ValueOf(tx)) {
		return nil, invalid(fmt.Errorf("msgflux: %s: the transaction is nil", feature))
	}
	writer, err := capability.Bind(tx)
	if err != nil {
		return nil, invalid(fmt.Errorf("msgflux: %s: %w", feature, err))
	}
	return writer, nil
}

// sendInTx writes through the caller's transaction, and leaves what must follow
// the commit to the watcher.
func (pub *publisher) sendInTx(ctx context.Context, p *publication) error {
	writer, err := txWriter(pub.caps.Transactions, p.tx, "InTx")
	if err != nil {
		return err
	}
	if _, err := pub.checkConsumers(ctx, p); err != nil {
		return err
	}
	if err := pub.memory.Promise(p.copyBatch, p.noWait); err != nil {
		return err
	}

	res, receipt, err := writer.Insert(ctx, store.InsertRequest{Messages: p.Msgs, KeepReceipt: p.hasMemoryCopies()})
	if pub.health.wroteInTx(ctx, err); err != nil {
		err = fmt.Errorf("msgflux: store the message in the transaction: %w", err)
	} else if err = pub.checkPlacements(ctx, p, res.Placements); err == nil && pub.doubts.resolve(p, res.Placements[0]) {
		if res.Placements[0].Status != store.Duplicate {
			pub.afterCommit(p, receipt, res.Waiting)
			return nil
		}
		// An earlier try was committed, so its copies do not wait for this transaction.
		pub.tellObserver(p.Msgs)
		pub.memory.Put(p.copyBatch)
	}
	pub.memory.Unpromise(p.copyBatch)
	return err
}

// afterCommit has p's durable consumers woken, and its at-most-once copies queued, once its
// transaction has committed.
func (pub *publisher) afterCommit(p *publication, receipt store.Receipt, waiting []string) {
	watched := &txwatch.Publish{Receipt: receipt, Waiting: waiting, Lines: p.Lines()}
	if p.hasMemoryCopies() || pub.observer != nil {
		watched.Decided = func(fate store.Fate) {
			switch {
			case fate == store.Committed:
				pub.tellObserver(p.Msgs)
				pub.memory.Put(p.copyBatch)
			case fate == store.Undecided:
				pub.memory.drop(p.Copies(), DroppedAtShutdown, errTxOpen)
			case time.Since(p.began) > store.ReceiptLife:
				pub.memory.drop(p.Copies(), DroppedUnproven, nil)
			}
			pub.memory.Unpromise(p.copyBatch)
		}
	}
	pub.transactions.Watch(watched)
}
