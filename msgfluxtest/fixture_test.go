package msgfluxtest_test

import (
	"context"
	"fmt"
	"io"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/msgfluxtest"
)

type (
	ping struct{ N int }
	pong struct{ N int }
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T any](t testing.TB, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func ignore[T any](context.Context, T) error { return nil }

func attempt(ctx context.Context) int {
	d, _ := msgflux.DeliveryFromContext(ctx)
	return d.Attempt
}

func adminOf(t *testing.T, h *msgfluxtest.Harness) *admin.Client {
	t.Helper()
	client, err := admin.New(h.Store)
	check(t, err)
	return client
}

// onBothClocks runs a test in real time and in a bubble.
func onBothClocks(t *testing.T, test func(t *testing.T)) {
	t.Parallel()
	t.Run("real", test)
	t.Run("fake", func(t *testing.T) { synctest.Test(t, test) })
}

// calls records the pings that a handler gets.
type calls struct {
	mu sync.Mutex
	ns []int
}

func (c *calls) handle(_ context.Context, p ping) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ns = append(c.ns, p.N)
	return nil
}

func (c *calls) got() []int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.ns)
}

// doomed stands in for a test that is meant to fail.
type doomed struct {
	testing.TB
	failures []string
	cleanups []func()
}

func (d *doomed) Errorf(format string, args ...any) {
	d.failures = append(d.failures, fmt.Sprintf(format, args...))
}

func (d *doomed) Fatalf(format string, args ...any) {
	d.Errorf(format, args...)
	runtime.Goexit()
}

func (d *doomed) Failed() bool      { return len(d.failures) > 0 }
func (d *doomed) Cleanup(fn func()) { d.cleanups = append(d.cleanups, fn) }
func (d *doomed) Output() io.Writer { return io.Discard }

// mustFail runs test and its cleanups, and wants one failure with all the phrases.
func mustFail(t *testing.T, test func(testing.TB), phrases ...string) {
	t.Helper()
	d := &doomed{TB: t}
	var wg sync.WaitGroup
	wg.Go(func() { test(d) })
	wg.Wait()
	for _, fn := range slices.Backward(d.cleanups) {
		wg.Go(fn)
		wg.Wait()
	}
	if len(d.failures) != 1 {
		t.Fatalf("got %d failures, want 1: %q", len(d.failures), d.failures)
	}
	t.Log(d.failures[0])
	for _, phrase := range phrases {
		if !strings.Contains(d.failures[0], phrase) {
			t.Errorf("the failure does not say %q", phrase)
		}
	}
}
