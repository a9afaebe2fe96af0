//go:build released

package main

import (
	"context"
	"log"

	"github.com/msgflux-go/msgflux"
)

// The release has no tenants, shared limits or holds.

func shareOptions() []msgflux.ConsumerOption    { return nil }
func tenantOptions(int) []msgflux.PublishOption { return nil }

func (*worker) callPartner(string, msgflux.Delivery) error { return nil }

func (*worker) obeyHolds(_ context.Context, command string) string {
	log.Fatalf("unknown command %q", command)
	return ""
}
