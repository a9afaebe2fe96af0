package postgres_test

import (
	"context"
	"crypto/rand"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/store"
)

// Each benchmark reports a ratio of two runs, on databases of their own. Run them with -benchtime 1x.

// drainRate stores a backlog of n sales, and returns how many a second a bus then gets through.
func drainRate(b *testing.B, n int, ttl time.Duration, register func(*msgflux.Bus, *pgstore.Store, string)) float64 {
	url := pgtest.URL(b)
	st, db := open(b, url), newPool(b, url, 1)
	subscribeToSales(b, st)
	runScript(b, db, `CREATE TABLE sales (id int)`)
	for left := n; left > 0; left -= 10_000 {
		msgs := make([]store.Message, min(left, 10_000))
		for i := range msgs {
			msgs[i] = store.Message{ID: rand.Text(), Type: "sale", Payload: []byte(`{"id": 1}`), TTL: ttl}
		}
		must(st.Insert(b.Context(), store.InsertRequest{Messages: msgs}))
	}
	runScript(b, db, `CHECKPOINT`)
	began := time.Now()
	bus := start(b, st, func(bus *msgflux.Bus) { register(bus, st, url) })
	defer stop(b, bus)
	for count(b, db, `SELECT count(*) FROM (SELECT FROM msgflux.deliveries ORDER BY seq DESC LIMIT 1) d`) > 0 {
		time.Sleep(20 * time.Millisecond)
	}
	return float64(n) / time.Since(began).Seconds()
}

func reportRatio(b *testing.B, name string, got float64, baseName string, base float64) {
	b.ReportMetric(got, name)
	b.ReportMetric(base, baseName)
	b.ReportMetric(got/base, "ratio")
	b.ReportMetric(0, "ns/op")
}

func BenchmarkAnExpiredBacklog(b *testing.B) {
	const n = 1_000_000
	var calls atomic.Int64
	register := func(bus *msgflux.Bus, _ *pgstore.Store, _ string) {
		check(b, msgflux.Register(bus, "c", msgflux.AtLeastOnce, func(context.Context, sale) error { calls.Add(1); return nil }))
	}
	for b.Loop() {
		calls.Store(0)
		expired := drainRate(b, n, time.Microsecond, register)
		if calls.Load() > 0 {
			b.Fatal("an expired message ran")
		}
		reportRatio(b, "expired/s", expired, "drained/s", drainRate(b, n, 0, register))
	}
}

func BenchmarkBatchesCompletedInTransactions(b *testing.B) {
	writer := func(st *pgstore.Store, url string) func(context.Context, []sale) error {
		pool := newPool(b, url, 8)
		return func(ctx context.Context, sales []sale) error {
			ids := make([]int, len(sales))
			for i, s := range sales {
				ids[i] = s.ID
			}
			return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
				if _, err := tx.Exec(ctx, `INSERT INTO sales SELECT unnest($1::int[])`, ids); err != nil {
					return err
				}
				return msgflux.CompleteInTx(ctx, st.Tx(tx))
			})
		}
	}
	for b.Loop() {
		batched := drainRate(b, 200_000, 0, func(bus *msgflux.Bus, st *pgstore.Store, url string) {
			check(b, msgflux.RegisterBatch(bus, "c", msgflux.AtLeastOnce, writer(st, url), msgflux.WithBatch(500, 0)))
		})
		single := drainRate(b, 10_000, 0, func(bus *msgflux.Bus, st *pgstore.Store, url string) {
			write := writer(st, url)
			check(b, msgflux.Register(bus, "c", msgflux.AtLeastOnce, func(ctx context.Context, s sale) error { return write(ctx, []sale{s}) }))
		})
		reportRatio(b, "batched/s", batched, "single/s", single)
	}
}

func BenchmarkIdleLatencyOfABroadcast(b *testing.B) {
	// The two kinds take turns, so that both meet the same load on the machine.
	var publishers [2]*msgflux.Bus
	var inboxes [2]inbox
	for i, s := range []msgflux.Semantics{msgflux.Broadcast, msgflux.AtLeastOnce} {
		url := pgtest.URL(b)
		inboxes[i] = newInbox()
		start(b, open(b, url), inboxes[i].register(b, "c", s))
		publishers[i] = start(b, open(b, url), nil)
	}
	for b.Loop() {
		var took [2][]float64
		for i := range 600 {
			time.Sleep(10 * time.Millisecond)
			began := time.Now()
			check(b, publishers[i%2].Publish(b.Context(), order{i}))
			receive(b, inboxes[i%2])
			took[i%2] = append(took[i%2], time.Since(began).Seconds()*1000)
		}
		median := func(all []float64) float64 { slices.Sort(all); return all[len(all)/2] }
		reportRatio(b, "broadcast-ms", median(took[0]), "durable-ms", median(took[1]))
	}
}
