package human

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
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

var (
	agoForm  = regexp.MustCompile(`^-?((?:\d+(?:\.\d+)? ?[smhdwSHDW] ?)+)(?:ago)?$`)
	agoPart  = regexp.MustCompile(`([\d.]+) ?(\w)`)
	agoUnits = map[string]time.Duration{"s": time.Second, "m": time.Minute, "h": time.Hour, "d": day, "w": 7 * day}
	// A date and a time of day, with or without seconds, then whatever zone.
	clockForm = regexp.MustCompile(`^(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d)(:\d\d(?:\.\d+)?)? ?(.*)$`)
	offset    = regexp.MustCompile(`^([+-]\d\d):?(\d\d)?$`)
)

// ParseTime reads a time with a zone, a date, or a duration before now. A date
// means its first instant in UTC. A time of day without a zone is refused: the
// operator's, the server's and the log's zones often differ.
func ParseTime(text string, now time.Time) (time.Time, error) {
	t, err := parseTime(strings.TrimSpace(text), now)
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
	if m := clockForm.FindStringSubmatch(strings.ToUpper(text)); m != nil {
		return parseClock(m[1], m[2], m[3], m[4])
	}
	t, err := time.Parse(time.DateOnly, text)
	if err != nil {
		return time.Time{}, errors.New("write a duration ago (90s, 15m, 2h, 3d, 1w), a date in UTC (2026-03-14) or a time with its zone (2026-03-14T09:30:00Z)")
	}
	return t, nil
}

func parseAgo(parts string, now time.Time) (time.Time, error) {
	var total float64
	for _, part := range agoPart.FindAllStringSubmatch(parts, -1) {
		n, _ := strconv.ParseFloat(part[1], 64) // digits, by agoForm; too many give +Inf
		total += n * float64(agoUnits[strings.ToLower(part[2])])
	}
	if total > float64(100*365*day) {
		return time.Time{}, errors.New("that is more than 100 years ago")
	}
	return now.Add(-time.Duration(total)), nil
}

func parseClock(date, minutes, seconds, zone string) (time.Time, error) {
	if m := offset.FindStringSubmatch(zone); m != nil {
		zone = m[1] + ":" + (m[2] + "00")[:2]
	} else if zone == "Z" || zone == "UTC" {
		zone = "Z"
	} else {
		return time.Time{}, errors.New("a time of day is ambiguous without its zone: end it with Z for UTC, or with an offset such as +02:00")
	}
	if seconds == "" {
		seconds = ":00"
	}
	t, err := time.Parse(time.RFC3339, date+"T"+minutes+seconds+zone)
	if err != nil {
		return time.Time{}, errors.New("there is no such date or time of day")
	}
	return t, nil
}
