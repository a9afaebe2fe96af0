package storetest_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var brokenFeatures = []brokenStore{
	{"ForgetsTheTTL", "Expiry/KeepsTheTTL Expiry/EndsAtTheClaim Expiry/MovesTheLineOn Expiry/LastValue Expiry/TakesNoToken Expiry/WhileLeased " +
		"Expiry/PassesTheProbesTurn Broadcasts/Expiry Batches/Expiry Cancellation/ExpiringClaim", func(s *altered) {
		alterMessages(s, func(m *store.Message) { m.TTL = 0 })
	}},
	{"HidesWhatExpired", "Expiry/EachConsumerApart Expiry/CountedOnce Expiry/Schedules Expiry/Fire Expiry/Transaction", func(s *altered) {
		s.claim = answering(s.claim, func(res *store.ClaimResult) { res.Expired = nil })
	}},
	{"RestartsTheTTL", "Expiry/RetriesDoNotRestartIt Expiry/DeadLetters Expiry/Schedules Backfill/NoExpiry", func(s *altered) {
		alterDeliveries(s, func(d *store.Delivery) { d.ExpiresIn = d.Message.TTL })
	}},
	{"ExpireCompletes", "Expiry/Expire", func(s *altered) { replaceAction(s, store.Expire, store.Complete) }},

	{"BroadcastsMakeDeliveries", "Broadcasts/Subscribe Broadcasts/MakesNoDelivery Broadcasts/InsertLeased Broadcasts/Admin Backfill/Broadcasts", func(s *altered) {
		s.subscribe = asking(s.subscribe, func(req *store.SubscribeRequest) { req.Add = slices.Concat(req.Add, req.AddBroadcast) })
	}},
	{"ReadIgnoresItsLimit", "Broadcasts/Limits", func(s *altered) {
		s.caps.Broadcasts = readFunc(asking(s.caps.Broadcasts.Read, func(req *store.ReadRequest) { req.Limit = 1000 }))
	}},
	{"ReadNeverSaysMore", "Broadcasts/Limits", func(s *altered) {
		s.caps.Broadcasts = readFunc(answering(s.caps.Broadcasts.Read, func(res *store.ReadResult) { res.More = false }))
	}},
	{"ReadsNewestFirst", "Broadcasts/EveryReader Broadcasts/Schedules Broadcasts/Transaction Broadcasts/AtOnce", func(s *altered) {
		s.caps.Broadcasts = readFunc(answering(s.caps.Broadcasts.Read, func(res *store.ReadResult) { slices.Reverse(res.Broadcasts) }))
	}},
	{"CursorIsTheHighestSeq", "Broadcasts/LateCommit", func(s *altered) {
		// It skips whatever has a lower Seq than the highest that it has read.
		var highest int64
		s.caps.Broadcasts = readFunc(answering(s.caps.Broadcasts.Read, func(res *store.ReadResult) {
			res.Broadcasts = slices.DeleteFunc(res.Broadcasts, func(b store.Broadcast) bool {
				found, _ := s.caps.Admin.Find(context.Background(), store.FindRequest{ID: b.Message.ID, Limit: 1})
				highest = max(highest, found[0].Seq)
				return found[0].Seq < highest
			})
		}))
	}},
	{"PurgeEmptiesTheLog", "Broadcasts/MakesNoDelivery", func(s *altered) {
		s.purge = answering(s.purge, func(*store.PurgeResult) {
			_, _ = s.caps.Operator.Erase(context.Background(), store.EraseRequest{ID: "m", Limit: 1})
		})
	}},

	{"NeverDebounces", "Debouncer/Waits Debouncer/QuietAfterTheLatest Debouncer/StartsAfresh Debouncer/BehindARunningOne Debouncer/ApartFromTheOrder " +
		"Debouncer/EveryWayIn Debouncer/WithAShare Cancellation/SetDebounces", func(s *altered) {
		alterDebounces(s, func(d *store.Debounce) { *d = store.Debounce{} })
	}},
	{"NoMaxWait", "Debouncer/MaxWait", func(s *altered) {
		alterDebounces(s, func(d *store.Debounce) { d.MaxWait = time.Hour })
	}},
	{"QuietFromTheFirst", "Debouncer/QuietAfterTheLatest", func(s *altered) {
		alterDebounces(s, func(d *store.Debounce) { d.MaxWait = d.Quiet })
	}},

	{"IgnoresBatch", "Batches/Fills Batches/OneType Batches/MixesTenants Batches/OneTurn Batches/ProbeOfConsumer Batches/OnePlaceOfConsumer " +
		"Batches/OneTokenOfTenant Batches/ComesBackOfTenant", func(s *altered) {
		alterWants(s, func(w *store.Want) { w.Batch = 0 })
	}},
	{"BatchesTooLarge", "Batches/Fills Batches/AtOnceOfConsumer", func(s *altered) {
		alterWants(s, func(w *store.Want) { w.Batch *= 2 })
	}},
	{"JoinsEverything", "Batches/OneType Batches/OneTurn", func(s *altered) {
		s.claim = answering(s.claim, func(res *store.ClaimResult) {
			for i := range res.Deliveries {
				res.Deliveries[i].Joins = i > 0
			}
		})
	}},
	{"CompletesOneByOne", "BatchCompleter/AllOrNone BatchCompleter/AfterComplete Erase/CompleteInTx", func(s *altered) {
		s.caps.BatchCompleter = oneByOne{s.caps.Transactions}
	}},

	{"HistoryIgnoresAgo", "History/Ago", func(s *altered) {
		alterRecords(s, func(req *store.RecordRequest) { req.Ago = 0 })
	}},
	{"HistoryInWholeSeconds", "History/Adds History/AtOnce History/OutlivesMessages Cancellation/Record", func(s *altered) {
		alterRecords(s, func(req *store.RecordRequest) {
			whole := map[string]store.Tally{}
			for name, t := range req.Tallies {
				t.Ran = store.Seconds(int64(t.Ran))
				whole[name] = t
			}
			req.Tallies = whole
		})
	}},
	{"BacklogCountsTheDead", "History/Backlog", func(s *altered) {
		replaceAction(s, store.Bury, store.Fail)
	}},
	{"WaitedIsZero", "History/Waited", func(s *altered) { alterDeliveries(s, func(d *store.Delivery) { d.Waited = 0 }) }},

	{"ListsEveryState", "Inspector/Deliveries Inspector/ComingBack Inspector/ByKey", func(s *altered) {
		s.caps.Inspector = alteredInspector{s.caps.Inspector, func(req *store.DeliveriesRequest) { req.State = "" }}
	}},
	{"PagesBySeqAlone", "Inspector/ByKey", func(s *altered) {
		s.caps.Inspector = alteredInspector{s.caps.Inspector, func(req *store.DeliveriesRequest) { req.After.Consumer = "\U0010FFFF" }}
	}},
	{"AdminFromBeforeInspector", "Inspector/Causes Inspector/FindBefore Inspector/Oldest Inspector/KeysHeld", func(s *altered) {
		s.caps.Admin = plainAdmin{s.caps.Admin}
	}},

	{"CancelsForEveryConsumer", "Cancel/OneConsumerOrAll RunNow/OneConsumerOrAll RunNow/Schedules", func(s *altered) {
		o := alterOperator(s)
		everyone := func(req *store.ActRequest) { req.Consumer = "" }
		o.cancel, o.runNow = asking(o.cancel, everyone), asking(o.runNow, everyone)
	}},
	{"OnlySaysSo", "Cancel/EndsWhatWaits Cancel/MovesTheLineOn Cancel/WhileKeptBack Cancel/Lapses Cancel/RacesClaim Cancel/RacesSettle " +
		"RunNow/OnlyTheFailed RunNow/Fair Cancellation/OperatorCancel", func(s *altered) {
		o := alterOperator(s)
		o.cancel = func(context.Context, store.ActRequest) (store.ActResult, error) {
			return store.ActResult{Changed: []string{"billing"}}, nil
		}
		o.runNow = o.cancel
	}},
	{"CheckHidesMarks", "Cancel/MarksWhatRuns Cancel/LeavesItsNeighbours Erase/Leased", func(s *altered) {
		s.caps.Holds = unmarkedHolds{s.caps.Holds}
	}},
	{"EraseOnlyCancels", "Erase/AnyState Erase/Schedules Erase/Broadcasts Erase/Lines Erase/HoldErrors Backfill/OnlyRetained", func(s *altered) {
		o := alterOperator(s)
		o.erase = func(ctx context.Context, req store.EraseRequest) (store.EraseResult, error) {
			_, err := o.cancel(ctx, store.ActRequest{ID: req.ID})
			return store.EraseResult{Erased: 1}, err
		}
	}},
	{"EraseEndsLeases", "Erase/HoldsItsKey Erase/HoldsItsPlace Erase/Leased", func(s *altered) {
		var held []store.Outcome
		alterDeliveries(s, func(d *store.Delivery) { held = append(held, store.Outcome{Lease: d.Lease, Action: store.Release}) })
		o := alterOperator(s)
		o.erase = answering(o.erase, func(*store.EraseResult) { _, _ = s.Settle(context.Background(), store.SettleRequest{Outcomes: held}) })
	}},
	{"EraseIgnoresItsLimit", "Erase/ByKey Erase/Schedules", func(s *altered) {
		o := alterOperator(s)
		o.erase = asking(o.erase, func(req *store.EraseRequest) { req.Limit = 1000 })
	}},
	{"BackfillIgnoresBounds", "Backfill/Selects Backfill/LatestOnly", func(s *altered) {
		o := alterOperator(s)
		o.backfill = asking(o.backfill, func(req *store.BackfillRequest) { req.Until = time.Time{} })
	}},
	{"BackfillChasesNewMessages", "Backfill/Cursor", func(s *altered) {
		o := alterOperator(s)
		o.backfill = answering(o.backfill, func(res *store.BackfillResult) { res.Cursor.Last = 1 << 40 })
	}},
	{"BackfillKeepsCounts", "Backfill/Fresh", func(s *altered) {
		var last store.Counts
		alterOutcomes(s, func(o *store.Outcome) { last = o.Counts })
		alterDeliveries(s, func(d *store.Delivery) { d.Counts = last })
	}},
	{"BackfillPublishesAgain", "Backfill/NewConsumer Backfill/SkipsTheUnfinished Backfill/Ordered Backfill/AtOnce Backfill/CompleteInTx", func(s *altered) {
		alterOperator(s).backfill = func(ctx context.Context, _ store.BackfillRequest) (store.BackfillResult, error) {
			_, err := s.Insert(ctx, store.InsertRequest{Messages: []store.Message{{ID: fmt.Sprint(time.Now()), Type: "shop.OrderPlaced"}}})
			return store.BackfillResult{Queued: 1, Looked: 1}, err
		}
	}},
}

