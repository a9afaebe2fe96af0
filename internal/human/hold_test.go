package human

import (
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

func TestWordingOfTenantsLimitsAndProbes(t *testing.T) {
	for _, c := range [][2]string{
		{Tenant("zoë/注文"), "zoë/注文"},
		{Tenant(""), "(no tenant)"},
		{Tenant("(no tenant)"), `"(no tenant)"`},
		{Tenant("acme "), `"acme "`},
		{Tenant("a\n\x1b\u202e\u00a0"), `"a\n\x1b\u202e\u00a0"`},
		{Tenant(`a\n`), `"a\\n"`},
		{Limit(store.Limit{}), ""},
		{Limit(store.Limit{Concurrency: 1000}), "1,000 at once"},
		{Limit(store.Limit{PerSecond: 1.0 / 60, Burst: 1}), "0.0166667/s (burst 1)"},
		{Limit(store.Limit{Concurrency: 8, PerSecond: 25000, Burst: 10}), "8 at once, 25000/s (burst 10)"},
		{NextProbe(store.Hold{Until: now.Add(20 * time.Second)}, now), "in 20s"},
		{NextProbe(store.Hold{Until: now}, now), "due"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %q, want %q", c[0], c[1])
		}
	}
}
