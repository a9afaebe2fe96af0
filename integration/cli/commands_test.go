package cli_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/store"
)

func TestFromBacklogToReplay(t *testing.T) {
	onBoth(t, func(t *testing.T, sh shell, st seed.Store) {
		st.Serve("pod", "billing", "Order")
		st.Route("email", "Order")
		order := seed.Message("m1", "Order", "order-8812", "")
		order.Payload, order.Encoding, _ = codec.Pack([]byte(`{"total":4200}`), 0)
		st.Dead("billing", "card declined", order)
		st.Complete(st.Take("email", "Order", 1))
		st.Dead("billing", "timeout", seed.Numbered("t", "Order", 1100)...)

		sh.typed(0, "stats").says("billing dying 1 0 0 0 0 1,101 -", "email unserved 0 1,100", "1,101 given up", "email unserved no live process handles Order")
		sh.typed(0, "show order-8812").says("billing: dead, 1 attempt", "card declined", "email: completed", `"total": 4200`)
		sh.typed(0, "dead groups --since 1h").says("1,100 billing Order", "1 billing Order")
		sh.typed(0, "dead list --until 1h").says("No dead letters match")

		cursor := regexp.MustCompile(`--cursor \S+`).FindString(sh.typed(0, "--limit 2 dead --error timeout list").says("t0", "t1", "2 of 1,100").stderr)
		sh.typed(0, "dead list --limit 1 --error timeout "+cursor).says("t2").omits("t1")

		sh.typed(2, "dead replay").says("--all")
		sh.typed(3, "dead replay --consumer biling").says(`"billing", "email"`)
		sh.typed(4, "dead discard --error declined").says("would discard 1 dead letter", "--yes")
		groups := decode[struct{ Groups []struct{ Group string } }](sh.typed(0, "dead groups --json")).Groups
		sh.typed(0, "dead discard --yes --group "+groups[1].Group).says("Discarded 1 dead letter.")
		sh.typed(0, "show --id m1").says("billing: discarded")
		sh.typed(0, "dead replay --consumer billing").says("Replayed 500 of 1,100", "Replayed 1,100 dead letters.")

		again := st.Take("billing", "Order", 2000)
		if len(again) != 1100 {
			t.Fatalf("billing got %d messages again, want 1100", len(again))
		}
		for i, d := range again {
			if d.Message.ID != fmt.Sprint("t", i) {
				t.Fatalf("number %d is %s", i, d.Message.ID)
			}
		}
	})
}

func TestPauseResumeAndUnsubscribe(t *testing.T) {
	onBoth(t, func(t *testing.T, sh shell, st seed.Store) {
		st.Serve("pod", "billing", "Order")
		st.Publish(seed.Numbered("m", "Order", 3)...)
		sh.typed(0, "pause billing")
		sh.typed(0, "stats").says("billing paused")
		paused := st.Take("billing", "Order", 1)
		sh.typed(0, "resume --consumer billing")
		if resumed := st.Take("billing", "Order", 1); len(paused) != 0 || len(resumed) != 1 {
			t.Errorf("took %d while paused and %d after", len(paused), len(resumed))
		}

		sh.typed(3, "unsubscribe biling").says(`"billing"`)
		sh.typed(4, "unsubscribe billing --force").says("--yes")
		sh.typed(4, "unsubscribe billing --yes").says("live process")
		sh.typed(0, "unsubscribe billing --yes --force").says("discarded 3 unfinished messages")
		sh.typed(0, "stats").says("No consumers")
	})
}

func TestSchedules(t *testing.T) {
	onBoth(t, func(_ *testing.T, sh shell, st seed.Store) {
		st.Schedule(seed.Message("-s1", "Order", "", "{}"), time.Date(2999, 1, 2, 3, 4, 5, 0, time.UTC))
		sh.typed(4, "scheduled cancel -- -s1").says("--yes")
		sh.typed(0, "scheduled list").says("-s1 Order - 2999-01-02 03:04:05Z")
		sh.typed(0, "scheduled cancel --yes -- -s1")
		sh.typed(3, "scheduled cancel --yes --id -s1").says("cancelled already")
		sh.typed(3, "scheduled cancel --id -s1").says("not a waiting schedule")
		st.Publish(seed.Message("m1", "Order", "", "{}"))
		sh.typed(3, "scheduled cancel m1").says("not a waiting schedule")
		sh.typed(0, "show -- -s1").says("Scheduled cancelled")
		sh.typed(0, "scheduled list").says("No scheduled messages")
	})
}

var jsonTimes = regexp.MustCompile(`"\d{4}-\d\d-\d\dT[\d:.]+Z"`)

