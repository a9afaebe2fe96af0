package postgres_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/store"
)

// sale is what the SQL function publishes.
type sale struct {
	ID   int    `json:"id"`
	Note string `json:"note,omitempty"`
}

func (sale) MessageType() string { return "sale" }

type seen struct {
	sale
	msgflux.Delivery
}

func watch(t testing.TB, name string, s msgflux.Semantics, opts ...msgflux.ConsumerOption) (chan seen, func(*msgflux.Bus)) {
	got := make(chan seen, 1000)
	return got, func(bus *msgflux.Bus) {
		check(t, msgflux.Register(bus, name, s, func(ctx context.Context, m sale) error {
			d, _ := msgflux.DeliveryFromContext(ctx)
			got <- seen{m, d}
			return nil
		}, opts...))
	}
}

type querier interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

func publishSale(t testing.TB, db querier, payload, opts string) (id string, err error) {
	err = db.QueryRow(t.Context(), `SELECT msgflux.publish('sale', $1::text::jsonb, $2::text::jsonb)`, payload, opts).Scan(&id)
	return id, err
}

func subscribeToSales(t testing.TB, st store.Store) {
	must(st.Subscribe(t.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: "c", Type: "sale"}, {Consumer: "c", Type: "refund"}}}))
}

func refused(t testing.TB, err error, code, cause string) {
	t.Helper()
	if failure, ok := errors.AsType[*pgconn.PgError](err); !ok || failure.Code != code || !strings.Contains(failure.Message, cause) {
		t.Errorf("got %.300v, want SQLSTATE %s and %q", err, code, cause)
	}
}

// The poll is too slow for these tests, so each message also shows that a wake-up came.
var neverPoll = msgflux.WithPollInterval(time.Hour)

func TestARowTriggerPublishesUnderTheDocumentedGrants(t *testing.T) {
	t.Parallel()
	owner := newPool(t, pgtest.URL(t), 1)
	runScript(t, owner, must(pgstore.MigrationSQL()))
	url := newLogin(t, owner, grantService+`
		CREATE TABLE public.sales (id int, customer text COLLATE "POSIX");
		CREATE FUNCTION public.announce() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
			PERFORM msgflux.publish('sale', jsonb_build_object('id', NEW.id), jsonb_build_object('key', NEW.customer, 'tenant', NEW.customer));
			RETURN NULL;
		END $$;
		CREATE TRIGGER announce AFTER INSERT ON public.sales FOR EACH ROW EXECUTE FUNCTION public.announce();
		GRANT INSERT ON public.sales TO %[1]s`)
	durable, registerDurable := watch(t, "ledger", msgflux.AtLeastOnce, msgflux.Ordered())
	heard, registerBroadcast := watch(t, "cache", msgflux.Broadcast)
	bus := start(t, open(t, url), func(b *msgflux.Bus) { registerDurable(b); registerBroadcast(b) }, neverPoll)

	app := newPool(t, url, 1)
	runScript(t, app, `BEGIN; INSERT INTO sales VALUES (-1, 'ada'); ROLLBACK`)
	runScript(t, app, `BEGIN; SAVEPOINT s; INSERT INTO sales VALUES (-2, 'ada'); ROLLBACK TO s; INSERT INTO sales SELECT generate_series(1, 20), 'ada'; COMMIT`)
	check(t, bus.Publish(t.Context(), sale{ID: 21}, msgflux.WithKey("ada"), msgflux.WithTenant("ada")))
	runScript(t, app, `INSERT INTO sales VALUES (22, 'ada')`)

	heardIDs, last := map[int]bool{}, ""
	for want := 1; want <= 22; want++ {
		got := receive(t, durable)
		id := must(uuid.Parse(got.Delivery.ID))
		made := time.Unix(id.Time().UnixTime())
		if got.sale.ID != want || got.Key != "ada" || got.Tenant != "ada" || id.Version() != 7 || id.Variant() != uuid.RFC4122 ||
			got.PublishedAt.Sub(made).Abs() > patience || time.Since(made).Abs() > 2*patience || want <= 20 && got.Delivery.ID <= last {
			t.Fatalf("message %d is %+v, after the id %s", want, got, last)
		}
		last = got.Delivery.ID
		heardIDs[receive(t, heard).sale.ID] = true
	}
	if len(heardIDs) != 22 || heardIDs[-1] || heardIDs[-2] {
		t.Fatalf("the broadcast consumer got %v", heardIDs)
	}
	runScript(t, app, `INSERT INTO sales VALUES (23, NULL)`)
	if got := receive(t, durable); got.sale.ID != 23 || got.Key != "" {
		t.Fatalf("with null options: %+v", got)
	}

	_, err := publishSale(t, newPool(t, newLogin(t, owner, grantReading), 1), `{}`, `{}`)
	refused(t, err, "42501", "permission denied")
}

