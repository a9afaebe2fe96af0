package msgflux

import (
	"context"

	"github.com/msgflux-go/msgflux/store"
)

// presence tells operators, through the store, which subscriptions this process
// serves. Delivery does not depend on it.
type presence struct {
	store  store.Admin
	req    store.AnnounceRequest
	outage outage
}

func (p *presence) announce(ctx context.Context) error { return p.store.Announce(ctx, p.req) }

func (p *presence) run(ctx context.Context) {
	for sleep(ctx, p.req.Duration/3) {
		p.outage.note(ctx, within(ctx, storeTimeout, p.announce))
	}
}

// withdraw is a courtesy: if it fails, the announcement runs out.
func (p *presence) withdraw(ctx context.Context) {
	_ = p.store.Announce(ctx, store.AnnounceRequest{Process: p.req.Process})
}
