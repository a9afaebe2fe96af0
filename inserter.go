package msgflux

import (
	"context"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// inserter writes a group to the store and sets its delivery going. What this
// process has room to run it inserts already leased and hands to its feeds from
// memory, which saves a claim; for the rest it wakes whoever serves them.
type inserter struct {
	store         store.Store
	leaser        store.Leaser // nil if the store lacks the capability
	source        *pollingSource
	subscriptions *subscriptions
	wakeups       *wakeups
	lease         time.Duration
}

func (in *inserter) insert(ctx context.Context, msgs []store.Message, token int64) ([]store.Placement, error) {
	var offers []store.Offer
	if in.leaser != nil {
		offers = in.source.offer(msgs)
	}
	if len(offers) == 0 {
		res, err := in.store.Insert(ctx, store.InsertRequest{Messages: msgs})
		if err != nil {
			return nil, err
		}
		in.wakeups.announce(res.Waiting)
		return res.Placements, nil
	}

	sent := time.Now()
	res, err := in.leaser.InsertLeased(ctx, store.LeasedInsertRequest{
		InsertRequest: store.InsertRequest{Messages: msgs}, Token: token, Duration: in.lease, Offers: offers,
	})
	if err != nil {
		res = store.LeasedInsertResult{}
	}
	for _, offer := range offers {
		f := in.source.byName[offer.Consumer]
		var jobs []*job
		if i := slices.IndexFunc(res.Leased, func(o store.Offer) bool { return o.Consumer == offer.Consumer }); i >= 0 {
			jobs = make([]*job, len(res.Leased[i].Messages))
			for k, m := range res.Leased[i].Messages {
				jobs[k] = f.newJob(&msgs[m], store.Lease{Consumer: offer.Consumer, Seq: res.Placements[m].Seq, Token: token}, store.Counts{})
			}
		}
		f.accept(jobs, len(offer.Messages), sent)
	}
	in.wakeups.announce(res.Waiting)
	return res.Placements, err
}

// reinsert repeats an insert that may have been committed though its reply was
// lost. Messages that turn out to be stored by that attempt count as stored now.
func (in *inserter) reinsert(ctx context.Context, msgs []store.Message, token int64) ([]store.Placement, error) {
	res, err := in.store.Insert(ctx, store.InsertRequest{Messages: msgs})
	if err != nil {
		return nil, err
	}
	var orphans []store.Outcome
	for i, placed := range res.Placements {
		if !isOwnRepeat(&msgs[i], placed) {
			continue
		}
		res.Placements[i] = store.Placement{Status: store.Stored, Seq: placed.Seq}
		for _, name := range in.subscriptions.consumersOf(msgs[i].Type) {
			if !slices.Contains(res.Waiting, name) {
				res.Waiting = append(res.Waiting, name)
			}
			if in.leaser != nil && in.source.byName[name] != nil {
				orphans = append(orphans, store.Outcome{Lease: store.Lease{Consumer: name, Seq: placed.Seq, Token: token}, Action: store.Release})
			}
		}
	}
	// That attempt may have taken leases that nobody holds. If releasing them
	// fails they lapse, which is only slower.
	if len(orphans) > 0 {
		_, _ = in.store.Settle(ctx, store.SettleRequest{Outcomes: orphans})
	}
	in.wakeups.announce(res.Waiting)
	return res.Placements, nil
}