// asking changes each request before the method gets it.
func asking[Request, Result any](method func(context.Context, Request) (Result, error), change func(*Request)) func(context.Context, Request) (Result, error) {
	return func(ctx context.Context, req Request) (Result, error) {
		change(&req)
		return method(ctx, req)
	}
}

// answering changes each result of the method.
func answering[Request, Result any](method func(context.Context, Request) (Result, error), change func(*Result)) func(context.Context, Request) (Result, error) {
	return func(ctx context.Context, req Request) (Result, error) {
		res, err := method(ctx, req)
		change(&res)
		return res, err
	}
}

func alterDeliveries(s *altered, change func(*store.Delivery)) {
	s.claim = answering(s.claim, func(res *store.ClaimResult) { res.Deliveries = changed(res.Deliveries, change) })
}

type readFunc func(context.Context, store.ReadRequest) (store.ReadResult, error)

func (f readFunc) Read(ctx context.Context, req store.ReadRequest) (store.ReadResult, error) {
	return f(ctx, req)
}

type alteredDebouncer struct {
	store.Debouncer
	change func(*store.Debounce)
}

func alterDebounces(s *altered, change func(*store.Debounce)) {
	s.caps.Debouncer = alteredDebouncer{s.caps.Debouncer, change}
}

func (a alteredDebouncer) SetDebounces(ctx context.Context, debounces map[string]store.Debounce) error {
	replaced := map[string]store.Debounce{}
	for name, d := range debounces {
		a.change(&d)
		replaced[name] = d
	}
	return a.Debouncer.SetDebounces(ctx, replaced)
}

