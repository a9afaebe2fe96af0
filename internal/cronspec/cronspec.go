// Package cronspec turns a cron expression into instants.
//
// The parser works on wall-clock readings only. Mapping those to instants is
// done here, to keep classic cron's rules for days and for changes of the clock.
package cronspec

import (
	"errors"
	"fmt"
	"math/bits"
	"path"
	"regexp"
	"strings"
	"time"

	cron "github.com/netresearch/go-cron"

	"github.com/msgflux-go/msgflux/internal/text"
	"github.com/msgflux-go/msgflux/store"
)

// searchYears covers the longest gap of any spec: 29 February on one weekday.
const searchYears = 41

var (
	parser = cron.MustNewParser(cron.Minute | cron.Hour | cron.Dom | cron.Month | cron.Dow | cron.Descriptor |
		cron.DomL | cron.DomW | cron.DowNth | cron.DowLast)
	quoted     = regexp.MustCompile(`^"([^"]*)"$|^'([^']*)'$`)
	zonePrefix = regexp.MustCompile(`(?i)^(?:CRON_)?TZ ?= ?(\S*) ?`)
	zoneWord   = regexp.MustCompile(`[a-z]+`)
)

// Spec is a parsed expression.
type Spec struct {
	canonical string
	every     time.Duration      // for @every
	wall      *cron.SpecSchedule // otherwise; in UTC, standing for the wall clock
	zone      *time.Location
}

// Parse reads five fields or a descriptor, after an optional time zone.
func Parse(expr string) (*Spec, error) {
	// An env file leaves the quotes around a value, and a web page turns hyphens into dashes.
	expr = quoted.ReplaceAllString(strings.TrimSpace(expr), "$1$2")
	expr = strings.Join(strings.Fields(strings.ReplaceAll(expr, "\u2013", "-")), " ")
	s := &Spec{zone: time.UTC}
	if m := zonePrefix.FindStringSubmatch(expr); m != nil {
		var err error
		if s.zone, err = loadZone(strings.Trim(m[1], `"'`)); err != nil {
			return nil, err
		}
		expr = expr[len(m[0]):]
	}
	expr = strings.ToLower(expr)
	s.canonical = "TZ=" + s.zone.String() + " " + expr
	if err := text.Check(s.canonical, store.MaxNameBytes); err != nil {
		return nil, fmt.Errorf("it %w", err)
	}

	if interval, ok := strings.CutPrefix(expr, "@every"); ok {
		return s, s.parseEvery(strings.ReplaceAll(interval, " ", ""))
	}
	return s, s.parseCalendar(expr)
}

// loadZone accepts a zone's name in any letter case, by trying the
// spellings that the zone database uses.
func loadZone(name string) (*time.Location, error) {
	if name == "" {
		return nil, errors.New("the time zone is missing after TZ=")
	}
	if strings.EqualFold(name, "local") {
		return nil, errors.New("the zone Local can differ between replicas; name one, such as Europe/Paris")
	}
	title := func(s string) string {
		return zoneWord.ReplaceAllStringFunc(strings.ToLower(s), func(w string) string { return strings.ToUpper(w[:1]) + w[1:] })
	}
	area, place := path.Split(name)
	for _, spelling := range []string{
		name, title(name), strings.ToUpper(name), title(area) + strings.ToUpper(place), strings.ToUpper(area) + title(place),
	} {
		if zone, err := time.LoadLocation(spelling); err == nil {
			return zone, nil
		}
	}
	return nil, fmt.Errorf("unknown time zone %.64q; on a system without zone files, import time/tzdata", name)
}

func (s *Spec) parseEvery(interval string) (err error) {
	if s.every, err = time.ParseDuration(interval); err != nil {
		return fmt.Errorf("@every needs a duration such as 10s, 5m or 24h: %w", err)
	}
	if s.every < time.Second || s.every%time.Millisecond != 0 {
		return fmt.Errorf("@every needs at least 1s, in whole milliseconds, not %v", s.every)
	}
	return nil
}

func (s *Spec) parseCalendar(expr string) error {
	var typed []string
	if !strings.HasPrefix(expr, "@") {
		if typed = strings.Fields(expr); len(typed) > len(fields) {
			typed = strings.Fields(strings.ReplaceAll(expr, ", ", ","))
		}
		if len(typed) != len(fields) {
			return fmt.Errorf("it has %d fields; write five: minute, hour, day of month, month, day of week "+
				"(there is none for seconds or years, a zone goes first as TZ=Europe/Paris, and @every 10s runs more often than once a minute)", len(typed))
		}
		var err error
		if expr, err = translate(typed); err != nil {
			return err
		}
	}
	parsed, err := parser.Parse(expr)
	if err != nil {
		return fmt.Errorf("%q is not one of @hourly, @daily, @weekly, @monthly, @yearly and @every with a duration", expr)
	}
	calendar, ok := parsed.(*cron.SpecSchedule)
	if !ok {
		return errors.New("it can never fire")
	}
	wall := *calendar
	wall.Location, wall.MaxSearchYears = time.UTC, searchYears
	// In classic cron either day field may match, unless one starts with a star.
	wall.DowOrDom = typed != nil && typed[2][0] != '*' && typed[dayOfWeek][0] != '*'
	if wall.Next(time.Unix(0, 0).UTC()).IsZero() {
		return errors.New("it can never fire: no month has such a day")
	}
	s.wall = &wall
	return nil
}

// String returns the expression with spacing and letter case made uniform.
func (s *Spec) String() string { return s.canonical }

// Next returns the first occurrence after t.
//
// A spec that runs in every hour follows real time through a change of the
// clock. Any other names times of day: one that the change skips occurs at the
// change, and one that it repeats occurs the first time only.
func (s *Spec) Next(t time.Time) time.Time {
	if s.every > 0 {
		// Counting from the epoch makes all replicas agree.
		step := s.every.Milliseconds()
		return time.UnixMilli((t.UnixMilli()/step + 1) * step).In(s.zone)
	}
	timeOfDay := bits.OnesCount64(s.wall.Hour&(1<<24-1)) < 24

	// Each turn looks at one period of constant offset, the one holding within.
	for within := t.In(s.zone); ; {
		start, end := within.ZoneBounds()
		if !end.IsZero() && !end.After(within) {
			end = within.Add(24 * time.Hour) // ZoneBounds cuts a leap year one day short
		}
		offset := offsetAt(within)
		from := t.UTC().Add(offset)
		if timeOfDay && !start.IsZero() {
			// Go on from the last reading before the change, which is later than
			// the first one after it when the clock went back.
			lastBefore := start.Add(-time.Second)
			reading := lastBefore.UTC().Add(offsetAt(lastBefore))
			if t.Before(start) || reading.After(from) {
				from = reading
			}
		}
		next := s.wall.Next(from).Add(-offset)
		if end.IsZero() || next.Before(end) {
			if next.Before(start) {
				return start
			}
			return next.In(s.zone)
		}
		t, within = end.Add(-time.Second), end
	}
}

func offsetAt(t time.Time) time.Duration {
	_, seconds := t.Zone()
	return time.Duration(seconds) * time.Second
}

// Latest returns the last occurrence that is after mark and not after now, or
// the zero time. Its cost does not grow with the time since mark.
func (s *Spec) Latest(mark, now time.Time) (latest time.Time) {
	from := mark
	for back := time.Second; back > 0 && back < now.Sub(mark); back *= 2 {
		if t := now.Add(-back); !s.Next(t).After(now) {
			from = t
			break
		}
	}
	for t := s.Next(from); !t.After(now); t = s.Next(t) {
		latest = t
	}
	return latest
}
