package main

import (
	"strings"
	"testing"
)

func TestStatistics(t *testing.T) {
	tens := []float64{100, 10, 90, 20, 80, 30, 70, 40, 60, 50}
	for name, tc := range map[string][2]float64{
		"median of three":  {median([]float64{9, 1, 4}), 4},
		"median of ten":    {median(tens), 55},
		"p90":              {percentile(tens, 90), 90},
		"p91":              {percentile(tens, 91), 100},
		"p0":               {percentile(tens, 0), 10},
		"spread":           {spread([]float64{90, 130, 100}), 20},
		"one process idle": {imbalance([]float64{60, 60, 0}), 100},
		"one process busy": {imbalance([]float64{120, 90, 90}), 20},
	} {
		if tc[0] != tc[1] {
			t.Errorf("%s: got %v, want %v", name, tc[0], tc[1])
		}
	}
}

func TestNumber(t *testing.T) {
	for v, want := range map[float64]string{0: "0", 0.33333: "0.333", 12.04: "12", 999.7: "1,000", 1234567: "1,230,000", -123456: "-123,000"} {
		if got := number(v); got != want {
			t.Errorf("number(%v) = %q, want %q", v, got, want)
		}
	}
}

func TestReport(t *testing.T) {
	o := outcome{
		workload: workload{
			metrics:  []metric{rate},
			entrants: []entrant{{label: "a"}, {label: "b"}, {label: "c"}},
			goals: []goal{
				ratio(rate, "a", "b").atLeast(4), ratio(rate, "a", "b").atLeast(5), ratio(rate, "a", "c").atLeast(1),
				excess(rate, "a", "b").atMost(1000), level(rate, "b").atMost(500),
			},
		},
		trials: map[string][]figures{"a": {{rate: 1800}, {rate: 2600}, {rate: 2000}}, "b": {{rate: 500}}},
	}
	var report strings.Builder
	writeOutcome(&report, o)
	for _, row := range []string{
		"| a | 2,000 ±20% |",
		"| b | 500 |",
		"| c | failed |",
		"| a ÷ b (msg/s) | 4× | ≥ 4× | met |",
		"| a ÷ b (msg/s) | 4× | ≥ 5× | **missed** |",
		"| a ÷ c (msg/s) |  | ≥ 1× | not run |",
		"| a − b (msg/s) | 1,500 | ≤ 1,000 | **missed** |",
		"| b (msg/s) | 500 | ≤ 500 | met |",
	} {
		if !strings.Contains(report.String(), row) {
			t.Errorf("no row %q in:\n%s", row, &report)
		}
	}
}
