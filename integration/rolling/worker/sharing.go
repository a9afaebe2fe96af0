//go:build !released

package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/admin"
)

var fair = flag.Bool("fair", false, "give messages tenants, and consumers a limit for each tenant")

func shareOptions() []msgflux.ConsumerOption {
	if !*fair {
		return nil
	}
	return []msgflux.ConsumerOption{msgflux.WithTenantLimit(msgflux.Limit{Concurrency: 2, PerSecond: 1000, Burst: 10})}
}

// tenantOptions gives the nth task its tenant. Each key is used by every tenant.
func tenantOptions(n int) []msgflux.PublishOption {
	if !*fair {
		return nil
	}
	tenants := []string{"", "acme", "acme", "globex", "globex"}
	return []msgflux.PublishOption{msgflux.WithTenant(tenants[n%len(tenants)])}
}

// callPartner raises holds during an outage. They last longer than any test. The empty tenant
// is among those held, since it has all that the release publishes.
func (w *worker) callPartner(consumer string, d msgflux.Delivery) error {
	switch {
	case !w.outage.Load():
	case consumer == "latest":
		return msgflux.Unavailable(time.Hour, errPlanned)
	case d.Tenant == "", d.Tenant == "acme" && consumer == "plain":
		return msgflux.TenantUnavailable(time.Hour, errPlanned)
	}
	return nil
}

// obeyHolds lists the holds. The command "resume" lifts them too.
func (w *worker) obeyHolds(ctx context.Context, command string) string {
	if command != "holds" && command != "resume" {
		log.Fatalf("unknown command %q", command)
	}
	var held []string
	for _, c := range must(w.ops.Consumers(ctx)) {
		if c.Hold != nil {
			held = append(held, c.Name)
		}
		tenants, _, err := w.ops.HeldTenants(ctx, c.Name, "", admin.Page{})
		check(err)
		for _, h := range tenants {
			if held = append(held, fmt.Sprintf("%s/%q", c.Name, h.Scope.Tenant)); command == "resume" {
				check(w.ops.ResumeTenant(ctx, c.Name, h.Scope.Tenant))
			}
		}
		if command == "resume" {
			check(w.ops.Resume(ctx, c.Name))
		}
	}
	return strings.Join(held, " ")
}
