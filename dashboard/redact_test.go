package dashboard_test

import (
	"bytes"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/dashboard"
	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/memstore"
)

func (s site) omits(query string, parts ...string) {
	s.t.Helper()
	body := s.want("GET", query, http.StatusOK)
	for _, part := range parts {
		if strings.Contains(body, part) || strings.Contains(body, url.QueryEscape(part)) {
			s.t.Errorf("%s shows %q:\n%s", query, part, body)
		}
	}
}

func TestCredentialsAreHiddenUnlessAskedFor(t *testing.T) {
	const page = "page=message&id=m1"
	for _, s := range []site{newSite(t), newSite(t, dashboard.WithRedaction(func(*http.Request, *admin.Message) {}))} {
		s.want("GET", page, http.StatusOK, "<dt>token</dt><dd>[hidden]</dd>")
		s.omits(page, "t0ps3cret")
	}
	newSite(t, dashboard.WithCredentialsShown()).want("GET", page, http.StatusOK, "t0ps3cret")
}

func TestRedactedValuesAreHiddenInErrorsAndKeys(t *testing.T) {
	const payload = `{"card":4111111111111111,"cvv":"737","email":"ada@example.com","notes":["say \"sesame\" \u0026 wait"],"n":2}`
	s := siteOver(t, memstore.New(), dashboard.WithActions(), dashboard.WithRedaction(nil))
	s.Route("billing", "Order")
	// A full page of other dead letters stands before the ones that matter.
	s.Dead("billing", "timeout", seed.Numbered("early", "Order", 1000)...)
	msg := seed.Message("m1", "Order", "user/ada@example.com", payload)
	msg.Headers = []byte(`{"tenant":"acme-bank"}`)
	s.Dead("billing", `status 402 from acme-bank: card 4111111111111111 (737) of ada@example.com: "say \"sesame\" & wait"`, msg)
	s.Dead("billing", "cannot read 5500005555555559", seed.Message("corrupt", "Order", msg.Key, `{"email":"ada@example.com","card":5500005555555559,`))
	s.Schedule(seed.Message("s1", "Order", msg.Key, payload), time.Now().Add(time.Hour))

	groups, _, err := s.client.DeadGroups(t.Context(), admin.DeadFilter{ID: "m1"}, 1)
	if err != nil {
		t.Fatal(err)
	}
	secrets, group := []string{"4111111111111111", "(737)", "ada@example.com", "sesame", "acme-bank", "5500005555555559"}, "&group="+groups[0].ID
	for _, query := range []string{"page=dead", "page=letters&error=status", "page=letters" + group, "do=discard" + group, "page=message&id=m1"} {
		s.want("GET", query, http.StatusOK, `status 402 from [hidden]: card [hidden] ([hidden]) of [hidden]: "[hidden]"`)
		s.omits(query, secrets...)
	}
	for _, query := range []string{"page=schedules", "page=message&id=s1", "page=message&id=corrupt", "page=letters&id=corrupt"} {
		s.want("GET", query, http.StatusOK, ">user/[hidden]</span>")
		s.omits(query, secrets...)
	}
	siteOver(t, s.Store.Store).want("GET", "page=message&id=m1", http.StatusOK, "card 4111111111111111 (737)")
}

func TestWhatAHookLeavesInIsShownInErrors(t *testing.T) {
	s := newSite(t, dashboard.WithRedaction(func(_ *http.Request, msg *admin.Message) {
		msg.Payload = bytes.ReplaceAll(msg.Payload, []byte("4242"), []byte("****"))
	}))
	s.Dead("billing", "card 4242 of order-7", seed.Message("m2", "Order", "order-7", `{"card":"4242","order":"order-7"}`))
	s.want("GET", "page=letters", http.StatusOK, "card [hidden] of order-7", ">order-7</a>")
}

func TestAPayloadIsShownAsItWasSent(t *testing.T) {
	s := newSite(t)
	const stored = `"a=1\u0026b=\u003c2\u003e`
	s.Publish(seed.Message("small", "Order", "", stored+`"`), seed.Message("huge", "Order", "", stored+strings.Repeat("x", 1<<20)+`"`))
	for _, id := range []string{"small", "huge"} {
		if body := s.send("GET", "page=message&id="+id).Body.String(); !strings.Contains(body, "a=1&amp;b=&lt;2&gt;") {
			t.Errorf("the %s payload is not shown as text:\n%.3000s", id, body)
		}
	}
}

func TestACauseAndARetryingRowAreRedactedToo(t *testing.T) {
	s := newSite(t, dashboard.WithRedaction(nil))
	const payload, text = `{"street":"Baker Street 221"}`, "cannot ship to Baker Street 221"
	s.Dead("billing", text, seed.Message("m2", "Order", "", payload))
	s.Publish(seed.Message("m3", "Order", "Baker Street 221", payload))
	s.Fail(s.Take("billing", "Order", 1), text, time.Hour)
	for _, query := range []string{"page=dead", "page=deliveries&consumer=billing&state=retrying", "page=consumer&consumer=billing"} {
		s.want("GET", query, http.StatusOK, "cannot ship to [hidden]")
		s.omits(query, "Baker")
	}
}

func TestWhatACodecWroteIsNeverShown(t *testing.T) {
	// The codec's output is JSON by chance, and hides the value that the error repeats.
	msg := seed.Message("sealed", "Order", "ada@example.com", "")
	msg.Payload, msg.Encoding = codec.Name("rot13", []byte(`"nqn@rknzcyr.pbz"`), codec.Plain)
	const page = "page=message&id=sealed"
	plain := newSite(t)
	plain.Dead("billing", "no account for ada@example.com", msg)
	plain.want("GET", page, http.StatusOK, "cannot be read here", "<code>rot13</code>", "17 bytes", "no account for ada@example.com")
	plain.omits(page, "nqn@")

	redacted := siteOver(t, plain.Store.Store, dashboard.WithActions(), dashboard.WithRedaction(func(*http.Request, *admin.Message) {}))
	redacted.want("GET", page, http.StatusOK, "<code>rot13</code>", "17 bytes")
	for _, query := range []string{page, "page=dead", "page=letters", "do=erase&id=sealed"} {
		redacted.omits(query, "nqn@", "ada@", "no account")
	}
}
