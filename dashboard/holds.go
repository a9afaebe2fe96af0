package dashboard

import (
	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/store"
)

type heldPage struct {
	Consumer, Prefix, Cursor string
	Holds                    []store.Hold
	Pager                    pager
}

func (v *visit) heldTenants() error {
	page := heldPage{Consumer: v.query.Get("consumer"), Prefix: v.query.Get("prefix"), Cursor: v.query.Get("cursor")}
	holds, next, err := v.client.HeldTenants(v.r.Context(), page.Consumer, page.Prefix, admin.Page{Cursor: page.Cursor})
	for i := 0; i < len(holds) && err == nil; i++ {
		err = v.redactHold(&holds[i])
	}
	page.Holds, page.Pager = holds, v.pager(next)
	return render(v, "held", frame[heldPage]{Title: "Held tenants", Tab: "consumers", Body: page}, err)
}

// resumeTenant returns to the page of the list that the button was on. Links leave
// empty values out, so an address without a tenant means the empty one.
func (v *visit) resumeTenant() error {
	if err := v.client.ResumeTenant(v.r.Context(), v.query.Get("consumer"), v.query.Get("tenant")); err != nil {
		return err
	}
	return v.redirect(amend(v.query, "page", "held", "done", "resume-tenant", "do", "", "tenant", ""))
}
