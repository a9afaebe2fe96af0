package history

import (
	"context"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/testkit"
	"github.com/msgflux-go/msgflux/store"
)

// writes is a store that keeps what it is asked to record.
type writes struct {
	store.History
	got chan store.RecordRequest
}

func (w writes) Record(_ context.Context, req store.RecordRequest) error {
	w.got <- req
	return nil
}

// want takes the writes so far, and compares the tallies of the consumer "c".
func (w writes) want(t *testing.T, want ...store.Tally) {
	t.Helper()
	if len(w.got) != len(want) {
		t.Fatalf("got %d writes, want %d", len(w.got), len(want))
	}
	for _, tally := range want {
		if got := (<-w.got).Tallies["c"]; got != tally {
			t.Fatalf("got %+v, want %+v", got, tally)
		}
	}
}

func newRecorder() (*Recorder, writes) {
	w := writes{got: make(chan store.RecordRequest, 100)}
	return New(w, loop.NewOutage(slog.New(slog.DiscardHandler), "record history")), w
}

func TestItWritesEachMinuteAndSoonAfterTheFirstFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, w := newRecorder()
		go r.Run(t.Context())
		r.Add("c", store.Tally{Completed: 1, Dispatches: 1, Waited: 2, Ran: 3})
		r.Add("c", store.Tally{Expired: 1, Dispatches: 1, Waited: 2, Ran: 3})
		testkit.Pass(59 * time.Second)
		w.want(t)
		testkit.Pass(71 * time.Second)
		w.want(t, store.Tally{Completed: 1, Expired: 1, Dispatches: 2, Waited: 4, Ran: 6}, store.Tally{})

		r.Add("c", store.Tally{Failed: 1})
		testkit.Pass(troubleDelay)
		w.want(t, store.Tally{Failed: 1})
		r.Add("c", store.Tally{Dead: 1})
		testkit.Pass(40 * time.Second)
		w.want(t)
		testkit.Pass(15 * time.Second)
		w.want(t, store.Tally{Dead: 1})
	})
}

func TestFlushWritesOnlyWhatIsNew(t *testing.T) {
	r, w := newRecorder()
	r.Add("c", store.Tally{Completed: 1})
	r.Flush(t.Context())
	r.Flush(t.Context())
	w.want(t, store.Tally{Completed: 1})
}
