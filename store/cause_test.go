package store_test

import (
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/msgflux-go/msgflux/store"
)

func TestCause(t *testing.T) {
	// The texts of one row have one cause, which no other row has.
	alike := [][]string{
		{"dial tcp 10.0.0.7:5432: connect: connection refused", "dial tcp [::1]:80: connect: connection refused", "dial tcp db.internal:6432: connect: connection refused"},
		{"read tcp 127.0.0.1:50122->10.1.2.3:443: i/o timeout", "read tcp 127.0.0.1:4->10.1.2.30:443: i/o timeout"},
		{
			"order 8812: card declined", "order 404: card declined", "order ORD-17: card declined", "order ord_8f3k2: card declined", "order cus_NffrFeUfNVxHib: card declined",
			"order 0198c5f2-7d3a-7abc-9def-0123456789ab: card declined", "order abcdefab-cdef-4abc-abcd-abcdefabcdef: card declined", "order 01ARZ3NDEKTSV4RRFFQ69G5FAV: card declined",
		},
		{"order 8812: card expired"},
		{`Post "https://a.example/hooks/1?x=2": HTTP 404`, `Post "http://b.test:8080/": HTTP 404`},
		{`Post "https://a.example/hooks/1?x=2": HTTP 503`},
		{"unexpected status code: 404 for 17"}, {"unexpected status code: 503 for 17"},
		{"the partner said 404 Not Found"}, {"the partner said 503 Service Unavailable"},
		{"only 404 Widgets are left", "only 503 Widgets are left"},
		{"no mailbox ann@example.com", "no mailbox bob.b+x@mail.example.org"},
		{"lookup hooks.acme.com: no such host", "lookup globex.io: no such host"},
		{
			"expired at 2026-03-14T09:30:00Z.", "expired at 2026-12-01 23:01:02.5 +0100 CET m=+0.004.", "expired at 2026-03-14.",
			"expired at Sat, 14 Mar 2026 09:30:00 GMT.",
		},
		{"took 1.5s, above 250ms", "took 2m3.04s, above 1µs"},
		{"charge of 1,299.00 failed", "charge of 5 failed"},
		{"duplicate key (SQLSTATE 23505)"}, {"duplicate key (SQLSTATE 40001)"},
		{""},
	}
	seen := map[string]bool{}
	for _, texts := range alike {
		cause := store.Cause(texts[0])
		if seen[cause] || cause == "" {
			t.Errorf("%q has the cause %q, which does not tell it apart", texts[0], cause)
		}
		seen[cause] = true
		for _, text := range texts[1:] {
			if got := store.Cause(text); got != cause {
				t.Errorf("%q has the cause %q, want %q", text, got, cause)
			}
		}
	}
	if got, want := store.Cause("x509: certificate of order 17 has expired"), "x509: certificate of order <n> has expired"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	for _, long := range []string{strings.Repeat("é", 2000), strings.Repeat("1 ", 2000)} {
		if got := store.Cause(long); len(got) > store.MaxCauseBytes || !utf8.ValidString(got) || strings.Contains(got, "1") {
			t.Errorf("a long text has the cause %q", got)
		}
	}
}
