package spin_test

import (
	"sync"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/internal/spin"
)

func TestExcludesThroughShortAndLongHolds(t *testing.T) {
	const goroutines, turns = 8, 1000
	var mu spin.Mutex
	var all sync.WaitGroup
	count := 0
	for range goroutines {
		all.Go(func() {
			for turn := range turns {
				mu.Lock()
				seen := count
				if turn%250 == 0 {
					time.Sleep(time.Millisecond) // outlasts the others' spinning
				}
				count = seen + 1
				mu.Unlock()
			}
		})
	}
	all.Wait()
	if count != goroutines*turns {
		t.Fatalf("counted %d, want %d", count, goroutines*turns)
	}
}
