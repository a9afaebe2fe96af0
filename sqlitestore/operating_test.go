package sqlitestore_test

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

// The first release's writes are spelled out. Each acts on every delivery that it can.
const (
	oldClaim  = `UPDATE OR FAIL msgflux_deliveries SET lapses = lapses + (state = 3), state = 3, token = 1, due = 4e15 WHERE state < 3;`
	oldReplay = `UPDATE msgflux_deliveries SET failures = 0, lapses = 0, state = 1, due = 1 WHERE state IN (4, 5);`
	oldError  = `
		UPDATE msgflux_deliveries SET attempts = 1, failures = 1, lapses = 0 WHERE state = 3;
		INSERT INTO msgflux_errors (seq, consumer, at, error) SELECT seq, consumer, 1, 'secret ' || seq FROM msgflux_deliveries WHERE state = 3;
		UPDATE msgflux_deliveries AS d SET last_error = (SELECT max(id) FROM msgflux_errors WHERE seq = d.seq) WHERE state = 3;`
	oldFail    = oldError + `UPDATE msgflux_deliveries SET token = NULL, due = 1, state = 2 WHERE state = 3;`
	oldBury    = oldError + `UPDATE msgflux_deliveries SET token = NULL, due = NULL, state = 5 WHERE state = 3;`
	oldDiscard = `
		CREATE TEMP TABLE ended AS SELECT seq, consumer FROM msgflux_deliveries WHERE state IN (4, 5);
		DELETE FROM msgflux_deliveries WHERE state IN (4, 5);
		INSERT INTO msgflux_finished SELECT seq, consumer, 'discarded', 1 FROM ended;
		DROP TABLE ended;`
)

// tablesWith names the tables in which some value contains the text.
func tablesWith(t *testing.T, st *sqlitestore.Store, text string) (tables []string) {
	t.Helper()
	for table := range strings.SplitSeq(value(t, st.DB(), `SELECT group_concat(name) FROM sqlite_schema WHERE type = 'table'`), ",") {
		row := value(t, st.DB(), `SELECT 'concat(' || group_concat(name) || ')' FROM pragma_table_info('`+table+`')`)
		if value(t, st.DB(), fmt.Sprintf(`SELECT count(*) FROM %s WHERE instr(%s, '%s')`, table, row, text)) != "0" {
			tables = append(tables, table)
		}
	}
	return tables
}

func TestErasedContentStaysInNoTable(t *testing.T) {
	t.Parallel()
	for name, endLease := range map[string]func(*testing.T, *sqlitestore.Store, []store.Delivery){
		"completed": func(t *testing.T, st *sqlitestore.Store, held []store.Delivery) {
			settle(t, st, store.Complete, 1, held)
		},
		"buried": func(t *testing.T, st *sqlitestore.Store, held []store.Delivery) { settle(t, st, store.Bury, 1, held) },
		"failed by the first release": func(t *testing.T, st *sqlitestore.Store, _ []store.Delivery) {
			execute(t, st, oldFail)
			wantIDs(t, claim(t, st, 1))
		},
		"buried by the first release": func(t *testing.T, st *sqlitestore.Store, _ []store.Delivery) {
			execute(t, st, oldBury)
			purgeAll(t, st, year)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			st := newStore(t)
			caps := st.Capabilities()
			must(t, st.Subscribe, store.SubscribeRequest{AddBroadcast: subscriptions})
			check(t, caps.Keys.SetOrders(t.Context(), map[string]store.Order{consumer: store.OrderedPastDead}))
			setShare(t, st, consumer, store.Share{Consumer: ampleLimit})
			secret := func(id string) store.Message {
				text := "secret" + id
				return store.Message{ID: text, Type: messageType, Key: "secret", Tenant: text, Headers: []byte(text), Payload: []byte(text), TTL: time.Hour}
			}
			must(t, st.Insert, store.InsertRequest{Messages: []store.Message{secret("done"), secret("dead"), secret("running"), secret("blocked")}})
			must(t, caps.Scheduler.Schedule, store.ScheduleRequest{Message: secret("later"), At: time.Unix(4e9, 0)})
			settle(t, st, store.Complete, 1, claim(t, st, 1))
			purgeAll(t, st, 0) // which leaves it in the log of broadcasts
			settle(t, st, store.Bury, 1, claim(t, st, 1))
			held := claim(t, st, 1)
			change(t, st, store.HoldChange{Scope: store.Scope{Consumer: consumer}, Action: store.RaiseHold, For: 1, Probe: held[0].Lease, Error: "secret"})
			if before := tablesWith(t, st, "secret"); len(before) < 10 {
				t.Fatalf("it is only in %v to begin with", before)
			}

			if res := must(t, caps.Operator.Erase, store.EraseRequest{Key: "secret", Limit: 10}); res != (store.EraseResult{Erased: 5}) {
				t.Errorf("got %+v, want all five erased", res)
			}
			endLease(t, st, held)
			if after := tablesWith(t, st, "secret"); len(after) > 0 {
				t.Errorf("it is still in %v", after)
			}
			for _, table := range []string{"cancellations", "finished", "deliveries", "purgeable", "queues"} {
				wantValue(t, st, `SELECT count(*) FROM msgflux_`+table, "0")
			}
		})
	}
}

