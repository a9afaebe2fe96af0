package simulation

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// This file checks the promises that the ledger does not know: those about time, about
// broadcasts, and about what an operator has done.

// cancelTime is how soon a leased delivery must stop once it is cancelled.
const cancelTime = time.Second

// journal has what those checks need. Its maps are by message id, unless they say otherwise.
type journal struct {
	reads atomic.Int64 // of the log, that found broadcasts

	mu         sync.Mutex
	begun      map[string]time.Duration // when its publish began
	firstOfKey map[string]time.Duration // by key: when its first publish began
	bad        map[string]bool
	expiresBy  map[string]time.Duration
	owed       []string // the broadcasts that were confirmed
	got        map[*node]map[string]bool
	lastGap    map[*node]time.Duration
	tasks      []string
	stops      map[string]stop
	backfills  map[string]time.Duration
}

// stop is an operator's cancel or erase of a task.
type stop struct {
	how    string
	at     time.Duration
	leased bool // some process may have had the task at the time
}

func newJournal() *journal {
	return &journal{
		begun: map[string]time.Duration{}, firstOfKey: map[string]time.Duration{}, bad: map[string]bool{}, expiresBy: map[string]time.Duration{},
		got: map[*node]map[string]bool{}, lastGap: map[*node]time.Duration{}, stops: map[string]stop{}, backfills: map[string]time.Duration{},
	}
}

// lock is for defer: it takes the lock, and returns the function that releases it.
func (j *journal) lock() (unlock func()) {
	j.mu.Lock()
	return j.mu.Unlock
}

func (j *journal) isBad(id string) bool {
	defer j.lock()()
	return j.bad[id]
}

func (j *journal) addTask(id string) {
	defer j.lock()()
	j.tasks = append(j.tasks, id)
}

func (j *journal) taskIDs() []string {
	defer j.lock()()
	return slices.Clone(j.tasks)
}

func (w *world) published(msg body) {
	j := w.journal
	defer j.lock()()
	j.begun[msg.ID], j.bad[msg.ID] = w.now(), msg.Bad
	if _, known := j.firstOfKey[msg.Key]; !known {
		j.firstOfKey[msg.Key] = w.now()
	}
}

func (w *world) expiresWithin(id string, ttl time.Duration) {
	defer w.journal.lock()()
	w.journal.expiresBy[id] = w.now() + ttl
}

func (w *world) checkExpiry(consumer, id string) {
	defer w.journal.lock()()
	if by, expires := w.journal.expiresBy[id]; expires && w.now() > by {
		w.complain("%s/%s was called %v after it had expired", consumer, id, w.now()-by)
	}
}

func (w *world) checkQuiet(msg edit) {
	j := w.journal
	defer j.lock()()
	if due := min(j.begun[msg.ID]+quiet, j.firstOfKey[msg.Key]+maxWait); w.now() < due {
		w.complain("%s/%s ran %v before its key was quiet", settled, msg.ID, due-w.now())
	}
}

func (w *world) owesEveryNode(batch []news) {
	defer w.journal.lock()()
	for _, msg := range batch {
		w.journal.owed = append(w.journal.owed, msg.ID)
	}
}

// gotBroadcast records that a node has handled a broadcast, or reported that it dropped it.
func (w *world) gotBroadcast(n *node, id string) {
	j := w.journal
	defer j.lock()()
	if j.got[n] == nil {
		j.got[n] = map[string]bool{}
	}
	if j.got[n][id] {
		w.complain("%s got the broadcast %s twice", n.name, id)
	}
	j.got[n][id] = true
}

func (w *world) heardOfGap(n *node) {
	if !w.faulted.Load() {
		w.complain("%s heard of a gap with no fault", n.name)
	}
	defer w.journal.lock()()
	w.journal.lastGap[n] = w.now()
}

// missingBroadcast describes one that a running node is still owed, if there is any.
func (w *world) missingBroadcast() string {
	j := w.journal
	defer j.lock()()
	for slot := range w.current {
		n := w.current[slot].Load()
		if n == nil {
			continue
		}
		since := n.serving.Load()
		gap, heard := j.lastGap[n]
		for _, id := range j.owed {
			if since != nil && *since < j.begun[id] && !j.got[n][id] && (!heard || gap < j.begun[id]) {
				return fmt.Sprintf("%s, which has neither got the broadcast %s nor heard of a gap", n.name, id)
			}
		}
	}
	return ""
}

func (w *world) stopped(id string, s stop) {
	w.logf("%s is %s; leased: %v", id, s.how, s.leased)
	w.ledger.Excuse(tasks, id)
	defer w.journal.lock()()
	s.at = w.now()
	w.journal.stops[id] = s
}

func (w *world) backfilled(id string) {
	defer w.journal.lock()()
	w.journal.backfills[id] = w.now()
}

// checkJournal is for the end of a run.
func (w *world) checkJournal() {
	for id, s := range w.journal.stops {
		for _, r := range w.runs[tasks+"/"+id] {
			// A bus whose link has been harmed may not have been able to find out.
			if !s.leased && r.to > s.at || !r.node.harmed.Load() && r.to > s.at+cancelTime {
				w.complain("%v ran after it was %s at %v", r, s.how, s.at)
			}
		}
	}
	for id, at := range w.journal.backfills {
		if !slices.ContainsFunc(w.runs[index+"/"+id], func(r run) bool { return r.from >= at }) {
			w.complain("%s/%s did not run after its backfill at %v", index, id, at)
		}
	}
}
