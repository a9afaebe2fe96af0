package lease

import (
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/internal/deque"
	"github.com/msgflux-go/msgflux/store"
)

// trials is the line of suspects.
type trials struct {
	mu      sync.Mutex
	waiting deque.Deque[*Lease]
	current *Lease
	closed  bool
}

// Detain takes a suspect: a delivery that may be the one that kills its process.
// Suspects run one at a time. Each is first charged a failure in the store, which its
// own outcome overwrites, so only the guilty one is left with the charge.
func (t *Table) Detain(l *Lease) {
	t.trials.mu.Lock()
	defer t.trials.mu.Unlock()
	l.suspect = true
	t.trials.waiting.PushBack(l)
	t.nextTrial()
}

// nextTrial charges the next suspect. Outcomes are written in order, so the last
// suspect is cleared before this one can end the process. trials.mu is held.
func (t *Table) nextTrial() {
	for (t.trials.current == nil || t.trials.closed) && t.trials.waiting.Len() > 0 {
		l := t.trials.waiting.PopFront()
		out := store.Outcome{Lease: l.Lease, Action: store.Release, Counts: l.Counts}
		// One that cannot run goes back at once, or each would keep the others waiting
		// for a write.
		if !t.trials.closed && !l.Lost(time.Now()) {
			t.trials.current, out.Action = l, store.Keep
			out.Counts.Attempts++
			out.Counts.Failures++
		}
		t.writer.submit(settlement{lease: l, outcome: out, awaited: true})
	}
}

func (t *Table) endTrial(l *Lease) {
	t.trials.mu.Lock()
	defer t.trials.mu.Unlock()
	if t.trials.current == l {
		t.trials.current = nil
		t.nextTrial()
	}
}

// ReleaseSuspects hands back the suspects that are waiting, and all later ones.
func (t *Table) ReleaseSuspects() {
	t.trials.mu.Lock()
	defer t.trials.mu.Unlock()
	t.trials.closed = true
	t.nextTrial()
}