func TestTheSQLFunctionTakesOptions(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	st, db := open(t, url), newPool(t, url, 1)
	got, register := watch(t, "c", msgflux.AtLeastOnce)
	start(t, st, register, msgflux.WithPollInterval(20*time.Millisecond))

	id := must(publishSale(t, db, `{"id": 1, "note": "é \" \\"}`, `{"id": "it's {now} @id", "headers": {"a b": "é\n"}, "ttl": 3600.5}`))
	m := receive(t, got)
	if left := time.Until(m.ExpiresAt); id != "it's {now} @id" || m.Delivery.ID != id || m.Note != `é " \` ||
		!maps.Equal(m.Headers, map[string]string{"a b": "é\n"}) || left < 50*time.Minute || left > 61*time.Minute {
		t.Fatalf("the id %q gave %+v", id, m)
	}

	must(publishSale(t, db, `{"id": 2}`, `{"id": "later", "at": "9000-01-02T03:04:05.5+01:00"}`))
	waiting := must(st.Capabilities().Admin.Schedules(t.Context(), store.SchedulesRequest{Limit: 5}))
	if len(waiting) != 1 || !waiting[0].At.Equal(time.Date(9000, 1, 2, 2, 4, 5, 5e8, time.UTC)) {
		t.Fatalf("the schedules are %+v", waiting)
	}
	must(publishSale(t, db, `{"id": 3}`, `{"id": "too late", "at": "2001-01-01T00:00:00Z", "ttl": 1}`))
	runScript(t, db, `SELECT msgflux.publish('sale', '{"id": 4}', jsonb_build_object('id', 'later', 'at', now() - interval '1 day'))`)
	if m := receive(t, got); m.sale.ID != 4 {
		t.Fatalf("after the schedule was replaced: %+v", m)
	}
	eventually(t, "the late one expires", func() bool { return count(t, db, `SELECT count(*) FROM msgflux.overview WHERE state = 'expired'`) == 1 })
}

func TestTheSQLFunctionRefusesWhatPublishDoes(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	subscribeToSales(t, open(t, url))
	db := newPool(t, url, 1)
	headers := func(n, size int) string {
		all := map[string]string{}
		for i := range n {
			all[fmt.Sprintf("%02d", i)] = strings.Repeat("x", size-2)
		}
		return fmt.Sprintf(`{"headers": %s}`, must(json.Marshal(all)))
	}
	// A payload of this many bytes, which PostgreSQL writes with 20,001 more.
	payload := func(size int) string {
		return `["a \\\" b\\",` + strings.Repeat("1,", 20_000) + `"` + strings.Repeat("x", size-40_017) + `"]`
	}
	long := strings.Repeat("é", 128)

	for _, c := range []struct{ payload, opts, code, cause string }{
		{`null`, `{}`, "22004", `payload of "sale" is null`},
		{payload(64<<10 + 1), `{}`, "54000", `"sale" is 65537 bytes`},
		{payload(1 << 20), `{}`, "54000", "above the limit of 65536"},
		{`1`, `[]`, "22023", "opts is a JSON array"},
		{`1`, `{"key": "k", "tennant": null}`, "22023", `no option "tennant"`},
		{`1`, `{"key": 7}`, "22023", `"key" is a JSON number`},
		{`1`, `{"id": ""}`, "22023", `"id" is empty`},
		{`1`, `{"id": "` + long + `"}`, "54000", `"id" is 256 bytes`},
		{`1`, `{"key": "` + long + `"}`, "54000", `"key" is 256 bytes`},
		{`1`, `{"tenant": "` + long + `"}`, "54000", `"tenant" is 256 bytes`},
		{`1`, `{"headers": "a"}`, "22023", `"headers" is a JSON string`},
		{`1`, `{"headers": {"a": null}}`, "22023", `"a" is a JSON null`},
		{`1`, `{"headers": {"": "a"}}`, "22023", "is empty"},
		{`1`, `{"headers": {"a\u001b": "a"}}`, "22023", `"a\u001b"`},
		{`1`, `{"headers": {"a\u00a0": "a"}}`, "22023", "white space"},
		{`1`, `{"headers": {"` + long + `": "a"}}`, "54000", "255 bytes"},
		{`1`, headers(65, 2), "54000", "64 headers"},
		{`1`, headers(1, 16<<10+1), "54000", "16384 bytes"},
		{`1`, `{"at": "tomorrow"}`, "22007", `"at" is "tomorrow"`},
		{`1`, `{"at": "2031-05-17T09:30:00"}`, "22007", "with a zone"},
		{`1`, `{"at": "2031-02-30T09:30:00Z"}`, "22007", `"at" is "2031-02-30`},
		{`1`, `{"at": "9999-12-31T23:00:00-05:00"}`, "22007", "years 1 to 9999"},
		{`1`, `{"at": 1900000000}`, "22023", `"at" is a JSON number`},
		{`1`, `{"ttl": "5m"}`, "22023", `"ttl" is "5m"`},
		{`1`, `{"ttl": 0}`, "22023", `"ttl" is 0`},
	} {
		_, err := publishSale(t, db, c.payload, c.opts)
		refused(t, err, c.code, c.cause)
	}
	for _, c := range []struct{ sql, code, cause string }{
		{`SELECT msgflux.publish('Sale', '1')`, "42704", `type "Sale"`},
		{`SELECT msgflux.publish(NULL, '1')`, "22004", "type is null"},
		{`SELECT msgflux.publish('sale', NULL)`, "22004", "payload"},
		{`SELECT msgflux.publish(repeat('t', 256), '1')`, "54000", "type"},
		{`SET LOCAL msgflux.notify = of; SELECT msgflux.publish('sale', '1')`, "22023", "msgflux.notify"},
	} {
		_, err := db.Exec(t.Context(), c.sql)
		refused(t, err, c.code, c.cause)
	}
	if n := count(t, db, `SELECT count(*) FROM msgflux.messages`); n != 0 {
		t.Fatalf("the refusals left %d messages", n)
	}

	must(publishSale(t, db, `1`, headers(64, 256)))
	runScript(t, db, `SELECT msgflux.publish('sale', '1', NULL)`)
	var stored string
	id := must(publishSale(t, db, payload(64<<10), `{"key": "`+strings.Repeat("k", 255)+`"}`))
	check(t, db.QueryRow(t.Context(), `SELECT payload FROM msgflux.overview WHERE id = $1`, id).Scan(&stored))
	if stored != payload(64<<10) {
		t.Fatalf("the largest payload was stored as %.50s", stored)
	}
}

