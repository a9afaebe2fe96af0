package simulation

import (
	"context"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/ledger"
	"github.com/msgflux-go/msgflux/internal/wakeup"
	"github.com/msgflux-go/msgflux/store"
)

// This file has the part of a scenario in which an operator acts on messages. The operator's
// calls pass over a node's link, so they suffer faults too.

func (n *node) registerOperated() {
	w := n.world
	if w.features.batchedTasks {
		check(msgflux.RegisterBatch(n.bus, tasks, msgflux.AtLeastOnce, n.handleTasks, w.features.batch))
	} else {
		check(msgflux.Register(n.bus, tasks, msgflux.AtLeastOnce, func(ctx context.Context, msg task) error { return n.handleTasks(ctx, []task{msg}) }))
	}
	register[fact](n, audit, msgflux.AtLeastOnce)
	check(msgflux.Register(n.bus, index, msgflux.AtLeastOnce, func(ctx context.Context, msg fact) error {
		return n.work(ctx, index, body(msg), 0)
	}))
}

// handleTasks is often slow, or parks its tasks for longer than any scenario lasts.
func (n *node) handleTasks(ctx context.Context, batch []task) error {
	w, from := n.world, n.world.now()
	if n.crashed() {
		return errCrashed
	}
	w.logf("%s begins %s/%v", n.name, tasks, batch)
	d := w.dice(tasks + batch[0].ID)
	err := n.pause(ctx, pick(d, 0, 100*time.Millisecond, lease, 2*lease))

	w.mu.Lock()
	defer w.mu.Unlock()
	first := ledger.Delivery{Consumer: tasks, ID: batch[0].ID}
	if w.calls[first]++; err == nil && w.calls[first] == 1 && d.oneIn(3) {
		err = msgflux.RetryAfter(time.Hour, errPlanned)
	}
	for _, msg := range batch {
		alone := tasks + "/" + msg.ID
		if w.runs[alone] = append(w.runs[alone], run{node: n, consumer: tasks, id: msg.ID, from: from, to: w.now()}); err == nil {
			w.ledger.Handled(tasks, msg.ID)
		}
	}
	return err
}

// runParkedTasks is the operator who does not let a task wait for its hour.
func (w *world) runParkedTasks() {
	ctx, caps := context.Background(), w.store.Capabilities()
	for _, id := range w.journal.taskIDs() {
		if res := must(caps.Operator.RunNow(ctx, store.ActRequest{ID: id})); len(res.Changed) > 0 {
			check(caps.Wakeups.Notify(ctx, res.Changed))
		}
	}
}

// operate publishes a few tasks, and later cancels or erases one of them.
func (c *client) operate() {
	w, n, ctx := c.world, c.node(), context.Background()
	var id string
	for range 1 + c.dice.IntN(3) {
		msg := task{ID: w.newID()}
		id = msg.ID
		w.journal.addTask(id)
		n.record(func() error {
			err := n.bus.Publish(ctx, msg, msgflux.WithID(id))
			// A repeat must be known for one, although the codec writes other bytes.
			if err == nil && !w.eagerPurge {
				n.expect(n.bus.Publish(ctx, msg, msgflux.WithID(id)))
			}
			return err
		}, entry(msg))
	}
	// A publish that has met a fault may land again later, and bring an erased message back.
	erase := c.dice.oneIn(3) && !n.harmed.Load()
	time.Sleep(pick(c.dice, 0, time.Millisecond, 100*time.Millisecond, time.Second, lease))

	caps := w.store.Capabilities()
	if erase {
		_ = tell(ctx, c.node().link, "Operator.Erase", func(ctx context.Context, req store.EraseRequest) error {
			if must(caps.Operator.Erase(ctx, req)).Erased > 0 {
				w.stopped(id, stop{how: "erased", leased: true})
			}
			return caps.Wakeups.Notify(ctx, nil)
		}, store.EraseRequest{ID: id, Limit: 1})
	} else {
		_ = tell(ctx, c.node().link, "Operator.Cancel", func(ctx context.Context, req store.ActRequest) error {
			if res := must(caps.Operator.Cancel(ctx, req)); len(res.Changed)+len(res.Marked) > 0 {
				w.stopped(id, stop{how: "cancelled", leased: len(res.Marked) > 0})
			}
			return nil
		}, store.ActRequest{ID: id})
	}
	if c.dice.oneIn(2) {
		check(caps.Wakeups.Notify(ctx, []string{wakeup.Check}))
	}
}

// backfill publishes a fact, and later gives all that are retained to the index again.
func (c *client) backfill() {
	w, n, msg := c.world, c.node(), fact{ID: c.world.newID()}
	publishOne(context.Background(), n, msg, msgflux.WithID(msg.ID))
	time.Sleep(pick(c.dice, 0, 300*time.Millisecond, lease))

	caps := w.store.Capabilities()
	_ = tell(context.Background(), c.node().link, "Operator.Backfill", func(ctx context.Context, req store.BackfillRequest) error {
		// It skips a delivery that is unfinished. One that is finished may be purged just now.
		for _, m := range must(caps.Admin.Find(ctx, store.FindRequest{ID: msg.ID, Limit: 1})) {
			for _, d := range m.Deliveries {
				if d.Consumer == index && d.State == store.Completed && !w.eagerPurge {
					w.backfilled(msg.ID)
				}
			}
		}
		must(caps.Operator.Backfill(ctx, req))
		return caps.Wakeups.Notify(ctx, []string{index})
	}, store.BackfillRequest{Consumer: index, Limit: 1000})
}
