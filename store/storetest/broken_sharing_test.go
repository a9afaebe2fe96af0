package storetest_test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var brokenShares = []brokenStore{
	{"OneTenantForAll", "Sharing/FewestRunning Sharing/InTurn Sharing/OnlyLeasesRun Sharing/Types Sharing/MaxBytes Sharing/OnAndOff " +
		"Sharing/BehindABacklog Sharing/TenantsApart Sharing/BothLimits Sharing/Ordered Sharing/LatestOnly Sharing/Replay", func(s *altered) {
		// It hands each tenant back, and pays no heed to it.
		var tenants sync.Map
		alterMessages(s, func(m *store.Message) {
			tenants.Store(m.ID, m.Tenant)
			m.Tenant = ""
		})
		alterClaims(s, func(res *store.ClaimResult) {
			for i, d := range res.Deliveries {
				tenant, _ := tenants.Load(d.Message.ID)
				res.Deliveries[i].Message.Tenant, _ = tenant.(string)
			}
		})
	}},
	{"DropsTenants", "General/MessageIntact Holder/Insert Sharing/AwkwardTenants", func(s *altered) {
		alterMessages(s, func(m *store.Message) { m.Tenant = "" })
	}},
	{"ListsBySeq", "Sharing/FewestRunning", func(s *altered) {
		alterClaims(s, func(res *store.ClaimResult) {
			slices.SortFunc(res.Deliveries, func(a, b store.Delivery) int { return int(a.Lease.Seq - b.Lease.Seq) })
		})
	}},
	{"OneOverTheLimit", "Limits/ConcurrencyOfConsumer Limits/ConcurrencyOfTenant Limits/LapsesOfTenant Limits/CompleteInTxOfConsumer " +
		"Sharing/Schedules Sharing/Transaction Sharing/Gates Probes/KeepsToTheShareOfTenant Model/SharingSeed5", func(s *altered) {
		alterLimits(s, func(l *store.Limit) { l.Concurrency += min(l.Concurrency, 1) })
	}},
	{"TenTimesTheRate", "Limits/RefillOfConsumer Limits/RefillOfTenant Limits/SpendOfTenant Sharing/SpendsBoth", func(s *altered) {
		alterLimits(s, func(l *store.Limit) { l.PerSecond *= 10 })
	}},
	{"SettingStartsAfresh", "Limits/BucketOfConsumer Limits/BucketOfTenant Holds/EndWithFair", func(s *altered) {
		s.caps.Sharing = sharesFunc{s.caps.Sharing, func(ctx context.Context, shares map[string]store.Share) error {
			return setAfresh(ctx, s, shares)
		}}
	}},
	{"PurgeForgetsTenants", "Limits/BucketOfTenant Holds/OutlastsItsWorkOfTenant", func(s *altered) {
		s.purge = func(ctx context.Context, req store.PurgeRequest) (store.PurgeResult, error) {
			all, err := s.caps.Admin.Consumers(ctx)
			for _, c := range all {
				err = errors.Join(err, setAfresh(ctx, s, map[string]store.Share{c.Name: c.Share}))
			}
			res, err2 := s.Store.Purge(ctx, req)
			return res, errors.Join(err, err2)
		}
	}},
	{"RenewalKeepsNoPlace", "Limits/LapsesOfConsumer Probes/PassesItsTurnOfTenant", func(s *altered) {
		s.renew = func(ctx context.Context, req store.RenewRequest) (store.FencedResult, error) {
			return s.Store.Renew(ctx, store.RenewRequest{Leases: req.Leases})
		}
	}},
	{"SpendIsFree", "Limits/SpendOfConsumer Sharing/SpendsBoth", func(s *altered) { s.caps.Sharing = freeSpend{s.caps.Sharing} }},
	{"NextIsZero", "Limits/BucketOfTenant Limits/LapsesOfConsumer Holds/StopsOfConsumer Probes/OneAtATimeOfTenant", func(s *altered) {
		alterGates(s, func(g *store.Gate) { g.Next = 0 })
	}},
	{"NextIsLate", "Limits/BucketOfConsumer Limits/LapsesOfTenant Holds/TenantsApart", func(s *altered) {
		alterGates(s, func(g *store.Gate) { g.Next *= 2 })
	}},
	{"LeasesPastTheGate", "Sharing/InsertLeased Holds/InsertLeasedOfConsumer", func(s *altered) { s.caps.Leaser = greedyLeaser{s.caps.Leaser} }},
}

