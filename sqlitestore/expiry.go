package sqlitestore

import (
	"time"

	"github.com/msgflux-go/msgflux/store"
)

const (
	withTTL = ` FROM msgflux_attributes a INDEXED BY msgflux_attributes_expiry WHERE ttl IS NOT NULL`

	selectAnyTTL = `SELECT 1` + withTTL

	selectExpired = `
		SELECT seq` + withTTL + ` AND seq BETWEEN ?1 AND ?2 AND due_at + ttl <= ?4
			AND NOT EXISTS (SELECT 1 FROM msgflux_exemptions WHERE seq = a.seq AND consumer = ?3)
		ORDER BY seq`

	selectExemption = `SELECT 1 FROM msgflux_exemptions` + thisDelivery

	thisRun = byDelivery + `WHERE seq BETWEEN ?1 AND ?2 AND consumer = ?3`

	recordExpired = `
		INSERT OR FAIL INTO msgflux_finished (seq, consumer, state, attempts)
		SELECT seq, consumer, '` + string(store.Expired) + `', attempts FROM msgflux_deliveries` + thisRun
)

type expiry struct{}

func (expiry) KeepsExpiry() {}

// expireRun ends a consumer's deliveries from one Seq to another, and moves their lines on.
func expireRun(s *session, consumer, first, last int64) {
	lined := collect(s.rows(selectDeliveries+thisRun+` AND key IS NOT NULL`, first, last, consumer), scanDelivery)
	s.exec(recordExpired, first, last, consumer)
	s.exec(`DELETE FROM msgflux_deliveries`+thisRun, first, last, consumer)
	for _, d := range lined {
		d.advanceLine(s, s.now)
	}
}

// timeLeft is positive until a message that has a TTL expires, and negative from then on.
func timeLeft(s *session, m store.Message) time.Duration {
	end := m.DueAt.UnixMicro() + m.TTL.Microseconds()
	if end > s.now {
		return s.until(end)
	}
	return -max(s.since(end), time.Microsecond)
}
