//go:build unix

package faults

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/store"
)

// durableCall is a call whose repeat finds its work already done. It has a schema
// of its own, so that it waits for no other call's locks.
type durableCall struct {
	name string
	// prepare runs while the standby is up, and returns the call.
	prepare func(t *testing.T, st *pgstore.Store) func(context.Context) error
	// done counts the rows that show the call's work. %[1]s is the schema.
	done string
}

func errorOf[T any](_ T, err error) error { return err }

func durableCalls() []durableCall {
	type call = func(context.Context) error
	message := store.Message{ID: "m", Type: "t", Payload: []byte("{}")}
	chosen := message
	chosen.Nonce = 1
	later := store.ScheduleRequest{Message: chosen, At: time.Now().Add(time.Hour)}
	const (
		stored   = `SELECT count(*) FROM %[1]s.messages WHERE id = 'm'`
		inStates = `SELECT count(*) FROM %[1]s.overview WHERE state = `
	)
	inserting := func(m store.Message) func(*testing.T, *pgstore.Store) call {
		return func(_ *testing.T, st *pgstore.Store) call {
			return func(ctx context.Context) error {
				return errorOf(st.Insert(ctx, store.InsertRequest{Messages: []store.Message{m}}))
			}
		}
	}
	publishing := func(opts ...msgflux.PublishOption) func(*testing.T, *pgstore.Store) call {
		return func(t *testing.T, st *pgstore.Store) call {
			bus, err := msgflux.New(msgflux.WithStore(st), msgflux.WithLogger(slog.New(slog.DiscardHandler)))
			check(t, err)
			check(t, bus.Start(t.Context()))
			t.Cleanup(func() { _ = bus.Shutdown(deadlineIn(t, 0)) })
			return func(ctx context.Context) error { return bus.Publish(ctx, confirmable{}, opts...) }
		}
	}
	bury := func(t *testing.T, st *pgstore.Store) []store.DeliveryRef {
		check(t, inserting(message)(t, st)(t.Context()))
		want := store.Want{Consumer: "c", Types: []string{"t"}, Limit: 1, MaxBytes: 1 << 20}
		res, err := st.Claim(t.Context(), store.ClaimRequest{Token: 1, Duration: time.Hour, Wants: []store.Want{want}})
		check(t, err)
		lease := res.Deliveries[0].Lease
		check(t, errorOf(st.Settle(t.Context(), store.SettleRequest{Outcomes: []store.Outcome{{Lease: lease, Action: store.Bury}}})))
		return []store.DeliveryRef{{Seq: lease.Seq, Consumer: "c"}}
	}
	return []durableCall{
		{"Insert", inserting(message), stored},
		{"Insert with a chosen id", inserting(chosen), stored},
		{"Publish with an id", publishing(msgflux.WithID("m")), stored},
		{"Schedule", func(_ *testing.T, st *pgstore.Store) call {
			return func(ctx context.Context) error { return errorOf(st.Capabilities().Scheduler.Schedule(ctx, later)) }
		}, stored},
		{"Cancel", func(t *testing.T, st *pgstore.Store) call {
			check(t, errorOf(st.Capabilities().Scheduler.Schedule(t.Context(), later)))
			return func(ctx context.Context) error { return errorOf(st.Capabilities().Scheduler.Cancel(ctx, "m")) }
		}, inStates + `'cancelled'`},
		{"Subscribe", func(_ *testing.T, st *pgstore.Store) call {
			req := store.SubscribeRequest{Add: []store.Subscription{{Consumer: "c", Type: "new"}}}
			return func(ctx context.Context) error { return errorOf(st.Subscribe(ctx, req)) }
		}, `SELECT count(*) FROM %[1]s.subscriptions WHERE type = 'new'`},
		{"SetOrders", func(_ *testing.T, st *pgstore.Store) call {
			return func(ctx context.Context) error {
				return st.Capabilities().Keys.SetOrders(ctx, map[string]store.Order{"c": store.Ordered})
			}
		}, `SELECT count(*) FROM %[1]s.consumers WHERE key_order = 1`},
		{"Declare", func(t *testing.T, st *pgstore.Store) call {
			fleet := st.Capabilities().Fleet
			if fleet == nil {
				t.Fatal("the store has no Fleet")
			}
			req := store.DeclareRequest{Process: "p", Asks: map[string]store.Terms{"c": {Order: store.Ordered}}, Duration: time.Hour}
			return func(ctx context.Context) error { return errorOf(fleet.Declare(ctx, req)) }
		}, `SELECT count(*) FROM %[1]s.consumers WHERE key_order = 1`},
		{"Define", func(_ *testing.T, st *pgstore.Store) call {
			return func(ctx context.Context) error {
				return errorOf(st.Capabilities().Periodic.Define(ctx, store.DefineRequest{Name: "n", Spec: "s"}))
			}
		}, `SELECT count(*) FROM %[1]s.periodic`},
		{"Fire", func(t *testing.T, st *pgstore.Store) call {
			state, err := st.Capabilities().Periodic.Define(t.Context(), store.DefineRequest{Name: "n", Spec: "s"})
			check(t, err)
			req := store.FireRequest{Name: "n", Due: state.Mark.Add(time.Microsecond), Message: message}
			return func(ctx context.Context) error { return errorOf(st.Capabilities().Periodic.Fire(ctx, req)) }
		}, stored},
		{"SetPaused", func(_ *testing.T, st *pgstore.Store) call {
			return func(ctx context.Context) error { return errorOf(st.Capabilities().Admin.SetPaused(ctx, "c", true)) }
		}, `SELECT count(*) FROM %[1]s.consumers WHERE paused`},
		{"Unsubscribe", func(_ *testing.T, st *pgstore.Store) call {
			return func(ctx context.Context) error {
				return errorOf(st.Capabilities().Admin.Unsubscribe(ctx, store.UnsubscribeRequest{Consumer: "c"}))
			}
		}, `SELECT (count(*) = 0)::int FROM %[1]s.subscriptions`},
		{"Replay", func(t *testing.T, st *pgstore.Store) call {
			refs := bury(t, st)
			return func(ctx context.Context) error { return errorOf(st.Capabilities().Admin.Replay(ctx, refs)) }
		}, inStates + `'pending'`},
		{"Discard", func(t *testing.T, st *pgstore.Store) call {
			refs := bury(t, st)
			return func(ctx context.Context) error { return errorOf(st.Capabilities().Admin.Discard(ctx, refs)) }
		}, inStates + `'discarded'`},
	}
}

