package main

import (
	"encoding/json"
	"encoding/xml"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// evenResults has every run: ten minutes that meet each target.
func evenResults() steadyResults {
	results := steadyResults{}
	for _, label := range steadyLabels {
		for _, c := range []steadyCase{{label, paced, false}, {label, paced, true}, {label, flatOut, false}, {label, flatOut, true}} {
			r := &steadyResult{steadyCase: c, Machine: []string{"2 CPUs <&>"}, Confirmed: 1000}
			for minute := range 10 {
				p := period{From: float64(60 * minute), To: float64(60*minute + 60), Rate: 2000, P99: 20, Megabytes: 300}
				r.Minutes, r.Windows = append(r.Minutes, p), append(r.Windows, p)
			}
			results[c] = r
		}
	}
	return results
}

func TestSteadyTargets(t *testing.T) {
	everyRate := func(rate float64) func(*steadyResult) {
		return func(r *steadyResult) {
			for i := range r.Minutes {
				r.Minutes[i].Rate = rate
			}
		}
	}
	pacedFree, pacedHeld := steadyCase{labelFlux, paced, false}, steadyCase{labelFlux, paced, true}
	free, held := steadyCase{labelFlux, flatOut, false}, steadyCase{labelFlux, flatOut, true}
	for name, tc := range map[string]struct {
		run    steadyCase
		change func(*steadyResult)
		missed string
	}{
		"lag at the target":   {pacedFree, func(r *steadyResult) { r.Minutes[4].P99 = 250 }, ""},
		"one slow minute":     {pacedFree, func(r *steadyResult) { r.Minutes[4].P99 = 251 }, "Paced: p99 lag of the worst minute is 251 ms"},
		"a slow held minute":  {pacedHeld, func(r *steadyResult) { r.Minutes[0].P99 = 900 }, "snapshot held: p99 lag of the worst minute is 900 ms"},
		"a size that shrinks": {pacedFree, func(r *steadyResult) { r.Windows[5].Megabytes = 600 }, ""},
		"a size that grows":   {pacedFree, func(r *steadyResult) { r.Windows[7].Megabytes = 360 }, "middle third is 1.2×"},
		"a fast first minute": {free, func(r *steadyResult) { r.Minutes[0].Rate = 4000 }, ""},
		"a slow last minute":  {free, func(r *steadyResult) { r.Minutes[9].Rate = 1600 }, "Flat out: last minute ÷ second minute is 0.8×"},
		"the same, held":      {held, func(r *steadyResult) { r.Minutes[9].Rate = 1600 }, "snapshot held: last minute ÷ second minute is 0.8×"},
		"a standstill":        {free, everyRate(0), "Flat out: last minute ÷ second minute is 0×"},
		"held at the target":  {held, everyRate(1600), ""},
		"held too slow":       {held, everyRate(1500), "rate ÷ rate without is 0.75×"},
		"a lost message":      {held, func(r *steadyResult) { r.Lost = 1 }, "never got is 1"},
		"a short run":         {free, func(r *steadyResult) { r.Minutes, r.Windows = r.Minutes[:2], r.Windows[:2] }, "Shortest run is 2 min"},
		"a peer that fails":   {steadyCase{labelRiver, paced, false}, func(r *steadyResult) { r.Lost, r.Failure = 1, "lost" }, ""},
	} {
		t.Run(name, func(t *testing.T) {
			results := evenResults()
			tc.change(results[tc.run])
			var report strings.Builder
			wantError(t, results.writeReport(&report), tc.missed)
			if strings.Contains(report.String(), verdictMissed) != (tc.missed != "") {
				t.Errorf("the table disagrees with the error:\n%s", &report)
			}
		})
	}
}

func TestSteadyReportCommand(t *testing.T) {
	dir, results := t.TempDir(), evenResults()
	delete(results, steadyCase{labelFlux, flatOut, true})
	results[steadyCase{labelRiver, paced, false}].Minutes[3].P99 = 61_000
	results[steadyCase{labelRiver, paced, false}].Windows[3] = period{From: 180, To: 240}
	chart := filepath.Join(dir, "steady.svg")
	args := []string{"-chart", chart}
	for c, r := range results {
		path := filepath.Join(dir, c.name()+".json")
		encoded, err := json.Marshal(r)
		if err == nil {
			err = os.WriteFile(path, encoded, 0o644)
		}
		if err != nil {
			t.Fatal(err)
		}
		args = append(args, path)
	}

	var report strings.Builder
	wantError(t, steadyReportCommand(args, &report), "")
	for _, row := range []string{
		"| Paced: p99 lag of the worst minute | 20 ms | 61,000 ms | 20 ms | ≤ 250 ms | met |",
		"| Flat out, snapshot held: rate ÷ rate without |  | 1× | 1× | ≥ 0.8× | not run |",
		"| Confirmed messages | 3,000 | 4,000 | 4,000 |  |  |",
	} {
		if !strings.Contains(report.String(), row) {
			t.Errorf("no row %q in:\n%s", row, &report)
		}
	}
	svg, err := os.ReadFile(chart)
	if err != nil {
		t.Fatal(err)
	}
	var drawn struct {
		Lines []struct{} `xml:"g>path"`
	}
	if err := xml.Unmarshal(svg, &drawn); err != nil || len(drawn.Lines) != 3*len(results) {
		t.Errorf("the chart has %d lines, want three for each of %d runs; error: %v", len(drawn.Lines), len(results), err)
	}
	if text := string(svg); strings.Contains(text, "NaN") || strings.Contains(text, "Inf") {
		t.Errorf("the chart has a point that is no number:\n%s", text)
	}

	wantError(t, steadyReportCommand(nil, io.Discard), "name the JSON files")
	wantError(t, steadyReportCommand([]string{chart}, io.Discard), "is not the result of a steady run")
	wantError(t, steadyReportCommand([]string{args[2], args[2]}, io.Discard), "a second run")
}
