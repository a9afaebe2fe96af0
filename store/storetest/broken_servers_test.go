package storetest_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/msgflux-go/msgflux/store"
	"github.com/msgflux-go/msgflux/store/storetest"
)

var brokenLocks = []brokenStore{
	{"ScheduleLocksAGap", "Isolation/AfterSchedule Isolation/AfterReschedule", func(s *altered) {
		lockGaps(s, func(w *gapWriter) { w.inSchedule = true })
	}},
	{"InsertLocksAGap", "Isolation/AfterInsert Isolation/AfterDuplicate", func(s *altered) {
		lockGaps(s, func(w *gapWriter) { w.inInsert = true })
	}},
	{"PublishWaitsForTheCommit", "Isolation/AfterSchedule", func(s *altered) {
		lockGaps(s, func(w *gapWriter) { w.inSchedule = true })
		s.insert = waitingOnError(s.insert)
	}},
	{"GapsDeadlock", "Isolation/TwoAtOnce", func(s *altered) {
		lockGaps(s, func(w *gapWriter) { w.inSchedule, w.inInsert = true, true })
	}},
	{"AlwaysDeadlocks", "Transactions/SameIDAfterRollback", func(s *altered) { loseDeadlocks(s, 1000) }},
}

var errDeadlock = errors.New("deadlock found when trying to get lock")

// gapWriter locks all ids until its transaction ends. Others that write meanwhile get an error.
type gapWriter struct {
	store.TxWriter
	holder               *atomic.Pointer[gapWriter]
	inSchedule, inInsert bool
}

// lockGaps is for cases that end with the first writer that meets the lock, since it is never given back.
func lockGaps(s *altered, where func(*gapWriter)) {
	var holder atomic.Pointer[gapWriter]
	s.caps.Transactions = alteredTransactions{s.caps.Transactions, func(inner store.TxWriter) store.TxWriter {
		w := &gapWriter{TxWriter: inner, holder: &holder}
		where(w)
		return w
	}}
	s.insert = func(ctx context.Context, req store.InsertRequest) (store.InsertResult, error) {
		if holder.Load() != nil {
			return store.InsertResult{}, errors.New("lock wait timeout exceeded")
		}
		return s.Store.Insert(ctx, req)
	}
}

func (w *gapWriter) lock(wanted bool) error {
	if wanted && !w.holder.CompareAndSwap(nil, w) && w.holder.Load() != w {
		return errDeadlock
	}
	return nil
}

func (w *gapWriter) Schedule(ctx context.Context, req store.ScheduleRequest) (store.Placement, error) {
	pl, err := w.TxWriter.Schedule(ctx, req)
	return pl, errors.Join(err, w.lock(w.inSchedule))
}

func (w *gapWriter) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, store.Receipt, error) {
	res, receipt, err := w.TxWriter.Insert(ctx, req)
	return res, receipt, errors.Join(err, w.lock(w.inInsert))
}

// waitingOnError blocks, where the method would fail, until the context ends.
func waitingOnError[Request, Result any](method func(context.Context, Request) (Result, error)) func(context.Context, Request) (Result, error) {
	return func(ctx context.Context, req Request) (Result, error) {
		res, err := method(ctx, req)
		if err != nil {
			<-ctx.Done()
		}
		return res, err
	}
}

// loseDeadlocks fails the first inserts of the id "m".
func loseDeadlocks(s *altered, n int64) {
	var tries atomic.Int64
	s.insert = func(ctx context.Context, req store.InsertRequest) (store.InsertResult, error) {
		if req.Messages[0].ID == "m" && tries.Add(1) <= n {
			return store.InsertResult{}, errDeadlock
		}
		return s.Store.Insert(ctx, req)
	}
}

// The contract has a store return a deadlock, and the caller repeat the call.
func TestADeadlockIsRepeated(t *testing.T) {
	t.Parallel()
	runGroups(t, `/SameIDAfterRollback$`, harness(func(s *altered) { loseDeadlocks(s, 2) }))
}

