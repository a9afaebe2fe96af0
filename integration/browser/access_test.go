package browser_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/sqlitestore"
)

// startCommand runs "msgflux dashboard" on a SQLite file, and returns the address that it prints.
func startCommand(t *testing.T, path string) string {
	t.Helper()
	const source = "../../cmd/msgflux"
	// Listing the source is what tells the test cache about it.
	if _, err := os.ReadDir(source); err != nil {
		t.Fatal(err)
	}
	program := filepath.Join(t.TempDir(), "msgflux.exe")
	if out, err := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", program, source).CombinedOutput(); err != nil {
		t.Fatalf("go build: %v\n%s", err, out)
	}
	cmd := exec.CommandContext(t.Context(), program, "dashboard", "--store", path, "--port", "0", "--actions", "--json")
	cmd.Stderr = t.Output()
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() }) // the test's end kills it
	var printed struct{ URL string }
	if err := json.NewDecoder(stdout).Decode(&printed); err != nil {
		t.Fatal(err)
	}
	return printed.URL
}

func (b *tab) wantStatus(want int64, step chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	if response, err := chromedp.RunResponse(b.ctx, step); err != nil || response.Status != want {
		b.t.Fatalf("got %+v, %v; want status %d", response, err, want)
	}
}

func TestTheCommandsDashboardKeepsItsTokenAndCredentials(t *testing.T) {
	t.Parallel()
	b := openTab(t)
	path := filepath.Join(t.TempDir(), "shop.db")
	file, err := sqlitestore.Open(t.Context(), path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	st := seed.Store{Store: file}
	st.Route("billing", "Order")
	payload, _ := json.Marshal(map[string]string{"query": "a=1&b=<2>"})
	msg := seed.Message("m1", "Order", "", string(payload))
	msg.Headers = []byte(`{"Authorization":"hunter2","tenant":"acme"}`)
	st.Dead("billing", "declined", msg)
	b.url = startCommand(t, path)

	b.open("")
	b.await(`document.getElementById("pulse").textContent === "Live"`)
	st.Publish(seed.Numbered("n", "Order", 3)...)
	b.await(`document.getElementById("backlog").textContent === "3"`)
	b.follow(chromedp.SendKeys(chromedp.CSS("[type=search]"), "m1\r"))
	b.wantText("#payload", `"a=1&b=<2>"`)
	b.wantText(".facts", "Authorization[hidden]", "tenantacme")
	if b.holds(`document.documentElement.outerHTML.includes("hunter2")`) {
		t.Error("the page holds the credential")
	}
	b.click(".delivery button")
	b.wantText(".notice", "Replayed 1 dead letter.")

	// Another user's server on the same host learns nothing from a visit.
	address, _ := url.Parse(b.url)
	token := strings.Trim(address.Path, "/")
	neighbour := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(fmt.Sprint(r.Header), token) || len(r.Cookies()) > 0 {
			t.Errorf("another port was sent %v", r.Header)
		}
		fmt.Fprint(w, "hello")
	}))
	defer neighbour.Close()
	b.follow(chromedp.Evaluate[chromedp.Void](fmt.Sprintf("location.href = %q", neighbour.URL)))

	// Nor does the browser keep anything that would stand in for the token.
	b.wantStatus(http.StatusForbidden, chromedp.Navigate("http://"+address.Host+"/?page=message&id=m1"))
	b.wantText("body", "open the whole address")
}

func TestBehindAProxyOnPlainHTTP(t *testing.T) {
	t.Parallel()
	behind := func(t *testing.T, proxy func(http.ResponseWriter, *http.Request)) *tab {
		b := serveAt(t, billing(), "/", func(h http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				answer := httptest.NewRecorder()
				proxy(w, r)
				h.ServeHTTP(answer, r)
				for name, values := range answer.Header() {
					w.Header()[name] = append(values, w.Header()[name]...)
				}
				w.WriteHeader(answer.Code)
				_, _ = answer.Body.WriteTo(w)
			})
		})
		b.url = strings.Replace(b.url, "127.0.0.1", plainHost, 1)
		b.open("")
		return b
	}
	for name, host := range map[string]string{"that rewrites Host": "app:8080", "that drops the port": plainHost} {
		t.Run(name, func(t *testing.T) {
			b := behind(t, func(_ http.ResponseWriter, r *http.Request) { r.Host = host })
			b.wantStatus(http.StatusForbidden, chromedp.Click(chromedp.CSS(".do button")))
			b.wantText(".problem", strings.TrimSuffix(b.url, "/"), `"`+host+`"`, "rewrites Host", "proxy_set_header Host $http_host")
		})
	}
	t.Run("that keeps Host and sets its own referrer policy", func(t *testing.T) {
		b := behind(t, func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Referrer-Policy", "no-referrer") })
		b.click(".do button")
		b.wantText(".status", "paused")
	})
}
