package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"

	"github.com/shirou/gopsutil/v4/cpu"
	"github.com/shirou/gopsutil/v4/mem"
)

// peerModules names the libraries whose versions the report states.
var peerModules = map[string]string{
	"github.com/riverqueue/river":               "River",
	"github.com/ThreeDotsLabs/watermill":        "Watermill",
	"github.com/ThreeDotsLabs/watermill-sql/v4": "Watermill SQL",
}

// describeMachine returns the hardware and the software, a line for each.
func describeMachine(ctx context.Context, l *lab) ([]string, error) {
	processors, cpuErr := cpu.InfoWithContext(ctx)
	memory, memErr := mem.VirtualMemoryWithContext(ctx)
	if err := errors.Join(cpuErr, memErr); err != nil {
		return nil, fmt.Errorf("describe the machine: %w", err)
	}
	version, _, _ := strings.Cut(l.admin.PgConn().ParameterStatus("server_version"), " ")
	software := []string{runtime.Version(), "PostgreSQL " + version}
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, module := range build.Deps {
			if name, ok := peerModules[module.Path]; ok {
				software = append(software, name+" "+module.Version)
			}
		}
	}
	hardware := fmt.Sprintf("%d CPUs (%s), %.0f GiB, %s/%s",
		runtime.NumCPU(), processors[0].ModelName, float64(memory.Total)/(1<<30), runtime.GOOS, runtime.GOARCH)
	return []string{hardware, strings.Join(software, ", ")}, nil
}

func writeHeading(w io.Writer, machine []string, c config) {
	fmt.Fprint(w, "# MsgFlux benchmark\n\n")
	for _, line := range machine {
		fmt.Fprintln(w, "-", line)
	}
	fmt.Fprintln(w, "- PostgreSQL on loopback, sharing those CPUs:", strings.Join(serverSettings, ", "))
	fmt.Fprintf(w, "- %d-byte JSON messages and handlers that do nothing, unless stated\n", usualSize)
	fmt.Fprintf(w, "- Medians of %d interleaved rounds, ± half their range\n", c.rounds)
	if c.scale != 1 {
		fmt.Fprintf(w, "- **Sizes and times are scaled by %v: these figures say nothing about speed**\n", c.scale)
	}
}

func writeOutcome(w io.Writer, o outcome) {
	fmt.Fprintf(w, "\n## %s: %s\n\n", o.name, o.title)
	heading := []string{""}
	for _, m := range o.metrics {
		heading = append(heading, string(m))
	}
	var rows [][]string
	for _, e := range o.entrants {
		row := []string{e.label}
		for _, m := range o.metrics {
			row = append(row, summary(o.values(e.label, m)))
		}
		rows = append(rows, row)
	}
	writeTable(w, heading, rows)

	if len(o.details) > 0 {
		fmt.Fprintln(w)
		writeDetails(w, o)
	}

	rows = nil
	for _, g := range o.goals {
		rows = append(rows, goalRow(o, g))
	}
	if len(rows) > 0 {
		fmt.Fprintln(w)
		writeTable(w, goalHeading, rows)
	}
}

func writeDetails(w io.Writer, o outcome) {
	heading := []string{""}
	for _, e := range o.entrants {
		heading = append(heading, e.label)
	}
	var rows [][]string
	for _, m := range o.details {
		row := []string{string(m)}
		for _, e := range o.entrants {
			row = append(row, summary(o.values(e.label, m)))
		}
		rows = append(rows, row)
	}
	writeTable(w, heading, rows)
}

// writeTargets repeats in one table every goal that has a target.
func writeTargets(w io.Writer, outcomes []outcome) {
	var rows [][]string
	for _, o := range outcomes {
		for _, g := range o.goals {
			if g.reached != nil {
				rows = append(rows, append([]string{o.name}, goalRow(o, g)...))
			}
		}
	}
	if len(rows) > 0 {
		fmt.Fprint(w, "\n## All targets\n\n")
		writeTable(w, append([]string{"Workload"}, goalHeading...), rows)
	}
}

var goalHeading = []string{"Comparison", "Measured", "Target", "Verdict"}

func goalRow(o outcome, g goal) []string {
	value := g.value(o)
	return []string{g.what, withUnit(value, g.unit), g.target, g.verdict(value)}
}

// withUnit is empty for a figure that was not measured.
func withUnit(value float64, unit string) string {
	if math.IsNaN(value) {
		return ""
	}
	return number(value) + unit
}

func writeTable(w io.Writer, heading []string, rows [][]string) {
	fmt.Fprintf(w, "| %s |\n|%s\n", strings.Join(heading, " | "), strings.Repeat("---|", len(heading)))
	for _, row := range rows {
		fmt.Fprintf(w, "| %s |\n", strings.Join(row, " | "))
	}
}

func summary(values []float64) string {
	switch middle := median(values); {
	case len(values) == 0:
		return "failed"
	case len(values) == 1 || middle == 0:
		return number(middle)
	default:
		return fmt.Sprintf("%s ±%.0f%%", number(middle), spread(values))
	}
}

// number gives three significant digits, with commas between thousands.
func number(v float64) string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(v, 'g', 3, 64), 64)
	text := strconv.FormatFloat(rounded, 'f', -1, 64)
	if math.Abs(rounded) >= 1000 {
		for i := len(text) - 3; i > 0 && text[i-1] != '-'; i -= 3 {
			text = text[:i] + "," + text[i:]
		}
	}
	return text
}
