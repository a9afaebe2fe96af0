// Package browser_test drives the dashboard in headless Chromium.
package browser_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/dashboard"
	"github.com/msgflux-go/msgflux/store"
)

// plainHost is a name that the browser takes to 127.0.0.1. Unlike loopback
// addresses, it is treated as any other site on plain HTTP.
const plainHost = "ops.test"

var stopBrowser = func() {}

func TestMain(m *testing.M) {
	m.Run()
	stopBrowser()
}

var browser = sync.OnceValues(func() (context.Context, error) {
	path, err := exec.LookPath("chromium")
	if err != nil {
		return nil, err
	}
	opts := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(path), chromedp.DisableGPU,
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true), chromedp.Flag("hide-scrollbars", true),
		chromedp.Flag("no-proxy-server", true), chromedp.Flag("host-resolver-rules", "MAP "+plainHost+" 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"))
	if os.Geteuid() == 0 {
		opts = append(opts, chromedp.NoSandbox)
	}
	allocator, stopAllocator := chromedp.NewExecAllocator(context.Background(), opts...)
	ctx, stop := chromedp.NewContext(allocator)
	stopBrowser = func() { stop(); stopAllocator() }
	return ctx, chromedp.Do(ctx)
})

// tab is one test's window on its own dashboard.
type tab struct {
	t   *testing.T
	ctx context.Context
	url string
}

// serve mounts a dashboard under a prefix, the way that most applications would.
func serve(t *testing.T, st store.Store) *tab {
	return serveAt(t, st, "/ops/queue/", func(h http.Handler) http.Handler { return http.StripPrefix("/ops/queue", h) })
}

func serveAt(t *testing.T, st store.Store, path string, wrap func(http.Handler) http.Handler) *tab {
	t.Helper()
	client, err := admin.New(st)
	if err != nil {
		t.Fatal(err)
	}
	mux := http.NewServeMux()
	mux.Handle(path, wrap(dashboard.New(client, dashboard.WithActions())))
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	b := openTab(t)
	b.url = server.URL + path
	return b
}

func openTab(t *testing.T) *tab {
	t.Helper()
	if testing.Short() {
		t.Skip("-short leaves out the tests that need a browser")
	}
	if _, err := exec.LookPath("chromium"); err != nil && os.Getenv("CI") != "true" {
		t.Skip("needs chromium on PATH; on Debian: apt-get install chromium")
	}
	root, err := browser()
	if err != nil {
		t.Fatalf("start Chromium: %v", err)
	}

	// A page in a background tab stops updating itself, so each gets a window.
	ctx, closeTab := chromedp.NewContext(root, chromedp.WithNewWindow(true))
	t.Cleanup(closeTab)
	if err := chromedp.Do(ctx); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	console := chromedp.Console(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for message, err := range console {
			if err != nil {
				return
			}
			if message.IsException() || message.Source == "security" {
				t.Errorf("browser console: %s", message)
			}
		}
	})
	t.Cleanup(func() { cancel(); watcher.Wait() })

	b := &tab{t: t, ctx: ctx}
	b.look(desktop, "light")
	return b
}

type screen struct {
	name          string
	width, height int64
}

var desktop, phone = screen{"desktop", 1280, 800}, screen{"phone", 375, 740}

func (b *tab) look(s screen, scheme string) {
	b.t.Helper()
	b.do(chromedp.EmulateViewport(s.width, s.height))
	features := []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}}
	if _, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{Features: features}); err != nil {
		b.t.Fatal(err)
	}
}

func run[T any](b *tab, action chromedp.Action[T]) T {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, action)
	if err != nil {
		b.t.Fatal(err)
	}
	return value
}

func (b *tab) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	run(b, chromedp.Steps(steps...))
}

func (b *tab) open(query string) {
	b.t.Helper()
	b.do(chromedp.Navigate(b.url + query))
}

// follow takes a step that loads a page, and wants that to succeed.
func (b *tab) follow(step chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	response, err := chromedp.RunResponse(b.ctx, step)
	if err != nil {
		b.t.Fatal(err)
	}
	if response.Status != http.StatusOK {
		b.t.Fatalf("%s gave status %d:\n%s", response.URL, response.Status, b.text("main"))
	}
}

func (b *tab) click(selector string) {
	b.t.Helper()
	b.follow(chromedp.Click(chromedp.CSS(selector)))
}

func (b *tab) text(selector string) string {
	b.t.Helper()
	return run(b, chromedp.Evaluate[string](fmt.Sprintf("document.querySelector(%q).textContent", selector)))
}

func (b *tab) wantText(selector string, parts ...string) {
	b.t.Helper()
	got := b.text(selector)
	for _, part := range parts {
		if !strings.Contains(got, part) {
			b.t.Errorf("%s lacks %q:\n%s", selector, part, got)
		}
	}
}

func (b *tab) holds(condition string) bool {
	b.t.Helper()
	return run(b, chromedp.Evaluate[bool](condition))
}

func (b *tab) await(condition string) {
	b.t.Helper()
	for !b.holds(condition) {
		// Any change to the page ends this wait; the tab's deadline ends the loop.
		run(b, chromedp.Evaluate[chromedp.Void](`new Promise((changed) => {
			new MutationObserver(() => changed()).observe(document, {subtree: true, childList: true, attributes: true, characterData: true});
			if (`+condition+`) changed();
		})`, chromedp.EvalAwaitPromise))
	}
}
