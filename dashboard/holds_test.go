package dashboard_test

import (
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/dashboard"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/store"
)

// newHeldSite is newSite, in which billing and its tenant acme are held.
func newHeldSite(t *testing.T, opts ...dashboard.Option) site {
	s := newSite(t, opts...)
	whole := store.HoldChange{Scope: store.Scope{Consumer: "billing"}, Action: store.RaiseHold, For: time.Hour, Error: "no answer for ada@example.com"}
	tenant := whole
	tenant.Scope.OfTenant, tenant.Scope.Tenant = true, "acme"
	caps := s.Capabilities()
	if err := errors.Join(
		caps.Sharing.SetShares(t.Context(), map[string]store.Share{"billing": {Fair: true}}),
		caps.Holds.Change(t.Context(), []store.HoldChange{whole, tenant}),
	); err != nil {
		t.Fatal(err)
	}
	return s
}

func (s site) wantHeld(whole bool, tenants int64) {
	s.t.Helper()
	if all, err := s.client.Consumers(s.t.Context()); err != nil || (all[0].Hold != nil) != whole || all[0].HeldTenants != tenants {
		s.t.Errorf("got %+v, %v; want held to be %t, and %d held tenants", all, err, whole, tenants)
	}
}

const (
	heldPage     = "page=held&consumer=billing"
	resumeWhole  = "do=resume&consumer=billing"
	resumeTenant = "do=resume-tenant&consumer=billing&tenant=acme"
)

func TestLiftingAHoldKeepsToTheRulesForActions(t *testing.T) {
	readOnly, s := newHeldSite(t), newHeldSite(t, dashboard.WithActions())
	for _, query := range []string{"", heldPage} {
		readOnly.omits(query, "do=")
	}
	for _, query := range []string{resumeWhole, resumeTenant} {
		readOnly.want("POST", query, http.StatusForbidden, "read-only")
		s.want("GET", query, http.StatusMethodNotAllowed)
		if w := s.send("POST", query, "Sec-Fetch-Site", "cross-site"); w.Code != http.StatusForbidden {
			t.Errorf("%s from another site: status %d", query, w.Code)
		}
	}
	readOnly.wantHeld(true, 1)
	s.wantHeld(true, 1)

	s.want("GET", s.send("POST", resumeTenant).Header().Get("Location"), http.StatusOK, "Lifted the hold on tenant acme", "No tenant is held")
	s.wantHeld(true, 0)
	s.want("POST", resumeWhole, http.StatusSeeOther)
	s.wantHeld(false, 0)
}

func TestRedactionHidesTheErrorsOfHoldsAndAMessagesTenant(t *testing.T) {
	s := newHeldSite(t, dashboard.WithRedaction(func(_ *http.Request, msg *admin.Message) { msg.Payload = nil }))
	msg := seed.Message("m2", "Order", "", `{"email":"ada@example.com"}`)
	msg.Tenant = "ada@example.com"
	s.Publish(msg)
	for _, query := range []string{"", heldPage, "page=message&id=m2"} {
		s.want("GET", query, http.StatusOK, "[hidden]")
		s.omits(query, "ada@example.com")
		siteOver(t, s.Store.Store).want("GET", query, http.StatusOK, "ada@example.com")
	}
}

func TestTheListOfHeldTenantsNamesWhatIsWrong(t *testing.T) {
	s := newHeldSite(t)
	s.want("GET", heldPage+"&prefix=b", http.StatusOK, "No held tenants match")
	s.want("GET", heldPage+"&prefix="+strings.Repeat("x", 256), http.StatusBadRequest, "256 bytes")
	s.want("GET", heldPage+"&cursor=x", http.StatusBadRequest, "cursor")
	s.want("GET", "page=held", http.StatusBadRequest, "consumer is empty")
	s.want("GET", "page=held&consumer=biling", http.StatusNotFound, `"billing"`)
	siteOver(t, broken{}).want("GET", heldPage, http.StatusNotImplemented, "lacks the Holds capability")
}
