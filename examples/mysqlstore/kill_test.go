//go:build unix

package mysqlstore_test

import (
	"bufio"
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/examples/mysqlstore"
)

// workerVariable holds a DSN, and turns the test binary into the process that is killed.
const workerVariable = "MSGFLUX_TEST_MYSQL_WORKER"

type order struct{ Name string }

// Three workers are killed in the middle of their work, and the server with the second.
func TestKill(t *testing.T) {
	in := open(t, newDatabase(t))
	in.exec(t, `CREATE TABLE placed (name VARBINARY(64) PRIMARY KEY)`)
	in.exec(t, `CREATE TABLE shipped (name VARBINARY(64), KEY (name))`)
	var confirmed []string
	for round := range 3 {
		confirmed = append(confirmed, runWorker(t, in.dsn, func() {
			if round == 1 {
				check(t, shared.kill("restart"))
			}
		})...)
		if round == 1 {
			check(t, shared.start())
		}
	}
	if in.count(t, `msgflux_deliveries WHERE token IS NOT NULL`) == 0 {
		t.Fatal("the kills left no lease to take over")
	}

	bus, err := startShipping(in.Store, in.app)
	check(t, err)
	defer func() { check(t, bus.Shutdown(context.Background())) }()
	eventually(t, "the backlog to be handled", func() bool {
		return in.count(t, `msgflux_messages WHERE scheduled`) == 0 && in.count(t, `msgflux_deliveries`) == 0
	})
	for _, name := range confirmed {
		if in.count(t, `shipped WHERE name = ?`, name) == 0 {
			t.Errorf("%q was confirmed, and is lost", name)
		}
	}
	for what, rows := range map[string]string{
		"shipped twice":                `(SELECT name FROM shipped GROUP BY name HAVING COUNT(*) > 1) twice`,
		"committed, and never shipped": `placed WHERE name NOT IN (SELECT name FROM shipped)`,
		"shipped, and never committed": `shipped WHERE name LIKE 'InTx-%' AND name NOT IN (SELECT name FROM placed)`,
	} {
		if n := in.count(t, rows); n > 0 {
			t.Errorf("%d orders were %s", n, what)
		}
	}
}

// runWorker kills a worker once it has confirmed enough orders of each kind, and has shipped
// some. It returns all that the worker confirmed.
func runWorker(t *testing.T, dsn string, beforeKill func()) (confirmed []string) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	worker := exec.CommandContext(ctx, os.Args[0])
	worker.Env, worker.Stderr = append(os.Environ(), workerVariable+"="+dsn), os.Stderr
	out, err := worker.StdoutPipe()
	check(t, err)
	check(t, worker.Start())
	in, killed := open(t, dsn), false
	kinds, shippedBefore := map[string]int{}, in.count(t, `shipped`)
	for lines := bufio.NewScanner(out); lines.Scan(); {
		confirmed = append(confirmed, lines.Text())
		kind, _, _ := strings.Cut(lines.Text(), "-")
		kinds[kind]++
		if !killed && min(kinds["Publish"], kinds["Schedule"], kinds["InTx"]) >= 30 && in.count(t, `shipped`) > shippedBefore {
			beforeKill()
			check(t, worker.Process.Kill())
			killed = true
		}
	}
	if err := worker.Wait(); !killed {
		t.Fatalf("the worker ended by itself after confirming %v: %v", kinds, err)
	}
	return confirmed
}

// work publishes in three ways, and prints the name of each order that was confirmed. It
// ends when it is killed, or when nobody reads what it prints.
func work(dsn string) error {
	ctx := context.Background()
	st, err := mysqlstore.Open(ctx, dsn)
	if err != nil {
		return err
	}
	app, err := sql.Open("mysql", dsn)
	if err != nil {
		return err
	}
	bus, err := startShipping(st, app)
	if err != nil {
		return err
	}
	for kind, publish := range map[string]func(order) error{
		"Publish":  func(o order) error { return bus.Publish(ctx, o) },
		"Schedule": func(o order) error { _, err := bus.Schedule(ctx, o, time.Now()); return err },
		"InTx": func(o order) error {
			return inTx(ctx, app, func(tx *sql.Tx) error {
				_, err := tx.ExecContext(ctx, `INSERT INTO placed VALUES (?)`, o.Name)
				return errors.Join(err, bus.Publish(ctx, o, msgflux.InTx(st.Tx(tx))))
			})
		},
	} {
		go func() {
			for {
				if o := (order{kind + "-" + rand.Text()}); publish(o) == nil {
					fmt.Println(o.Name)
				}
			}
		}()
	}
	time.Sleep(2 * time.Minute)
	return errors.New("the worker was never killed")
}

// startShipping starts a bus whose consumer records each order in the transaction that completes it.
func startShipping(st *mysqlstore.Store, app *sql.DB) (*msgflux.Bus, error) {
	bus, err := msgflux.New(msgflux.WithStore(st), msgflux.WithLease(2*time.Second), msgflux.WithLogger(slog.New(slog.DiscardHandler)))
	if err != nil {
		return nil, err
	}
	err = msgflux.Register(bus, "shipping", msgflux.AtLeastOnce, func(ctx context.Context, o order) error {
		return inTx(ctx, app, func(tx *sql.Tx) error {
			if _, err := tx.ExecContext(ctx, `INSERT INTO shipped VALUES (?)`, o.Name); err != nil {
				return err
			}
			return msgflux.CompleteInTx(ctx, st.Tx(tx))
		})
	})
	if err != nil {
		return nil, err
	}
	return bus, bus.Start(context.Background())
}
