// Package probe lets msgfluxtest watch a bus without the bus exporting hooks. A
// bus reports to its store if that is an [Observer].
package probe

import (
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Bus is what an observer may ask of a bus.
type Bus struct {
	// Busy reports whether a publish is under way, or a handler is running or has work ready
	// for it in this process. Work that waits for its key to go quiet counts if it is due
	// within the horizon. If nothing else goes on, it starts the batches whose wait is longer.
	Busy func(horizon time.Duration) bool
	// Decode fills *into with a message, by the bus's codecs.
	Decode func(msg *store.Message, into any) error
}

// Observer is told what passes through a bus, from many goroutines.
type Observer interface {
	// Attach is called once, by New.
	Attach(Bus)
	// Published is called when a message has been accepted, before any
	// at-most-once consumer gets it. In a transaction, that is after the commit.
	// It must not call the bus, which may hold the lock of its channels.
	Published(msg store.Message)
	// Dropped is called when an at-most-once copy is lost.
	Dropped(consumer string, msg store.Message, reason string, err error)
}
