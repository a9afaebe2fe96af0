package sqlitestore_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sync/errgroup"

	"github.com/msgflux-go/msgflux/store"
)

// batch makes n messages with ids as the bus makes them.
func batch(n int, key func(i int) string) store.InsertRequest {
	ids := make([]string, n)
	for i := range ids {
		ids[i] = uuid.Must(uuid.NewV7()).String()
	}
	req := messages(ids...)
	for i := range req.Messages {
		req.Messages[i].Key = key(i)
	}
	return req
}

func noKey(int) string { return "" }

func fill(b *testing.B, st store.Store, n int, key func(int) string) {
	b.Helper()
	_, err := st.Insert(b.Context(), batch(n, key))
	check(b, err)
}

func reportRate(b *testing.B, perLoop int) {
	b.ReportMetric(float64(b.N*perLoop)/b.Elapsed().Seconds(), "msg/s")
}

func BenchmarkInsertLeasedAndSettle(b *testing.B) {
	for _, size := range []int{1, 64} {
		b.Run(fmt.Sprint("batch=", size), func(b *testing.B) {
			st := newStore(b)
			offer := store.Offer{Consumer: consumer}
			for i := range size {
				offer.Messages = append(offer.Messages, i)
			}
			held := make([]store.Delivery, size)
			for b.Loop() {
				token := tokens.Add(1)
				res, err := st.Capabilities().Leaser.InsertLeased(b.Context(), store.LeasedInsertRequest{
					InsertRequest: batch(size, noKey), Token: token, Duration: time.Hour, Offers: []store.Offer{offer},
				})
				check(b, err)
				for i, p := range res.Placements {
					held[i].Lease = store.Lease{Consumer: consumer, Seq: p.Seq, Token: token}
				}
				settle(b, st, store.Complete, 1, held)
			}
			reportRate(b, size)
		})
	}
}

func BenchmarkInsertClaimAndSettle(b *testing.B) {
	const size = 64
	for _, tc := range []struct {
		name    string
		order   store.Order
		blocked int
	}{{"unordered", store.Unordered, 0}, {"ordered", store.Ordered, 0}, {"ordered beside 100000 blocked", store.Ordered, 100_000}} {
		b.Run(tc.name, func(b *testing.B) {
			st := newStore(b)
			check(b, st.Capabilities().Keys.SetOrders(b.Context(), map[string]store.Order{consumer: tc.order}))
			if tc.blocked > 0 {
				fill(b, st, tc.blocked+1, func(int) string { return "stuck" })
				settle(b, st, store.Bury, 1, claim(b, st, 1))
			}
			n := 0
			for b.Loop() {
				fill(b, st, size, func(int) string { n++; return fmt.Sprint("key ", n%1000) })
				settle(b, st, store.Complete, 1, claim(b, st, size))
			}
			reportRate(b, size)
		})
	}
}

func BenchmarkInsertIn64Transactions(b *testing.B) {
	st := newStore(b)
	var left atomic.Int64
	left.Store(int64(b.N))
	b.ResetTimer()
	var publishers errgroup.Group
	for range 64 {
		publishers.Go(func() (err error) {
			for err == nil && left.Add(-1) >= 0 {
				err = insertInTx(b.Context(), st, batch(1, noKey))
			}
			return err
		})
	}
	check(b, publishers.Wait())
	reportRate(b, 1)
}

// BenchmarkWakeAnotherStore times a commit in one store to its claim in another.
func BenchmarkWakeAnotherStore(b *testing.B) {
	st := newStore(b)
	other, woken := sibling(b, st), make(chan struct{}, 1)
	go other.Capabilities().Wakeups.Listen(b.Context(), func([]string) { woken <- struct{}{} }) //nolint:errcheck // it ends with the benchmark
	<-woken
	for b.Loop() {
		fill(b, st, 1, noKey)
		check(b, st.Capabilities().Wakeups.Notify(b.Context(), []string{consumer}))
		<-woken
		settle(b, other, store.Complete, 1, claim(b, other, 1))
	}
}

