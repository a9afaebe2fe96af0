package main

import (
	"cmp"
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux"
)

const (
	extraWait    metric = "p99 less one run, ms"
	publishTime  metric = "p99 of Publish alone, ms"
	slotsShared  metric = "share of slots used meanwhile"
	slotsAlone   metric = "share of slots for the lone tenant"
	limitUsed    metric = "share of the limit used"
	mostAtOnce   metric = "most at once"
	rateExcess   metric = "worst excess, ms' worth"
	firstCalls   metric = "calls as it begins"
	probeRate    metric = "later calls for each cooldown"
	recovery     metric = "from its end to a success, ms"
	rateWhenHeld metric = "after the first 1.5 s, msg/s"
)

const (
	// fleetSize is the number of processes that share a limit or a hold.
	fleetSize = 3
	// sharingSpan is about how long these measurements last at scale 1.
	sharingSpan = 5 * time.Second
	quickCall   = 10 * time.Millisecond
)

// sharingWorkloads shows how tenants, shared limits and holds behave.
func sharingWorkloads() []workload {
	return []workload{waitWorkload(), fairDrainWorkload(), concurrencyWorkload(), rateWorkload(), outageWorkload(), deadTenantWorkload()}
}

// add adds an entrant on PostgreSQL.
func (w *workload) add(label string, m measure, goals ...goal) {
	w.entrants = append(w.entrants, entrant{label: label, ground: onPostgres, measure: m})
	w.goals = append(w.goals, goals...)
}

func waitWorkload() workload {
	w := workload{
		name: "share-wait", title: "A tenant's wait beside one with 1,000,000 waiting, with the consumer in another process",
		metrics: []metric{extraWait, p50, slowest, publishTime, slotsShared, slotsAlone},
	}
	for _, work := range []time.Duration{quickCall, 100 * time.Millisecond} {
		label := number(milliseconds(work)) + " ms handlers"
		w.add(label, besideBigTenant(work), level(extraWait, label).atMost(50), level(slotsAlone, label).atLeast(0.9))
	}
	return w
}

// besideBigTenant starts a Fair consumer on one tenant's backlog. Another tenant publishes
// from that moment on, and each of its messages is timed from when it was to be published.
// After that the first tenant is alone.
func besideBigTenant(work time.Duration) measure {
	const perSecond, spans = 70, 4 // 1,400 messages, so that the p99 rests on more than a few
	return func(ctx context.Context, t *trial) (figures, error) {
		s := sender{Fair: true, Work: work}
		publish, err := t.storeSideBacklog(ctx, s, t.scaled(1_000_000))
		if err != nil {
			return nil, err
		}
		// The disk would otherwise write the backlog out meanwhile, which stalls every commit.
		if _, err := t.admin.Exec(ctx, "CHECKPOINT"); err != nil {
			return nil, err
		}
		log, err := t.startSenders(ctx, s, 1)
		if err != nil {
			return nil, err
		}
		w := t.tally.expect(t.worth(spans * perSecond))
		// The wait includes the commit, which shows whether a slow disk is the cause.
		commits := make([]float64, w.size)
		due, err := sendAtRate(ctx, func(ctx context.Context, msgs []message) error {
			defer func(start time.Time) { commits[msgs[0].ID-w.first] = milliseconds(time.Since(start)) }(time.Now())
			return publish(ctx, msgs)
		}, w, perSecond)
		if err != nil {
			return nil, err
		}
		alone := time.Now()
		time.Sleep(t.span())
		end := time.Now()
		c, err := t.stopSenders(ctx, log)

		waits, began := make([]float64, w.size), firstTimes(c.began)
		for i := range waits {
			waits[i] = milliseconds(began[w.first+int64(i)].Sub(due(i)))
		}
		result := percentiles(waits)
		result[publishTime] = percentile(commits, 99)
		shared, _ := c.running(due(0), alone)
		lone, _ := c.running(alone, end)
		result[extraWait], result[slotsShared], result[slotsAlone] = result[p99]-milliseconds(work), shared/senderSlots, lone/senderSlots
		return result, err
	}
}

func fairDrainWorkload() workload {
	const plain, few, many = "plain, with no tenants", "Fair, 10 tenants", "Fair, 10,000 tenants"
	w := workload{name: "share-drain", title: "Draining 100,000 messages whose tenants alternate", metrics: []metric{rate, untilFirst}}
	w.add(plain, drain(flux{}, 100_000, 0))
	w.add(few, drain(sender{Fair: true, Tenants: 10}, 100_000, 0), ratio(rate, few, plain).atLeast(0.5))
	w.add(many, drain(sender{Fair: true, Tenants: 10_000}, 100_000, 0), ratio(rate, many, plain).atLeast(0.1))
	return w
}

