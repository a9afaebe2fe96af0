package cli_test

import (
	"context"
	"errors"
	"log/slog"
	"regexp"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/store"
)

func TestFromTroubleToItsCause(t *testing.T) {
	onBoth(t, func(_ *testing.T, sh shell, st seed.Store) {
		st.Serve("web-1/7/x", "billing", "Order")
		st.Broadcast("a-cache", "Order")
		st.Order("billing", store.Ordered)
		sh.typed(0, "stats --check").says("a-cache ok", "Types Order (broadcast)")

		st.Dead("billing", "order 17: card declined", seed.Keyed("m", "Order", "k", 30)...)
		st.Dead("billing", "order 18: card declined", seed.Numbered("other", "Order", 1)...)
		st.Publish(seed.Numbered("r", "Order", 2)...)
		st.Fail(st.Take("billing", "Order", 2), "bank is down", time.Hour)
		st.Record("billing", store.Tally{Completed: 5, Failed: 2, Dispatches: 8, Waited: 16, Ran: 2})

		sh.typed(0, "stats").says("BACKLOG billing dying,failing,blocked", "2 of 9 tries failed", "1 key stuck")
		sh.typed(5, "stats --check --json").says(`"troubles":["dying","failing","blocked"]`, "in trouble: billing")
		sh.typed(0, "dead groups").says("2 billing Order", "order <n>: card declined")
		sh.typed(0, "deliveries billing --state retrying --limit 1").says("r0 billing Order - retrying 1", "in 59m", "bank is down", "1 of 2")
		sh.typed(0, "deliveries --key k --state blocked").says("m29 billing")
		sh.typed(3, "deliveries biling").says(`"billing"`)
		sh.typed(0, "tenants billing").says("(no tenant) 31")
		sh.typed(0, "history billing").says("5 2 0 0", "2s 250ms")
		sh.typed(0, "processes").says("web-1/7/x billing: Order")

		cursor := regexp.MustCompile(`--cursor \S+`).FindString(sh.typed(0, "show k").says("First in line", "m0 billing Order k dead").stderr)
		sh.typed(0, "show k "+cursor).says("ID m9", "ID m0").omits("m10")
		sh.typed(0, "unsubscribe a-cache --yes")
		sh.typed(0, "stats").omits("a-cache")
	})
}

func TestCancelRunNowEraseAndBackfill(t *testing.T) {
	onBoth(t, func(t *testing.T, sh shell, st seed.Store) {
		st.Publish(seed.Keyed("m", "Order", "ada", 2500)...)
		st.Fail(st.Take("billing", "Order", 2), "down", time.Hour)
		st.Schedule(seed.Message("s1", "Order", "bob", "{}"), time.Now().Add(time.Hour))

		sh.typed(4, "cancel m0").says(`key "ada", retrying for billing`, "--yes")
		sh.typed(4, "scheduled cancel s1").says(`key "bob"`)
		sh.typed(0, "cancel m0 --yes")
		sh.typed(0, "show m0").says("billing: cancelled")
		sh.typed(6, "cancel m0 --yes").says("already ended as cancelled")
		sh.typed(3, "cancel nobody --yes").says(`no message has the id "nobody"`)
		sh.typed(3, "run-now m1 --consumer biling").says(`no consumer "biling"`)
		sh.typed(0, "run-now m1")
		sh.typed(0, "show m1").omits("(in ")
		sh.typed(0, "run-now s1")
		sh.typed(6, "run-now s1").says("is due already")

		st.Route("search", "Order")
		st.Order("search", store.Ordered)
		sh.typed(4, "backfill search --since 1h").says("may run after a newer one", "--yes")
		sh.typed(3, "backfill search --type Mail --yes").says(`"Order"`)
		sh.typed(0, "backfill search --since 1h --yes").says("Looked through 2,000 of", "Queued 2,501 messages for search")

		sh.typed(4, "erase --key ada").says("more than 20 messages", "--yes")
		sh.typed(0, "erase --key ada --yes").says("Erased 500 of 2,500", "Erased 2,500 messages")
		sh.typed(3, "show ada")
		sh.typed(3, "erase --id m1 --yes")
		if got := st.Take("search", "Order", 10); len(got) != 1 || got[0].Message.ID != "s1" {
			t.Errorf("search got %v, want only s1", got)
		}
	})
}

