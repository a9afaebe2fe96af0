package msgflux

import (
	"context"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// purgeBatch keeps each delete short, so that it holds up no publish.
const purgeBatch = 2000

// purger removes finished messages once their retention has passed.
type purger struct {
	store     store.Store
	olderThan time.Duration
	interval  time.Duration
	outage    outage
}

func (p *purger) run(ctx context.Context) {
	// The first pass comes early, for services that restart more often than the
	// interval.
	for wait := min(p.interval, time.Second); sleep(ctx, wait); wait = p.interval {
		p.pass(ctx)
	}
}

func (p *purger) pass(ctx context.Context) {
	req := store.PurgeRequest{OlderThan: p.olderThan, Limit: purgeBatch}
	for more := true; more && ctx.Err() == nil; {
		p.outage.try(ctx, 2*storeTimeout, func(ctx context.Context) error {
			res, err := p.store.Purge(ctx, req)
			if err == nil {
				more, req.Cursor = res.More, res.Cursor
			}
			return err
		})
	}
}