func TestTheSQLFunctionKnowsARepeat(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	st, db, ctx := open(t, url), newPool(t, url, 1), t.Context()
	subscribeToSales(t, st)
	bus, large := start(t, st, nil), strings.Repeat("squeeze me ", 1000)
	check(t, bus.Publish(ctx, sale{1, "<&>"}, msgflux.WithID("go"), msgflux.WithKey("k"), msgflux.WithTenant("t")))
	check(t, bus.Publish(ctx, sale{2, large}, msgflux.WithID("compressed")))
	check(t, bus.Publish(ctx, sale{3, "\x00"}, msgflux.WithID("nul")))
	must(bus.Schedule(ctx, sale{}, time.Now().Add(time.Hour), msgflux.WithID("waiting")))
	must(bus.CancelScheduled(ctx, must(bus.Schedule(ctx, sale{}, time.Now().Add(time.Hour), msgflux.WithID("cancelled")))))

	for range 2 {
		must(publishSale(t, db, `{"note": "<&>", "id": 1}`, `{"id": "go", "key": "k", "tenant": "t", "headers": {"try": "2"}}`))
		must(publishSale(t, db, `{"id": 2, "note": "`+large+`"}`, `{"id": "compressed"}`))
		if id := must(publishSale(t, db, `{"id": 4}`, `{"id": "sql"}`)); id != "sql" {
			t.Fatalf("the id is %q", id)
		}
	}
	check(t, bus.Publish(ctx, sale{ID: 4}, msgflux.WithID("sql")))
	if err := bus.Publish(ctx, sale{ID: 5}, msgflux.WithID("sql")); !errors.Is(err, msgflux.ErrDuplicate) {
		t.Fatalf("another message from Go: %v", err)
	}
	for opts, cause := range map[string]string{
		`{"id": "sql"}`:                               "another payload",
		`{"id": "nul"}`:                               "another payload",
		`{"id": "go", "tenant": "t"}`:                 "another key",
		`{"id": "compressed", "key": "k"}`:            "another key",
		`{"id": "go", "key": "k"}`:                    "another tenant",
		`{"id": "waiting"}`:                           "a waiting schedule",
		`{"id": "cancelled"}`:                         "a cancelled schedule",
		`{"id": "sql", "at": "2031-05-17T09:30:00Z"}`: "cannot replace",
	} {
		_, err := publishSale(t, db, `{"id": 9}`, opts)
		refused(t, err, "23505", cause)
	}
	_, err := db.Exec(ctx, `SELECT msgflux.publish('refund', '{"id": 4}', '{"id": "sql"}')`)
	refused(t, err, "23505", "a sale, not a refund")
	if n := count(t, db, `SELECT count(*) FROM msgflux.overview WHERE state = 'pending'`); n != 4 {
		t.Fatalf("there are %d deliveries, want 4", n)
	}
}

