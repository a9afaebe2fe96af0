package sqlitestore_test

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

func TestOrdinaryPaths(t *testing.T) {
	names := []string{"bus.db", "my bus.db", "café/données.db", "a#b.db", "100%.db", "a%20b.db", "a&b=c+d;e'.db", "../up.db"}
	if runtime.GOOS != "windows" {
		names = append(names, "what?.db", "tenant=5.db", "a:b.db")
	}
	for _, name := range names {
		dir := filepath.Join(t.TempDir(), "work #1")
		path := filepath.Join(dir, name)
		check(t, errors.Join(os.MkdirAll(dir, 0o700), os.MkdirAll(filepath.Dir(path), 0o700)))
		t.Chdir(dir)
		st := open(t, name)
		t.Chdir(t.TempDir()) // connections opened from now on must find the same file
		subscribe(t, st)
		publish(t, st, "m")
		check(t, st.Close())

		if _, err := os.Stat(path); err != nil {
			t.Errorf("%q: %v", name, err)
		}
		if got := claim(t, open(t, path), 1); len(got) != 1 {
			t.Errorf("%q: %d messages after reopening, want 1", name, len(got))
		}
	}
}

func TestOpenRefusesAndChangesNothing(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	notes, foreign := filepath.Join(dir, "notes.txt"), filepath.Join(dir, "app.db")
	check(t, os.WriteFile(notes, bytes.Repeat([]byte("not a database\n"), 100), 0o600))
	runScript(t, foreign, `CREATE TABLE orders (id)`)
	made := func(name, script string) string {
		runScript(t, filepath.Join(dir, name), script)
		return filepath.Join(dir, name)
	}
	current := sqlitestore.MigrationSQL()
	tooNew := made("newer.db", current+`INSERT INTO msgflux_migrations VALUES (8, 7), (9, 1); DROP TABLE msgflux_wakeups`)
	check(t, os.WriteFile(filepath.Join(dir, "password=secret"), []byte("not a database"), 0o600))
	check(t, os.Mkdir(filepath.Join(dir, "user=a pwd=secret"), 0o700))

	manual := []sqlitestore.Option{sqlitestore.WithoutAutoMigrate()}
	cases := []struct {
		path string
		opts []sqlitestore.Option
		want string
	}{
		{"", nil, "empty"},
		{":memory:", nil, "memstore"},
		{"file:bus.db?mode=rwc", nil, "not a URI"},
		{"postgres://user:secret@host/db", nil, "not a URI"},
		{filepath.Join(dir, "new.db"), []sqlitestore.Option{nil}, "an option is nil"},
		{dir, nil, "unable to open"},
		{filepath.Join(dir, "missing", "bus.db"), nil, "missing"},
		{filepath.Join(dir, "a\x00b"), nil, "invalid argument"},
		{notes, nil, "not a database"},
		{notes, manual, "not a database"},
		{filepath.Join(dir, "typo.db"), manual, "msgflux migrate"},
		{foreign, manual, "msgflux migrate"},
		{tooNew, nil, "version 7 or later"},
		{tooNew, manual, "upgrade msgflux"},
		{made("a.db", `CREATE TABLE msgflux_messages (id, body)`), nil, "table msgflux_messages is not the one"},
		{made("b.db", `CREATE TABLE MsgFlux_Migrations (version, dirty)`), nil, "table msgflux_migrations is not the one"},
		{made("c.db", `CREATE TABLE msgflux_migrations (version); INSERT INTO msgflux_migrations VALUES (20260314)`), nil, "the application's own"},
		{made("d.db", `CREATE VIEW msgflux_routes AS SELECT 1 AS id`), nil, "view msgflux_routes is not the one"},
		{made("e.db", current+`DROP TRIGGER msgflux_purgeable_add`), nil, "trigger msgflux_purgeable_add is missing"},
		{filepath.Join(dir, "app.db?_journal_mode=WAL&_busy_timeout=5000"), nil, "without the ?"},
		{filepath.Join(dir, "app.db?_auth_pass=secret"), manual, "without the ?"},
		{filepath.Join(dir, "host=db user=app password=secret"), nil, "not a connection string"},
		{filepath.Join(dir, "password = secret"), nil, "not a connection string"},
		{filepath.Join(dir, "pool_max_conns=8 host=/run/db password=a/secret"), nil, "not a connection string"},
		{filepath.Join(dir, "Data Source=app.db;Password=secret"), nil, "not a connection string"},
		{filepath.Join(dir, "postgres://app:secret@db/shop"), nil, "not a connection string"},
		{filepath.Join(dir, "app:secret@tcp(db:3306)"), manual, "not a connection string"},
		{filepath.Join(dir, "sqlite:app.db"), nil, "not a connection string"},
		{filepath.Join(dir, "app/secret@db/shop"), nil, "its folder must exist"},
		{filepath.Join(dir, "key=secret/a/b"), nil, "its folder must exist"},
		{filepath.Join(dir, "password=secret"), nil, "not a database"},
		{filepath.Join(dir, "user=a pwd=secret"), nil, "unable to open"},
	}
	before := folderContent(t, dir)
	for _, tc := range cases {
		_, err := sqlitestore.Open(t.Context(), tc.path, tc.opts...)
		text := fmt.Sprint(err)
		if !strings.HasPrefix(text, "sqlitestore: ") || !strings.Contains(text, tc.want) || strings.Contains(text, "secret") {
			t.Errorf("%q: got %v, want an error with %q", tc.path, err, tc.want)
		}
	}
	if after := folderContent(t, dir); after != before {
		t.Errorf("a refused Open made or changed a file; before:\n%s\nafter:\n%s", before, after)
	}
}