// oneByOne keeps what it has completed when it meets a stale lease.
type oneByOne struct{ store.Transactions }

func (o oneByOne) CompleteAll(ctx context.Context, tx store.Tx, reqs []store.CompleteRequest) (bool, error) {
	w, err := o.Bind(tx)
	for _, req := range reqs {
		if ok, err2 := w.Complete(ctx, req); !ok {
			return false, errors.Join(err, err2)
		}
	}
	return true, err
}

type alteredHistory struct {
	store.History
	change func(*store.RecordRequest)
}

func alterRecords(s *altered, change func(*store.RecordRequest)) {
	s.caps.History = alteredHistory{s.caps.History, change}
}

func (h alteredHistory) Record(ctx context.Context, req store.RecordRequest) error {
	h.change(&req)
	return h.History.Record(ctx, req)
}

type alteredInspector struct {
	store.Inspector
	change func(*store.DeliveriesRequest)
}

func (in alteredInspector) Deliveries(ctx context.Context, req store.DeliveriesRequest) ([]store.OpenDelivery, error) {
	return asking(in.Inspector.Deliveries, in.change)(ctx, req)
}

// plainAdmin knows nothing of what Inspector adds to Admin.
type plainAdmin struct{ store.Admin }

func (a plainAdmin) Find(ctx context.Context, req store.FindRequest) ([]store.MessageStatus, error) {
	req.Before = 0
	return a.Admin.Find(ctx, req)
}

