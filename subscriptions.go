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
)

// subscriptions caches which types have a durable consumer, in any process. A
// nil one, for a bus without a store, knows none.
type subscriptions struct {
	store store.Store
	tasks *tasks

	known atomic.Pointer[subscriptionList]
	mu    sync.Mutex
	read  *subscriptionRead // the one under way, if any
}

type subscriptionList struct {
	consumers map[string][]string // by type
	asOf      time.Time           // when its read began
}

type subscriptionRead struct {
	done chan struct{}
	err  error
}

func (s *subscriptions) set(all []store.Subscription, asOf time.Time) {
	list := &subscriptionList{consumers: map[string][]string{}, asOf: asOf}
	for _, sub := range all {
		list.consumers[sub.Type] = append(list.consumers[sub.Type], sub.Consumer)
	}
	s.known.Store(list)
}

// has reports whether mt had a durable consumer when p began. It fails rather
// than guess, since a wrong "no" would confirm a message and not store it.
func (s *subscriptions) has(ctx context.Context, mt *messageType, p *publication) (bool, error) {
	if s == nil {
		return false, nil
	}
	for {
		list := s.known.Load()
		subscribed := len(list.consumers[mt.name]) > 0
		age := p.began.Sub(list.asOf)
		// A batch of several types cannot leave the refusal of one to the store.
		if subscribed && len(p.kinds) == 1 {
			if age > trustPresence {
				s.refresh()
			}
			return true, nil
		}
		if age < trustAbsence {
			if age > trustAbsence/2 {
				s.refresh() // ahead of time, so that a busy publisher never waits
			}
			return subscribed, nil
		}

		read := s.refresh()
		var err error
		select {
		case <-read.done:
			err = read.err
		case <-ctx.Done():
			err = ctx.Err()
		}
		if err != nil {
			return false, fmt.Errorf("msgflux: ask the store whether %s has at-least-once consumers: %w", mt.name, err)
		}
	}
}

// refresh starts a read of the store, or returns the one under way.
func (s *subscriptions) refresh() *subscriptionRead {
	s.mu.Lock()
	read, underWay := s.read, s.read != nil
	if !underWay {
		read = &subscriptionRead{done: make(chan struct{})}
		s.read = read
	}
	s.mu.Unlock()
	if !underWay {
		s.tasks.start(func(ctx context.Context) { s.load(ctx, read) })
	}
	return read
}

func (s *subscriptions) load(ctx context.Context, read *subscriptionRead) {
	read.err = repeat(ctx, time.Now().Add(repeatFor), storeTimeout, func(ctx context.Context) error {
		began := time.Now()
		res, err := s.store.Subscribe(ctx, store.SubscribeRequest{})
		if err == nil {
			s.set(res.All, began)
		}
		return err
	})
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
