package storetest_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

type brokenStore struct {
	name    string
	failsIn string // the cases that must each catch it
	alter   func(*altered)
}

var brokenStores = []brokenStore{
	{"NoFencing", "Settle/Fencing Model/Seed1", func(s *altered) {
		current := watchLeases(s)
		alterOutcomes(s, func(o *store.Outcome) { o.Lease = current(o.Lease) })
	}},
	{"NoFencingInRenew", "Renew/Fencing", func(s *altered) {
		current := watchLeases(s)
		s.renew = func(ctx context.Context, req store.RenewRequest) (store.FencedResult, error) {
			res, err := s.Store.Renew(ctx, req) // reports the stale ones, and then renews them anyway
			_, err2 := s.Store.Renew(ctx, store.RenewRequest{Leases: []store.Lease{current(req.Leases[0])}, Duration: req.Duration})
			return res, errors.Join(err, err2)
		}
	}},
	{"DoubleClaim", "Claim/Exclusive Limits/AtOnceOfConsumer Limits/AtOnceOfTenant Probes/OneAtATimeOfConsumer", func(s *altered) {
		// It selects and then updates, with no lock in between.
		s.claim = func(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
			res, err := s.Store.Claim(ctx, store.ClaimRequest{Token: req.Token, Wants: req.Wants})
			time.Sleep(10 * time.Millisecond)
			_, err2 := s.Store.Renew(ctx, store.RenewRequest{Leases: leasesOf(res), Duration: req.Duration})
			return res, errors.Join(err, err2)
		}
	}},
	{"HalfAnInsert", "Insert/AllOrNothing Cancellation/Insert", func(s *altered) {
		s.insert = func(ctx context.Context, req store.InsertRequest) (store.InsertResult, error) {
			var all store.InsertResult
			for part := range slices.Chunk(req.Messages, min(64, max(2, len(req.Messages)-1))) {
				res, err := s.Store.Insert(ctx, store.InsertRequest{Messages: part})
				if err != nil {
					return all, err
				}
				all = store.InsertResult{Placements: append(all.Placements, res.Placements...), Waiting: res.Waiting}
			}
			return all, nil
		}
	}},
	{"CaseBlindIDs", "General/AwkwardIDs", func(s *altered) {
		alterMessages(s, func(m *store.Message) { m.ID = strings.ToLower(m.ID) })
	}},
	{"MillisecondTimes", "General/MessageIntact", func(s *altered) {
		alterMessages(s, func(m *store.Message) { m.PublishedAt = m.PublishedAt.Truncate(time.Millisecond) })
	}},
	{"ClaimsWholeRows", "Claim/Limit", func(s *altered) {
		alterWants(s, func(w *store.Want) { w.Limit = (w.Limit + 63) / 64 * 64 })
	}},
	{"IgnoresMaxBytes", "Claim/MaxBytes", func(s *altered) {
		alterWants(s, func(w *store.Want) { w.MaxBytes = 1 << 30 })
	}},
	{"NeverMore", "Claim/Limit Model/Seed2", func(s *altered) {
		s.claim = func(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
			res, err := s.Store.Claim(ctx, req)
			return store.ClaimResult{Deliveries: res.Deliveries}, err
		}
	}},
	{"EarlyRedelivery", "Settle/NotBeforeTheDelay Model/Seed3", func(s *altered) {
		alterOutcomes(s, func(o *store.Outcome) { o.Delay = 0 })
	}},
	{"KeepEndsTheLease", "Settle/Keep Model/Seed4", func(s *altered) {
		replaceAction(s, store.Keep, store.Release)
	}},
	{"ReleasesToTheBack", "Claim/ReleasedKeepsItsPlace Leaser/ReleasedKeepsItsPlace", func(s *altered) {
		alterOutcomes(s, func(o *store.Outcome) {
			if o.Action == store.Release {
				o.Action = store.Fail
			}
		})
	}},
	{"HolderIsTheRival", "Holder/Insert Holder/Schedules Holder/AtOnce", func(s *altered) {
		alterPlacements(s, func(pl *store.Placement, m store.Message) { pl.Holder = &m })
	}},
	{"HolderInInsertOnly", "Holder/InsertLeased Holder/Transaction", func(s *altered) {
		s.caps.Leaser = holderlessLeaser{s.caps.Leaser}
		s.caps.Transactions = alteredTransactions{s.caps.Transactions, func(w store.TxWriter) store.TxWriter { return holderlessWriter{w} }}
	}},
	{"BreaksTiesByID", "Scheduler/SameInstant", func(s *altered) {
		s.caps.Scheduler = alphabetical{s.caps.Scheduler}
	}},
	{"PurgesDeadLetters", "Purge/KeepsDeadLetters", func(s *altered) {
		s.purge = func(ctx context.Context, req store.PurgeRequest) (store.PurgeResult, error) {
			letters, err := s.caps.Admin.DeadLetters(ctx, store.DeadLettersRequest{Limit: req.Limit})
			for _, l := range letters {
				_, err = s.caps.Admin.Discard(ctx, []store.DeliveryRef{l.Ref})
			}
			res, err2 := s.Store.Purge(ctx, req)
			return res, errors.Join(err, err2)
		}
	}},
	{"PurgesTheYoung", "Purge/KeepsTheYoung", func(s *altered) {
		s.purge = func(ctx context.Context, req store.PurgeRequest) (store.PurgeResult, error) {
			return s.Store.Purge(ctx, store.PurgeRequest{Limit: req.Limit})
		}
	}},
	{"EarlyDelivery", "Scheduler/NotEarly", func(s *altered) {
		s.caps.Scheduler = zoneBlind{s.caps.Scheduler}
	}},
	{"PromotesAhead", "Scheduler/NotEarly", func(s *altered) {
		s.caps.Scheduler = hastyScheduler{s.caps.Scheduler}
	}},
	{"CancelRacesPromote", "Scheduler/CancelRacesPromote", func(s *altered) {
		s.caps.Scheduler = racyCancel{s.caps.Scheduler, s.caps.Admin}
	}},
	{"LeasesEveryOffer", "Leaser/DeclinesSkippedMessages Leaser/DeclinesOrdered", func(s *altered) {
		s.caps.Leaser = greedyLeaser{s.caps.Leaser}
	}},
	{"IgnoresKeys", "Keys/OneAtATime Model/Seed1", func(s *altered) { replaceOrder(s, store.Ordered, store.Unordered) }},
	{"OvertakesDeadLetters", "Keys/DeadLetterHolds", func(s *altered) { replaceOrder(s, store.Ordered, store.OrderedPastDead) }},
	{"NeverSupersedes", "LatestOnly/Collapses", func(s *altered) { replaceOrder(s, store.LatestOnly, store.OrderedPastDead) }},
	{"WritesBesideTheTransaction", "Transactions/Commit Transactions/Rollback CompleteInTx/Rollback", func(s *altered) {
		s.caps.Transactions = alteredTransactions{s.caps.Transactions, func(w store.TxWriter) store.TxWriter { return leakyWriter{w, s} }}
	}},
	{"EveryFateIsCommitted", "Transactions/Commit Transactions/Rollback", func(s *altered) {
		s.caps.Transactions = hopefulFates{s.caps.Transactions}
	}},
	{"NoFencingInComplete", "CompleteInTx/Fencing CompleteInTx/TwoWithOneLease", func(s *altered) {
		s.caps.Transactions = alteredTransactions{s.caps.Transactions, func(w store.TxWriter) store.TxWriter { return unfencedWriter{w} }}
	}},
	{"EveryReplicaFires", "Periodic/ReplicasRace Periodic/OnlyAfterTheMark", func(s *altered) {
		s.caps.Periodic = eagerPeriodic{s.caps.Periodic, s}
	}},
	{"DefineForgetsTheMark", "Periodic/Define", func(s *altered) {
		s.caps.Periodic = forgetfulPeriodic{s.caps.Periodic}
	}},
	{"EveryTypeOwnsTheName", "Periodic/OneOwner", func(s *altered) {
		s.caps.Periodic = ownerlessPeriodic{s.caps.Periodic}
	}},
	{"ReturnsOnlyTheAdded", "Subscribe/ReturnsAll", func(s *altered) {
		s.subscribe = func(ctx context.Context, req store.SubscribeRequest) (store.SubscribeResult, error) {
			_, err := s.Store.Subscribe(ctx, req)
			return store.SubscribeResult{All: req.Add}, err
		}
	}},
	{"ListenHidesItsEnd", "Wakeups/ListenStartsAndEnds", func(s *altered) {
		s.caps.Wakeups = quietListener{s.caps.Wakeups}
	}},
	{"NeverPauses", "Admin/Pause", func(s *altered) {
		s.caps.Admin = neverPauses{s.caps.Admin}
	}},
	{"ReplayDiscards", "DeadLetters/Replay", func(s *altered) {
		s.caps.Admin = discardingReplay{s.caps.Admin}
	}},
}

