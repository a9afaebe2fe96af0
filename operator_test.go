package msgflux_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/wakeup"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

// cancelMessage does what admin does: it tells the store, and then the processes.
func (r *rig) cancelMessage(id string) {
	r.t.Helper()
	caps := r.store.Capabilities()
	_, err := caps.Operator.Cancel(r.t.Context(), store.ActRequest{ID: id})
	if ok(r.t, err); caps.Wakeups != nil {
		ok(r.t, caps.Wakeups.Notify(r.t.Context(), []string{wakeup.Check}))
	}
	synctest.Wait()
}

func TestCancelReachesLeasedWork(t *testing.T) {
	id := msgflux.WithID("a")
	for name, c := range map[string]struct {
		store  store.Store
		result error
		want   store.State
	}{
		"a handler that gives up":      {memstore.New(), errBoom, store.Cancelled},
		"one that finishes":            {memstore.New(), nil, store.Completed},
		"one that says it is for good": {memstore.New(), msgflux.Permanent(errBoom), store.Cancelled},
		"without wake-ups":             {deaf{memstore.New()}, errBoom, store.Cancelled},
	} {
		bubble(t, name, func(t *testing.T) {
			r, causes := rigOn(t, c.store), new(record[error])
			on(r, "c", durably, func(ctx context.Context, _ ping) error {
				<-ctx.Done()
				causes.add(context.Cause(ctx))
				return c.result
			})
			r.start().send(ping{}, id)
			r.cancelMessage("a")
			pass(600 * time.Millisecond)
			causes.want(t, msgflux.ErrCancelled)
			equal(t, "the state", r.stateOf("a"), c.want)
		})
	}
	bubble(t, "one that Shutdown is waiting for", func(t *testing.T) {
		r := newRig(t)
		r.stall("c", durably)
		r.start().send(ping{}, id)
		time.AfterFunc(time.Second, func() {
			_, err := r.store.Capabilities().Operator.Cancel(t.Context(), store.ActRequest{ID: "a"})
			ok(t, err)
		})
		ok(t, r.stopWithin(2*time.Second))
		equal(t, "the state", r.stateOf("a"), store.Cancelled)
	})
	bubble(t, "one that waits for a retry", func(t *testing.T) {
		r := newRig(t, msgflux.WithRetry(3, time.Minute))
		on(r, "c", durably, func(context.Context, ping) error { return errBoom })
		r.start().send(ping{}, id)
		r.cancelMessage("a")
		pass(50 * time.Millisecond)
		equal(t, "the state", r.stateOf("a"), store.Cancelled)
	})
	bubble(t, "one in a batch that is filling, or running", func(t *testing.T) {
		r := newRig(t, once...)
		b := r.batches(durably, func(ctx context.Context, msgs []ping) error {
			if len(msgs) == 3 {
				<-ctx.Done()
			}
			return ctx.Err()
		}, msgflux.WithBatch(3, time.Minute))
		r.start().send(ping{1})
		r.send(ping{2}, id)
		r.cancelMessage("a")
		equal(t, "the state", r.stateOf("a"), store.Cancelled)
		r.send(ping{3}, msgflux.WithID("b"))
		r.send(ping{4})
		pass(time.Second)
		r.cancelMessage("b")
		pass(2 * time.Minute)
		b.calls.want(t, "[{1} {3} {4}]", "[{1} {4}]")
		equal(t, "the state", r.stateOf("b"), store.Cancelled)
	})
}

func TestHistoryIsRecorded(t *testing.T) {
	read := func(r *rig) (sum store.Tally, backlog int64) {
		res, err := r.store.Capabilities().History.Read(r.t.Context(), store.HistoryRequest{Consumer: "c", Step: time.Minute, Steps: 60})
		ok(r.t, err)
		for _, p := range res.Points {
			t := p.Tally
			sum.Completed, sum.Failed, sum.Dead, sum.Expired = sum.Completed+t.Completed, sum.Failed+t.Failed, sum.Dead+t.Dead, sum.Expired+t.Expired
			sum.Dispatches, sum.Waited, sum.Ran = sum.Dispatches+t.Dispatches, sum.Waited+t.Waited, sum.Ran+t.Ran
			backlog = max(backlog, p.Backlog)
		}
		return sum, backlog
	}
	bubble(t, "trouble at once, and the rest within a minute", func(t *testing.T) {
		r := newRig(t, msgflux.WithRetry(0, 0), msgflux.WithRedelivery(1, time.Millisecond))
		on(r, "c", durably, func(ctx context.Context, p ping) error {
			if time.Sleep(time.Second); p.N == 2 {
				tx := r.begin()
				ok(t, msgflux.CompleteInTx(ctx, tx))
				return tx.Commit()
			}
			return []error{errBoom, nil}[p.N]
		}, msgflux.WithConcurrency(1))
		r.start().send(ping{0})
		pass(5 * time.Second)
		sum, _ := read(r)
		equal(t, "failed and dead", fmt.Sprint(sum.Failed, sum.Dead), "1 1")

		r.send(ping{1})
		r.send(ping{2})
		r.send(ping{1}, msgflux.WithTTL(time.Millisecond))
		pass(65 * time.Second)
		sum, _ = read(r)
		equal(t, "the sum", fmt.Sprintf("%d %d %d %.1f %.1f", sum.Completed, sum.Expired, sum.Dispatches, sum.Waited, sum.Ran), "2 1 4 1.0 4.0")
	})
	bubble(t, "at Shutdown, and by a publisher while no consumer runs", func(t *testing.T) {
		r := newRig(t)
		r.collect("c", durably)
		r.start().sendPings(3)
		ok(t, r.stopWithin(time.Second))
		rigOn(t, r.store).start().sendPings(7)
		pass(65 * time.Second)
		sum, backlog := read(r)
		equal(t, "completed and the backlog", fmt.Sprint(sum.Completed, backlog), "3 7")
	})
}