func TestTheSQLFunctionIgnoresAndKeepsTheSessionsSettings(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	got, register := watch(t, "c", msgflux.AtLeastOnce)
	start(t, open(t, url), register, neverPoll)
	db := newPool(t, url, 1)
	runScript(t, db, `
		CREATE SCHEMA mine;
		CREATE TABLE mine.messages (LIKE msgflux.messages INCLUDING ALL);
		CREATE TEMPORARY TABLE subscriptions (LIKE msgflux.subscriptions);
		CREATE FUNCTION mine.gen_random_uuid() RETURNS uuid LANGUAGE sql RETURN NULL::uuid;
		SET search_path = mine, pg_catalog; SET standard_conforming_strings = off; SET datestyle = 'SQL, DMY'; SET bytea_output = escape`)
	const settings = `SELECT hashtext(string_agg(setting, ' ' ORDER BY name)) FROM pg_settings WHERE name NOT LIKE 'plpgsql.%'`
	for i, level := range []string{"READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"} {
		check(t, pgx.BeginTxFunc(t.Context(), db, pgx.TxOptions{BeginQuery: "BEGIN ISOLATION LEVEL " + level}, func(tx pgx.Tx) error {
			var before, after int
			check(t, tx.QueryRow(t.Context(), settings).Scan(&before))
			must(publishSale(t, tx, fmt.Sprintf(`{"id": %d}`, i), `{"headers": {"u0": "b"}}`))
			if check(t, tx.QueryRow(t.Context(), settings).Scan(&after)); before != after {
				t.Error("the call changed a setting")
			}
			return nil
		}))
		if m := receive(t, got); m.sale.ID != i {
			t.Fatalf("under %s: %+v", level, m)
		}
	}
}

