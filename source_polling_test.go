package msgflux_test

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

const durably = msgflux.AtLeastOnce

func TestRedeliveryBacksOffThenBuries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, msgflux.WithRetry(0, 0), msgflux.WithRedelivery(4, 20*time.Minute), msgflux.WithPollInterval(24*time.Hour))
		var calls record[time.Time]
		on(r, "c", durably, func(ctx context.Context, _ ping) error {
			equal(t, "attempt", attempt(ctx), calls.add(time.Now()))
			return errBoom
		})
		r.start().send(ping{}, msgflux.WithID("a"))
		pass(4 * time.Hour)
		at := calls.all()
		equal(t, "calls", len(at), 5)
		for i, minutes := range [][2]time.Duration{{16, 24}, {32, 48}, {48, 60}, {48, 60}} {
			between(t, "wait", at[i+1].Sub(at[i]), minutes[0]*time.Minute, minutes[1]*time.Minute+time.Second)
		}
		dead := r.dead()[0]
		equal(t, "dead letter", dead.ID+" "+dead.Failure.Error, "a boom")
	})
}

// seed stores messages for consumer c and leaves each with the given counts.
func seed(t *testing.T, st store.Store, counts store.Counts, msgs ...store.Message) {
	t.Helper()
	const typ = "msgflux_test.ping"
	_, err := st.Subscribe(t.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: "c", Type: typ}}})
	ok(t, err)
	for i := range msgs {
		msgs[i].Type = typ
	}
	res, err := st.Capabilities().Leaser.InsertLeased(t.Context(), store.LeasedInsertRequest{
		InsertRequest: store.InsertRequest{Messages: msgs}, Token: 1, Duration: time.Hour,
		Offers: []store.Offer{{Consumer: "c", Messages: []int{0, 1, 2, 3, 4, 5}[:len(msgs)]}},
	})
	ok(t, err)
	for _, placed := range res.Placements {
		_, err = st.Settle(t.Context(), store.SettleRequest{Outcomes: []store.Outcome{
			{Lease: store.Lease{Consumer: "c", Seq: placed.Seq, Token: 1}, Action: store.Release, Counts: counts},
		}})
		ok(t, err)
	}
}

func stored(id, payload string) store.Message { return store.Message{ID: id, Payload: []byte(payload)} }

func TestUnreadableMessageIsOneDeadLetter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bomb, _, err := codec.Pack([]byte(strings.Repeat(" ", 1<<20)), 0)
		ok(t, err)
		bomb[1] = 0 // its frame now claims to be empty
		r := newRig(t)
		seed(t, r.store, store.Counts{}, stored("does not decode", `{"N":"one"}`), stored("fine", `{"N":1}`),
			store.Message{ID: "expands beyond", Payload: bomb, Encoding: codec.Brotli},
			store.Message{ID: "headers are corrupt", Payload: []byte(`{}`), Headers: []byte(`[`)})
		got := r.collect("c", durably)
		r.start()
		pass(time.Second)
		got.want(t, 1)
		equal(t, "dead letters", len(r.dead()), 3)
		for _, d := range r.dead() {
			contains(t, d.Failure.Error, d.ID)
		}
	})
}

func TestCountPastALoweredLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, msgflux.WithRedelivery(2, 0))
		seed(t, r.store, store.Counts{Attempts: 1 << 40, Failures: 1 << 40}, stored("past", `{"N":1}`))
		seed(t, r.store, store.Counts{Attempts: 2, Failures: 2}, stored("within", `{"N":2}`))
		got := r.collect("c", durably)
		r.start()
		pass(time.Second)
		got.want(t, 2)
		contains(t, r.lost(durably), "WithRedelivery(2)")
	})
}

func TestSuspectsAreChargedAndRunOneAtATime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		seed(t, r.store, store.Counts{Lapses: 2}, stored("a", `{"N":1}`), stored("b", `{"N":2}`))
		seed(t, r.store, store.Counts{Lapses: 6, Failures: 4}, stored("killer", `{"N":3}`))
		got, release := r.stall("c", durably)
		r.start()
		pass(time.Second)
		r.send(ping{4})
		got.want(t, 1, 4)
		for id, want := range map[string]int{"a": 1, "b": 0} {
			found, err := r.admin().Find(t.Context(), store.FindRequest{ID: id, Limit: 1})
			ok(t, err)
			equal(t, "attempts stored for "+id, found[0].Deliveries[0].Attempts, want)
		}
		release()
		got.want(t, 1, 4, 2)
		contains(t, r.lost(durably), "process died")
	})
}

