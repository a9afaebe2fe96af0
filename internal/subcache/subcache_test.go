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
	"github.com/msgflux-go/msgflux/internal/testkit"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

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
		testkit.Equal(t, "first read", cache.Subscribe(t.Context(), store.SubscribeRequest{}), nil)
		go cache.Run(t.Context())
		subscribe := func(name string) {
			_, err := st.Store.Subscribe(t.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: "c", Type: name}}})
			testkit.Equal(t, "subscribe", err, nil)
			testkit.Pass(subcache.TrustAbsence)
		}
		ask := func(q subcache.Query) string {
			q.At = time.Now()
			has, err := cache.Has(t.Context(), q)
			return fmt.Sprint(has, " ", err != nil, " ", time.Since(q.At))
		}

		subscribe("a")
		testkit.Equal(t, "a new subscription", ask(subcache.Query{Type: "a"}), "true false 0s")
		st.down.Store(true)
		subscribe("b")
		testkit.Equal(t, "as the outage begins", ask(subcache.Query{Type: "b"}), "false false 500ms")
		testkit.Equal(t, "once it is known", ask(subcache.Query{Type: "b"}), "false false 0s")
		testkit.Equal(t, "a known subscription", ask(subcache.Query{Type: "a", Exact: true, Needed: true}), "true false 0s")
		testkit.Equal(t, "a needed answer", ask(subcache.Query{Type: "b", Needed: true}), "false true 9.5s")
		testkit.Equal(t, "with NoWait", ask(subcache.Query{Type: "b", Needed: true, NoWait: true}), "false true 0s")
		st.down.Store(false)
		testkit.Pass(3 * time.Second)
		testkit.Equal(t, "consumers afterwards, unasked", cache.Consumers("b"), "[c]")
	})
}
