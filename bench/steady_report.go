package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
)

// The targets that MsgFlux is held to in the steady workload.
const (
	mostLag           = 250 // milliseconds, at the 99th percentile of any minute
	mostGrowth        = 1.1
	leastHeldShare    = 0.8
	leastLastToSecond = 0.85
)

// steadyResults has at most one run of each case.
type steadyResults map[steadyCase]*steadyResult

func steadyReportCommand(args []string, report io.Writer) error {
	flags := flag.NewFlagSet("bench steady-report", flag.ExitOnError)
	chart := flags.String("chart", "", "draw the runs in this SVG `file`")
	if err := flags.Parse(args); err != nil {
		return err
	}
	results, err := readSteadyResults(flags.Args())
	if err != nil {
		return err
	}
	err = results.writeReport(report)
	if *chart != "" {
		err = errors.Join(err, os.WriteFile(*chart, results.chart(), 0o644))
	}
	return err
}

func readSteadyResults(paths []string) (steadyResults, error) {
	if len(paths) == 0 {
		return nil, errors.New("name the JSON files of the steady runs, after any flags")
	}
	results := steadyResults{}
	for _, path := range paths {
		encoded, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		var r steadyResult
		if err = json.Unmarshal(encoded, &r); err == nil {
			err = r.check()
		}
		if err != nil {
			return nil, fmt.Errorf("%s is not the result of a steady run: %w", path, err)
		}
		if results[r.steadyCase] != nil {
			return nil, fmt.Errorf("%s is a second run of %s: name only one", path, r.name())
		}
		results[r.steadyCase] = &r
	}
	return results, nil
}

// steadyFigure works out one figure for a contestant. It is NaN if a run that it
// needs is missing or too short.
type steadyFigure func(results steadyResults, contestant string) float64

// ofRun makes a figure from the contestant's run in one mode.
func ofRun(mode string, snapshot bool, f func(*steadyResult) float64) steadyFigure {
	return func(results steadyResults, contestant string) float64 {
		r := results[steadyCase{contestant, mode, snapshot}]
		if r == nil || len(r.Minutes) == 0 {
			return math.NaN()
		}
		return f(r)
	}
}

// overRuns combines a figure over all of the contestant's runs.
func overRuns(combine func(a, b float64) float64, f func(*steadyResult) float64) steadyFigure {
	return func(results steadyResults, contestant string) float64 {
		value := math.NaN()
		for _, r := range results {
			if r.Contestant != contestant {
				continue
			}
			if math.IsNaN(value) {
				value = f(r)
			} else {
				value = combine(value, f(r))
			}
		}
		return value
	}
}

func (r *steadyResult) seconds() float64 {
	if len(r.Windows) == 0 {
		return 0
	}
	return r.Windows[len(r.Windows)-1].To
}

func (r *steadyResult) meanRate() float64 {
	var messages float64
	for _, p := range r.Minutes {
		messages += p.Rate * (p.To - p.From)
	}
	return messages / r.Minutes[len(r.Minutes)-1].To
}

func (r *steadyResult) worstLag() float64 { return highest(r.Minutes, lagOf) }

func (r *steadyResult) largestSize() float64 { return highest(r.Windows, sizeOf) }

// growth compares the largest size in the run's last third with that in its middle
// third. Peaks are compared because vacuum makes the size rise and fall. A database
// that grows evenly from nothing has 1.5.
func (r *steadyResult) growth() float64 {
	third := len(r.Windows) / 3
	if third == 0 {
		return math.NaN()
	}
	last := len(r.Windows) - third
	return highest(r.Windows[last:], sizeOf) / highest(r.Windows[last-third:last], sizeOf)
}

// lastToSecond compares the rates of two whole minutes. The first minute is left out
// because nothing is purged in it.
func (r *steadyResult) lastToSecond() float64 {
	whole := int(r.seconds() / 60)
	if whole < 3 || whole > len(r.Minutes) {
		return math.NaN()
	}
	return share(r.Minutes[whole-1].Rate, r.Minutes[1].Rate)
}

// share is part ÷ whole, and zero where the whole is: a standstill is a miss.
func share(part, whole float64) float64 {
	if whole == 0 {
		return 0
	}
	return part / whole
}

func rateOf(p period) float64 { return p.Rate }
func lagOf(p period) float64  { return p.P99 }
func sizeOf(p period) float64 { return p.Megabytes }

func highest(periods []period, of func(period) float64) (most float64) {
	for _, p := range periods {
		most = max(most, of(p))
	}
	return most
}

// steadyRow is one row of the report. Its goal has the words and the target.
type steadyRow struct {
	goal
	figure steadyFigure
}