func (a plainAdmin) DeadLetters(ctx context.Context, req store.DeadLettersRequest) ([]store.DeadLetter, error) {
	req.Filter.Cause = ""
	return a.Admin.DeadLetters(ctx, req)
}

func (a plainAdmin) Consumers(ctx context.Context) ([]store.ConsumerStatus, error) {
	all, err := a.Admin.Consumers(ctx)
	return changed(all, func(c *store.ConsumerStatus) { c.Oldest, c.KeysHeld = c.OldestDue, 0 }), err
}

type unmarkedHolds struct{ store.Holds }

func (h unmarkedHolds) Check(ctx context.Context, req store.CheckRequest) (store.CheckResult, error) {
	return answering(h.Holds.Check, func(res *store.CheckResult) { res.Cancelled = nil })(ctx, req)
}

type alteredOperator struct {
	cancel, runNow func(context.Context, store.ActRequest) (store.ActResult, error)
	erase          func(context.Context, store.EraseRequest) (store.EraseResult, error)
	backfill       func(context.Context, store.BackfillRequest) (store.BackfillResult, error)
}

func alterOperator(s *altered) *alteredOperator {
	inner := s.caps.Operator
	o := &alteredOperator{inner.Cancel, inner.RunNow, inner.Erase, inner.Backfill}
	s.caps.Operator = o
	return o
}

func (o *alteredOperator) Cancel(ctx context.Context, req store.ActRequest) (store.ActResult, error) {
	return o.cancel(ctx, req)
}

func (o *alteredOperator) RunNow(ctx context.Context, req store.ActRequest) (store.ActResult, error) {
	return o.runNow(ctx, req)
}

func (o *alteredOperator) Erase(ctx context.Context, req store.EraseRequest) (store.EraseResult, error) {
	return o.erase(ctx, req)
}

func (o *alteredOperator) Backfill(ctx context.Context, req store.BackfillRequest) (store.BackfillResult, error) {
	return o.backfill(ctx, req)
}
