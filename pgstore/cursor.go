package pgstore

import (
	"context"
	"sync"
	"time"
)

// While any session holds an old snapshot, vacuum cannot remove the index entries
// of finished work, and a search from the start of a queue has to step over all of
// them. So each process keeps a cursor for each queue that it reads, and searches
// from there. Three things keep work from being left behind a cursor:
//
//   - A cursor never passes the horizon, which is a point before which every
//     transaction's writes are visible. See horizon.go.
//   - A statement that gives a row a place further back than {slack} adds a row to
//     the rewinds table, and a search starts from the earliest recent rewind.
//   - Now and then a check in the background looks behind the cursor, and resets it
//     if anything is there. That covers a crash, a clock that is set back, and
//     processes that write no rewinds.

const (
	// The check behind a cursor rests for this many times as long as it took,
	// and for at least minCheckRest.
	checkRestFactor = 50
	minCheckRest    = time.Second
	checkTimeout    = time.Minute
)

// position is a point in each of the orders in which work is read.
type position struct {
	due   time.Time // of claimable runs, or of schedules
	seq   int64     // of runs that have arrived for their keys' lines
	touch int64     // of rows in touched_keys
}

// found is the first work that a search saw in each order, or nil for none.
type found struct{ due, seq, touch *int64 }

// stopAt returns p, moved back to any work that was found before it.
func (p position) stopAt(f found) position {
	if f.due != nil && time.UnixMicro(*f.due).Before(p.due) {
		p.due = time.UnixMicro(*f.due)
	}
	if f.seq != nil {
		p.seq = min(p.seq, *f.seq)
	}
	if f.touch != nil {
		p.touch = min(p.touch, *f.touch)
	}
	return p
}

// bookmark is where a search starts. The zero value is the start of the queue.
type bookmark struct {
	from    position
	horizon horizon // as it was before the search that gave this bookmark
}

// addTo gives a statement the parameters that tell it where to start.
func (b bookmark) addTo(p params) params {
	p["from_due"], p["from_seq"], p["from_touch"], p["rewinds_from"] = b.from.due, b.from.seq, b.from.touch, b.horizon.due
	return p
}

// cursor keeps one queue's bookmark between calls.
type cursor struct {
	mu        sync.Mutex
	bookmark  bookmark
	reset     bool // the check found work behind the bookmark
	nextCheck time.Time
}

// search is one use of a cursor.
type search struct {
	cursor *cursor
	start  bookmark
	next   horizon
}

func (c *cursor) search(h horizon) search {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.reset || c.bookmark.horizon.resets != h.resets {
		c.bookmark, c.reset = bookmark{}, false
	}
	return search{cursor: c, start: c.bookmark, next: h}
}

// finish moves the cursor to the first work that the search saw, or to the horizon.
func (s search) finish(f found) {
	s.cursor.mu.Lock()
	defer s.cursor.mu.Unlock()
	s.cursor.bookmark = bookmark{from: s.next.stopAt(f), horizon: s.next}
}

// checkBehind starts the check behind a search's bookmark, if one is due. The
// statement reports whether there is work before the bookmark.
func (s *Store) checkBehind(done search, template string, p params) {
	c := done.cursor
	c.mu.Lock()
	defer c.mu.Unlock()
	started := time.Now()
	if done.start.from.due.IsZero() {
		c.nextCheck = started.Add(minCheckRest) // this search has just looked everywhere
	}
	if started.Before(c.nextCheck) {
		return
	}
	c.nextCheck = started.Add(checkTimeout)

	var behind bool
	t := s.begin(relaxed)
	into(t.add(template, c.bookmark.addTo(p)), &behind)
	go func() {
		ctx, cancel := context.WithTimeout(s.open, checkTimeout)
		defer cancel()
		rest := minCheckRest
		if t.commit(ctx, s.pool, "check behind a cursor") == nil {
			rest = min(max(rest, checkRestFactor*time.Since(started)), 10*checkTimeout)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.reset, c.nextCheck = c.reset || behind, time.Now().Add(rest)
	}()
}
