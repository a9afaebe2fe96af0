package batch

import (
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/testkit"
	"github.com/msgflux-go/msgflux/store"
)

var route = new(dispatch.Route)

// ending is an origin that keeps its job's result.
type ending struct{ dispatch.Result }

func (e *ending) Done(_ *dispatch.Job, r dispatch.Result) { e.Result = r }

func job(id string, bytes int) *dispatch.Job {
	return new(dispatch.Job).Init(&store.Message{ID: id, Payload: make([]byte, bytes)}, route, new(ending), 0)
}

// wantSealed takes all the sealed groups, and compares their ids.
func wantSealed(t *testing.T, c *Collector, want string) {
	t.Helper()
	var groups []string
	for jobs := c.Next(); jobs != nil; jobs = c.Next() {
		ids := ""
		for _, j := range jobs {
			ids += j.Msg.ID
		}
		groups = append(groups, ids)
	}
	if got := fmt.Sprint(groups); got != want {
		t.Fatalf("got the groups %s, want %s", got, want)
	}
}

func TestAGroupIsSealedBySizeBytesOrTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var ripe atomic.Int64
		c := New(2, time.Second, func() { ripe.Add(1) }, nil)
		c.Add(job("a", 1), "slow")
		c.Add(job("b", 1), "full")
		wantSealed(t, c, "[]")
		testkit.Pass(500 * time.Millisecond)
		c.Add(job("c", 1), "full")
		c.Add(job("d", dispatch.MaxBatchBytes), "large")
		c.Add(job("e", 1), "large")
		wantSealed(t, c, "[bc d]")
		for i, want := range []string{"[a]", "[e]"} {
			if testkit.Pass(500 * time.Millisecond); ripe.Load() != int64(i+1) {
				t.Fatalf("ripe was called %d times, want %d", ripe.Load(), i+1)
			}
			wantSealed(t, c, want)
		}
	})
}

func TestSealChoosesGroupsAndHurryTakesAll(t *testing.T) {
	c := New(10, time.Hour, func() {}, nil)
	for _, id := range []string{"a", "b", "c"} {
		c.Add(job(id, 1), id)
	}
	c.Seal(func(j *dispatch.Job) bool { return j.Msg.ID != "b" })
	wantSealed(t, c, "[a c]")
	c.Hurry()
	c.Add(job("d", 1), "d")
	wantSealed(t, c, "[b d]")
}

func TestAnOpenGroupKeepsNoOtherGroupAlive(t *testing.T) {
	c := New(2, time.Hour, func() {}, nil)
	defer c.Hurry()
	c.Add(job("a", 1), "slow")
	given := job("b", 1)
	gone := weak.Make(given)
	c.Add(given, "fast")
	c.Add(job("c", 1), "fast")
	wantSealed(t, c, "[bc]")
	if runtime.GC(); gone.Value() != nil {
		t.Fatal("the collector still holds a job that it has given out")
	}
}

func TestCloseEndsEverything(t *testing.T) {
	c, cause := New(10, time.Hour, func() {}, func() {}), errors.New("closed")
	filling, before, after := job("a", 1), job("b", 1), job("c", 1)
	c.Add(filling, "")
	c.Resume(before)
	if left := c.Close(cause); len(left) != 1 || left[0] != filling {
		t.Fatalf("Close returned %v", left)
	}
	c.Resume(after)
	for _, part := range []*dispatch.Job{before, after} {
		if r := part.Origin.(*ending); r.Verdict != dispatch.Interrupted || !errors.Is(r.Err, cause) {
			t.Errorf("the part %s ended with %+v", part.Msg.ID, r)
		}
	}
}