var brokenHolds = []brokenStore{
	{"ProbesAtOnce", "Holds/StopsOfConsumer Holds/StopsOfTenant Holds/ShownOfTenant Probes/RenewsOfConsumer Probes/TenantsInTurn", func(s *altered) {
		alterChanges(s, func(c *store.HoldChange) { c.For = min(c.For, 1) })
	}},
	{"AnyoneLifts", "Probes/StaleVerdictsOfConsumer Probes/StaleVerdictsOfTenant Probes/EachHoldItsOwn", func(s *altered) {
		alterChanges(s, func(c *store.HoldChange) {
			if c.Action == store.LiftHold {
				c.Probe = store.Lease{}
			}
		})
	}},
	{"NeverRenews", "Holds/ShownOfConsumer Probes/RenewsOfTenant", func(s *altered) {
		alterChanges(s, func(c *store.HoldChange) {
			if c.Action == store.RenewHold {
				c.Probe = store.Lease{}
			}
		})
	}},
	{"EmptyTenantIsTheConsumer", "Holds/TenantsApart Holds/Tenants", func(s *altered) {
		alterChanges(s, func(c *store.HoldChange) { c.Scope.OfTenant = c.Scope.Tenant != "" })
	}},
	{"RaisingStartsAfresh", "Holds/StopsOfConsumer Holds/ShownOfTenant", func(s *altered) {
		replaceChanges(s, func(changes []store.HoldChange) (all []store.HoldChange) {
			for _, c := range changes {
				if c.Action == store.RaiseHold {
					all = append(all, store.HoldChange{Scope: c.Scope, Action: store.LiftHold})
				}
				all = append(all, c)
			}
			return all
		})
	}},
	{"SortsTheChanges", "Holds/InOrderOfConsumer", func(s *altered) {
		replaceChanges(s, func(changes []store.HoldChange) []store.HoldChange {
			return slices.SortedStableFunc(slices.Values(changes), func(a, b store.HoldChange) int { return int(a.Action - b.Action) })
		})
	}},
	{"UnmarkedProbes", "Probes/OneAtATimeOfConsumer Probes/ClaimableOfTenant Holds/OutlastsItsWorkOfTenant Model/SharingSeed6", func(s *altered) {
		alterClaims(s, func(res *store.ClaimResult) {
			for i, d := range res.Deliveries {
				res.Deliveries[i] = store.Delivery{Lease: d.Lease, Message: d.Message, Counts: d.Counts}
			}
		})
	}},
	{"ForgetsWhatHasFailed", "Probes/UnfailedFirstOfConsumer Probes/UnfailedFirstOfTenant", func(s *altered) {
		alterOutcomes(s, func(o *store.Outcome) {
			if o.Action == store.Fail && o.Delay < time.Second {
				o.Action = store.Release
			}
		})
	}},
}

// The contract lets a store give out little at a time, and report a Gate.Next that is too soon.
func TestLeewayInSharingIsAllowed(t *testing.T) {
	if testing.Short() {
		t.Skip("-short runs these cases on memstore as it is")
	}
	t.Parallel()
	runGroups(t, `/(Sharing|Limits|Holds|Probes)/|SharingSeed`, harness(func(s *altered) {
		var claims atomic.Int64
		s.claim = func(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
			if claims.Add(1)%3 == 1 && len(req.Wants) == 1 {
				return store.ClaimResult{More: []string{req.Wants[0].Consumer}}, nil
			}
			req.Wants = changed(req.Wants, func(w *store.Want) { w.Limit = min(w.Limit, 2) })
			res, err := s.Store.Claim(ctx, req)
			for i, g := range res.Gates {
				if !slices.Contains(res.More, g.Consumer) {
					res.Gates[i].Next = time.Microsecond
				}
			}
			return res, err
		}
	}))
}

func alterClaims(s *altered, change func(*store.ClaimResult)) {
	s.claim = func(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
		res, err := s.Store.Claim(ctx, req)
		change(&res)
		return res, err
	}
}

func alterGates(s *altered, change func(*store.Gate)) {
	alterClaims(s, func(res *store.ClaimResult) { res.Gates = changed(res.Gates, change) })
}

type sharesFunc struct {
	store.Sharing
	set func(context.Context, map[string]store.Share) error
}

func (f sharesFunc) SetShares(ctx context.Context, shares map[string]store.Share) error {
	return f.set(ctx, shares)
}

func alterLimits(s *altered, change func(*store.Limit)) {
	inner := s.caps.Sharing
	s.caps.Sharing = sharesFunc{inner, func(ctx context.Context, shares map[string]store.Share) error {
		shares = maps.Clone(shares)
		for name, share := range shares {
			change(&share.Consumer)
			change(&share.Tenant)
			shares[name] = share
		}
		return inner.SetShares(ctx, shares)
	}}
}

// setAfresh removes billing's share, with all that is kept for it, and then sets the shares.
func setAfresh(ctx context.Context, s *altered, shares map[string]store.Share) error {
	inner := s.Store.Capabilities().Sharing
	return errors.Join(inner.SetShares(ctx, map[string]store.Share{"billing": {}}), inner.SetShares(ctx, shares))
}

type freeSpend struct{ store.Sharing }

func (freeSpend) Spend(context.Context, store.SpendRequest) (store.SpendResult, error) {
	return store.SpendResult{}, nil
}

type alteredHolds struct {
	store.Holds
	replace func([]store.HoldChange) []store.HoldChange
}

func (a alteredHolds) Change(ctx context.Context, changes []store.HoldChange) error {
	return a.Holds.Change(ctx, a.replace(changes))
}

func replaceChanges(s *altered, replace func([]store.HoldChange) []store.HoldChange) {
	s.caps.Holds = alteredHolds{s.caps.Holds, replace}
}

func alterChanges(s *altered, change func(*store.HoldChange)) {
	replaceChanges(s, func(changes []store.HoldChange) []store.HoldChange { return changed(changes, change) })
}
