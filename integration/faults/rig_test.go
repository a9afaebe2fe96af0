//go:build unix

package faults

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/ledger"
	"github.com/msgflux-go/msgflux/internal/starve"
	"github.com/msgflux-go/msgflux/store"
)

// everyone names the gate that all services share.
const everyone = "everyone"

// rig is one test's database, services and journal.
type rig struct {
	t         testing.TB
	dir       string
	store     location
	consumers []string
	// shortLease is a second, or longer if the machine has proved too slow for that.
	shortLease time.Duration
	// anyOrder withdraws the promise of order, for leases so short that a busy
	// machine makes handlers outlive them.
	anyOrder bool

	reader   *os.File
	events   []event
	observer *service // publishes and inspects, and meets no fault on its way
	lastName atomic.Int64
	workers  sync.WaitGroup
}

func newRig(t testing.TB, at location, consumers ...string) *rig {
	t.Helper()
	if testing.Short() {
		t.Skip("-short leaves out the tests that wait for real leases and processes")
	}
	r := &rig{t: t, dir: t.TempDir(), store: at, consumers: consumers, shortLease: starve.Lease(t, time.Second)}
	var err error
	r.reader, err = os.Create(journalPath(r.dir))
	check(t, err)
	t.Cleanup(func() {
		r.workers.Wait()
		if t.Failed() {
			r.explain()
		}
		_ = r.reader.Close()
	})
	if slices.Contains(consumers, counter) {
		for _, statement := range []string{
			`CREATE TABLE counted (id text)`, `CREATE TABLE counter (n integer)`, `INSERT INTO counter VALUES (0)`,
		} {
			_, err := r.outside().sql.Exec(statement)
			check(t, err)
		}
	}
	return r
}

// complete fills in what a spec leaves to the rig.
func (r *rig) complete(sp spec) spec {
	sp.Name, sp.Dir, sp.Store = fmt.Sprint("s", r.lastName.Add(1)), r.dir, cmp.Or(sp.Store, r.store)
	if sp.Consumers == nil {
		sp.Consumers = r.consumers
	}
	return sp
}

// start runs a service in this process until the test ends.
func (r *rig) start(sp spec, opts ...msgflux.Option) *service {
	r.t.Helper()
	s, err := startService(r.t.Context(), r.complete(sp), opts...)
	check(r.t, err)
	r.t.Cleanup(func() {
		r.openGate(everyone)
		if err := s.stop(); err != nil {
			r.t.Errorf("stop %s: %v", s.Name, err)
		}
	})
	return s
}

// outside returns a service that has no consumers.
func (r *rig) outside() *service {
	r.t.Helper()
	if r.observer == nil {
		r.observer = r.start(spec{Consumers: []string{}})
	}
	return r.observer
}

func (r *rig) admin() store.Admin { return r.outside().store.Capabilities().Admin }

func (r *rig) operator() *admin.Client {
	r.t.Helper()
	client, err := admin.New(r.outside().store)
	check(r.t, err)
	return client
}

// addLatecomer subscribes a consumer that runs only once the returned function has
// started a further service. It can get nothing but what the store really kept,
// whereas the others may handle a message before a fault has lost it.
func (r *rig) addLatecomer() (start func()) {
	r.t.Helper()
	_, err := r.outside().store.Subscribe(r.t.Context(), store.SubscribeRequest{
		Add: []store.Subscription{{Consumer: latecomer, Type: task{}.MessageType()}},
	})
	check(r.t, err)
	return func() {
		r.consumers = append(r.consumers, latecomer)
		r.start(spec{})
	}
}

// publish uses each task's id as the message's, so that it can be looked up.
func (r *rig) publish(tasks ...task) {
	r.t.Helper()
	for _, t := range tasks {
		check(r.t, r.outside().publish(r.t.Context(), t, msgflux.WithID(t.ID)))
	}
}

// publishMany publishes n tasks like the model in one batch. Their ids begin with the model's.
func (r *rig) publishMany(n int, model task) {
	r.t.Helper()
	r.publishBatch(copies(n, model))
}

func copies(n int, model task) []task {
	tasks := make([]task, n)
	for i := range tasks {
		tasks[i] = model
		tasks[i].ID = fmt.Sprint(model.ID, "-", i)
	}
	return tasks
}

func (r *rig) publishBatch(tasks []task) {
	r.t.Helper()
	s := r.outside()
	for _, t := range tasks {
		s.journal.add(event{Kind: begun, ID: t.ID, Text: t.Key})
	}
	check(r.t, msgflux.PublishBatch(r.t.Context(), s.bus, tasks))
	for _, t := range tasks {
		s.journal.add(event{Kind: confirmed, ID: t.ID})
	}
}

// flow publishes a load through a service, until the returned function is called.
func (r *rig) flow(s *service, l load) (stop func()) {
	stop = s.runInBackground(r.t.Context(), l)
	r.t.Cleanup(stop)
	return stop
}

func (r *rig) openGate(service string) {
	r.t.Helper()
	check(r.t, os.WriteFile(gatePath(r.dir, service), nil, 0o600))
}

