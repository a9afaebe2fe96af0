package postgres_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/internal/starve"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/store"
)

// noPolling makes a test fail unless a wake-up does the work.
var noPolling = msgflux.WithPollInterval(time.Hour)

func TestPublishOnlyProcessFeedsAnotherInOneTrace(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	provider := sdktrace.NewTracerProvider()
	publisher := start(t, open(t, url), nil, msgflux.WithTracerProvider(provider))
	if err := publisher.Publish(t.Context(), order{}); !errors.Is(err, msgflux.ErrNoConsumers) {
		t.Fatalf("before anybody subscribes: %v", err)
	}

	traces := make(chan trace.TraceID, 10)
	// The publisher's cached routes must give way to each new consumer at once.
	for n := 1; n <= 2; n++ {
		start(t, open(t, url), func(bus *msgflux.Bus) {
			check(t, msgflux.Register(bus, fmt.Sprint("c", n), msgflux.AtLeastOnce, func(ctx context.Context, _ order) error {
				traces <- trace.SpanContextFromContext(ctx).TraceID()
				return nil
			}))
		}, noPolling, msgflux.WithTracerProvider(sdktrace.NewTracerProvider()))

		ctx, request := provider.Tracer("test").Start(t.Context(), "request")
		check(t, publisher.Publish(ctx, order{}))
		request.End()
		for range n {
			if got, want := receive(t, traces), request.SpanContext().TraceID(); got != want {
				t.Fatalf("handled in trace %v, published in %v", got, want)
			}
		}
	}
}

func TestPollingWorksAloneInEachExecMode(t *testing.T) {
	t.Parallel()
	base := pgtest.URL(t)
	for _, mode := range []string{"cache_statement", "cache_describe", "exec", "simple_protocol"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			url, opts := withParam(t, base, "default_query_exec_mode", mode), []pgstore.Option{pgstore.WithSchema(mode), pgstore.WithoutNotify()}
			got := newInbox()
			start(t, open(t, url, opts...), got.register(t, "c", msgflux.AtLeastOnce, msgflux.Ordered()), msgflux.WithPollInterval(20*time.Millisecond))
			bus := start(t, open(t, url, opts...), nil, msgflux.WithCompression(0))
			check(t, bus.Publish(t.Context(), order{1}, msgflux.WithID(`'"\{},NULL`), msgflux.WithKey("NULL")))
			check(t, msgflux.PublishBatch(t.Context(), bus, []order{{2}, {3}}))
			must(bus.Schedule(t.Context(), order{4}, time.Now()))
			got.expect(t, 1, 2, 3, 4)
		})
	}
}

func TestScheduleSurvivesARestart(t *testing.T) {
	t.Parallel()
	url, got := pgtest.URL(t), newInbox()
	first := open(t, url)
	stop(t, start(t, first, got.register(t, "c", msgflux.AtLeastOnce)))
	bus, due := start(t, first, nil), time.Now().Add(time.Second)
	must(bus.Schedule(t.Context(), order{1}, due))
	stop(t, bus)
	check(t, first.Close())

	start(t, open(t, url), got.register(t, "c", msgflux.AtLeastOnce))
	got.expect(t, 1)
	if early := time.Until(due); early > 0 {
		t.Fatalf("delivered %v early", early)
	}
}