// BenchmarkReads reads a store with a million waiting and a million dead messages. It does so
// before the dead have causes, as just after an upgrade, and again when they have.
func BenchmarkReads(b *testing.B) {
	st := newStore(b)
	fillAged(b, st, 1_000_000)
	caps := st.Capabilities()
	readDead := func(b *testing.B) {
		for _, tc := range []struct {
			name string
			store.DeadFilter
		}{
			{"all", store.DeadFilter{}},
			{"rare cause", store.DeadFilter{Cause: "declined"}},
			{"no text", store.DeadFilter{ErrorContains: "refused"}},
			{"common text", store.DeadFilter{ErrorContains: "timeout"}},
			{"latest tenth", store.DeadFilter{Since: time.UnixMicro(900_001)}},
		} {
			benchRead(b, "DeadLetters of "+tc.name, caps.Admin.DeadLetters, store.DeadLettersRequest{Filter: tc.DeadFilter, Limit: 100})
			benchRead(b, "DeadGroups of "+tc.name, caps.Admin.DeadGroups, store.DeadGroupsRequest{Filter: tc.DeadFilter, Limit: 100})
			benchRead(b, "CountDead of "+tc.name, caps.Inspector.CountDead, tc.DeadFilter)
		}
	}
	b.Run("without causes", readDead)
	giveCauses(b, st)
	b.Run("with causes", readDead)
	for _, state := range []store.State{"", store.Pending, store.Failed, store.Blocked} {
		benchRead(b, "Deliveries "+string(state), caps.Inspector.Deliveries, store.DeliveriesRequest{Consumer: consumer, State: state, Limit: 100})
	}
	benchRead(b, "Deliveries of a key", caps.Inspector.Deliveries, store.DeliveriesRequest{Key: "0007", State: store.Failed, Limit: 100})
	benchRead(b, "Find", caps.Admin.Find, store.FindRequest{Key: "0007", Limit: 100})
	benchRead(b, "Tenants", caps.Inspector.Tenants, store.TenantsRequest{Consumer: consumer, Limit: 100})
	benchRead(b, "Consumers", func(ctx context.Context, _ any) (any, error) { return caps.Admin.Consumers(ctx) }, nil)
	benchRead(b, "Record", func(ctx context.Context, req store.RecordRequest) (any, error) {
		execute(b, st, `DELETE FROM msgflux_watermarks WHERE name = 'backlog'`)
		return nil, caps.History.Record(ctx, req)
	}, store.RecordRequest{})
}

func benchRead[Request, Result any](b *testing.B, name string, call func(context.Context, Request) (Result, error), req Request) {
	b.Run(name, func(b *testing.B) {
		for b.Loop() {
			must(b, call, req)
		}
	})
}

// BenchmarkClear empties a backlog of b.N messages, by completing them or because they have expired.
func BenchmarkClear(b *testing.B) {
	for _, ttl := range []time.Duration{0, time.Microsecond} {
		b.Run(fmt.Sprint("ttl=", ttl), func(b *testing.B) {
			st := newStore(b)
			for left := b.N; left > 0; left -= 10_000 {
				must(b, st.Insert, withTTL(batch(min(left, 10_000), noKey), ttl))
			}
			b.ResetTimer()
			drainAll(b, st)
			reportRate(b, 1)
		})
	}
}

// BenchmarkDrain claims and completes a backlog, 64 at a time.
func BenchmarkDrain(b *testing.B) {
	const size = 64
	for _, tc := range []struct {
		name, sharer string
		share        store.Share
		tenants      int
	}{
		{"plain", consumer, store.Share{}, 0},
		{"plain beside a fair consumer", "another", fair, 0},
		{"limited", consumer, store.Share{Consumer: ampleLimit}, 0},
		{"fair with 10 tenants", consumer, fair, 10},
		{"fair with 10000 tenants", consumer, fair, 10_000},
	} {
		b.Run(tc.name, func(b *testing.B) {
			st, tenant := newStore(b), only("")
			if tc.tenants > 0 {
				tenant = func(i int) string { return numbered(i % tc.tenants) }
			}
			setShare(b, st, tc.sharer, tc.share)
			publishFor(b, st, b.N*size, tenant)
			b.ResetTimer()
			for range b.N {
				settle(b, st, store.Complete, 1, claim(b, st, size))
			}
			reportRate(b, size)
		})
	}
}

// BenchmarkNewTenant times one message from its insert to its completion, beside a
// tenant that has a million waiting and one running.
func BenchmarkNewTenant(b *testing.B) {
	for _, backlog := range []int{10_000, 1_000_000} {
		b.Run(fmt.Sprint("backlog=", backlog), func(b *testing.B) {
			st := newStore(b)
			setShare(b, st, consumer, fair)
			for range backlog / 10_000 {
				publishFor(b, st, 10_000, only("large"))
			}
			claim(b, st, 1)
			for b.Loop() {
				publishFor(b, st, 1, only("small"))
				got := claim(b, st, 1)
				if settle(b, st, store.Complete, 1, got); got[0].Message.Tenant != "small" {
					b.Fatal("the new message was not in the next claim")
				}
			}
		})
	}
}

// BenchmarkUnservedTenants times the same beside tenants that cannot be served: so many
// of each kind that addTenantBallast makes.
func BenchmarkUnservedTenants(b *testing.B) {
	for _, tenants := range []int{100, 100_000} {
		b.Run(fmt.Sprint("tenants=", tenants), func(b *testing.B) {
			st := newStore(b)
			prepareTenantBallast(b, st)
			addTenantBallast(b, st, 0, tenants)
			for b.Loop() {
				req := batch(1, noKey)
				req.Messages[0].Type = hooks
				_, err := st.Insert(b.Context(), req)
				check(b, err)
				settle(b, st, store.Complete, 1, ask(b, st, hooks, 10, hooks).Deliveries)
			}
		})
	}
}