func wantGroups(t *testing.T, st store.Store, filter store.DeadFilter, groups, letters int) {
	t.Helper()
	caps := st.Capabilities()
	got := [3]int{
		len(must(t, caps.Admin.DeadGroups, store.DeadGroupsRequest{Filter: filter, Limit: 9999})),
		len(must(t, caps.Admin.DeadLetters, store.DeadLettersRequest{Filter: filter, Limit: 9999})),
		int(must(t, caps.Inspector.CountDead, filter).N),
	}
	if want := [3]int{groups, letters, letters}; got != want {
		t.Fatalf("the groups, the listed and the counted dead letters for %+v are %v, want %v", filter, got, want)
	}
}

func TestCausesFollowTheWritesOfTheFirstRelease(t *testing.T) {
	t.Parallel()
	const n = 1003 // more than one batch of a purge
	st := newStore(t)
	all, byText, byCause := store.DeadFilter{}, store.DeadFilter{ErrorContains: "secret"}, store.DeadFilter{Cause: "secret <n>"}
	must(t, st.Insert, batch(n+1, noKey))
	settle(t, st, store.Bury, 1, claim(t, st, 1))
	execute(t, st, oldClaim+oldBury)
	wantGroups(t, st, all, n+1, n+1)
	wantGroups(t, st, byText, n, n)
	wantGroups(t, st, byCause, 0, 0)
	if res := must(t, st.Purge, store.PurgeRequest{Limit: 1}); !res.More {
		t.Error("one purge gave all the causes")
	}
	wantGroups(t, st, byText, 4, n)
	purgeAll(t, st, 0)
	wantGroups(t, st, all, 2, n+1)
	wantGroups(t, st, byCause, 1, n)

	execute(t, st, oldReplay)
	wantGroups(t, st, all, 0, 0)
	settle(t, st, store.Bury, 1, claim(t, st, n+1))
	execute(t, st, oldDiscard)
	wantGroups(t, st, all, 0, 0)
	wantValue(t, st, `SELECT count(*) FROM msgflux_causes`, "0")

	// The purge frees the ids of the errors, and the next one gets an id that was in use.
	purgeAll(t, st, 0)
	publish(t, st, "late")
	execute(t, st, oldClaim+oldBury)
	wantGroups(t, st, byText, 1, 1)
}

func TestAReplayByTheFirstReleaseClearsExpiry(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	must(t, st.Insert, store.InsertRequest{Messages: []store.Message{{ID: "a", Type: messageType, TTL: time.Microsecond}}})
	execute(t, st, oldClaim+oldBury+oldReplay)
	held := claim(t, st, 1)
	wantIDs(t, held, "a")
	settle(t, st, store.Complete, 1, held)
	purgeAll(t, st, 0)
	wantValue(t, st, `SELECT count(*) FROM msgflux_exemptions`, "0")
}

