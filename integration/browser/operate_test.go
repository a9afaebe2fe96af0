package browser_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/store"
)

func TestTroubleRisesToTheTopAndLeadsToItsErrors(t *testing.T) {
	t.Parallel()
	st := billing()
	for _, name := range []string{"a", "b", "ba", "bb", "bc"} {
		st.Route(name, "Other")
		st.Serve(name, name, "Other")
	}
	b := serve(t, st)
	b.look(phone, "light")
	b.open("")
	b.wantText("#troubled", "0 of 6")

	st.Publish(seed.Numbered("m", "Order", 2)...)
	st.Fail(st.Take("billing", "Order", 2), "the bank answered 503", time.Hour)
	b.await(`document.querySelector("tbody tr").matches("[data-key=billing].is-failing")`)
	if !b.holds(`document.querySelector("tbody tr:last-child").getBoundingClientRect().bottom < innerHeight`) {
		t.Error("six consumers do not fit on a phone")
	}
	b.click(".reason")
	b.wantText("main", "m0", "the bank answered 503", "2 in all")
	b.click(".do button")
	b.wantText("main", `Made the message "m0" due`)
	b.click("tr:last-child .do a")
	b.click(".confirm button")
	b.wantText("main", `Cancelled the message "m1"`, "1 in all")
	if got := st.Take("billing", "Order", 10); len(got) != 1 || got[0].Message.ID != "m0" {
		t.Errorf("billing got %v, want only m0", got)
	}
}

func (b *tab) wantValue(selector, want string) {
	b.t.Helper()
	if got := run(b, chromedp.Evaluate[string](fmt.Sprintf("document.querySelector(%q).value", selector))); got != want {
		b.t.Errorf("%s holds %q, want %q", selector, got, want)
	}
}

func TestTheFilterAndThePageSurviveBackAndActions(t *testing.T) {
	t.Parallel()
	st := billing()
	st.Dead("billing", "timeout", seed.Numbered("t", "Order", 60)...)
	st.Dead("billing", "declined", seed.Numbered("d", "Order", 2)...)
	b := serve(t, st)

	b.open("?page=letters&error=time")
	b.click("[rel=next]")
	b.click(".lead a")
	b.click(`.delivery a[href*="do=discard"]`)
	b.click(".confirm a")
	b.click(".delivery button")
	b.click(".return a")
	b.wantText(".pager", "Previous page", "Page 2 · 59 in all")
	b.wantValue("[name=error]", "time")

	b.follow(chromedp.SendKeys(chromedp.CSS("[name=error]"), "x\r"))
	b.wantText("main", "No dead letters match")
	b.do(chromedp.Evaluate[chromedp.Void](`history.back()`))
	b.arrive(`!!document.querySelector("[rel=prev]") && document.readyState === "complete"`)
	b.wantValue("[name=error]", "time")

	// Filtering inside a group leaves it.
	b.open("?page=dead")
	b.click(".tally")
	b.follow(chromedp.SendKeys(chromedp.CSS("[name=error]"), "declined\r"))
	b.wantText("main", "d1", "2 in all")
}

// arrive is await across a change of page, during which the browser answers with errors.
func (b *tab) arrive(condition string) {
	b.t.Helper()
	for {
		if there, err := chromedp.Run(b.ctx, chromedp.Evaluate[bool](condition)); err == nil && there {
			return
		} else if b.ctx.Err() != nil {
			b.t.Fatalf("never came to %s: %v", condition, err)
		}
	}
}

func TestADoubleClickActsOnce(t *testing.T) {
	t.Parallel()
	st := billing()
	st.Dead("billing", "declined", seed.Numbered("d", "Order", 2)...)
	var posts atomic.Int32
	b := serveAt(t, st, "/", func(h http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPost {
				posts.Add(1)
			}
			h.ServeHTTP(w, r)
		})
	})
	b.open("?page=dead")
	b.click(`.groups a[href*="do=discard"]`)
	b.follow(chromedp.Evaluate[chromedp.Void](`(button => { button.click(); button.click() })(document.querySelector(".confirm button"))`))
	b.wantText(".notice", "Discarded 2 dead letters.")
	if b.follow(chromedp.Reload()); posts.Load() != 1 || b.holds(`!!document.querySelector(".notice")`) {
		t.Errorf("%d requests were sent, or the notice came again after a reload", posts.Load())
	}
}

