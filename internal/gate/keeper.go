package gate

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/store"
)

const (
	// checkEvery bounds how late a process learns of a hold, a pause or a cancel if no wake-up arrives.
	checkEvery = 500 * time.Millisecond
	// checkGap lets holds that are raised together share a check.
	checkGap = 10 * time.Millisecond
	// stopLife is longer than any claim may take.
	stopLife = time.Minute
)

// Config is what a [Keeper] needs. Holds and Sharing are nil if the store lacks them.
type Config struct {
	Holds   store.Holds
	Sharing store.Sharing
	// Stopping ends when no further call should be paid for.
	Stopping context.Context
	// Passes lists the work that this process has leased, and Leased is poked when there
	// was none and now is some.
	Passes func() []*Pass
	Leased loop.Signal
	// Sweep cancels the given deliveries. It then hands back the work that is not in a call, and
	// has been cancelled or has a pass that is stopped.
	Sweep func(cancelled []store.DeliveryRef)
	Log   *slog.Logger
}

// Keeper keeps a process's gates up to date. It is safe for concurrent use once its
// gates have been added.
type Keeper struct {
	cfg                Config
	gates              map[string]*Gate
	epoch              atomic.Uint64
	checking, spending *loop.Outage
	// wanted asks for a check even with no leases, and asked ends the wait for it.
	wanted atomic.Bool
	asked  loop.Signal
	// Claims and payments take at least this long lately. See [Keeper.granted].
	claimTime, spendTime atomic.Int64
}

// New returns a keeper with no gates.
func New(cfg Config) *Keeper {
	return &Keeper{
		cfg: cfg, gates: map[string]*Gate{}, asked: loop.NewSignal(),
		checking: loop.NewOutage(cfg.Log, "look for holds"), spending: loop.NewOutage(cfg.Log, "keep to a shared rate"),
	}
}

// Add adds a consumer's gate, which has no share yet. breaker may be nil.
func (k *Keeper) Add(name string, breaker *Breaker) *Gate {
	g := &Gate{keeper: k, name: name, breaker: breaker, stops: map[store.Scope]stop{}}
	g.share.Store(new(store.Share))
	k.gates[name] = g
	return g
}

// Request is a claim or an insert that may lease work.
type Request struct {
	Sent  time.Time
	epoch uint64
	token time.Time // when its deliveries were paid for; zero if they were not
}

// Begin must be called before a request is sent.
func (k *Keeper) Begin() Request { return Request{Sent: time.Now(), epoch: k.epoch.Load()} }

// Claimed must be called as soon as a claim has brought work.
func (k *Keeper) Claimed(r *Request) { r.token = granted(&k.claimTime, r.Sent) }

// granted estimates when the store gave out a token that has just arrived. A delay that every
// token suffers does not bring calls closer together, so the usual round trip is left out.
// usual follows the shortest recent one.
func granted(usual *atomic.Int64, sent time.Time) time.Time {
	took, least := time.Since(sent), time.Duration(usual.Load())
	if took < least {
		least = took
	}
	usual.Store(int64(least + min((took-least)/8, time.Millisecond)))
	return sent.Add(least)
}

// Check has the store asked at once which work should stop. It does not block.
func (k *Keeper) Check() {
	k.wanted.Store(true)
	k.asked.Poke()
	k.cfg.Leased.Poke()
}

// Run asks the store which work should stop, until ctx ends. It asks nothing while the
// process has no leases, unless it is told to.
func (k *Keeper) Run(ctx context.Context) {
	for k.cfg.Holds != nil && k.cfg.Leased.Wait(ctx, loop.Forever) {
		for ctx.Err() == nil && k.awaitCheck(ctx) {
			loop.Sleep(ctx, checkGap)
		}
	}
}

// awaitCheck makes the next check, and reports false if none was needed.
func (k *Keeper) awaitCheck(ctx context.Context) bool {
	k.asked.Wait(ctx, checkEvery)
	passes := k.cfg.Passes()
	if !k.wanted.Swap(false) && len(passes) == 0 {
		return false
	}

	// A claim that is under way has no passes yet, so every consumer is asked about.
	scopes := map[store.Scope]bool{}
	for _, g := range k.gates {
		scopes[g.whole()] = true
	}
	for _, p := range passes {
		if p.gate.Share().Fair {
			scopes[p.gate.tenant(p.msg.Tenant)] = true
		}
	}
	k.checking.Try(ctx, loop.StoreTimeout, func(ctx context.Context) error { return k.check(ctx, slices.Collect(maps.Keys(scopes))) })
	return true
}

func (k *Keeper) check(ctx context.Context, scopes []store.Scope) error {
	epoch := k.epoch.Add(1)
	res, err := k.cfg.Holds.Check(ctx, store.CheckRequest{Scopes: scopes})
	if err != nil {
		return err
	}
	for _, scope := range res.Held {
		k.gates[scope.Consumer].noteHold(scope, epoch, 0)
	}
	for _, name := range res.Paused {
		k.gates[name].notePause(epoch)
	}
	if len(res.Held)+len(res.Paused)+len(res.Cancelled) > 0 {
		k.cfg.Sweep(res.Cancelled)
	}
	for _, g := range k.gates {
		g.forget(time.Now().Add(-stopLife))
	}
	return nil
}