func TestTheSQLFunctionCanLeaveOutTheWakeUp(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	st, db := open(t, url), newPool(t, url, 1)
	must(st.Subscribe(t.Context(), store.SubscribeRequest{AddBroadcast: []store.Subscription{{Consumer: "a", Type: "quiet"}, {Consumer: "b", Type: "loud"}}}))
	woken := make(chan []string, 10)
	go func() { _ = st.Capabilities().Wakeups.Listen(t.Context(), func(names []string) { woken <- names }) }()
	receive(t, woken)

	runScript(t, db, `BEGIN; SET LOCAL msgflux.notify = off; SELECT msgflux.publish('quiet', '1'); COMMIT`)
	runScript(t, db, `SELECT msgflux.publish('loud', '1')`)
	if names := receive(t, woken); len(names) != 1 || names[0] != "b" {
		t.Fatalf("the first wake-up is for %q", names)
	}
	// Neither has a delivery, and the purge must not need its slow walk to find them.
	runScript(t, db, `UPDATE msgflux.purge_walk SET rest_until = 'infinity'`)
	if res := must(st.Purge(t.Context(), store.PurgeRequest{Limit: 10})); res.Removed != 2 {
		t.Fatalf("a purge removed %d of 2 broadcast messages", res.Removed)
	}
}

// restore copies one database into another with the server's own programs.
func restore(t *testing.T, from *pgxpool.Pool, to string) {
	var bin string
	check(t, from.QueryRow(t.Context(), `SELECT setting FROM pg_config WHERE name = 'BINDIR'`).Scan(&bin))
	if _, err := exec.LookPath(filepath.Join(bin, "pg_dump")); err != nil {
		t.Skip("the server's pg_dump is not on this machine")
	}
	file := filepath.Join(t.TempDir(), "dump")
	for _, args := range [][]string{{"pg_dump", "-Fc", "-f", file, from.Config().ConnString()}, {"pg_restore", "-e", "-d", to, file}} {
		if out, err := exec.CommandContext(t.Context(), filepath.Join(bin, args[0]), args[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%s: %v: %s", args[0], err, out)
		}
	}
}

func TestTheSQLFunctionSurvivesOddNamesARenameAndARestore(t *testing.T) {
	t.Parallel()
	const first, second = `"A" it's $$ \ {now} @id %s`, `é, $1 "renamed"`
	works := func(url, schema string) {
		t.Helper()
		got, register := watch(t, "c", msgflux.AtLeastOnce)
		bus := start(t, open(t, url, pgstore.WithSchema(schema)), register, neverPoll)
		for i := range 2 { // the first may be found by the claim at the start
			runScript(t, newPool(t, url, 1), fmt.Sprintf(`SELECT %s.publish('sale', '{"id": %d}')`, pgx.Identifier{schema}.Sanitize(), i))
			if m := receive(t, got); m.sale.ID != i {
				t.Fatalf("in %s: %+v", schema, m)
			}
		}
		stop(t, bus)
	}
	url, copied := pgtest.URL(t), pgtest.URL(t)
	db := newPool(t, url, 1)
	runScript(t, db, must(pgstore.MigrationSQL(pgstore.WithSchema(first))))
	works(url, first)
	runScript(t, db, fmt.Sprintf(`ALTER SCHEMA %s RENAME TO %s`, pgx.Identifier{first}.Sanitize(), pgx.Identifier{second}.Sanitize()))
	works(url, second)
	restore(t, db, copied)
	works(copied, second)
}
