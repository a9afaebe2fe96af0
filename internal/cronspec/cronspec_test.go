package cronspec

import (
	"strings"
	"testing"
	"time"
	_ "time/tzdata"
)

func parse(t *testing.T, expr string) *Spec {
	t.Helper()
	s, err := Parse(expr)
	if err != nil {
		t.Fatalf("%q: %v", expr, err)
	}
	return s
}

func at(t *testing.T, text string) time.Time {
	t.Helper()
	parsed, err := time.Parse(time.RFC3339, text)
	if err != nil {
		t.Fatal(err)
	}
	return parsed
}

func TestOccurrences(t *testing.T) {
	const newYork = "CRON_TZ=America/New_York "
	for _, c := range []struct{ name, spec, from, want string }{
		{"UTC by default", "@daily", "2027-01-01T23:00:00-05:00", "01-03 00:00 +0000, 01-04 00:00 +0000"},
		{"from the epoch", "@every 25m", "1970-01-01T00:26:00Z", "01-01 00:50 +0000, 01-01 01:15 +0000"},
		{"either day", "0 0 13 * fri", "2027-01-07T00:00:00Z", "01-08 00:00 +0000, 01-13 00:00 +0000, 01-15 00:00 +0000"},
		{"both days after a star", "0 0 */2 * fri", "2027-01-02T00:00:00Z", "01-15 00:00 +0000, 01-29 00:00 +0000"},
		{"Sunday is 7 too", "0 0 * * 6-7", "2027-01-01T00:00:00Z", "01-02 00:00 +0000, 01-03 00:00 +0000, 01-09 00:00 +0000"},
		{"leap day", newYork + "0 0 29 2 *", "2097-01-01T00:00:00Z", "02-29 00:00 -0500"},
		{"skipped time", newYork + "30 2 * * *", "2027-03-13T00:00:00Z", "03-13 02:30 -0500, 03-14 03:00 -0400, 03-15 02:30 -0400"},
		{"skipped times run once", newYork + "0,30 2,3 * * *", "2027-03-14T00:00:00Z", "03-14 03:00 -0400, 03-14 03:30 -0400, 03-15 02:00 -0400"},
		{"skipped midnight", "TZ=America/Havana @daily", "2027-03-13T12:00:00Z", "03-14 01:00 -0400, 03-15 00:00 -0400"},
		{"repeated time", newYork + "30 1 * * *", "2027-11-06T12:00:00Z", "11-07 01:30 -0400, 11-08 01:30 -0500"},
		{"started in the repeat", newYork + "30 1 * * *", "2027-11-07T01:10:00-05:00", "11-08 01:30 -0500"},
		{"after the repeat", newYork + "0 2 * * *", "2027-11-06T12:00:00Z", "11-07 02:00 -0500, 11-08 02:00 -0500"},
		{"hourly forward", newYork + "30 * * * *", "2027-03-14T01:00:00-05:00", "03-14 01:30 -0500, 03-14 03:30 -0400"},
		{"hourly back", newYork + "@hourly", "2027-11-07T00:30:00-04:00", "11-07 01:00 -0400, 11-07 01:00 -0500, 11-07 02:00 -0500"},
	} {
		s, mark := parse(t, c.spec), at(t, c.from)
		var got []string
		next := mark
		for range strings.SplitSeq(c.want, ",") {
			next = s.Next(next)
			got = append(got, next.Format("01-02 15:04 -0700"))
			if latest := s.Latest(mark, next.Add(time.Second)); !latest.Equal(next) {
				t.Errorf("%s: Latest gives %v for %v", c.name, latest, next)
			}
		}
		if got := strings.Join(got, ", "); got != c.want {
			t.Errorf("%s: got %s, want %s", c.name, got, c.want)
		}
	}
}

func TestLatest(t *testing.T) {
	s, now := parse(t, "@every 1s"), at(t, "2027-01-01T00:00:00.5Z")
	if got := s.Latest(time.Time{}, now); !got.Equal(now.Truncate(time.Second)) {
		t.Errorf("after two thousand years: got %v", got)
	}
	if got := s.Latest(now.Truncate(time.Second), now); !got.IsZero() {
		t.Errorf("with nothing missed: got %v", got)
	}
}

func TestSpellingsOfOneSpec(t *testing.T) {
	for clean, typed := range map[string][]string{
		"0 9 * jan mon-fri":           {" 0\t9  *  JAN Mon-Fri\r\n", "TZ=UTC 0 9 * Jan MON-FRI", "0\u00a09 * jan mon-fri"},
		"TZ=America/New_York @weekly": {"cron_tz=america/new_york   @Weekly", `CRON_TZ="America/New_York" @WEEKLY`, "TZ = America/New_York @weekly"},
		"TZ=US/Eastern @daily":        {"tz=us/eastern @daily"},
		"TZ=Etc/GMT+5 @daily":         {"tz=etc/gmt+5 @daily"},
		"@every 90s":                  {"@EVERY   90S "},
	} {
		for _, expr := range typed {
			if got, want := parse(t, expr).String(), parse(t, clean).String(); got != want {
				t.Errorf("%q is read as %q, want %q", expr, got, want)
			}
		}
	}
}

func TestRefusals(t *testing.T) {
	for expr, cause := range map[string]string{
		"": "0 fields", "TZ=UTC": "0 fields", "* * * * * *": "6 fields", "61 * * * *": "61", "0 0 * * funday": "funday",
		"0 0 30 2 *": "never fire", "0 0 31 4,6 *": "never fire", "@manual": "never fire", "@sometimes": "sometimes",
		"@every": "duration", "@every 1d": "duration", "@every 500ms": "at least 1s", "@every -5s": "at least 1s",
		"TZ=Mars/Olympus @daily": "unknown time zone", "TZ=Local @daily": "replicas", "*/0 * * * *": "step",
		strings.Repeat("1,", 200) + "1 * * * *": "above the limit",
	} {
		if _, err := Parse(expr); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%.40q: got %v, want an error with %q", expr, err, cause)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{"*/5 1-3 * * mon", "TZ=Australia/Lord_Howe 15 2 * * *", "@every 1h", "TZ=", "0 0 29 2 */7", ", * * * *"} {
		f.Add(seed, uint32(1_800_000_000))
	}
	f.Fuzz(func(t *testing.T, expr string, seconds uint32) {
		s, err := Parse(expr)
		if err != nil {
			return
		}
		from := time.Unix(int64(seconds), 0)
		if next := s.Next(from); !next.After(from) || !s.Latest(from, next).Equal(next) {
			t.Fatalf("%q after %v gives %v", expr, from, next)
		}
	})
}
