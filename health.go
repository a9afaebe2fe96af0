package msgflux

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/store"
)

const (
	healthTimeout = 2 * time.Second
	// probeGap is the least time between two probes.
	probeGap = time.Second
	// A probe stores nothing, so it passes on a full disk. It therefore counts for Health
	// only once no publish has failed for this long.
	probeDelay = 5 * time.Second
	// probeType can have no subscription, since no name may start with a space.
	probeType = " msgflux.probe"
)

// Health returns nil if the bus is running and its store, if it has one, is usable.
// Otherwise the error says what the bus is failing at, such as claiming or
// publishing on a read-only database. It is meant for a readiness probe.
//
// It makes one read of the store and waits at most two seconds. After a failed
// publish it also tries, at most once a second, an insert that stores nothing.
func (b *Bus) Health(ctx context.Context) error {
	if ctx == nil {
		return errNilContext
	}
	if err := b.admission.check(false); err != nil || b.parts.cfg.store == nil {
		return err
	}
	if err := loop.Within(ctx, healthTimeout, b.parts.publisher.health.check); err != nil {
		return fmt.Errorf("msgflux: the store is not available: %w", err)
	}
	return nil
}

// health knows how the bus's calls to the store have been faring.
type health struct {
	store store.Store
	log   *slog.Logger
	// vital has the activities without which messages do not flow. Each background
	// loop ends its own outage, by trying again.
	vital []*loop.Outage
	// No publish may come to end this outage: a service that reports itself unready gets
	// no requests, and one with NoWait gives up before it reaches the store. So a probe
	// ends it, which is an insert that stores nothing.
	publishing *loop.Outage
	failedInTx atomic.Bool // a write in a transaction has failed since the last probe
	failed     loop.Signal // poked when needsProbe may have become true

	mu                     sync.Mutex
	nextProbe, trustProbes time.Time
	probePassed            bool // the latest write was a probe, and succeeded
}

func newHealth(st store.Store, log *slog.Logger) *health {
	h := &health{store: st, log: log, failed: loop.NewSignal()}
	h.publishing = h.outage("publish")
	return h
}

// outage adds an activity whose failure Health reports, and returns its record.
func (h *health) outage(activity string) *loop.Outage {
	o := loop.NewOutage(h.log, activity)
	h.vital = append(h.vital, o)
	return o
}

func (h *health) ping(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	_, err := h.store.Subscribe(ctx, store.SubscribeRequest{})
	return err
}

// published records the result of a write on a publisher's behalf. A rejection
// may be the one message's fault, so a probe may overrule it at once.
func (h *health) published(ctx context.Context, err error) {
	if errors.Is(ctx.Err(), context.Canceled) {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if err != nil && !errors.Is(err, store.ErrRejected) {
		h.trustProbes = time.Now().Add(probeDelay)
	}
	h.probePassed = false
	if h.publishing.Note(ctx, err); err != nil {
		h.failed.Poke()
	}
}

// wroteInTx takes the result of a write in the application's transaction. A failure
// there may be the transaction's own, so it is not reported. It only asks for a probe.
func (h *health) wroteInTx(ctx context.Context, err error) {
	if err != nil && ctx.Err() == nil {
		h.failedInTx.Store(true)
		h.failed.Poke()
	}
}

// writeFailure returns why publishes fail, unless a probe has passed since the last did.
func (h *health) writeFailure() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.probePassed {
		return nil
	}
	return h.publishing.Err()
}

func (h *health) check(ctx context.Context) error {
	if err := h.ping(ctx); err != nil {
		return err
	}
	h.probe(ctx)
	var failures []error
	for _, o := range h.vital {
		failures = append(failures, o.Err())
	}
	return errors.Join(failures...)
}

// run probes for as long as there is a reason to, until ctx ends.
func (h *health) run(ctx context.Context) {
	for h.failed.Until(ctx, h.needsProbe) && loop.Sleep(ctx, probeGap) {
		h.probe(ctx)
	}
}

func (h *health) needsProbe() bool { return h.publishing.Err() != nil || h.failedInTx.Load() }

// probe tries an insert that stores nothing, if one is needed and due.
func (h *health) probe(ctx context.Context) {
	if !h.needsProbe() || !h.mayProbe() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, loop.StoreTimeout)
	defer cancel()
	failedInTx := h.failedInTx.Swap(false)
	msg := store.Message{ID: uuid.NewString(), Type: probeType, Payload: []byte("{}"), PublishedAt: time.Now().Truncate(time.Microsecond)}
	_, err := h.store.Insert(ctx, store.InsertRequest{Messages: []store.Message{msg}})
	if err != nil && ctx.Err() != nil {
		// That shows nothing new: the application's transaction may hold the only write lock.
		if failedInTx {
			h.failedInTx.Store(true)
			h.failed.Poke()
		}
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.probePassed = err == nil; err != nil || !time.Now().Before(h.trustProbes) {
		h.publishing.Note(ctx, err)
		h.failed.Poke()
	}
}

func (h *health) mayProbe() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	due := !time.Now().Before(h.nextProbe)
	if due {
		h.nextProbe = time.Now().Add(probeGap)
	}
	return due
}
