package gate

import (
	"sync"
	"time"
)

const (
	// manyTenants is how many tenants must be failing, with no call succeeding, to show that the
	// trouble is not their messages'. One message is then enough to hold a tenant.
	manyTenants = 10
	// maxStreaks bounds the tenants whose failures are remembered.
	maxStreaks = 100_000
)

// Breaker counts the calls that fail in a row. It is safe for concurrent use.
type Breaker struct {
	failures int
	cooldown time.Duration

	mu      sync.Mutex
	streaks map[string]streak
	failing map[string]bool // up to manyTenants of those that have failed since any call succeeded
}

type streak struct {
	calls   int
	first   int64 // the Seq of the message that failed first
	several bool  // another has failed too
}

// NewBreaker returns a breaker that asks for a hold of cooldown after so many failures.
func NewBreaker(failures int, cooldown time.Duration) *Breaker {
	return &Breaker{failures: failures, cooldown: cooldown, streaks: map[string]streak{}, failing: map[string]bool{}}
}

// fail counts a failed call, and reports whether to raise a hold.
func (b *Breaker) fail(name string, seq int64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	s, known := b.streaks[name]
	if !known {
		s.first = seq
		b.makeRoom()
	}
	if s.calls, s.several = s.calls+1, s.several || seq != s.first; len(b.failing) < manyTenants {
		b.failing[name] = true
	}
	if s.calls < b.failures || !s.several && len(b.failing) < manyTenants {
		b.streaks[name] = s
		return false
	}
	delete(b.streaks, name)
	return true
}

// makeRoom forgets some streak if there are too many.
func (b *Breaker) makeRoom() {
	for name := range b.streaks {
		if len(b.streaks) < maxStreaks {
			return
		}
		delete(b.streaks, name)
	}
}

func (b *Breaker) succeed(name string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.streaks, name)
	clear(b.failing)
}

// bury forgets a message that has failed again and again by itself, so that the next bad one is
// alone too. A message that had only one call still counts, or a consumer without retries could
// never raise a hold.
func (b *Breaker) bury(name string, seq int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if s := b.streaks[name]; s.first == seq && !s.several && s.calls > 1 {
		delete(b.streaks, name)
		delete(b.failing, name)
	}
}
