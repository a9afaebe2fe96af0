package msgflux

import (
	"math"
	"time"

	"golang.org/x/time/rate"
)

// rateGate is a consumer's rate limit. Its whole state is one token bucket.
type rateGate struct {
	bucket *rate.Limiter
}

func newRateGate(perSecond float64, burst int) *rateGate {
	if perSecond == 0 {
		return nil
	}
	return &rateGate{rate.NewLimiter(rate.Limit(perSecond), burst)}
}

// wait returns the time until a call is allowed.
func (g *rateGate) wait() time.Duration {
	missing := 1 - g.bucket.Tokens()
	return time.Duration(math.Ceil(missing / float64(g.bucket.Limit()) * float64(time.Second)))
}

func (g *rateGate) spend() { g.bucket.Reserve() }

// allowance is how many jobs are worth claiming: those that may start now, or
// else the next one.
func (g *rateGate) allowance() int { return max(1, int(g.bucket.Tokens())) }

// throttle reports whether the lane must wait for its rate limit, and if so and
// it has work, offers it again when that is over.
func (e *engine) throttle(l *lane) bool {
	d := l.rate.wait()
	switch {
	case d <= 0:
		return false
	case l.due.Len() == 0 && !l.source.waiting():
		if timer := e.throttled[l]; timer != nil {
			timer.Stop()
			delete(e.throttled, l)
		}
	case e.throttled[l] == nil:
		e.throttled[l] = time.AfterFunc(d, func() {
			e.mu.Lock()
			defer e.mu.Unlock()
			delete(e.throttled, l)
			e.offer(l)
			e.rouse()
			e.noteIdle()
		})
	}
	return true
}
