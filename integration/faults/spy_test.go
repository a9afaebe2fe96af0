//go:build unix

package faults

import (
	"context"
	"sync"

	"github.com/msgflux-go/msgflux/store"
)

// spy enters a store's calls in the journal, and can aim a fault at one of them.
type spy struct {
	store.Store
	journal journal

	// calls is held for reading by every call, so that one can be the only sender.
	calls sync.RWMutex
	mu    sync.Mutex
	aims  map[string]func() <-chan struct{}
}

// aim runs arm just before the next call of the method, and holds other calls
// back until the channel that it returns is closed.
func (s *spy) aim(method string, arm func() <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.aims = map[string]func() <-chan struct{}{method: arm}
}

func observe[A, T any](ctx context.Context, s *spy, method string, call func(context.Context, A) (T, error), arg A) (T, error) {
	s.mu.Lock()
	arm := s.aims[method]
	delete(s.aims, method)
	s.mu.Unlock()
	if arm == nil {
		s.calls.RLock()
		defer s.calls.RUnlock()
	} else {
		s.calls.Lock()
		sprung := arm()
		go func() {
			defer s.calls.Unlock()
			select {
			case <-sprung:
			case <-ctx.Done():
			}
		}()
	}

	res, err := call(ctx, arg)
	if err != nil {
		s.journal.add(event{Kind: callFailed, What: method, Text: err.Error()})
	} else {
		s.journal.add(event{Kind: called, What: method})
	}
	return res, err
}

func (s *spy) Capabilities() store.Capabilities {
	caps := s.Store.Capabilities()
	if caps.Leaser != nil {
		caps.Leaser = s
	}
	return caps
}

func (s *spy) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, error) {
	return observe(ctx, s, "Insert", s.Store.Insert, req)
}

func (s *spy) InsertLeased(ctx context.Context, req store.LeasedInsertRequest) (store.LeasedInsertResult, error) {
	return observe(ctx, s, "Insert", s.Store.Capabilities().Leaser.InsertLeased, req)
}

func (s *spy) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	return observe(ctx, s, "Claim", s.Store.Claim, req)
}

func (s *spy) Purge(ctx context.Context, req store.PurgeRequest) (store.PurgeResult, error) {
	return observe(ctx, s, "Purge", s.Store.Purge, req)
}

func (s *spy) Renew(ctx context.Context, req store.RenewRequest) (store.FencedResult, error) {
	res, err := observe(ctx, s, "Renew", s.Store.Renew, req)
	for range res.Stale {
		s.journal.add(event{Kind: stale, What: "Renew"})
	}
	return res, err
}

func (s *spy) Settle(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
	for _, o := range req.Outcomes {
		if o.Action == store.Fail || o.Action == store.Bury {
			s.journal.add(event{Kind: charged, What: o.Lease.Consumer, Text: o.Error})
		}
	}
	res, err := observe(ctx, s, "Settle", s.Store.Settle, req)
	for range res.Stale {
		s.journal.add(event{Kind: stale, What: "Settle"})
	}
	return res, err
}
