//go:build unix

package faults

import (
	"cmp"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/ledger"
	"github.com/msgflux-go/msgflux/store"
)

// Fewer server connections than clients makes every client move between them.
const pgBouncerConfig = `
[databases]
* = host=%s port=%d user=%s password='%s'
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 6
server_round_robin = 1
`

// startPgBouncer returns the address of a pooler in front of the rig's database.
func startPgBouncer(r *rig, settings ...string) string {
	t := r.t
	t.Helper()
	program, err := exec.LookPath("pgbouncer")
	if err != nil {
		program, err = exec.LookPath("/usr/sbin/pgbouncer")
	}
	if ci, _ := strconv.ParseBool(os.Getenv("CI")); err != nil && !ci {
		t.Skip("no PgBouncer: apt-get install pgbouncer, or brew install pgbouncer")
	}
	check(t, err)

	free, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	addr, server := free.Addr().(*net.TCPAddr), r.store.config(t)
	config := filepath.Join(r.dir, "pgbouncer.ini")
	check(t, os.WriteFile(config, fmt.Appendf(nil, pgBouncerConfig+strings.Join(settings, "\n"),
		server.Host, server.Port, server.User, cmp.Or(server.Password, "unused"), addr.Port), 0o600))

	// The shell ends the pooler when its input ends, even if this process is killed.
	cmd := exec.Command("/bin/sh", "-c", `"$@" & read -r _; kill -9 $!; wait`, "sh", program, "--quiet", config)
	if os.Geteuid() == 0 {
		cmd.Args = append(cmd.Args, "--user=nobody")
	}
	cmd.Stderr = t.Output()
	input, err := cmd.StdinPipe()
	check(t, err)
	check(t, free.Close())
	check(t, cmd.Start())
	t.Cleanup(func() { check(t, errors.Join(input.Close(), cmd.Wait())) })
	r.until("PgBouncer listens", func() bool {
		conn, err := net.Dial("tcp", addr.String())
		return err == nil && conn.Close() == nil
	})
	return addr.String()
}

func TestPgBouncerInTransactionMode(t *testing.T) {
	t.Parallel()
	// describe_exec works only because Open replaces it.
	for _, mode := range []string{"cache_describe", "describe_exec", "exec", "simple_protocol"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			direct := newRig(t, newPostgres(t))
			// Everything goes through the pooler, the migration included. It passes on
			// no notification, so the poll alone finds what is published outside.
			r := newRig(t, direct.store.via(t, startPgBouncer(direct), "default_query_exec_mode", mode), plain, ordered, counter)
			sp := spec{EagerPurge: true}
			services := []*service{r.start(sp), r.start(sp), r.outside()}
			r.publish(task{ID: "held", Held: true}, task{ID: "redelivered", Key: "k", Fails: 2})
			for _, s := range services {
				s.run(t.Context(), load{Publishers: 5, Each: 6, Task: task{Key: "k"}})
			}

			s, ctx := r.outside(), t.Context()
			inTx, scheduled := task{ID: "in a transaction"}, task{ID: "scheduled"}
			check(t, s.record(inTx, func() error {
				return s.inTx(ctx, func(tx *sql.Tx) error { return s.bus.Publish(ctx, inTx, msgflux.InTx(s.wrap(tx))) })
			}))
			check(t, s.record(scheduled, func() error {
				_, err := s.bus.Schedule(ctx, scheduled, time.Now())
				return err
			}))
			id, err := s.bus.Schedule(ctx, task{ID: "cancelled"}, time.Now().Add(time.Hour))
			check(t, err)
			if cancelled, err := s.bus.CancelScheduled(ctx, id); !cancelled {
				t.Errorf("CancelScheduled gave false, %v", err)
			}

			r.await(1, event{Kind: called, What: "Purge"})
			r.openGate(everyone)
			r.judge(ledger.NoFaults)
			r.wantNone(event{Kind: errored})
			r.wantNone(event{Kind: callFailed})
			for _, e := range r.find(event{Kind: logged}) {
				if !strings.Contains(e.Text, errPlanned.Error()) {
					t.Errorf("%s logged: %s", e.Who, e.Text)
				}
			}
			renew(t, s.store, insertSingly(t, s.store))
		})
	}
}

// One message for one consumer, with no chosen id, is written by a bare statement,
// which describe_exec would prepare on one server connection and run on another.
func insertSingly(t *testing.T, st store.Store) []store.Delivery {
	t.Helper()
	_, err := st.Subscribe(t.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: "single", Type: "single"}}})
	check(t, err)
	const n = 10
	for i := range n {
		_, err := st.Insert(t.Context(), store.InsertRequest{Messages: []store.Message{{ID: fmt.Sprint("single ", i), Type: "single"}}})
		check(t, err)
	}
	want := store.Want{Consumer: "single", Types: []string{"single"}, Limit: 2 * n, MaxBytes: 1 << 20}
	res, err := st.Claim(t.Context(), store.ClaimRequest{Token: 1, Duration: time.Hour, Wants: []store.Want{want}})
	check(t, err)
	if len(res.Deliveries) != n {
		t.Errorf("%d of %d messages inserted singly were stored", len(res.Deliveries), n)
	}
	return res.Deliveries
}

// renew stands in for the buses, whose leases are too long to need it.
func renew(t *testing.T, st store.Store, held []store.Delivery) {
	t.Helper()
	never := store.Lease{Consumer: "single", Seq: 1, Token: 2}
	req := store.RenewRequest{Leases: []store.Lease{never}, Duration: time.Hour}
	for _, d := range held {
		req.Leases = append(req.Leases, d.Lease)
	}
	res, err := st.Renew(t.Context(), req)
	check(t, err)
	if !slices.Equal(res.Stale, []store.Lease{never}) {
		t.Errorf("the stale leases are %v, want only %v", res.Stale, never)
	}
}