// Scripts rely on every name here.
func TestJSON(t *testing.T) {
	onBoth(t, func(t *testing.T, sh shell, st seed.Store) {
		msg := seed.Message("m1", "Order", "k", `{"n": 12345678901234567890}`)
		msg.Headers = []byte(`{"a":"b"}`)
		st.Dead("billing", "no", msg, seed.Message("m2", "Order", "", "\xff"))
		st.Schedule(seed.Message("s1", "Order", "", "{}"), time.Now().Add(time.Hour))
		const delivery = `"deliveries":[{"consumer":"billing","state":"dead","attempts":1,"retry_at":null,"errors":[{"at":T,"error":"no"}]}],` +
			`"due_at":null,"ttl_seconds":0,"codec":"","payload_bytes":%d}],"more":false,"next_cursor":"","first_in_line":[]}`
		for _, c := range [][2]string{
			{"stats", `{"consumers":[{"name":"billing","status":"unserved","paused":false,"order":"unordered","types":[{"name":"Order","processes":0,"broadcast":false}],` +
				`"backlog":0,"pending":0,"blocked":0,"failed":0,"processing":0,"dead":2,"oldest_due_seconds":0,"fair":false,` +
				`"shared_limit":{"concurrency":0,"per_second":0,"burst":0},"tenant_limit":{"concurrency":0,"per_second":0,"burst":0},"hold":null,"held_tenants":0,` +
				`"troubles":["dying","unserved"],"oldest_unfinished_seconds":0,"keys_held":0,"debounce":null,"last_5_minutes":{"completed":0,"failed":0,"dead":2},"flow":null}]}`},
			{"show m1", `{"messages":[{"id":"m1","type":"Order","key":"k","tenant":"","published_at":T,"scheduled_for":null,"cancelled":false,"headers":{"a":"b"},` +
				`"headers_error":"","payload":{"n":12345678901234567890},"payload_error":"","payload_base64":null,` + fmt.Sprintf(delivery, 27)},
			{"show m2", `{"messages":[{"id":"m2","type":"Order","key":"","tenant":"","published_at":T,"scheduled_for":null,"cancelled":false,"headers":{},` +
				`"headers_error":"","payload":null,"payload_error":"payload is not valid JSON","payload_base64":"/w==",` + fmt.Sprintf(delivery, 1)},
			{"dead groups", `{"groups":[{"group":"8974479f4e74","consumer":"billing","type":"Order","error":"no","count":2,"first_died_at":T,"last_died_at":T,"cause":"no","estimated":false}],"more":false}`},
			{"dead list --id m1", `{"dead_letters":[{"id":"m1","consumer":"billing","type":"Order","key":"k","attempts":1,"error":"no","died_at":T}],"next_cursor":"","total":1,"total_estimated":false}`},
			{"dead replay --id m1", `{"replayed":1}`},
			{"dead discard --all --yes", `{"discarded":1}`},
			{"dead list", `{"dead_letters":[],"next_cursor":"","total":0,"total_estimated":false}`},
			{"scheduled list", `{"schedules":[{"id":"s1","type":"Order","key":"","due_at":T}],"next_cursor":"","total":1,"total_estimated":false}`},
			{"scheduled cancel s1 --yes", `{"cancelled":"s1"}`},
			{"pause billing", `{"consumer":"billing","paused":true}`},
			{"unsubscribe billing --yes", `{"consumer":"billing","discarded":1}`},
			{"migrate", `{"current":true}`},
		} {
			if got := jsonTimes.ReplaceAllString(sh.typed(0, "--json "+c[0]).stdout, "T"); got != c[1]+"\n" {
				t.Errorf("%s:\n got %swant %s", c[0], got, c[1])
			}
		}
	})
}

func TestStoredTextCannotDriveTheTerminal(t *testing.T) {
	t.Parallel()
	const text = "x\x1b[2J\x1b]0;title\a\r\b\x7f\u009b\u202e\t\ny"
	sh, st := onSQLite(t)
	st.Route(text, text)
	payload, _ := json.Marshal(text)
	msg := seed.Message(text, text, text, string(payload))
	msg.Headers, _ = codec.PackHeaders(map[string]string{text: text})
	st.Dead(text, text, msg, seed.Message("corrupt", text, text, text+"\x9b"))
	st.Schedule(seed.Message("s"+text, text, text, "{}"), time.Now().Add(time.Hour))
	restrain(t, st, text, text, text, text)
	st.Define(text, text, text)
	st.Serve(text, text, text)
	st.Record(text, store.Tally{Completed: 1})

	raw := func(r rune) bool {
		return r == unicode.ReplacementChar || !unicode.IsGraphic(r) && r != '\n' && r != '\t'
	}
	check := func(code int, args ...string) {
		for _, format := range []string{"--json=false", "--json"} {
			r := sh.run(code, append(args, format)...).says("[2J")
			if strings.ContainsFunc(r.stdout+r.stderr, raw) || strings.Contains(r.stdout+r.stderr, "\ny") {
				t.Errorf("%q %s printed %q", args, format, r.stdout+r.stderr)
			}
		}
	}
	check(0, "stats")
	check(0, "show", text)
	check(0, "dead", "list")
	check(0, "dead", "groups")
	check(0, "scheduled", "list")
	check(0, "held", text)
	check(0, "deliveries", text)
	check(0, "tenants", text)
	check(0, "history")
	check(0, "periodic")
	check(0, "processes")
	check(4, "erase", "--id", text)
	check(6, "run-now", text)
	check(0, "show", "of-"+text)
	check(0, "resume", text, "--tenant", text)
	check(0, "pause", text)
	check(3, "pause", "nobody")
	check(4, "unsubscribe", text)

	got := decode[struct {
		Messages []struct{ ID, Payload string }
	}](sh.run(0, "show", "--json", "--id", text)).Messages[0]
	if got.ID != text || got.Payload != text {
		t.Errorf("JSON changed the text: %q", got)
	}
}

