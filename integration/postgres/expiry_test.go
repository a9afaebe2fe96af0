package postgres_test

import (
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/store"
)

func claimSales(t *testing.T, st store.Store, token int64) store.ClaimResult {
	return must(st.Claim(t.Context(), store.ClaimRequest{Token: token, Duration: time.Hour, Wants: []store.Want{
		{Consumer: "c", Types: []string{"sale"}, Limit: 1, MaxBytes: 1 << 20},
	}}))
}

func TestAScheduleThatVersion1ReplacedDoesNotInheritATTL(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	st := open(t, url)
	subscribeToSales(t, st)
	schedules := st.Capabilities().Scheduler
	must(schedules.Schedule(t.Context(), store.ScheduleRequest{Message: store.Message{ID: "m", Type: "sale", TTL: time.Second}, At: time.Now().Add(-time.Hour)}))
	runScript(t, newPool(t, url, 1), `UPDATE msgflux.messages SET payload = 'new', at = now() - interval '1 minute'`)
	must(schedules.Promote(t.Context(), store.PromoteRequest{Limit: 10}))
	if res := claimSales(t, st, 1); len(res.Deliveries) != 1 || res.Deliveries[0].Message.TTL != 0 {
		t.Fatalf("the claim gave %+v", res)
	}
}

func TestAnExpiredBacklogGoesInPagesWhateverTheLimit(t *testing.T) {
	t.Parallel()
	const n = 20_000
	one := store.Limit{PerSecond: 1e-3, Burst: 1}
	for name, c := range map[string]struct {
		share store.Share
		order store.Order
	}{"plain": {}, "with one token": {share: store.Share{Fair: true, Consumer: one}}, "in one line": {order: store.Ordered}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if testing.Short() {
				t.Skip("-short leaves out large backlogs")
			}
			st := open(t, pgtest.URL(t))
			subscribeToSales(t, st)
			check(t, st.Capabilities().Sharing.SetShares(t.Context(), map[string]store.Share{"c": c.share}))
			check(t, st.Capabilities().Keys.SetOrders(t.Context(), map[string]store.Order{"c": c.order}))
			req := news(make([]string, n+1)...)
			for i := range req.Messages {
				req.Messages[i].Type, req.Messages[i].Key, req.Messages[i].TTL = "sale", "k", time.Microsecond
			}
			req.Messages[n].TTL = time.Hour
			must(st.Insert(t.Context(), req))

			expired := 0
			for claims := int64(1); claims < 50; claims++ {
				res := claimSales(t, st, claims)
				if expired += res.Expired["c"]; len(res.Deliveries) > 0 {
					if expired != n || res.Deliveries[0].Message.ID != req.Messages[n].ID {
						t.Fatalf("after %d had expired, a claim gave %+v", expired, res.Deliveries)
					}
					return
				}
			}
			t.Fatalf("50 claims ended %d of %d, and never reached the live one", expired, n)
		})
	}
}
