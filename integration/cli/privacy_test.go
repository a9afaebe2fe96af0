package cli_test

import (
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/msgflux-go/msgflux/internal/seed"
)

func TestShowHidesCredentialsAndPrintsThePayloadAsSent(t *testing.T) {
	t.Parallel()
	sh, st := onSQLite(t)
	st.Route("billing", "Order")
	payload, _ := json.Marshal(map[string]string{"query": "a=1&b=<2>", "literal": `\u0026`})
	msg := seed.Message("m1", "Order", "", string(payload))
	msg.Headers = []byte(`{"Authorization":"hunter2","x-api-key":"hunter2","tenant":"acme"}`)
	st.Publish(msg)
	for _, line := range []string{"show m1", "show m1 --json"} {
		sh.typed(0, line).says("Authorization", "[hidden]", "acme", `"a=1&b=<2>"`, `"\\u0026"`).omits(secret)
		sh.typed(0, line+" --show-credentials").says(secret).omits("[hidden]")
	}
}

// dashboard starts one, and returns the address that it prints.
func (s shell) dashboard(flags ...string) string {
	s.t.Helper()
	cmd := s.command(append(flags, "dashboard", "--port", "0", "--json")...)
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		s.t.Fatal(err)
	}
	if err := cmd.Start(); err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(func() { _ = cmd.Wait() }) // the test's end kills it
	var printed struct{ URL string }
	if err := json.NewDecoder(stdout).Decode(&printed); err != nil {
		s.t.Fatal(err)
	}
	return printed.URL
}

func TestTheDashboardServesNothingWithoutItsToken(t *testing.T) {
	t.Parallel()
	sh, st := onSQLite(t)
	st.Route("billing", "Order")
	msg := seed.Message("m1", "Order", "", "{}")
	msg.Headers = []byte(`{"Cookie":"hunter2"}`)
	st.Dead("billing", "declined", msg)
	send := func(method, address string) (int, string) {
		req, _ := http.NewRequestWithContext(t.Context(), method, address, nil)
		response, err := http.DefaultClient.Do(req)
		if err != nil {
			t.Fatal(err)
		}
		defer response.Body.Close()
		body, _ := io.ReadAll(response.Body)
		return response.StatusCode, string(body)
	}

	mine, other := parseURL(t, sh.dashboard("--actions")), parseURL(t, sh.dashboard("--show-credentials"))
	token := strings.Trim(mine.Path, "/")
	if len(token) < 26 {
		t.Fatalf("the token %q is short", token)
	}
	for _, path := range []string{"/", other.Path, "/" + token[:25], "/" + token + "x/"} {
		for query, method := range map[string]string{"": "GET", "?page=message&id=m1": "GET", "?asset=live.js": "GET", "?do=discard&id=m1&confirmed=yes": "POST"} {
			if status, body := send(method, "http://"+mine.Host+path+query); status != http.StatusForbidden || strings.Contains(body, token) {
				t.Errorf("%s %s%s: status %d:\n%s", method, path, query, status, body)
			}
		}
	}
	sh.typed(0, "show m1").says("billing: dead")

	for address, shows := range map[string]bool{mine.String(): false, strings.TrimSuffix(mine.String(), "/"): false, other.String(): true} {
		if status, body := send("GET", address+"?page=message&id=m1"); status != http.StatusOK || strings.Contains(body, secret) != shows {
			t.Errorf("%s: status %d; want 200 and a shown cookie to be %t:\n%s", address, status, shows, body)
		}
	}
}
