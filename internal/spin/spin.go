// Package spin has a mutex for sections that last well under a microsecond.
package spin

import "sync"

// tries takes a microsecond or two.
const tries = 2000

// Mutex is a [sync.Mutex] that keeps trying for a moment before it sleeps.
//
// sync.Mutex does not spin while other goroutines are runnable, as they always are
// on a busy bus. The waiter is then woken on the holder's processor, and its own
// stands idle for up to 80 µs before the scheduler moves it back.
type Mutex struct{ sync.Mutex }

// Lock locks m.
func (m *Mutex) Lock() {
	for range tries {
		if m.TryLock() {
			return
		}
	}
	m.Mutex.Lock()
}
