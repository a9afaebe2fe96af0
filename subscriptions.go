package msgflux

import (
	"context"
	"errors"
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
	// outageAfter is how long reads must fail or go unanswered to count as an outage.
	outageAfter = 500 * time.Millisecond
)

var errNoAnswer = fmt.Errorf("the store has not answered for %v", outageAfter)

// subscriptions caches which types have a durable consumer, in any process. A
// nil one, for a bus without a store, knows none.
type subscriptions struct {
	store   store.Store
	wanted  wakeSignal
	stopped <-chan struct{} // closed when run is told to end
	reads   *outage
	// interval is the longest time between reads, so that the list is recent when
	// an outage begins.
	interval time.Duration

	mu    sync.Mutex // orders the writers of known
	known atomic.Pointer[subscriptionList]
}

// subscriptionList is never changed, only replaced.
type subscriptionList struct {
	consumers map[string][]string // by type
	asOf      time.Time           // when its read began
	outage    error               // why there is no newer one
	replaced  chan struct{}
}

func (s *subscriptions) replace(next subscriptionList) {
	next.replaced = make(chan struct{})
	if old := s.known.Swap(&next); old != nil {
		close(old.replaced)
	}
}

// subscribe adds subscriptions, if any are given, and reads them all.
func (s *subscriptions) subscribe(ctx context.Context, add []store.Subscription) error {
	list := subscriptionList{consumers: map[string][]string{}, asOf: time.Now()}
	res, err := s.store.Subscribe(ctx, store.SubscribeRequest{Add: add})
	if err != nil {
		return err
	}
	for _, sub := range res.All {
		list.consumers[sub.Type] = append(list.consumers[sub.Type], sub.Consumer)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.replace(list)
	return nil
}

// has reports whether mt had a durable consumer when p began. In an outage it
// goes by the last list, unless that says no and the caller needs a yes: then it
// waits for the store, since a guess would refuse the message for a false reason.
func (s *subscriptions) has(ctx context.Context, mt *messageType, p *publication, needed bool) (bool, error) {
	if s == nil {
		return false, nil
	}
	var giveUp <-chan time.Time
	for {
		list := s.known.Load()
		subscribed := len(list.consumers[mt.name]) > 0
		age, trust := p.began.Sub(list.asOf), trustAbsence
		// A batch of several types cannot leave the refusal of one to the store.
		if subscribed && len(p.kinds) == 1 {
			age, trust = min(age, 2*trustPresence-1), 2*trustPresence
		}
		if age > trust/2 {
			s.refresh() // ahead of time, so that a busy publisher never waits
		}
		if age < trust || list.outage != nil && (subscribed || !needed) {
			return subscribed, nil
		}

		err := list.outage
		if err != nil && p.noWait {
			return false, errOutage(err)
		} else if err != nil && giveUp == nil {
			giveUp = time.After(repeatFor - outageAfter)
		}
		if !errors.Is(err, store.ErrRejected) {
			select {
			case <-list.replaced:
				continue
			case <-s.stopped:
				return false, ErrClosed
			case <-giveUp:
			case <-ctx.Done():
				err = ctx.Err()
			}
		}
		return false, fmt.Errorf("msgflux: ask the store whether %s has at-least-once consumers: %w", mt.name, err)
	}
}

// refresh asks for a read of the store, and does not wait for it.
func (s *subscriptions) refresh() { s.wanted.poke() }

// outage returns why the store cannot be read, or nil.
func (s *subscriptions) outage() error { return s.known.Load().outage }

// run reads the store when asked to, and through an outage until it succeeds.
func (s *subscriptions) run(ctx context.Context) {
	for s.wanted.wait(ctx, s.interval) {
		if time.Since(s.known.Load().asOf) >= trustAbsence/2 {
			s.read(ctx)
		}
	}
}

func (s *subscriptions) read(ctx context.Context) {
	began, asOf := time.Now(), s.known.Load().asOf
	noteOutage := func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if list := *s.known.Load(); list.asOf.Equal(asOf) {
			if list.outage = s.reads.err(); list.outage == nil {
				list.outage = errNoAnswer
			}
			s.replace(list)
		}
	}
	defer time.AfterFunc(outageAfter, noteOutage).Stop()
	for ctx.Err() == nil && !s.reads.try(ctx, storeTimeout, func(ctx context.Context) error { return s.subscribe(ctx, nil) }) {
		if time.Since(began) > outageAfter {
			noteOutage()
		}
	}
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