func changed[T any](list []T, change func(*T)) []T {
	list = slices.Clone(list)
	for i := range list {
		change(&list[i])
	}
	return list
}

func alterMessages(s *altered, change func(*store.Message)) {
	s.insert = func(ctx context.Context, req store.InsertRequest) (store.InsertResult, error) {
		return s.Store.Insert(ctx, store.InsertRequest{Messages: changed(req.Messages, change)})
	}
}

func alterPlacements(s *altered, change func(*store.Placement, store.Message)) {
	s.insert = func(ctx context.Context, req store.InsertRequest) (store.InsertResult, error) {
		res, err := s.Store.Insert(ctx, req)
		for i := range res.Placements {
			change(&res.Placements[i], req.Messages[i])
		}
		return res, err
	}
}

func alterWants(s *altered, change func(*store.Want)) {
	s.claim = func(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
		req.Wants = changed(req.Wants, change)
		return s.Store.Claim(ctx, req)
	}
}

func alterOutcomes(s *altered, change func(*store.Outcome)) {
	s.settle = func(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
		return s.Store.Settle(ctx, store.SettleRequest{Outcomes: changed(req.Outcomes, change)})
	}
}

func replaceAction(s *altered, from, to store.Action) {
	alterOutcomes(s, func(o *store.Outcome) {
		if o.Action == from {
			o.Action = to
		}
	})
}

