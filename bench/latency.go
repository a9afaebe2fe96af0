package main

import (
	"context"
	"math/rand/v2"
	"time"

	"golang.org/x/sync/errgroup"
)

// idleLatency publishes one message at a time to a consumer with nothing to do,
// and measures from the call to the handler.
var idleLatency drive = func(ctx context.Context, t *trial, publish publishFunc) (figures, error) {
	const warmUps, leastSamples = 3, 3
	var samples []float64
	for end := time.Now().Add(t.span()); len(samples) < warmUps+leastSamples || time.Now().Before(end); {
		// An uneven pause keeps the publishes out of step with any polling.
		time.Sleep(5*time.Millisecond + rand.N(20*time.Millisecond))
		took, err := single.timeWave(ctx, t, publish, 1)
		if err != nil {
			return nil, err
		}
		samples = append(samples, milliseconds(took))
	}
	return percentiles(samples[warmUps:]), nil
}

// openLoop publishes at a fixed rate whatever becomes of earlier messages. Each is
// timed from when it was due, so a stall counts against all that it held up, and
// so does the lateness of Go's timers, which is up to a millisecond.
func openLoop(perSecond int) drive {
	return func(ctx context.Context, t *trial, publish publishFunc) (figures, error) {
		if _, err := crowd.timeWave(ctx, t, publish, t.scaled(500)); err != nil {
			return nil, err
		}
		w := t.tally.expect(t.scaled(int(float64(perSecond) * fullSpan.Seconds())))
		due, err := sendAtRate(ctx, publish, w, perSecond)
		if err != nil {
			return nil, err
		}
		samples := make([]float64, w.size)
		for i := range samples {
			samples[i] = milliseconds(w.at(i).Sub(due(i)))
		}
		return percentiles(samples), nil
	}
}

// sendAtRate publishes a wave at a fixed rate and waits until it is handled. due tells when
// the i-th message was to be published.
func sendAtRate(ctx context.Context, publish publishFunc, w *wave, perSecond int) (due func(i int) time.Time, err error) {
	start := time.Now()
	due = func(i int) time.Time { return start.Add(time.Duration(i) * time.Second / time.Duration(perSecond)) }
	var publishers errgroup.Group
	for i := range w.size {
		time.Sleep(time.Until(due(i)))
		publishers.Go(func() error { return publish(ctx, []message{newMessage(w.first+int64(i), usualSize)}) })
	}
	if err := publishers.Wait(); err != nil {
		return nil, err
	}
	return due, w.wait(ctx)
}

func percentiles(samples []float64) figures {
	return figures{p50: median(samples), p90: percentile(samples, 90), p99: percentile(samples, 99), slowest: percentile(samples, 100)}
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
