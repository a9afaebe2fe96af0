package prefetch_test

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/internal/prefetch"
	"github.com/msgflux-go/msgflux/internal/testkit"
	"github.com/msgflux-go/msgflux/store"
)

// rig is a budget whose handlers run until the test says so.
type rig struct {
	*prefetch.Budget
	queues   map[string]*prefetch.Queue
	free     int
	released int
}

type lane struct{}

func (lane) Limit() int     { return 100 }
func (lane) Running() int   { return 0 }
func (lane) Sleeping() int  { return 0 }
func (lane) Startable() int { return 100 }
func (lane) Signal()        {}

type item struct{ *rig }

func (item) Tenant() string { return "" }
func (i item) Release()     { i.released++ }

// newRig has a consumer with work in the store for each name.
func newRig(slots int, names ...string) *rig {
	r := &rig{free: slots, queues: map[string]*prefetch.Queue{}}
	r.Budget = prefetch.New(prefetch.Config{Slots: slots, FreeSlots: func() int { return r.free }, PollInterval: time.Hour})
	for _, name := range names {
		r.queues[name] = r.Add(name, 1<<20, 1, lane{})
		r.Wake(r.queues[name])
	}
	return r
}

// claim plans a claim and fills it, and describes it.
func (r *rig) claim() (got []string) {
	wants, _ := r.Plan(prefetch.Together)
	for _, w := range wants {
		got = append(got, fmt.Sprint(w.Queue.Name(), w.Limit))
		w.Queue.Claimed(prefetch.Claim{More: true, Track: prefetch.Together})
		w.Queue.Accept(w.Limit, prefetch.Load{Leases: w.Limit, Bytes: w.Limit}, slices.Repeat([]prefetch.Item{item{r}}, w.Limit))
	}
	return got
}

// start starts all that is queued.
func (r *rig) start() {
	for _, q := range r.queues {
		for ; q.Ready(); r.free-- {
			q.Take()
		}
	}
}

func TestFreeSlotsAreSharedInTurn(t *testing.T) {
	r := newRig(4, "a", "b", "c")
	testkit.Equal(t, "the first claim", r.claim(), "[a2 b1 c1]")
	testkit.Equal(t, "while that is queued", r.claim(), "[]")
	for _, want := range []string{"[a1]", "[b1]", "[c1]", "[a1]"} {
		r.start()
		r.free++
		testkit.Equal(t, "for one free slot", r.claim(), want)
	}
}

func TestInsertsAndClaimsHaveOneBudget(t *testing.T) {
	r := newRig(4, "a", "b")
	all := []int{0, 1, 2}
	offers := r.Offer(make([]store.Message, 3), []prefetch.Want{{Queue: r.queues["a"], Messages: all}})
	testkit.Equal(t, "leased on insert", offers[0].Messages, all)
	testkit.Equal(t, "left to claim", r.claim(), "[b1]")
}

func TestTurnoverIsFetchedAheadAndHandedBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(4, "a")
		for range 50 {
			r.queues["a"].Ran(item{r}, time.Now(), time.Millisecond)
		}
		testkit.Equal(t, "turnover and free slots", r.claim(), "[a54]")
		r.free = 0
		_, wait := r.Plan(prefetch.Together)
		testkit.Equal(t, "the next review", wait, "200ms")
		time.Sleep(time.Second)
		r.Plan(prefetch.Together)
		testkit.Equal(t, "handed back once nothing finishes", r.released, 53)
	})
}

func TestConsumersApartAreClaimedOneByOne(t *testing.T) {
	r := newRig(6, "a", "b", "c")
	r.queues["a"].Claimed(prefetch.Claim{More: true, Track: prefetch.Apart})
	r.queues["b"].Claimed(prefetch.Claim{More: true, Track: prefetch.Apart})
	wants, _ := r.Plan(prefetch.Apart)
	testkit.Equal(t, "apart", fmt.Sprint(len(wants), wants[0].Queue.Name()), "1a")
	testkit.Equal(t, "together, while that claim is under way", r.claim(), "[c6]")
}
