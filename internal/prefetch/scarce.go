package prefetch

import "time"

// A process that has no free slot still fetches one item, to wait for its turn. Some leases are
// scarce, such as a place under a shared limit or a hold's probe, and one that waits here keeps a
// process with free slots idle. So a full process lets the others claim first, and soon hands back
// a scarce item that has not started. It then tries again, since all of them may be full.

const (
	// yieldFor is how long a full process waits after each sign that there is work.
	yieldFor = 50 * time.Millisecond
	// maxYield bounds that wait when the signs keep coming.
	maxYield = 2 * time.Second
)

// scarcity is a queue's state for the above.
type scarcity struct {
	scarce       bool
	queued       time.Time // when scarce items were last accepted
	since, until time.Time // of the present wait
}

// yield puts off the next claim, if the process is full.
func (s *scarcity) yield(now time.Time) {
	if !s.scarce {
		return
	}
	if s.since.IsZero() {
		s.since = now
	}
	s.until = now.Add(min(yieldFor, s.since.Add(maxYield).Sub(now)))
}

func (s *scarcity) yielding(now time.Time) bool { return s.scarce && now.Before(s.until) }

// parked reports whether the queued items have waited too long.
func (s *scarcity) parked(now time.Time) bool { return s.scarce && now.Sub(s.queued) >= horizon }
