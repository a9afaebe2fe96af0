package main

import (
	"context"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

type limitJSON struct {
	Concurrency int     `json:"concurrency"`
	PerSecond   float64 `json:"per_second"`
	Burst       int     `json:"burst"`
}

func limitToJSON(l store.Limit) limitJSON { return limitJSON{l.Concurrency, l.PerSecond, l.Burst} }

type holdJSON struct {
	Since       time.Time `json:"since"`
	NextProbeAt time.Time `json:"next_probe_at"`
	Error       string    `json:"error"`
}

type heldTenantJSON struct {
	Tenant string `json:"tenant"`
	*holdJSON
}

func holdToJSON(h *store.Hold) *holdJSON {
	if h == nil {
		return nil
	}
	return &holdJSON{h.Since.UTC(), h.Until.UTC(), h.Error}
}

// printTraits writes what sets a consumer apart or keeps its work back, if anything does.
func (in *invocation) printTraits(c store.ConsumerStatus) {
	var rows [][]string
	add := func(name, value string) {
		if value != "" {
			rows = append(rows, []string{"  " + name, value})
		}
	}
	if c.Share.Fair {
		add("Fair", "tenants take turns")
	}
	if slices.ContainsFunc(c.Types, func(t store.TypeStatus) bool { return t.Broadcast }) {
		add("Types", human.Types(c))
	}
	add("Debounce", human.Debounce(c.Debounce))
	add("Shared limit", human.Limit(c.Share.Consumer))
	add("Tenant limit", human.Limit(c.Share.Tenant))
	if c.HeldTenants > 0 {
		add("Held tenants", human.Number(c.HeldTenants)+`, which "msgflux held" lists`)
	}
	if c.Hold != nil {
		add("Held since", moment(c.Hold.Since))
		add("Next probe", human.Time(c.Hold.Until)+" ("+human.NextProbe(*c.Hold, time.Now())+")")
		add("Error", c.Hold.Error)
	}
	if len(rows) > 0 {
		in.out.verbatim("\n")
		in.out.linef("Consumer %s", c.Name)
		in.out.table(rows)
	}
}

func (in *invocation) held(ctx context.Context) error {
	consumer, err := in.subject("consumer", in.filter.Consumer)
	if err != nil {
		return err
	}
	counted := in.countOf(ctx, consumer, in.prefix == "", func(c store.ConsumerStatus) int64 { return c.HeldTenants })
	holds, next, err := in.client.HeldTenants(ctx, consumer, in.prefix, in.page)
	total := counted()
	switch {
	case err != nil:
		return err
	case in.json:
		return writeJSON(in.out, struct {
			Tenants []heldTenantJSON `json:"held_tenants"`
			Next    string           `json:"next_cursor"`
			totalJSON
		}{mapped(holds, func(h store.Hold) heldTenantJSON { return heldTenantJSON{h.Scope.Tenant, holdToJSON(&h)} }), next, total})
	case len(holds) == 0 && (in.prefix != "" || in.page.Cursor != ""):
		in.out.linef("No held tenants match.")
		return nil
	case len(holds) == 0:
		in.out.linef("No tenant of %s is held.", consumer)
		return nil
	}
	rows := [][]string{{"TENANT", "HELD SINCE", "NEXT PROBE", "ERROR"}}
	for _, h := range holds {
		rows = append(rows, []string{human.Tenant(h.Scope.Tenant), moment(h.Since), human.NextProbe(h, time.Now()), human.Clip(h.Error, 160)})
	}
	in.out.table(rows)
	in.notePage(len(holds), total, next)
	return nil
}

func (in *invocation) resumeTenant(ctx context.Context, tenant string) error {
	consumer, err := in.subject("consumer", in.filter.Consumer)
	if err != nil {
		return err
	}
	// Of the names that start with the tenant's, its own comes first.
	holds, _, err := in.client.HeldTenants(ctx, consumer, tenant, admin.Page{Limit: 1})
	if err != nil {
		return err
	}
	wasHeld := len(holds) > 0 && holds[0].Scope.Tenant == tenant
	if wasHeld {
		if err := in.client.ResumeTenant(ctx, consumer, tenant); err != nil {
			return err
		}
	}
	switch {
	case in.json:
		return writeJSON(in.out, struct {
			Consumer string `json:"consumer"`
			Tenant   string `json:"tenant"`
			WasHeld  bool   `json:"was_held"`
		}{consumer, tenant, wasHeld})
	case wasHeld:
		in.out.linef("Lifted the hold on tenant %s of %s.", human.Tenant(tenant), consumer)
	default:
		in.out.linef("Tenant %s of %s was not held, so nothing changed.", human.Tenant(tenant), consumer)
	}
	return nil
}
