package msgflux

import (
	"context"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/store"
)

const promoteBatch = 1000

// promoter moves scheduled messages into delivery when they are due. Every
// process runs one; the store keeps them from promoting a message twice.
type promoter struct {
	store    store.Scheduler
	interval time.Duration
	wake     func(consumers []string)
	outage   *loop.Outage
	sooner   loop.Signal

	mu   sync.Mutex
	next time.Time // when it will look
}

// expect makes the promoter look no later than at.
func (p *promoter) expect(at time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if at.Before(p.next) {
		p.next = at
		p.sooner.Poke()
	}
}

func (p *promoter) run(ctx context.Context) {
	for ctx.Err() == nil {
		p.mu.Lock()
		wait := time.Until(p.next)
		if wait <= 0 {
			p.next = time.Now().Add(p.interval)
		}
		p.mu.Unlock()
		if wait > 0 {
			p.sooner.Wait(ctx, wait)
		} else if !p.outage.Try(ctx, loop.StoreTimeout, p.promote) {
			p.expect(time.Now())
		}
	}
}

func (p *promoter) promote(ctx context.Context) error {
	res, err := p.store.Promote(ctx, store.PromoteRequest{Limit: promoteBatch})
	if err != nil {
		return err
	}
	p.wake(res.Waiting)
	if res.Promoted == promoteBatch {
		p.expect(time.Now())
	} else if res.Next > 0 && res.Next < p.interval {
		p.expect(time.Now().Add(res.Next))
	}
	return nil
}
