package msgflux

import (
	"context"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/internal/groupcommit"
	"github.com/msgflux-go/msgflux/internal/lease"
	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/subcache"
	"github.com/msgflux-go/msgflux/internal/telemetry"
	"github.com/msgflux-go/msgflux/store"
)

// durableBuffer commits durable publishes in groups, and sets their delivery going.
// What this process has room to run, it inserts already leased and hands to the
// polling source from memory, which saves a claim. For the rest it wakes whoever
// serves them.
type durableBuffer struct {
	*groupcommit.Buffer
	store         store.Store
	leaser        store.Leaser // nil if the store lacks the capability
	lease         time.Duration
	source        *pollingSource
	subscriptions *subcache.Cache
	health        *health
	telemetry     *telemetry.Telemetry
}

// newDurableBuffer repeats failed commits in group. When closing ends, no commit is
// held back any more, and only handlers may wait for room.
func newDurableBuffer(closing context.Context, r *registry, source *pollingSource, subs *subcache.Cache, h *health, group *loop.Group) *durableBuffer {
	cfg := r.cfg
	b := &durableBuffer{store: cfg.store, leaser: r.caps.Leaser, lease: cfg.leaseDuration, source: source, subscriptions: subs, health: h, telemetry: r.telemetry}
	b.Buffer = groupcommit.New(groupcommit.Config{
		Insert: b.insert, Reinsert: b.reinsert, NewToken: lease.NewToken, Ping: h.ping,
		Capacity: cfg.maxBuffered, Threshold: cfg.holdThreshold, Interval: cfg.holdInterval,
		Goroutines: group, Closing: closing, ErrFull: ErrFull, ErrClosed: ErrClosed,
	})
	return b
}

// insert makes the first attempt at a group.
func (b *durableBuffer) insert(ctx context.Context, msgs []store.Message, token int64) ([]store.Placement, error) {
	req := store.LeasedInsertRequest{InsertRequest: store.InsertRequest{Messages: msgs}, Token: token, Duration: b.lease}
	if b.leaser != nil {
		req.Offers = b.source.offer(msgs)
	}
	var res store.LeasedInsertResult
	var err error
	asked := b.source.gates.Begin()
	if len(req.Offers) == 0 {
		res.InsertResult, err = b.store.Insert(ctx, req.InsertRequest)
	} else {
		res, err = b.leaser.InsertLeased(ctx, req)
	}
	if b.health.published(ctx, err); err != nil {
		res = store.LeasedInsertResult{}
	} else {
		b.telemetry.Committed(len(msgs), time.Since(asked.Sent))
	}

	for _, offer := range req.Offers {
		c := b.source.byName[offer.Consumer]
		var leases []*lease.Lease
		if i := slices.IndexFunc(res.Leased, func(o store.Offer) bool { return o.Consumer == c.name }); i >= 0 {
			leases = make([]*lease.Lease, len(res.Leased[i].Messages))
			for k, m := range res.Leased[i].Messages {
				d := store.Delivery{Message: msgs[m], Lease: store.Lease{Consumer: c.name, Seq: res.Placements[m].Seq, Token: token}, ExpiresIn: msgs[m].TTL}
				leases[k] = c.newLease(asked, &d)
			}
		}
		c.accept(leases, len(offer.Messages), asked.Sent, false)
	}
	b.source.wakeups.Wake(res.Waiting)
	return res.Placements, err
}

// reinsert repeats an insert that may have been committed though its reply was
// lost. Messages that turn out to be stored by that attempt count as stored now.
func (b *durableBuffer) reinsert(ctx context.Context, msgs []store.Message, token int64) ([]store.Placement, error) {
	res, err := b.store.Insert(ctx, store.InsertRequest{Messages: msgs})
	if b.health.published(ctx, err); err != nil {
		return nil, err
	}
	var orphans []store.Outcome
	for i, placed := range res.Placements {
		if !isOwnRepeat(&msgs[i], placed) {
			continue
		}
		res.Placements[i] = store.Placement{Status: store.Stored, Seq: placed.Seq}
		for _, name := range b.subscriptions.Consumers(msgs[i].Type) {
			if !slices.Contains(res.Waiting, name) {
				res.Waiting = append(res.Waiting, name)
			}
			if b.leaser != nil && b.source.byName[name] != nil {
				orphans = append(orphans, store.Outcome{Lease: store.Lease{Consumer: name, Seq: placed.Seq, Token: token}, Action: store.Release})
			}
		}
	}
	// That attempt may have taken leases that nobody holds. If releasing them fails
	// they lapse, which is only slower. So do those of callers who have left, whose
	// messages are not repeated.
	if len(orphans) > 0 {
		_, _ = b.store.Settle(ctx, store.SettleRequest{Outcomes: orphans})
	}
	b.source.wakeups.Wake(res.Waiting)
	return res.Placements, nil
}