func leasesOf(res store.ClaimResult) []store.Lease {
	var leases []store.Lease
	for _, d := range res.Deliveries {
		leases = append(leases, d.Lease)
	}
	return leases
}

// watchLeases returns a function that swaps a lease for the latest one of its delivery.
func watchLeases(s *altered) func(store.Lease) store.Lease {
	var latest sync.Map
	s.claim = func(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
		res, err := s.Store.Claim(ctx, req)
		for _, l := range leasesOf(res) {
			latest.Store(store.DeliveryRef{Seq: l.Seq, Consumer: l.Consumer}, l)
		}
		return res, err
	}
	return func(l store.Lease) store.Lease {
		if current, ok := latest.Load(store.DeliveryRef{Seq: l.Seq, Consumer: l.Consumer}); ok {
			return current.(store.Lease)
		}
		return l
	}
}

// zoneBlind stores a local time as if it were UTC.
type zoneBlind struct{ store.Scheduler }

func (s zoneBlind) Schedule(ctx context.Context, req store.ScheduleRequest) (store.Placement, error) {
	_, offset := req.At.Zone()
	req.At = req.At.Add(time.Duration(offset) * time.Second)
	return s.Scheduler.Schedule(ctx, req)
}

// hastyScheduler makes every schedule due five minutes early.
type hastyScheduler struct{ store.Scheduler }

func (s hastyScheduler) Schedule(ctx context.Context, req store.ScheduleRequest) (store.Placement, error) {
	req.At = req.At.Add(-5 * time.Minute)
	return s.Scheduler.Schedule(ctx, req)
}

// alphabetical promotes the schedules of one instant in the order of their ids.
type alphabetical struct{ store.Scheduler }

func (s alphabetical) Schedule(ctx context.Context, req store.ScheduleRequest) (store.Placement, error) {
	req.At = req.At.Add(time.Duration(req.Message.ID[0]))
	return s.Scheduler.Schedule(ctx, req)
}

type holderlessLeaser struct{ store.Leaser }

func (l holderlessLeaser) InsertLeased(ctx context.Context, req store.LeasedInsertRequest) (store.LeasedInsertResult, error) {
	res, err := l.Leaser.InsertLeased(ctx, req)
	res.Placements = changed(res.Placements, func(pl *store.Placement) { pl.Holder = nil })
	return res, err
}

type holderlessWriter struct{ store.TxWriter }

func (w holderlessWriter) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, store.Receipt, error) {
	res, receipt, err := w.TxWriter.Insert(ctx, req)
	res.Placements = changed(res.Placements, func(pl *store.Placement) { pl.Holder = nil })
	return res, receipt, err
}

// racyCancel answers from a read made before its write.
type racyCancel struct {
	store.Scheduler
	admin store.Admin
}

