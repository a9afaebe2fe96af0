package human

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Tenant writes a tenant's name so that no two tenants look alike. A name with a
// space, a quote or anything unprintable in it is quoted, as in Go.
func Tenant(name string) string {
	if name == "" {
		return "(no tenant)"
	}
	if quoted := strconv.Quote(name); quoted != `"`+name+`"` || strings.Contains(name, " ") {
		return quoted
	}
	return name
}

// Limit writes a limit, as in "8 at once, 50/s (burst 10)". It is empty if there is none.
func Limit(l store.Limit) string {
	var parts []string
	if l.Concurrency > 0 {
		parts = append(parts, Number(int64(l.Concurrency))+" at once")
	}
	if l.PerSecond > 0 {
		parts = append(parts, fmt.Sprintf("%.6g/s (burst %s)", l.PerSecond, Number(int64(l.Burst))))
	}
	return strings.Join(parts, ", ")
}

// NextProbe writes when a hold lets its next probe go, as in "in 20s". Once that
// time has come it is "due", since the probe may be running or may lack a message.
func NextProbe(h store.Hold, now time.Time) string {
	if !h.Until.After(now) {
		return "due"
	}
	return "in " + Duration(h.Until.Sub(now))
}
