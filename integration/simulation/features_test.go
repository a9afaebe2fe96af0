package simulation

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/ledger"
	"github.com/msgflux-go/msgflux/store"
)

// This file has the part of a scenario that concerns batches, expiry, debounce, broadcasts and codecs.

// The consumers.
const (
	rows    = "rows"    // takes batches, in the order of their keys
	booked  = "booked"  // completes its batches in a transaction
	tallied = "tallied" // takes batches in memory
	settled = "settled" // is debounced
	cache   = "cache"   // gets broadcasts
	tasks   = "tasks"   // is acted on by an operator
	index   = "index"   // is backfilled
	audit   = "audit"   // has the same type as index, and is not
)

const quiet, maxWait = 200 * time.Millisecond, time.Second

var (
	featureConsumers = []ledger.Consumer{
		{Name: rows, Types: []string{typeOf[row]()}, Order: ledger.Ordered},
		{Name: booked, Types: []string{typeOf[row]()}, AtMostOnce: true},
		{Name: settled, Types: []string{typeOf[edit]()}, Order: ledger.LatestOnly},
		{Name: tasks, Types: []string{typeOf[task]()}},
		{Name: audit, Types: []string{typeOf[fact]()}},
	}
	talliedRows = ledger.Consumer{Name: tallied, Types: []string{typeOf[row]()}, AtMostOnce: true}

	errBadRow = errors.New("the batch has a bad row")
)

type featurePlan struct {
	terms        map[string]terms // by consumer
	batch        msgflux.ConsumerOption
	batchedTasks bool
	// upgrade is the time until which the second slot lacks the codec.
	upgrade time.Duration
	// lostRead is the read, among those that find broadcasts, that finds a gap instead.
	lostRead int64
}

func hasFeatures(seed uint64) bool { return seed%3 == 1 }

func (s *scenario) addFeatures(span time.Duration) {
	d := s.dice("features")
	s.features = &featurePlan{
		terms: map[string]terms{}, batchedTasks: d.oneIn(2),
		batch: msgflux.WithBatch(pick(d, 1, 3, 8, 100), pick(d, 0, 0, 50*time.Millisecond, 700*time.Millisecond)),
	}
	for _, name := range []string{rows, booked} {
		if d.oneIn(2) {
			s.features.terms[name] = drawTerms(d, false)
		}
	}
	// Only the poll finds a message that another process has left, and a scenario with faults has one.
	if len(s.faults) > 0 {
		s.features.upgrade, s.features.lostRead = pick(d, 0, span+lease), int64(d.IntN(8))
	}

	for range 1 + d.IntN(3) {
		s.add(d, span, (*client).publishRows)
	}
	for range 2 + d.IntN(4) {
		s.add(d, span, (*client).publishEdits, (*client).broadcast, (*client).broadcast, (*client).operate, (*client).operate, (*client).backfill)
	}
	for i := range s.faults {
		if d.oneIn(2) {
			s.faults[i].aim(d, featureTargets)
		}
	}
}

var featureTargets = []target{
	{"Read", 4}, {"Read", 20}, {"CompleteAll", 4}, {"Renew", 3}, {"SetDebounces", 3}, {"Record", 2}, {"Check", 10},
	{"Operator.Cancel", 1}, {"Operator.Erase", 1}, {"Operator.Backfill", 1},
}

// salted is a codec that never writes a message the same way twice. It leaves most types to JSON.
type salted struct{}

func (salted) Name() string { return "salted" }

func (salted) Marshal(_ context.Context, msg any) ([]byte, error) {
	switch msg.(type) {
	case row, task:
		data, err := json.Marshal(msg)
		return fmt.Appendf(nil, "%08x%s", rand.Uint32(), data), err
	}
	return nil, errors.ErrUnsupported
}

func (salted) Unmarshal(_ context.Context, data []byte, msg any) error {
	return json.Unmarshal(data[8:], msg)
}

// codecs gives a node the codec, or else has it replaced when its slot is upgraded.
func (n *node) codecs() msgflux.Option {
	switch w := n.world; {
	case w.features == nil:
	case n.slot != 1:
		return msgflux.WithCodec(salted{})
	case w.now() >= w.features.upgrade:
		return msgflux.WithCodec(nil, salted{})
	default:
		time.AfterFunc(w.features.upgrade-w.now(), func() { n.askToStop(patience) })
	}
	return msgflux.WithCodec(nil)
}

