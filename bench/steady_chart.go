package main

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"strings"
)

// The steady chart's layout, in pixels: a column of plots for each kind of run, and
// a row for each measure.
const (
	steadyWidth = 900
	steadyTop   = 108
	plotHeight  = 116
	plotRow     = plotHeight + 58
	axisWidth   = 52
	plotGap     = 8
)

// steadyStyle adds to chartStyle. The three colours stay apart for a reader who
// cannot tell red from green.
const steadyStyle = `<style>
.tick { font-size: 11px; fill: var(--faint) }
.heading { font-weight: 600 }
.grid { stroke: var(--edge); stroke-width: 0.7 }
.target { stroke: var(--ink); stroke-width: 0.8; stroke-dasharray: 4 3 }
.line { fill: none; stroke-width: 1.2; stroke-linejoin: round; stroke-linecap: round }
.MsgFlux { stroke: var(--ours); stroke-width: 3 }
.River { stroke: #d9822b }
.Watermill { stroke: var(--theirs) }
</style>
`

// steadyMeasures are the chart's rows.
var steadyMeasures = []struct {
	heading, note string
	of            func(period) float64
	axis          func(values []float64) axis
	// pacedTarget, if set, is drawn across the plots of paced runs.
	pacedTarget float64
}{
	{"Rate", "messages a second that both consumers handled", rateOf, linearAxis, 0},
	{"Lag", fmt.Sprintf("99th percentile from publish to handler; the dashes mark %d ms", mostLag), lagOf, lagAxis, mostLag},
	{"Size on disk", "GB", func(p period) float64 { return p.Megabytes / 1000 }, linearAxis, 0},
}

// axis maps values to the range from 0, at its first tick, to 1, at its last.
type axis struct {
	ticks []float64
	// place is NaN for a value that the axis cannot show.
	place func(float64) float64
	label func(float64) string
}

// linearAxis runs from zero to a round number, in at most five steps.
func linearAxis(values []float64) axis {
	most := slices.Max(append(values, 0.001))
	step := math.Pow(10, math.Floor(math.Log10(most/5)))
	for _, factor := range []float64{1, 2, 5, 10} {
		if 5*step*factor >= most {
			step *= factor
			break
		}
	}
	steps := math.Ceil(most / step)
	a := axis{place: func(v float64) float64 { return v / (steps * step) }, label: number}
	for i := range int(steps) + 1 {
		a.ticks = append(a.ticks, float64(i)*step)
	}
	return a
}

// lagAxis has a tick for each power of ten milliseconds, since a contestant that
// falls behind is thousands of times later than one that keeps up.
func lagAxis(values []float64) axis {
	decades := math.Ceil(math.Log10(slices.Max(append(values, mostLag))))
	a := axis{
		place: func(v float64) float64 {
			if v == 0 {
				return math.NaN() // nothing was handled
			}
			return math.Log10(max(1, v)) / decades
		},
		label: func(v float64) string {
			if v >= 1000 {
				return number(v/1000) + " s"
			}
			return number(v) + " ms"
		},
	}
	for i := range int(decades) + 1 {
		a.ticks = append(a.ticks, math.Pow10(i))
	}
	return a
}

