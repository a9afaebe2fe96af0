package msgflux_test

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/store"
)

// slowInserts makes each insert take d, and returns the record of their starts.
func slowInserts(f *faulty, d time.Duration) *record[time.Time] {
	starts := new(record[time.Time])
	f.set(func(_ context.Context, method string, call func() error) error {
		if method == "Insert" {
			starts.add(time.Now())
			time.Sleep(d)
		}
		return call()
	})
	return starts
}

// publishAll publishes n pings at once and returns their errors.
func publishAll(n int, publish func(i int) error) []error {
	errs := make([]error, n)
	var wg sync.WaitGroup
	for i := range errs {
		wg.Go(func() { errs[i] = publish(i) })
	}
	wg.Wait()
	return errs
}

func TestConcurrentPublishesShareACommit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, f := faultyRig(t)
		got := r.collect("c", msgflux.AtLeastOnce)
		r.start()
		inserts := slowInserts(f, 10*time.Millisecond)
		ok(t, errors.Join(publishAll(100, func(i int) error { return r.Publish(t.Context(), ping{i}) })...))
		between(t, "commits", inserts.count(), 1, 2)
		pass(time.Second)
		equal(t, "handled", got.count(), 100)
	})
}

func TestBufferedPublishingHoldsUntilIntervalOrThreshold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, msgflux.WithBufferedPublishing(time.Second, 5))
		r.collect("c", msgflux.AtLeastOnce)
		r.start()
		for n, want := range map[int]time.Duration{1: time.Second, 4: time.Second, 5: 0} {
			began := time.Now()
			ok(t, errors.Join(publishAll(n, func(i int) error { return r.Publish(t.Context(), ping{i}) })...))
			equal(t, "wait of "+strconv.Itoa(n), time.Since(began), want)
		}
	})
}

func TestFullBufferPushesBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, f := faultyRig(t, msgflux.WithMaxBufferedMessages(2))
		durable, memory := r.collect("durable", msgflux.AtLeastOnce), r.collect("memory", msgflux.AtMostOnce)
		r.start()
		slowInserts(f, time.Second)
		var errs record[error]
		for i := range 3 {
			go func() { errs.add(r.Publish(t.Context(), ping{i})) }()
			synctest.Wait()
		}
		is(t, r.Publish(t.Context(), ping{9}, msgflux.NoWait()), msgflux.ErrFull)
		equal(t, "memory copies before the commit", memory.count(), 0)
		pass(5 * time.Second)
		errs.want(t, nil, nil, nil)
		equal(t, "copies", durable.count()+memory.count(), 6)
	})
}

func TestOneCallerCannotFailItsGroup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, f := faultyRig(t, msgflux.WithBufferedPublishing(time.Second, 50))
		got := r.collect("c", msgflux.AtLeastOnce)
		r.start()
		slowInserts(f, 100*time.Millisecond)
		impatient, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		errs := publishAll(50, func(i int) error {
			switch i {
			case 0:
				return r.Publish(impatient, ping{i})
			case 1:
				return r.Publish(t.Context(), ping{i}, msgflux.WithKey("refused"))
			}
			return r.Publish(t.Context(), ping{i})
		})
		is(t, errs[0], context.DeadlineExceeded)
		is(t, errs[1], store.ErrRejected)
		ok(t, errors.Join(errs[2:]...))
		pass(time.Second)
		equal(t, "others handled", len(slices.DeleteFunc(got.all(), func(n int) bool { return n == 0 })), 48)
	})
}

func TestGroupIsSplitOnlyIfItFailsWhileTheStoreIsThere(t *testing.T) {
	const publishers = 10
	for name, c := range map[string]struct{ failures, inserts int }{
		"an outage that ends just after a repeat": {2, 2 + 1},
		"a failure between two good pings":        {3, 3 + publishers},
	} {
		bubble(t, name, func(t *testing.T) {
			r, f := faultyRig(t, msgflux.WithBufferedPublishing(time.Second, publishers))
			got := r.collect("c", durably)
			r.start()
			var inserts record[string]
			f.set(func(_ context.Context, method string, call func() error) error {
				if method == "Insert" && inserts.add(method) <= c.failures {
					return errBoom
				}
				return call()
			})
			ok(t, errors.Join(publishAll(publishers, func(i int) error { return r.Publish(t.Context(), ping{i}) })...))
			pass(time.Second)
			equal(t, "inserts", inserts.count(), c.inserts)
			equal(t, "handled", got.count(), publishers)
		})
	}
}

func TestLostCommitReplyIsNoDuplicate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, f := faultyRig(t)
		durable, memory := r.collect("durable", msgflux.AtLeastOnce), r.collect("memory", msgflux.AtMostOnce)
		r.start()
		for i, opts := range [][]msgflux.PublishOption{nil, {msgflux.WithID("chosen")}} {
			f.set(func(_ context.Context, method string, call func() error) error {
				err := call()
				if method == "Insert" {
					f.set(nil)
					return errBoom
				}
				return err
			})
			r.send(ping{i}, opts...)
		}
		durable.want(t, 0, 1)
		memory.want(t, 0, 1)
	})
}

func TestAbandonedPublishIsNotStoredAfterANewerOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, f := faultyRig(t)
		got := r.collect("c", msgflux.AtLeastOnce, msgflux.LatestOnly())
		r.start()
		f.fail("Insert")
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		is(t, r.Publish(ctx, ping{1}, msgflux.WithKey("k")), context.DeadlineExceeded)
		f.set(nil)
		r.send(ping{2}, msgflux.WithKey("k"))
		pass(time.Minute)
		got.want(t, 2)
	})
}

func TestMemoryCopiesFollowACommitThatTheCallerLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, f := faultyRig(t)
		durable, memory := r.collect("durable", msgflux.AtLeastOnce), r.collect("memory", msgflux.AtMostOnce)
		r.start()
		slowInserts(f, time.Second)
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		is(t, r.Publish(ctx, ping{1}, msgflux.WithID("a")), context.DeadlineExceeded)
		r.send(ping{1}, msgflux.WithID("a"))
		durable.want(t, 1)
		memory.want(t, 1)
	})
}

func TestOutageFailsPublishesAfterTenSeconds(t *testing.T) {
	for name, hook := range map[string]func(context.Context, string, func() error) error{
		"refusing": func(context.Context, string, func() error) error { return errBoom },
		"silent":   func(ctx context.Context, _ string, _ func() error) error { <-ctx.Done(); return ctx.Err() },
	} {
		bubble(t, name, func(t *testing.T) {
			r, f := faultyRig(t, msgflux.WithChannelCapacity(100))
			durable, memory := r.collect("durable", msgflux.AtLeastOnce), r.collect("memory", msgflux.AtMostOnce)
			r.start()
			f.set(hook)
			began := time.Now()
			for _, err := range publishAll(100, func(i int) error { return r.Publish(t.Context(), ping{i}) }) {
				says(t, err, "may or may not be stored")
			}
			between(t, "wait", time.Since(began), 9*time.Second, 10*time.Second)
			says(t, r.Health(t.Context()), "store is not available")

			pass(10 * time.Minute)
			between(t, "log lines in ten minutes", r.log.count("level=ERROR"), 1, 35)
			f.set(nil)
			pass(10 * time.Second)
			ok(t, r.Health(t.Context()))
			r.send(ping{100}, msgflux.NoWait())
			durable.want(t, 100)
			memory.want(t, 100)
		})
	}
}
