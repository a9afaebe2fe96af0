package subcache_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/internal/subcache"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

func equal(t *testing.T, what string, got, want any) {
	t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

var errBoom = errors.New("boom")

type flaky struct {
	store.Store
	down atomic.Bool
}

func (f *flaky) Subscribe(ctx context.Context, req store.SubscribeRequest) (store.SubscribeResult, error) {
	if f.down.Load() {
		return store.SubscribeResult{}, errBoom
	}
	return f.Store.Subscribe(ctx, req)
}

func TestAnswersThroughAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		st := &flaky{Store: memstore.New()}
		cache := subcache.New(st, time.Hour, slog.New(slog.DiscardHandler))
		equal(t, "first read", cache.Subscribe(t.Context(), nil), nil)
		go cache.Run(t.Context())
		subscribe := func(name string) {
			_, err := st.Store.Subscribe(t.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: "c", Type: name}}})
			equal(t, "subscribe", err, nil)
			pass(subcache.TrustAbsence)
		}
		ask := func(q subcache.Query) string {
			q.At = time.Now()
			has, err := cache.Has(t.Context(), q)
			return fmt.Sprint(has, " ", err != nil, " ", time.Since(q.At))
		}

		subscribe("a")
		equal(t, "a new subscription", ask(subcache.Query{Type: "a"}), "true false 0s")
		st.down.Store(true)
		subscribe("b")
		equal(t, "as the outage begins", ask(subcache.Query{Type: "b"}), "false false 500ms")
		equal(t, "once it is known", ask(subcache.Query{Type: "b"}), "false false 0s")
		equal(t, "a known subscription", ask(subcache.Query{Type: "a", Exact: true, Needed: true}), "true false 0s")
		equal(t, "a needed answer", ask(subcache.Query{Type: "b", Needed: true}), "false true 9.5s")
		equal(t, "with NoWait", ask(subcache.Query{Type: "b", Needed: true, NoWait: true}), "false true 0s")
		st.down.Store(false)
		pass(3 * time.Second)
		equal(t, "consumers afterwards, unasked", cache.Consumers("b"), "[c]")
	})
}
