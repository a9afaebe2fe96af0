package pgstore

import (
	"hash/fnv"
	"math/bits"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
)

// The values of deliveries.state that Go code writes. SQL has them all by name.
const (
	stateWaiting int16 = 0
	stateLeased  int16 = 2
	stateArrived int16 = 6
)

// schema fills in the placeholders of this package's SQL.
type schema struct {
	name     string
	replacer *strings.Replacer
	filled   sync.Map // template → SQL
}

func newSchema(name string) *schema {
	quoted := pgx.Identifier{name}.Sanitize()
	sequence := func(name string) string {
		return "E'" + strings.NewReplacer(`\`, `\\`, `'`, `''`).Replace(quoted+"."+name) + "'::regclass"
	}
	return &schema{name: name, replacer: strings.NewReplacer(
		"{schema}", quoted, "{blocks}", sequence("blocks"), "{routes_version}", sequence("routes_version"),
		"{now}", "statement_timestamp()", "{us}", "interval '1 microsecond'",
		"{waiting}", "0", "{failed}", "1", "{leased}", "2", "{dead_holding}", "3", "{queued}", "4", "{dead}", "5", "{arrived}", "6",
		"{ordered}", "1", "{latest_only}", "3",
	)}
}

func (s *schema) sql(template string) string {
	filled, ok := s.filled.Load(template)
	if !ok {
		filled, _ = s.filled.LoadOrStore(template, s.replacer.Replace(template))
	}
	return filled.(string)
}

// lockID names an advisory lock of this schema's.
func (s *schema) lockID(purpose string) int64 { return hash("msgflux\x00" + s.name + "\x00" + purpose) }

// hash is the 64-bit FNV-1a of s, which for a consumer's name is its id.
func hash(s string) int64 {
	h := fnv.New64a()
	_, _ = h.Write([]byte(s))
	return int64(h.Sum64())
}

// Messages are numbered in blocks, so that a mask can name any set within one.
const blockSize = 64

func blockOf(seq int64) int64 { return seq &^ (blockSize - 1) }
func bitOf(seq int64) int64   { return 1 << (seq & (blockSize - 1)) }

// seqsOf yields the numbers that a mask names in a block, rising.
func seqsOf(block, mask int64) func(yield func(int64) bool) {
	return func(yield func(int64) bool) {
		for rest := uint64(mask); rest != 0 && yield(block+int64(bits.TrailingZeros64(rest))); rest &= rest - 1 {
			continue
		}
	}
}

// micros rounds up, so that no delay or lease is cut short.
func micros(d time.Duration) int64 {
	if d%time.Microsecond > 0 {
		return d.Microseconds() + 1
	}
	return d.Microseconds()
}

// epoch is SQL for a time as microseconds since 1970. Times are read that way,
// since their text form depends on the session's settings.
func epoch(expr string) string { return "(extract(epoch FROM " + expr + ") * 1000000)::bigint" }