func TestCancelRacingPromotion(t *testing.T) {
	t.Parallel()
	url, got := pgtest.URL(t), newInbox()
	var buses [2]*msgflux.Bus
	for i := range buses {
		buses[i] = start(t, open(t, url), got.register(t, "c", msgflux.AtLeastOnce), msgflux.WithPromotionInterval(time.Millisecond))
	}
	var mu sync.Mutex
	var survivors []int
	// race schedules order n this far ahead, and cancels it on the other bus after the pause.
	race := func(n, bus int, lead, pause time.Duration) (cancelled bool) {
		id := must(buses[bus].Schedule(t.Context(), order{n}, time.Now().Add(lead)))
		time.Sleep(pause)
		if must(buses[1-bus].CancelScheduled(t.Context(), id)) {
			return true
		}
		mu.Lock()
		defer mu.Unlock()
		survivors = append(survivors, n)
		return false
	}
	var wg sync.WaitGroup
	const workers, each = 8, 40
	for w := range workers {
		wg.Go(func() {
			// Each worker moves its due time towards where the race is even.
			lead := time.Millisecond
			for n := w * each; n < (w+1)*each; n++ {
				if race(n, w%2, lead, 0) {
					lead /= 2
					time.Sleep(time.Millisecond)
					continue
				}
				lead = 2*lead + time.Millisecond
			}
		})
	}
	wg.Wait()
	// Each side must win. One that has not gets an ever longer head start.
	races := workers * each
	for head := time.Millisecond; len(survivors) == 0 || len(survivors) == races; head *= 2 {
		switch {
		case head > patience:
			t.Fatalf("promotion won %d of %d races, want each side to win", len(survivors), races)
		case len(survivors) == 0:
			race(races, 0, 0, head)
		default:
			race(races, 0, head, 0)
		}
		races++
	}
	t.Logf("promotion won %d of %d races", len(survivors), races)
	got.expect(t, survivors...)
	if n := count(t, newPool(t, url, 1), `SELECT count(*) FROM msgflux.overview WHERE state <> 'cancelled'`); n != len(survivors) {
		t.Fatalf("%d messages are not cancelled, but %d cancellations failed", n, len(survivors))
	}
}

func TestPoolHeldByHandlersForThreeLeases(t *testing.T) {
	t.Parallel()
	starve.Retry(t, func(t testing.TB) {
		lease := starve.Lease(t, 2*time.Second)
		url := pgtest.URL(t)
		pool, holding, done := newPool(t, url, 2), make(chan struct{}, 100), make(chan error, 100)
		bus := start(t, borrow(t, pool), func(bus *msgflux.Bus) {
			check(t, msgflux.Register(bus, "c", msgflux.AtLeastOnce, func(ctx context.Context, _ order) error {
				conn := must(pool.Acquire(ctx))
				defer conn.Release()
				holding <- struct{}{}
				_, err := conn.Exec(ctx, `SELECT pg_sleep($1)`, 3*lease.Seconds())
				done <- err
				return err
			}))
		}, msgflux.WithLease(lease))
		check(t, msgflux.PublishBatch(t.Context(), bus, []order{{1}, {2}}))
		receive(t, holding)
		receive(t, holding)
		rival := newInbox()
		start(t, open(t, url), rival.register(t, "c", msgflux.AtLeastOnce), msgflux.WithPollInterval(50*time.Millisecond))
		check(t, errors.Join(receive(t, done), receive(t, done)))
		if len(rival) > 0 {
			t.Fatal("another process took over a lease that should have been renewed")
		}
	})
}

func TestClaimWaitsForABusyPoolOnlyOnce(t *testing.T) {
	t.Parallel()
	pool := newPool(t, pgtest.URL(t), 1)
	st := borrow(t, pool)
	must(st.Subscribe(t.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: "c", Type: "t"}}}))
	insertOne(t, st, "a")
	before := pool.Stat().AcquireCount()
	if got, turns := len(claim(t, st, 1)), pool.Stat().AcquireCount()-before; got != 1 || turns != 1 {
		t.Fatalf("claimed %d in %d turns at the pool, want 1 in 1", got, turns)
	}
}

func TestOneIDFromManyProcessesIsDeliveredOnce(t *testing.T) {
	t.Parallel()
	url, got := pgtest.URL(t), newInbox()
	const ids = 100
	var wg sync.WaitGroup
	var buses []*msgflux.Bus
	for range 3 {
		buses = append(buses, start(t, open(t, url), got.register(t, "c", msgflux.AtLeastOnce)))
	}
	all := make([]int, ids)
	for n := range all {
		all[n] = n
		for _, bus := range buses {
			wg.Go(func() {
				if err := bus.Publish(t.Context(), order{n}, msgflux.WithID(strconv.Itoa(n))); err != nil {
					t.Error(err)
				}
			})
		}
	}
	wg.Wait()
	got.expect(t, all...)
	if n := count(t, newPool(t, url, 1), `SELECT count(*) FROM msgflux.overview`); n != ids {
		t.Fatalf("%d deliveries for %d ids", n, ids)
	}
}

