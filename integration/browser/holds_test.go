package browser_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/store"
)

// restrain makes billing fair and limited, and holds it and these tenants of it.
func restrain(t *testing.T, st store.Store, cause string, tenants ...string) {
	t.Helper()
	share := store.Share{Fair: true, Consumer: store.Limit{Concurrency: 40, PerSecond: 200, Burst: 20}, Tenant: store.Limit{Concurrency: 4}}
	change := store.HoldChange{Scope: store.Scope{Consumer: "billing"}, Action: store.RaiseHold, For: time.Hour, Error: cause}
	changes := []store.HoldChange{change}
	for _, tenant := range tenants {
		change.Scope.OfTenant, change.Scope.Tenant = true, tenant
		changes = append(changes, change)
	}
	caps := st.Capabilities()
	if err := errors.Join(caps.Sharing.SetShares(t.Context(), map[string]store.Share{"billing": share}), caps.Holds.Change(t.Context(), changes)); err != nil {
		t.Fatal(err)
	}
}

func TestAHoldAppearsLiveAndIsResumed(t *testing.T) {
	t.Parallel()
	st := billing()
	st.Publish(seed.Numbered("m", "Order", 3)...)
	b := serve(t, st)
	b.open("")
	restrain(t, st, "the bank answered 503", "acme")
	b.await(`!!document.querySelector(".holds")`)
	b.wantText("tbody", "fair", "Shared limit: 40 at once, 200/s (burst 20)", "Tenant limit: 4 at once", "1 tenant held")
	b.wantText(".status .pill", "held")
	b.wantText("[data-key=billing] .holds", "the bank answered 503", "next probe in 59m")
	b.wantText("#pulse", "Live")

	b.click(".do button")
	b.wantText(".status", "ok", "1 tenant held")
	if got := st.Take("billing", "Order", 10); len(got) != 3 {
		t.Errorf("billing got %d messages, want 3", len(got))
	}
}

func TestHeldTenantsArePagedFilteredAndResumed(t *testing.T) {
	t.Parallel()
	st := billing()
	tenants := make([]string, 100_000)
	for i := range tenants {
		tenants[i] = fmt.Sprintf("t%05d", i)
	}
	b := serve(t, st)
	restrain(t, st, "connection refused", tenants...)
	wantNames := func(want []string) {
		t.Helper()
		if got := run(b, chromedp.Evaluate[[]string](`[...document.querySelectorAll(".holds h3")].map((h) => h.textContent)`)); !slices.Equal(got, want) {
			t.Fatalf("the page lists %q, want %q", got, want)
		}
	}

	b.open("")
	b.wantText(`.status a[href*="page=held"]`, "100,000 tenants held")
	b.click(`.status a[href*="page=held"]`)
	wantNames(tenants[:50])
	b.follow(chromedp.SendKeys(chromedp.CSS("[name=prefix]"), "t777\r"))
	b.click("[rel=next]")
	wantNames(tenants[77750:77800])
	b.click(".holds button")
	b.wantText(".notice", "Lifted the hold on tenant t77750")
	wantNames(tenants[77751:77800])
}

func TestATenantOfAnyNameIsShownAsTextAndResumed(t *testing.T) {
	t.Parallel()
	const markup = `<img class=injected src=x>&amp;`
	tenants := []string{"", " ", "&do=pause#?+%41", markup + strings.Repeat("W", 200), "a\r\n\u202eb", "注文"}
	st := billing()
	restrain(t, st, markup+strings.Repeat("W", 4000), tenants...)
	msg := seed.Message("m1", "Order", "", "{}")
	msg.Tenant = tenants[3]
	st.Publish(msg)
	b := serve(t, st)
	b.look(phone, "light")
	for _, query := range []string{"", "?page=message&id=m1", "?page=held&consumer=billing"} {
		b.open(query)
		b.wantText("main", markup)
		if b.holds(`!!document.querySelector(".injected")`) || b.holds(overflows) {
			t.Errorf("on %q, stored text became markup or is wider than a phone", query)
		}
	}
	b.wantText(".holds", "(no tenant)", `" "`, `"a\r\n\u202eb"`)
	for _, tenant := range tenants {
		b.click(".holds button")
		held, err := st.Capabilities().Holds.Check(t.Context(), store.CheckRequest{
			Scopes: []store.Scope{{Consumer: "billing"}, {Consumer: "billing", OfTenant: true, Tenant: tenant}},
		})
		if err != nil || !slices.Equal(held.Held, []store.Scope{{Consumer: "billing"}}) {
			t.Fatalf("after resuming %q: %+v, %v; want only the consumer held", tenant, held, err)
		}
	}
	b.wantText("main", "No tenant is held")
}
