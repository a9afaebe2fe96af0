package gate

import (
	"slices"
	"sync"
	"time"
)

const (
	// maxTrips is how many holds one message may help to raise. Each of them was lifted, so
	// the partner was up in between, and a message that still fails is itself at fault. Its
	// failures then no longer count, or two bad messages would raise holds for ever.
	maxTrips = 3
	// maxFailing bounds the messages that one streak names.
	maxFailing = 64
	// maxRemembered bounds the streaks, and the messages that have helped to raise a hold.
	maxRemembered = 100_000
)

// Breaker counts the calls that fail in a row. It is safe for concurrent use.
type Breaker struct {
	failures int
	cooldown time.Duration

	mu      sync.Mutex
	streaks map[string]streak
	trips   map[int64]int // by the message's Seq
}

type streak struct {
	calls   int
	failing []int64
}

// NewBreaker returns a breaker that asks for a hold of cooldown after so many failures.
func NewBreaker(failures int, cooldown time.Duration) *Breaker {
	return &Breaker{failures: failures, cooldown: cooldown, streaks: map[string]streak{}, trips: map[int64]int{}}
}

// fail counts a failed call, and reports whether to raise a hold.
func (b *Breaker) fail(name string, seq int64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.trips[seq] >= maxTrips {
		return false
	}
	s := b.streaks[name]
	if s.calls++; len(s.failing) < maxFailing && !slices.Contains(s.failing, seq) {
		s.failing = append(s.failing, seq)
	}
	if s.calls < b.failures || len(s.failing) < 2 {
		remember(b.streaks, name, s)
		return false
	}
	delete(b.streaks, name)
	for _, seq := range s.failing {
		remember(b.trips, seq, b.trips[seq]+1)
	}
	return true
}

func (b *Breaker) succeed(name string, seq int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.streaks, name)
	delete(b.trips, seq)
}

// remember sets an entry, and makes room for it by forgetting some other.
func remember[K comparable, V any](m map[K]V, key K, value V) {
	if _, known := m[key]; !known && len(m) >= maxRemembered {
		for other := range m {
			delete(m, other)
			break
		}
	}
	m[key] = value
}
