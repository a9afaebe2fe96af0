package main

import (
	"context"
	"encoding/json"
	"time"

	"golang.org/x/sync/errgroup"
)

// channelCapacity is MsgFlux's default, and is given to its peers in memory.
const channelCapacity = 1000

// bareChannel is the least that can carry JSON between two goroutines.
type bareChannel struct{}

type channelQueue struct {
	payloads chan []byte
	consumer errgroup.Group
}

func (bareChannel) open(_ context.Context, _ string, handlers ...handler) (queue, error) {
	q := &channelQueue{payloads: make(chan []byte, channelCapacity)}
	q.consumer.Go(func() (failure error) {
		for payload := range q.payloads {
			var m message
			if err := json.Unmarshal(payload, &m); err != nil {
				failure = err // and go on, or the publisher would wait for ever
				continue
			}
			handlers[0](m.ID, time.Now())
		}
		return failure
	})
	return q, nil
}

func (q *channelQueue) publish(_ context.Context, msgs []message) error {
	for _, m := range msgs {
		payload, err := json.Marshal(m)
		if err != nil {
			return err
		}
		q.payloads <- payload
	}
	return nil
}

func (q *channelQueue) close(context.Context) error {
	close(q.payloads)
	return q.consumer.Wait()
}
