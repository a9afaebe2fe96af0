package main

import (
	"math"
	"slices"
)

// median is NaN for no values, as is everything computed from it.
func median(values []float64) float64 {
	if len(values) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// percentile is the least value that p percent of the values do not exceed.
func percentile(values []float64, p float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return sorted[max(0, int(math.Ceil(p*float64(len(sorted))/100))-1)]
}

// spread is half the range, as a percentage of the median.
func spread(values []float64) float64 {
	return 100 * (slices.Max(values) - slices.Min(values)) / 2 / math.Abs(median(values))
}

// imbalance is how far the least even share lies from the mean, in percent.
func imbalance(shares []float64) float64 {
	var sum float64
	for _, share := range shares {
		sum += share
	}
	mean := sum / float64(len(shares))
	return 100 * max(slices.Max(shares)-mean, mean-slices.Min(shares)) / mean
}
