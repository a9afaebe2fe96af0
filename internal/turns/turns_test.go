package turns_test

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/internal/turns"
	"github.com/msgflux-go/msgflux/store"
)

var start = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

func TestBucketRefillsToItsCapacityAndPaysItsDebt(t *testing.T) {
	t.Parallel()
	l := store.Limit{PerSecond: 100, Burst: 3} // the slack adds 2
	var b turns.Bucket
	if got := b.Available(l, start); got != 5 {
		t.Errorf("a new bucket has %d tokens, want 5", got)
	}
	b.Take(l, start, 7)
	for after, want := range map[time.Duration]int{-time.Hour: 0, 0: 0, 29 * time.Millisecond: 0, 45 * time.Millisecond: 2, time.Hour: 5} {
		if got := b.Available(l, start.Add(after)); got != want {
			t.Errorf("after %v it has %d tokens, want %d", after, got, want)
		}
	}
	got := [2]time.Duration{b.UntilToken(l, start), b.UntilFull(l, start)}
	for i, want := range [2]time.Duration{30 * time.Millisecond, 70 * time.Millisecond} {
		if (got[i] - want).Abs() > time.Nanosecond {
			t.Errorf("the waits until a token and until full are %v, want %v at %d", got, want, i)
		}
	}
}

func TestBucketWithoutARateNeverRunsOut(t *testing.T) {
	t.Parallel()
	l := store.Limit{Concurrency: 1}
	var b turns.Bucket
	b.Take(l, start, 10)
	if b != (turns.Bucket{}) || b.Available(l, start) != math.MaxInt32 || b.UntilToken(l, start) != 0 {
		t.Errorf("the bucket is %+v, with %d tokens and a wait of %v", b, b.Available(l, start), b.UntilToken(l, start))
	}
}

func TestClockThatIsSetBackEarnsNothing(t *testing.T) {
	t.Parallel()
	l := store.Limit{PerSecond: 1, Burst: 2}
	var b turns.Bucket
	b.Take(l, start, 1)
	b.Take(l, start.Add(-time.Hour), 1)
	if got := b.Available(l, start); got != 0 {
		t.Errorf("it has %d tokens, want 0", got)
	}
	if got := b.UntilToken(l, start.Add(-time.Hour)); got < time.Hour {
		t.Errorf("the wait is %v, want over an hour", got)
	}
}

func TestTokenIsThereAfterTheWaitAndNotLongBefore(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 2))
	for range 20_000 {
		l := store.Limit{PerSecond: math.Pow(10, -6+15*random.Float64()), Burst: 1 << random.IntN(30)}
		var b turns.Bucket
		b.Take(l, start, b.Available(l, start)+random.IntN(1<<random.IntN(30)))
		now := start.Add(time.Duration(random.Int64N(1 << random.IntN(50))))

		wait := b.UntilToken(l, now)
		early := wait - wait/1e9 - time.Microsecond
		switch {
		case wait < 0 || wait > turns.MaxWait || (wait == 0) != (b.Available(l, now) > 0):
			t.Fatalf("%+v under %+v has %d tokens and a wait of %v", b, l, b.Available(l, now), wait)
		case wait < turns.MaxWait && b.Available(l, now.Add(wait)) == 0:
			t.Fatalf("%+v under %+v has no token after its wait of %v", b, l, wait)
		case early > 0 && b.Available(l, now.Add(early)) > 0:
			t.Fatalf("%+v under %+v has a token well before its wait of %v", b, l, wait)
		}
	}
}

func TestQueueGoesByRunningAndThenByLastTurn(t *testing.T) {
	t.Parallel()
	var q turns.Queue[string]
	q.Add("a", turns.Standing{Running: 2, LastTurn: 1})
	q.Add("b", turns.Standing{LastTurn: 3})
	gone := q.Add("x", turns.Standing{})
	q.Add("c", turns.Standing{LastTurn: 2})
	gone.Remove()
	gone.Remove()

	order := ""
	for turn := range int64(10) {
		p := q.First()
		p.Remove()
		order += p.Tenant
		q.Add(p.Tenant, turns.Standing{Running: p.Standing.Running + 1, LastTurn: 4 + turn})
	}
	if want := "cbcbacbacb"; order != want {
		t.Errorf("the turns went %s, want %s", order, want)
	}
	if p := new(turns.Queue[string]).First(); p != nil {
		t.Errorf("an empty queue has %+v first", p)
	}
}
