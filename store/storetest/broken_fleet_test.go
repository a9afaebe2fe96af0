package storetest_test

import (
	"context"
	"errors"
	"maps"
	"sync/atomic"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var brokenFleets = []brokenStore{
	{"LastDeclarationWins", "Fleet/StrictestOrder Fleet/OrderTakesEffect Fleet/EachConsumerApart Fleet/Concurrent Retention/LongestOfTheProcesses", func(s *altered) {
		alterDeclarations(s, func(req *store.DeclareRequest) { req.Process = "the only one" })
	}},
	{"DeclarationsNeverEnd", "Fleet/OnlyCurrentDeclarations", func(s *altered) {
		alterDeclarations(s, func(req *store.DeclareRequest) { req.Duration = time.Hour })
	}},
	{"StoppingClearsTheTerms", "Fleet/TermsOutliveDeclarations", func(s *altered) {
		alterDeclarations(s, func(req *store.DeclareRequest) {
			if len(req.Asks) == 0 {
				time.Sleep(10 * time.Millisecond)
				_, _ = s.Store.Capabilities().Fleet.Declare(context.Background(), store.DeclareRequest{Process: req.Process, Asks: map[string]store.Terms{"billing": {}}})
			}
		})
	}},
	{"OverlooksAnnouncements", "Fleet/AnnouncedWithoutDeclaring Fleet/Unserved", func(s *altered) {
		s.caps.Admin = deafAdmin{s.caps.Admin}
	}},
	{"IgnoresRetention", "Retention/LongestOfTheConsumers Retention/Schedules", func(s *altered) {
		alterTerms(s, func(t *store.Terms) { t.Retention = 0 })
	}},
	{"OneRetentionForAll", "Retention/LongestOfTheConsumers Retention/Schedules", func(s *altered) {
		var longest time.Duration
		alterTerms(s, func(t *store.Terms) { longest = max(longest, t.Retention) })
		s.purge = func(ctx context.Context, req store.PurgeRequest) (store.PurgeResult, error) {
			req.OlderThan = max(req.OlderThan, longest)
			return s.Store.Purge(ctx, req)
		}
	}},
	{"LeavesTheBacklog", "Backlog/Waiting Backlog/Failed Backlog/Leased Backlog/LeasedOutOfTurn Backlog/Lapsed Backlog/Dead " +
		"Backlog/LatestOnly Backlog/OrderedAgain Backlog/Large Cancellation/Declare", func(s *altered) {
		// A message that arrives while no order is in force never gets a line.
		var ordered atomic.Value
		ordered.Store("")
		alterDeclarations(s, func(req *store.DeclareRequest) {
			for name, terms := range req.Asks {
				if ordered.Store(""); terms.Order != store.Unordered {
					ordered.Store(name)
				}
			}
		})
		alterMessages(s, func(m *store.Message) {
			if name := ordered.Load(); name != "billing" && name != m.Type {
				m.Key = ""
			}
		})
	}},
	{"KeepsStaleValues", "Backlog/LatestOnly", func(s *altered) {
		inner := s.caps.Fleet
		s.caps.Fleet = fleetFunc(func(ctx context.Context, req store.DeclareRequest) (store.DeclareResult, error) {
			// The backlog is lined up as for any order, and only then does LatestOnly begin.
			err := s.caps.Keys.SetOrders(ctx, map[string]store.Order{"billing": store.OrderedPastDead})
			res, err2 := inner.Declare(ctx, req)
			return res, errors.Join(err, err2)
		})
	}},
	{"LinesUpInSilence", "Backlog/Large", func(s *altered) { spreadOverClaims(s, false) }},
}

// The contract lets a store line a backlog up over several claims, and leave Holder nil.
func TestLeewayIsAllowed(t *testing.T) {
	t.Parallel()
	runGroups(t, `/(Fleet|Backlog|Holder)/`, harness(func(s *altered) {
		spreadOverClaims(s, true)
		alterPlacements(s, func(pl *store.Placement, _ store.Message) { pl.Holder = nil })
	}))
}

// spreadOverClaims makes the first claims after each Declare come back empty.
func spreadOverClaims(s *altered, reportMore bool) {
	var left atomic.Int64
	alterDeclarations(s, func(*store.DeclareRequest) { left.Store(3) })
	s.claim = func(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
		switch {
		case left.Add(-1) < 0:
			return s.Store.Claim(ctx, req)
		case reportMore:
			return store.ClaimResult{More: []string{req.Wants[0].Consumer}}, nil
		}
		return store.ClaimResult{}, nil
	}
}

type fleetFunc func(context.Context, store.DeclareRequest) (store.DeclareResult, error)

func (f fleetFunc) Declare(ctx context.Context, req store.DeclareRequest) (store.DeclareResult, error) {
	return f(ctx, req)
}

func alterDeclarations(s *altered, change func(*store.DeclareRequest)) {
	inner := s.caps.Fleet
	s.caps.Fleet = fleetFunc(func(ctx context.Context, req store.DeclareRequest) (store.DeclareResult, error) {
		change(&req)
		return inner.Declare(ctx, req)
	})
}

func alterTerms(s *altered, change func(*store.Terms)) {
	alterDeclarations(s, func(req *store.DeclareRequest) {
		req.Asks = maps.Clone(req.Asks)
		for name, terms := range req.Asks {
			change(&terms)
			req.Asks[name] = terms
		}
	})
}

// deafAdmin records no announcement.
type deafAdmin struct{ store.Admin }

func (deafAdmin) Announce(context.Context, store.AnnounceRequest) error { return nil }
