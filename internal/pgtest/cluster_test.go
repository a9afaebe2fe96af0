package pgtest

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
)

func TestClusterSurvivesACrashAndFailsOver(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	primary := Cluster(t, "cluster_name=it's mine")
	if got := query(t, primary.URL(), "SELECT current_setting('cluster_name') || ' ' || current_setting('fsync')"); got != "it's mine on" {
		t.Errorf("settings are %q", got)
	}
	query(t, primary.URL(), "CREATE TABLE kept (); CREATE UNLOGGED TABLE lost (); INSERT INTO kept DEFAULT VALUES; INSERT INTO lost DEFAULT VALUES RETURNING 1")
	require(t, primary.Crash(ctx))
	require(t, primary.Restart(ctx))
	// Only crash recovery empties an unlogged table.
	if got := query(t, primary.URL(), "SELECT (SELECT count(*) FROM kept) || ' ' || (SELECT count(*) FROM lost)"); got != "1 0" {
		t.Errorf("logged and unlogged rows after a crash: %s, want 1 0", got)
	}

	standby, err := primary.Standby(ctx)
	require(t, err)
	defer func() { require(t, standby.Close()) }()
	if got := query(t, primary.URL(), "INSERT INTO kept DEFAULT VALUES; SELECT sync_state FROM pg_stat_replication"); got != "sync" {
		t.Errorf("the standby is %s", got)
	}
	require(t, primary.Crash(ctx))
	require(t, standby.Promote(ctx))
	require(t, standby.Restart(ctx))
	if got := query(t, standby.URL(), "INSERT INTO kept DEFAULT VALUES; SELECT count(*) FROM kept"); got != "3" {
		t.Errorf("%s rows on the promoted standby, want 3", got)
	}
}

func TestClusterEndsWithAKilledProcess(t *testing.T) {
	const childVariable = "PGTEST_CHILD"
	if os.Getenv(childVariable) != "" {
		fmt.Println(Cluster(t, "fsync=off").URL())
		_, _ = io.Copy(io.Discard, os.Stdin)
		return
	}
	skipIfShort(t)
	t.Parallel()
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), childVariable+"=1")
	_, err := child.StdinPipe()
	require(t, err)
	output, err := child.StdoutPipe()
	require(t, err)
	require(t, child.Start())
	line, err := bufio.NewReader(output).ReadString('\n')
	require(t, err)
	if !strings.HasPrefix(line, "postgres://") {
		_ = child.Wait()
		Cluster(t) // skips or fails for the child's reason
		t.Fatalf("the child said %q", line)
	}
	address := strings.TrimSpace(line)
	dir := filepath.Dir(query(t, address, "SHOW data_directory"))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	conn, err := pgx.Connect(ctx, address)
	require(t, err)
	defer conn.Close(ctx)

	require(t, child.Process.Kill())
	_ = child.Wait() // reports the kill
	if _, _ = conn.WaitForNotification(ctx); ctx.Err() != nil {
		t.Fatal("the server outlived its process")
	}
	for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
		if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
			return
		}
	}
	t.Errorf("%s was left behind", dir)
}
