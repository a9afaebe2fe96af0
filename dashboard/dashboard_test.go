package dashboard_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"html"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/dashboard"
	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

type site struct {
	seed.Store
	t       *testing.T
	client  *admin.Client
	handler http.Handler
}

func siteOver(t *testing.T, st store.Store, opts ...dashboard.Option) site {
	client, err := admin.New(st)
	if err != nil {
		t.Fatal(err)
	}
	return site{seed.Store{Store: st}, t, client, dashboard.New(client, opts...)}
}

// newSite has the dead letter m1 and the schedule s1.
func newSite(t *testing.T, opts ...dashboard.Option) site {
	s := siteOver(t, memstore.New(), opts...)
	s.Route("billing", "Order")
	msg := seed.Message("m1", "Order", "k", `{"card":"4242","note":"<injected>"}`)
	msg.Headers = []byte(`{"token":"t0ps3cret"}`)
	s.Dead("billing", "declined <injected>", msg)
	s.Schedule(seed.Message("s1", "Order", "k", "{}"), time.Now().Add(time.Hour))
	return s
}

func (s site) send(method, query string, headers ...string) *httptest.ResponseRecorder {
	r := httptest.NewRequest(method, "/", nil)
	r.URL.RawQuery = strings.TrimPrefix(query, "?")
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	w := httptest.NewRecorder()
	s.handler.ServeHTTP(w, r)
	return w
}

// want checks an answer's status and text, and returns the text.
func (s site) want(method, query string, status int, parts ...string) string {
	s.t.Helper()
	w := s.send(method, query)
	body := html.UnescapeString(w.Body.String())
	if w.Code != status {
		s.t.Fatalf("%s %.80s: status %d, want %d:\n%s", method, query, w.Code, status, body)
	}
	for _, part := range parts {
		if !strings.Contains(body, part) {
			s.t.Errorf("%s %.80s lacks %q:\n%s", method, query, part, body)
		}
	}
	return body
}

// state sums up all that an action could change.
func (s site) state() string {
	consumers, err := s.client.Consumers(s.t.Context())
	schedules, _, err2 := s.client.Schedules(s.t.Context(), "", admin.Page{})
	if err != nil || err2 != nil {
		s.t.Fatal(err, err2)
	}
	c := consumers[0]
	return fmt.Sprintf("dead %d, pending %d, paused %v, scheduled %d", c.Dead, c.Pending, c.Paused, len(schedules))
}

const untouched = "dead 1, pending 0, paused false, scheduled 1"

func (s site) wantState(want string) {
	s.t.Helper()
	if got := s.state(); got != want {
		s.t.Errorf("state is %q, want %q", got, want)
	}
}

func capture(t *testing.T, pattern, body string) string {
	t.Helper()
	m := regexp.MustCompile(pattern).FindStringSubmatch(body)
	if m == nil {
		t.Fatalf("nothing matches %s in:\n%s", pattern, body)
	}
	return m[1]
}

var (
	pages = []string{"", "page=dead", "page=letters", "page=schedules", "page=message&q=m1", "page=message&q=s1", "page=message&q=k",
		"page=consumer&consumer=billing&span=day", "page=deliveries&consumer=billing&state=dead", "page=tenants&consumer=billing", "page=periodic", "page=processes",
	}
	actions = map[string]string{
		"do=replay&id=m1": "dead 0, pending 1, paused false, scheduled 1",
		"do=discard&consumer=billing&confirmed=yes": "dead 0, pending 0, paused false, scheduled 1",
		"do=pause&consumer=billing":                 "dead 1, pending 0, paused true, scheduled 1",
		"do=cancel&id=s1&confirmed=yes":             "dead 1, pending 0, paused false, scheduled 0",
		"do=run-now&id=s1":                          "dead 1, pending 1, paused false, scheduled 0",
		"do=erase&key=k&confirmed=yes":              "dead 0, pending 0, paused false, scheduled 0",
	}
)

