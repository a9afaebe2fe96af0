package postgres_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/store"
)

// troubleSQL gives "broken" a million dead letters, and then "slow" a million waiting deliveries,
// nearly all of one key. Each is a run of its own, as after a million single publishes.
const troubleSQL = `
	SET LOCAL search_path = msgflux;
	INSERT INTO messages (seq, at, published, nonce, encoding, id, type, key, tenant, consumers, payload)
	SELECT n * 64, now(), n, 0, 0, 'm' || n, c.name, CASE WHEN n > 1e6 AND n % 100 > 0 THEN 'hot' ELSE 'k' || n END,
		't' || CASE WHEN n % 3 = 0 THEN 0 ELSE n % 5000 END, int8send(c.id), repeat('x', 200)::bytea
	FROM generate_series(1::bigint, 2000000) n, LATERAL (SELECT * FROM consumers WHERE name = CASE WHEN n > 1e6 THEN 'slow' ELSE 'broken' END LIMIT 1) c;
	SELECT setval('blocks', 2000000 * 64);
	INSERT INTO deliveries (seq, mask, consumer, due, since, size, state, type)
	SELECT seq, 1, (SELECT id FROM consumers WHERE name = type), at, at, 200, CASE type WHEN 'slow' THEN 0 ELSE 5 END, type FROM messages;
	INSERT INTO history (seq, consumer, attempts, failures, type, ending, errors, errors_at, cause, cause_at)
	SELECT seq, consumer, 3, 3, type, 'dead', array_fill('charge order ' || seq || ': dial tcp 10.0.0.1:443: failure ' || chr(97 + (seq / 64 % 20)::int), '{3}'),
		ARRAY[seq, seq, seq], 'charge order <n>: dial tcp <address>: failure ' || chr(97 + (seq / 64 % 20)::int), seq
	FROM deliveries WHERE state = 5;
	INSERT INTO figures (step, start, consumer, completed, counted_at)
	SELECT 60, (extract(epoch FROM now())::bigint / 60 - minute) * 60, 'consumer ' || n, 1, now() FROM generate_series(0, 1499) minute, generate_series(1, 50) n`

// BenchmarkReadsInTrouble needs some minutes and 2 GB of disk.
func BenchmarkReadsInTrouble(b *testing.B) {
	url, ctx := pgtest.URL(b), b.Context()
	st, pool := open(b, url), newPool(b, url, 1)
	must(st.Subscribe(ctx, store.SubscribeRequest{Add: []store.Subscription{{Consumer: "broken", Type: "broken"}, {Consumer: "slow", Type: "slow"}}}))
	must(pool.Exec(ctx, troubleSQL))
	must(pool.Exec(ctx, `VACUUM ANALYZE`))

	caps := st.Capabilities()
	run := func(name string, read func()) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				read()
			}
		})
	}
	run("Consumers", func() { must(caps.Admin.Consumers(ctx)) })
	run("Find", func() { must(caps.Admin.Find(ctx, store.FindRequest{Key: "hot", Before: 1_500_000 * 64, Limit: 50})) })
	run("Tenants", func() { must(caps.Inspector.Tenants(ctx, store.TenantsRequest{Consumer: "slow", Limit: 20})) })
	run("History", func() { must(caps.History.Read(ctx, store.HistoryRequest{Step: time.Minute, Steps: 24 * 60})) })
	filters := []store.DeadFilter{{}, {Consumer: "broken", Cause: "none"}, {ErrorContains: "none"}, {Since: time.Now()}}
	for i, name := range []string{"all", "cause", "text", "time"} {
		run("DeadLetters/"+name, func() { must(caps.Admin.DeadLetters(ctx, store.DeadLettersRequest{Filter: filters[i], Limit: 50})) })
		run("DeadGroups/"+name, func() { must(caps.Admin.DeadGroups(ctx, store.DeadGroupsRequest{Filter: filters[i], Limit: 50})) })
		run("CountDead/"+name, func() { must(caps.Inspector.CountDead(ctx, filters[i])) })
	}
	for _, req := range []store.DeliveriesRequest{
		{Consumer: "broken"}, {Consumer: "slow"}, {Consumer: "slow", State: store.Processing}, {Key: "hot"},
		{Key: "hot", State: store.Processing}, {Key: "hot", State: store.DeadLettered},
	} {
		req.Limit = 50
		run(fmt.Sprint("Deliveries/", req.Consumer, req.Key, "/", req.State), func() { must(caps.Inspector.Deliveries(ctx, req)) })
	}
	must(pool.Exec(ctx, `UPDATE msgflux.history SET cause = errors[1]`))
	must(pool.Exec(ctx, `VACUUM FULL ANALYZE msgflux.history`))
	run("DeadGroups/all different", func() { must(caps.Admin.DeadGroups(ctx, store.DeadGroupsRequest{Limit: 50})) })
}

func BenchmarkBackfill(b *testing.B) {
	const retained = 50_000
	for _, perInsert := range []int{1, 1000} {
		b.Run(fmt.Sprint("published ", perInsert, " at a time"), func(b *testing.B) {
			ctx := b.Context()
			st := open(b, withParam(b, pgtest.URL(b), "synchronous_commit", "off"))
			subscribe := func(name string) {
				must(st.Subscribe(ctx, store.SubscribeRequest{Add: []store.Subscription{{Consumer: name, Type: "order"}}}))
			}
			subscribe("first")
			for n := 0; n < retained; {
				var req store.InsertRequest
				for range perInsert {
					n++
					req.Messages = append(req.Messages, store.Message{ID: fmt.Sprint(n), Type: "order", Payload: []byte(strings.Repeat("x", 200))})
				}
				must(st.Insert(ctx, req))
			}
			queued := 0
			for b.Loop() {
				req := store.BackfillRequest{Consumer: fmt.Sprint("new ", queued), Limit: 1000}
				subscribe(req.Consumer)
				for more := true; more; {
					res := must(st.Capabilities().Operator.Backfill(ctx, req))
					queued, more, req.Cursor = queued+res.Queued, res.More, res.Cursor
				}
			}
			b.ReportMetric(float64(queued)/b.Elapsed().Seconds(), "msgs/s")
		})
	}
}
