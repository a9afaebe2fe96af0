package msgfluxtest_test

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/msgfluxtest"
)

func TestRunUntilIdleWaitsForLimitsAndNotForHolds(t *testing.T) {
	for name, c := range map[string]struct {
		down   error
		others int // delivered during the hold
	}{
		"a consumer": {msgflux.Unavailable(time.Minute, nil), 0},
		"a tenant":   {msgflux.TenantUnavailable(time.Minute, nil), 5},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				h, delivered := msgfluxtest.New(t), new(calls)
				var up atomic.Bool
				check(t, msgflux.Register(h.Bus, "c", msgflux.AtLeastOnce, func(ctx context.Context, p ping) error {
					if d, _ := msgflux.DeliveryFromContext(ctx); d.Tenant == "down" && !up.Load() {
						return c.down
					}
					return delivered.handle(ctx, p)
				}, msgflux.WithTenantLimit(msgflux.Limit{PerSecond: 2})))
				h.Start()
				for _, tenant := range []string{"down", "fine"} {
					check(t, msgflux.PublishBatch(t.Context(), h.Bus, make([]ping, 5), msgflux.WithTenant(tenant)))
					h.RunUntilIdle()
				}
				equal(t, len(delivered.got()), c.others)

				up.Store(true)
				time.Sleep(time.Minute)
				h.RunUntilIdle()
				equal(t, len(delivered.got()), 10)
			})
		})
	}
}
