package main

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/store"
)

const troubled = "troubled"

func adminWorkload() workload {
	w := workload{
		name: "admin", title: "An operator's reads, without a pause, with 1,000,000 waiting and 100,000 dead",
		metrics: []metric{slowestRead, p50Unread, p50},
		entrants: []entrant{
			{label: "PostgreSQL", ground: onPostgres, measure: underInspection},
			{label: "SQLite", ground: onSQLite, measure: underInspection},
		},
	}
	for _, e := range w.entrants {
		w.goals = append(w.goals, level(slowestRead, e.label).atMost(1000))
	}
	return w
}

// underInspection measures a healthy consumer's idle latency before and while an
// operator looks into a troubled one.
func underInspection(ctx context.Context, t *trial) (figures, error) {
	q, err := t.openFlux(ctx, flux{
		options: []msgflux.Option{msgflux.WithLogger(slog.New(slog.DiscardHandler))},
		prepare: func(bus *msgflux.Bus) error {
			return msgflux.Register(bus, troubled, msgflux.AtLeastOnce, func(context.Context, sideMessage) error {
				return msgflux.Permanent(errors.New("fails on purpose"))
			})
		},
	}, t.tally.handlers()...)
	if err != nil {
		return nil, err
	}
	client, err := admin.New(q.store)
	if err != nil {
		return nil, err
	}
	if err := makeTrouble(ctx, q, client, t.scaled(100_000), t.scaled(1_000_000)); err != nil {
		return nil, err
	}
	before, err := idleLatency(ctx, t, q.publish)
	if err != nil {
		return nil, err
	}

	var longest time.Duration
	var measured atomic.Bool
	var operator errgroup.Group
	operator.Go(func() error {
		for more := true; more; more = !measured.Load() {
			for _, read := range reads(ctx, client) {
				start := time.Now()
				if err := read(); err != nil {
					return err
				}
				longest = max(longest, time.Since(start))
			}
		}
		return nil
	})
	during, err := idleLatency(ctx, t, q.publish)
	measured.Store(true)
	err = errors.Join(err, operator.Wait())
	return figures{slowestRead: milliseconds(longest), p50Unread: before[p50], p50: during[p50]}, err
}

// makeTrouble gives the troubled consumer dead letters, then pauses it and gives
// it a backlog. All of them have one key, which is the worst case for a search.
func makeTrouble(ctx context.Context, q *fluxQueue, client *admin.Client, dead, waiting int) error {
	publish := q.publishSide(msgflux.WithKey(troubled))
	if err := bulk.send(ctx, publish, firstID, dead); err != nil {
		return err
	}
	for {
		consumers, err := client.Consumers(ctx)
		if err != nil {
			return err
		}
		if slices.ContainsFunc(consumers, func(c store.ConsumerStatus) bool { return c.Dead == int64(dead) }) {
			break
		}
		time.Sleep(100 * time.Millisecond)
	}
	if err := client.Pause(ctx, troubled); err != nil {
		return err
	}
	return bulk.send(ctx, publish, firstID, waiting)
}

// reads is what the dashboard's pages ask.
func reads(ctx context.Context, c *admin.Client) []func() error {
	filter := admin.DeadFilter{Consumer: troubled, ErrorContains: "purpose"}
	return []func() error{
		func() (err error) { _, err = c.Consumers(ctx); return err },
		func() (err error) { _, _, err = c.DeadGroups(ctx, admin.DeadFilter{}, 0); return err },
		func() (err error) { _, _, err = c.DeadLetters(ctx, filter, admin.Page{}); return err },
		func() (err error) { _, _, err = c.CountDead(ctx, filter); return err },
		func() (err error) { _, _, err = c.Find(ctx, admin.Query{Key: troubled}); return err },
		func() (err error) { _, _, err = c.Schedules(ctx, "", admin.Page{}); return err },
	}
}
