package memstore

import (
	"cmp"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// maxExpired is how many of a consumer's deliveries one claim may end as expired. It keeps
// a large backlog of them from holding up every other call.
const maxExpired = 10_000

type expiry struct{}

func (expiry) KeepsExpiry() {}

// dueNow returns msg with the DueAt that an insert gives it.
func dueNow(msg store.Message, now time.Time) store.Message {
	msg.DueAt = time.Time{}
	if msg.TTL > 0 {
		msg.DueAt = now.Truncate(time.Microsecond)
	}
	return msg
}

// expiresIn returns the time that m has left. That is zero if m never expires, and
// negative from the instant at which it does.
func (m *message) expiresIn(now time.Time) time.Duration {
	if m.TTL == 0 {
		return 0
	}
	return cmp.Or(m.DueAt.Add(m.TTL).Sub(now), -1)
}

// expiresIn is [message.expiresIn], unless an operator has given d out again.
func (d *delivery) expiresIn(now time.Time) time.Duration {
	if d.revived {
		return 0
	}
	return d.message.expiresIn(now)
}
