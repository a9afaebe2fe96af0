// Package subcache knows which message types have a durable or broadcast consumer, in any
// process, without a read of the store for every publish.
//
// While the store answers, a no is never older than [TrustAbsence]. Once reads have
// failed or gone unanswered for half a second, the cache is in an outage: it goes
// by its last list, and keeps reading in the background until a read succeeds.
//
// Queries take no lock. The one that orders updates is held only across [loop.Outage.Err].
package subcache

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/store"
)

const (
	// TrustAbsence is how long "this type has no subscription" is believed. Start
	// waits as long after subscribing, so no publish that begins after a Start
	// has returned can still believe it. That keeps the store off the path of
	// most at-most-once publishes.
	TrustAbsence = 50 * time.Millisecond
	// The store itself routes what is inserted, so "it has one" may grow old.
	trustPresence = 10 * time.Second
	// outageAfter is how long reads must fail or go unanswered to count as an outage.
	outageAfter = 500 * time.Millisecond
)

// ErrStopped ends a query that is still waiting when [Cache.Run] returns.
var ErrStopped = errors.New("the subscriptions are not being read any more")

var errNoAnswer = fmt.Errorf("the store has not answered for %v", outageAfter)

// Cache is safe for concurrent use.
type Cache struct {
	store    store.Store
	interval time.Duration
	wanted   loop.Signal
	stopped  chan struct{}
	reads    *loop.Outage

	mu    sync.Mutex // orders the writers of known
	known atomic.Pointer[subscriptionList]
}

// New returns a cache on which [Cache.Subscribe] must succeed before any other call.
// It reads the store at least every interval, so that its list is recent when an
// outage begins.
func New(st store.Store, interval time.Duration, log *slog.Logger) *Cache {
	return &Cache{store: st, interval: interval, wanted: loop.NewSignal(), stopped: make(chan struct{}), reads: loop.NewOutage(log, "read subscriptions")}
}

// subscriptionList is never changed, only replaced.
type subscriptionList struct {
	consumers map[string][]string // by type
	asOf      time.Time           // when its read began
	outage    error               // why there is no newer one
	replaced  chan struct{}
}

func (s *Cache) replace(next subscriptionList) {
	next.replaced = make(chan struct{})
	if old := s.known.Swap(&next); old != nil {
		close(old.replaced)
	}
}

// Subscribe adds subscriptions, if any are given, and reads them all.
func (s *Cache) Subscribe(ctx context.Context, req store.SubscribeRequest) error {
	list := subscriptionList{consumers: map[string][]string{}, asOf: time.Now()}
	res, err := s.store.Subscribe(ctx, req)
	if err != nil {
		return err
	}
	for _, sub := range slices.Concat(res.All, res.Broadcast) {
		list.consumers[sub.Type] = append(list.consumers[sub.Type], sub.Consumer)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.replace(list)
	return nil
}

// Query asks whether a type had a subscription at some moment.
type Query struct {
	Type string
	At   time.Time
	// Exact asks for a recent answer even if the last one was yes. A caller needs that
	// when it cannot leave it to the store to refuse an unrouted message.
	Exact bool
	// Needed says that a no would refuse the message. In an outage the query then
	// waits for the store, for up to [loop.RepeatFor] or, with NoWait, not at all.
	Needed, NoWait bool
}

// Has answers a query. In an outage it goes by the last list that it read.
func (s *Cache) Has(ctx context.Context, q Query) (bool, error) {
	var giveUp <-chan time.Time
	for {
		list := s.known.Load()
		subscribed, age := len(list.consumers[q.Type]) > 0, q.At.Sub(list.asOf)
		if subscribed && !q.Exact {
			if age > trustPresence {
				s.Refresh()
			}
			return true, nil
		}
		if age > TrustAbsence/2 {
			s.Refresh() // ahead of time, so that a busy publisher never waits
		}
		switch {
		case age < TrustAbsence, list.outage != nil && (subscribed || !q.Needed):
			return subscribed, nil
		case list.outage != nil && q.NoWait, errors.Is(list.outage, store.ErrRejected):
			return false, list.outage
		case list.outage != nil && giveUp == nil:
			giveUp = time.After(loop.RepeatFor - outageAfter)
		}
		select {
		case <-list.replaced:
		case <-giveUp:
			return false, list.outage
		case <-s.stopped:
			return false, ErrStopped
		case <-ctx.Done():
			return false, ctx.Err()
		}
	}
}

// Refresh asks for a read of the store, and does not wait for it.
func (s *Cache) Refresh() { s.wanted.Poke() }

// Outage returns why the store cannot be read, or nil.
func (s *Cache) Outage() error { return s.known.Load().outage }

// Run reads the store when asked to, and through an outage until it succeeds.
func (s *Cache) Run(ctx context.Context) {
	defer close(s.stopped)
	for s.wanted.Wait(ctx, s.interval) {
		if time.Since(s.known.Load().asOf) >= TrustAbsence/2 {
			s.read(ctx)
		}
	}
}

func (s *Cache) read(ctx context.Context) {
	began, asOf := time.Now(), s.known.Load().asOf
	noteOutage := func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if list := *s.known.Load(); list.asOf.Equal(asOf) {
			if list.outage = s.reads.Err(); list.outage == nil {
				list.outage = errNoAnswer
			}
			s.replace(list)
		}
	}
	defer time.AfterFunc(outageAfter, noteOutage).Stop()
	for ctx.Err() == nil && !s.reads.Try(ctx, loop.StoreTimeout, func(ctx context.Context) error { return s.Subscribe(ctx, store.SubscribeRequest{}) }) {
		if time.Since(began) > outageAfter {
			noteOutage()
		}
	}
}

// Consumers returns the type's subscribers as last read. The caller must not change them.
func (s *Cache) Consumers(messageType string) []string { return s.known.Load().consumers[messageType] }