func TestNoDeadlocksIsStrict(t *testing.T) {
	h := harness(func(s *altered) { loseDeadlocks(s, 1) })
	h.NoDeadlocks = true
	mustFail(t, h, "Transactions/SameIDAfterRollback", "Store.Insert returned an error: deadlock")
}

func TestAFailureNamesTheMethod(t *testing.T) {
	h := harness(func(s *altered) { s.caps.Admin = failingReplay{s.caps.Admin} })
	mustFail(t, h, "DeadLetters/Replay", "Admin.Replay returned an error: deadlock")
}

type failingReplay struct{ store.Admin }

func (failingReplay) Replay(context.Context, []store.DeliveryRef) (int, error) { return 0, errDeadlock }

// withServer has Another return the store as change leaves it. memstore reads time.Now in the
// goroutine that calls it, so each method uses its process's clock unless it is made remote.
func withServer(change func(*altered, *server)) storetest.Harness {
	h := harness(func(*altered) {})
	h.ServerClock = true
	newStore := h.New
	var servers sync.Map
	h.New = func(t *testing.T) store.Store {
		s := newStore(t)
		servers.Store(s, startServer(t))
		return s
	}
	h.Another = func(_ *testing.T, s store.Store) store.Store {
		another := *s.(*altered)
		srv, _ := servers.Load(s)
		change(&another, srv.(*server))
		return &another
	}
	return h
}

// server runs calls, one at a time, in a goroutine that has the true time.
type server struct{ calls, done chan func() }

func startServer(t *testing.T) *server {
	srv := &server{make(chan func()), make(chan func())}
	go func() {
		for fn := range srv.calls {
			fn()
			srv.done <- fn
		}
	}()
	t.Cleanup(func() { close(srv.calls) })
	return srv
}

func remote[Request, Result any](srv *server, method func(context.Context, Request) (Result, error)) func(context.Context, Request) (Result, error) {
	return func(_ context.Context, req Request) (res Result, err error) {
		srv.calls <- func() { res, err = method(context.Background(), req) }
		<-srv.done
		return res, err
	}
}

func allRemote(s *altered, srv *server) {
	s.insert, s.claim, s.renew = remote(srv, s.insert), remote(srv, s.claim), remote(srv, s.renew)
	s.settle, s.purge = remote(srv, s.settle), remote(srv, s.purge)
}

func TestTheServersClockPasses(t *testing.T) {
	t.Parallel()
	runGroups(t, `/Clock/(Insert|Claim|RenewAndSettle|Purge|Rates|Expiry)(Behind|Ahead)$`, withServer(allRemote))
}

func TestTheProcessesClockFails(t *testing.T) {
	t.Parallel()
	for name, local := range map[string]struct {
		failsIn string
		alter   func(*altered)
	}{
		"Insert": {"Clock/InsertBehind Clock/InsertAhead Clock/ExpiryBehind", func(s *altered) { s.insert = s.Store.Insert }},
		"Claim":  {"Clock/ClaimBehind Clock/ClaimAhead Clock/RatesAhead Clock/ExpiryAhead", func(s *altered) { s.claim = s.Store.Claim }},
		"Renew":  {"Clock/RenewAndSettleBehind Clock/RenewAndSettleAhead", func(s *altered) { s.renew = s.Store.Renew }},
		"Settle": {"Clock/RenewAndSettleBehind Clock/RenewAndSettleAhead", func(s *altered) { s.settle = s.Store.Settle }},
		"Purge":  {"Clock/PurgeBehind Clock/PurgeAhead", func(s *altered) { s.purge = s.Store.Purge }},
		"Capabilities": {"Clock/SchedulerBehind Clock/SchedulerAhead Clock/InsertLeasedBehind Clock/PeriodicAhead Clock/HoldsBehind " +
			"Clock/AdminAhead Clock/HistoryBehind", func(*altered) {}},
	} {
		t.Run(name, func(t *testing.T) {
			mustFail(t, withServer(func(s *altered, srv *server) {
				allRemote(s, srv)
				local.alter(s)
			}), local.failsIn, "")
		})
	}
}
