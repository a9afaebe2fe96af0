package sqlitestore_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ncruces/go-sqlite3"
)

// A second driver of one name makes database/sql panic before main.
func TestNoDriverNameIsTaken(t *testing.T) {
	t.Parallel()
	if names := sql.Drivers(); len(names) > 0 {
		t.Errorf("importing the store registers %q", names)
	}
}

func TestValuesComeBackAsTheyWentIn(t *testing.T) {
	t.Parallel()
	db := newStore(t).DB()
	moment := time.Date(2026, 3, 14, 9, 30, 0, 123456789, time.UTC)
	for i, tc := range []struct {
		column   string
		in, want any
	}{
		{"INTEGER", uint16(7), int64(7)},
		{"REAL", 0.5, 0.5},
		{"TEXT", "caf\u00e9\x00!", "caf\u00e9\x00!"},
		{"TEXT", "", ""},
		{"TEXT", "2026-03-14T09:30:00Z", "2026-03-14T09:30:00Z"},
		{"TEXT", sql.NullString{}, nil},
		{"BLOB", []byte{0, 255}, []byte{0, 255}},
		{"BLOB", []byte{}, []byte{}},
		{"BLOB", sqlite3.ZeroBlob(2), []byte{0, 0}},
		{"boolean", true, true},
		{"BOOLEAN", false, false},
		{"BOOLEAN", []byte{1}, []byte{1}},
		{"", moment, moment},
		{"", "2026-03-14T09:30:00.10Z", "2026-03-14T09:30:00.10Z"},
		{"DATETIME(3)", "2026-03-14 09:30:00", moment.Truncate(time.Second)},
		{"TIMESTAMP", moment.Unix(), moment.Truncate(time.Second)},
		{"DATE", "soon", "soon"},
		{"DATE", nil, nil},
	} {
		_, err := db.Exec(fmt.Sprintf(`CREATE TABLE t%d (v %s)`, i, tc.column))
		check(t, err)
		_, err = db.Exec(fmt.Sprintf(`INSERT INTO t%d VALUES (?)`, i), tc.in)
		check(t, err)
		var got any
		check(t, db.QueryRow(fmt.Sprintf(`SELECT v FROM t%d`, i)).Scan(&got))
		if at, ok := got.(time.Time); ok {
			got = at.UTC()
		}
		if !reflect.DeepEqual(got, tc.want) {
			t.Errorf("%#v in a column of type %q came back as %#v", tc.in, tc.column, got)
		}
	}
}

func TestStatementsOnDB(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	db := st.DB()
	execute(t, st, `CREATE TABLE orders (id INTEGER PRIMARY KEY, note); CREATE TABLE lines (id REFERENCES orders)`)
	res, err := db.Exec(`INSERT INTO orders VALUES (:id, @note), ($next, @note); -- two`, sql.Named("note", "n"), sql.Named("id", 4), sql.Named("next", 5))
	check(t, err)
	last, _ := res.LastInsertId()
	if changed, _ := res.RowsAffected(); last != 5 || changed != 2 {
		t.Errorf("last id %d and %d rows, want 5 and 2", last, changed)
	}
	if got := value(t, db, `SELECT group_concat(id || note) FROM orders`); got != "4n,5n" {
		t.Errorf("stored %s", got)
	}
	for query, want := range map[string]string{
		`INSERT INTO lines VALUES (?)`: "FOREIGN KEY",
		`SELECT ?; DELETE FROM orders`: "several statements",
		`SELECT ?, ?`:                  "expected 2 arguments",
		` -- nothing`:                  "empty",
	} {
		if _, err := db.Exec(query, 9); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want an error with %q", query, err, want)
		}
	}
	if _, err := db.BeginTx(t.Context(), &sql.TxOptions{Isolation: sql.LevelReadCommitted}); !strings.Contains(fmt.Sprint(err), "Read Committed") {
		t.Errorf("an isolation level that SQLite lacks gave %v", err)
	}
}

func TestNothingIsCommittedAfterSQLiteHasRolledBack(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	execute(t, st, `CREATE TABLE orders (id UNIQUE)`)
	tx := begin(t, st.DB())
	if _, err := tx.Exec(`INSERT OR ROLLBACK INTO orders VALUES (1), (1)`); !errors.Is(err, sqlite3.CONSTRAINT) {
		t.Fatalf("got %v, want a violated constraint", err)
	}
	_, err := tx.Exec(`INSERT INTO orders VALUES (?)`, 2)
	wantRejected(t, err, "already ended")
	wantRejected(t, tx.Commit(), "already ended")
	if got := value(t, st.DB(), `SELECT count(*) FROM orders`); got != "0" {
		t.Errorf("%s rows of a transaction that failed", got)
	}
}

// countdown is a context that ends when it has been asked a number of times.
type countdown struct {
	context.Context
	cancel context.CancelFunc
	mu     sync.Mutex
	left   int
}

func (c *countdown) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.left--; c.left < 0 {
		c.cancel()
	}
	return c.Context.Err()
}

// storetest cancels the store's own calls. These are the application's.
func TestACancelledCallOnDBLeavesNoLock(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	other, db := sibling(t, st), st.DB()
	db.SetMaxOpenConns(1)
	execute(t, st, `CREATE TABLE orders (id)`)
	inTx := func(opts sql.TxOptions) func(context.Context) error {
		return func(ctx context.Context) error {
			tx, err := db.BeginTx(ctx, &opts)
			if err != nil {
				return err
			}
			defer func() { _ = tx.Rollback() }()
			if err := tx.QueryRowContext(ctx, `SELECT count(*) FROM orders`).Scan(new(int)); err != nil {
				return err
			}
			return tx.Commit()
		}
	}
	for name, call := range map[string]func(context.Context) error{
		"a transaction": inTx(sql.TxOptions{}),
		"a read":        inTx(sql.TxOptions{ReadOnly: true}),
		"a script": func(ctx context.Context) error {
			_, err := db.ExecContext(ctx, `BEGIN IMMEDIATE; SELECT sum(value) FROM generate_series(1, 1000); COMMIT`)
			return err
		},
	} {
		for point := 0; ; point++ {
			ctx, cancel := context.WithCancel(t.Context())
			err := call(&countdown{Context: ctx, cancel: cancel, left: point})
			cancel()
			patience, stop := context.WithTimeout(t.Context(), 30*time.Second)
			_, here := db.ExecContext(patience, `INSERT INTO orders VALUES (1)`)
			there := other.Capabilities().Wakeups.Notify(patience, nil)
			stop()
			if err := errors.Join(here, there); err != nil {
				t.Fatalf("after %s was cancelled at point %d: %v", name, point, err)
			}
			if err == nil {
				break
			}
			if !slices.ContainsFunc([]error{context.Canceled, sql.ErrTxDone}, func(e error) bool { return errors.Is(err, e) }) {
				t.Fatalf("%s that was cancelled at point %d gave %v", name, point, err)
			}
		}
	}
}
