// Package memstore is a [store.Store] in memory, with every capability. Use it
// in tests, and read it as the reference for the contract.
//
// Nothing survives the process. Several buses may share one Store, and then
// behave like several processes on one database.
//
// One mutex guards it all, so a read that scans a large store makes other calls wait.
//
// Its clock is [time.Now], it starts no goroutines, and it waits only on
// channels, so it works under testing/synctest.
package memstore

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Store is a store in memory. It is safe for concurrent use. Make one with [New].
type Store struct {
	// mu guards everything that can be reached from here. Each call holds it from
	// start to end, which is all that atomicity takes.
	mu sync.Mutex

	routes          routes // the subscriptions that make deliveries
	broadcastRoutes routes // those that only have a message added to the log
	log             broadcastLog

	consumers map[string]*consumer
	messages  map[string]*message // the holder of each id
	lastSeq   int64

	future   queue[*message]  // waiting schedules, by due time
	ripe     queues[*message] // due schedules that Promote has not taken yet
	finished queue[*message]  // what Purge may remove, oldest first

	lastTx        int64
	uncommitted   map[int64]store.Fate // transactions with a receipt, unless they committed
	marks         map[string]mark
	announcements map[string]announcement
	declarations  map[string]declaration
	listeners     map[*listener]struct{}

	series        []series  // the history, by the minute and by the hour
	countedMinute time.Time // the latest in which Record has noted the backlogs
}

var _ store.Store = (*Store)(nil)

// New returns an empty store. It needs no closing.
func New() *Store {
	return &Store{
		routes:          routes{},
		broadcastRoutes: routes{},
		log:             newBroadcastLog(),
		consumers:       map[string]*consumer{},
		messages:        map[string]*message{},
		ripe:            queues[*message]{},
		uncommitted:     map[int64]store.Fate{},
		marks:           map[string]mark{},
		announcements:   map[string]announcement{},
		declarations:    map[string]declaration{},
		listeners:       map[*listener]struct{}{},
		series:          []series{newSeries(time.Minute, store.MinuteHistory), newSeries(time.Hour, store.HourHistory)},
	}
}

// Capabilities implements [store.Store]. No field of the result is nil.
func (s *Store) Capabilities() store.Capabilities {
	return store.Capabilities{
		Scheduler:      scheduler{s},
		Leaser:         leaser{s},
		Wakeups:        wakeups{s},
		Transactions:   transactions{s},
		Keys:           keys{s},
		Periodic:       periodic{s},
		Admin:          admin{s},
		Fleet:          fleet{s},
		Sharing:        sharing{s},
		Holds:          holds{s},
		Expiry:         expiry{},
		Debouncer:      debouncer{s},
		Broadcasts:     broadcasts{s},
		BatchCompleter: transactions{s},
		History:        history{s},
		Inspector:      inspector{s},
		Operator:       operator{s},
	}
}

// lock takes mu, unless ctx has ended.
func (s *Store) lock(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return fmt.Errorf("memstore: %w", err)
	}
	s.mu.Lock()
	return nil
}
