package simulation

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/ledger"
	"github.com/msgflux-go/msgflux/store"
)

// client carries out one action.
type client struct {
	world *world
	dice  dice
	slot  int
}

func (w *world) newID() string { return fmt.Sprint("m", w.lastID.Add(1)) }

// node returns the latest bus of the client's slot, which may have ended, and
// moves the client on to the next slot.
func (c *client) node() *node {
	for {
		n := c.world.current[c.slot].Load()
		if c.slot = (c.slot + 1) % len(c.world.slots); n != nil {
			return n
		}
	}
}

func (c *client) body() body {
	return body{ID: c.world.newID(), Key: pick(c.dice, "", "a", "a", "b"), Tenant: pick(c.dice, tenants...)}
}

// context is sometimes that of a caller who gives up early.
func (c *client) context() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), pick(c.dice, 10*time.Millisecond, time.Second, patience, patience))
}

func (c *client) shutDown() { c.node().askToStop(patience) }

func (c *client) shutDownInHaste() {
	n := c.node()
	c.world.injected("%s must stop in haste", n.name)
	n.askToStop(c.dice.upTo(200 * time.Millisecond))
}

func (n *node) askToStop(limit time.Duration) {
	select {
	case n.stop <- limit:
	default:
	}
}

func (c *client) crash() {
	n := c.node()
	c.world.injected("%s crashes", n.name)
	n.crash()
}

// publish sends a few messages one after another, each through another bus.
func (c *client) publish() {
	for range 1 + c.dice.IntN(3) {
		var opts []msgflux.PublishOption
		if c.dice.oneIn(5) {
			opts = append(opts, msgflux.NoWait())
		}
		ctx, cancel := c.context()
		if c.dice.oneIn(2) {
			publishOne(ctx, c.node(), placed(c.body()), opts...)
		} else {
			publishOne(ctx, c.node(), changed(c.body()), opts...)
		}
		cancel()
	}
}

func publishOne[T message](ctx context.Context, n *node, msg T, opts ...msgflux.PublishOption) {
	n.record(func() error { return n.bus.Publish(ctx, msg, opts...) }, entry(msg))
}

// draw returns a few messages of both keyed types.
func (c *client) draw() (msgs []any, entries []ledger.Message) {
	for range 1 + c.dice.IntN(4) {
		if b := c.body(); c.dice.oneIn(2) {
			msgs, entries = append(msgs, placed(b)), append(entries, entry(placed(b)))
		} else {
			msgs, entries = append(msgs, changed(b)), append(entries, entry(changed(b)))
		}
	}
	return msgs, entries
}

func (c *client) publishBatch() {
	n := c.node()
	ctx, cancel := c.context()
	defer cancel()
	msgs, entries := c.draw()
	n.record(func() error { return msgflux.PublishBatch(ctx, n.bus, msgs) }, entries...)
}

// publishWithID repeats one publish through several buses, whatever they answer.
func (c *client) publishWithID() {
	w, msg := c.world, placed(c.body())
	for i := range 3 {
		n := c.node()
		ctx, cancel := c.context()
		w.ledger.Begin(entry(msg))
		n.local.Begin(entry(msg))
		n.local.Excuse(mirror, msg.ID) // only one bus at most will find it new
		promised := n.promises()
		err := n.bus.Publish(ctx, msg, msgflux.WithID(msg.ID))
		cancel()
		w.logf("%s publishes %s with its id, try %d: %v", n.name, msg.ID, i+1, err)
		if n.expect(err); err == nil && promised() {
			w.ledger.Confirm(msg.ID)
		}
		// With no durable consumer known, an id only names the message.
		if w.eagerPurge || err == nil && !promised() {
			return
		}
		time.Sleep(pick(c.dice, 0, 200*time.Millisecond))
	}
}

var errRolledBack = errors.New("rolled back on purpose")