func TestSuspectsWhoseLeasesAreLostGoBackTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const suspects = 20
		r, f := faultyRig(t, msgflux.WithLease(time.Second))
		for i := range suspects {
			seed(t, f.Store, store.Counts{Lapses: 2}, stored(strconv.Itoa(i), `{"N":1}`))
		}
		got, release := r.stall("c", durably)
		r.start()
		pass(time.Second)

		var writes atomic.Int32
		f.set(func(_ context.Context, method string, call func() error) error {
			if method != "Settle" {
				return errBoom
			}
			writes.Add(1)
			return call()
		})
		pass(5 * time.Second)
		between(t, "writes to hand them back", int(writes.Load()), 1, 2)
		equal(t, "still leased", r.status("c").Processing, 0)

		f.set(nil)
		release()
		pass(10 * time.Second)
		equal(t, "handler calls", got.count(), 1+suspects)
	})
}

func TestLeaseIsRenewedWhileAHandlerRuns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := newRig(t, msgflux.WithLease(time.Second))
		b := rigOn(t, a.store, msgflux.WithLease(time.Second))
		first, release := a.stall("c", durably)
		second := b.collect("c", durably)
		a.start().send(ping{1})
		b.start()
		pass(time.Minute)
		release()
		first.want(t, 1)
		second.want(t)
	})
}

func TestLostLeaseCancelsTheHandlerAndItsWritesAreFenced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, f := faultyRig(t, append(once, msgflux.WithLease(time.Second))...)
		var causes record[error]
		on(a, "c", durably, func(ctx context.Context, _ ping) error {
			<-ctx.Done()
			causes.add(context.Cause(ctx))
			time.Sleep(3 * time.Second)
			return msgflux.Permanent(errBoom)
		})
		a.start().send(ping{1})
		f.fail("Renew", "Claim")
		b := rigOn(t, f.Store)
		got, release := b.stall("c", durably)
		b.start()
		pass(10 * time.Second)
		causes.want(t, msgflux.ErrLeaseLost)
		got.want(t, 1)
		equal(t, "still leased to the other", b.status("c").Processing, 1)
		release()
		equal(t, "dead letters", len(b.dead()), 0)
	})
}

func TestOutageOfSeveralLeasesChargesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, f := faultyRig(t, append(once, msgflux.WithLease(time.Second))...)
		_, release := r.stall("c", durably)
		ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, pings(5)))
		for range 6 {
			pass(5 * time.Second)
			f.fail()
			pass(5 * time.Second)
			f.set(nil)
		}
		release()
		pass(10 * time.Second)
		s := r.status("c")
		equal(t, "unfinished or dead", s.Pending+s.Processing+s.Failed+s.Dead, 0)
	})
}

func TestFailingAckIsRetriedThenGivenUp(t *testing.T) {
	for name, c := range map[string]struct {
		outage time.Duration
		calls  int
	}{"briefly": {time.Second, 1}, "for longer than a lease": {75 * time.Second, 2}} {
		bubble(t, name, func(t *testing.T) {
			r, f := faultyRig(t)
			got := r.collect("c", durably)
			r.start()
			f.fail("Settle")
			r.send(ping{})
			pass(c.outage)
			f.set(nil)
			pass(5 * time.Minute)
			equal(t, "calls", got.count(), c.calls)
			equal(t, "still leased", r.status("c").Processing, 0)
		})
	}
}

func TestSilentCallsHaveADeadline(t *testing.T) {
	for _, silent := range []string{"Insert", "Claim", "Renew", "Settle", "Purge"} {
		bubble(t, silent, func(t *testing.T) {
			r, f := faultyRig(t, msgflux.WithPurge(0, time.Minute))
			got, release := r.stall("c", durably)
			var stalled atomic.Bool
			f.set(func(ctx context.Context, method string, call func() error) error {
				if method == silent && !stalled.Swap(true) {
					<-ctx.Done()
					return ctx.Err()
				}
				return call()
			})
			r.start().send(ping{1}, msgflux.WithID("a"))
			pass(time.Minute)
			release()
			pass(2 * time.Minute)
			got.want(t, 1)
			left, err := r.admin().Find(t.Context(), store.FindRequest{ID: "a", Limit: 1})
			ok(t, err)
			equal(t, "stalled, and yet purged", stalled.Load() && len(left) == 0, true)
		})
	}
}

// slowLink makes a claim take as long as its payloads would at 1 MiB a second.
type slowLink struct{ store.Store }

func (s slowLink) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	res, err := s.Store.Claim(ctx, req)
	for _, d := range res.Deliveries {
		select {
		case <-time.After(time.Duration(len(d.Message.Payload)) * time.Second >> 20):
		case <-ctx.Done():
			return store.ClaimResult{}, ctx.Err()
		}
	}
	return res, err
}

func TestLargeMessagesGetThroughASlowLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		big := []msgflux.Option{msgflux.WithMaxPayloadSize(1 << 20), msgflux.WithCompression(1 << 20)}
		r := rigOn(t, slowLink{memstore.New()}, big...)
		var handled atomic.Int64
		on(r, "c", durably, func(context.Context, blob) error { handled.Add(1); return nil })
		publisher := rigOn(t, r.start().store, big...).start()
		ok(t, msgflux.PublishBatch(t.Context(), publisher.Bus, slices.Repeat([]blob{{strings.Repeat("a", 1<<19)}}, 12)))
		pass(2 * time.Minute)
		equal(t, "handled", handled.Load(), 12)
	})
}

