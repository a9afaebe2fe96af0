package sqlitestore

// The rows of msgflux_watermarks, which the migration describes.
const (
	errorsMark     = "errors"
	broadcastsMark = "broadcasts"
	backlogMark    = "backlog"
)

func watermark(s *session, name string) int64 {
	return s.integer(`SELECT value FROM msgflux_watermarks WHERE name = ?`, name)
}

func setWatermark(s *session, name string, value int64) {
	s.exec(`INSERT OR REPLACE INTO msgflux_watermarks (name, value) VALUES (?, ?)`, name, value)
}
