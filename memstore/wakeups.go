package memstore

import (
	"context"
	"fmt"
	"maps"
	"slices"
)

type wakeups struct{ *Store }

// listener gathers the wake-ups that one Listen call has not passed on yet, so
// that Notify neither waits nor loses any.
type listener struct {
	signal    chan struct{}
	consumers map[string]struct{}
	everyone  bool
}

func (s wakeups) Notify(ctx context.Context, consumers []string) error {
	if err := s.lock(ctx); err != nil {
		return err
	}
	defer s.mu.Unlock()

	for l := range s.listeners {
		l.everyone = l.everyone || len(consumers) == 0
		for _, name := range consumers {
			l.consumers[name] = struct{}{}
		}
		select {
		case l.signal <- struct{}{}:
		default:
		}
	}
	return nil
}

func (s wakeups) Listen(ctx context.Context, wake func(consumers []string)) error {
	if err := s.lock(ctx); err != nil {
		return err
	}
	l := &listener{signal: make(chan struct{}, 1), consumers: map[string]struct{}{}}
	s.listeners[l] = struct{}{}
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.listeners, l)
	}()

	wake(nil)
	for {
		select {
		case <-ctx.Done():
			return fmt.Errorf("memstore: %w", ctx.Err())
		case <-l.signal:
			switch names, everyone := s.collect(l); {
			case everyone:
				wake(nil)
			case len(names) > 0:
				wake(names)
			}
		}
	}
}

// collect takes what l has gathered.
func (s wakeups) collect(l *listener) (names []string, everyone bool) {
	s.mu.Lock()
	defer s.mu.Unlock()

	names, everyone = slices.Sorted(maps.Keys(l.consumers)), l.everyone
	clear(l.consumers)
	l.everyone = false
	return names, everyone
}