func TestTheNoticeOfAPauseEndsWithIt(t *testing.T) {
	t.Parallel()
	st := billing()
	b := serve(t, st)
	b.open("")
	b.click(".do button")
	st.Publish(seed.Numbered("m", "Order", 1)...)
	b.await(`document.getElementById("backlog").textContent === "1"`)
	b.wantText(".notice", "Paused billing in every process")
	if _, err := st.Capabilities().Admin.SetPaused(t.Context(), "billing", false); err != nil {
		t.Fatal(err)
	}
	b.await(`!document.querySelector(".notice")`)
}

func TestAKeyShowsWhatBlocksItAndIsErased(t *testing.T) {
	t.Parallel()
	st := billing()
	st.Order("billing", store.Ordered)
	st.Dead("billing", "card declined", seed.Keyed("m", "Order", "ada", 45)...)
	b := serve(t, st)
	b.open("")
	b.follow(chromedp.SendKeys(chromedp.CSS("[type=search]"), "ada\r"))
	b.wantText(".first", "m0", "billing: dead", "card declined")
	b.click("[rel=next]")
	b.click("[rel=next]")
	b.wantText("tbody", "m4", "m0")
	b.click(`a[href*="do=erase"]`)
	b.wantText(".confirm", "more than 20 messages", "ada")
	b.click(".confirm button")
	b.wantText(".notice", "Erased 45 messages.")
	if b.holds(`!!document.querySelector(".problem")`) {
		t.Errorf("the page reports a problem: %s", b.text(".problem"))
	}
}

// labouring is a store whose backfill is slow, and whose reads can be made to fail.
type labouring struct {
	store.Store
	store.Operator
	store.Admin
	hurry, down atomic.Bool
}

func newLabouring(st store.Store) *labouring {
	return &labouring{Store: st, Operator: st.Capabilities().Operator, Admin: st.Capabilities().Admin}
}

func (l *labouring) Capabilities() store.Capabilities {
	caps := l.Store.Capabilities()
	caps.Operator, caps.Admin = l, l
	return caps
}

func (l *labouring) Backfill(ctx context.Context, req store.BackfillRequest) (store.BackfillResult, error) {
	if !l.hurry.Load() {
		req.Limit = 1
		time.Sleep(200 * time.Millisecond)
	}
	return l.Operator.Backfill(ctx, req)
}

func (l *labouring) Consumers(ctx context.Context) ([]store.ConsumerStatus, error) {
	if l.down.Load() {
		return nil, errors.New("driver: bad connection")
	}
	return l.Admin.Consumers(ctx)
}

func TestABackfillShowsProgressAndIsStoppedAndContinued(t *testing.T) {
	t.Parallel()
	st := billing()
	st.Publish(seed.Numbered("m", "Order", 1000)...)
	st.Complete(st.Take("billing", "Order", 1000))
	slow := newLabouring(st)
	b := serve(t, slow)
	b.open("?page=consumer&consumer=billing&span=day")
	b.click(`a[href*="do=backfill"]`)
	b.follow(chromedp.SendKeys(chromedp.CSS("[name=since]"), "1h\r"))
	b.do(chromedp.Click(chromedp.CSS(".confirm button")))
	b.await(`document.querySelector("progress")?.value > 4`) // which takes more than one turn
	b.shoot("progress")
	b.do(chromedp.Click(chromedp.CSS("[data-stop]")))
	b.await(`!("working" in document.querySelector("main").dataset)`)
	first := st.Take("billing", "Order", 1000)
	st.Complete(first)
	b.wantText(".confirm", fmt.Sprintf("Queued %d messages.", len(first)))

	b.follow(chromedp.Reload())
	b.wantText("h1", "Continue the backfill?")
	slow.hurry.Store(true)
	b.click(".confirm button")
	b.wantText(".notice", "Queued 1,000 messages.")
	b.wantText("#history [aria-current]", "day")
	if rest := st.Take("billing", "Order", 1000); len(first)+len(rest) != 1000 {
		t.Errorf("billing got %d messages and then %d, want 1000 in all", len(first), len(rest))
	}
}

func TestAPageThatOpensInAnOutageSaysSoOnceAndRecovers(t *testing.T) {
	t.Parallel()
	st := newLabouring(billing())
	st.down.Store(true)
	b := serve(t, st)
	b.open("")
	b.await(`document.getElementById("pulse").textContent === "Not updating"`)
	b.shoot("outage")
	if !b.holds(`!document.body.innerText.includes("driver") && document.body.textContent.split("bad connection").length === 2`) {
		t.Errorf("the driver's text is not there once, and folded away:\n%s", b.text("main"))
	}
	st.down.Store(false)
	b.await(`!!document.querySelector("[data-key=billing]") && !document.querySelector(".problem")`)
}
