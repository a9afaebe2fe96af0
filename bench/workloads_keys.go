package main

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux"
)

// unharmed is the share of a rate that must be left for it to count as the same.
const unharmed = 0.9

// keyWorkloads shows what keys cost those who use them, and those who do not.
func keyWorkloads() []workload {
	ordered := flux{keys: 1000, consumerOptions: []msgflux.ConsumerOption{msgflux.Ordered()}}
	endToEnd := crowd.endToEnd()
	return []workload{
		{
			name: "keys", title: "1,000 live keys, 64 publishers, end to end", metrics: []metric{rate},
			entrants: []entrant{
				{label: "unordered", ground: onPostgres, measure: endToEnd.on(flux{keys: 1000})},
				{label: "Ordered", ground: onPostgres, measure: endToEnd.on(ordered)},
			},
			goals: []goal{ratio(rate, "Ordered", "unordered").atLeast(1.0 / 3)},
		},
		{
			name: "keys-blocked", title: "1,000 Ordered keys beside one with 100,000 messages behind a dead letter", metrics: []metric{rate},
			entrants: []entrant{
				{label: "alone", ground: onPostgres, measure: endToEnd.on(ordered)},
				{label: "beside the blocked key", ground: onPostgres, measure: besideBlockedKey(ordered)},
			},
			goals: []goal{ratio(rate, "beside the blocked key", "alone").atLeast(unharmed)},
		},
		{
			name: "keys-unused", title: "A plain consumer beside idle Ordered, LatestOnly and rate-limited ones and an Every", metrics: []metric{rate},
			entrants: []entrant{
				{label: "alone", ground: onPostgres, measure: endToEnd.on(flux{})},
				{label: "beside them", ground: onPostgres, measure: endToEnd.on(flux{prepare: addIdleFeatures})},
			},
			goals: []goal{ratio(rate, "beside them", "alone").atLeast(unharmed)},
		},
	}
}

// besideBlockedKey gives the measured consumer a second type, all under one key,
// whose first message becomes a dead letter.
func besideBlockedKey(f flux) measure {
	return func(ctx context.Context, t *trial) (figures, error) {
		var calls atomic.Int64
		failed := make(chan struct{})
		f := f
		f.prepare = func(bus *msgflux.Bus) error {
			return msgflux.Register(bus, consumerName(0), msgflux.AtLeastOnce, func(context.Context, sideMessage) error {
				if calls.Add(1) == 1 {
					close(failed)
				}
				return msgflux.Permanent(errors.New("fails on purpose, to block its key"))
			})
		}
		q, err := t.openFlux(ctx, f, t.tally.handlers()...)
		if err != nil {
			return nil, err
		}
		if err := batches.send(ctx, q.publishSide(msgflux.WithKey("blocked")), firstID, 1+t.scaled(100_000)); err != nil {
			return nil, err
		}
		select {
		case <-failed:
		case <-time.After(patience):
			return nil, errors.New("the blocked key's first message never ran")
		}
		result, err := crowd.endToEnd()(ctx, t, q.publish)
		if n := calls.Load(); n > 1 {
			return nil, fmt.Errorf("%d messages ran from behind a dead letter", n-1)
		}
		return result, err
	}
}

func addIdleFeatures(bus *msgflux.Bus) error {
	ignore := func(context.Context, sideMessage) error { return nil }
	return errors.Join(
		msgflux.Register(bus, "ordered", msgflux.AtLeastOnce, ignore, msgflux.Ordered()),
		msgflux.Register(bus, "latest", msgflux.AtLeastOnce, ignore, msgflux.LatestOnly()),
		msgflux.Register(bus, "limited", msgflux.AtLeastOnce, ignore, msgflux.WithRateLimit(10, 1)),
		msgflux.Every(bus, "nightly", "@daily", func(time.Time) sideMessage { return sideMessage{} }),
	)
}