// Scripts rely on every name here.
func TestJSONOfOperating(t *testing.T) {
	onBoth(t, func(_ *testing.T, sh shell, st seed.Store) {
		msg := seed.Message("m1", "Order", "k", "")
		msg.Payload, msg.Encoding = codec.Name("proto", []byte("\x08\x96garbage"), codec.Plain)
		msg.Tenant, msg.TTL = "acme", time.Hour
		st.Publish(msg)
		st.Fail(st.Take("billing", "Order", 1), "no", time.Minute)
		st.Serve("pod", "billing", "Order")
		st.Define("report", "Order", "0 0 1 1 *")
		st.Record("billing", store.Tally{Completed: 4, Failed: 3, Dead: 2, Expired: 1, Dispatches: 8, Waited: 16, Ran: 2})
		sh.typed(0, "show m1").says("TTL 1h, until", `cannot be read here: the codec "proto" wrote its 9 bytes`).omits("garbage")
		sh.typed(0, "periodic").says("report Order 0 0 1 1 * - 20", "-01-01 00:00:00Z (in ")
		for _, c := range [][2]string{
			{"show m1", `"due_at":T,"ttl_seconds":3600,"codec":"proto","payload_bytes":9}`},
			{"deliveries billing", `{"deliveries":[{"id":"m1","consumer":"billing","type":"Order","key":"k","tenant":"acme","state":"failed","attempts":1,` +
				`"published_at":T,"retry_at":T,"error":"no","failed_at":T}],"next_cursor":"","total":1,"total_estimated":false}`},
			{"tenants billing", `{"tenants":[{"tenant":"acme","waiting":1,"estimated":false}]}`},
			{"history", `{"step_seconds":60,"points":[{"consumer":"billing","start":T,"completed":4,"failed":3,"dead":2,"expired":1,"backlog":`},
			{"history", `"mean_wait_seconds":2,"mean_run_seconds":0.25}`},
			{"periodic", `{"periodic":[{"name":"report","type":"Order","spec":"0 0 1 1 *","last_at":null,"next_at":T,"overdue":false}]}`},
			{"processes", `{"processes":[{"name":"pod","serves":[{"consumer":"billing","type":"Order"}],"live_until":T}]}`},
			{"run-now m1", `{"due":"m1"}`},
			{"cancel m1 --yes", `{"cancelled":"m1"}`},
			{"backfill billing --yes", `{"queued":1}`},
			{"erase --id m1 --yes", `{"erased":1}`},
		} {
			r := sh.typed(0, "--json "+c[0])
			r.stdout = jsonTimes.ReplaceAllString(r.stdout, "T")
			r.says(c[1])
		}
	})
}

func TestCancelAndEraseReachARunningHandler(t *testing.T) {
	onBoth(t, func(t *testing.T, sh shell, st seed.Store) {
		sh.typed(0, "stats") // the command is built before the clock starts
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		bus, err := msgflux.New(msgflux.WithStore(st.Store), msgflux.WithLogger(slog.New(slog.DiscardHandler)))
		if err != nil {
			t.Fatal(err)
		}
		events := make(chan error, 2)
		if err := errors.Join(msgflux.Register(bus, "billing", msgflux.AtLeastOnce, func(ctx context.Context, _ order) error {
			events <- nil
			<-ctx.Done()
			events <- context.Cause(ctx)
			return ctx.Err()
		}), bus.Start(ctx)); err != nil {
			t.Fatal(err)
		}
		defer func() { _ = bus.Shutdown(ctx) }()
		await := func(want error) {
			t.Helper()
			select {
			case got := <-events:
				if !errors.Is(got, want) {
					t.Fatalf("the handler saw %v, want %v", got, want)
				}
			case <-ctx.Done():
				t.Fatalf("the handler did not see %v", want)
			}
		}
		for _, action := range []string{"cancel", "erase"} {
			if err := bus.Publish(ctx, order{}, msgflux.WithID(action)); err != nil {
				t.Fatal(err)
			}
			await(nil)
			sh.typed(0, action+" --yes --id "+action)
			await(msgflux.ErrCancelled)
		}
	})
}