type confirmable struct{}

func (confirmable) MessageType() string { return "t" }

// A call that times out while the standby is down has still committed on the
// primary. Its repeat finds that work, and must not vouch for it.
func TestNothingIsConfirmedThatTheStandbyLacks(t *testing.T) {
	t.Parallel()
	primary := pgtest.Cluster(t, "fsync=off", "max_connections=300")
	standby, err := primary.Standby(t.Context())
	check(t, err)
	t.Cleanup(func() { check(t, standby.Close()) })

	cases := durableCalls()
	schemaOf := func(i int) string { return fmt.Sprint("case", i) }
	calls := make([]func(context.Context) error, len(cases))
	for i, c := range cases {
		st := openPgstore(t, location{URL: primary.URL()}, pgstore.WithSchema(schemaOf(i)))
		check(t, errorOf(st.Subscribe(t.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: "c", Type: "t"}}})))
		calls[i] = c.prepare(t, st)
	}
	isDone := func(url string) func(i int) bool {
		pool, err := pgxpool.New(t.Context(), url)
		check(t, err)
		t.Cleanup(pool.Close)
		return func(i int) bool {
			var n int
			return pool.QueryRow(t.Context(), fmt.Sprintf(cases[i].done, schemaOf(i))).Scan(&n) == nil && n == 1
		}
	}

	check(t, standby.Crash(t.Context()))
	var callers sync.WaitGroup
	for i, c := range cases {
		callers.Go(func() {
			// A call of several transactions may get one further with each try.
			for range 4 {
				if calls[i](deadlineIn(t, 1500*time.Millisecond)) == nil {
					t.Errorf("%s returned nil with the standby down", c.name)
					return
				}
			}
		})
	}
	callers.Wait()
	if !isDone(primary.URL())(0) {
		t.Errorf("%s never committed on the primary, so no repeat found its work done", cases[0].name)
	}

	check(t, standby.Restart(t.Context()))
	for i, c := range cases {
		if err := calls[i](deadlineIn(t, time.Minute)); err != nil {
			t.Errorf("%s with the standby back: %v", c.name, err)
		}
	}
	check(t, primary.Crash(t.Context()))
	check(t, standby.Promote(t.Context()))
	afterFailover := isDone(standby.URL())
	for i, c := range cases {
		if !afterFailover(i) {
			t.Errorf("%s was confirmed, and is gone after the failover", c.name)
		}
	}
}