func concurrencyWorkload() workload {
	const places, tenants = 24, 4
	w := workload{name: "share-limit", title: "A limit of 24 calls at once over three processes", metrics: []metric{limitUsed, mostAtOnce}}
	add := func(label string, s sender) {
		used := level(limitUsed, label)
		if s.Work > quickCall {
			used = used.atLeast(0.9)
		}
		w.add(label, underConcurrency(s, places), used, worst(mostAtOnce, label).atMost(places))
	}
	for _, work := range []time.Duration{100 * time.Millisecond, 50 * time.Millisecond, quickCall} {
		label := number(milliseconds(work)) + " ms handlers"
		add(label, sender{Shared: msgflux.Limit{Concurrency: places}, Work: work})
		add(label+", 6 for each of 4 tenants", sender{PerTenant: msgflux.Limit{Concurrency: places / tenants}, Tenants: tenants, Work: work})
	}
	return w
}

// underConcurrency measures the use of the limit from the first call until some tenant's last
// message has ended. After that there is no work for all the places. The most at once covers all calls.
func underConcurrency(s sender, places float64) measure {
	return func(ctx context.Context, t *trial) (figures, error) {
		c, err := t.workOff(ctx, s, t.worth(places/s.Work.Seconds()))
		if err != nil {
			return nil, err
		}
		last := map[string]time.Time{}
		for _, e := range c.succeeded {
			last[s.tenantOf(e.id)] = e.at
		}
		average, _ := c.running(c.began[0].at, slices.MinFunc(slices.Collect(maps.Values(last)), time.Time.Compare))
		_, most := c.running(c.began[0].at, c.succeeded[len(c.succeeded)-1].at)
		return figures{limitUsed: average / places, mostAtOnce: float64(most)}, nil
	}
}

func rateWorkload() workload {
	w := workload{
		name: "share-rate", title: "A rate with a burst of 1 over three processes, where one message in ten needs a retry",
		metrics: []metric{limitUsed, rateExcess},
	}
	for _, perSecond := range []float64{20, 1000} {
		label := number(perSecond) + " a second"
		w.add(label, underRate(perSecond), level(limitUsed, label).atLeast(0.9), worst(rateExcess, label).atMost(50))
	}
	return w
}

// underRate measures the use of the rate until the last message has had its first call.
// After that only a few retries are left, which cannot use it. The excess covers them too.
func underRate(limit float64) measure {
	return func(ctx context.Context, t *trial) (figures, error) {
		s := sender{Shared: msgflux.Limit{PerSecond: limit, Burst: 1}, Work: quickCall, FailEvery: 10}
		c, err := t.workOff(ctx, s, t.worth(limit))
		if err != nil {
			return nil, err
		}
		end := slices.MaxFunc(slices.Collect(maps.Values(firstTimes(c.began))), time.Time.Compare)
		return figures{
			limitUsed:  perSecond(countBefore(c.began, end), end.Sub(c.began[0].at)) / limit,
			rateExcess: milliseconds(c.worstExcess(limit, s.Shared.Burst)),
		}, nil
	}
}

func outageWorkload() workload {
	w := workload{
		name: "share-outage", title: "Calls from three processes to a partner that is down for ten cooldowns, with 10,000 waiting",
		metrics: []metric{firstCalls, probeRate, recovery},
	}
	for _, r := range []remedy{byUnavailable, byTenantUnavailable, byBreaker} {
		// Every slot may have a call running when its process learns of the outage.
		label, running := string(r), senderSlots
		if r == byBreaker {
			running += breakAfter - 1
		}
		w.add(label, throughOutage(r), worst(firstCalls, label).atMost(float64(fleetSize*running)), worst(probeRate, label).atMost(1))
	}
	return w
}

// throughOutage counts the calls that fail within the first cooldown, and those that fail later.
// The trial fails if a message becomes a dead letter, since the tally then misses it.
func throughOutage(r remedy) measure {
	const cooldown = sharingSpan / 10
	return func(ctx context.Context, t *trial) (figures, error) {
		s := sender{Fair: r == byTenantUnavailable, Work: quickCall}
		s.Outage = outage{Tenant: s.tenantOf(firstID), Takes: quickCall, Remedy: r, Cooldown: t.scaledTime(cooldown)}
		if err := t.prepareOutage(&s.Outage); err != nil {
			return nil, err
		}
		publish, log, err := t.warmSenders(ctx, s)
		if err != nil {
			return nil, err
		}
		w := t.tally.expect(t.scaled(10_000))
		if err := cmp.Or(s.Outage.begin(), bulk.send(ctx, publish, w.first, w.size)); err != nil {
			return nil, err
		}
		if err := log.awaitFailure(ctx); err != nil {
			return nil, err
		}
		time.Sleep(t.scaledTime(sharingSpan))
		if err := os.Remove(s.Outage.File); err != nil {
			return nil, err
		}
		over := time.Now()
		if err := w.wait(ctx); err != nil {
			return nil, err
		}
		c, err := t.stopSenders(ctx, log)
		began := c.failed[0].at
		first := countBefore(c.failed, began.Add(s.Outage.Cooldown))
		return figures{
			firstCalls: float64(first),
			probeRate:  float64(len(c.failed)-first) * float64(s.Outage.Cooldown) / float64(over.Sub(began)),
			recovery:   milliseconds(c.succeeded[0].at.Sub(over)),
		}, err
	}
}

