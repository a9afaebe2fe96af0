package human

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

const day = 24 * time.Hour

// Time writes t in UTC, in a form that [ParseTime] reads.
func Time(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05Z") }

// Duration writes d in its two largest units.
func Duration(d time.Duration) string {
	pair := func(large, small time.Duration, largeName, smallName string) string {
		if rest := d % large / small; rest > 0 {
			return fmt.Sprintf("%d%s %d%s", d/large, largeName, rest, smallName)
		}
		return fmt.Sprintf("%d%s", d/large, largeName)
	}
	switch {
	case d < time.Second:
		return "<1s"
	case d < time.Minute:
		return fmt.Sprintf("%ds", d/time.Second)
	case d < time.Hour:
		return pair(time.Minute, time.Second, "m", "s")
	case d < day:
		return pair(time.Hour, time.Minute, "h", "m")
	case d < 100*365*day:
		return pair(day, time.Hour, "d", "h")
	}
	return "over 100 years"
}

// Span is [Duration], except that it keeps the fractions of a short one.
func Span(d time.Duration) string {
	switch {
	case d >= time.Minute:
		return Duration(d)
	case d >= time.Second:
		return d.Round(100 * time.Millisecond).String()
	case d >= time.Millisecond:
		return d.Round(time.Millisecond).String()
	}
	return d.Round(time.Microsecond).String()
}

// Mean is the time that each of n things took.
func Mean(sum store.Seconds, n int64) time.Duration {
	if n == 0 {
		return 0
	}
	return time.Duration(float64(sum) / float64(n) * float64(time.Second))
}

// Relative writes how far t is from now, as in "5m ago" or "in 2h".
func Relative(t, now time.Time) string {
	switch d := t.Sub(now); {
	case d.Abs() < time.Second:
		return "just now"
	case d > 0:
		return "in " + Duration(d)
	default:
		return Duration(d.Abs()) + " ago"
	}
}

// A capital M alone is left out, since it may mean months.
const agoPattern = `(\d+(?:\.\d+)?) ?((?i:sec(?:ond)?s?|min(?:ute)?s?|h(?:ou)?rs?|days?|weeks?|[shdw])|m),? ?`

var (
	agoForm  = regexp.MustCompile(`^-?((?:` + agoPattern + `)+)(?i:ago)?$`)
	agoPart  = regexp.MustCompile(agoPattern)
	agoUnits = map[string]time.Duration{"s": time.Second, "m": time.Minute, "h": time.Hour, "d": day, "w": 7 * day}

	// A date, a time of day and whatever follows, which should be the zone.
	clockForm = regexp.MustCompile(`(?i)^(.*?\d),?[T ](\d\d?:\d\d)(:\d\d(?:[.,]\d+)?)?(?: ?([AP]M)\b)? ?(.*)$`)
	// The date command puts the year last.
	yearLast = regexp.MustCompile(`^(\w{3} \w{3} \d\d?) (.*) (\d{4})$`)
	// Go prints the zone's abbreviation after an offset, and then its monotonic clock.
	offset  = regexp.MustCompile(`(?i)^(?:UTC|GMT)? ?([+-])([01]?\d)(?::?([0-5]\d))?(?: [a-z]+| [+-]\d+)?(?: m=\S+)?$`)
	utcName = regexp.MustCompile(`(?i)^(Z|UTC?|GMT)$`)

	isoDate = regexp.MustCompile(`^\d{4}-\d\d-\d\d$`)
	// Dates that mean the same in every country.
	dateLayouts = []string{"2006-1-2", "2006/1/2", "2 Jan 2006", "2 January 2006", "Jan 2 2006", "January 2 2006", "Mon 2 Jan 2006", "Mon Jan 2 2006"}

	errTimeForm = errors.New("write a duration ago (90s, 15m, 2h, 3d, 1w), a date in UTC (2026-03-14) or a time with its zone (2026-03-14T09:30:00Z)")
	errNoSuch   = errors.New("there is no such date or time of day")
)

// ParseTime reads a time with a zone, a date, or a duration before now. A date
// means its first instant in UTC. A time of day without a zone is refused: the
// operator's, the server's and the log's zones often differ.
func ParseTime(text string, now time.Time) (time.Time, error) {
	t, err := parseTime(strings.Join(strings.Fields(text), " "), now)
	// Callers take the zero time for "no bound", which must not be typed by accident.
	if err == nil && !t.After(time.Time{}) {
		return time.Time{}, errors.New("that time is too far back")
	}
	return t, err
}

func parseTime(text string, now time.Time) (time.Time, error) {
	if strings.EqualFold(text, "now") {
		return now, nil
	}
	if m := agoForm.FindStringSubmatch(text); m != nil {
		return parseAgo(m[1], now)
	}
	if m := clockForm.FindStringSubmatch(yearLast.ReplaceAllString(text, "$1 $3 $2")); m != nil {
		return parseClock(m[1], m[2]+cmp.Or(m[3], ":00"), strings.ToUpper(m[4]), m[5])
	}
	if last := strings.LastIndex(text, " "); last >= 0 && utcName.MatchString(text[last+1:]) {
		text = text[:last]
	}
	return parseDate(text)
}

func parseDate(text string) (time.Time, error) {
	for _, layout := range dateLayouts {
		if t, err := time.Parse(layout, strings.ReplaceAll(text, ",", "")); err == nil {
			return t, nil
		}
	}
	return time.Time{}, errTimeForm
}

func parseAgo(parts string, now time.Time) (time.Time, error) {
	var total float64
	for _, part := range agoPart.FindAllStringSubmatch(parts, -1) {
		n, _ := strconv.ParseFloat(part[1], 64) // digits, by agoForm; too many give +Inf
		total += n * float64(agoUnits[strings.ToLower(part[2][:1])])
	}
	if total > float64(100*365*day) {
		return time.Time{}, errors.New("that is more than 100 years ago")
	}
	return now.Add(-time.Duration(total)), nil
}

// parseClock takes the parts of clockForm. half is AM, PM or empty.
func parseClock(dateText, clockText, half, zoneText string) (time.Time, error) {
	date, err := parseDate(dateText)
	if err != nil && !isoDate.MatchString(dateText) {
		return time.Time{}, err
	}
	layout := "15:04:05"
	if half != "" {
		layout = "3:04:05PM"
	}
	clock, clockErr := time.Parse(layout, clockText+half)
	if err != nil || clockErr != nil {
		return time.Time{}, errNoSuch
	}
	east, err := parseZone(zoneText)
	if err != nil {
		return time.Time{}, err
	}
	return date.Add(clock.Sub(clock.Truncate(day)) - east), nil
}

// parseZone returns how far a zone is ahead of UTC.
func parseZone(text string) (time.Duration, error) {
	const cure = ": end the time with Z for UTC, or with an offset such as +02:00"
	switch m := offset.FindStringSubmatch(text); {
	case m != nil:
		return time.ParseDuration(m[1] + m[2] + "h" + cmp.Or(m[3], "0") + "m")
	case utcName.MatchString(text):
		return 0, nil
	case text == "":
		return 0, errors.New("a time of day is ambiguous without its zone" + cure)
	}
	return 0, errors.New("of zones, only UTC, GMT and offsets are read, since a name such as CST can stand for several offsets" + cure)
}
