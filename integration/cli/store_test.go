package cli_test

import (
	"database/sql"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	_ "github.com/ncruces/go-sqlite3/driver" // registers "sqlite3"

	"github.com/msgflux-go/msgflux/internal/pgtest"
)

func TestOnlyMigrateCreatesAFile(t *testing.T) {
	t.Parallel()
	sh := newShell(t, "shop.db")
	for _, line := range []string{"stats", "pause billing", "dead replay --all", "dashboard --port 0"} {
		sh.typed(1, line).says("shop.db", "does not exist")
	}
	script := sh.typed(0, "migrate --sql").stdout
	sh.typed(1, "migrate --store missing/shop.db")
	sh.wantNoFiles()

	sh.typed(0, "migrate").says(filepath.Join(sh.dir, "shop.db"))
	sh.typed(0, "stats").says("No consumers")

	t.Run("in the home folder", func(t *testing.T) {
		home := newShell(t, "")
		cmd := home.command("stats", "--store=~/shop.db")
		cmd.Env = append(cmd.Env, "HOME="+sh.dir, "USERPROFILE="+sh.dir)
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Errorf("%v: %s", err, out)
		}
	})

	// Another application's database is left alone until the printed SQL is run on it.
	other := filepath.Join(sh.dir, "other.db")
	db, err := sql.Open("sqlite3", other)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	if _, err := db.Exec("CREATE TABLE orders (id)"); err != nil {
		t.Fatal(err)
	}
	before, _ := os.ReadFile(other)
	sh.typed(1, "stats --store other.db").says("migrat")
	if after, _ := os.ReadFile(other); string(after) != string(before) {
		t.Error("stats changed a file that is not a store")
	}
	if _, err := db.Exec(script); err != nil {
		t.Fatal(err)
	}
	sh.typed(0, "stats --store other.db").says("No consumers")
}

func TestOnlyMigrateCreatesASchema(t *testing.T) {
	t.Parallel()
	sh := newShell(t, pgtest.URL(t))
	sh.typed(1, "stats --schema ops").says("migrat")
	sh.typed(1, "stats --schema ops").says("migrat")
	sh.typed(0, "migrate --schema ops")
	sh.typed(0, "stats --schema ops").says("No consumers")
	sh.typed(1, "stats").says("migrat")

	conn, err := pgx.Connect(t.Context(), sh.store)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close(t.Context())
	if _, err := conn.Exec(t.Context(), newShell(t, "").typed(0, "migrate --sql --dialect postgres --schema printed").stdout); err != nil {
		t.Fatal(err)
	}
	sh.typed(0, "stats --schema printed").says("No consumers")

	c := conn.Config()
	dsn := fmt.Sprintf("host='%s' port=%d user='%s' password='%s' dbname='%s'", c.Host, c.Port, c.User, c.Password, c.Database)
	for _, form := range []string{dsn, "pool_max_conns=8 " + dsn, "TimeZone=UTC " + dsn, " " + sh.store + "\n", "POSTGRESQL:" + strings.SplitN(sh.store, ":", 2)[1]} {
		sh.run(0, "stats", "--schema", "ops", "--store", form).says("No consumers")
	}
}

const secret = "hunter2"

func TestPasswordsAreNeverPrinted(t *testing.T) {
	t.Parallel()
	// This server hangs up on everyone.
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			conn.Close()
		}
	}()
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	fill := strings.NewReplacer("PW", secret, "PORT", port, "SERVER", listener.Addr().String()).Replace

	sh := newShell(t, "")
	for form, code := range map[string]int{
		"postgres://u:PW@SERVER/db":                      1,
		"postgres://u@SERVER/db?password=PW":             1,
		"postgres://u@SERVER/db&password=PW":             1,
		"postgres://u:PW@SERVER/db?sslmode=on":           2,
		"postgres://u:PW%zz@SERVER/db":                   2,
		"postgres://127.0.0.1:PORT/PW@SERVER/db":         2,
		"postgres://127.0.0.1:PW/db":                     2,
		"host=127.0.0.1 port=PORT password=PW":           1,
		"host=127.0.0.1 port=PORT user= password=PW":     1,
		"host=127.0.0.1 port=PORT password = 'a PW":      2,
		"host=127.0.0.1 port=PORT password=a PW":         2,
		"host=127.0.0.1;port=PORT;password=PW":           2,
		"Host=127.0.0.1;Port=PORT;Password=PW":           2,
		"postgress://u:PW@SERVER/db":                     2,
		"postgres:/u:PW@SERVER/db":                       2,
		"postgres//u:PW@SERVER/db":                       2,
		"u:PW@SERVER":                                    2,
		`"postgres://u:PW@SERVER/db"`:                    2,
		"jdbc:postgresql://SERVER/db?user=u&password=PW": 2,
		"DATABASE_URL=postgres://u:PW@SERVER/db":         2,
	} {
		sh.store = fill(form)
		sh.typed(code, "migrate").omits(secret)
	}

	sh.store = ""
	for _, line := range []string{
		"postgres://u:PW@SERVER/db stats", "stats postgres://u:PW@SERVER/db", "--store:postgres://u:PW=@SERVER/db stats",
		"dead list --limit postgres://u:PW@SERVER/db", "stats --json=u:PW@SERVER", "--store host=127.0.0.1 password=PW stats",
	} {
		sh.typed(2, fill(line)).omits(secret)
	}
	sh.wantNoFiles()
}

func TestARefusedConnectionNamesItsCause(t *testing.T) {
	t.Parallel()
	u := parseURL(t, pgtest.URL(t))
	if _, has := u.User.Password(); !has {
		u.User = url.UserPassword(u.User.Username(), secret)
	}
	u.Path += "&password=" + secret
	newShell(t, u.String()).typed(1, "stats").says("the database does not exist").omits(secret)
}
