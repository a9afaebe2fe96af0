package main

import (
	"context"
	"encoding/json"
	"errors"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
)

// insertOnly is the limit for a queue with a row for each message: it stores the
// JSON by group commit and delivers nothing. A committed message counts as handled.
type insertOnly struct{}

const (
	createInsertOnly = `CREATE TABLE messages (id bigint PRIMARY KEY, payload bytea NOT NULL)`
	insertMessages   = `INSERT INTO messages SELECT * FROM unnest($1::bigint[], $2::bytea[])`
)

type insertQueue struct {
	conn    *pgx.Conn
	handle  handler
	pending chan insertion
	flusher sync.WaitGroup
}

type insertion struct {
	ids       []int64
	payloads  [][]byte
	committed chan error
}

func (insertOnly) open(ctx context.Context, url string, handlers ...handler) (queue, error) {
	conn, err := pgx.Connect(ctx, url)
	if err != nil {
		return nil, err
	}
	if _, err := conn.Exec(ctx, createInsertOnly); err != nil {
		return nil, errors.Join(err, conn.Close(ctx))
	}
	q := &insertQueue{conn: conn, handle: handlers[0], pending: make(chan insertion, channelCapacity)}
	q.flusher.Go(func() { q.flush(ctx) })
	return q, nil
}

// flush commits together whatever arrived during the commit before.
func (q *insertQueue) flush(ctx context.Context) {
	for first := range q.pending {
		group := []insertion{first}
		for range len(q.pending) {
			group = append(group, <-q.pending)
		}
		var all insertion
		for _, one := range group {
			all.ids, all.payloads = append(all.ids, one.ids...), append(all.payloads, one.payloads...)
		}
		_, err := q.conn.Exec(ctx, insertMessages, all.ids, all.payloads)
		for _, one := range group {
			one.committed <- err
		}
	}
}

func (q *insertQueue) publish(_ context.Context, msgs []message) error {
	one := insertion{committed: make(chan error, 1)}
	for _, m := range msgs {
		payload, err := json.Marshal(m)
		if err != nil {
			return err
		}
		one.ids, one.payloads = append(one.ids, m.ID), append(one.payloads, payload)
	}
	q.pending <- one
	if err := <-one.committed; err != nil {
		return err
	}
	now := time.Now()
	for _, id := range one.ids {
		q.handle(id, now)
	}
	return nil
}

func (q *insertQueue) close(ctx context.Context) error {
	close(q.pending)
	q.flusher.Wait()
	return q.conn.Close(ctx)
}