func (n *node) registerFeatures(plan slotPlan) {
	w, patient := n.world, msgflux.WithTimeout(patience)
	check(msgflux.Register(n.bus, cache, msgflux.Broadcast, n.handleBroadcast, patient,
		msgflux.WithGapHandler(func(context.Context) { w.heardOfGap(n) }),
		msgflux.WithDropHandler(func(_ context.Context, drop msgflux.Drop) {
			w.gotBroadcast(n, idOf(store.Message{Payload: drop.Payload}))
		})))
	n.registerRows(tallied, msgflux.AtMostOnce, patient, msgflux.WithDropHandler(func(_ context.Context, drop msgflux.Drop) {
		id := idOf(store.Message{Payload: drop.Payload})
		if drop.Reason == msgflux.DroppedFailed && !n.crashed() && !w.journal.isBad(id) {
			w.complain("%s/%s was dropped for a neighbour: %v", tallied, id, drop.Err)
		}
		n.local.Excuse(tallied, id)
	}))
	if plan.publishOnly {
		return
	}
	// A bad row uses these up within about a second.
	brief := msgflux.WithRedelivery(redeliveries, time.Millisecond)
	n.registerRows(rows, msgflux.AtLeastOnce, brief, msgflux.Ordered())
	n.registerRows(booked, msgflux.AtLeastOnce, brief)
	check(msgflux.Register(n.bus, settled, msgflux.AtLeastOnce, func(ctx context.Context, msg edit) error {
		w.checkQuiet(msg)
		return n.handleDurably(ctx, settled, body(msg))
	}, msgflux.Debounce(quiet, maxWait)))
	n.registerOperated()
}

func (n *node) registerRows(name string, s msgflux.Semantics, opts ...msgflux.ConsumerOption) {
	f := n.world.features
	check(msgflux.RegisterBatch(n.bus, name, s, func(ctx context.Context, batch []row) error { return n.handleRows(ctx, name, batch) },
		slices.Concat(opts, f.terms[name].options(), []msgflux.ConsumerOption{f.batch})...))
}

func (n *node) handleRows(ctx context.Context, consumer string, batch []row) error {
	w := n.world
	if n.crashed() {
		return errCrashed
	}
	w.logf("%s begins %s/%v", n.name, consumer, batch)
	w.checkBatch(ctx, consumer, batch)
	bad := slices.IndexFunc(batch, func(r row) bool { return r.Bad })
	d := w.dice(consumer + batch[max(bad, 0)].ID)
	takes := pick(d, 0, 5*time.Millisecond, 100*time.Millisecond, 400*time.Millisecond)
	if consumer != tallied && bad >= 0 && len(batch) > 2 && d.oneIn(4) {
		takes = 2 * timeout
	}
	if err := n.workOnRows(ctx, consumer, batch, takes); err != nil {
		return err
	}

	// With BatchErrors the others are done, unless a transaction is rolled back.
	var result error
	named := msgflux.BatchErrors{}
	for i, r := range batch {
		if r.Bad {
			named[i], result = pick(d, errBadRow, msgflux.Permanent(errBadRow)), named
		}
	}
	if bad >= 0 && d.oneIn(2) {
		if result, named = named[bad], nil; d.oneIn(4) {
			panic(result)
		}
	}
	if consumer == booked {
		if err := n.inTx(func(tx store.Tx, _ func(...ledger.Message)) error {
			if err := msgflux.CompleteInTx(ctx, tx); err != nil {
				return err
			}
			return result
		}); err != nil {
			return err
		}
	}
	book := w.ledger
	if consumer == tallied {
		book = n.local
	}
	for _, r := range batch {
		if named != nil && !r.Bad {
			book.Handled(consumer, r.ID)
		}
	}
	return result
}

