package browser_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

func billing() seed.Store {
	st := seed.Store{Store: memstore.New()}
	st.Route("billing", "Order")
	st.Serve("pod", "billing", "Order")
	return st
}

func TestFindAMessageAndReplayIt(t *testing.T) {
	t.Parallel()
	st := billing()
	st.Dead("billing", "card declined", seed.Message("m1", "Order", "order-8812", `{"total":4200}`))
	b := serve(t, st)

	b.open("")
	b.follow(chromedp.SendKeys(chromedp.CSS("[type=search]"), "order-8812 \r"))
	b.wantText("main", "m1", "card declined", `"total": 4200`)
	b.click(".delivery button")
	b.wantText(".notice", "Replayed 1 dead letter.")
	b.wantText(".delivery .pill", "pending")
	if got := st.Take("billing", "Order", 10); len(got) != 1 || got[0].Message.ID != "m1" {
		t.Errorf("billing got %v, want m1 again", got)
	}
}

func TestGroupsAreReplayedAndDiscardedUnderAnyMount(t *testing.T) {
	t.Parallel()
	for name, mount := range map[string]struct{ path, strip string }{
		"slash, not stripped": {"/a/b/", ""},
		"slash, stripped":     {"/a/b/", "/a/b/"},
		"no slash, stripped":  {"/a/b", "/a/b"},
	} {
		t.Run(name, func(t *testing.T) {
			st := billing()
			st.Dead("billing", "timeout", seed.Numbered("a", "Order", 3)...)
			st.Dead("billing", "timeout at the bank", seed.Numbered("b", "Order", 2)...)
			b := serveAt(t, st, mount.path, func(h http.Handler) http.Handler { return http.StripPrefix(mount.strip, h) })

			b.open("")
			if !b.holds(`getComputedStyle(document.body).margin === "0px" && !document.getElementById("pulse").hidden`) {
				t.Error("the style sheet or the script did not load")
			}
			b.click("td a.bad")
			b.click(`.groups li:first-child a[href*="do=replay"]`)
			b.wantText("h1", "Replay 3 dead letters?")
			b.click(".confirm button")
			b.wantText(".notice", "Replayed 3 dead letters.")
			b.click(`.groups a[href*="do=discard"]`)
			b.wantText(".confirm", "Discard 2 dead letters?", "timeout at the bank")
			b.click(".confirm button")
			b.wantText("main", "Discarded 2 dead letters.", "No dead letters")
			if got := st.Take("billing", "Order", 10); len(got) != 3 {
				t.Errorf("billing got %d messages, want 3", len(got))
			}
		})
	}
}

func TestChartFollowsTheBacklogAndAdmitsAnOutage(t *testing.T) {
	t.Parallel()
	st := billing()
	st.Publish(seed.Numbered("a", "Order", 5000)...)
	st.Record("billing", store.Tally{})
	var down atomic.Bool
	b := serveAt(t, st, "/", func(h http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if down.Load() {
				http.Error(w, "deploying", http.StatusBadGateway)
				return
			}
			h.ServeHTTP(w, r)
		})
	})
	b.open("")
	b.do(chromedp.Focus(chromedp.CSS(".do button")))

	st.Publish(seed.Numbered("b", "Order", 20)...)
	b.await(`document.getElementById("backlog").textContent === "5,020"`)
	for _, chart := range []string{".chart", ".trend"} {
		if !b.holds(fmt.Sprintf(`document.querySelector("%s .line").getBoundingClientRect().height > 10`, chart)) {
			t.Errorf("the line in %s does not show a small change in a large backlog", chart)
		}
	}
	if !b.holds(`document.activeElement.textContent === "Pause"`) {
		t.Error("the update took the focus away")
	}

	down.Store(true)
	b.await(`document.getElementById("pulse").textContent.startsWith("Not updating")`)
	down.Store(false)
	b.await(`document.getElementById("pulse").textContent === "Live"`)
	b.click(".do button")
	b.wantText(".status", "paused")
}

func TestHostileTextStaysText(t *testing.T) {
	t.Parallel()
	const attack = `"'></pre></title><img class=injected src=x onerror=window.hit=1><script>window.hit=1</script>&amp;`
	long := attack + strings.Repeat("W", 150)
	st := seed.Store{Store: memstore.New()}
	st.Route(long, long)
	msg := seed.Message(long, long, long, fmt.Sprintf(`{%q: %[1]q}`, long))
	msg.Headers, _ = codec.PackHeaders(map[string]string{long: long})
	st.Dead(long, long, msg, seed.Message("corrupt", long, long, long))
	st.Schedule(seed.Message("later"+attack, long, long, "{}"), time.Now().Add(time.Hour))
	st.Define(long, long, long)
	st.Serve(long, long, long)
	retry := seed.Message("retry"+attack, long, long, "{}")
	retry.Tenant = long
	st.Publish(retry)
	st.Fail(st.Take(long, long, 1), long, time.Hour)
	b := serve(t, st)
	b.look(phone, "dark")

	escaped := url.QueryEscape(long)
	for _, query := range []string{
		"", "?page=dead&error=" + escaped, "?page=letters", "?page=schedules", "?page=message&q=" + escaped,
		"?page=message&id=" + escaped, "?page=message&id=corrupt", "?do=discard&consumer=" + escaped, "?page=dead&consumer=x" + escaped,
		"?page=consumer&consumer=" + escaped, "?page=deliveries&state=retrying&consumer=" + escaped, "?page=tenants&consumer=" + escaped,
		"?page=periodic", "?page=processes", "?do=erase&key=" + escaped, "?do=backfill&consumer=" + escaped, "?done=cancel&of=" + escaped,
	} {
		b.open(query)
		b.wantText("main", `<script>window.hit=1</script>&amp;`)
		if b.holds(`!!(window.hit || document.querySelector(".injected, script:not([src])"))`) {
			t.Errorf("stored text became markup on %.30q", query)
		}
		if b.holds(overflows) {
			t.Errorf("%.30q is wider than a phone", query)
		}
	}

	// The live page is built a second way: by copying from a fresh one.
	b.open("")
	st.Route("z"+attack, attack)
	b.await(`document.querySelectorAll("[data-key]").length === 2`)
	b.wantText("tbody tr:last-child .lead", "z"+attack)
	if b.holds(`!!(window.hit || document.querySelector(".injected"))`) {
		t.Error("stored text became markup in a live update")
	}
}

const overflows = `[document.documentElement, ...document.querySelectorAll(".card")].some((e) => e.scrollWidth > e.clientWidth)`

func TestAnotherOriginCannotAct(t *testing.T) {
	t.Parallel()
	st := billing()
	st.Dead("billing", "declined", seed.Numbered("a", "Order", 1)...)
	b := serve(t, st)
	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `<!doctype html><form method=post action="%s?do=replay&id=a0"><button>Win</button></form>`, b.url)
	}))
	defer other.Close()

	b.do(chromedp.Navigate(other.URL))
	response, err := chromedp.RunResponse(b.ctx, chromedp.Click(chromedp.CSS("button")))
	if err != nil {
		t.Fatal(err)
	}
	if replayed := st.Take("billing", "Order", 1); response.Status != http.StatusForbidden || len(replayed) != 0 {
		t.Errorf("status %d and %d replayed, want 403 and none", response.Status, len(replayed))
	}
}
