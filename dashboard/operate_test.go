package dashboard_test

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/dashboard"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/store"
)

func (s site) with(alter func(*store.Capabilities)) site {
	return siteOver(s.t, seed.Altered(s.Store, alter), dashboard.WithActions())
}

// post takes an action that must finish, and returns the page that it leads to.
func (s site) post(query string, parts ...string) string {
	s.t.Helper()
	w := s.send("POST", query)
	if w.Code != http.StatusSeeOther {
		s.t.Fatalf("POST %s: status %d:\n%s", query, w.Code, w.Body)
	}
	s.want("GET", w.Header().Get("Location"), http.StatusOK, parts...)
	return w.Header().Get("Location")
}

const postAddress = `method="post" action="([^"]+)"`

func TestAConfirmationMayBeSentTwice(t *testing.T) {
	for ask, second := range map[string]string{
		"do=discard&group=GROUP": "None was left to discard",
		"do=replay&group=GROUP&back=" + url.QueryEscape("?page=letters&group=GROUP"): "Nothing is left in this group",
		"do=cancel&id=s1": `Cancelled the message "s1"`,
		"do=erase&id=m1":  "An earlier click",
	} {
		s := newSite(t, dashboard.WithActions())
		ask = strings.ReplaceAll(ask, "GROUP", capture(t, `group=(\w+)`, s.want("GET", "page=dead", http.StatusOK)))
		post := capture(t, postAddress, s.want("GET", ask, http.StatusOK))
		s.post(post)
		s.post(post, second)
	}
}

func TestAnActionGoesBackOnlyToAPage(t *testing.T) {
	s := newSite(t, dashboard.WithActions())
	for back, want := range map[string]string{
		"?page=consumer&consumer=billing&span=day": "?consumer=billing&done=pause&of=billing&page=consumer&span=day",
		"https://other.example/":                   "?done=pause&of=billing",
		"?do=erase&id=m1&asset=live.js":            "?done=pause&id=m1&of=billing",
	} {
		if got := s.post("do=pause&consumer=billing&back="+url.QueryEscape(back), "Paused billing in every process"); got != want {
			t.Errorf("from %s it went to %s, want %s", back, got, want)
		}
	}
	s.omits("done=pause&of=nobody", "Paused nobody")
	s.post("do=resume&consumer=billing", "Resumed billing")
	s.omits("done=pause&of=billing", "Paused billing")
}

func TestEveryPageOfALongListLeadsBack(t *testing.T) {
	s := newSite(t)
	s.Publish(seed.Numbered("n", "Order", 160)...)
	pages := []string{"?consumer=billing&page=deliveries"}
	for range 3 {
		pages = append(pages, capture(t, `rel="next" href="([^"]+)"`, s.want("GET", pages[len(pages)-1], http.StatusOK, "160 in all")))
	}
	for i := 3; i > 0; i-- {
		if got := capture(t, `rel="prev" href="([^"]+)"`, s.want("GET", pages[i], http.StatusOK)); got != pages[i-1] {
			t.Errorf("page %d leads back to %s, want %s", i+1, got, pages[i-1])
		}
	}
}

// slow takes a second for each batch, and fails while it is down.
type slow struct {
	store.Operator
	down bool
}

func (o *slow) Backfill(ctx context.Context, req store.BackfillRequest) (store.BackfillResult, error) {
	if time.Sleep(time.Second); o.down {
		return store.BackfillResult{}, errors.New("disk full")
	}
	req.Limit = 10
	return o.Operator.Backfill(ctx, req)
}

func TestALongActionGoesByTurnsAndSurvivesAFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSite(t)
		s.Publish(seed.Numbered("n", "Order", 34)...)
		s.Route("search", "Order")
		s.Order("search", store.Ordered)
		operator := &slow{Operator: s.Capabilities().Operator}
		s = s.with(func(c *store.Capabilities) { c.Operator = operator })

		post := capture(t, postAddress, s.want("GET", "do=backfill&consumer=search&since=1h", http.StatusOK, "may run after a newer one"))
		post = capture(t, postAddress, s.want("POST", post, http.StatusOK, "Queued 20 messages.", `value="20" max="35"`))
		s.Complete(s.Take("search", "Order", 100))
		s.want("GET", post, http.StatusOK, "Continue the backfill?")
		operator.down = true
		post = capture(t, postAddress, s.want("POST", post, http.StatusServiceUnavailable, "Queued 20 messages.", "disk full"))
		operator.down = false
		s.post(post, "Queued 35 messages.")
		if got := len(s.Take("search", "Order", 100)); got != 15 {
			t.Errorf("the second turn queued %d, want 15", got)
		}
	})
}

type noHistory struct{ store.History }

func (noHistory) Read(context.Context, store.HistoryRequest) (store.HistoryResult, error) {
	return store.HistoryResult{}, errors.New("relation is locked")
}

func TestAFailingPartSpoilsOnlyItsCardAndIsToldOnce(t *testing.T) {
	s := newSite(t).with(func(c *store.Capabilities) { c.History = noHistory{} })
	for _, query := range []string{"", "page=consumer&consumer=billing"} {
		if body := s.want("GET", query, http.StatusOK, "1 given up", "The database reported an error"); strings.Count(body, "relation is locked") != 1 {
			t.Errorf("%q does not give the driver's text once:\n%s", query, body)
		}
	}
	s = newSite(t).with(func(c *store.Capabilities) { c.Admin = broken{} })
	s.want("GET", "", http.StatusServiceUnavailable, "The store failed", "Outcomes per minute")
}

func TestAStoreWithAdminAloneKeepsItsPages(t *testing.T) {
	s := newSite(t).with(func(c *store.Capabilities) { *c = store.Capabilities{Admin: c.Admin} })
	s.want("GET", "", http.StatusOK, "dying", "lacks the History capability")
	s.want("GET", "page=consumer&consumer=billing", http.StatusOK, "dying", "lacks the Inspector capability")
	s.want("GET", "page=processes", http.StatusNotImplemented, "Not available with this store")
	s.want("GET", "page=schedules", http.StatusOK, ">s1<")
	s.want("GET", "page=message&q=k", http.StatusOK, ">m1<")
	group := "&group=" + capture(t, `group=(\w+)`, s.want("GET", "page=dead", http.StatusOK))
	s.want("GET", "page=letters"+group, http.StatusOK, ">m1<")
	s.post(capture(t, postAddress, s.want("GET", "do=replay"+group, http.StatusOK)), "Replayed 1 dead letter")
}

func TestExpiryDebounceAndBroadcastsAreShown(t *testing.T) {
	s := newSite(t, dashboard.WithActions())
	s.Broadcast("cache", "Order")
	s.Order("billing", store.LatestOnly)
	if err := s.Capabilities().Debouncer.SetDebounces(t.Context(), map[string]store.Debounce{"billing": {Quiet: 500 * time.Millisecond, MaxWait: time.Minute}}); err != nil {
		t.Fatal(err)
	}
	code := seed.Message("code", "Order", "", "{}")
	code.TTL = time.Microsecond
	s.Publish(code)
	s.want("GET", "", http.StatusOK, "debounced", "Order (broadcast)", `data-key="cache" class="is-ok"`)
	s.omits("", "Pause cache")
	s.want("GET", "page=consumer&consumer=billing", http.StatusOK, "quiet for 500ms, or after 1m")
	s.Take("billing", "Order", 1)
	s.want("GET", "page=message&id=code", http.StatusOK, "TTL of 1µs", "<dt>Due</dt>", `pill expired">expired`)
	s.want("POST", "do=run-now&id=code", http.StatusConflict, "already ended as expired")
}