// find returns the events so far that match the pattern.
func (r *rig) find(pattern event) (found []event) {
	r.t.Helper()
	fresh, err := readEvents(r.reader)
	check(r.t, err)
	r.events = append(r.events, fresh...)
	for i := range r.events {
		if r.events[i].Kind == pattern.Kind && r.events[i].matches(pattern) {
			found = append(found, r.events[i])
		}
	}
	return found
}

func (r *rig) count(pattern event) int { return len(r.find(pattern)) }

func (r *rig) until(what string, cond func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(patience); !cond(); time.Sleep(40 * time.Millisecond) {
		if r.t.Failed() || time.Now().After(deadline) {
			r.t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// await waits until n events in all match the pattern.
func (r *rig) await(n int, pattern event) {
	r.t.Helper()
	r.until(fmt.Sprintf("there are %d of %v", n, pattern), func() bool { return r.count(pattern) >= n })
}

// awaitMore waits until n further events match the pattern.
func (r *rig) awaitMore(n int, pattern event) {
	r.t.Helper()
	r.await(r.count(pattern)+n, pattern)
}

func (r *rig) wantNone(pattern event) {
	r.t.Helper()
	if found := r.find(pattern); len(found) > 0 {
		r.t.Errorf("want none, but there are %d like %v", len(found), found[0])
	}
}

// judge waits until the store has no work left, and then consults the ledger. The
// dead letters must be exactly the given messages.
func (r *rig) judge(faults ledger.Faults, dead ...string) ledger.Report {
	r.t.Helper()
	r.until("the store is drained", r.drained)
	letters, err := r.admin().DeadLetters(r.t.Context(), store.DeadLettersRequest{Limit: 100})
	check(r.t, err)
	if !slices.EqualFunc(letters, dead, func(l store.DeadLetter, id string) bool { return l.ID == id }) {
		r.t.Errorf("the dead letters are %+v, want %q", letters, dead)
	}

	l := r.ledger()
	for _, letter := range letters {
		l.Excuse(letter.Ref.Consumer, letter.ID)
	}
	report := l.Check()
	r.t.Log(report)
	t := r.t
	if len(report.Lost)+len(report.Unexpected)+len(report.Repeated) > 0 {
		t = starve.Final(t) // a lapsed lease explains none of these
	}
	if err := report.Err(faults); err != nil || report.Handled == 0 {
		t.Errorf("%v: %v", report, err)
	}
	return report
}

// drained takes an error for a no, since connections may still be recovering.
func (r *rig) drained() bool {
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	schedules, err := r.admin().Schedules(ctx, store.SchedulesRequest{Limit: 1})
	if err != nil || len(schedules) > 0 {
		return false
	}
	consumers, err := r.admin().Consumers(ctx)
	return err == nil && !slices.ContainsFunc(consumers, func(c store.ConsumerStatus) bool {
		// What waits behind a dead letter will not move.
		return c.Pending+c.Processing+c.Failed > 0 || c.Blocked > 0 && c.Dead == 0
	})
}

func (r *rig) ledger() *ledger.Ledger {
	r.t.Helper()
	var promises []ledger.Consumer
	for _, name := range r.consumers {
		c := ledger.Consumer{Name: name, AtMostOnce: name == inMemory || name == counter}
		if name == ordered && !r.anyOrder {
			c.Order = ledger.Ordered
		}
		promises = append(promises, c)
	}
	l := ledger.New(promises...)
	r.find(event{})
	for _, e := range r.events {
		e.enter(l)
	}
	if slices.Contains(r.consumers, counter) {
		rows, err := r.outside().sql.Query(`SELECT id FROM counted`)
		check(r.t, err)
		defer rows.Close()
		for rows.Next() {
			var id string
			check(r.t, rows.Scan(&id))
			l.Handled(counter, id)
		}
		check(r.t, rows.Err())
	}
	return l
}

// number runs a query that gives one.
func (r *rig) number(query string) (n int) {
	r.t.Helper()
	check(r.t, r.outside().sql.QueryRow(query).Scan(&n))
	return n
}

// status returns where the first consumer stands with a message.
func (r *rig) status(id string) store.DeliveryStatus {
	r.t.Helper()
	found, err := r.admin().Find(r.t.Context(), store.FindRequest{ID: id, Limit: 1})
	check(r.t, err)
	if len(found) == 0 || len(found[0].Deliveries) == 0 {
		r.t.Fatalf("the store has no delivery of %s", id)
	}
	return found[0].Deliveries[0]
}

// standing returns the status of the first consumer.
func (r *rig) standing() store.ConsumerStatus {
	r.t.Helper()
	consumers, err := r.admin().Consumers(r.t.Context())
	check(r.t, err)
	if len(consumers) == 0 {
		r.t.Fatal("the store has no consumer")
	}
	return consumers[0]
}

// explain logs the last events that were out of the ordinary.
func (r *rig) explain() {
	r.find(event{})
	unusual := slices.DeleteFunc(r.events, func(e event) bool {
		return slices.Contains([]kind{begun, confirmed, handled, called, entered, left}, e.Kind)
	})
	for _, e := range unusual[max(0, len(unusual)-40):] {
		r.t.Log(e.At.Format("04:05.000"), e)
	}
}
