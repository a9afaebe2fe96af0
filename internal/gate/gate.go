// Package gate decides whether leased work may make its next handler call. The store
// applies holds, pauses and shared limits when it gives work out. This package covers
// the time after that: it stops work whose consumer or tenant has since been held or
// paused, turns failures into holds, and pays a shared rate for further calls.
//
// Events are ordered by epochs, which count up in each process. A delivery's [Pass]
// has the epoch from before it was asked for. It is stopped by any hold or pause that
// this process learns of in a later epoch. The store gives out nothing that is held, so
// a gate never has to learn that a hold has ended.
//
// A gate's lock may be taken under any other, and nothing is called while it is held.
package gate

import (
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Gate is one consumer's. It is safe for concurrent use.
type Gate struct {
	keeper  *Keeper
	name    string
	breaker *Breaker // may be nil
	share   atomic.Pointer[store.Share]

	// These two sum up the stops below, so that most work needs no lock.
	latest  atomic.Uint64
	raising atomic.Int64

	mu     sync.Mutex
	paused uint64 // the epoch in which it was last known to be
	stops  map[store.Scope]stop
}

// stop is what this process knows of the hold on one scope.
type stop struct {
	epoch   uint64 // in which the hold was last known to stand
	raising int    // how many requests to raise it have yet to be stored
	noted   time.Time
}

// Share returns the share that is in force, as far as this process knows.
func (g *Gate) Share() *store.Share { return g.share.Load() }

// SetShare records the share that is in force, and reports whether it is new.
func (g *Gate) SetShare(share store.Share) (changed bool) {
	if changed = *g.Share() != share; changed {
		g.share.Store(new(share))
	}
	return changed
}

func (g *Gate) whole() store.Scope { return store.Scope{Consumer: g.name} }

func (g *Gate) tenant(name string) store.Scope {
	return store.Scope{Consumer: g.name, OfTenant: true, Tenant: name}
}

// noteHold records that a hold stood in an epoch. raising is 1 for a request to raise it,
// and -1 once that request has been stored.
func (g *Gate) noteHold(scope store.Scope, epoch uint64, raising int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	s := g.stops[scope]
	g.stops[scope] = stop{epoch: max(s.epoch, epoch), raising: s.raising + raising, noted: time.Now()}
	g.latest.Store(max(g.latest.Load(), epoch))
	g.raising.Add(int64(raising))
}

func (g *Gate) notePause(epoch uint64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.paused = epoch
	g.latest.Store(max(g.latest.Load(), epoch))
}

// stopped reports whether a hold or a pause has come since p was asked for. A probe is not
// stopped by the hold that it probes.
func (g *Gate) stopped(p *Pass) bool {
	if g.raising.Load() == 0 && g.latest.Load() <= p.epoch {
		return false
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	held := func(scope store.Scope) bool { s := g.stops[scope]; return s.raising > 0 || s.epoch > p.epoch }
	return g.paused > p.epoch || !p.probesConsumer && held(g.whole()) || !p.probesTenant && held(g.tenant(p.msg.Tenant))
}

// forget drops the stops that were noted before t. A hold that still stands, and concerns
// work in this process, is noted again at every check.
func (g *Gate) forget(t time.Time) {
	g.mu.Lock()
	defer g.mu.Unlock()
	maps.DeleteFunc(g.stops, func(_ store.Scope, s stop) bool { return s.raising == 0 && s.noted.Before(t) })
}
