package groupcommit_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/internal/groupcommit"
	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/testkit"
	"github.com/msgflux-go/msgflux/store"
)

var errFull, errClosed = errors.New("full"), errors.New("closed")

// start runs a buffer whose inserts take a second, and reject the id "bad".
func start(t *testing.T, capacity int) (b *groupcommit.Buffer, stored func() []string) {
	var mu sync.Mutex
	var groups []string
	insert := func(_ context.Context, msgs []store.Message, _ int64) ([]store.Placement, error) {
		time.Sleep(time.Second)
		var ids string
		for _, msg := range msgs {
			ids += msg.ID
		}
		if strings.Contains(ids, "bad") {
			return nil, store.ErrRejected
		}
		mu.Lock()
		defer mu.Unlock()
		groups = append(groups, ids)
		return make([]store.Placement, len(msgs)), nil
	}
	group := loop.NewGroup()
	t.Cleanup(func() { group.Stop(context.Background()) })
	b = groupcommit.New(groupcommit.Config{
		Insert: insert, Reinsert: insert, NewToken: func() int64 { return 1 }, Ping: func(context.Context) error { return nil },
		Capacity: capacity, Goroutines: group, Closing: t.Context(), ErrFull: errFull, ErrClosed: errClosed,
	})
	group.Go(b.Run)
	return b, func() []string {
		mu.Lock()
		defer mu.Unlock()
		return slices.Sorted(slices.Values(groups))
	}
}

func request(id string) groupcommit.Request {
	return groupcommit.Request{Msgs: []store.Message{{ID: id}}, ChosenID: id, NoWait: true}
}

// commitAll commits the ids concurrently and in order, and returns those that failed.
func commitAll(t *testing.T, b *groupcommit.Buffer, ids ...string) (failed []string) {
	errs := make([]error, len(ids))
	for i, id := range ids {
		go func() { _, errs[i] = b.Commit(t.Context(), request(id)) }()
		synctest.Wait()
	}
	testkit.Pass(time.Minute)
	for i, err := range errs {
		if err != nil {
			failed = append(failed, ids[i])
		}
	}
	return failed
}

func TestRequestsThatArriveDuringACommitShareTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, stored := start(t, 4)
		testkit.Equal(t, "refused for want of room", commitAll(t, b, "a", "b", "c", "b", "d"), "[d]")
		testkit.Equal(t, "groups, of which none has an id twice", stored(), "[a b bc]")
	})
}

func TestOneRequestCannotFailItsGroup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, stored := start(t, 10)
		testkit.Equal(t, "failed", commitAll(t, b, "a", "b", "bad", "c"), "[bad]")
		testkit.Equal(t, "groups", stored(), "[a b c]")
	})
}

func TestAnswerFollowsACallerThatLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, _ := start(t, 1)
		req, answer := request("a"), make(chan int)
		req.Unattended = func(_ context.Context, placed []store.Placement, _ error) { answer <- len(placed) }
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		_, err := b.Commit(ctx, req)
		testkit.Equal(t, "the caller left", errors.Is(err, groupcommit.ErrCallerLeft), true)
		testkit.Equal(t, "placements", <-answer, 1)
	})
}
