package msgflux_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/testkit"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

// These tests run in synctest bubbles, where sleeping is free and exact, and a
// goroutine that outlives its test fails it.

type (
	ping struct{ N int }
	pong struct{ N int }
	blob struct{ Text string }
)

var errBoom = errors.New("boom")

func bubble(t *testing.T, name string, fn func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { synctest.Test(t, fn) })
}

// both runs a test for each guarantee.
func both(t *testing.T, fn func(*testing.T, msgflux.Semantics)) {
	t.Helper()
	bubble(t, "AtMostOnce", func(t *testing.T) { fn(t, msgflux.AtMostOnce) })
	bubble(t, "AtLeastOnce", func(t *testing.T) { fn(t, msgflux.AtLeastOnce) })
}

var pass = testkit.Pass

func ok(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func is(t testing.TB, err, target error) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Fatalf("got error %v, want %v", err, target)
	}
}

func says(t testing.TB, err error, part string) {
	t.Helper()
	if err == nil || !strings.HasPrefix(err.Error(), "msgflux: ") || !strings.Contains(err.Error(), part) {
		t.Fatalf("got error %v, want one from msgflux that says %q", err, part)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func between[T int | time.Duration](t testing.TB, what string, got, low, high T) {
	t.Helper()
	if got < low || got > high {
		t.Fatalf("%s: got %v, want %v to %v", what, got, low, high)
	}
}

// record is a list that handlers append to.
type record[T comparable] struct {
	mu    sync.Mutex
	items []T
}

func (r *record[T]) add(v T) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.items = append(r.items, v)
	return len(r.items)
}

func (r *record[T]) all() []T {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.items)
}

func (r *record[T]) count() int { return len(r.all()) }

