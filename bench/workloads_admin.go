package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/dashboard"
)

const (
	// troubled is the name of the consumer in trouble, and the key of all its messages.
	troubled = "troubled"
	// oldestID is the id of its first dead letter, and newestID that of its last waiting message.
	oldestID, newestID = "oldest", "newest"
	// Only its last dead letter has rareError. All others have one of a few common causes.
	rareError, commonError = "the card was declined", "the partner answered"
)

// troubleMessage is a message of the troubled consumer's. Its tenants alternate.
type troubleMessage message

func (troubleMessage) MessageType() string     { return troubled }
func (troubleMessage) MessageKey() string      { return troubled }
func (m troubleMessage) MessageTenant() string { return strconv.FormatInt(m.ID%10_000, 10) }

func adminWorkload() workload {
	w := workload{
		name: "admin", title: "An operator's reads and pages, without a pause, with 1,000,000 waiting and 1,000,000 dead",
		metrics: []metric{slowestRead, slowestPage, p50Unread, p50},
		entrants: []entrant{
			{label: "PostgreSQL", ground: onPostgres, measure: underInspection},
			{label: "SQLite", ground: onSQLite, measure: underInspection},
		},
	}
	for _, l := range new(operator).looks() {
		w.details = append(w.details, l.metric())
	}
	for _, e := range w.entrants {
		w.goals = append(w.goals, worst(slowestRead, e.label).atMost(1000), worst(slowestPage, e.label).atMost(1000))
	}
	return w
}

// underInspection measures a healthy consumer's idle latency before and while an
// operator looks into a troubled one. Each look counts with its slowest time.
func underInspection(ctx context.Context, t *trial) (figures, error) {
	dead := t.scaled(1_000_000)
	var deaths atomic.Int64
	q, err := t.openFlux(ctx, flux{
		options: []msgflux.Option{msgflux.WithLogger(slog.New(slog.DiscardHandler))},
		prepare: func(bus *msgflux.Bus) error {
			return msgflux.Register(bus, troubled, msgflux.AtLeastOnce, func(_ context.Context, m troubleMessage) error {
				deaths.Add(1)
				if m.ID == firstID+int64(dead)-1 {
					return msgflux.Permanent(errors.New(rareError))
				}
				return msgflux.Permanent(fmt.Errorf("order %d: %s HTTP %d", m.ID, commonError, 500+m.ID%4))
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
	if err := makeTrouble(ctx, q.bus, client, dead, t.scaled(1_000_000), &deaths); err != nil {
		return nil, err
	}
	before, err := idleLatency(ctx, t, q.publish)
	if err != nil {
		return nil, err
	}

	result := figures{p50Unread: before[p50]}
	var measured atomic.Bool
	var looking errgroup.Group
	looking.Go(func() error {
		o := &operator{client: client, pages: dashboard.New(client, dashboard.WithActions())}
		for more := true; more; more = !measured.Load() {
			for _, l := range o.looks() {
				start := time.Now()
				if err := l.take(ctx); err != nil {
					return fmt.Errorf("%s: %w", l.name, err)
				}
				took := milliseconds(time.Since(start))
				result[l.metric()], result[l.kind] = max(result[l.metric()], took), max(result[l.kind], took)
			}
		}
		return nil
	})
	during, err := idleLatency(ctx, t, q.publish)
	measured.Store(true)
	err = errors.Join(err, looking.Wait())
	result[p50] = during[p50]
	return result, err
}

// makeTrouble gives the troubled consumer dead letters, then pauses it and gives it a backlog
// and a schedule. All of them have one key, which is the worst case for a search.
func makeTrouble(ctx context.Context, bus *msgflux.Bus, client *admin.Client, dead, waiting int, deaths *atomic.Int64) error {
	publish := func(ctx context.Context, msgs []message) error {
		trouble := make([]troubleMessage, len(msgs))
		for i, m := range msgs {
			trouble[i] = troubleMessage(m)
		}
		return msgflux.PublishBatch(ctx, bus, trouble)
	}
	one := troubleMessage(newMessage(firstID, usualSize))
	if err := bus.Publish(ctx, one, msgflux.WithID(oldestID)); err != nil {
		return err
	}
	if err := bulk.send(ctx, publish, firstID+1, dead-1); err != nil {
		return err
	}
	if err := awaitCount(ctx, "died", dead, func() int { return int(deaths.Load()) }); err != nil {
		return err
	}
	// The store's counts are costly, so it is asked only now.
	for {
		c, err := client.Consumer(ctx, troubled)
		if err != nil {
			return err
		}
		if c.Dead == int64(dead) {
			break
		}
		time.Sleep(100 * time.Millisecond)
	}
	if err := client.Pause(ctx, troubled); err != nil {
		return err
	}
	if err := bulk.send(ctx, publish, firstID, waiting-1); err != nil {
		return err
	}
	if err := bus.Publish(ctx, one, msgflux.WithID(newestID)); err != nil {
		return err
	}
	_, err := bus.Schedule(ctx, one, time.Now().AddDate(1, 0, 0))
	return err
}