func TestSuccessAsTheContextEndsIsAcked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, msgflux.WithTimeout(time.Minute))
		var calls record[int]
		on(r, "c", durably, func(ctx context.Context, p ping) error { calls.add(p.N); <-ctx.Done(); return nil })
		r.start().send(ping{1})
		pass(2 * time.Minute)
		r.send(ping{2})
		is(t, r.stopWithin(time.Second), context.DeadlineExceeded)
		calls.want(t, 1, 2)
		s := r.status("c")
		equal(t, "unfinished", s.Pending+s.Processing+s.Failed, 0)
	})
}

func TestOldVersionLeavesNewTypesAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old := newRig(t)
		got := old.collect("c", durably)
		old.start()
		next := rigOn(t, old.store)
		on(next, "c", durably, nothing[pong])
		ok(t, next.start().stopWithin(time.Second))

		old.send(pong{})
		old.send(ping{1})
		pass(time.Hour)
		got.want(t, 1)
		s := old.status("c")
		equal(t, "kept waiting", s.Pending, 1)
		equal(t, "who serves what", s.Types[0].Processes*10+s.Types[1].Processes, 10)
	})
}

func TestPurgeRemovesOnlyFinishedWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		long := 24 * time.Hour
		r := newRig(t, msgflux.WithPurge(0, time.Minute), msgflux.WithTimeout(long))
		on(r, "c", durably, func(ctx context.Context, p ping) error {
			if p.N == 3 {
				<-ctx.Done()
			}
			return []error{nil, msgflux.Permanent(errBoom), msgflux.RetryAfter(long, nil), errBoom}[p.N]
		}, msgflux.WithConcurrency(1))
		r.start()
		for n, id := range []string{"completed", "dead", "failed", "leased"} {
			r.send(ping{n}, msgflux.WithID(id))
		}
		r.send(ping{}, msgflux.WithID("pending"))
		for _, id := range []string{"scheduled", "cancelled"} {
			_, err := r.Schedule(t.Context(), ping{}, time.Now().Add(long), msgflux.WithID(id))
			ok(t, err)
		}
		_, err := r.CancelScheduled(t.Context(), "cancelled")
		ok(t, err)
		pass(time.Hour)
		for id, want := range map[string]int{"completed": 0, "cancelled": 0, "dead": 1, "failed": 1, "leased": 1, "pending": 1, "scheduled": 1} {
			found, err := r.admin().Find(t.Context(), store.FindRequest{ID: id, Limit: 1})
			ok(t, err)
			equal(t, id+" messages left", len(found), want)
		}
	})
}

func TestUnknownEncodingIsLeftForAProcessThatKnowsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, counts := newRig(t, once...), store.Counts{Attempts: 1, Lapses: 2}
		seed(t, r.store, counts, store.Message{ID: "a", Encoding: 9})
		got := r.collect("c", durably)
		r.start()
		pass(50 * time.Second)
		ok(t, r.stopWithin(time.Second))
		got.want(t)
		equal(t, "warnings", r.log.count("unknown encoding"), 1)

		pass(10 * time.Second)
		res, err := r.store.Claim(t.Context(), store.ClaimRequest{Token: 2, Duration: time.Minute,
			Wants: []store.Want{{Consumer: "c", Types: []string{"msgflux_test.ping"}, Limit: 1, MaxBytes: 1}}})
		ok(t, err)
		equal(t, "counts", res.Deliveries[0].Counts, counts)
	})
}

// picky fails a whole Settle if one error has a euro sign or says "never".
type picky struct {
	store.Store
	refusal error
}

func (s picky) Settle(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
	for _, o := range req.Outcomes {
		if strings.Contains(o.Error, "€") || o.Error == "never" {
			return store.FencedResult{}, s.refusal
		}
	}
	return s.Store.Settle(ctx, req)
}

func TestNoOutcomeHoldsBackAnother(t *testing.T) {
	for name, refusal := range map[string]error{"rejected": store.ErrRejected, "failing": errBoom} {
		bubble(t, name, func(t *testing.T) {
			r := rigOn(t, picky{memstore.New(), refusal}, once...)
			var calls record[int]
			on(r, "c", durably, func(_ context.Context, p ping) error {
				calls.add(p.N)
				return map[int]error{3: errors.New("never"), 40: errors.New("5 €"), 41: errors.New("é")}[p.N]
			})
			ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, pings(100)))
			pass(5 * time.Second)
			equal(t, "still leased", r.status("c").Processing, 1)
			equal(t, "errors", r.dead()[0].Failure.Error+" "+r.dead()[1].Failure.Error, `5 \u20ac é`)

			rigOn(t, r.store).start().send(ping{100})
			pass(5 * time.Second)
			equal(t, "calls", calls.count(), 101)
			ok(t, r.Health(t.Context()))
		})
	}
}