// chart draws rate, lag and size over time. The runs of one mode share their scales.
func (results steadyResults) chart() []byte {
	// MsgFlux's wide line comes first, so that it cannot hide a peer that is level with it.
	runs := results.inOrder()
	var columns []steadyCase
	for _, column := range []steadyCase{{Mode: paced}, {Mode: paced, Snapshot: true}, {Mode: flatOut}, {Mode: flatOut, Snapshot: true}} {
		if slices.ContainsFunc(runs, column.sameLoad) {
			columns = append(columns, column)
		}
	}
	var minutes []float64
	for _, r := range runs {
		minutes = append(minutes, r.seconds()/60)
	}
	across, columnWidth := linearAxis(minutes), (steadyWidth-2*chartMargin)/len(columns)

	var svg bytes.Buffer
	const title = "Steady load: 1 KB messages to two consumers"
	notes := []string{fmt.Sprintf("Time is in minutes, with a point every %v s. The consumers have a process of their own, and PostgreSQL has its stock settings.", steadyWindow.Seconds())}
	kept := "Nothing can be vacuumed while a snapshot is held. Messages are kept for a minute"
	if slices.Contains(results.contestants(), labelWatermill) {
		kept += ", except by Watermill, which deletes none"
	}
	notes = append(notes, kept+".")
	beginChart(&svg, title, steadyWidth, steadyTop+len(steadyMeasures)*plotRow-chartMargin, append(notes, results.machines()...))
	svg.WriteString(steadyStyle)
	fmt.Fprintf(&svg, `<text class="caption" x="%d" y="34">%s</text>`+"\n", chartMargin, title)
	results.drawLegend(&svg)
	for i, column := range columns {
		fmt.Fprintf(&svg, `<text class="heading" x="%d" y="68" text-anchor="middle">%s</text>`+"\n",
			chartMargin+i*columnWidth+(axisWidth+columnWidth-plotGap)/2, column.caption())
	}
	for row, m := range steadyMeasures {
		top := steadyTop + row*plotRow
		fmt.Fprintf(&svg, `<text class="heading" x="%d" y="%d">%s<tspan class="note" dx="8">%s</tspan></text>`+"\n", chartMargin, top-14, m.heading, m.note)
		for i, column := range columns {
			var values []float64
			for _, r := range runs {
				if r.Mode == column.Mode {
					values = append(values, highest(r.Windows, m.of))
				}
			}
			p := plot{svg: &svg, width: float64(columnWidth - axisWidth - plotGap), across: across, up: m.axis(values)}
			fmt.Fprintf(&svg, `<g transform="translate(%d %d)">`+"\n", chartMargin+i*columnWidth+axisWidth, top)
			p.drawAxes()
			if m.pacedTarget > 0 && column.Mode == paced {
				p.drawLevel("target", m.pacedTarget)
			}
			for _, r := range runs {
				if column.sameLoad(r) {
					p.drawRun(r, m.of)
				}
			}
			svg.WriteString("</g>\n")
		}
	}
	svg.WriteString("</svg>\n")
	return svg.Bytes()
}

func (c steadyCase) sameLoad(r *steadyResult) bool {
	return r.Mode == c.Mode && r.Snapshot == c.Snapshot
}

func (c steadyCase) caption() string {
	caption := "Flat out"
	if c.Mode == paced {
		caption = number(pacedRate) + "/s"
	}
	if c.Snapshot {
		caption += ", snapshot held"
	}
	return caption
}

func (results steadyResults) drawLegend(svg *bytes.Buffer) {
	const entryWidth = 100
	contestants := results.contestants()
	for i, label := range contestants {
		x := steadyWidth - chartMargin - (len(contestants)-i)*entryWidth
		fmt.Fprintf(svg, `<line class="line %s" x1="%d" x2="%d" y1="30" y2="30"/><text x="%d" y="34">%[1]s</text>`+"\n", label, x, x+20, x+26)
	}
}

// plot is one measure of one kind of run, with its origin at the top left.
type plot struct {
	svg        *bytes.Buffer
	width      float64
	across, up axis
}

func (p plot) y(value float64) float64 { return plotHeight * (1 - p.up.place(value)) }

func (p plot) drawLevel(class string, value float64) {
	fmt.Fprintf(p.svg, `<line class="%s" x2="%.0f" y1="%.1f" y2="%.1[3]f"/>`+"\n", class, p.width, p.y(value))
}

func (p plot) drawAxes() {
	for _, tick := range p.up.ticks {
		p.drawLevel("grid", tick)
		fmt.Fprintf(p.svg, `<text class="tick" x="-5" y="%.1f" text-anchor="end">%s</text>`+"\n", p.y(tick)+4, p.up.label(tick))
	}
	for _, tick := range p.across.ticks {
		fmt.Fprintf(p.svg, `<text class="tick" x="%.1f" y="%d" text-anchor="middle">%s</text>`+"\n", p.width*p.across.place(tick), plotHeight+15, p.across.label(tick))
	}
}

// drawRun leaves a gap in the line where a window has no value.
func (p plot) drawRun(r *steadyResult, of func(period) float64) {
	var path strings.Builder
	command := 'M'
	for _, w := range r.Windows {
		y := p.y(of(w))
		if math.IsNaN(y) {
			command = 'M'
			continue
		}
		fmt.Fprintf(&path, "%c%.1f %.1f", command, p.width*p.across.place(w.To/60), y)
		if command == 'M' {
			path.WriteString("h0") // shows a point that has no neighbour
		}
		command = 'L'
	}
	fmt.Fprintf(p.svg, `<path class="line %s" d="%s"/>`+"\n", r.Contestant, &path)
}
