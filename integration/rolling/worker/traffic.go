package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/store"
)

var consumers = map[string][]msgflux.ConsumerOption{
	"plain":   nil,
	"ordered": {msgflux.Ordered()},
	"latest":  {msgflux.LatestOnly()},
}

// task is the one message type. Its kind says how it is sent and handled.
type task struct {
	ID, Key, Kind string
	Filler        string
}

func (task) MessageType() string { return "task" }

// kinds is one round of traffic.
var kinds = []string{
	"plain", "keyed", "keyed", "keyed fails", "keyed", "fails", "keyed dies", "keyed", "dies",
	"keyed with an id", "keyed in a transaction", "keyed completes itself", "large", "batch", "scheduled", "cancelled",
}

var errPlanned = errors.New("planned failure")

func (w *worker) handle(ctx context.Context, consumer string, t task) error {
	d, _ := msgflux.DeliveryFromContext(ctx)
	if err := w.callPartner(consumer, d); err != nil {
		return err
	}
	switch {
	case d.Key != t.Key || t.Kind == "large" && t.Filler != filler:
		w.note("damaged", t.ID, consumer)
	case d.Attempt == 1 && strings.HasSuffix(t.Kind, "fails"):
		return errPlanned
	case d.Attempt == 1 && strings.HasSuffix(t.Kind, "dies"):
		w.note("buried", t.ID, consumer)
		return msgflux.Permanent(errPlanned)
	}
	w.note("handled", t.ID, consumer)
	if strings.HasSuffix(t.Kind, "completes itself") {
		w.inTx(ctx, func(tx *sql.Tx) error { return msgflux.CompleteInTx(ctx, w.wrap(tx)) })
	}
	return nil
}

func (w *worker) inTx(ctx context.Context, write func(*sql.Tx) error) {
	tx := must(w.db.BeginTx(ctx, nil))
	check(write(tx))
	check(tx.Commit())
}

var filler = strings.Repeat("squeeze me ", 2000)

// send publishes the next task. All processes use the same few keys.
func (w *worker) send(ctx context.Context) {
	t := task{ID: fmt.Sprint(*name, "-", w.sent), Kind: kinds[w.sent%len(kinds)]}
	opts := tenantOptions(w.sent)
	if strings.HasPrefix(t.Kind, "keyed") {
		t.Key = fmt.Sprint("key", w.sent%3)
		opts = append(opts, msgflux.WithKey(t.Key))
	}
	w.sent++

	w.note("begun", t.ID, t.Key)
	switch t.Kind {
	case "keyed with an id":
		check(w.bus.Publish(ctx, t, append(opts, msgflux.WithID(t.ID))...))
	case "keyed in a transaction":
		w.inTx(ctx, func(tx *sql.Tx) error { return w.bus.Publish(ctx, t, append(opts, msgflux.InTx(w.wrap(tx)))...) })
	case "large":
		t.Filler = filler
		check(w.bus.Publish(ctx, t, opts...))
	case "batch":
		twin := task{ID: t.ID + "-twin"}
		w.note("begun", twin.ID, "")
		check(msgflux.PublishBatch(ctx, w.bus, []task{t, twin}, opts...))
		w.note("confirmed", twin.ID, "")
	case "scheduled":
		must(w.bus.Schedule(ctx, t, time.Now().Add(100*time.Millisecond), opts...))
	case "cancelled":
		must(w.bus.CancelScheduled(ctx, must(w.bus.Schedule(ctx, t, time.Now().Add(time.Hour)))))
		w.note("refused", t.ID, "")
		return
	default:
		check(w.bus.Publish(ctx, t, opts...))
	}
	w.note("confirmed", t.ID, "")
}

// flow sends tasks, and replays the dead letters after each round, until rest is called.
func (w *worker) flow(ctx context.Context) {
	stop := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() {
		for {
			select {
			case <-stop:
				return
			case <-time.After(15 * time.Millisecond):
			}
			if w.send(ctx); w.sent%len(kinds) == 0 {
				w.obey(ctx, "replay")
			}
		}
	})
	w.rest = sync.OnceFunc(func() {
		close(stop)
		running.Wait()
	})
}

var actions = map[string]store.Outcome{
	"release": {Action: store.Release},
	"fail":    {Action: store.Fail, Error: errPlanned.Error(), Delay: time.Millisecond},
	"bury":    {Action: store.Bury, Error: errPlanned.Error()},
	"abandon": {Action: store.Keep}, // under a lease that lapses at once
}

// settle claims all that is due and gives it one outcome. It stands in for a bus
// that is stopped, fails or dies at just the right moment.
func (w *worker) settle(ctx context.Context, action string) {
	var outcomes []store.Outcome
	var leases []store.Lease
	for consumer := range consumers {
		want := store.Want{Consumer: consumer, Types: []string{task{}.MessageType()}, Limit: 1000, MaxBytes: 1 << 30}
		for more := true; more; {
			res := must(w.store.Claim(ctx, store.ClaimRequest{Token: 1 + rand.Int64N(1<<62), Duration: lease, Wants: []store.Want{want}}))
			for _, d := range res.Deliveries {
				o := actions[action]
				o.Lease, o.Counts = d.Lease, d.Counts
				outcomes, leases = append(outcomes, o), append(leases, d.Lease)
			}
			more = len(res.More) > 0
		}
	}
	if len(outcomes) == 0 {
		check(fmt.Errorf("there was nothing to %s", action))
	}
	if action == "abandon" {
		must(w.store.Renew(ctx, store.RenewRequest{Leases: leases, Duration: time.Millisecond}))
	}
	if stale := must(w.store.Settle(ctx, store.SettleRequest{Outcomes: outcomes})).Stale; len(stale) > 0 {
		check(fmt.Errorf("the leases %v were stale", stale))
	}
}
