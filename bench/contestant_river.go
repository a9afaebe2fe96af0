package main

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
)

// tunedRiver is River set for speed. At its defaults it fetches at most every
// 100 ms, which would make it look far slower than it can be.
type tunedRiver struct {
	// inTx publishes with InsertTx, in a transaction of the application's.
	inTx bool
	// fewNotifies makes inserts cheaper, and leaves more to the poll.
	fewNotifies bool
}

const (
	riverWorkers = 2000
	riverPoll    = 20 * time.Millisecond
	riverPool    = 32
)

type riverJob message

func (riverJob) Kind() string { return "message" }

type riverQueue struct {
	tunedRiver
	closers
	// inserter has the application's pool, so that the workers' client never queues
	// behind publishers for a connection.
	inserter *river.Client[pgx.Tx]
	app      *pgxpool.Pool
}

func (r tunedRiver) open(ctx context.Context, url string, handlers ...handler) (_ queue, err error) {
	q := &riverQueue{tunedRiver: r}
	defer q.closeOn(ctx, &err)
	pool, err := openPool(ctx, url, riverPool)
	if err != nil {
		return nil, err
	}
	q.addPool(pool)
	if q.app, err = openPool(ctx, url, transactionPool); err != nil {
		return nil, err
	}
	q.addPool(q.app)

	driver := riverpgxv5.New(pool)
	migrator, err := rivermigrate.New(driver, &rivermigrate.Config{Logger: warnings})
	if err != nil {
		return nil, err
	}
	if _, err := migrator.Migrate(ctx, rivermigrate.DirectionUp, nil); err != nil {
		return nil, err
	}
	// A client's cooldown also limits how often an insert sends a NOTIFY.
	inserting := &river.Config{Logger: warnings, FetchCooldown: river.FetchCooldownMin}
	if r.fewNotifies {
		inserting.FetchCooldown = river.FetchCooldownDefault
	}
	if q.inserter, err = river.NewClient(riverpgxv5.New(q.app), inserting); err != nil || len(handlers) == 0 {
		return q, err
	}
	workers, err := river.NewClient(driver, riverConfig(handlers[0]))
	if err != nil {
		return nil, err
	}
	q.add(workers.Stop)
	return q, workers.Start(ctx)
}

func riverConfig(h handler) *river.Config {
	config := &river.Config{Logger: warnings, FetchCooldown: river.FetchCooldownMin, FetchPollInterval: riverPoll}
	config.Queues = map[string]river.QueueConfig{river.QueueDefault: {
		MaxWorkers: riverWorkers, FetchCooldown: river.FetchCooldownMin, FetchPollInterval: riverPoll,
	}}
	config.Workers = river.NewWorkers()
	river.AddWorker(config.Workers, river.WorkFunc(func(_ context.Context, job *river.Job[riverJob]) error {
		h(job.Args.ID, time.Now())
		return nil
	}))
	return config
}

func (q *riverQueue) publish(ctx context.Context, msgs []message) error {
	switch {
	case len(msgs) > 1:
		jobs := make([]river.InsertManyParams, len(msgs))
		for i, m := range msgs {
			jobs[i].Args = riverJob(m)
		}
		_, err := q.inserter.InsertManyFast(ctx, jobs)
		return err
	case q.inTx:
		return pgx.BeginFunc(ctx, q.app, func(tx pgx.Tx) error {
			_, err := q.inserter.InsertTx(ctx, tx, riverJob(msgs[0]), nil)
			return err
		})
	default:
		_, err := q.inserter.Insert(ctx, riverJob(msgs[0]), nil)
		return err
	}
}
