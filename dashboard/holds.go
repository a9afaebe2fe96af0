package dashboard

import (
	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/store"
)

type heldPage struct {
	Consumer, Prefix string
	Holds            []store.Hold
	Pager            pager
}

func (v *visit) heldTenants() error {
	page := heldPage{Consumer: v.query.Get("consumer"), Prefix: v.query.Get("prefix")}
	total := v.figure(page.Consumer, page.Prefix == "", func(c store.ConsumerStatus) int64 { return c.HeldTenants })
	holds, next, err := v.client.HeldTenants(v.r.Context(), page.Consumer, page.Prefix, admin.Page{Cursor: v.query.Get("cursor")})
	for i := 0; i < len(holds) && err == nil; i++ {
		err = v.redactHold(&holds[i])
	}
	page.Holds, page.Pager = holds, v.pager(next).counted(total())
	return render(v, "held", frame[heldPage]{Title: "Held tenants", Tab: "consumers", Body: page}, err)
}

// resumeTenant takes an address without a tenant for the empty one, since links leave
// empty values out.
func (v *visit) resumeTenant() error {
	consumer, tenant := v.query.Get("consumer"), v.query.Get("tenant")
	if err := v.client.ResumeTenant(v.r.Context(), consumer, tenant); err != nil {
		return err
	}
	return v.finish(link("page", "held", "consumer", consumer), "done", "resume-tenant", "of", tenant)
}
