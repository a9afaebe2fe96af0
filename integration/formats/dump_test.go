package formats_test

import (
	"database/sql"
	"fmt"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

const preamble = "-- Written by `go test ./integration/formats -update`, with its times moved back to 2020. Do not edit.\n\n"

type dialect interface {
	// open runs script, if there is one, on an empty database, and opens the store.
	open(t *testing.T, script string) database
	// dump returns a script that needs no client program and no particular version.
	dump(t *testing.T, d database) string
}

type database struct {
	store      store.Store
	db         *sql.DB
	wrap       func(*sql.Tx) store.Tx
	migrations string // the table of versions
}

// lines returns a query's one column.
func (d database) lines(t *testing.T, query string, args ...any) (lines []string) {
	t.Helper()
	rows, err := d.db.Query(query, args...)
	check(t, err)
	defer rows.Close()
	for rows.Next() {
		var line string
		check(t, rows.Scan(&line))
		lines = append(lines, line)
	}
	check(t, rows.Err())
	return lines
}

// inserts dumps a table. quote is the dialect's function that makes a literal.
func (d database) inserts(t *testing.T, table string, columns []string, quote string) string {
	t.Helper()
	values := quote + `("` + strings.Join(columns, `") || ', ' || `+quote+`("`) + `")`
	rows := d.lines(t, "SELECT "+values+" FROM "+table)
	if len(rows) == 0 {
		return ""
	}
	return fmt.Sprintf("\nINSERT INTO %s (%s) VALUES\n  (%s);\n", table, strings.Join(columns, ", "), strings.Join(rows, "),\n  ("))
}

type postgres struct{}

func (postgres) open(t *testing.T, script string) database {
	url := pgtest.URL(t)
	db, err := sql.Open("pgx", url)
	check(t, err)
	t.Cleanup(func() { check(t, db.Close()) })
	db.SetMaxOpenConns(1)
	_, err = db.Exec("SET TimeZone = 'UTC'; SET DateStyle = 'ISO';\n" + script)
	check(t, err)

	st, err := pgstore.Open(t.Context(), url)
	check(t, err)
	t.Cleanup(func() { check(t, st.Close()) })
	return database{store: st, db: db, wrap: st.SQLTx, migrations: "msgflux.migrations"}
}

func (postgres) dump(t *testing.T, d database) string {
	script, err := pgstore.MigrationSQL()
	check(t, err)
	for _, table := range d.lines(t, `SELECT 'msgflux.' || tablename FROM pg_tables WHERE schemaname = 'msgflux' ORDER BY 1`) {
		if table != d.migrations {
			columns := d.lines(t, `SELECT attname FROM pg_attribute WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum`, table)
			script += "\nDELETE FROM " + table + ";" // a migration may have put rows there
			script += d.inserts(t, table, columns, "quote_nullable")
		}
	}
	sequences := d.lines(t, `
		SELECT format('SELECT setval(%L, %s);', 'msgflux.' || sequencename, last_value)
		FROM pg_sequences WHERE schemaname = 'msgflux' AND last_value IS NOT NULL ORDER BY 1`)
	return script + "\n" + strings.Join(sequences, "\n") + "\n"
}

type sqlite struct{}

func (sqlite) open(t *testing.T, script string) database {
	path := filepath.Join(t.TempDir(), "fixture.db")
	if script != "" {
		conn, err := sqlite3.Open(path)
		check(t, err)
		check(t, conn.Exec(script))
		check(t, conn.Close())
	}

	st, err := sqlitestore.Open(t.Context(), path)
	check(t, err)
	t.Cleanup(func() { check(t, st.Close()) })
	return database{store: st, db: st.DB(), wrap: st.Tx, migrations: "msgflux_migrations"}
}

func (sqlite) dump(t *testing.T, d database) string {
	schema := func(triggers bool) string {
		query := `SELECT sql || ';' FROM sqlite_schema WHERE sql IS NOT NULL AND (type = 'trigger') = ? ORDER BY rowid`
		return "\n" + strings.Join(d.lines(t, query, triggers), "\n") + "\n"
	}
	script := "PRAGMA journal_mode = WAL;\nBEGIN;\n" + schema(false)
	for _, table := range d.lines(t, `SELECT name FROM sqlite_schema WHERE type = 'table' ORDER BY name`) {
		script += d.inserts(t, table, d.lines(t, `SELECT name FROM pragma_table_info(?)`, table), "quote")
	}
	return script + schema(true) + "\nCOMMIT;\n" // the triggers come last, so that loading fires none
}

const timestampLayout = "2006-01-02 15:04:05.999999-07"

var storedTime = regexp.MustCompile(`\b\d{16}\b|\d{4}-\d\d-\d\d \d\d:\d\d:[\d.]+\+00`)

// backdate moves the times that are within a day of now back to June 2020. What
// was due or nearly so is then overdue by any clock, and every run of the test is
// already one that comes years later.
func backdate(script string) string {
	now := time.Now()
	age := now.Sub(time.Date(2020, time.June, 1, 0, 0, 0, 0, time.UTC)).Truncate(time.Second)
	return storedTime.ReplaceAllStringFunc(script, func(text string) string {
		if micros, err := strconv.ParseInt(text, 10, 64); err == nil && now.Sub(time.UnixMicro(micros)).Abs() < 24*time.Hour {
			return strconv.FormatInt(micros-age.Microseconds(), 10)
		}
		if at, err := time.Parse(timestampLayout, text); err == nil && now.Sub(at).Abs() < 24*time.Hour {
			return at.Add(-age).UTC().Format(timestampLayout)
		}
		return text
	})
}
