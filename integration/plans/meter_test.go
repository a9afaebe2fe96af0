package plans_test

import (
	"context"
	"encoding/json"
	"maps"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// cost is what one run of a statement took.
type cost struct {
	rows    float64 // that the plan's nodes produced or filtered out
	buffers float64
	plan    string
}

// costs has the highest cost of each statement, by name.
type costs map[string]cost

// meter has the server report each plan that it really runs, cached ones included.
type meter struct {
	statements statements
	mu         sync.Mutex
	names      map[string]string // by SQL
	costs      costs
}

func newMeter(t *testing.T) *meter {
	return &meter{statements: readStatements(t), names: map[string]string{}, costs: costs{}}
}

// pool returns a measured pool of one connection, which therefore has all cached plans.
func (m *meter) pool(t *testing.T, url string) *pgxpool.Pool {
	cfg := must(pgxpool.ParseConfig(url))
	cfg.MaxConns = 1
	cfg.ConnConfig.OnNotice = m.hear
	cfg.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		// An application's connection comes to generic plans after five runs.
		_, err := conn.Exec(ctx, `
			LOAD 'auto_explain'; SET plan_cache_mode = force_generic_plan;
			SET auto_explain.log_level = notice; SET auto_explain.log_format = json; SET auto_explain.log_timing = off;
			SET auto_explain.log_analyze = on; SET auto_explain.log_buffers = on; SET auto_explain.log_min_duration = 0`)
		return err
	}
	pool := must(pgxpool.NewWithConfig(t.Context(), cfg))
	t.Cleanup(pool.Close)
	return pool
}

type planNode struct {
	Type      string  `json:"Node Type"`
	Rows      float64 `json:"Actual Rows"`
	Loops     float64 `json:"Actual Loops"`
	Filtered  float64 `json:"Rows Removed by Filter"`
	NotJoined float64 `json:"Rows Removed by Join Filter"`
	Hit       float64 `json:"Shared Hit Blocks"`
	Read      float64 `json:"Shared Read Blocks"`
	Relation  string  `json:"Relation Name"`
	Plans     []planNode
}

func (n planNode) rows() float64 {
	total := (n.Rows + n.Filtered + n.NotJoined) * n.Loops
	for _, child := range n.Plans {
		total += child.rows()
	}
	return total
}

// buffers counts those that scans of tables and indexes read. Other nodes' buffers go
// by the rows that they write, or are catalog reads on a new connection.
func (n planNode) buffers() (total float64) {
	if n.Relation != "" && strings.HasSuffix(n.Type, "Scan") {
		total = n.Hit + n.Read
	}
	for _, child := range n.Plans {
		total += child.buffers()
	}
	return total
}

func (m *meter) hear(_ *pgconn.PgConn, notice *pgconn.Notice) {
	_, text, ok := strings.Cut(notice.Message, "plan:\n")
	if !ok {
		return
	}
	var report struct {
		SQL  string `json:"Query Text"`
		Plan planNode
	}
	if err := json.Unmarshal([]byte(text), &report); err != nil {
		panic(err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	name, known := m.names[report.SQL]
	if !known {
		name = m.statements.nameOf(report.SQL)
		m.names[report.SQL] = name
	}
	if name == "" {
		return
	}
	c := m.costs[name]
	if report.Plan.rows() > c.rows || report.Plan.buffers() > c.buffers {
		c.plan = text
	}
	c.rows, c.buffers = max(c.rows, report.Plan.rows()), max(c.buffers, report.Plan.buffers())
	m.costs[name] = c
}

func (m *meter) has(name string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	_, ok := m.costs[name]
	return ok
}

// take returns the costs since the last call.
func (m *meter) take() costs {
	m.mu.Lock()
	defer m.mu.Unlock()
	taken := maps.Clone(m.costs)
	clear(m.costs)
	return taken
}