func TestALeaseOfTheFirstReleaseEndsADebounce(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	caps := st.Capabilities()
	check(t, caps.Keys.SetOrders(t.Context(), map[string]store.Order{consumer: store.LatestOnly}))
	check(t, caps.Debouncer.SetDebounces(t.Context(), map[string]store.Debounce{consumer: {Quiet: time.Hour, MaxWait: time.Hour}}))
	must(t, st.Insert, batch(1, only("key")))
	execute(t, st, oldClaim)
	must(t, st.Insert, batch(1, only("key")))
	wantValue(t, st, `SELECT group_concat(state || ' ' || (token = 1)) FROM msgflux_deliveries`, "3 1,6 0")

	// It completes the first, and lets the second go without a wait.
	execute(t, st, `DELETE FROM msgflux_deliveries WHERE token = 1; UPDATE msgflux_deliveries SET state = 1, due = 1`)
	settle(t, st, store.Fail, 1, claim(t, st, 1))
	settle(t, st, store.Complete, 2, claim(t, st, 1))
}

func TestExpiredMessagesAreEndedInBoundedBatches(t *testing.T) {
	t.Parallel()
	const expired = 2500
	for name, share := range map[string]store.Share{"plain": {}, "fair": fair} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			st := newStore(t)
			setShare(t, st, consumer, share)
			must(t, st.Insert, withTTL(batch(expired, noKey), time.Microsecond))
			publish(t, st, "live")
			first := ask(t, st, consumer, 1, messageType)
			if n := first.Expired[consumer]; n < 1500 || n > 2000 || len(first.More) == 0 {
				t.Fatalf("the first claim gave %+v, want one large batch and More", first)
			}
			second := ask(t, st, consumer, 1, messageType)
			wantIDs(t, second.Deliveries, "live")
			if n := first.Expired[consumer] + second.Expired[consumer]; n != expired {
				t.Errorf("%d expired, want %d", n, expired)
			}
		})
	}
}

func withTTL(req store.InsertRequest, ttl time.Duration) store.InsertRequest {
	for i := range req.Messages {
		req.Messages[i].TTL = ttl
	}
	return req
}

func TestAReaderHearsOfItsGapOnce(t *testing.T) {
	t.Parallel()
	for name, lose := range map[string]string{
		"purged":   `UPDATE msgflux_broadcasts SET stored_at = 1`,
		"restored": `DELETE FROM msgflux_broadcasts; UPDATE msgflux_sequence SET last = 1`,
	} {
		st := newStore(t)
		must(t, st.Subscribe, store.SubscribeRequest{AddBroadcast: subscriptions})
		req := store.ReadRequest{Types: []string{messageType}, Limit: 5, MaxBytes: 1 << 30}
		read := func() store.ReadResult {
			res := must(t, st.Capabilities().Broadcasts.Read, req)
			req.Cursor = res.Cursor
			return res
		}
		publish(t, st, "before")
		read()
		publish(t, st, "missed")
		execute(t, st, lose)
		purgeAll(t, st, year)
		wantValue(t, st, `SELECT count(*) FROM msgflux_broadcasts`, "0")
		if res := read(); !res.Gap {
			t.Errorf("%s: got %+v, want a gap", name, res)
		}
		publish(t, st, "after")
		if res := read(); res.Gap || len(res.Broadcasts) != 1 {
			t.Errorf("%s: got %+v, want one broadcast and no second gap", name, res)
		}
	}
}

func TestTheFirstRecordOfAMinuteCountsAndForgets(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	record := func(ago time.Duration) {
		check(t, st.Capabilities().History.Record(t.Context(), store.RecordRequest{Tallies: map[string]store.Tally{consumer: {Dead: 1}}, Ago: ago}))
	}
	for _, ago := range []time.Duration{0, store.MinuteHistory + time.Hour, store.HourHistory + 2*time.Hour} {
		record(ago)
	}
	publish(t, st, "a")
	execute(t, st, `UPDATE msgflux_watermarks SET value = value - 60e6 WHERE name = 'backlog'`)
	record(0)
	wantValue(t, st, `SELECT group_concat(n) FROM (SELECT sum(dead) || ' ' || max(backlog) AS n FROM msgflux_history GROUP BY step)`, "2 1,3 1")
}

