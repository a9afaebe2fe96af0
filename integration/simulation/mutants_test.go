package simulation

import (
	"context"
	"slices"
	"sync"

	"github.com/msgflux-go/msgflux/store"
)

// mutation wraps a store in one that breaks a rule.
type mutation func(store.Store) store.Store

// mutant makes every lease pass through Claim, by hiding the fast path.
type mutant struct{ store.Store }

func (m mutant) Capabilities() store.Capabilities {
	caps := m.Store.Capabilities()
	caps.Leaser = nil
	return caps
}

// unfenced applies an outcome whoever sends it, by giving it the current token.
type unfenced struct {
	mutant
	mu     sync.Mutex
	tokens map[store.DeliveryRef]int64
}

func removeFence(inner store.Store) store.Store {
	return &unfenced{mutant: mutant{inner}, tokens: map[store.DeliveryRef]int64{}}
}

func (s *unfenced) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	res, err := s.Store.Claim(ctx, req)
	for _, d := range res.Deliveries {
		s.tokens[store.DeliveryRef{Seq: d.Lease.Seq, Consumer: d.Lease.Consumer}] = req.Token
	}
	return res, err
}

func (s *unfenced) Settle(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	req.Outcomes = slices.Clone(req.Outcomes)
	for i := range req.Outcomes {
		l := &req.Outcomes[i].Lease
		l.Token = s.tokens[store.DeliveryRef{Seq: l.Seq, Consumer: l.Consumer}]
	}
	_, err := s.Store.Settle(ctx, req)
	return store.FencedResult{}, err
}

// earlyAck completes the plain consumer's deliveries as it hands them out, and
// goes on to say that their leases are current.
type earlyAck struct{ mutant }

func ackEarly(inner store.Store) store.Store { return earlyAck{mutant{inner}} }

func (s earlyAck) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	res, err := s.Store.Claim(ctx, req)
	var acks store.SettleRequest
	for _, d := range res.Deliveries {
		if d.Lease.Consumer == plain {
			acks.Outcomes = append(acks.Outcomes, store.Outcome{Lease: d.Lease, Action: store.Complete})
		}
	}
	if err == nil {
		_, err = s.Settle(ctx, acks)
	}
	return res, err
}

func (s earlyAck) Renew(ctx context.Context, req store.RenewRequest) (store.FencedResult, error) {
	_, err := s.Store.Renew(ctx, req)
	return store.FencedResult{}, err
}