func TestActionsNeedAPostFromTheSameOrigin(t *testing.T) {
	for query, after := range actions {
		s := newSite(t, dashboard.WithActions())
		s.send("GET", query)
		s.send("HEAD", query)
		s.want("PUT", query, http.StatusMethodNotAllowed)
		for _, header := range [][]string{{"Sec-Fetch-Site", "cross-site"}, {"Origin", "https://other.example"}} {
			if w := s.send("POST", query, header...); w.Code != http.StatusForbidden {
				t.Errorf("%s with %s: status %d", query, header, w.Code)
			}
		}
		s.wantState(untouched)

		w := s.send("POST", query, "Sec-Fetch-Site", "same-origin")
		s.want("GET", w.Header().Get("Location"), http.StatusOK, `class="notice"`)
		s.wantState(after)
	}
}

func TestReadOnlyByDefault(t *testing.T) {
	s := newSite(t)
	for query := range actions {
		s.want("POST", query, http.StatusForbidden, "read-only", "--actions")
	}
	s.wantState(untouched)
	for _, query := range pages {
		if body := s.want("GET", query, http.StatusOK, "--actions"); strings.Contains(body, "do=") {
			t.Errorf("%q offers an action", query)
		}
	}
}

func TestDestroyingNeedsConfirmation(t *testing.T) {
	s := newSite(t, dashboard.WithActions())
	s.want("POST", "do=discard&id=m1", http.StatusOK, "Discard 1 dead letter?")
	s.want("POST", "do=cancel&id=s1", http.StatusOK, "cannot be undone")
	s.want("POST", "do=erase&key=k", http.StatusOK, "Erase 2 messages?")
	s.want("POST", "do=backfill&consumer=billing", http.StatusOK, "Backfill?")
	s.want("POST", "do=discard&confirmed=yes", http.StatusBadRequest, "filter is empty")
	s.want("POST", "do=discard&confirmed=yes&type=Order&consumer=%zz", http.StatusBadRequest, "malformed")
	s.wantState(untouched)
}

func TestOnlyWhatWasCountedIsDiscarded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSite(t, dashboard.WithActions())
		post := capture(t, `method="post" action="([^"]+)"`, s.want("GET", "do=discard&since=1h", http.StatusOK, "Discard 1 dead letter?", "all of them"))
		time.Sleep(2 * time.Hour)
		s.Dead("billing", "later", seed.Numbered("late", "Order", 2)...)
		s.want("POST", post, http.StatusSeeOther)
		s.wantState("dead 2, pending 0, paused false, scheduled 1")
	})
}

func TestRedaction(t *testing.T) {
	s := newSite(t, dashboard.WithCredentialsShown(), dashboard.WithRedaction(func(r *http.Request, msg *admin.Message) {
		if r.Header.Get("Role") != "auditor" {
			msg.Payload = bytes.ReplaceAll(msg.Payload, []byte("4242"), []byte("****"))
			delete(msg.Headers, "token")
		}
	}))
	s.Publish(seed.Message("corrupt", "Order", "k", `{"card":"42 42`))
	s.want("GET", "page=message&id=m1", http.StatusOK, "****")
	for _, query := range append(pages, "page=message&id=corrupt") {
		if body := s.want("GET", query, http.StatusOK); regexp.MustCompile(`"42 ?42|t0ps3cret`).MatchString(body) {
			t.Errorf("%q shows a secret:\n%s", query, body)
		}
	}
	if body := s.send("GET", "page=message&id=m1", "Role", "auditor").Body.String(); !strings.Contains(body, "t0ps3cret") {
		t.Error("the hook could not let an auditor through")
	}
}

func TestANilRedactionHidesEverything(t *testing.T) {
	s := newSite(t, dashboard.WithRedaction(nil))
	if body := s.want("GET", "page=message&id=m1", http.StatusOK, "billing"); regexp.MustCompile(`"4242|t0ps3cret`).MatchString(html.UnescapeString(body)) {
		t.Errorf("the page shows a secret:\n%s", body)
	}
}

func TestAwkwardPayloadsAreShown(t *testing.T) {
	s := newSite(t)
	corrupt := seed.Message("corrupt", "Order", "", "\x00\xffabc")
	corrupt.Encoding, corrupt.Headers = codec.Brotli, []byte("[")
	s.Publish(corrupt, seed.Message("huge", "Order", "", `"`+strings.Repeat("x", 4<<20)+`"`))
	s.want("GET", "page=message&id=corrupt", http.StatusOK, "cut short", `\u0000\xffabc`, "headers are corrupt", "billing")
	if body := s.want("GET", "page=message&id=huge", http.StatusOK, "Only the start"); len(body) > 300<<10 {
		t.Errorf("the page has %d bytes", len(body))
	}
}

