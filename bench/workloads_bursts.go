package main

import (
	"context"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux"
)

// burstWorkloads are the tables of the original .NET library.
func burstWorkloads() []workload {
	const suffix = ", from 64 publishers (mixed: one consumer of each kind)"
	sizes := workload{name: "bursts", title: "Bursts by size" + suffix, metrics: []metric{elapsed, rate}}
	widths := workload{name: "parallelism", title: "Bursts of 5,000 by parallelism" + suffix, metrics: []metric{elapsed, rate}}
	for _, kind := range []entrant{
		{label: "at most once", ground: inMemory},
		{label: "at least once", ground: onPostgres},
		{label: "mixed", ground: onPostgres, consumers: 2},
	} {
		variant := func(detail string, n int, options ...msgflux.Option) entrant {
			e := kind
			e.label += ", " + detail
			e.measure = bursts(n).on(flux{mixed: true, options: options})
			return e
		}
		for _, n := range []int{100, 1000, 5000} {
			sizes.entrants = append(sizes.entrants, variant(number(float64(n)), n))
		}
		for _, width := range []int{1, 2, 4, 24} {
			widths.entrants = append(widths.entrants, variant(fmt.Sprint("parallelism ", width), 5000, msgflux.WithMaxParallelism(width)))
		}
	}
	return []workload{sizes, widths}
}

// bursts reports the median of several bursts, since one is over in milliseconds.
// The first is the warm-up.
func bursts(size int) drive {
	return func(ctx context.Context, t *trial, publish publishFunc) (figures, error) {
		n := t.scaled(size)
		var times []float64
		for end := time.Now().Add(t.span() / 6); len(times) < 2 || time.Now().Before(end); {
			took, err := crowd.timeWave(ctx, t, publish, n)
			if err != nil {
				return nil, err
			}
			times = append(times, milliseconds(took))
		}
		usual := median(times[1:])
		return figures{elapsed: usual, rate: 1000 * float64(n) / usual}, nil
	}
}
