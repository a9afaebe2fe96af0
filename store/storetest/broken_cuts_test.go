package storetest_test

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/msgflux-go/msgflux/store"
)

var brokenWhenCut = []brokenStore{
	{"LeavesTheDatabaseLocked", "Cancellation/Subscribe Cancellation/Insert Cancellation/Claim Cancellation/Renew Cancellation/Settle Cancellation/Purge Cancellation/Reads", func(s *altered) {
		// A context that ends just after a transaction has begun leaves it open.
		var locked atomic.Bool
		s.subscribe, s.insert, s.claim = locking(&locked, s.subscribe), locking(&locked, s.insert), locking(&locked, s.claim)
		s.renew, s.settle, s.purge = locking(&locked, s.renew), locking(&locked, s.settle), locking(&locked, s.purge)
	}},
	{"RarelyLeavesTheDatabaseLocked", "Cancellation/RarePoints", func(s *altered) {
		var locked atomic.Bool
		var calls atomic.Int64
		s.settle = func(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
			if calls.Add(1)%200 == 0 && ctx.Err() != nil {
				locked.Store(true)
			}
			return s.Store.Settle(ctx, req)
		}
		s.insert = locking(&locked, s.insert)
	}},
	{"HidesAnEndedContext", "Cancellation/Subscribe Cancellation/Insert Cancellation/Settle", func(s *altered) {
		s.subscribe, s.insert, s.settle = hushed(s.subscribe), hushed(s.insert), hushed(s.settle)
	}},
	{"SettlesInTwoSteps", "Cancellation/Settle", func(s *altered) {
		s.settle = func(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
			// It ends the leases, and then looks at the context again before it writes the rest.
			if err := ctx.Err(); err != nil || ctx.Err() == nil {
				return s.Store.Settle(ctx, req)
			}
			bare := changed(req.Outcomes, func(o *store.Outcome) { o.Counts = store.Counts{} })
			_, err := s.Store.Settle(context.WithoutCancel(ctx), store.SettleRequest{Outcomes: bare})
			return store.FencedResult{}, errors.Join(err, ctx.Err())
		}
	}},
	{"FiresInTwoSteps", "Cancellation/Fire", func(s *altered) {
		s.caps.Periodic = twoStepPeriodic{s.caps.Periodic, s}
	}},
}

func locking[Request, Result any](locked *atomic.Bool, method func(context.Context, Request) (Result, error)) func(context.Context, Request) (Result, error) {
	return func(ctx context.Context, req Request) (res Result, err error) {
		if locked.Load() {
			return res, errors.New("the database is locked")
		}
		if err := ctx.Err(); err != nil {
			return res, err
		}
		if err := ctx.Err(); err != nil {
			locked.Store(true)
			return res, err
		}
		return method(ctx, req)
	}
}

func hushed[Request, Result any](method func(context.Context, Request) (Result, error)) func(context.Context, Request) (Result, error) {
	return func(ctx context.Context, req Request) (Result, error) {
		res, _ := method(ctx, req)
		return res, nil
	}
}

// twoStepPeriodic commits the mark, and then inserts the message.
type twoStepPeriodic struct {
	store.Periodic
	outside store.Store
}

func (p twoStepPeriodic) Fire(ctx context.Context, req store.FireRequest) (store.FireResult, error) {
	res, err := p.Periodic.Fire(ctx, store.FireRequest{Name: req.Name, Due: req.Due})
	if res.Fired {
		_, err = p.outside.Insert(ctx, store.InsertRequest{Messages: []store.Message{req.Message}})
	}
	return res, err
}
