package main

import (
	"cmp"
	"context"
	"encoding/json"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wmsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	wm "github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"golang.org/x/sync/errgroup"
)

// tunedWatermill is Watermill's SQL Pub/Sub set for speed: its default schema,
// which keeps one offset for a consumer, large reads, quick polls and no Router.
type tunedWatermill struct {
	// read is the messages in one read, watermillBatch if unset.
	read int
}

// goChannel is Watermill's Pub/Sub in memory.
type goChannel struct{}

const (
	watermillBatch = 1000
	watermillPoll  = 5 * time.Millisecond
	watermillPool  = 64
	watermillTopic = "messages"
)

var watermillLog = watermill.NewSlogLogger(warnings)

type watermillQueue struct {
	closers
	publisher wm.Publisher
}

func (w tunedWatermill) open(ctx context.Context, url string, handlers ...handler) (_ queue, err error) {
	q := &watermillQueue{}
	defer q.closeOn(ctx, &err)
	// Each subscriber has a connection beyond the publishers', so as not to queue
	// behind them.
	pools := [2]wmsql.Beginner{}
	for i, size := range [2]int32{watermillPool, int32(max(1, len(handlers)))} {
		pool, err := openPool(ctx, url, size)
		if err != nil {
			return nil, err
		}
		q.addPool(pool)
		pools[i] = wmsql.BeginnerFromPgx(pool)
	}
	schema := wmsql.DefaultPostgreSQLSchema{SubscribeBatchSize: cmp.Or(w.read, watermillBatch)}
	if q.publisher, err = wmsql.NewPublisher(pools[0], wmsql.PublisherConfig{SchemaAdapter: schema}, watermillLog); err != nil {
		return nil, err
	}
	for i, h := range handlers {
		subscriber, err := wmsql.NewSubscriber(pools[1], wmsql.SubscriberConfig{
			ConsumerGroup:    consumerName(i),
			SchemaAdapter:    schema,
			OffsetsAdapter:   wmsql.DefaultPostgreSQLOffsetsAdapter{},
			InitializeSchema: true,
			PollInterval:     watermillPoll,
			AckDeadline:      new(time.Duration), // none, which saves a timer for each message
		}, watermillLog)
		if err != nil {
			return nil, err
		}
		if err := q.consume(ctx, subscriber, h); err != nil {
			return nil, err
		}
	}
	return q, nil
}

func (goChannel) open(ctx context.Context, _ string, handlers ...handler) (_ queue, err error) {
	pubSub := gochannel.NewGoChannel(gochannel.Config{OutputChannelBuffer: channelCapacity}, watermill.NopLogger{})
	q := &watermillQueue{publisher: pubSub}
	defer q.closeOn(ctx, &err)
	return q, q.consume(ctx, pubSub, handlers[0])
}

func (q *watermillQueue) consume(ctx context.Context, subscriber wm.Subscriber, h handler) error {
	var consumer errgroup.Group
	q.add(func(context.Context) error { return consumer.Wait() })
	q.add(func(context.Context) error { return subscriber.Close() })
	incoming, err := subscriber.Subscribe(ctx, watermillTopic)
	if err != nil {
		return err
	}
	consumer.Go(func() error {
		for envelope := range incoming {
			var m message
			if err := json.Unmarshal(envelope.Payload, &m); err != nil {
				return err
			}
			// A subscriber that is closed between handler and ack sends the message again.
			envelope.Ack()
			h(m.ID, time.Now())
		}
		return nil
	})
	return nil
}

func (q *watermillQueue) publish(ctx context.Context, msgs []message) error {
	envelopes := make([]*wm.Message, len(msgs))
	for i, m := range msgs {
		payload, err := json.Marshal(m)
		if err != nil {
			return err
		}
		envelopes[i] = wm.NewMessageWithContext(ctx, watermill.NewUUID(), payload)
	}
	return q.publisher.Publish(watermillTopic, envelopes...)
}
