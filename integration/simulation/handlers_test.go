package simulation

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/ledger"
	"github.com/msgflux-go/msgflux/store"
)

// body is the content of every message type.
type body struct {
	ID     string
	Key    string    `json:",omitzero"`
	Tenant string    `json:",omitzero"`
	Due    time.Time `json:",omitzero"`
	Bad    bool      `json:",omitzero"` // every batch that has it fails
}

type (
	placed   body
	changed  body
	reminder body
	receipt  body // published by handlers
	tick     body
	hook     body // sent on to a partner
	row      body // handled in batches
	edit     body // debounced
	news     body // broadcast
	task     body // acted on by an operator
	fact     body // given out again by a backfill
)

func (m placed) MessageKey() string  { return m.Key }
func (m changed) MessageKey() string { return m.Key }
func (m row) MessageKey() string     { return m.Key }
func (m edit) MessageKey() string    { return m.Key }

func (m placed) MessageTenant() string   { return m.Tenant }
func (m changed) MessageTenant() string  { return m.Tenant }
func (m reminder) MessageTenant() string { return m.Tenant }
func (m hook) MessageTenant() string     { return m.Tenant }
func (m row) MessageTenant() string      { return m.Tenant }

type message interface {
	placed | changed | reminder | receipt | tick | hook | row | edit | news | task | fact
}

func typeOf[T message]() string { return fmt.Sprintf("%T", T{}) }

func entry[T message](msg T) ledger.Message {
	return ledger.Message{ID: body(msg).ID, Type: typeOf[T](), Key: body(msg).Key}
}

func idOf(msg store.Message) string {
	var b body
	if data := must(codec.Unpack(msg.Payload, msg.Encoding)); json.Valid(data) {
		check(json.Unmarshal(data, &b))
	} else {
		check(salted{}.Unmarshal(context.Background(), data, &b))
	}
	return b.ID
}

// The consumers.
const (
	plain   = "plain"
	ordered = "ordered"
	latest  = "latest"
	exact   = "exact" // completes in a transaction, so it may not repeat
	hooks   = "hooks" // calls a partner that has outages
	mirror  = "mirror"
	gauge   = "gauge"
)

var (
	durableConsumers = []ledger.Consumer{
		{Name: plain, Types: []string{typeOf[placed](), typeOf[reminder](), typeOf[receipt]()}},
		{Name: ordered, Types: []string{typeOf[placed](), typeOf[changed]()}, Order: ledger.Ordered},
		{Name: latest, Types: []string{typeOf[changed]()}, Order: ledger.LatestOnly},
		{Name: exact, Types: []string{typeOf[placed](), typeOf[tick]()}, AtMostOnce: true},
		{Name: hooks, Types: []string{typeOf[hook]()}},
	}
	memoryConsumers = []ledger.Consumer{
		{Name: mirror, Types: []string{typeOf[placed]()}, AtMostOnce: true, Order: ledger.Ordered},
		{Name: gauge, Types: []string{typeOf[changed]()}, AtMostOnce: true, Order: ledger.LatestOnly},
	}
)

func register[T message](n *node, name string, s msgflux.Semantics, opts ...msgflux.ConsumerOption) {
	check(msgflux.Register(n.bus, name, s, func(ctx context.Context, msg T) error {
		if s == msgflux.AtMostOnce {
			return n.handleInMemory(ctx, name, body(msg))
		}
		return n.handleDurably(ctx, name, body(msg))
	}, append(opts, n.world.terms[name].options()...)...))
}

func (n *node) registerDurable() {
	register[placed](n, plain, msgflux.AtLeastOnce)
	register[reminder](n, plain, msgflux.AtLeastOnce)
	register[receipt](n, plain, msgflux.AtLeastOnce)
	register[placed](n, ordered, msgflux.AtLeastOnce, msgflux.Ordered())
	register[changed](n, ordered, msgflux.AtLeastOnce, msgflux.Ordered())
	register[changed](n, latest, msgflux.AtLeastOnce, msgflux.LatestOnly())
	register[placed](n, exact, msgflux.AtLeastOnce)
	register[tick](n, exact, msgflux.AtLeastOnce)
	if n.world.terms != nil {
		n.registerHooks()
	}
}

func (n *node) registerMemory() {
	retry := msgflux.WithRetry(1, 10*time.Millisecond)
	patient := msgflux.WithTimeout(patience)
	drops := msgflux.WithDropHandler(func(_ context.Context, drop msgflux.Drop) {
		id := idOf(store.Message{Payload: drop.Payload})
		n.world.logf("%s drops %s/%s: %s", n.name, drop.Consumer, id, drop.Reason)
		if drop.Reason == msgflux.DroppedFailed && !n.crashed() {
			n.world.complain("%s/%s was dropped with a retry left: %v", drop.Consumer, id, drop.Err)
		}
		n.local.Excuse(drop.Consumer, id)
	})
	register[placed](n, mirror, msgflux.AtMostOnce, msgflux.Ordered(), retry, patient, drops)
	register[changed](n, gauge, msgflux.AtMostOnce, msgflux.LatestOnly(), retry, patient, drops)
}

