package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/msgflux-go/msgflux"
)

// featureWorkloads shows what each feature costs.
func featureWorkloads() []workload {
	plain := crowd.endToEnd().on(flux{})
	return []workload{
		{
			name: "fan-out", title: "Three durable consumers against one, 64 publishers, until all have each message", metrics: []metric{rate},
			entrants: []entrant{
				{label: "one", ground: onPostgres, measure: plain},
				{label: "three", consumers: 3, ground: onPostgres, measure: plain},
			},
			goals: []goal{ratio(rate, "three", "one").atLeast(0.6)},
		},
		{
			name: "tracing", title: "Every span sampled by the OpenTelemetry SDK, and exported to nowhere", metrics: []metric{rate, allocations},
			entrants: []entrant{
				{label: "durable", ground: onPostgres, measure: plain},
				{label: "durable, traced", ground: onPostgres, measure: traced(crowd)},
				{label: "in memory", ground: inMemory, measure: single.endToEnd().on(flux{})},
				{label: "in memory, traced", ground: inMemory, measure: traced(single)},
			},
			goals: []goal{ratio(rate, "durable, traced", "durable"), ratio(rate, "in memory, traced", "in memory")},
		},
		{
			name: "scheduled", title: "64 publishers, and a schedule that is due, while 1,000,000 schedules wait", metrics: []metric{rate, p50},
			entrants: []entrant{
				{label: "none waiting", ground: onPostgres, measure: besideSchedules(0)},
				{label: "1,000,000 waiting", ground: onPostgres, measure: besideSchedules(1_000_000)},
			},
			goals: []goal{ratio(rate, "1,000,000 waiting", "none waiting"), ratio(p50, "1,000,000 waiting", "none waiting")},
		},
		adminWorkload(),
		sqliteWorkload(),
		transactionLatency(),
		{
			name: "tx-64", title: "64 concurrent transactions, end to end", metrics: []metric{rate},
			entrants: []entrant{
				{label: labelFlux, ground: onPostgres, measure: crowd.endToEnd().on(flux{inTx: true})},
				{label: labelRiver, peer: true, ground: onPostgres, measure: crowd.endToEnd().on(tunedRiver{inTx: true})},
			},
			goals: []goal{ratio(rate, labelFlux, labelRiver).atLeast(1)},
		},
	}
}

func sqliteWorkload() workload {
	const one, many = "1 publisher", "64 publishers"
	gain := ratio(rate, many, one)
	either := goal{what: many + " ÷ the lower of 25,000/s and 20 × " + one, unit: "×", value: func(o outcome) float64 {
		return o.median(many, rate) / min(25_000, 20*o.median(one, rate))
	}}
	return workload{
		name: "sqlite", title: "SQLite, end to end", metrics: []metric{rate},
		entrants: []entrant{
			{label: one, ground: onSQLite, measure: single.endToEnd().on(flux{})},
			{label: many, ground: onSQLite, measure: crowd.endToEnd().on(flux{})},
		},
		goals: []goal{gain, either.atLeast(1)},
	}
}

func transactionLatency() workload {
	here, there := idleLatency.on(flux{inTx: true}), idleLatency.on(elsewhere{flux{inTx: true}, labelFlux})
	w := workload{
		name: "tx-latency", title: "From a transaction to its handler, with BEGIN, publish and COMMIT included", metrics: []metric{p50, p90},
		entrants: []entrant{
			{label: "PostgreSQL, this process", ground: onPostgres, measure: here},
			{label: "PostgreSQL, another process", ground: onPostgres, measure: there},
			{label: "SQLite, this process", ground: onSQLite, measure: here},
			{label: "SQLite, another process", ground: onSQLite, measure: there},
		},
	}
	for _, e := range w.entrants {
		w.goals = append(w.goals, level(p50, e.label).atMost(25))
	}
	return w
}

func traced(l load) measure {
	return func(ctx context.Context, t *trial) (figures, error) {
		provider := sdktrace.NewTracerProvider(sdktrace.WithBatcher(tracetest.NewNoopExporter()))
		t.running.add(provider.Shutdown)
		return l.endToEnd().on(flux{options: []msgflux.Option{msgflux.WithTracerProvider(provider)}})(ctx, t)
	}
}

// copySchedule multiplies the one schedule that is stored, since a million calls
// of Schedule would take minutes. It is all that this program knows of pgstore's tables.
const copySchedule = `
	INSERT INTO msgflux.messages
	SELECT copy.*
	FROM msgflux.messages AS original, generate_series(1, $1::int) AS n,
	     jsonb_populate_record(original, jsonb_build_object(
	         'id', original.id || '-' || n, 'at', original.at + n * interval '1 second')) AS copy`

// storeSchedules stores n schedules for next year. The tally does not know their
// message, so one that is delivered early fails the trial.
func storeSchedules(ctx context.Context, url string, bus *msgflux.Bus, n int) error {
	id, err := bus.Schedule(ctx, newMessage(0, usualSize), time.Now().AddDate(1, 0, 0))
	if err != nil {
		return err
	}
	conn, err := pgx.Connect(ctx, url)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	if _, err := conn.Exec(ctx, copySchedule, n); err != nil {
		return err
	}
	if known, err := bus.CancelScheduled(ctx, fmt.Sprint(id, "-", n)); !known {
		return errors.Join(errors.New("the store does not take the copies for schedules"), err)
	}
	// Or the server would write them out during the measurement.
	_, err = conn.Exec(ctx, "CHECKPOINT")
	return err
}

func besideSchedules(waiting int) measure {
	return func(ctx context.Context, t *trial) (figures, error) {
		q, err := t.openFlux(ctx, flux{}, t.tally.handlers()...)
		if err != nil {
			return nil, err
		}
		if waiting > 0 {
			if err := storeSchedules(ctx, t.target, q.bus, t.scaled(waiting)); err != nil {
				return nil, err
			}
		}
		flow, err := crowd.endToEnd()(ctx, t, q.publish)
		if err != nil {
			return nil, err
		}
		due, err := idleLatency(ctx, t, func(ctx context.Context, msgs []message) error {
			_, err := q.bus.Schedule(ctx, msgs[0], time.Now())
			return err
		})
		return figures{rate: flow[rate], p50: due[p50]}, err
	}
}
