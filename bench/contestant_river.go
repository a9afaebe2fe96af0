package main

import (
	"cmp"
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
	// consumers is how many get each message, 1 if unset. A job goes to one worker,
	// so each consumer has a queue, and a publish inserts a job into every queue.
	consumers int
	// retention is how long a completed job is kept, River's default if unset.
	retention time.Duration
	// insertPool is the size of the application's pool, transactionPool if unset.
	insertPool int32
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
	if q.app, err = openPool(ctx, url, cmp.Or(r.insertPool, transactionPool)); err != nil {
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
	workers, err := river.NewClient(driver, r.workerConfig(handlers))
	if err != nil {
		return nil, err
	}
	q.add(workers.Stop)
	return q, workers.Start(ctx)
}

// riverQueueName is the queue of the i-th consumer.
func riverQueueName(i int) string {
	if i == 0 {
		return river.QueueDefault
	}
	return consumerName(i)
}

func (r tunedRiver) workerConfig(handlers []handler) *river.Config {
	config := &river.Config{Logger: warnings, FetchCooldown: river.FetchCooldownMin, FetchPollInterval: riverPoll}
	config.CompletedJobRetentionPeriod = r.retention
	config.Queues = map[string]river.QueueConfig{}
	byQueue := map[string]handler{}
	for i, h := range handlers {
		byQueue[riverQueueName(i)] = h
		config.Queues[riverQueueName(i)] = river.QueueConfig{
			MaxWorkers: riverWorkers, FetchCooldown: river.FetchCooldownMin, FetchPollInterval: riverPoll,
		}
	}
	config.Workers = river.NewWorkers()
	river.AddWorker(config.Workers, river.WorkFunc(func(_ context.Context, job *river.Job[riverJob]) error {
		byQueue[job.Queue](job.Args.ID, time.Now())
		return nil
	}))
	return config
}

func (q *riverQueue) publish(ctx context.Context, msgs []message) error {
	switch {
	case len(msgs) > 1:
		_, err := q.inserter.InsertManyFast(ctx, q.jobs(msgs))
		return err
	case q.consumers > 1:
		_, err := q.inserter.InsertMany(ctx, q.jobs(msgs))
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

// jobs makes one job for each message and consumer.
func (r tunedRiver) jobs(msgs []message) []river.InsertManyParams {
	consumers := max(1, r.consumers)
	jobs := make([]river.InsertManyParams, 0, consumers*len(msgs))
	for i := range consumers {
		options := &river.InsertOpts{Queue: riverQueueName(i)}
		for _, m := range msgs {
			jobs = append(jobs, river.InsertManyParams{Args: riverJob(m), InsertOpts: options})
		}
	}
	return jobs
}