func TestPagesLeadOnAndKeepTheirFilter(t *testing.T) {
	s := newSite(t)
	s.Dead("billing", "a & b", seed.Numbered("n", "Order", 51)...)
	s.Dead("billing", "other", seed.Numbered("other", "Order", 1)...)
	next := capture(t, `rel="next" href="([^"]+)"`, s.want("GET", "page=letters&error=a+%26+b", http.StatusOK, ">n0<", ">n49<"))
	if body := s.want("GET", next, http.StatusOK, ">n50<", "Previous page", "Page 2 · 51 in all"); regexp.MustCompile(`>n49<|other0|Next page`).MatchString(body) {
		t.Errorf("the last page has too much:\n%s", body)
	}
}

type broken struct {
	store.Store
	store.Admin
}

func (b broken) Capabilities() store.Capabilities { return store.Capabilities{Admin: b} }

func (broken) Consumers(context.Context) ([]store.ConsumerStatus, error) {
	return nil, errors.New("connection refused")
}

func (broken) DeadGroups(context.Context, store.DeadGroupsRequest) ([]store.DeadGroup, error) {
	return nil, errors.New("connection refused")
}

func TestEmptyAndErrorStates(t *testing.T) {
	empty := siteOver(t, memstore.New())
	empty.want("GET", "", http.StatusOK, "No consumers yet")
	empty.want("GET", "page=dead", http.StatusOK, "No dead letters")
	empty.want("GET", "page=schedules", http.StatusOK, "Nothing is scheduled")
	empty.want("GET", "page=message", http.StatusOK, "Search by id or key")
	siteOver(t, broken{}).want("GET", "", http.StatusServiceUnavailable, "The store failed", "connection refused")

	s := newSite(t)
	s.want("GET", "page=dead&consumer=biling", http.StatusNotFound, `value="biling"`, `known ones are "billing"`)
	s.want("GET", "page=dead&since=2026-03-01+09:30", http.StatusBadRequest, "without its zone")
	s.want("GET", "page=message&q=nobody", http.StatusNotFound, "purged")
	s.want("GET", "page=nowhere", http.StatusNotFound)
	s.want("GET", "asset=../templates/layout.html", http.StatusNotFound)
	s.want("GET", "q="+strings.Repeat("x", 130<<10), http.StatusRequestURITooLong)
}

func FuzzRequest(f *testing.F) {
	for _, query := range pages {
		f.Add(query, false)
	}
	for query := range actions {
		f.Add(query, false)
		f.Add(query, true)
	}
	for _, query := range []string{
		"page=letters&cursor=ZDE6YmlsbGluZw&since=2h&until=now", "page=schedules&cursor=czkyMjMzNzIwMzY4NTQ3NzU4MDc6YQ", "page=dead&group=<injected>",
		"page=dead&error=%00&type=%ff", "page=message&q=%22><injected>%ff", "done=<injected>&n=-1", "asset=style.css&v=1", "do=replay&since=0001-01-01", "%", "a;b",
		heldPage + "&prefix=%22><injected>&cursor=aDA6YQ", resumeTenant,
		"done=cancel&of=<injected>", "page=letters&cursor=x&p=99999999999&trail=a+b", "page=dead&cursor=-1", "do=backfill&consumer=billing&cursor=YjE6MQ",
		"page=message&q=m1&back=//other.example", "page=message&q=k&cursor=azk5OTk5OnNraXA", "span=x",
	} {
		f.Add(query, false)
	}
	f.Fuzz(func(t *testing.T, query string, post bool) {
		s, method := newSite(t, dashboard.WithActions()), "GET"
		if post {
			method = "POST"
		}
		w := s.send(method, query)
		if w.Code >= 500 || bytes.Contains(w.Body.Bytes(), []byte("<injected")) || !utf8.Valid(w.Body.Bytes()) {
			t.Errorf("status %d:\n%s", w.Code, w.Body)
		}
		if policy := w.Header().Get("Content-Security-Policy"); !strings.HasPrefix(policy, "default-src 'none'") {
			t.Errorf("policy is %q", policy)
		}
		if to := w.Header().Get("Location"); to != "" && to[0] != '?' {
			t.Errorf("redirected away, to %q", to)
		}
		if w.Code != http.StatusSeeOther || !post {
			s.wantState(untouched)
		}
	})
}
