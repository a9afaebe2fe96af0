package sqlitestore_test

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/msgflux-go/msgflux/sqlitestore"
)

// readsAll matches the statements whose work it is to go through the ballast.
var readsAll = regexp.MustCompile(strings.Join([]string{
	`count\(\*\) FILTER`, `count\(\*\) FROM msgflux_holds`, // Consumers
	`GROUP BY l.consumer`, // History
	`count\(\*\) FROM msgflux_schedules INDEXED BY msgflux_schedules_due`, // CountSchedules of all types
	`UPDATE msgflux_holds SET error`,                                      // Erase
}, "|"))

// walksRowids matches the statements on a range of rowids, whose plan cannot be pinned. They
// serve Backfill, and the purges that catch up with an older release.
var walksRowids = regexp.MustCompile(`seq BETWEEN 1 AND|INTO msgflux_purgeable \(consumers, stored_at, seq\)\s+SELECT|WHERE e.id > |msgflux_messages WHERE seq > `)

// TestNoStatementPaysForWhatIsNotItsWork runs one workload beside ever more rows that
// are none of its business, and counts the steps that SQLite spends on each statement.
func TestNoStatementPaysForWhatIsNotItsWork(t *testing.T) {
	t.Parallel()
	small, large := 2000, 20_000
	switch {
	case os.Getenv("MSGFLUX_TEST_LARGE") == "1":
		small, large = 100_000, 1_000_000
	case testing.Short():
		t.Skip("it runs its workload 45 times")
	}
	path := filepath.Join(t.TempDir(), "bus.db")
	keeper := open(t, path)
	prepareBallast(t, keeper)

	type planner struct {
		name  string
		store *sqlitestore.Store
	}
	type measurement struct {
		name  string
		rows  int
		steps map[string]int
	}
	var planners []planner
	var all []measurement
	var baseline map[string]int
	have := 0
	for _, rows := range []int{0, small, large} {
		addBallast(t, keeper, have, rows)
		have = rows
		// A store keeps the statistics that it found and the plans that it made, so
		// those of earlier rounds use plans that were made for smaller tables.
		for _, statistics := range []string{"missing", "stale", "fresh"} {
			setStatistics(t, keeper, statistics)
			st := open(t, path)
			planners = append(planners, planner{fmt.Sprintf("planned at %d rows with %s statistics", rows, statistics), st})
			runWorkload(t, st, smallPayload) // prepares the statements
			steps(t, st)
		}
		for _, p := range planners {
			for _, payload := range []int{smallPayload, largePayload} {
				runWorkload(t, p.store, payload)
				m := measurement{fmt.Sprintf("beside %d rows, %s, payloads of %d bytes", rows, p.name, payload), rows, steps(t, p.store)}
				all = append(all, m)
				if rows == small && baseline == nil {
					baseline = m.steps
				}
			}
		}
	}

	worst := 0.0
	for query, base := range baseline {
		for _, m := range all {
			allowed := float64(base)
			if readsAll.MatchString(query) {
				allowed *= max(1, float64(m.rows)/float64(small))
			}
			if strings.Contains(m.name, "stale") && walksRowids.MatchString(query) {
				continue
			}
			got := float64(m.steps[query])
			if got > 2*allowed {
				t.Errorf("%.0f steps against %d %s:\n%s", got, base, m.name, query)
				break
			}
			if got > 0 {
				worst = max(worst, got/allowed)
			}
		}
	}
	t.Logf("%d statements in %d states; from %d to %d rows of each kind, the worst grew %.2f times", len(baseline), len(all), small, large, worst)

	measured := slices.Collect(maps.Keys(baseline))
	for place, pattern := range statementsInSource(t) {
		if !slices.ContainsFunc(measured, func(query string) bool { return baseline[query] > 0 && pattern.MatchString(query) }) {
			t.Errorf("runWorkload does not run the statement at %s", place)
		}
	}
}

func steps(t *testing.T, st *sqlitestore.Store) map[string]int {
	t.Helper()
	counts, err := st.Steps(t.Context())
	check(t, err)
	return counts
}

// setStatistics sets what a store that is opened next knows about the tables. Stale
// statistics are those of a day on which each table had one row.
func setStatistics(t *testing.T, st *sqlitestore.Store, kind string) {
	t.Helper()
	execute(t, st, `ANALYZE msgflux_sequence; DELETE FROM sqlite_stat1`)
	if value(t, st.DB(), `SELECT count(*) FROM sqlite_schema WHERE name = 'sqlite_stat4'`) == "1" {
		execute(t, st, `DELETE FROM sqlite_stat4`)
	}
	switch kind {
	case "stale":
		execute(t, st, `
			INSERT INTO sqlite_stat1
			SELECT t.name, iif(i.origin = 'pk', t.name, i.name), '1 1 1 1 1 1 1'
			FROM sqlite_schema t LEFT JOIN pragma_index_list(t.name) i WHERE t.type = 'table' AND t.name LIKE 'msgflux%'`)
	case "fresh":
		execute(t, st, `ANALYZE`)
	}
}

// statementsInSource finds the statements that the package's functions use, by their
// place in the source. It leaves out those that only Open runs.
func statementsInSource(t *testing.T) map[string]*regexp.Regexp {
	t.Helper()
	names, err := filepath.Glob(filepath.Join(sourceFolder, "*.go"))
	check(t, err)
	files := token.NewFileSet()
	constants := map[string]ast.Expr{}
	var users []ast.Decl
	for _, name := range names {
		if strings.HasSuffix(name, "_test.go") || filepath.Base(name) == "schema.go" {
			continue
		}
		file, err := parser.ParseFile(files, name, nil, 0)
		check(t, err)
		for _, decl := range file.Decls {
			group, ok := decl.(*ast.GenDecl)
			if !ok || group.Tok != token.CONST {
				users = append(users, decl)
				continue
			}
			for _, spec := range group.Specs {
				for i, value := range spec.(*ast.ValueSpec).Values {
					constants[spec.(*ast.ValueSpec).Names[i].Name] = value
				}
			}
		}
	}

	isStatement := regexp.MustCompile(`^\s*(SELECT|INSERT|UPDATE|DELETE|REPLACE|WITH)\b`)
	found := map[string]*regexp.Regexp{}
	for _, decl := range users {
		ast.Inspect(decl, func(node ast.Node) bool {
			expr, ok := node.(ast.Expr)
			if !ok {
				return true
			}
			pattern := patternOf(expr, constants)
			if !isStatement.MatchString(pattern) {
				return true
			}
			if pattern != `SELECT 1` { // it only carries a visit
				found[files.Position(expr.Pos()).String()] = regexp.MustCompile(`^` + pattern + `$`)
			}
			return false
		})
	}
	if len(found) == 0 {
		t.Fatal("found no statement in the source")
	}
	return found
}

// sourceFolder is read before any test changes the directory.
var sourceFolder, _ = os.Getwd()

// patternOf gives a regular expression for the value of a string expression.
func patternOf(expr ast.Expr, constants map[string]ast.Expr) string {
	switch e := expr.(type) {
	case *ast.BasicLit:
		if text, err := strconv.Unquote(e.Value); err == nil {
			return regexp.QuoteMeta(text)
		}
	case *ast.BinaryExpr:
		return patternOf(e.X, constants) + patternOf(e.Y, constants)
	case *ast.Ident:
		if value, ok := constants[e.Name]; ok {
			return patternOf(value, constants)
		}
	}
	return `\w*`
}