// fillAged adds waiting deliveries and as many dead letters, straight into the tables. A quarter
// of the waiting are of the tenant "large", and the rest of a thousand small ones. Of every thousand
// dead letters, one was declined and the others timed out.
func fillAged(t testing.TB, st *sqlitestore.Store, n int) {
	t.Helper()
	execute(t, st, strings.NewReplacer("$all", fmt.Sprintf("generate_series(1, %d)", 2*n), "$dead", fmt.Sprintf("generate_series(1, %d)", n),
		"$waiting", fmt.Sprintf("generate_series(%d, %d)", n+1, 2*n)).Replace(`
		INSERT INTO msgflux_messages (seq, stored_at, consumers, id, type, key, nonce, published_at, encoding, payload)
			SELECT value, value, '[1]', format('%036d', value), type, format('%04d', value / 1000), 0, value, 0, zeroblob(200) FROM msgflux_routes, $all;
		INSERT INTO msgflux_attributes (seq, tenant) SELECT value, iif(value % 4, 'small ' || (value / 4 % 1000), 'large') FROM $waiting;
		INSERT INTO msgflux_errors (id, seq, consumer, at, error)
			SELECT value, value, 1, value, format('charge order %d: ', value) || iif(value % 1000, 'dial tcp 10.0.0.7:443: i/o timeout', 'card declined') FROM $dead;
		INSERT INTO msgflux_deliveries (seq, consumer, route, state, ordering, last_error) SELECT value, 1, 1, 5, 0, value FROM $dead;
		INSERT INTO msgflux_deliveries (seq, consumer, route, state, ordering, due) SELECT value, 1, 1, 1, 0, value FROM $waiting`))
}

// giveCauses does for fillAged's dead letters what purges would, in less time.
func giveCauses(t testing.TB, st *sqlitestore.Store) {
	t.Helper()
	execute(t, st, `
		INSERT INTO msgflux_deaths SELECT 1, seq, iif(seq % 1000, 1, 2), at, error FROM msgflux_errors;
		INSERT INTO msgflux_causes SELECT cause, 1, iif(cause = 1, 'timeout', 'declined'), count(*) FROM msgflux_deaths GROUP BY cause;
		INSERT OR REPLACE INTO msgflux_watermarks SELECT 'errors', max(id) FROM msgflux_errors`)
}

func TestLargeCountsAreCloseAndSayThatTheyAreEstimates(t *testing.T) {
	if testing.Short() {
		t.Skip("it needs more rows than are counted exactly")
	}
	t.Parallel()
	const n = store.ExactUpTo * 3 / 2
	st := newStore(t)
	caps := st.Capabilities()
	want := func(what string, got store.Count, n float64, estimated bool) {
		t.Helper()
		if off := math.Abs(float64(got.N)/n - 1); got.Estimated != estimated || off > 0.02 || off > 0 && !estimated {
			t.Errorf("%s: got %+v, want %.0f with Estimated %v", what, got, n, estimated)
		}
	}
	fillAged(t, st, n)
	want("without causes", must(t, caps.Inspector.CountDead, store.DeadFilter{}), n, true)
	giveCauses(t, st)
	want("all", must(t, caps.Inspector.CountDead, store.DeadFilter{}), n, false)
	want("few", must(t, caps.Inspector.CountDead, store.DeadFilter{ErrorContains: "declined"}), n/1000, false)
	want("many", must(t, caps.Inspector.CountDead, store.DeadFilter{ErrorContains: "charge"}), n, true)
	group := must(t, caps.Admin.DeadGroups, store.DeadGroupsRequest{Filter: store.DeadFilter{Since: time.UnixMicro(1)}, Limit: 1})[0]
	want("the largest group", store.Count{N: group.Count, Estimated: group.Estimated}, n, true)
	want("the largest tenant", must(t, caps.Inspector.Tenants, store.TenantsRequest{Consumer: consumer, Limit: 1})[0].Waiting, n/4, true)
}