func (c *client) transact() {
	n, ctx := c.node(), context.Background()
	_ = n.inTx(func(tx store.Tx, include func(...ledger.Message)) error {
		msgs, entries := c.draw()
		later := reminder{ID: c.world.newID(), Due: time.Now().Add(c.dice.upTo(time.Second))}
		include(append(entries, entry(later))...)
		for _, msg := range msgs {
			if err := n.bus.Publish(ctx, msg, msgflux.InTx(tx)); err != nil {
				return err
			}
		}
		if _, err := n.bus.Schedule(ctx, later, later.Due, msgflux.InTx(tx)); err != nil {
			return err
		}
		time.Sleep(pick(c.dice, 0, 5*time.Millisecond, 40*time.Millisecond))
		if c.dice.oneIn(3) {
			return errRolledBack
		}
		return nil
	})
	c.publish()
}

// inTx commits what write writes, unless it fails or the node crashes. write
// names its messages beforehand through include.
func (n *node) inTx(write func(tx store.Tx, include func(...ledger.Message)) error) error {
	tx := n.world.memory.Begin()
	var ids []string
	err := write(tx, func(entries ...ledger.Message) { ids = n.begin(entries) })
	if err == nil && n.crashed() {
		err = errCrashed
	}
	if err == nil {
		err = tx.Commit()
	}
	n.world.logf("%s ends a transaction with %v: %v", n.name, ids, err)
	for _, l := range []*ledger.Ledger{n.world.ledger, n.local} {
		if err == nil {
			l.Confirm(ids...)
		} else {
			l.Refuse(ids...)
		}
	}
	_ = tx.Rollback()
	return err
}

// schedule sets a reminder, and often cancels it around its due time.
func (c *client) schedule() {
	w, n := c.world, c.node()
	wait := pick(c.dice, 0, 100*time.Millisecond, time.Second, lease)
	msg := reminder{ID: w.newID(), Tenant: pick(c.dice, tenants...), Due: time.Now().Add(wait)}
	var opts []msgflux.PublishOption
	if c.dice.oneIn(2) {
		opts = append(opts, msgflux.WithID(msg.ID))
	}
	var id string
	n.record(func() (err error) {
		id, err = n.bus.Schedule(context.Background(), msg, msg.Due, opts...)
		return err
	}, entry(msg))
	if id == "" || c.dice.oneIn(3) {
		return
	}

	time.Sleep(pick(c.dice, 0, time.Until(msg.Due), time.Until(msg.Due), wait+time.Millisecond))
	n = c.node()
	cancelled, err := n.bus.CancelScheduled(context.Background(), id)
	w.logf("%s cancels %s: %v, %v", n.name, msg.ID, cancelled, err)
	if n.expect(err); cancelled {
		w.ledger.Refuse(msg.ID)
	} else if err != nil && !refused(err) {
		w.ledger.Doubt(msg.ID)
	}
}

func (n *node) begin(entries []ledger.Message) (ids []string) {
	n.world.ledger.Begin(entries...)
	n.local.Begin(entries...)
	for _, e := range entries {
		ids = append(ids, e.ID)
	}
	return ids
}

// record enters one publish in the ledgers.
func (n *node) record(publish func() error, entries ...ledger.Message) {
	ids := n.begin(entries)
	n.world.logf("%s begins to publish %v", n.name, entries)
	promised := n.promises()
	err := publish()
	n.world.logf("%s has published %v: %v", n.name, ids, err)
	n.expect(err)
	for _, l := range []*ledger.Ledger{n.world.ledger, n.local} {
		if err == nil && (l == n.local || promised()) {
			l.Confirm(ids...)
		} else if err != nil && refused(err) {
			l.Refuse(ids...)
		}
	}
}

// refused reports whether an error promises that nothing was published. An
// ErrClosed that leaves it open says so in further words.
func refused(err error) bool {
	return errors.Is(err, msgflux.ErrFull) || err.Error() == msgflux.ErrClosed.Error()
}

// expect complains of an error that nothing in the scenario explains.
func (n *node) expect(err error) {
	if err != nil && !refused(err) && !errors.Is(err, context.DeadlineExceeded) && !n.world.faulted.Load() {
		n.world.complain("%s failed with no fault: %v", n.name, err)
	}
}
