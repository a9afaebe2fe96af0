// Command worker is the service that the rolling tests deploy. They build this
// source against the working tree and against the last release, so it may use only
// what both have. The exception is sharing.go, which the tag "released" leaves out.
//
// It reads one command from each line of its input, answers each with one line of
// output, and shuts down when the input ends. Its first line says that it has
// started. Any error ends it.
package main

import (
	"bufio"
	"context"
	"database/sql"
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"os"
	"strings"
	"sync/atomic"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib" // the application's own connections

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

var (
	name        = flag.String("name", "", "the name of this process in the journal")
	location    = flag.String("store", "", "a PostgreSQL URL, or the path of a SQLite file")
	journalPath = flag.String("journal", "", "the file to which all processes append their events")
	consume     = flag.Bool("consume", false, "run the consumers")
	purge       = flag.Bool("purge", false, "remove messages as soon as they are finished")
	periodic    = flag.Bool("periodic", false, "publish a message every second")
)

// lease cannot lapse in a test, so nothing excuses a duplicate.
const lease = time.Hour

type worker struct {
	journal  *os.File
	store    store.Store
	db       *sql.DB
	wrap     func(*sql.Tx) store.Tx
	close    func() error
	messages string // the table
	ops      *admin.Client
	bus      *msgflux.Bus
	sent     int
	outage   atomic.Bool // the consumers' partner is down
	rest     func()      // ends the flow of traffic
}

func main() {
	flag.Parse()
	ctx := context.Background()
	w := &worker{rest: func() {}}
	w.open(ctx)
	w.start(ctx)
	fmt.Println("started")
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		fmt.Println(w.obey(ctx, input.Text()))
	}
	w.rest()
	check(w.bus.Shutdown(ctx))
	check(errors.Join(w.close(), w.journal.Close()))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func (w *worker) open(ctx context.Context) {
	w.journal = must(os.OpenFile(*journalPath, os.O_WRONLY|os.O_APPEND, 0))
	if strings.HasPrefix(*location, "postgres") {
		st, db := must(pgstore.Open(ctx, *location)), must(sql.Open("pgx", *location))
		db.SetMaxOpenConns(4)
		w.store, w.db, w.wrap, w.messages = st, db, st.SQLTx, "msgflux.messages"
		w.close = func() error { return errors.Join(db.Close(), st.Close()) }
	} else {
		st := must(sqlitestore.Open(ctx, *location))
		w.store, w.db, w.wrap, w.close, w.messages = st, st.DB(), st.Tx, st.Close, "msgflux_messages"
	}
	w.ops = must(admin.New(w.store))
}

func (w *worker) start(ctx context.Context) {
	opts := []msgflux.Option{
		msgflux.WithStore(w.store), msgflux.WithLogger(slog.New(slog.NewTextHandler(os.Stderr, nil))),
		msgflux.WithLease(lease), msgflux.WithPollInterval(50 * time.Millisecond), msgflux.WithPromotionInterval(50 * time.Millisecond),
		msgflux.WithRetry(0, time.Millisecond), msgflux.WithRedelivery(10, 5*time.Millisecond),
	}
	if *purge {
		opts = append(opts, msgflux.WithPurge(0, 100*time.Millisecond))
	}
	w.bus = must(msgflux.New(opts...))
	if *consume {
		for consumer, opts := range consumers {
			check(msgflux.Register(w.bus, consumer, msgflux.AtLeastOnce, func(ctx context.Context, t task) error {
				return w.handle(ctx, consumer, t)
			}, append(opts, shareOptions()...)...))
		}
	}
	if *periodic {
		check(msgflux.Every(w.bus, "clock", "@every 1s", func(due time.Time) task {
			t := task{ID: fmt.Sprint("tick-", due.Unix())}
			w.note("begun", t.ID, "")
			return t
		}))
	}
	check(w.bus.Start(ctx))
}

// note appends an event to the journal, in one write.
func (w *worker) note(kind, id, detail string) {
	must(fmt.Fprintf(w.journal, "%s\t%s\t%s\t%s\n", *name, kind, id, detail))
}

func (w *worker) obey(ctx context.Context, command string) string {
	switch verb, object, _ := strings.Cut(command, " "); verb {
	case "flow":
		w.flow(ctx)
	case "rest":
		w.rest()
	case "publish":
		for range kinds {
			w.send(ctx)
		}
	case "settle":
		w.settle(ctx, object)
	case "replay":
		must(w.ops.Replay(ctx, admin.DeadFilter{All: true}, nil))
	case "unfinished":
		n := int64(len(must(w.store.Capabilities().Admin.Schedules(ctx, store.SchedulesRequest{Limit: 1}))))
		for _, c := range must(w.ops.Consumers(ctx)) {
			n += c.Pending + c.Blocked + c.Processing + c.Failed + c.Dead
		}
		return fmt.Sprint(n)
	case "count":
		var n string
		check(w.db.QueryRowContext(ctx, "SELECT count(*) FROM "+w.messages).Scan(&n))
		return n
	case "describe":
		return fmt.Sprintf("%+v", must(w.ops.Consumers(ctx)))
	case "outage":
		w.outage.Store(true)
	default:
		return w.obeyHolds(ctx, command)
	}
	return "done"
}
