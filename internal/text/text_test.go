package text

import (
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/msgflux-go/msgflux/store"
)

func storable(s string, limit int) bool {
	return s != "" && len(s) <= limit && utf8.ValidString(s) && strings.IndexByte(s, 0) < 0
}

func addSeeds(f *testing.F) {
	for _, seed := range []string{
		"", "billing", " a", "a\tb", "a\x00", "\xff", "é", strings.Repeat("n", 255), strings.Repeat("n", 256),
		strings.Repeat("\x00", 4096), strings.Repeat("€", 2000), strings.Repeat("\xff", 5000),
	} {
		f.Add(seed)
	}
}

func FuzzNames(f *testing.F) {
	addSeeds(f)
	f.Fuzz(func(t *testing.T, s string) {
		if accepted := CheckID(s) == nil; accepted != storable(s, store.MaxNameBytes) {
			t.Fatalf("CheckID(%q) accepted it: %v", s, accepted)
		}
		err := CheckName(s)
		if err == nil && (CheckID(s) != nil || strings.ContainsAny(s, "\t\n\x1b") || s[0] == ' ') {
			t.Fatalf("CheckName accepted %q", s)
		}
		if err != nil && !storable(err.Error(), 4096) {
			t.Fatalf("the refusal of %q is not clean itself: %q", s, err)
		}
	})
}

func FuzzCleanError(f *testing.F) {
	addSeeds(f)
	f.Fuzz(func(t *testing.T, s string) {
		clean := CleanError(s)
		if !storable(clean, store.MaxErrorBytes) || storable(s, store.MaxErrorBytes) && clean != s {
			t.Fatalf("%q became %q", s, clean)
		}
	})
}
