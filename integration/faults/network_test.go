//go:build unix

package faults

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/ledger"
	"github.com/msgflux-go/msgflux/internal/starve"
)

func TestCutConnections(t *testing.T) {
	t.Parallel()
	starve.Retry(t, func(t testing.TB) {
		r := newRig(t, newPostgres(t), plain, ordered)
		proxy, proxied := r.store.proxied(t)
		outage(r, proxied, func() {
			for range 5 {
				proxy.Cut()
				r.awaitMore(10, event{Kind: confirmed})
			}
		})
		r.await(1, event{Kind: callFailed})
	})
}

func TestEveryConnectionGoesSilent(t *testing.T) {
	t.Parallel()
	starve.Retry(t, func(t testing.TB) {
		r := newRig(t, newPostgres(t), plain, ordered)
		proxy, proxied := r.store.proxied(t)
		defer proxy.CutSilent() // or closing the pools waits for them
		outage(r, proxied, func() {
			proxy.SilenceAll()
			r.await(1, event{Kind: callFailed})
		})
	})
}

func TestUnreachableDuringAHundredPublishes(t *testing.T) {
	t.Parallel()
	r := newRig(t, newPostgres(t), plain)
	proxy, proxied := r.store.proxied(t)
	s := r.start(spec{Store: proxied})
	hundred := load{Publishers: 100, Each: 1}

	proxy.Refuse(true)
	proxy.Cut()
	s.run(t.Context(), hundred)
	r.wantNone(event{Kind: confirmed})

	// An outage that is shorter than the bus's patience reaches no caller.
	r.flow(s, hundred)
	r.await(200, event{Kind: begun})
	r.awaitMore(1, event{Kind: callFailed, What: "Insert"})
	proxy.Refuse(false)
	r.until("all have returned", func() bool { return r.count(event{Kind: confirmed})+r.count(event{Kind: errored}) == 200 })
	if n := r.count(event{Kind: confirmed}); n != 100 {
		t.Errorf("only %d publishes rode out the short outage", n)
	}
	r.judge(ledger.NoFaults)
}

func TestOneConnectionGoesSilent(t *testing.T) {
	t.Parallel()
	for _, method := range []string{"Purge", "Claim", "Renew", "Settle", "Insert"} {
		t.Run(method, func(t *testing.T) {
			t.Parallel()
			starve.Retry(t, func(t testing.TB) {
				r := newRig(t, newPostgres(t), plain, ordered)
				proxy, proxied := r.store.proxied(t)
				defer proxy.CutSilent() // or closing the pools waits for it
				// An id that is purged at once cannot stop a repeated insert.
				s := r.start(spec{Store: proxied, Lease: 3 * r.shortLease, EagerPurge: method == "Purge"})
				r.publish(task{ID: "running", Held: true})
				stop := r.flow(s, load{Publishers: 2, Pause: 100 * time.Millisecond, Task: trickle.Task})
				r.await(1, event{Kind: called, Who: s.Name, What: method})

				r.silenceOneCall(s, method, func() <-chan struct{} { return proxy.SilenceNext("") })
				r.awaitMore(1, event{Kind: called, Who: s.Name, What: method})
				stop()
				r.openGate(everyone)
				r.judge(ledger.WithFaults)
				r.wantNone(event{Kind: charged})
				r.wantNone(event{Kind: errored})
			})
		})
	}
}

// A connection that was given up must free its place at once. Otherwise a few of
// them stop a whole pool for much longer than any call's deadline.
func TestASilentConnectionLeavesThePool(t *testing.T) {
	t.Parallel()
	starve.Retry(t, func(t testing.TB) {
		r := newRig(t, newPostgres(t), plain)
		proxy, proxied := r.store.proxied(t)
		s := r.start(spec{Store: proxied.via(t, proxy.Addr(), "pool_max_conns", "1"), Lease: 2 * r.shortLease})
		defer proxy.CutSilent()
		proxy.SilenceCommit("doomed")
		check(t, s.publish(t.Context(), task{ID: "doomed"}))
		r.await(1, event{Kind: callFailed, What: "Insert"})
		r.judge(ledger.WithFaults)
	})
}

// The server is left inside a transaction whose COMMIT never comes, with its locks.
func TestAClaimIsCutOffMidRequest(t *testing.T) {
	t.Parallel()
	starve.Retry(t, func(t testing.TB) {
		r := newRig(t, newPostgres(t), plain, ordered)
		proxy, proxied := r.store.proxied(t)
		defer proxy.CutSilent()
		// In this mode the SQL of every statement is on the wire.
		s := r.start(spec{Store: proxied.via(t, proxy.Addr(), "default_query_exec_mode", "exec"), Lease: 2 * r.shortLease})
		r.publish(task{ID: "before", Key: "k"})
		r.await(2, event{Kind: handled})
		r.silenceOneCall(s, "Claim", func() <-chan struct{} { return proxy.SilenceMidRequest("COMMIT\x00") })

		r.start(spec{Lease: 2 * r.shortLease})
		r.publish(task{ID: "after", Key: "k"})
		r.judge(ledger.WithFaults)
	})
}

