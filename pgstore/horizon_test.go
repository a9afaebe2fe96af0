package pgstore

import (
	"testing"
	"time"
)

func TestTheHorizonStaysBehindOpenWritersUntilTheyAreSlow(t *testing.T) {
	start := time.Now()
	at := func(second int64) position {
		if second == 0 {
			return position{}
		}
		return position{due: start.Add(time.Duration(second) * time.Second), seq: second, touch: second}
	}
	var w writerWatch
	var c cursor
	for _, look := range []struct {
		second  int64
		open    []string
		horizon int64
		arrival int64 // the horizon among arrivals
		reset   bool
	}{
		{1, []string{"older than the store"}, 0, 0, false},
		{2, nil, 2, 2, false},
		{3, []string{"a"}, 2, 2, false},
		{4, []string{"b", "a"}, 2, 2, false},
		{5, []string{"b"}, 3, 3, false},
		{9, []string{"b", "c"}, 5, 3, false}, // b has become slow
		{10, []string{"b"}, 10, 3, false},
		{11, nil, 11, 11, true},
		{12, nil, 12, 12, false},
	} {
		before := w.current().position
		w.record(at(look.second), look.open, at(look.second).due)
		want := at(look.horizon)
		want.seq = look.arrival
		if got := w.current().position; got != want {
			t.Fatalf("at second %d the horizon is at %v, want %v", look.second, got, want)
		}
		if look.reset {
			before = position{}
		}
		search := c.search(w.current())
		if search.start.from != before {
			t.Fatalf("at second %d a search starts from %d, want %d", look.second, search.start.from.seq, before.seq)
		}
		search.finish(found{})
	}
}

func TestACursorStopsAtWorkThatIsLeft(t *testing.T) {
	h := horizon{position: position{due: time.UnixMicro(100), seq: 100, touch: 100}}
	var c cursor
	c.search(h).finish(found{due: new(int64(7)), seq: new(int64(500)), touch: new(int64(9))})
	if got, want := c.search(h).start.from, (position{due: time.UnixMicro(7), seq: 100, touch: 9}); got != want {
		t.Errorf("the next search starts from %v, want %v", got, want)
	}
}
