package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
)

// These are the peers tuned for one workload's rate, at the cost of latency or memory.
const (
	labelFewNotifies = "River with few NOTIFYs"
	labelLongReads   = "Watermill with reads of 10,000"
)

// peerWorkloads sets MsgFlux beside other libraries.
func peerWorkloads() []workload {
	return []workload{
		publishing("pub-64", "64 publishers", crowd, 12, 3),
		publishing("pub-512", "512 publishers", load{publishers: 512}, 20, 5),
		publishing("pub-1", "1 publisher", single, 2.5, 0.9),
		publishing("batch", "Batches of 1,000", batches, 5, 1.7),
		{
			name: "drain", title: "Draining a backlog of 100,000", headline: "Draining 100,000", metrics: []metric{rate},
			entrants: append(rivals(onPostgres, func(c contestant) measure { return drain(c, 100_000, 0) }),
				entrant{label: labelLongReads, peer: true, ground: onPostgres, measure: drain(tunedWatermill{read: 10_000}, 100_000, 0)}),
			goals: []goal{
				ratio(rate, labelFlux, labelRiver).atLeast(4),
				ratio(rate, labelFlux, labelWatermill).atLeast(2),
				ratio(rate, labelFlux, labelLongReads),
			},
		},
		{
			name: "pub-remote", title: "64 publishers, and the consumer in another process", metrics: []metric{rate},
			entrants: remoteRivals(crowd.endToEnd().on), goals: againstRivals(rate),
		},
		{
			name: "memory", title: "At most once, 1 publisher", headline: "In memory", metrics: []metric{rate, allocations},
			entrants: []entrant{
				{label: labelFlux, ground: inMemory, measure: single.endToEnd().on(flux{})},
				{label: "gochannel", peer: true, ground: inMemory, measure: single.endToEnd().on(goChannel{})},
				{label: "bare channel", peer: true, ground: inMemory, measure: single.endToEnd().on(bareChannel{})},
			},
			goals: []goal{
				ratio(rate, labelFlux, "gochannel").atLeast(3),
				ratio(rate, labelFlux, "bare channel").atLeast(0.9),
				excess(allocations, labelFlux, "bare channel").atMost(6),
			},
		},
		{
			name: "idle", title: "Idle, from publish to handler", headline: "Idle latency", metrics: []metric{p50, p90},
			entrants: append(rivals(onPostgres, idleLatency.on), limit(onPostgres, idleLatency.on)),
			goals:    []goal{ratio(p50, labelFlux, labelRiver).atMost(0.5), ratio(p50, labelFlux, labelWatermill)},
		},
		{
			name: "idle-remote", title: "Idle, from publish to a handler in another process", metrics: []metric{p50, p90},
			entrants: remoteRivals(idleLatency.on),
			goals:    []goal{ratio(p50, labelFlux, labelRiver).atMost(1), ratio(p50, labelFlux, labelWatermill)},
		},
		{
			name: "wal", title: "Write-ahead log, 64 publishers and one consumer", headline: "Write-ahead log", metrics: []metric{walPerMsg},
			entrants: append(rivals(onPostgres, walWritten.on), limit(onPostgres, walWritten.on)),
			goals:    []goal{ratio(walPerMsg, labelFlux, labelRiver).atMost(0.25), ratio(walPerMsg, labelFlux, labelWatermill)},
		},
		{
			name: "open-loop", title: "Latency at fixed rates (peers only at rates that they can keep up)", metrics: []metric{p50, p90, p99, slowest},
			entrants: slices.Concat(atRate(1000), atRate(5000, labelRiver), atRate(20_000, labelRiver, labelWatermill)),
		},
		{
			name: "network", title: "64 publishers, with 1 ms added to each round trip", metrics: []metric{rate, roundTrip},
			entrants: rivals(behindProxy(time.Millisecond), overNetwork.on), goals: againstRivals(rate),
		},
		payload("payload-4k", 4000),
		payload("payload-60k", 60_000),
		{
			name: "idle-queries", title: "Statements sent by an idle consumer (the peers are tuned to poll fast)", metrics: []metric{statements},
			entrants: rivals(behindProxy(0), idleStatements.on),
		},
	}
}