func insertOne(t testing.TB, st store.Store, id string) {
	t.Helper()
	must(st.Insert(t.Context(), store.InsertRequest{Messages: []store.Message{{ID: id, Type: "t"}}}))
}

var tokens atomic.Int64

func claim(t testing.TB, st store.Store, limit int) []store.Delivery {
	t.Helper()
	want := store.Want{Consumer: "c", Types: []string{"t"}, Limit: limit, MaxBytes: 1 << 20}
	return must(st.Claim(t.Context(), store.ClaimRequest{Token: tokens.Add(1), Duration: time.Hour, Wants: []store.Want{want}})).Deliveries
}

// With statistics like these, a LIMIT under SKIP LOCKED can be run more than once.
func TestClaimKeepsItsLimitOnATableAnalysedWhenTiny(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	st := open(t, url)
	must(st.Subscribe(t.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: "c", Type: "t"}}}))
	insertOne(t, st, "0")
	must(newPool(t, url, 1).Exec(t.Context(), `ANALYZE`))
	for n := 1; n < 10; n++ {
		insertOne(t, st, strconv.Itoa(n))
	}
	if first, rest := len(claim(t, st, 2)), len(claim(t, st, 100)); first != 2 || rest != 8 {
		t.Fatalf("claimed %d and then %d, want 2 and 8", first, rest)
	}
}

// Plans that were cached while the tables were empty must not read them whole
// once they are full. The server's own counters show how much was read.
func TestWorkDoesNotGrowWithTheBacklog(t *testing.T) {
	t.Parallel()
	url := withParam(t, pgtest.URL(t), "pool_max_conns", "1")
	st, db := open(t, url), newPool(t, url, 1)
	must(db.Exec(t.Context(), `ALTER TABLE msgflux.deliveries SET (autovacuum_enabled = off); ALTER TABLE msgflux.messages SET (autovacuum_enabled = off)`))
	must(db.Exec(t.Context(), `VACUUM ANALYZE`))
	caps := st.Capabilities()
	check(t, caps.Keys.SetOrders(t.Context(), map[string]store.Order{"c": store.Ordered}))
	must(st.Subscribe(t.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: "c", Type: "t"}}}))
	round := func(n int) {
		must(st.Insert(t.Context(), store.InsertRequest{Messages: []store.Message{{ID: fmt.Sprint("free", n), Type: "t", Key: "free"}}}))
		for _, action := range []store.Action{store.Release, store.Fail, store.Complete} {
			var got []store.Delivery
			eventually(t, "the free key's message is claimed", func() bool { got = claim(t, st, 1); return len(got) == 1 })
			must(st.Renew(t.Context(), store.RenewRequest{Leases: []store.Lease{got[0].Lease}, Duration: time.Hour}))
			must(st.Settle(t.Context(), store.SettleRequest{Outcomes: []store.Outcome{{Lease: got[0].Lease, Action: action}}}))
		}
		must(caps.Scheduler.Promote(t.Context(), store.PromoteRequest{Limit: 10}))
	}
	round(0)

	const blocked, rounds = 10_000, 30
	backlog := make([]store.Message, blocked)
	for i := range backlog {
		backlog[i] = store.Message{ID: strconv.Itoa(i), Type: "t", Key: "blocked"}
	}
	must(st.Insert(t.Context(), store.InsertRequest{Messages: backlog}))
	claim(t, st, 1)
	for n := 1; n <= rounds; n++ {
		round(n)
	}
	check(t, st.Close()) // a session reports its counts when it ends

	var read int
	eventually(t, "the counts are reported", func() bool {
		if count(t, db, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'`) > 1 {
			return false
		}
		read = count(t, db, `SELECT (SELECT sum(seq_tup_read) FROM pg_stat_user_tables) + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)`)
		return read >= blocked
	})
	// Lining the backlog up reads it a few times, more while other tests' transactions
	// keep dead rows alive. One scan in each round would read it 30 times.
	if read > 20*blocked {
		t.Fatalf("%d rows were read for %d rounds beside %d blocked messages", read, rounds, blocked)
	}
}