func steadyRows() []steadyRow {
	type run = *steadyResult
	row := func(what, unit string) goal { return goal{what: what, unit: unit} }
	sum := func(a, b float64) float64 { return a + b }
	free, held := ofRun(flatOut, false, run.meanRate), ofRun(flatOut, true, run.meanRate)
	return []steadyRow{
		{row("Paced: rate", "/s"), ofRun(paced, false, run.meanRate)},
		{row("Paced: p99 lag of the worst minute", " ms").atMost(mostLag), ofRun(paced, false, run.worstLag)},
		{row("Paced: largest size", " MB"), ofRun(paced, false, run.largestSize)},
		{row("Paced: largest size in the last third ÷ in the middle third", "×").atMost(mostGrowth), ofRun(paced, false, run.growth)},
		{row("Paced: tables vacuumed", ""), ofRun(paced, false, func(r run) float64 { return float64(r.Vacuums) })},
		{row("Paced, snapshot held: rate", "/s"), ofRun(paced, true, run.meanRate)},
		{row("Paced, snapshot held: p99 lag of the worst minute", " ms").atMost(mostLag), ofRun(paced, true, run.worstLag)},
		{row("Flat out: rate", "/s"), free},
		{row("Flat out: last minute ÷ second minute", "×").atLeast(leastLastToSecond), ofRun(flatOut, false, run.lastToSecond)},
		{row("Flat out, snapshot held: rate", "/s"), held},
		{row("Flat out, snapshot held: rate ÷ rate without", "×").atLeast(leastHeldShare), func(results steadyResults, c string) float64 {
			return share(held(results, c), free(results, c))
		}},
		{row("Flat out, snapshot held: last minute ÷ second minute", "×").atLeast(leastLastToSecond), ofRun(flatOut, true, run.lastToSecond)},
		{row("Confirmed messages", ""), overRuns(sum, func(r run) float64 { return float64(r.Confirmed) })},
		{row("Confirmed messages that a consumer never got", "").atMost(0), overRuns(sum, func(r run) float64 { return float64(r.Lost) })},
		{row("Repeated handler calls", ""), overRuns(sum, func(r run) float64 { return float64(r.Repeated) })},
		{row("Shortest run", " min").atLeast(steadyLength.Minutes()), overRuns(math.Min, func(r run) float64 { return r.seconds() / 60 })},
	}
}

// writeReport returns an error if MsgFlux missed a target or one of its runs failed.
func (results steadyResults) writeReport(w io.Writer) error {
	fmt.Fprint(w, "# MsgFlux steady workload\n\n")
	for _, line := range slices.Concat(results.machines(), steadyMethod()) {
		fmt.Fprintln(w, "-", line)
	}
	contestants := results.contestants()
	for _, c := range contestants {
		fmt.Fprintln(w, "-", c, steadyContestants[c].setup)
	}
	fmt.Fprintln(w)

	var misses error
	var rows [][]string
	for _, row := range steadyRows() {
		cells := []string{row.what}
		for _, c := range contestants {
			cells = append(cells, withUnit(row.figure(results, c), row.unit))
		}
		ours := row.figure(results, labelFlux)
		rows = append(rows, append(cells, row.target, row.verdict(ours)))
		if row.verdict(ours) == verdictMissed {
			misses = errors.Join(misses, fmt.Errorf("missed: %s is %s, and the target is %s", row.what, withUnit(ours, row.unit), row.target))
		}
	}
	writeTable(w, slices.Concat([]string{""}, contestants, []string{"Target for MsgFlux", "Verdict"}), rows)

	for _, r := range results.inOrder() {
		if r.Failure == "" {
			continue
		}
		fmt.Fprintf(w, "\n**The run %s failed:** %s\n", r.name(), strings.ReplaceAll(r.Failure, "\n", "; "))
		if r.Contestant == labelFlux {
			misses = errors.Join(misses, fmt.Errorf("the run %s failed", r.name()))
		}
	}
	return misses
}

func steadyMethod() []string {
	return []string{
		"Each run has a new PostgreSQL with stock settings, on loopback and sharing those CPUs.",
		"One process publishes messages of 1 KB, one to a call. Another process runs two consumers, and both get every message.",
		"A rate counts the messages that both consumers have handled. Lag is the time from when a message was due to be published to each handler call. " +
			"A size is that of the database, without the write-ahead log.",
		fmt.Sprintf("Paced, %s messages are due each second whatever became of the earlier ones, and up to %s calls are under way at once.",
			number(pacedRate), number(pacedPublishers)),
		fmt.Sprintf("Flat out, %d publishers call without a break, but wait while %s messages are unhandled.", flatOutPublishers, number(flatOutBacklog)),
		"A held snapshot is a REPEATABLE READ transaction that stays open from start to end, so vacuum can remove nothing.",
	}
}

// inOrder sorts the runs by contestant, as steadyLabels has them, and then by name.
func (results steadyResults) inOrder() []*steadyResult {
	return slices.SortedFunc(maps.Values(results), func(a, b *steadyResult) int {
		return cmp.Or(slices.Index(steadyLabels, a.Contestant)-slices.Index(steadyLabels, b.Contestant), cmp.Compare(a.name(), b.name()))
	})
}

func (results steadyResults) contestants() []string {
	var labels []string
	for _, r := range results.inOrder() {
		labels = append(labels, r.Contestant)
	}
	return slices.Compact(labels)
}

// machines has each line of hardware and software once, so runs that differ in them
// show as further lines.
func (results steadyResults) machines() []string {
	var lines []string
	for _, r := range results.inOrder() {
		for _, line := range r.Machine {
			if !slices.Contains(lines, line) {
				lines = append(lines, line)
			}
		}
	}
	return lines
}
