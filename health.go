package msgflux

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/store"
)

const (
	healthTimeout = 2 * time.Second
	// probeGap is the least time between two probes.
	probeGap = time.Second
	// A probe stores nothing, so it passes on a full disk. It therefore counts only
	// once no publish has failed for this long.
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
	// No loop tries a publish again, and a service that reports itself unready may get
	// no request that would. So check ends this outage, by an insert that stores nothing.
	publishing *loop.Outage

	mu        sync.Mutex
	nextProbe time.Time
}

func newHealth(st store.Store, log *slog.Logger) *health {
	h := &health{store: st, log: log}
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
	if err != nil && !errors.Is(err, store.ErrRejected) {
		h.mu.Lock()
		h.nextProbe = time.Now().Add(probeDelay)
		h.mu.Unlock()
	}
	h.publishing.Note(ctx, err)
}

func (h *health) check(ctx context.Context) error {
	if err := h.ping(ctx); err != nil {
		return err
	}
	if h.publishing.Err() != nil && h.mayProbe() {
		probe := store.Message{ID: uuid.NewString(), Type: probeType, Payload: []byte("{}"), PublishedAt: time.Now().Truncate(time.Microsecond)}
		_, err := h.store.Insert(ctx, store.InsertRequest{Messages: []store.Message{probe}})
		h.publishing.Note(ctx, err)
	}
	var failures []error
	for _, o := range h.vital {
		failures = append(failures, o.Err())
	}
	return errors.Join(failures...)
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
