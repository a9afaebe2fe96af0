package cronspec

import (
	"strings"
	"testing"
)

func TestTypedFormsFireLikeTheCleanOnes(t *testing.T) {
	for typed, clean := range map[string]string{
		"0 */24 * * *":                  "0 0 * * *",
		"0 0-23/24 * * *":               "0 0 * * *",
		"0 6/24,12 * * *":               "0 6,12 * * *",
		"*/60 * * * *":                  "0 * * * *",
		"55/10 * * * *":                 "55 * * * *",
		"0 9-17/12 * * *":               "0 9 * * *",
		"0 0 1 */12 *":                  "0 0 1 1 *",
		"0 0 */31 * *":                  "0 0 1 * *",
		"0 0 * * mon-fri/7":             "0 0 * * 1",
		"0 9 * January,SEPT Monday":     "0 9 * 1,9 1",
		"0 9 * * tuesday\u2013thursday": "0 9 * * 2-4",
		"0, 30 9 * * mon, wed":          "0,30 9 * * 1,3",
		"0 9 ? * mon":                   "0 9 * * 1",
		"0 9 * jul wed":                 "0 9 * 7 3",
		`"*/5 * * * *"`:                 "*/5 * * * *",
		"'TZ=Asia/Tokyo @daily'\n":      "TZ=Asia/Tokyo 0 0 * * *",
	} {
		got, want := parse(t, typed), parse(t, clean)
		from := at(t, "2027-01-01T00:00:01Z")
		for range 50 {
			next := want.Next(from)
			if fires := got.Next(from); !fires.Equal(next) {
				t.Fatalf("%q after %v: got %v, want %v", typed, from, fires, next)
			}
			from = next
		}
	}
}

func TestDaysThatDependOnTheMonth(t *testing.T) {
	for spec, want := range map[string]string{
		"0 1 L * *":           "2028-01-31 2028-02-29 2028-03-31 2028-04-30",
		"0 1 15,L * ?":        "2028-01-15 2028-01-31 2028-02-15 2028-02-29",
		"0 1 L-2 * *":         "2028-01-29 2028-02-27",
		"0 1 LW 4 *":          "2028-04-28 2029-04-30",
		"0 1 15W * *":         "2028-01-14 2028-02-15",
		"0 1 * * FRI#2":       "2028-01-14 2028-02-11",
		"0 1 ? * 5L":          "2028-01-28 2028-02-25",
		"0 1 * * friL":        "2028-01-28 2028-02-25",
		"0 1 * * Friday#L":    "2028-01-28 2028-02-25",
		"0 1 * * 7L":          "2028-01-30 2028-02-27",
		"0 1 * * 7#1":         "2028-01-02 2028-02-06",
		"0 1 L * mon#1":       "2028-01-03 2028-01-31 2028-02-07",
		"0 1 * 2 tue#5":       "2028-02-29 2056-02-29",
		"0 1 */31 * wed":      "2028-03-01 2028-11-01",
		"TZ=Japan 0 23 L * *": "2028-01-31 2028-02-29",
	} {
		s, next := parse(t, spec), at(t, "2028-01-01T00:00:00Z")
		var got []string
		for range strings.FieldsSeq(want) {
			next = s.Next(next)
			got = append(got, next.Format("2006-01-02"))
		}
		if got := strings.Join(got, " "); got != want {
			t.Errorf("%q: got %s, want %s", spec, got, want)
		}
	}
}

func TestRefusalGivesATrueReason(t *testing.T) {
	for expr, cause := range map[string]string{
		"*/90 * * * *":     "@every 90m",
		"0 */48 * * *":     "above 24, where the hour field starts again",
		"0 24 * * *":       `the hour field cannot take "24"; it takes 0 to 23`,
		"0 24/24 * * *":    "the hour field cannot take",
		"0 0 0 * *":        "the day of month field cannot take",
		"0 0 L/2 * *":      "the day of month field cannot take",
		"0 0 W * *":        "the day of month field cannot take",
		"0 0 * 13 *":       "the month field cannot take",
		"0 0 * * L":        "friL",
		"0 0 * * fri#6":    "the day of week field cannot take",
		"H * * * *":        "the minute field cannot take",
		"/5 * * * *":       "the minute field cannot take",
		", * * * *":        "the minute field cannot take",
		"0 L * * *":        "the hour field cannot take",
		"0 0 9 * * ?":      "none for seconds",
		"0 9 * * * TZ=UTC": "a zone goes first",
		"@reboot":          "@hourly, @daily",
		"0 0 30W 2 *":      "never fire",
	} {
		if _, err := Parse(expr); err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "option") {
			t.Errorf("%q: got %v, want an error with %q", expr, err, cause)
		}
	}
}