// workOnRows is work for a batch. It counts as one run for the limits, and each row has one more
// for the check that it ran alone.
func (n *node) workOnRows(ctx context.Context, consumer string, batch []row, takes time.Duration) error {
	w, from := n.world, n.world.now()
	err := n.pause(ctx, takes)
	w.mu.Lock()
	defer w.mu.Unlock()
	for i, r := range batch {
		one, alone := run{node: n, tenant: r.Tenant, id: r.ID, from: from, to: w.now()}, consumer+"/"+r.ID
		if i == 0 {
			one.consumer = consumer
		}
		if consumer == rows && r.Key != "" {
			alone = consumer + "/" + r.Key
		}
		w.runs[alone] = append(w.runs[alone], one)
	}
	return err
}

// checkBatch looks at what a batch is made of.
func (w *world) checkBatch(ctx context.Context, consumer string, batch []row) {
	deliveries, _ := msgflux.DeliveriesFromContext(ctx)
	for i, r := range batch {
		if w.checkExpiry(consumer, r.ID); !r.Bad && deliveries[i].Attempt > 1 && !w.faulted.Load() {
			w.complain("%s/%s was charged for a neighbour, and is at attempt %d", consumer, r.ID, deliveries[i].Attempt)
		}
		if w.features.terms[consumer].fair && r.Tenant != batch[0].Tenant {
			w.complain("a batch of %s has two tenants: %v", consumer, batch)
		}
		if consumer == rows && r.Key != "" && slices.ContainsFunc(batch[:i], func(other row) bool { return other.Key == r.Key }) {
			w.complain("a batch of %s has a key twice: %v", consumer, batch)
		}
	}
}

func (n *node) handleBroadcast(ctx context.Context, msg news) error {
	if n.crashed() {
		return errCrashed
	}
	n.world.checkExpiry(cache, msg.ID)
	err := n.pause(ctx, pick(n.world.dice(cache+msg.ID), 0, 5*time.Millisecond, 300*time.Millisecond))
	if err == nil {
		n.world.gotBroadcast(n, msg.ID)
	}
	return err
}

// publishAll publishes messages together, sometimes with a TTL, and reports whether that is confirmed.
func publishAll[T message](c *client, msgs []T, ttl time.Duration) (confirmed bool) {
	w, n := c.world, c.node()
	ctx, cancel := c.context()
	defer cancel()
	var opts []msgflux.PublishOption
	if ttl > 0 {
		opts = append(opts, msgflux.WithTTL(ttl))
	}
	var entries []ledger.Message
	for _, msg := range msgs {
		entries = append(entries, entry(msg))
		// One with a long TTL is owed like any other.
		if w.published(body(msg)); ttl > 0 && ttl < drainLimit {
			w.ledger.Excuse(rows, body(msg).ID)
			w.ledger.Excuse(booked, body(msg).ID)
		}
	}
	promised := n.promises()
	n.record(func() error {
		err := msgflux.PublishBatch(ctx, n.bus, msgs, opts...)
		confirmed = err == nil && promised()
		return err
	}, entries...)
	for i := 0; confirmed && ttl > 0 && i < len(entries); i++ {
		w.expiresWithin(entries[i].ID, ttl)
	}
	return confirmed
}

func (c *client) ttl() time.Duration {
	return pick(c.dice, 0, 0, 0, time.Hour, 30*time.Millisecond, 300*time.Millisecond)
}

func (c *client) publishRows() {
	batch := make([]row, 1+c.dice.IntN(10))
	for i := range batch {
		batch[i] = row{ID: c.world.newID(), Key: pick(c.dice, "", "", "", "a", "b"), Tenant: pick(c.dice, tenants...), Bad: c.dice.oneIn(10)}
	}
	publishAll(c, batch, c.ttl())
}

func (c *client) publishEdits() {
	key := pick(c.dice, "a", "b")
	for range 1 + c.dice.IntN(8) {
		publishAll(c, []edit{{ID: c.world.newID(), Key: key}}, 0)
		time.Sleep(pick(c.dice, 0, quiet*3/4, quiet*3/4, quiet))
	}
}

func (c *client) broadcast() {
	batch := make([]news, 1+c.dice.IntN(4))
	for i := range batch {
		batch[i].ID = c.world.newID()
	}
	if publishAll(c, batch, c.ttl()) {
		c.world.owesEveryNode(batch)
	}
}
