package msgflux

import (
	"context"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/store"
)

const (
	// purgeBatch keeps each delete short, so that it holds up no publish.
	purgeBatch = 2000
	// maxPurgeFailures ends a pass. The next one comes after the usual interval.
	maxPurgeFailures = 4
)

// purger removes finished messages once their retention has passed.
type purger struct {
	cfg *config
	// A store with the Fleet capability keeps what each consumer has asked it to keep.
	storeKeepsRetention bool
	own                 map[string]store.Terms // by this process's durable consumers
	hasConsumers        bool                   // durable or broadcast ones
	outage              *loop.Outage
	warn                sync.Once
}

func (p *purger) run(ctx context.Context) {
	// The default retention is meant for a bus's own consumers. One that has none
	// leaves purging to the processes that do.
	if !p.cfg.purgeChosen && !p.hasConsumers {
		return
	}
	// The first pass comes early, for services that restart more often than the
	// interval.
	for wait := min(p.cfg.purgeInterval, time.Second); loop.Sleep(ctx, wait); wait = p.cfg.purgeInterval {
		p.pass(ctx)
	}
}

func (p *purger) pass(ctx context.Context) {
	req := store.PurgeRequest{OlderThan: p.cfg.retention, Limit: purgeBatch}
	for more, failures := true, 0; more && failures < maxPurgeFailures && ctx.Err() == nil; {
		if !p.outage.Try(ctx, 2*loop.StoreTimeout, func(ctx context.Context) error {
			res, err := p.purge(ctx, req)
			if err == nil {
				more, req.Cursor, failures = res.More, res.Cursor, 0
			}
			return err
		}) {
			// A smaller batch may get through where a large one timed out.
			failures, req.Limit = failures+1, max(req.Limit/2, purgeBatch/16)
		}
	}
}

// purge removes one batch, unless that could take what another service keeps.
func (p *purger) purge(ctx context.Context, req store.PurgeRequest) (store.PurgeResult, error) {
	if !p.cfg.purgeChosen && !p.storeKeepsRetention {
		subs, err := p.cfg.store.Subscribe(ctx, store.SubscribeRequest{})
		if err != nil {
			return store.PurgeResult{}, err
		}
		for _, sub := range subs.All {
			if _, own := p.own[sub.Consumer]; !own {
				p.warn.Do(func() {
					p.cfg.logger.Warn("msgflux: not purging, since this store cannot tell how long another service keeps its messages; "+
						"give WithPurge to the service that keeps them longest", "other_consumer", sub.Consumer)
				})
				return store.PurgeResult{}, nil
			}
		}
	}
	return p.cfg.store.Purge(ctx, req)
}