func (s racyCancel) Cancel(ctx context.Context, id string) (bool, error) {
	found, err := s.admin.Find(ctx, store.FindRequest{ID: id, Limit: 1})
	time.Sleep(10 * time.Millisecond)
	_, err2 := s.Scheduler.Cancel(ctx, id)
	return len(found) == 1 && !found[0].ScheduledFor.IsZero(), errors.Join(err, err2)
}

type greedyLeaser struct{ store.Leaser }

func (l greedyLeaser) InsertLeased(ctx context.Context, req store.LeasedInsertRequest) (store.LeasedInsertResult, error) {
	res, err := l.Leaser.InsertLeased(ctx, req)
	res.Leased = req.Offers
	return res, err
}

type wrongOrder struct {
	store.Keys
	from, to store.Order
}

func replaceOrder(s *altered, from, to store.Order) { s.caps.Keys = wrongOrder{s.caps.Keys, from, to} }

func (k wrongOrder) SetOrders(ctx context.Context, orders map[string]store.Order) error {
	replaced := map[string]store.Order{}
	for name, order := range orders {
		if order == k.from {
			order = k.to
		}
		replaced[name] = order
	}
	return k.Keys.SetOrders(ctx, replaced)
}

// leakyWriter writes on a connection of its own.
type leakyWriter struct {
	store.TxWriter
	outside store.Store
}

func (w leakyWriter) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, store.Receipt, error) {
	res, err := w.outside.Insert(ctx, req)
	_, receipt, err2 := w.TxWriter.Insert(ctx, req)
	return res, receipt, errors.Join(err, err2)
}

func (w leakyWriter) Complete(ctx context.Context, req store.CompleteRequest) (bool, error) {
	res, err := w.outside.Settle(ctx, store.SettleRequest{Outcomes: []store.Outcome{{Lease: req.Lease, Action: store.Complete}}})
	return len(res.Stale) == 0, err
}

type unfencedWriter struct{ store.TxWriter }

func (unfencedWriter) Complete(context.Context, store.CompleteRequest) (bool, error) {
	return true, nil
}

type hopefulFates struct{ store.Transactions }

func (hopefulFates) Fates(_ context.Context, receipts []store.Receipt) ([]store.Fate, error) {
	return slices.Repeat([]store.Fate{store.Committed}, len(receipts)), nil
}

// eagerPeriodic inserts the message whether or not it moved the mark.
type eagerPeriodic struct {
	store.Periodic
	outside store.Store
}

func (p eagerPeriodic) Fire(ctx context.Context, req store.FireRequest) (store.FireResult, error) {
	res, err := p.Periodic.Fire(ctx, req)
	_, err2 := p.outside.Insert(ctx, store.InsertRequest{Messages: []store.Message{req.Message}})
	return res, errors.Join(err, err2)
}

// forgetfulPeriodic moves the mark at every start, and so loses missed occurrences.
type forgetfulPeriodic struct{ store.Periodic }

func (p forgetfulPeriodic) Define(ctx context.Context, req store.DefineRequest) (store.PeriodicState, error) {
	_, err := p.Periodic.Define(ctx, store.DefineRequest{Name: req.Name})
	state, err2 := p.Periodic.Define(ctx, req)
	return state, errors.Join(err, err2)
}

// ownerlessPeriodic tells each type that the name is its own.
type ownerlessPeriodic struct{ store.Periodic }

func (p ownerlessPeriodic) Define(ctx context.Context, req store.DefineRequest) (store.PeriodicState, error) {
	state, err := p.Periodic.Define(ctx, store.DefineRequest{Name: req.Name, Spec: req.Spec})
	state.Type = req.Type
	return state, err
}

// quietListener does not say why it stopped listening.
type quietListener struct{ store.Wakeups }

func (w quietListener) Listen(ctx context.Context, wake func([]string)) error {
	_ = w.Wakeups.Listen(ctx, wake)
	return nil
}

type neverPauses struct{ store.Admin }

func (a neverPauses) SetPaused(ctx context.Context, consumer string, _ bool) (bool, error) {
	return a.Admin.SetPaused(ctx, consumer, false)
}

// discardingReplay takes dead letters off the list, and never delivers them.
type discardingReplay struct{ store.Admin }

func (a discardingReplay) Replay(ctx context.Context, refs []store.DeliveryRef) (int, error) {
	return a.Discard(ctx, refs)
}
