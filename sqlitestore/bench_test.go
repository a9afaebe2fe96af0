package sqlitestore_test

import (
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

// BenchmarkAdmin reads a store with a million waiting and 100,000 dead messages,
// each of which died of an error of its own.
func BenchmarkAdmin(b *testing.B) {
	st := newStore(b)
	for range 110 {
		fill(b, st, 10_000, func(i int) string { return fmt.Sprint("key ", i/1000) })
	}
	for range 10 {
		settle(b, st, store.Bury, 1, claim(b, st, 10_000))
	}
	ctx, admin := b.Context(), st.Capabilities().Admin
	rows := func(name string, want int, read func() (int, error)) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if got, err := read(); err != nil || got != want {
					b.Fatalf("got %d, %v; want %d", got, err, want)
				}
			}
		})
	}
	rows("consumers", 1, func() (int, error) { return count(admin.Consumers(ctx)) })
	rows("find by key", 100, func() (int, error) { return count(admin.Find(ctx, store.FindRequest{Key: "key 7", Limit: 100})) })
	rows("dead groups", 100, func() (int, error) { return count(admin.DeadGroups(ctx, store.DeadGroupsRequest{Limit: 100})) })
	rows("dead letters", 100, func() (int, error) { return count(admin.DeadLetters(ctx, store.DeadLettersRequest{Limit: 100})) })
	rows("dead letters, no match", 0, func() (int, error) {
		return count(admin.DeadLetters(ctx, store.DeadLettersRequest{Filter: store.DeadFilter{ErrorContains: "timeout"}, Limit: 100}))
	})
}

func count[T any](all []T, err error) (int, error) { return len(all), err }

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
