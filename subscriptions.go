package msgflux

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

const (
	// trustAbsence is how long "this type has no subscription" is believed. Start
	// waits as long after subscribing, so no publish that begins after a Start
	// has returned can still believe it. That keeps the store off the path of
	// most at-most-once publishes.
	trustAbsence = 50 * time.Millisecond
	// The store itself routes what is inserted, so "it has one" may grow old.
	trustPresence = 10 * time.Second
	lookupTimeout = 3 * time.Second
)

// subscriptions caches which types have a durable consumer, in any process. A
// nil one, for a bus without a store, knows none.
type subscriptions struct {
	store  store.Store
	tasks  *tasks
	outage outage

	known atomic.Pointer[subscriptionList]
	mu    sync.Mutex
	read  *subscriptionRead // the one under way, if any
}

type subscriptionList struct {
	consumers map[string][]string // by type
	asOf      time.Time           // when its read began
	// unreachable is set if a later read has failed, and retryAt is then when the
	// next one is worth making.
	unreachable bool
	retryAt     time.Time
}

type subscriptionRead struct {
	began time.Time
	done  chan struct{}
	err   error
}

func (s *subscriptions) set(all []store.Subscription, asOf time.Time) {
	list := &subscriptionList{consumers: map[string][]string{}, asOf: asOf}
	for _, sub := range all {
		list.consumers[sub.Type] = append(list.consumers[sub.Type], sub.Consumer)
	}
	s.known.Store(list)
}

// has reports whether mt had a durable consumer when p began.
//
// While the store is unreachable, a type that has at-most-once consumers and had
// no durable one when the store was last read is taken still to have none, so
// that those consumers go on through an outage.
func (s *subscriptions) has(ctx context.Context, mt *messageType, p *publication) (bool, error) {
	if s == nil {
		return false, nil
	}
	for {
		list := s.known.Load()
		subscribed := len(list.consumers[mt.name]) > 0
		trust := trustAbsence
		if subscribed && len(p.kinds) == 1 {
			trust = trustPresence
		}
		age := p.began.Sub(list.asOf)
		if age < trust || subscribed && len(p.kinds) == 1 || list.unreachable && len(mt.memory) > 0 {
			if age > trust/2 && p.began.After(list.retryAt) {
				s.refresh()
			}
			return subscribed, nil
		}

		read := s.refresh()
		select {
		case <-read.done:
		case <-ctx.Done():
			return false, fmt.Errorf("msgflux: look up the consumers of %s: %w", mt.name, ctx.Err())
		}
		if read.err != nil && len(mt.memory) == 0 {
			return false, fmt.Errorf("msgflux: look up the consumers of %s: %w", mt.name, read.err)
		}
	}
}

// refresh starts a read of the store, or returns the one under way.
func (s *subscriptions) refresh() *subscriptionRead {
	s.mu.Lock()
	read, underWay := s.read, s.read != nil
	if !underWay {
		read = &subscriptionRead{began: time.Now(), done: make(chan struct{})}
		s.read = read
	}
	s.mu.Unlock()
	if !underWay {
		s.tasks.start(func(ctx context.Context) { s.load(ctx, read) })
	}
	return read
}

func (s *subscriptions) load(ctx context.Context, read *subscriptionRead) {
	// One broken connection is not an outage, so the read is repeated for a while.
	read.err = repeat(ctx, read.began.Add(lookupTimeout/3), lookupTimeout, func(context.Context) error {
		return within(ctx, lookupTimeout, func(ctx context.Context) error {
			res, err := s.store.Subscribe(ctx, store.SubscribeRequest{})
			if err == nil {
				s.set(res.All, read.began)
			}
			return err
		})
	})
	if wait := s.outage.note(ctx, read.err); read.err != nil {
		stale := *s.known.Load()
		stale.unreachable, stale.retryAt = true, time.Now().Add(wait)
		s.known.Store(&stale)
	}
	s.mu.Lock()
	s.read = nil
	s.mu.Unlock()
	close(read.done)
}

// ended notes that the store had no subscription for mt.
func (s *subscriptions) ended(mt *messageType) {
	if len(s.consumersOf(mt.name)) > 0 {
		s.refresh()
	}
}

func (s *subscriptions) consumersOf(messageType string) []string {
	return s.known.Load().consumers[messageType]
}
