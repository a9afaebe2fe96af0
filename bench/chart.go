package main

import (
	"bytes"
	"errors"
	"fmt"
	"html"
	"math"
	"os"
	"slices"
)

// The chart's layout, in pixels: panels of bars, in two columns.
const (
	chartMargin  = 24
	panelWidth   = 400
	panelHeight  = 116
	barRow       = 24
	labelWidth   = 96
	longestBar   = 220
	footnoteLine = 18
)

// chartStyle gives the chart a background of its own. An image follows the
// system's colour scheme, which need not be that of the page around it.
const chartStyle = `<style>
svg { --ground: #fff; --edge: #d1d9e0; --ink: #1f2328; --faint: #59636e; --ours: #0969da; --theirs: #9aa4af }
@media (prefers-color-scheme: dark) {
  svg { --ground: #0d1117; --edge: #3d444d; --ink: #f0f6fc; --faint: #9ea7b3; --ours: #4493f8; --theirs: #656c76 }
}
text { font: 13px system-ui, sans-serif; fill: var(--ink) }
.card { fill: var(--ground); stroke: var(--edge) }
.caption { font-size: 15px; font-weight: 600 }
.note { font-size: 12px; font-weight: 400; fill: var(--faint) }
.ours rect { fill: var(--ours) }
.ours text { font-weight: 600 }
.theirs rect { fill: var(--theirs) }
</style>
`

// writeChart draws the headline workloads, each to a scale of its own.
func writeChart(path string, outcomes []outcome, footnotes []string) error {
	panels := slices.DeleteFunc(slices.Clone(outcomes), func(o outcome) bool { return o.headline == "" })
	if len(panels) == 0 {
		return errors.New("-chart: none of the workloads that ran is in the chart")
	}
	bottom := chartMargin + (len(panels)+1)/2*panelHeight
	width := 2*chartMargin + 2*panelWidth

	var svg bytes.Buffer
	beginChart(&svg, "MsgFlux beside tuned River and Watermill", width, bottom, footnotes)
	for i, o := range panels {
		fmt.Fprintf(&svg, `<g transform="translate(%d %d)">`+"\n", chartMargin+i%2*(panelWidth+chartMargin/2), chartMargin+i/2*panelHeight)
		drawPanel(&svg, o)
		svg.WriteString("</g>\n")
	}
	svg.WriteString("</svg>\n")
	return os.WriteFile(path, svg.Bytes(), 0o644)
}

// beginChart opens the image and draws its card, with the footnotes below bottom.
func beginChart(svg *bytes.Buffer, title string, width, bottom int, footnotes []string) {
	height := bottom + len(footnotes)*footnoteLine + chartMargin/2
	fmt.Fprintf(svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" role="img">`+"\n", width, height)
	fmt.Fprintf(svg, "<title>%s</title>\n%s", html.EscapeString(title), chartStyle)
	fmt.Fprintf(svg, `<rect class="card" x="0.5" y="0.5" width="%d" height="%d" rx="8"/>`+"\n", width-1, height-1)
	for i, line := range footnotes {
		fmt.Fprintf(svg, `<text class="note" x="%d" y="%d">%s</text>`+"\n", chartMargin, bottom+footnoteLine/2+i*footnoteLine, html.EscapeString(line))
	}
}

func drawPanel(svg *bytes.Buffer, o outcome) {
	m, better := o.metrics[0], "lower"
	if m == rate {
		better = "higher"
	}
	fmt.Fprintf(svg, `<text class="caption" y="12">%s<tspan class="note" dx="8">%s; %s is better</tspan></text>`+"\n",
		html.EscapeString(o.headline), html.EscapeString(string(m)), better)

	// The limit delivers nothing, so it is no library to choose, and each peer is
	// shown at the one tuning that it has in every workload.
	bars := slices.DeleteFunc(slices.Clone(o.entrants), func(e entrant) bool {
		return slices.Contains([]string{labelLimit, labelFewNotifies, labelLongReads}, e.label) || math.IsNaN(o.median(e.label, m))
	})
	var highest float64
	for _, e := range bars {
		highest = max(highest, o.median(e.label, m))
	}
	for i, e := range bars {
		class, value := "ours", o.median(e.label, m)
		if e.peer {
			class = "theirs"
		}
		top, length := barRow*(i+1), max(1, longestBar*value/highest)
		fmt.Fprintf(svg, `<g class="%s"><text y="%d">%s</text><rect x="%d" y="%d" width="%.1f" height="16" rx="2"/><text x="%.1f" y="%[2]d">%[8]s</text></g>`+"\n",
			class, top+13, html.EscapeString(e.label), labelWidth, top, length, labelWidth+length+6, number(value))
	}
}