func (r *record[T]) want(t testing.TB, want ...T) {
	t.Helper()
	if got := r.all(); !slices.Equal(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

type logBuffer struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.buf.Write(p)
}

func (l *logBuffer) count(part string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Count(l.buf.String(), part)
}

// rig is a bus that is shut down with its test.
type rig struct {
	*msgflux.Bus
	t     *testing.T
	store store.Store
	log   logBuffer
	drops record[*msgflux.Drop]
}

func newRig(t *testing.T, opts ...msgflux.Option) *rig { return rigOn(t, memstore.New(), opts...) }

func rigOn(t *testing.T, st store.Store, opts ...msgflux.Option) *rig {
	t.Helper()
	r := &rig{t: t, store: st}
	defaults := []msgflux.Option{
		msgflux.WithLogger(slog.New(slog.NewTextHandler(&r.log, nil))),
		msgflux.WithDropHandler(func(_ context.Context, d msgflux.Drop) { r.drops.add(&d) }),
	}
	if st != nil {
		defaults = append(defaults, msgflux.WithStore(st))
	}
	var err error
	r.Bus, err = msgflux.New(append(defaults, opts...)...)
	ok(t, err)
	t.Cleanup(func() { _ = r.stopWithin(time.Minute) })
	return r
}

func (r *rig) stopWithin(d time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	defer cancel()
	return r.Shutdown(ctx)
}

func on[T any](r *rig, name string, s msgflux.Semantics, c msgflux.Consumer[T], opts ...msgflux.ConsumerOption) {
	r.t.Helper()
	ok(r.t, msgflux.Register(r.Bus, name, s, c, opts...))
}

// collect registers a consumer that records the pings it gets.
func (r *rig) collect(name string, s msgflux.Semantics, opts ...msgflux.ConsumerOption) *record[int] {
	r.t.Helper()
	got := new(record[int])
	on(r, name, s, func(_ context.Context, p ping) error { got.add(p.N); return nil }, opts...)
	return got
}

// stall is collect with a handler that then waits until it is released.
func (r *rig) stall(name string, s msgflux.Semantics, opts ...msgflux.ConsumerOption) (got *record[int], release func()) {
	r.t.Helper()
	got, gate := new(record[int]), make(chan struct{})
	on(r, name, s, func(ctx context.Context, p ping) error {
		got.add(p.N)
		select {
		case <-gate:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}, opts...)
	return got, func() { close(gate); pass(time.Second) }
}

func (r *rig) start() *rig {
	r.t.Helper()
	ok(r.t, r.Start(r.t.Context()))
	synctest.Wait()
	return r
}

func (r *rig) send(msg any, opts ...msgflux.PublishOption) {
	r.t.Helper()
	ok(r.t, r.Publish(r.t.Context(), msg, opts...))
	synctest.Wait()
}

func pings(n int) []ping {
	list := make([]ping, n)
	for i := range list {
		list[i].N = i
	}
	return list
}

func (r *rig) admin() store.Admin { return r.store.Capabilities().Admin }

func (r *rig) status(consumer string) store.ConsumerStatus {
	r.t.Helper()
	all, err := r.admin().Consumers(r.t.Context())
	ok(r.t, err)
	return all[slices.IndexFunc(all, func(c store.ConsumerStatus) bool { return c.Name == consumer })]
}

func (r *rig) dead() []store.DeadLetter {
	r.t.Helper()
	dead, err := r.admin().DeadLetters(r.t.Context(), store.DeadLettersRequest{Limit: 1000})
	ok(r.t, err)
	return dead
}

// lost returns the cause of the one message that was dropped or dead-lettered.
func (r *rig) lost(s msgflux.Semantics) string {
	r.t.Helper()
	if s == msgflux.AtLeastOnce {
		equal(r.t, "dead letters", len(r.dead()), 1)
		return r.dead()[0].Failure.Error
	}
	equal(r.t, "drops", r.drops.count(), 1)
	return r.drops.all()[0].Err.Error()
}

func contains(t testing.TB, text, part string) {
	t.Helper()
	if !strings.Contains(text, part) {
		t.Fatalf("%q does not contain %q", text, part)
	}
}

// faulty passes a store's required methods, Fates and Schedule through a hook, which gets
// the method's name and the call to make. It has no fast path.
type faulty struct {
	store.Store
	mu   sync.Mutex
	hook func(ctx context.Context, method string, call func() error) error
}

func (f *faulty) set(hook func(ctx context.Context, method string, call func() error) error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.hook = hook
}

// fail makes the named methods, or all, fail without effect.
func (f *faulty) fail(methods ...string) {
	f.set(func(_ context.Context, method string, call func() error) error {
		if len(methods) == 0 || slices.Contains(methods, method) {
			return errBoom
		}
		return call()
	})
}

func through[Req, Res any](ctx context.Context, f *faulty, method string, call func(context.Context, Req) (Res, error), req Req) (res Res, err error) {
	f.mu.Lock()
	hook := f.hook
	f.mu.Unlock()
	if hook == nil {
		return call(ctx, req)
	}
	err = hook(ctx, method, func() (err error) { res, err = call(ctx, req); return err })
	return res, err
}

func (f *faulty) Subscribe(ctx context.Context, req store.SubscribeRequest) (store.SubscribeResult, error) {
	return through(ctx, f, "Subscribe", f.Store.Subscribe, req)
}

func (f *faulty) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, error) {
	for _, m := range req.Messages {
		if m.Key == "refused" {
			return store.InsertResult{}, store.ErrRejected
		}
	}
	return through(ctx, f, "Insert", f.Store.Insert, req)
}

func (f *faulty) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	return through(ctx, f, "Claim", f.Store.Claim, req)
}

func (f *faulty) Renew(ctx context.Context, req store.RenewRequest) (store.FencedResult, error) {
	return through(ctx, f, "Renew", f.Store.Renew, req)
}

func (f *faulty) Settle(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
	return through(ctx, f, "Settle", f.Store.Settle, req)
}

func (f *faulty) Purge(ctx context.Context, req store.PurgeRequest) (store.PurgeResult, error) {
	return through(ctx, f, "Purge", f.Store.Purge, req)
}

func (f *faulty) Capabilities() store.Capabilities {
	caps := f.Store.Capabilities()
	caps.Leaser, caps.Transactions = nil, faultyFates{caps.Transactions, f}
	caps.Scheduler = faultySchedule{caps.Scheduler, f}
	return caps
}

type faultySchedule struct {
	store.Scheduler
	faulty *faulty
}

func (f faultySchedule) Schedule(ctx context.Context, req store.ScheduleRequest) (store.Placement, error) {
	return through(ctx, f.faulty, "Schedule", f.Scheduler.Schedule, req)
}

type faultyFates struct {
	store.Transactions
	faulty *faulty
}

func (f faultyFates) Fates(ctx context.Context, receipts []store.Receipt) ([]store.Fate, error) {
	return through(ctx, f.faulty, "Fates", f.Transactions.Fates, receipts)
}

func faultyRig(t *testing.T, opts ...msgflux.Option) (*rig, *faulty) {
	f := &faulty{Store: memstore.New()}
	return rigOn(t, f, opts...), f
}

// bare is a store with no capabilities.
type bare struct{ store.Store }

func (bare) Capabilities() store.Capabilities { return store.Capabilities{} }
