package main

import (
	"runtime"
	"runtime/metrics"
	"time"
)

// liveHeap is the megabytes that the last collection found in use.
func liveHeap() float64 {
	sample := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(sample)
	return float64(sample[0].Value.Uint64()) / 1e6
}

// settledHeap is the megabytes in use now.
func settledHeap() float64 {
	runtime.GC()
	runtime.GC() // a sync.Pool is emptied in two steps
	return liveHeap()
}

// watchHeap follows the live heap until peak is called, which returns the most
// that it rose above its present size.
func watchHeap() (peak func() float64) {
	base := settledHeap()
	result := make(chan float64)
	go func() {
		tick := time.NewTicker(10 * time.Millisecond)
		defer tick.Stop()
		for highest := base; ; {
			select {
			case <-tick.C:
				highest = max(highest, liveHeap())
			case result <- highest - base:
				return
			}
		}
	}()
	return func() float64 { return <-result }
}
