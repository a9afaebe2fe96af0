//go:build unix

package mysqlstore_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
)

// programVariable names the server to test on. Without it the tests look for an installed one.
const programVariable = "MSGFLUX_TEST_MYSQLD"

var errNotInstalled = errors.New("no MariaDB or MySQL: install Debian's mariadb-server-core, or set " + programVariable + " to a mysqld")

// server is a throw-away MariaDB or MySQL that listens only on a socket in a private folder.
// Its isolation level and its durability are the stock ones.
type server struct {
	dir     string
	command []string
	guard   *exec.Cmd
	input   io.WriteCloser
}

// shared is the test binary's one server, started by the first call of needServer.
var shared struct {
	once sync.Once
	server
	err error
}

func TestMain(m *testing.M) {
	_ = mysql.SetLogger(&mysql.NopLogger{}) // it would log every connection that a test cuts
	if dsn := os.Getenv(workerVariable); dsn != "" {
		fmt.Fprintln(os.Stderr, work(dsn))
		os.Exit(1)
	}
	code := m.Run()
	if shared.guard != nil {
		if err := shared.kill("remove"); err != nil {
			fmt.Fprintln(os.Stderr, err)
			code = 1
		}
	}
	os.Exit(code)
}

// needServer starts the shared server, or skips the test if there is none outside CI.
func needServer(t testing.TB) {
	t.Helper()
	if testing.Short() {
		t.Skip("-short leaves out the tests that need MariaDB or MySQL")
	}
	shared.once.Do(func() { shared.err = shared.create() })
	if ci, _ := strconv.ParseBool(os.Getenv("CI")); errors.Is(shared.err, errNotInstalled) && !ci {
		t.Skip(shared.err)
	}
	check(t, shared.err)
}

// newDatabase returns the DSN of an empty database, which goes away with the server.
func newDatabase(t testing.TB) string {
	t.Helper()
	needServer(t)
	var name string
	select {
	case name = <-spare:
	default:
		name = "test_" + rand.Text()
		check(t, shared.exec("CREATE DATABASE "+name))
	}
	t.Cleanup(func() {
		if t.Skipped() {
			for _, table := range []string{"subscriptions", "messages", "deliveries", "receipts"} {
				check(t, shared.exec("DELETE FROM "+name+".msgflux_"+table))
			}
			spare <- name
		}
	})
	return shared.dsn(name)
}

// spare holds the emptied databases of skipped tests. The suite skips about half of its
// cases, and MySQL is slow to create tables.
var spare = make(chan string, 1000)

// skipSyncs keeps the server from waiting for the disk, until the test ends.
func skipSyncs(t *testing.T) {
	t.Helper()
	needServer(t)
	check(t, shared.exec("SET GLOBAL innodb_flush_log_at_trx_commit = 0, sync_binlog = 0"))
	t.Cleanup(func() {
		check(t, shared.exec("SET GLOBAL innodb_flush_log_at_trx_commit = DEFAULT, sync_binlog = DEFAULT"))
	})
}

func findProgram() (string, error) {
	if program := os.Getenv(programVariable); program != "" {
		return exec.LookPath(program)
	}
	for _, name := range []string{"mariadbd", "/usr/sbin/mariadbd", "mysqld", "/usr/sbin/mysqld"} {
		if program, err := exec.LookPath(name); err == nil {
			return program, nil
		}
	}
	return "", errNotInstalled
}

func (s *server) create() error {
	program, err := findProgram()
	if err != nil {
		return err
	}
	version, err := exec.Command(program, "--no-defaults", "--version").Output()
	if err != nil {
		return fmt.Errorf("%s --version: %w", program, err)
	}
	if s.dir, err = os.MkdirTemp("", "msgflux-mysql-"); err != nil {
		return err
	}
	data := filepath.Join(s.dir, "data")
	s.command = []string{
		program, "--no-defaults", "--datadir=" + data, "--tmpdir=" + s.dir, "--log-error=" + filepath.Join(s.dir, "log.err"),
		"--socket=" + filepath.Join(s.dir, "socket"), "--skip-networking", "--loose-mysqlx=OFF", "--max-connections=1000",
		"--innodb-file-per-table=OFF", "--performance-schema=OFF", // these make new tables and the start cheaper
	}
	if os.Geteuid() == 0 {
		s.command = append(s.command, "--user=root")
	}
	initialize := "--initialize-insecure"
	if bytes.Contains(version, []byte("MariaDB")) {
		initialize = "--bootstrap"
		s.command = append(s.command, "--skip-grant-tables") // it then needs no system tables
	}
	if err := errors.Join(os.Mkdir(data, 0o700), exec.Command(program, append(s.command[1:], initialize)...).Run()); err != nil {
		return errors.Join(s.explain(err), os.RemoveAll(s.dir))
	}
	return s.start()
}

// guardScript runs the server until its own input ends. Only this process holds the other
// end of that pipe, so the server and its folder go however the tests end.
const guardScript = `"$@" & read -r next; kill -9 $!; wait; [ "$next" = restart ] || rm -rf "$0"`

// start returns once the server answers.
func (s *server) start() (err error) {
	guard := exec.Command("/bin/sh", append([]string{"-c", guardScript, s.dir}, s.command...)...)
	guard.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // so that it survives Ctrl+C
	if s.input, err = guard.StdinPipe(); err != nil {
		return err
	}
	if err := guard.Start(); err != nil {
		return err
	}
	s.guard = guard
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		if err = s.exec("DO 1"); err == nil {
			return nil
		}
	}
	return s.explain(err)
}

// kill ends the server with kill -9. It keeps the data only if next is "restart".
func (s *server) kill(next string) error {
	_, err := fmt.Fprintln(s.input, next)
	return errors.Join(err, s.guard.Wait())
}

func (s *server) explain(err error) error {
	log, _ := os.ReadFile(filepath.Join(s.dir, "log.err")) // a server that never ran has no log
	return fmt.Errorf("start %s: %w\n%s", s.command[0], err, log[max(0, len(log)-2000):])
}

func (s *server) dsn(database string) string {
	return fmt.Sprintf("root@unix(%s)/%s", filepath.Join(s.dir, "socket"), database)
}

func (s *server) exec(statement string) error {
	db, err := sql.Open("mysql", s.dsn(""))
	if err != nil {
		return err
	}
	defer db.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	_, err = db.ExecContext(ctx, statement)
	return err
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