func TestMigrationSQL(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "bus.db")
	runScript(t, path, sqlitestore.MigrationSQL()+sqlitestore.MigrationSQL())
	st := open(t, path, sqlitestore.WithoutAutoMigrate())
	subscribe(t, st)
	publish(t, st, "m")
	const schema = `SELECT group_concat(sql ORDER BY name) FROM sqlite_schema`
	if value(t, st.DB(), schema) != value(t, newStore(t).DB(), schema) {
		t.Error("the script and Open make different schemas")
	}
}

func TestTheFileIsSharedWithTheApplication(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "app.db")
	runScript(t, path, `PRAGMA user_version = 7; CREATE TABLE orders (id); INSERT INTO orders VALUES (8812)`)
	db := open(t, path).DB()
	for query, want := range map[string]string{
		`PRAGMA user_version`:   "7",
		`PRAGMA journal_mode`:   "wal",
		`PRAGMA synchronous`:    "2",
		`SELECT id FROM orders`: "8812",
		`SELECT group_concat(name) FROM sqlite_schema WHERE name NOT GLOB '*msgflux_*'`: "orders",
	} {
		if got := value(t, db, query); got != want {
			t.Errorf("%s: got %s, want %s", query, got, want)
		}
	}
}

func TestANewerSchemaStillWorks(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "bus.db")
	runScript(t, path, sqlitestore.MigrationSQL()+`INSERT INTO msgflux_migrations (version) VALUES (999);`)
	runScript(t, path, value(t, open(t, path).DB(), `
		SELECT group_concat('ALTER TABLE ' || name || ' ADD COLUMN later INTEGER NOT NULL DEFAULT 0', ';')
		FROM sqlite_schema WHERE type = 'table'`))
	st := open(t, path)
	subscribe(t, st)
	publish(t, st, "m")
	settle(t, st, store.Complete, 2, claim(t, st, 1))
	check(t, st.Capabilities().Wakeups.Notify(t.Context(), []string{consumer}))
	check(t, st.Capabilities().Admin.Announce(t.Context(), store.AnnounceRequest{Process: "p", Serves: subscriptions}))
	if got := value(t, st.DB(), `SELECT max(version) FROM msgflux_migrations`); got != "999" {
		t.Errorf("the version is now %s", got)
	}
}

func TestSixteenProcessesStartOnANewFile(t *testing.T) {
	const pathVariable = "SQLITESTORE_TEST_FILE"
	if path := os.Getenv(pathVariable); path != "" {
		fmt.Println()
		_, _ = io.Copy(io.Discard, os.Stdin) // the starting signal
		st := open(t, path)
		subscribe(t, st)
		publish(t, st, fmt.Sprint(os.Getpid()))
		return
	}
	t.Parallel()
	path := filepath.Join(t.TempDir(), "bus.db")
	signal, start, err := os.Pipe()
	check(t, err)
	defer signal.Close()
	children := map[*exec.Cmd]io.Reader{}
	for range 16 {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env, child.Stdin = append(os.Environ(), pathVariable+"="+path, "GORACE=atexit_sleep_ms=0"), signal
		children[child], err = child.StdoutPipe()
		check(t, err)
		check(t, child.Start())
		_, err = children[child].Read(make([]byte, 1))
		check(t, err)
	}
	check(t, start.Close())
	for child, output := range children {
		text, _ := io.ReadAll(output)
		if err := child.Wait(); err != nil {
			t.Errorf("%v\n%s", err, text)
		}
	}
	if got := claim(t, open(t, path), 100); len(got) != 16 {
		t.Errorf("%d messages, want one from each process", len(got))
	}
}

// runScript goes past the store, as a migration tool would.
func runScript(t *testing.T, path, script string) {
	t.Helper()
	c, err := sqlite3.Open(path)
	check(t, err)
	check(t, errors.Join(c.Exec(script), c.Close()))
}

func folderContent(t *testing.T, dir string) string {
	t.Helper()
	var all strings.Builder
	check(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		fmt.Fprintln(&all, path)
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := os.ReadFile(path)
		fmt.Fprintf(&all, "%x\n", sha256.Sum256(content))
		return err
	}))
	return all.String()
}
