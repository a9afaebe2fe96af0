package dashboard

import (
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

// A chart is drawn in a box of this size, which the browser stretches to fit.
const chartWidth, chartHeight = 1000, 100

type chart struct {
	Title string
	// Scale runs from the top down, and Times from left to right.
	Scale, Times []string
	Shapes       []shape
}

// shape is one SVG path. Legend is empty if it needs none.
type shape struct{ Class, Path, Legend string }

// timeline has one point for each step of a history, summed over its consumers.
type timeline struct {
	admin.History
}

func timelineOf(past admin.History) timeline {
	if past.Step == 0 {
		return timeline{}
	}
	points := past.Points
	past.Points = make([]store.Point, past.Now.Sub(past.Start)/past.Step+1)
	return timeline{past}.add(points)
}

func (t timeline) add(points []store.Point) timeline {
	for _, p := range points {
		i := int(p.Start.Sub(t.Start) / t.Step)
		if i < 0 || i >= len(t.Points) {
			continue
		}
		sum := &t.Points[i]
		sum.Backlog += p.Backlog
		if p.CountedAt.After(sum.CountedAt) {
			sum.CountedAt = p.CountedAt
		}
		a, b := sum.Tally, p.Tally
		sum.Tally = store.Tally{
			Completed: a.Completed + b.Completed, Failed: a.Failed + b.Failed, Dead: a.Dead + b.Dead, Expired: a.Expired + b.Expired,
			Dispatches: a.Dispatches + b.Dispatches, Waited: a.Waited + b.Waited, Ran: a.Ran + b.Ran,
		}
	}
	return t
}

// only returns the timeline of one consumer's points. All are counted together, so where
// it has no point and another has a count, its backlog was zero.
func (t timeline) only(points []store.Point) timeline {
	all := t.Points
	t.Points = make([]store.Point, len(all))
	for i, p := range all {
		t.Points[i].CountedAt = p.CountedAt
	}
	return t.add(points)
}

func (t timeline) span() time.Duration { return time.Duration(len(t.Points)) * t.Step }

func (t timeline) x(at time.Time) float64 {
	return chartWidth * float64(at.Sub(t.Start)) / float64(t.span())
}

func (t timeline) chart(title string, s scale, label func(float64) string) chart {
	return chart{
		Title: title,
		Scale: []string{label(s.high), label((s.low + s.high) / 2), label(s.low)},
		Times: []string{human.Duration(t.span()) + " ago", human.Duration(t.span()/2) + " ago", "now"},
	}
}

type scale struct{ low, high float64 }

// scaleFor returns round bounds, whose middle is round too. They need not start at zero, or
// a change of thousands would not show beside a million.
func scaleFor(least, most, finest float64) scale {
	for unit := finest; ; unit *= 10 {
		for _, step := range []float64{unit, 2 * unit, 3 * unit, 4 * unit, 5 * unit, 6 * unit, 8 * unit} {
			if low := math.Floor(least/unit) * unit; low+2*step >= most {
				if low <= step {
					if 2*step < most {
						continue
					}
					low = 0
				}
				return scale{low, low + 2*step}
			}
		}
	}
}

func (s scale) y(value float64) float64 { return chartHeight * (s.high - value) / (s.high - s.low) }

type sample struct {
	at    time.Time
	value float64
}

// line returns a path through the samples and the area below it. Both break off where
// nothing was recorded.
func (t timeline) line(samples []sample, finest float64, fromZero bool) (line, area string, s scale) {
	var least, most float64
	for i, p := range samples {
		if i == 0 && !fromZero {
			least = p.value
		}
		least, most = min(least, p.value), max(most, p.value)
	}
	s = scaleFor(least, most, finest)
	var stroke, fill strings.Builder
	apart := func(i int) bool {
		return i == 0 || i == len(samples) || samples[i].at.Sub(samples[i-1].at) > 3*t.Step
	}
	for i, p := range samples {
		x, y := t.x(p.at), s.y(p.value)
		if apart(i) {
			fmt.Fprintf(&stroke, "M%.1f %.1f", x, y)
			fmt.Fprintf(&fill, "M%.1f %d", x, chartHeight)
		}
		fmt.Fprintf(&stroke, "L%.1f %.1f", x, y)
		fmt.Fprintf(&fill, "L%.1f %.1f", x, y)
		if apart(i + 1) {
			fmt.Fprintf(&fill, "V%dZ", chartHeight)
		}
	}
	return stroke.String(), fill.String(), s
}

// backlog draws the counts, and after them the present one if that is known.
func (t timeline) backlog(present int64, known bool) (line, area string, s scale) {
	var samples []sample
	for _, p := range t.Points {
		if !p.CountedAt.IsZero() {
			samples = append(samples, sample{p.CountedAt, float64(p.Backlog)})
		}
	}
	if known {
		samples = append(samples, sample{t.Now, float64(present)})
	}
	return t.line(samples, 10, false) // a handful of messages is no peak
}

func (t timeline) trend(present int64) string {
	line, _, _ := t.backlog(present, true)
	return line
}

func whole(n float64) string { return human.Number(int64(n)) }

func (t timeline) backlogChart(present int64, known bool) chart {
	line, area, s := t.backlog(present, known)
	c := t.chart("Backlog and running", s, whole)
	c.Shapes = []shape{{Class: "area", Path: area}, {Class: "line", Path: line}}
	return c
}

func (t timeline) meanChart(title string, sum func(store.Tally) store.Seconds) chart {
	var samples []sample
	for i, p := range t.Points {
		if p.Tally.Dispatches > 0 {
			middle := t.Start.Add(time.Duration(i)*t.Step + t.Step/2)
			samples = append(samples, sample{middle, float64(human.Mean(sum(p.Tally), p.Tally.Dispatches))})
		}
	}
	line, area, s := t.line(samples, float64(time.Microsecond), true)
	c := t.chart(title, s, func(d float64) string { return human.Span(time.Duration(d)) })
	c.Shapes = []shape{{Class: "area", Path: area}, {Class: "line", Path: line}}
	return c
}

// outcomeChart stacks a bar for each step, with the worst outcomes at the foot.
func (t timeline) outcomeChart() chart {
	names := []string{"dead", "expired", "failed", "completed"}
	counts := func(t store.Tally) []int64 { return []int64{t.Dead, t.Expired, t.Failed, t.Completed} }
	var most int64
	for _, p := range t.Points {
		most = max(most, p.Tally.Dead+p.Tally.Expired+p.Tally.Failed+p.Tally.Completed)
	}
	s, width := scaleFor(0, float64(most), 1), chartWidth/float64(len(t.Points))
	bar := 0.8 * width
	if width < 2 { // the gaps would be finer than the screen
		bar = width
	}
	paths, totals := make([]strings.Builder, len(names)), make([]int64, len(names))
	for i, p := range t.Points {
		foot := float64(chartHeight)
		for kind, n := range counts(p.Tally) {
			if n > 0 {
				const thinnest = 1.5 // one death among thousands must still show
				height := max(chartHeight-s.y(float64(n)), thinnest)
				fmt.Fprintf(&paths[kind], "M%.1f %.1fh%.2fv%.1fh%.2fZ", float64(i)*width, foot, bar, -height, -bar)
				foot, totals[kind] = foot-height, totals[kind]+n
			}
		}
	}
	c := t.chart("Outcomes per minute", s, whole)
	if t.Step == time.Hour {
		c.Title = "Outcomes per hour"
	}
	for kind := len(names) - 1; kind >= 0; kind-- {
		c.Shapes = append(c.Shapes, shape{names[kind], paths[kind].String(), human.Number(totals[kind]) + " " + names[kind]})
	}
	return c
}
