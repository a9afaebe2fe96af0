package examples_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux/internal/pgtest"
)

func TestHTTPService(t *testing.T) {
	t.Parallel()
	program := build(t, "httpservice")
	serve := func(t *testing.T, database string) (*process, string) {
		p := start(t, program, "-store", database, "-addr", "127.0.0.1:0")
		return p, p.await(`listening on (\S+)\n`)
	}

	t.Run("requests", func(t *testing.T) {
		t.Parallel()
		p, url := serve(t, pgtest.URL(t))
		expect(t, http.StatusOK, "GET", url+"/ready", "")
		expect(t, http.StatusAccepted, "POST", url+"/signups", `{"email": " ada@example.com "}`)
		p.await(`(?s)accounts: created "ada@example.com".*welcome: mailed "ada@example.com"`)

		id := expect(t, http.StatusAccepted, "POST", url+"/reminders", `{"text": "never", "in": "1h"}`).ID
		expect(t, http.StatusNoContent, "DELETE", url+"/reminders/"+id, "")
		expect(t, http.StatusAccepted, "POST", url+"/reminders", `{"text": "call Ada", "in": "50ms"}`)
		p.await(`reminders: "call Ada"`)

		expectRefusals(t, url, []badRequest{
			{"DELETE", "/reminders/" + id, "", 404, "no such reminder"},
			{"DELETE", "/reminders/%ff", "", 400, "the id must be"},
			{"DELETE", "/reminders/" + strings.Repeat("x", 300), "", 400, "the id must be"},
			{"POST", "/signups", `{"email": "ada"}`, 400, `"email" must be`},
			{"POST", "/signups", `{"email": 7}`, 400, "JSON"},
			{"POST", "/signups", `{"email": "a@example.com"} {}`, 400, "more follows"},
			{"POST", "/signups", `{"email": "` + strings.Repeat("&", 16_000) + `@example.com"}`, 400, `"email" must be`},
			{"POST", "/reminders", `{"text": "x", "in": "3d"}`, 400, `"72h"`},
			{"POST", "/reminders", `{"text": "x", "in": "-1s"}`, 400, `"in" must be`},
			{"POST", "/reminders", `{"in": "1s"}`, 400, `"text" must`},
		})
		p.terminate()
	})

	t.Run("Idempotency-Key", func(t *testing.T) {
		t.Parallel()
		const header, ada, later = "Idempotency-Key", `{"email": "ada@example.com"}`, `{"text": "later", "in": "1h"}`
		database, longest := pgtest.URL(t), strings.Repeat("k", 200)
		p, url := serve(t, database)
		for range 2 {
			expect(t, http.StatusAccepted, "POST", url+"/signups", ada, header, longest)
		}
		p.await(`welcome: mailed "ada@example.com"`)

		id := expect(t, http.StatusAccepted, "POST", url+"/reminders", later, header, "later").ID
		if again := expect(t, http.StatusAccepted, "POST", url+"/reminders", later, header, "later").ID; again != id {
			t.Errorf("the repeat of reminder %q got the id %q", id, again)
		}
		expect(t, http.StatusConflict, "POST", url+"/signups", ada, header, "later")
		expect(t, http.StatusConflict, "POST", url+"/reminders", later, header, longest)
		expect(t, http.StatusNoContent, "DELETE", url+"/reminders/"+id, "")
		for _, key := range []string{longest + "k", "\xff"} {
			expect(t, http.StatusBadRequest, "POST", url+"/signups", ada, header, key)
			expect(t, http.StatusBadRequest, "POST", url+"/reminders", later, header, key)
		}
		p.terminate()

		conn, err := pgx.Connect(t.Context(), database)
		check(t, err)
		defer conn.Close(t.Context())
		var stored int
		check(t, conn.QueryRow(t.Context(), `SELECT count(DISTINCT id) FROM msgflux.overview`).Scan(&stored))
		if stored != 3 {
			t.Errorf("%d messages are stored, want a sign-up, its account and a reminder", stored)
		}
	})

	t.Run("a burst, then SIGTERM", func(t *testing.T) {
		t.Parallel()
		database := pgtest.URL(t)
		first, url := serve(t, database)
		accepted, refused := burst(t, url)
		first.terminate()

		second, _ := serve(t, database)
		for _, email := range accepted {
			first.await(`analytics: counted "` + email) // its channel was drained
			if mailed := `welcome: mailed "` + email; !strings.Contains(first.output(), mailed) {
				second.await(mailed)
			}
		}
		second.terminate()
		all := first.output() + second.output()
		for _, email := range refused {
			if strings.Contains(all, email) {
				t.Errorf("%s was refused, yet a consumer got it", email)
			}
		}
		if mailed := strings.Count(all, "welcome: mailed"); mailed != len(accepted) {
			t.Errorf("%d welcomes for %d sign-ups", mailed, len(accepted))
		}
	})

	t.Run("no store", func(t *testing.T) {
		t.Parallel()
		p := start(t, program)
		p.wantExit(2)
		p.await(`-store URL`)
	})
}

// burst signs users up, 100 at a time, until some are refused.
func burst(t *testing.T, url string) (accepted, refused []string) {
	t.Helper()
	var mu sync.Mutex
	for round := 0; len(refused) == 0 && !t.Failed(); round++ {
		if round == 20 {
			t.Fatal("no sign-up was refused")
		}
		var wg sync.WaitGroup
		for i := range 100 {
			wg.Go(func() {
				email := fmt.Sprintf("user-%d-%d@example.com", round, i)
				a, err := send(t.Context(), "POST", url+"/signups", `{"email": "`+email+`"}`)
				mu.Lock()
				defer mu.Unlock()
				switch {
				case a.status == http.StatusAccepted:
					accepted = append(accepted, email)
				case a.status == http.StatusServiceUnavailable && a.retryAfter == "1":
					refused = append(refused, email)
				default:
					t.Errorf("got %+v, %v", a, err)
				}
			})
		}
		wg.Wait()
	}
	if len(accepted) == 0 {
		t.Fatal("no sign-up was accepted")
	}
	return accepted, refused
}
