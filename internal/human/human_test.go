package human

import (
	"encoding/json"
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"
)

var now = time.Date(2026, 3, 14, 12, 0, 0, 0, time.FixedZone("", 5*3600))

func TestParseTime(t *testing.T) {
	for want, forms := range map[string][]string{
		"2026-03-14 07:00:00Z": {"now", "0s"},
		"2026-03-14 05:00:00Z": {"2h", " 2H ", "2h ago", "-2h", "120m", "2 h", "2 hours ago", "2hrs", "120 min", "1 Hour, 60 minutes Ago", "7200 secs"},
		"2026-03-12 19:00:00Z": {"1d12h", "1d 12h", "1.5d"},
		"2026-03-07 07:00:00Z": {"1w", "7d", "1 week", "7 days ago"},
		"2026-03-01 00:00:00Z": {"2026-03-01", "2026-3-1", "2026/03/01", "2026-03-01 UTC", "1 Mar 2026", "March 1, 2026", "2026-03-01 12:00 AM GMT"},
		"2026-03-01 09:30:00Z": {
			"2026-03-01T09:30:00Z", "2026-03-01 09:30:00Z", "2026-03-01t09:30z", "2026-03-01 09:30 UTC", "2026-03-01T09:30:00.25Z",
			"2026-03-01T11:30:00+02:00", "2026-03-01 11:30:00+02", "2026-03-01 04:00:00 -0530",
			"2026-03-01 09:30 GMT", "2026-03-01  9:30\u00a0gmt", "2026-03-01 10:30 GMT+1", "2026-03-01 15:00 UTC+05:30", "2026-03-01 15:00 +530",
			"2026-03-01 10:30:00.5 +0100 CET m=+0.01", "2026-03-01 06:30:00 -0300 -03", "2026/03/01 09:30:00,123 UTC", "2026-03-01 1:30 pm +04",
			"Sun, 01 Mar 2026 09:30:00 GMT", "Sun Mar  1 09:30:00 UTC 2026", "Mar 1, 2026, 9:30 AM UTC",
			"2026-02-28 23:30 -10:00",
		},
	} {
		for _, form := range forms {
			if got, err := ParseTime(form, now); err != nil || Time(got) != want {
				t.Errorf("ParseTime(%q) = %s, %v; want %s", form, Time(got), err, want)
			}
		}
	}
	for why, forms := range map[string][]string{
		"without its zone": {"2026-03-01T09:30:00", "2026-03-01 09:30", "2026-03-01 9:30 PM"},
		"only UTC, GMT":    {"2026-03-01 09:30 CST", "2026-03-01 09:30 America/Chicago", "2026-03-01 09:30 +25:00", "2026-03-01 09:30 +01:75"},
		"write a duration": {"", "2", "3M", "03/04/2026", "09:30", "yesterday", "+2h", "1767225600", "2026-02-30", "3 months", "500ms", "03/04/2026 09:30 UTC"},
		"no such date":     {"2026-02-30T00:00:00Z", "2026-03-01T25:00Z", "2026-03-01 13:00 PM UTC"},
		"100 years":        {"99999999999999999999d", strings.Repeat("9", 400) + "s"},
		"too far back":     {"0001-01-01"},
	} {
		for _, form := range forms {
			if got, err := ParseTime(form, now); err == nil || !strings.Contains(err.Error(), why) {
				t.Errorf("ParseTime(%q) = %v, %v; want an error with %q", form, got, err, why)
			}
		}
	}
}

func TestWording(t *testing.T) {
	for _, c := range [][2]string{
		{Line("a\x1b[2Jb\r\n\u009b\u202e\xff"), `a\u001b[2Jb\u000d\n\u009b\u202e\xff`},
		{Line("Zoë 注文 👩\u200d💻"), "Zoë 注文 👩\u200d💻"},
		{Lines("a\n\tb\a"), "a\n\tb\\u0007"},
		{Clip("äöüß", 4), "äöüß"},
		{Clip("äöüß", 3), "äö…"},
		{Count(1, "key"), "1 key"},
		{Count(1002003, "key"), "1,002,003 keys"},
		{Duration(time.Millisecond), "<1s"},
		{Duration(2 * time.Hour), "2h"},
		{Relative(now.Add(-61*time.Second), now), "1m 1s ago"},
		{Relative(now.Add(50*time.Hour), now), "in 2d 2h"},
		{Relative(time.Time{}, now), "over 100 years ago"},
		{Payload([]byte(`{"a":[12345678901234567890]}`)), "{\n  \"a\": [\n    12345678901234567890\n  ]\n}"},
		{Payload([]byte(`"a=1\u0026b=\u003c2\u003e"`)), `"a=1&b=<2>"`},
		{Payload([]byte(`["\\u0026 \\\u0026 \u001b`)), `["\\u0026 \\& \u001b`},
	} {
		if c[0] != c[1] {
			t.Errorf("got %q, want %q", c[0], c[1])
		}
	}
}

func TestDeepPayloadIsNotIndented(t *testing.T) {
	deep := strings.Repeat("[", 5000) + strings.Repeat("]", 5000)
	if got := Payload([]byte(deep)); got != deep {
		t.Errorf("%d bytes became %d", len(deep), len(got))
	}
	if brackets := `["\"` + strings.Repeat("[", 100) + `"]`; Payload([]byte(brackets)) == brackets {
		t.Error("brackets in a string were counted as depth")
	}
}

func FuzzLine(f *testing.F) {
	for _, text := range []string{"", "plain", "\x1b]0;title\a", "\u0085\u2028\U000e0041", "\xc3", "\x7f"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if got := Line(text); !utf8.ValidString(got) || strings.ContainsFunc(got, unicode.IsControl) {
			t.Errorf("Line(%q) = %q", text, got)
		}
		encoded, _ := json.Marshal(text)
		var back string
		if err := json.Unmarshal([]byte(Line(string(encoded))), &back); err != nil || utf8.ValidString(text) && back != text {
			t.Errorf("JSON of %q came back as %q, %v", text, back, err)
		}
	})
}

func TestCredentialsAreHidden(t *testing.T) {
	header := func(name, value string) string { return Headers(map[string]string{name: value})[name] }
	for name := range strings.FieldsSeq(`Authorization authorisation Proxy-Authorization HTTP_AUTHORIZATION Authentication auth X-Auth-User
		Cookie Set-Cookie X-API-Key apiKey api_key_2 Ocp-Apim-Subscription-Key private-key X-Amz-Security-Token refreshToken X-CSRF
		client_secret db.password db-pass X-Hub-Signature-256 session-id X-Goog-IAP-JWT-Assertion credentials X-OTP`) {
		if got := header(name, "abc"); got != Hidden {
			t.Errorf("%s is shown as %q", name, got)
		}
	}
	for _, value := range []string{
		"Bearer abc", "Basic YWRhOnB3ZA==", "eyJhbGciOiJub25lIn0.eyJhIjoxfQ.", "postgres://ada:abc@db/shop",
		"https://example.com/hook?access_token=abc", "tenant=7,api_key=abc", `{"password": "abc"}`,
	} {
		if got := header("forwarded", value); got != Hidden {
			t.Errorf("%q is shown as %q", value, got)
		}
	}
	for name, value := range map[string]string{
		"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", "tenant": "acme", "author": "ada@example.com",
		"Idempotency-Key": "order-1", "plan": "Basic plan", "origin": "https://example.com:8443/a", "passenger": "7", "keyboard": "dvorak",
	} {
		if got := header(name, value); got != value {
			t.Errorf("%s: %s is shown as %q", name, value, got)
		}
	}
}
