package main

import (
	"fmt"
	"math"
	"slices"
)

// metric is something measured, under its column heading.
type metric string

const (
	rate        metric = "msg/s"
	firstRate   metric = "first 100,000, msg/s"
	lastRate    metric = "last 100,000, msg/s"
	allocations metric = "allocations/msg"
	walPerMsg   metric = "WAL bytes/msg"
	p50         metric = "median, ms"
	p90         metric = "p90, ms"
	p99         metric = "p99, ms"
	slowest     metric = "max, ms"
	slowestRead metric = "slowest read, ms"
	slowestPage metric = "slowest page, ms"
	p50Unread   metric = "median before, ms"
	elapsed     metric = "time, ms"
	roundTrip   metric = "round trip, ms"
	heapPeak    metric = "peak heap, MB"
	heapEarly   metric = "heap at 20,000, MB"
	heapLate    metric = "heap at 200,000, MB"
	statements  metric = "statements/s"
	unevenness  metric = "furthest from an even share, %"
	leftWaiting metric = "still waiting afterwards"
	untilFirst  metric = "until the first call, ms"
)

// figures is the result of one trial.
type figures map[metric]float64

// The labels that several workloads share.
const (
	labelFlux      = "MsgFlux"
	labelRiver     = "River"
	labelWatermill = "Watermill"
	labelLimit     = "insert only"
)

// workload is one table of the report.
type workload struct {
	name, title string
	// headline, if set, puts the first metric in the chart under this caption.
	headline string
	metrics  []metric
	// details are further metrics, too many for columns. They get a table of their own, with a row for each.
	details  []metric
	entrants []entrant
	goals    []goal
}

// entrant is one row of a table.
type entrant struct {
	label string
	// peer is set for all that is not MsgFlux.
	peer bool
	// consumers is how many get each message, 1 if unset.
	consumers int
	ground    ground
	measure   measure
}

// workloads lists them all, in the report's order.
func workloads() []workload {
	return slices.Concat(peerWorkloads(), strainWorkloads(), featureWorkloads(), keyWorkloads(), burstWorkloads(), sharingWorkloads(), handlingWorkloads())
}

// outcome holds a workload's trials so far, by entrant's label.
type outcome struct {
	workload
	trials map[string][]figures
}

func (o outcome) values(label string, m metric) []float64 {
	var values []float64
	for _, f := range o.trials[label] {
		values = append(values, f[m])
	}
	return values
}

// median is NaN for an entrant that did not run.
func (o outcome) median(label string, m metric) float64 { return median(o.values(label, m)) }

// goal is a figure worked out from the trials, with the target that it must reach.
type goal struct {
	what, unit string
	value      func(outcome) float64
	// target and reached are unset for a figure that is only shown.
	target  string
	reached func(float64) bool
}

// ratio compares two entrants.
func ratio(m metric, label, other string) goal {
	return goal{what: fmt.Sprintf("%s ÷ %s (%s)", label, other, m), unit: "×", value: func(o outcome) float64 {
		return o.median(label, m) / o.median(other, m)
	}}
}

// excess is by how much one entrant's figure is above another's.
func excess(m metric, label, other string) goal {
	return goal{what: fmt.Sprintf("%s − %s (%s)", label, other, m), value: func(o outcome) float64 {
		return o.median(label, m) - o.median(other, m)
	}}
}

// level is an entrant's figure as it stands.
func level(m metric, label string) goal {
	return goal{what: fmt.Sprintf("%s (%s)", label, m), value: func(o outcome) float64 { return o.median(label, m) }}
}

// worst is an entrant's highest figure in any round, for a bound that must always hold.
func worst(m metric, label string) goal {
	return goal{what: fmt.Sprintf("%s, worst round (%s)", label, m), value: func(o outcome) float64 {
		if values := o.values(label, m); len(values) > 0 {
			return slices.Max(values)
		}
		return math.NaN()
	}}
}

func (g goal) atLeast(least float64) goal {
	g.target, g.reached = "≥ "+number(least)+g.unit, func(v float64) bool { return v >= least }
	return g
}

func (g goal) atMost(most float64) goal {
	g.target, g.reached = "≤ "+number(most)+g.unit, func(v float64) bool { return v <= most }
	return g
}

const verdictMissed = "**missed**"

func (g goal) verdict(value float64) string {
	switch {
	case math.IsNaN(value):
		return "not run"
	case g.reached == nil:
		return ""
	case g.reached(value):
		return "met"
	default:
		return verdictMissed
	}
}
