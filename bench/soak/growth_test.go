package main

import (
	"io"
	"strings"
	"testing"
)

func TestTrends(t *testing.T) {
	for _, tc := range []struct {
		name   string
		change func(round int, s *sample)
		want   string
	}{
		{"flat", func(int, *sample) {}, ""},
		{"a cold start", func(round int, s *sample) { s.diskMB *= float64(min(round, 1)) }, ""},
		{"one spike", func(round int, s *sample) { s.goroutines += float64(round / 29 * 500) }, ""},
		{"heap", func(round int, s *sample) { s.heapMB += 0.15 * float64(round) }, "heap"},
		{"goroutines", func(round int, s *sample) { s.goroutines += float64(round) }, "goroutines"},
		{"no purge", func(round int, s *sample) { s.rows += 6000 * float64(round) }, "rows"},
		{"bloat", func(round int, s *sample) { s.diskMB += 2 * float64(round) }, "disk"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			samples := make([]sample, 30)
			for round := range samples {
				samples[round] = sample{heapMB: 4, goroutines: 80, rows: 2000, diskMB: 10}
				tc.change(round, &samples[round])
			}
			err := checkTrends(io.Discard, samples)
			if (err == nil) != (tc.want == "") || err != nil && !strings.Contains(err.Error(), tc.want) {
				t.Errorf("got %v, want an error about %q", err, tc.want)
			}
		})
	}
}
