package pgstore

import (
	"sync"
	"time"
)

// A row takes its place in a queue when it is written, and becomes visible only at
// the commit. So a cursor must stay behind the start of every transaction that is
// still writing. Those are known by their locks on the tables. A session that only
// reads, or writes other tables, holds no cursor back however old its snapshot is.

const (
	lookEvery = 100 * time.Millisecond
	// Cursors pass a transaction that has been writing for this long, and are all
	// reset when it ends. Only the search for arrivals still waits for it, since finding
	// an arrival one claim late would let a later message of its key go first.
	slowWriter = 5 * time.Second
)

// writersSQL reads the clock and the sequences before it reads the locks. A
// transaction that it does not list will therefore write only later positions.
const writersSQL = `
	WITH present AS MATERIALIZED (
		SELECT (extract(epoch FROM {now} - {slack}) * 1000000)::bigint AS due,
			coalesce(pg_sequence_last_value({blocks}), 0) AS seq,
			coalesce(pg_sequence_last_value({touched_keys_id_seq}), 0) AS touch
	)
	SELECT due, seq, touch, ARRAY(
		SELECT virtualtransaction FROM pg_catalog.pg_locks
		WHERE mode = 'RowExclusiveLock' AND relation IN ({messages}, {deliveries}, {touched_keys}, {rewinds})
			AND database = (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database())
	) FROM present`

// horizon is a position before which all writes are visible, apart from those of
// slow writers.
type horizon struct {
	position
	resets int // how often a slow writer has ended
}

// writer is a transaction that may be adding work.
type writer struct {
	after position // it writes nothing earlier
	seen  time.Time
	slow  bool
}

// writerWatch follows the writing transactions, and so knows the horizon.
type writerWatch struct {
	mu       sync.Mutex
	horizon  horizon
	writers  map[string]writer
	last     position // what the latest look read
	nextLook time.Time
	looking  bool
}

func (w *writerWatch) current() horizon {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.horizon
}

// look adds writersSQL to t if a look is due. Call done when t has ended.
func (w *writerWatch) look(t *transaction) (done func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.looking || time.Now().Before(w.nextLook) {
		return func() {}
	}
	w.looking = true
	var present position
	var due int64
	var open []string
	each(t.add(writersSQL, nil), []any{&due, &present.seq, &present.touch, &open}, func() {
		present.due = time.UnixMicro(due)
		w.record(present, open, time.Now())
	})
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.looking = false
	}
}

// record takes in the result of a look.
func (w *writerWatch) record(present position, open []string, now time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	writers := make(map[string]writer, len(open))
	w.horizon.position, w.nextLook = present, now.Add(lookEvery)
	for _, id := range open {
		wr, known := w.writers[id]
		if !known {
			wr = writer{after: w.last, seen: now}
		}
		if wr.slow = now.Sub(wr.seen) >= slowWriter; wr.slow {
			w.nextLook = now // its end must be noticed by the next search
		} else if wr.after.due.Before(w.horizon.due) {
			w.horizon.due, w.horizon.touch = wr.after.due, wr.after.touch
		}
		w.horizon.seq = min(w.horizon.seq, wr.after.seq)
		writers[id] = wr
	}
	for id, wr := range w.writers {
		if _, stillOpen := writers[id]; wr.slow && !stillOpen {
			w.horizon.resets++
		}
	}
	w.writers, w.last = writers, present
}
