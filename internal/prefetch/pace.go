package prefetch

import "time"

const (
	// horizon is how far ahead, in handlers' time, a consumer fetches.
	horizon     = 200 * time.Millisecond
	maxTurnover = 4096
	// slowDispatch is the length of a dispatch beside which the time for a claim does not matter.
	slowDispatch = 25 * time.Millisecond
)

// pace measures how fast a consumer gets through its work.
type pace struct {
	start             time.Time // of the current period, which lasts horizon
	current, previous int       // dispatches ended in it and in the one before
	average           time.Duration
	lastTurnover      int
}

func (p *pace) record(now time.Time, took time.Duration) {
	p.advance(now)
	p.current++
	if p.average == 0 {
		p.average = took
	}
	p.average += (took - p.average) / 16
}

func (p *pace) advance(now time.Time) {
	switch age := now.Sub(p.start); {
	case age >= 2*horizon:
		p.start, p.current, p.previous = now, 0, 0
	case age >= horizon:
		p.start, p.current, p.previous = p.start.Add(horizon), 0, p.current
	}
}

// turnover returns how many items the consumer will get through within the
// horizon: what it has lately, but no more than its handlers' duration allows.
func (p *pace) turnover(now time.Time, concurrency int) int {
	p.advance(now)
	possible := int64(concurrency) * int64(horizon) / int64(max(p.average, 1))
	p.lastTurnover = int(min(int64(max(p.current, p.previous)), possible, maxTurnover))
	return p.lastTurnover
}

func (p *pace) slow() bool { return p.average > slowDispatch }

// headStart is how long a slow consumer with this many handlers running leaves
// new work to other processes. It is at most a twentieth of a dispatch.
func (p *pace) headStart(running int) time.Duration {
	if !p.slow() {
		return 0
	}
	return min(time.Duration(running)*3*time.Millisecond, p.average/20, 100*time.Millisecond)
}
