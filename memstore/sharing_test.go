package memstore_test

import (
	"fmt"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

func (f fixture) share(share store.Share) {
	f.check(f.Capabilities().Sharing.SetShares(f.tb.Context(), map[string]store.Share{consumer: share}))
}

func (f fixture) hold(scope store.Scope, d time.Duration) {
	f.check(f.Capabilities().Holds.Change(f.tb.Context(), []store.HoldChange{{Scope: scope, Action: store.RaiseHold, For: d}}))
}

func tenantScope(tenant string) store.Scope {
	return store.Scope{Consumer: consumer, OfTenant: true, Tenant: tenant}
}

func ofTenant(id, tenant string) store.Message {
	return store.Message{ID: id, Type: typ, Tenant: tenant}
}

func TestNextIsExactUnderSynctest(t *testing.T) {
	t.Parallel()
	rate, one := store.Limit{PerSecond: 0.5, Burst: 1}, store.Limit{Concurrency: 1}
	const tokenWait = 2*time.Second - store.RateSlack
	for name, c := range map[string]struct {
		share store.Share
		held  store.Scope
		next  time.Duration
	}{
		"the consumer's token": {share: store.Share{Consumer: rate}, next: tokenWait},
		"the tenant's token":   {share: store.Share{Fair: true, Tenant: rate}, next: tokenWait},
		"the consumer's place": {share: store.Share{Consumer: one}, next: lease},
		"the tenant's place":   {share: store.Share{Fair: true, Tenant: one}, next: lease},
		"the consumer's hold":  {held: store.Scope{Consumer: consumer}, next: 5 * time.Second},
		"the tenant's hold":    {share: store.Share{Fair: true}, held: tenantScope("a"), next: 5 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				f := newFixture(t)
				f.share(c.share)
				f.insert(ofTenant("first", "a"), ofTenant("second", "a"))
				f.claim(1)
				if c.held != (store.Scope{}) {
					f.hold(c.held, c.next)
				}
				next := f.claimResult(1).Gates[0].Next
				if (next - c.next).Abs() > time.Nanosecond {
					t.Fatalf("Next is %v, want %v", next, c.next)
				}
				time.Sleep(next - 2*time.Nanosecond)
				if len(f.claim(1)) > 0 {
					t.Fatal("a delivery came early")
				}
				time.Sleep(2 * time.Nanosecond)
				if len(f.claim(1)) == 0 {
					t.Fatal("no delivery came on time")
				}
			})
		})
	}
}

func TestIdleTenantsLeaveNothingBehind(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		f.share(store.Share{Fair: true, Tenant: store.Limit{Concurrency: 1, PerSecond: 1, Burst: 1}})
		for i := range 50 {
			f.insert(ofTenant(strconv.Itoa(i), strconv.Itoa(i)))
		}
		for i, d := range f.claim(50) {
			f.settle(d, []store.Action{store.Complete, store.Bury}[i%2], 0)
		}
		_, err := f.Capabilities().Sharing.Spend(t.Context(), store.SpendRequest{Consumer: consumer, Tenant: "only spends"})
		f.check(err)
		f.hold(tenantScope("only held"), time.Hour)

		f.purge(0)
		if f.TenantsKept(consumer) == 0 {
			t.Error("the tenants were forgotten before their buckets were full")
		}
		time.Sleep(2 * time.Second)
		f.purge(0)
		if kept := f.TenantsKept(consumer); kept != 0 {
			t.Errorf("%d entries are kept for idle tenants", kept)
		}
	})
}

func TestPurgeLiftsHoldsAfterHoldLife(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		f.share(store.Share{Fair: true})
		scopes := []store.Scope{{Consumer: consumer}, tenantScope("a")}
		for _, scope := range scopes {
			f.hold(scope, time.Hour)
		}
		heldAfter := func(d time.Duration) int {
			time.Sleep(d)
			f.purge(0)
			res, err := f.Capabilities().Holds.Check(t.Context(), store.CheckRequest{Scopes: scopes})
			f.check(err)
			return len(res.Held)
		}
		if before, after := heldAfter(time.Hour+store.HoldLife-1), heldAfter(1); before != 2 || after != 0 {
			t.Errorf("there are %d holds just before HoldLife has passed and %d after, want 2 and 0", before, after)
		}
	})
}

// BenchmarkTenants passes a new tenant's message through a Fair consumer. The
// other tenants' number should hardly matter.
func BenchmarkTenants(b *testing.B) {
	for _, kind := range []string{"idle", "limited", "held"} {
		for _, size := range []int{100, 100_000} {
			b.Run(fmt.Sprintf("%s=%d", kind, size), func(b *testing.B) {
				f := newFixture(b)
				f.share(store.Share{Fair: true, Tenant: store.Limit{PerSecond: 1e-6, Burst: 1}})
				for i := range size {
					tenant := strconv.Itoa(i)
					if kind == "held" {
						f.hold(tenantScope(tenant), time.Hour)
					} else {
						f.insert(ofTenant(tenant, tenant))
						f.settle(f.claim(1)[0], store.Complete, 0)
					}
					if kind != "idle" {
						f.insert(ofTenant(tenant+" waits", tenant))
					}
				}
				f.claim(1) // which reviews the tenants that have just changed
				n := size
				for b.Loop() {
					n++
					f.insert(ofTenant(strconv.Itoa(n), strconv.Itoa(n)))
					f.settle(f.claim(1)[0], store.Complete, 0)
				}
			})
		}
	}
}