// rivals enters the three libraries in the same trial.
func rivals(g ground, trialOf func(contestant) measure) []entrant {
	return []entrant{
		{label: labelFlux, ground: g, measure: trialOf(flux{})},
		{label: labelRiver, peer: true, ground: g, measure: trialOf(tunedRiver{})},
		{label: labelWatermill, peer: true, ground: g, measure: trialOf(tunedWatermill{})},
	}
}

// remoteRivals is rivals with each consumer in a child process.
func remoteRivals(trialOf func(contestant) measure) []entrant {
	return []entrant{
		{label: labelFlux, ground: onPostgres, measure: trialOf(elsewhere{flux{}, labelFlux})},
		{label: labelRiver, peer: true, ground: onPostgres, measure: trialOf(elsewhere{tunedRiver{}, labelRiver})},
		{label: labelWatermill, peer: true, ground: onPostgres, measure: trialOf(elsewhere{tunedWatermill{}, labelWatermill})},
	}
}

func limit(g ground, trialOf func(contestant) measure) entrant {
	return entrant{label: labelLimit, peer: true, ground: g, measure: trialOf(insertOnly{})}
}

func againstRivals(m metric) []goal {
	return []goal{ratio(m, labelFlux, labelRiver), ratio(m, labelFlux, labelWatermill)}
}

func publishing(name, caption string, l load, timesRiver, timesWatermill float64) workload {
	return workload{
		name: name, title: caption + ", end to end", headline: caption, metrics: []metric{rate},
		entrants: append(rivals(onPostgres, l.endToEnd().on), limit(onPostgres, l.endToEnd().on),
			entrant{label: labelFewNotifies, peer: true, ground: onPostgres, measure: l.endToEnd().on(tunedRiver{fewNotifies: true})}),
		goals: []goal{
			ratio(rate, labelFlux, labelRiver).atLeast(timesRiver),
			ratio(rate, labelFlux, labelWatermill).atLeast(timesWatermill),
			ratio(rate, labelFlux, labelLimit),
			ratio(rate, labelFlux, labelFewNotifies),
		},
	}
}

func payload(name string, size int) workload {
	return workload{
		name: name, title: fmt.Sprintf("64 publishers, messages of %d KB", size/1000), metrics: []metric{rate},
		entrants: rivals(onPostgres, load{publishers: 64, size: size}.endToEnd().on), goals: againstRivals(rate),
	}
}

func atRate(perSecond int, without ...string) []entrant {
	entrants := slices.DeleteFunc(rivals(onPostgres, openLoop(perSecond).on), func(e entrant) bool {
		return slices.Contains(without, e.label)
	})
	for i := range entrants {
		entrants[i].label += " at " + number(float64(perSecond)) + "/s"
	}
	return entrants
}

// walWritten counts the log from the first publish to the last acknowledgement.
var walWritten drive = func(ctx context.Context, t *trial, publish publishFunc) (figures, error) {
	before, err := t.walBytes(ctx)
	if err != nil {
		return nil, err
	}
	if _, err := crowd.endToEnd()(ctx, t, publish); err != nil {
		return nil, err
	}
	if err := t.running.close(ctx); err != nil {
		return nil, err
	}
	after, err := t.walBytes(ctx)
	return figures{walPerMsg: (after - before) / float64(t.tally.total())}, err
}

// overNetwork also reports the round trip that the proxy really gives.
var overNetwork drive = func(ctx context.Context, t *trial, publish publishFunc) (figures, error) {
	conn, err := pgx.Connect(ctx, t.target)
	if err != nil {
		return nil, err
	}
	defer conn.Close(ctx)
	pings := make([]float64, 21)
	for i := range pings {
		start := time.Now()
		if err := conn.Ping(ctx); err != nil {
			return nil, err
		}
		pings[i] = milliseconds(time.Since(start))
	}
	result, err := crowd.endToEnd()(ctx, t, publish)
	return figures{rate: result[rate], roundTrip: median(pings)}, err
}

// idleStatements counts what passes the proxy once the start-up has died down.
var idleStatements drive = func(ctx context.Context, t *trial, publish publishFunc) (figures, error) {
	if _, err := single.timeWave(ctx, t, publish, 1); err != nil {
		return nil, err
	}
	time.Sleep(t.scaledTime(500 * time.Millisecond))
	before, watch := t.proxy.statements.Load(), t.scaledTime(2*time.Second)
	time.Sleep(watch)
	return figures{statements: perSecond(int(t.proxy.statements.Load()-before), watch)}, nil
}