func TestUsage(t *testing.T) {
	t.Parallel()
	sh, _ := onSQLite(t)
	sh.typed(0, "").says("dead replay", "Exit codes")
	sh.typed(0, "dead --help").says("dead groups")
	for _, name := range []string{
		"stats", "held", "show", "dead groups", "dead list", "dead replay", "dead discard", "scheduled list",
		"scheduled cancel", "pause", "resume", "unsubscribe", "migrate", "dashboard",
		"history", "deliveries", "tenants", "periodic", "processes", "cancel", "run-now", "erase", "backfill",
	} {
		sh.typed(0, "help "+name).says("Usage: msgflux "+name, "--store STORE")
	}
	for line, cause := range map[string]string{
		"status":                           `no command "status"`,
		"dead":                             "groups, list, replay, discard",
		"stats --consumer billing":         "no flag --consumer",
		"dead discard --all --yes billing": "too many arguments",
		"dead discard --type T --consumer= --yes": "it is empty",
		"dead discard --error --yes":              "value is missing",
		"dead replay --consumer a --consumer b":   "given twice",
		"dead list --since 2026-03-01T09:30":      "without its zone",
		"dead list --since 1h --until 2h":         "must be before",
		"dead list --limit 5000":                  "from 1 to 1000",
		"dead list --cursor abc":                  "cursor",
		"pause":                                   "name the consumer",
		"resume billing --tenant --json":          "value is missing",
		"resume billing --tenant= --tenant a":     "given twice",
		"pause billing --tenant acme":             "no flag --tenant",
		"erase --yes":                             "either --id or --key",
		"erase --id a --key b --yes":              "either --id or --key",
		"deliveries billing --state stuck":        "waiting, running, retrying",
		"deliveries":                              "a consumer or a key",
		"history --since 9d":                      "8 days",
		"stats --schema x":                        "for PostgreSQL",
		"dashboard --port 70000":                  "0 to 65535",
		"migrate --sql --dialect mysql":           "postgres or sqlite",
	} {
		sh.typed(2, line).says(cause)
	}
	newShell(t, "").typed(2, "stats").says("MSGFLUX_STORE")
}

func TestDashboard(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("a process on Windows cannot be sent Ctrl-C")
	}
	onBoth(t, func(t *testing.T, sh shell, _ seed.Store) {
		for flag, pauseStatus := range map[string]int{"--actions": http.StatusOK, "--actions=false": http.StatusForbidden} {
			cmd := sh.command("dashboard", "--port", "0", flag)
			stdout, err := cmd.StdoutPipe()
			if err != nil {
				t.Fatal(err)
			}
			if err := cmd.Start(); err != nil {
				t.Fatal(err)
			}
			line, _ := bufio.NewReader(stdout).ReadString('\n')
			address := regexp.MustCompile(`http://127\.0\.0\.1:\d+/\w+/`).FindString(line)
			if address == "" {
				t.Fatalf("no loopback address in %q", line)
			}
			status := func(method, query, host string) int {
				req, _ := http.NewRequestWithContext(t.Context(), method, address+query, nil)
				req.Host = host
				response, err := http.DefaultClient.Do(req)
				if err != nil {
					t.Fatal(err)
				}
				response.Body.Close()
				return response.StatusCode
			}
			for host, want := range map[string]int{"": 200, "localhost:9000": 200, "[::1]:9000": 200, "other.example": 403, "localhost.other.example": 403} {
				if got := status("GET", "", host); got != want {
					t.Errorf("Host %q: status %d, want %d", host, got, want)
				}
			}
			if got := status("POST", "?do=pause&consumer=billing", ""); got != pauseStatus {
				t.Errorf("pause with %s: status %d, want %d", flag, got, pauseStatus)
			}
			sh.typed(1, "dashboard --port "+parseURL(t, address).Port()).says("another --port")

			if err := cmd.Process.Signal(os.Interrupt); err != nil {
				t.Fatal(err)
			}
			if err := cmd.Wait(); err != nil {
				t.Errorf("after Ctrl-C: %v", err)
			}
		}
	})
}
