package admin_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/store"
)

// holdTenants makes billing fair, and holds these tenants of it for an hour.
func holdTenants(st store.Store, tenants ...string) error {
	ctx, caps := context.Background(), st.Capabilities()
	err := caps.Sharing.SetShares(ctx, map[string]store.Share{"billing": {Fair: true}})
	for _, tenant := range tenants {
		err = errors.Join(err, hold(st, store.Scope{Consumer: "billing", OfTenant: true, Tenant: tenant}))
	}
	return err
}

func hold(st store.Store, scope store.Scope) error {
	change := store.HoldChange{Scope: scope, Action: store.RaiseHold, For: time.Hour, Error: "503 Service Unavailable"}
	return st.Capabilities().Holds.Change(context.Background(), []store.HoldChange{change})
}

// publishFor gives each tenant one message, whose id is "of " and the tenant.
func (f fixture) publishFor(tenants ...string) {
	for _, tenant := range tenants {
		msg := seed.Message("of "+tenant, "Order", "", "{}")
		msg.Tenant = tenant
		f.Publish(msg)
	}
}

func TestResumeTenantLiftsThatHoldAlone(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	wantErr(t, holdTenants(f.Store, "", "acme", "acme-2"), nil)
	f.publishFor("", "acme", "acme-2")

	wantErr(t, f.ResumeTenant(ctx, "billing", "ac"), nil)
	wantErr(t, f.ResumeTenant(ctx, "billing", "zebra"), nil)
	wantList(t, "due after resuming tenants that were not held", f.due("billing"))
	f.woken = nil
	for _, tenant := range []string{"acme", ""} {
		wantErr(t, f.ResumeTenant(ctx, "billing", tenant), nil)
		wantList(t, "due", f.due("billing"), "of "+tenant)
	}
	wantList(t, "woken", f.woken, "billing", "billing")

	wantErr(t, f.ResumeTenant(ctx, "biling", "acme"), admin.ErrNotFound, `"biling"`, `"billing"`)
	wantErr(t, f.ResumeTenant(ctx, "", "acme"), admin.ErrInvalid, "consumer")
	for _, bad := range []string{"a\x00", "\xff", strings.Repeat("x", 256)} {
		wantErr(t, f.ResumeTenant(ctx, "billing", bad), admin.ErrInvalid, "tenant")
	}
}

func TestResumeLiftsTheConsumersHoldAndNotItsTenants(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	wantErr(t, errors.Join(holdTenants(f.Store, "", "acme"), hold(f.Store, store.Scope{Consumer: "billing"})), nil)
	f.publishFor("", "acme", "free")

	wantErr(t, f.ResumeTenant(ctx, "billing", "free"), nil)
	wantList(t, "due while the consumer is held", f.due("billing"))
	wantErr(t, f.Pause(ctx, "billing"), nil)
	wantErr(t, f.Resume(ctx, "billing"), nil)
	wantList(t, "due once resumed", f.due("billing"), "of free")
}

type failingHolds struct{ store.Holds }

func (failingHolds) Change(context.Context, []store.HoldChange) error {
	return context.DeadlineExceeded
}

func TestAHoldThatWasNotLiftedIsAnError(t *testing.T) {
	client := clientOf(t, setUp(t).Store, func(c *store.Capabilities) { c.Holds = failingHolds{c.Holds} })
	wantErr(t, client.Resume(t.Context(), "billing"), context.DeadlineExceeded, "lift hold")
	wantErr(t, client.ResumeTenant(t.Context(), "billing", "acme"), context.DeadlineExceeded, "lift hold")
}

func TestHeldTenants(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	all := []string{"", " ", "a", "a:1", "a:2", "b\n", strings.Repeat("z", store.MaxNameBytes)}
	wantErr(t, holdTenants(f.Store, all...), nil)
	list := func(prefix string, page admin.Page) (names []string, next string) {
		holds, next, err := f.HeldTenants(ctx, "billing", prefix, page)
		wantErr(t, err, nil)
		for _, h := range holds {
			names = append(names, h.Scope.Tenant)
		}
		return names, next
	}
	for prefix, want := range map[string][]string{"": all, "a": all[2:5], "a:": all[3:5], "a:3": nil, all[6]: all[6:]} {
		for limit := 1; limit <= len(all); limit++ {
			got, next := list(prefix, admin.Page{Limit: limit})
			for next != "" {
				var more []string
				if more, next = list(prefix, admin.Page{Limit: limit, Cursor: next}); len(more) == 0 || len(more) > limit {
					t.Fatalf("prefix %q, limit %d: a cursor led to %q", prefix, limit, more)
				}
				got = append(got, more...)
			}
			wantList(t, "prefix "+prefix, got, want...)
		}
	}

	_, next := list("", admin.Page{Limit: 2})
	wantErr(t, f.ResumeTenant(ctx, "billing", "a"), nil)
	rest, _ := list("", admin.Page{Cursor: next})
	wantList(t, "from a cursor whose tenant was resumed", rest, all[3:]...)

	_, _, err := f.Schedules(ctx, "", admin.Page{Cursor: next})
	wantErr(t, err, admin.ErrInvalid, "cursor")
	_, _, err = f.HeldTenants(ctx, "billing", "", admin.Page{Limit: 1001})
	wantErr(t, err, admin.ErrInvalid, "limit")
	_, _, err = f.HeldTenants(ctx, "biling", "", admin.Page{})
	wantErr(t, err, admin.ErrNotFound, `"billing"`)
}

func TestFindGivesTheTenant(t *testing.T) {
	f := setUp(t)
	f.publishFor("acme")
	if msgs, _, err := f.Find(t.Context(), admin.Query{ID: "of acme"}); err != nil || msgs[0].Tenant != "acme" {
		t.Errorf("got %+v, %v; want the tenant acme", msgs, err)
	}
}