// silenceOneCall returns once a call of the method has run into a trap and failed.
func (r *rig) silenceOneCall(s *service, method string, arm func() <-chan struct{}) {
	r.t.Helper()
	success, failure := event{Kind: called, Who: s.Name, What: method}, event{Kind: callFailed, Who: s.Name, What: method}
	// The spy cannot hold back every other sender, so the trap may miss.
	for r.count(failure) == 0 {
		s.spy.aim(method, arm)
		calls := r.count(success)
		r.until(method+" returns", func() bool { return r.count(failure) > 0 || r.count(success) > calls+1 })
	}
}

func TestListenGoesSilent(t *testing.T) {
	t.Parallel()
	r := newRig(t, newPostgres(t), plain)
	proxy, proxied := r.store.proxied(t)
	// With no poll, only a listener that has recovered can find the message.
	r.start(spec{Store: proxied}, msgflux.WithPollInterval(time.Hour))
	r.publish(task{ID: "before"})
	r.await(1, event{Kind: handled})
	r.until("the bus listens", func() bool { return proxy.SilenceListeners() > 0 })
	r.publish(task{ID: "during"})
	r.await(1, event{Kind: handled, ID: "during"})
	r.publish(task{ID: "after"})
	r.judge(ledger.NoFaults)
	if proxy.SilenceListeners() == 0 {
		t.Error("the bus has no new listener")
	}
}

func TestTheReplyToACommitIsLost(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		name            string
		callers         int
		withID, cancels bool
	}{
		{name: "alone", callers: 1},
		{name: "with an id", callers: 1, withID: true},
		{name: "one of 50 cancels", callers: 50, cancels: true},
		{name: "one of 50 with ids cancels", callers: 50, withID: true, cancels: true},
	} {
		t.Run(tc.name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, newPostgres(t), plain, inMemory)
			proxy, proxied := r.store.proxied(t)
			startLatecomer := r.addLatecomer()
			// The lease is long, so those that the lost commit took must be handed back.
			s := r.start(spec{Store: proxied}, msgflux.WithBufferedPublishing(time.Hour, tc.callers))
			// Only the insert has the payload; a look for duplicates has the id too.
			committed := proxy.SilenceCommit(`{"ID":"doomed`)
			impatient, cancel := context.WithCancel(t.Context())
			defer cancel()

			errs := make([]error, tc.callers)
			var callers sync.WaitGroup
			defer callers.Wait()
			for i := range errs {
				callers.Go(func() {
					ctx, job, opts := t.Context(), task{ID: fmt.Sprint("doomed", i)}, []msgflux.PublishOption(nil)
					if i == 0 {
						ctx = impatient
					}
					if tc.withID {
						opts = append(opts, msgflux.WithID(job.ID))
					}
					errs[i] = s.publish(ctx, job, opts...)
				})
				if i == 0 { // it goes first, so that the commit leases its message
					r.await(1, event{Kind: begun})
				}
			}
			r.until("the commit has happened", func() bool { return isClosed(committed) })
			consumers, err := r.admin().Consumers(t.Context())
			if err != nil || consumers[0].Name != latecomer || consumers[0].Pending != int64(tc.callers) {
				t.Errorf("the withheld reply was not that of the commit: %+v, %v", consumers, err)
			}
			if tc.cancels {
				cancel()
				r.await(1, event{Kind: errored})
			}
			proxy.CutSilent()
			callers.Wait()

			if tc.cancels {
				if !errors.Is(errs[0], context.Canceled) {
					t.Errorf("the caller who cancelled got %v", errs[0])
				}
				errs = errs[1:]
				// The repeat leaves out a caller who has left, so that message's lease is
				// not handed back. Let it lapse now, if it is the only one in its row.
				_, err := r.outside().sql.Exec(`
					UPDATE msgflux.deliveries d SET due = now() FROM msgflux.messages m
					WHERE m.payload = $1 AND d.mask = 1::bigint << (m.seq & 63)::int AND d.due = d.since + $2 * interval '1 second'`,
					[]byte(`{"ID":"doomed0"}`), longLease.Seconds())
				check(t, err)
			}
			check(t, errors.Join(errs...))
			// Had the repeat been taken for a user's duplicate, these would be missing.
			r.await(len(errs), event{Kind: handled, What: inMemory})
			startLatecomer()
			r.judge(ledger.NoFaults)
			r.await(1, event{Kind: callFailed, What: "Insert"})
		})
	}
}