var errPlanned = errors.New("planned failure")

func (n *node) handleInMemory(ctx context.Context, consumer string, msg body) error {
	d := n.world.dice(consumer + msg.ID)
	if err := n.pause(ctx, pick(d, 0, 5*time.Millisecond, 300*time.Millisecond)); err != nil {
		return err
	}
	if delivery, _ := msgflux.DeliveryFromContext(ctx); delivery.Attempt == 1 && d.oneIn(5) {
		return errPlanned
	}
	n.world.logf("%s handles %s/%s", n.name, consumer, msg.ID)
	n.local.Handled(consumer, msg.ID)
	return nil
}

func (n *node) handleDurably(ctx context.Context, consumer string, msg body) error {
	w, delivery := n.world, ledger.Delivery{Consumer: consumer, ID: msg.ID}
	if n.crashed() {
		return errCrashed
	}
	if time.Now().Before(msg.Due) {
		w.complain("%v ran %v early", delivery, time.Until(msg.Due))
	}
	if consumer == plain && msg.ID == w.poison {
		w.injected("%s is poisoned", n.name)
		n.crash()
		return errCrashed
	}
	w.mu.Lock()
	w.calls[delivery]++
	nth := w.calls[delivery]
	w.mu.Unlock()
	w.logf("%s begins %v, call %d", n.name, delivery, nth)

	d := w.dice(delivery.String())
	takes := pick(d, 0, 0, 5*time.Millisecond, 5*time.Millisecond, 100*time.Millisecond, 100*time.Millisecond, 400*time.Millisecond)
	if d.oneIn(15) {
		takes = lease + d.upTo(lease)
	}
	failing := d.oneIn(5) && nth <= 1+d.IntN(maxFailures)
	if d = w.dice(fmt.Sprint(delivery, nth)); failing && d.oneIn(12) {
		takes = 2 * timeout
	}

	err := n.work(ctx, consumer, msg, takes)
	switch {
	case err != nil && !n.crashed() && consumer == plain && d.oneIn(3):
		// A handler that ignores its context, and succeeds when it is far too late.
		w.injected("%s overstays on %v", n.name, delivery)
		err = n.pause(context.Background(), d.upTo(longestFault))
	case err != nil:
	case failing:
		return w.fail(d, delivery)
	case consumer == exact:
		err = n.complete(ctx, d)
	case consumer == plain && d.oneIn(8):
		publishOne(ctx, n, receipt{ID: w.newID()})
	}
	if err == nil {
		w.logf("%s handles %v", n.name, delivery)
		w.ledger.Handled(consumer, msg.ID)
	}
	return err
}

// work takes a handler's time, and records it for the checks that it ran neither
// beside something nor at a time that it should not have.
func (n *node) work(ctx context.Context, consumer string, msg body, takes time.Duration) error {
	w := n.world
	alone := consumer + "/" + msg.ID
	if msg.Key != "" && (consumer == ordered || consumer == latest || consumer == settled) {
		alone = consumer + "/" + msg.Key
	}
	if d, _ := msgflux.DeliveryFromContext(ctx); d.Tenant != msg.Tenant {
		w.complain("%s/%s came with the tenant %q, not %q", consumer, msg.ID, d.Tenant, msg.Tenant)
	}
	from := w.now()
	err := n.pause(ctx, takes)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.runs[alone] = append(w.runs[alone], run{n, consumer, msg.Tenant, msg.ID, from, w.now(), w.probes[msg.ID]})
	delete(w.probes, msg.ID)
	return err
}

func (w *world) fail(d dice, delivery ledger.Delivery) error {
	switch d.IntN(5) {
	case 0:
		panic(errPlanned)
	case 1:
		return msgflux.RetryAfter(d.upTo(time.Second), errPlanned)
	case 2:
		w.mu.Lock()
		defer w.mu.Unlock()
		w.rejected[delivery] = true
		return msgflux.Permanent(errPlanned)
	}
	return errPlanned
}

// complete acks in a transaction, which may publish too.
func (n *node) complete(ctx context.Context, d dice) error {
	return n.inTx(func(tx store.Tx, include func(...ledger.Message)) error {
		if d.oneIn(4) {
			msg := receipt{ID: n.world.newID()}
			include(entry(msg))
			if err := n.bus.Publish(ctx, msg, msgflux.InTx(tx)); err != nil {
				return err
			}
		}
		if err := msgflux.CompleteInTx(ctx, tx); err != nil {
			return err
		}
		return n.pause(context.Background(), pick(d, 0, 10*time.Millisecond))
	})
}
