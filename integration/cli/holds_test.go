package cli_test

import (
	"errors"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/store"
)

// restrain makes a consumer fair and limited, and holds it and these tenants of it.
// Each of the tenants gets a message, whose id is "of-" and the tenant.
func restrain(t *testing.T, st seed.Store, consumer, msgType, cause string, tenants ...string) {
	t.Helper()
	caps := st.Capabilities()
	if caps.Sharing == nil || caps.Holds == nil {
		t.Fatalf("%T lacks the Sharing or Holds capability", st.Store)
	}
	raise := func(scope store.Scope) error {
		return caps.Holds.Change(t.Context(), []store.HoldChange{{Scope: scope, Action: store.RaiseHold, For: time.Hour, Error: cause}})
	}
	err := errors.Join(caps.Sharing.SetShares(t.Context(), map[string]store.Share{consumer: {
		Fair: true, Consumer: store.Limit{Concurrency: 40}, Tenant: store.Limit{PerSecond: 2.5, Burst: 5},
	}}), raise(store.Scope{Consumer: consumer}))
	for _, tenant := range tenants {
		err = errors.Join(err, raise(store.Scope{Consumer: consumer, OfTenant: true, Tenant: tenant}))
		msg := seed.Message("of-"+tenant, msgType, "", "{}")
		msg.Tenant = tenant
		st.Publish(msg)
	}
	if err != nil {
		t.Fatal(err)
	}
}

func TestFromAHoldToResume(t *testing.T) {
	onBoth(t, func(t *testing.T, sh shell, st seed.Store) {
		wantDue := func(want ...string) {
			t.Helper()
			var got []string
			for _, d := range st.Take("billing", "Order", 10) {
				got = append(got, d.Message.ID)
			}
			if !slices.Equal(got, want) {
				t.Errorf("billing got %q, want %q", got, want)
			}
		}
		st.Serve("pod", "billing", "Order")
		sh.typed(0, "stats").omits("Consumer billing")
		sh.typed(0, "held billing").says("No tenant of billing is held")
		restrain(t, st, "billing", "Order", "bank is down", "", "acme", "globex")

		sh.typed(0, "stats").says("billing held 1 3", "Fair tenants take turns", "Shared limit 40 at once", "Tenant limit 2.5/s (burst 5)",
			"Held tenants 3", "Held since 20", "(in 59m", "Error bank is down")
		sh.typed(0, "show of-acme").says("Tenant acme")
		cursor := regexp.MustCompile(`--cursor \S+`).FindString(sh.typed(0, "held billing --limit 2").says("(no tenant)", "acme", "in 59m", "bank is down").stderr)
		sh.typed(0, "held --consumer billing "+cursor).says("globex").omits("acme")
		sh.typed(0, "held billing --prefix ac").says("acme").omits("globex")
		sh.typed(0, "held billing --prefix x").says("No held tenants match")
		sh.typed(3, "held biling").says(`"billing"`)
		sh.typed(3, "resume biling --tenant acme").says(`"billing"`)

		sh.typed(0, "resume billing --tenant ac").says("Tenant ac of billing was not held")
		sh.typed(0, "resume billing --tenant=").says("Lifted the hold on tenant (no tenant)")
		wantDue()
		sh.typed(0, "resume billing").says("Resumed billing")
		wantDue("of-")
		sh.typed(0, "resume billing --tenant acme").says("Lifted the hold on tenant acme of billing")
		wantDue("of-acme")
		sh.typed(0, "resume billing --tenant acme").says("was not held")
		sh.typed(0, "stats").says("Held tenants 1").omits("Held since")
	})
}

// Scripts rely on every name here.
func TestJSONOfHolds(t *testing.T) {
	onBoth(t, func(t *testing.T, sh shell, st seed.Store) {
		restrain(t, st, "billing", "Order", "down", "acme")
		const hold = `"since":T,"next_probe_at":T,"error":"down"}`
		for _, c := range [][2]string{
			{"stats", `"fair":true,"shared_limit":{"concurrency":40,"per_second":0,"burst":0},` +
				`"tenant_limit":{"concurrency":0,"per_second":2.5,"burst":5},"hold":{` + hold + `,"held_tenants":1,`},
			{"show of-acme", `"tenant":"acme"`},
			{"held billing", `{"held_tenants":[{"tenant":"acme",` + hold + `],"next_cursor":"","total":1,"total_estimated":false}`},
			{"resume billing --tenant acme", `{"consumer":"billing","tenant":"acme","was_held":true}`},
			{"resume billing --tenant acme", `{"consumer":"billing","tenant":"acme","was_held":false}`},
			{"held billing", `{"held_tenants":[],"next_cursor":"","total":0,"total_estimated":false}`},
		} {
			r := sh.typed(0, "--json "+c[0])
			r.stdout = jsonTimes.ReplaceAllString(r.stdout, "T")
			r.says(c[1])
		}
	})
}
