package lease

import (
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/internal/deque"
	"github.com/msgflux-go/msgflux/store"
)

// trials is the suspects that wait to run, and the one that is running.
type trials struct {
	mu      sync.Mutex
	waiting deque.Deque[*Lease]
	current *Lease
	closed  bool
}

// QueueSuspect takes a suspect: a delivery that may be the one that kills its process.
// Suspects run one at a time. A failure is first recorded for each in the store. Its
// own outcome overwrites that, so the failure stays only if the process dies meanwhile.
func (t *Table) QueueSuspect(l *Lease) {
	t.trials.mu.Lock()
	defer t.trials.mu.Unlock()
	l.suspect = true
	t.trials.waiting.PushBack(l)
	t.nextTrial()
}

// nextTrial records the next suspect's failure, and conclude lets it run once that is
// written. Outcomes are written in order, so the previous suspect's is stored before
// this one can end the process. trials.mu is held.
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
		t.writer.submit(settlement{lease: l, outcome: out, haste: Awaited})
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
