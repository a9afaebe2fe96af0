package prefetch

import "time"

const (
	// A consumer fetches as much as its handlers get through within the horizon.
	horizon     = 200 * time.Millisecond
	maxTurnover = 4096
	// A consumer is slow if its average dispatch is longer than this. A claim then adds little to it.
	slowDispatch = 25 * time.Millisecond
)

// turnoverMeter measures how fast a consumer gets through its work.
type turnoverMeter struct {
	start             time.Time // of the current period, which lasts horizon
	current, previous int       // dispatches ended in it and in the one before
	average           time.Duration
}

func (m *turnoverMeter) record(now time.Time, took time.Duration) {
	m.advance(now)
	m.current++
	if m.average == 0 {
		m.average = took
	}
	m.average += (took - m.average) / 16
}

func (m *turnoverMeter) advance(now time.Time) {
	switch age := now.Sub(m.start); {
	case age >= 2*horizon:
		m.start, m.current, m.previous = now, 0, 0
	case age >= horizon:
		m.start, m.current, m.previous = m.start.Add(horizon), 0, m.current
	}
}

// turnover returns how many items the consumer will get through within reach, which is at
// most the horizon: what it has lately, but no more than its handlers' duration allows.
func (m *turnoverMeter) turnover(now time.Time, reach time.Duration, concurrency int) int {
	m.advance(now)
	inReach := func(n int, span time.Duration) int { return int(int64(n) * int64(reach) / int64(span)) }
	lately := max(inReach(m.previous, horizon), inReach(m.current, max(now.Sub(m.start), reach)))
	return min(lately, inReach(concurrency, max(m.average, 1)))
}

func (m *turnoverMeter) slow() bool { return m.average > slowDispatch }

// claimDelay is how long a slow consumer with this many handlers running leaves
// new work to other processes. It is at most a twentieth of a dispatch.
func (m *turnoverMeter) claimDelay(running int) time.Duration {
	if !m.slow() {
		return 0
	}
	return min(time.Duration(running)*3*time.Millisecond, m.average/20, 100*time.Millisecond)
}
