package msgflux

import "time"

const (
	// paceHorizon is how far ahead, in handlers' time, a feed fetches.
	paceHorizon = 200 * time.Millisecond
	maxPrefetch = 4096
	// slowDispatch is where a claim's millisecond stops mattering.
	slowDispatch = 25 * time.Millisecond
)

// pace measures how fast a consumer gets through its work.
type pace struct {
	start             time.Time // of the current period, which lasts paceHorizon
	current, previous int       // dispatches ended in it and in the one before
	average           time.Duration
	lastPrefetch      int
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
	case age >= 2*paceHorizon:
		p.start, p.current, p.previous = now, 0, 0
	case age >= paceHorizon:
		p.start, p.current, p.previous = p.start.Add(paceHorizon), 0, p.current
	}
}

// prefetch returns how many jobs the consumer will get through within the
// horizon: what it has lately, but no more than its handlers' duration allows.
func (p *pace) prefetch(now time.Time, concurrency int) int {
	p.advance(now)
	possible := int64(concurrency) * int64(paceHorizon) / int64(max(p.average, 1))
	p.lastPrefetch = int(min(int64(max(p.current, p.previous)), possible, maxPrefetch))
	return p.lastPrefetch
}

func (p *pace) slow() bool { return p.average > slowDispatch }

// deference is how long a slow consumer with this many handlers running leaves
// new work to other processes. It is at most a twentieth of a dispatch.
func (p *pace) deference(running int) time.Duration {
	if !p.slow() {
		return 0
	}
	return min(time.Duration(running)*3*time.Millisecond, p.average/20, 100*time.Millisecond)
}
