package pgstore

import (
	"hash/fnv"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux/store"
)

// Each statement of this package is one constant whose name ends in SQL. In it,
// {name} stands for the schema or for one of the fixed values below, and @name for
// a parameter. The plan test in integration/plans requires every such constant
// to be run and measured.

// state is a value of deliveries.state.
type state int16

const (
	stateWaiting     state = 0
	stateFailed      state = 1
	stateLeased      state = 2
	stateDeadHolding state = 3 // dead, and holding its key
	stateQueued      state = 4 // behind another delivery of its key
	stateDead        state = 5
	stateArrived     state = 6 // yet to join its key's line
)

// longestWait is about 95 years in microseconds. It bounds the wait for a token, which
// a tiny rate would otherwise make too long for a number.
const longestWait = 3e15

var numbers = map[string]int64{
	"{waiting}": int64(stateWaiting), "{failed}": int64(stateFailed), "{leased}": int64(stateLeased),
	"{dead_holding}": int64(stateDeadHolding), "{queued}": int64(stateQueued), "{dead}": int64(stateDead), "{arrived}": int64(stateArrived),

	"{complete}": int64(store.Complete), "{fail}": int64(store.Fail), "{bury}": int64(store.Bury),
	"{release}": int64(store.Release), "{keep}": int64(store.Keep), "{expire}": int64(store.Expire),

	"{unordered}": int64(store.Unordered), "{ordered}": int64(store.Ordered), "{latest_only}": int64(store.LatestOnly),

	"{raise}": int64(store.RaiseHold), "{renew}": int64(store.RenewHold), "{lift}": int64(store.LiftHold),

	"{ungated}": int64(ungated), "{by_due}": int64(byDue), "{unsorting}": int64(unsorting), "{by_turn}": int64(byTurn),

	"{longest_wait}": longestWait,
	"{claim_page}":   claimPage,
	"{expiry_page}":  expiryPage,
	"{probe_search}": store.ProbeSearch,
	"{kept_errors}":  store.KeptErrors,
	"{exact_up_to}":  store.ExactUpTo,
	"{schedules}":    0, // in place of a consumer, in the rewinds table
}

// schema fills in the placeholders of this package's SQL.
type schema struct {
	name     string
	replacer *strings.Replacer
	filled   sync.Map // template → *statement
}

func newSchema(name string) *schema {
	quoted := pgx.Identifier{name}.Sanitize()
	pairs := []string{
		"{schema}", quoted,
		"{now}", "statement_timestamp()",
		"{us}", "interval '1 microsecond'",
		// How far every cursor stays behind the present. See cursor.go.
		"{slack}", "interval '200 milliseconds'",
		// The conditions of the two indexes on the claimable and leased runs d. See queues.go.
		"{unsorted}", "d.state + 0 <= 2 AND d.due IS DISTINCT FROM d.sorted",
		"{sorted}", "d.state + 0 <= 2 AND d.due IS NOT DISTINCT FROM d.sorted",
		// A number that stands for a tenant, and is quicker to sort and smaller to store than its name.
		"{tenant_id}", "hashtextextended(tenant, 0)",
		// The condition of the index on the runs d that have a TTL. See expiry.go.
		"{expiring}", "d.expires IS NOT NULL AND d.state + 0 IN (0, 1, 2, 4)",
		// When the transaction got the lock on a gate, in microseconds. See gate.go.
		"{clock}", "(SELECT current_setting('msgflux.clock')::bigint)",
		// What tells this database from any other, a copy of it included.
		"{database}", "(current_database() || ' ' || extract(epoch FROM pg_postmaster_start_time()))",
	}
	literal := strings.NewReplacer(`\`, `\\`, `'`, `''`)
	for _, relation := range []string{
		"blocks", "routes_version", "deliveries_id_seq", "touched_keys_id_seq", "messages", "deliveries", "touched_keys", "rewinds",
	} {
		pairs = append(pairs, "{"+relation+"}", "E'"+literal.Replace(quoted+"."+relation)+"'::regclass")
	}
	for name, n := range numbers {
		pairs = append(pairs, name, strconv.FormatInt(n, 10))
	}
	return &schema{name: name, replacer: strings.NewReplacer(pairs...)}
}

// params holds a statement's parameters by name. It may hold others too.
type params map[string]any

// statement is a template made ready for the server.
type statement struct {
	sql   string
	names []string // of $1, $2 and so on
}

var parameter = regexp.MustCompile(`@[a-z_]+`)

func (s *schema) statement(template string) *statement {
	if known, ok := s.filled.Load(template); ok {
		return known.(*statement)
	}
	st := new(statement)
	// Parameters go first, since the schema's name may contain an @.
	st.sql = s.replacer.Replace(parameter.ReplaceAllStringFunc(template, func(name string) string {
		if !slices.Contains(st.names, name[1:]) {
			st.names = append(st.names, name[1:])
		}
		return "$" + strconv.Itoa(slices.Index(st.names, name[1:])+1)
	}))
	s.filled.Store(template, st)
	return st
}

// sql returns the text of a template.
func (s *schema) sql(template string) string { return s.statement(template).sql }

// bind returns the text of a template and its arguments in order.
func (s *schema) bind(template string, p params) (sql string, args []any) {
	st := s.statement(template)
	return st.sql, column(st.names, func(name string) any {
		value, ok := p[name]
		if !ok {
			panic("pgstore: no value for the parameter @" + name)
		}
		return value
	})
}

// column returns one field of each row. It is never nil, which pgx sends as NULL.
func column[Row, T any](rows []Row, field func(Row) T) []T {
	values := make([]T, len(rows))
	for i, row := range rows {
		values[i] = field(row)
	}
	return values
}

// lockID names an advisory lock of this schema's.
func (s *schema) lockID(purpose string) int64 { return hash("msgflux\x00" + s.name + "\x00" + purpose) }

// hash is the 64-bit FNV-1a of s, which for a consumer's name is its id.
func hash(s string) int64 {
	h := fnv.New64a()
	_, _ = h.Write([]byte(s))
	return int64(h.Sum64())
}

// micros rounds up, so that no delay or lease is cut short.
func micros(d time.Duration) int64 {
	if d%time.Microsecond > 0 {
		return d.Microseconds() + 1
	}
	return d.Microseconds()
}

// microsOrNull is micros for a column in which null stands for none.
func microsOrNull(d time.Duration) *int64 {
	if d == 0 {
		return nil
	}
	return new(micros(d))
}

// durationOf undoes micros, for any number that a statement can return.
func durationOf(micros int64) time.Duration {
	const most = math.MaxInt64 / int64(time.Microsecond)
	return time.Duration(min(max(micros, -most), most)) * time.Microsecond
}

// timeOrZero converts a time as statements return it: in microseconds since 1970,
// because the text form of a time depends on the session's settings.
func timeOrZero(micros *int64) time.Time {
	if micros == nil {
		return time.Time{}
	}
	return time.UnixMicro(*micros)
}