func deadTenantWorkload() workload {
	const alone, fails, timesOut = "alone", "beside one that fails in 10 ms", "beside one that times out in 1 s"
	w := workload{
		name: "share-dead", title: "A tenant's rate with 10 ms handlers, Fair and a breaker, beside one with a dead endpoint and 10,000 waiting",
		metrics: []metric{rate, rateWhenHeld},
	}
	w.add(alone, besideDeadTenant(0, 0))
	w.add(fails, besideDeadTenant(10_000, quickCall), ratio(rate, fails, alone).atLeast(unharmed))
	// Until its first calls have timed out, a dead endpoint looks like a slow one, and has its
	// share of the slots. What that costs the whole run depends on the run's length.
	w.add(timesOut, besideDeadTenant(10_000, time.Second), ratio(rateWhenHeld, timesOut, alone).atLeast(unharmed), ratio(rate, timesOut, alone))
	return w
}

// besideDeadTenant starts a consumer in another process on two tenants' backlogs. The
// older one has so many messages, whose calls all fail after the given time.
func besideDeadTenant(waiting int, takes time.Duration) measure {
	return func(ctx context.Context, t *trial) (figures, error) {
		s := sender{Fair: true, Work: quickCall}
		s.Outage = outage{Tenant: sideTenant, Takes: t.scaledTime(takes), Remedy: byBreaker, Cooldown: t.scaledTime(time.Second)}
		if err := t.prepareOutage(&s.Outage); err != nil {
			return nil, err
		}
		publish, err := t.storeSideBacklog(ctx, s, min(waiting, t.scaled(waiting)))
		if err != nil {
			return nil, err
		}
		w := t.tally.expect(t.worth(senderSlots / quickCall.Seconds()))
		if err := cmp.Or(s.Outage.begin(), bulk.send(ctx, publish, w.first, w.size)); err != nil {
			return nil, err
		}
		log, err := t.startSenders(ctx, s, 1)
		if err != nil {
			return nil, err
		}
		if err := w.wait(ctx); err != nil {
			return nil, err
		}
		c, err := t.stopSenders(ctx, log)
		start, end := c.began[0].at, c.succeeded[w.size-1].at
		held := start.Add(t.scaledTime(1500 * time.Millisecond))
		return figures{
			rate:         perSecond(w.size, end.Sub(start)),
			rateWhenHeld: perSecond(w.size-countBefore(c.succeeded, held), end.Sub(held)),
		}, err
	}
}

// worth is the number of messages that fill sharingSpan at a rate.
func (t *trial) worth(perSecond float64) int { return t.scaled(int(perSecond * sharingSpan.Seconds())) }

// storeSideBacklog leaves the sender's subscription and n of the side tenant's messages in
// the store, with no consumer running.
func (t *trial) storeSideBacklog(ctx context.Context, s sender, n int) (publishFunc, error) {
	if _, err := t.open(ctx, s, t.tally.handlers()...); err != nil {
		return nil, err
	}
	if err := t.running.close(ctx); err != nil {
		return nil, err
	}
	publish, err := t.open(ctx, s)
	if err != nil {
		return nil, err
	}
	return publish, bulk.send(ctx, publish, firstSideID, n)
}

// warmSenders starts a fleet of senders and a publisher, and puts a few messages through them, which
// the log leaves out.
func (t *trial) warmSenders(ctx context.Context, s sender) (publishFunc, *callLog, error) {
	log, err := t.startSenders(ctx, s, fleetSize)
	if err != nil {
		return nil, nil, err
	}
	publish, err := t.open(ctx, s)
	if err != nil {
		return nil, nil, err
	}
	if _, err := single.timeWave(ctx, t, publish, t.scaled(settlingCalls)); err != nil {
		return nil, nil, err
	}
	_, err = log.take()
	return publish, log, err
}

// stopSenders stops all that the trial runs, and returns the calls that the senders have made.
func (t *trial) stopSenders(ctx context.Context, log *callLog) (calls, error) {
	stopErr := t.running.close(ctx)
	c, err := log.take()
	return c, cmp.Or(stopErr, err)
}

// workOff has a fleet of senders handle n messages that are published at once.
func (t *trial) workOff(ctx context.Context, s sender, n int) (calls, error) {
	publish, log, err := t.warmSenders(ctx, s)
	if err != nil {
		return calls{}, err
	}
	if _, err := bulk.timeWave(ctx, t, publish, n); err != nil {
		return calls{}, err
	}
	return t.stopSenders(ctx, log)
}

// prepareOutage gives o the path of its file, and raises its cooldown to the least that MsgFlux takes.
func (t *trial) prepareOutage(o *outage) error {
	dir, err := t.tempDir()
	o.File, o.Cooldown = filepath.Join(dir, "outage"), max(o.Cooldown, 100*time.Millisecond)
	return err
}
