package postgres_test

import (
	"crypto/rand"
	"fmt"
	neturl "net/url"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/pgstore"
)

const (
	grantReading = `GRANT USAGE ON SCHEMA msgflux TO %[1]s; GRANT SELECT ON ALL TABLES IN SCHEMA msgflux TO %[1]s;`
	grantWriting = grantReading + `GRANT INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA msgflux TO %[1]s;`
	grantService = grantWriting + `GRANT USAGE ON ALL SEQUENCES IN SCHEMA msgflux TO %[1]s;`

	resetSequences = `
		DO $$ DECLARE s text; BEGIN
			FOR s IN SELECT sequencename FROM pg_sequences WHERE schemaname = 'msgflux' LOOP
				EXECUTE format('ALTER SEQUENCE msgflux.%I RESTART', s);
			END LOOP;
		END $$;`
	emptyTables = `
		DO $$ DECLARE s text; BEGIN
			FOR s IN SELECT tablename FROM pg_tables WHERE schemaname = 'msgflux' LOOP
				EXECUTE format('TRUNCATE msgflux.%I', s);
			END LOOP;
		END $$;`
)

func runScript(t testing.TB, pool *pgxpool.Pool, script string) {
	t.Helper()
	_, err := pool.Exec(t.Context(), script)
	check(t, err)
}

// newLogin returns the URL of a new role, which the script names as %[1]s.
func newLogin(t testing.TB, owner *pgxpool.Pool, script string) string {
	t.Helper()
	role := "role_" + strings.ToLower(rand.Text())
	runScript(t, owner, fmt.Sprintf(`CREATE ROLE %[1]s LOGIN PASSWORD 'hunter2';`+script, role))
	u := must(neturl.Parse(owner.Config().ConnString()))
	u.User = neturl.UserPassword(role, "hunter2")
	return u.String()
}

// schemaAt returns the SQL that creates an earlier version of the schema.
func schemaAt(version int) string {
	sql, _, _ := strings.Cut(must(pgstore.MigrationSQL()), fmt.Sprintf("-- msgflux schema version %d\n", version+1))
	return sql
}

func newestVersion() int {
	return strings.Count(must(pgstore.MigrationSQL()), "-- msgflux schema version")
}

func TestOpenRefusesWhatCannotWork(t *testing.T) {
	t.Parallel()
	current := must(pgstore.MigrationSQL())
	const theirs = `CREATE SCHEMA msgflux; CREATE TABLE msgflux.`
	for name, tc := range map[string]struct{ script, grants, want string }{
		"a later release's schema": {
			script: current + `INSERT INTO msgflux.migrations VALUES (999, 998)`, want: "knows version 998, while this one knows version",
		},
		"the application's migrations": {
			script: theirs + `migrations (version bigint); INSERT INTO msgflux.migrations VALUES (20260314)`, want: "migrations belongs to something other",
		},
		"migrations with other columns": {script: theirs + `migrations (name text DEFAULT 'x')`, want: "WithSchema"},
		"the application's messages":    {script: theirs + `messages (body text)`, want: "a schema of its own"},
		"a dropped table":               {script: current + `DROP TABLE msgflux.periodic`, want: "it lacks periodic"},
		"no right on the schema":        {script: current, grants: ";", want: "the role needs USAGE on the schema"},
		"no right on the sequences":     {script: current, grants: grantWriting, want: "blocks"},
		"no right on one table": {
			script: current, grants: grantService + `REVOKE ALL ON msgflux.history FROM %[1]s`, want: "permission denied for history; the role needs",
		},
		"no right to migrate": {script: schemaAt(1), grants: grantService, want: "run `msgflux migrate` as a role"},
		"no session that may migrate": {
			script: schemaAt(1), grants: `ALTER ROLE %[1]s SUPERUSER; ALTER ROLE %[1]s SET default_transaction_read_only = on`, want: "on the primary",
		},
		// The role finds this function before the server's own.
		"PostgreSQL 13": {
			script: `CREATE FUNCTION public.current_setting(text) RETURNS text LANGUAGE sql AS $$ SELECT '130023' $$`,
			grants: `ALTER ROLE %[1]s SET search_path = public, pg_catalog`, want: "is PostgreSQL 13, and the store needs 14 or later; upgrade",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url := pgtest.URL(t)
			owner := newPool(t, url, 1)
			runScript(t, owner, tc.script)
			if tc.grants != "" {
				url = newLogin(t, owner, tc.grants)
			}
			_, err := pgstore.Open(t.Context(), url)
			says(t, err, tc.want)
		})
	}
}

func TestALaterSchemaThatAllowsThisReleaseOpens(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	runScript(t, newPool(t, url, 1), must(pgstore.MigrationSQL())+fmt.Sprintf(`INSERT INTO msgflux.migrations VALUES (999, %d)`, newestVersion()))
	deliverOne(t, url)
}

func deliverOne(t *testing.T, url string, opts ...pgstore.Option) {
	t.Helper()
	got := newInbox()
	bus := start(t, open(t, url, opts...), got.register(t, "c", msgflux.AtLeastOnce))
	check(t, bus.Publish(t.Context(), order{1}))
	got.expect(t, 1)
	stop(t, bus)
}

func TestThoseWhoCannotWriteCanLookIn(t *testing.T) {
	t.Parallel()
	primary := pgtest.Cluster(t, "fsync=off")
	deliverOne(t, primary.URL())
	owner := newPool(t, primary.URL(), 1)
	urls := map[string]string{
		"a role with SELECT":  newLogin(t, owner, grantReading),
		"a read-only session": withParam(t, primary.URL(), "default_transaction_read_only", "on"),
	}
	standby := must(primary.Standby(t.Context()))
	defer func() { check(t, standby.Close()) }()
	urls["a standby"] = standby.URL()

	for who, url := range urls {
		t.Run(who, func(t *testing.T) {
			consumers, err := must(admin.New(open(t, url))).Consumers(t.Context())
			if err != nil || len(consumers) != 1 {
				t.Errorf("got the consumers %v, %v", consumers, err)
			}
		})
	}
}

func TestASchemaCopiedWithoutItsRowsOpens(t *testing.T) {
	t.Parallel()
	for version := 1; version <= newestVersion(); version++ {
		t.Run(fmt.Sprint("version ", version), func(t *testing.T) {
			t.Parallel()
			url := pgtest.URL(t)
			owner := newPool(t, url, 1)
			runScript(t, owner, schemaAt(version)+emptyTables+resetSequences)
			if version == newestVersion() {
				url = newLogin(t, owner, grantService)
			}
			deliverOne(t, url)
			// Earlier releases go by this row.
			if got := count(t, owner, `SELECT max(version) FROM msgflux.migrations`); got != newestVersion() {
				t.Errorf("the recorded version is %d", got)
			}
		})
	}
}

func TestRowsCopiedWithoutTheirSequencesAreMended(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	owner := newPool(t, url, 1)
	original := open(t, url)
	stop(t, start(t, original, newInbox().register(t, "c", msgflux.AtLeastOnce, msgflux.Ordered())))
	bus := start(t, original, nil)
	for id := range 3 {
		check(t, bus.Publish(t.Context(), order{id}, msgflux.WithKey("k")))
	}
	stop(t, bus)
	check(t, original.Close())
	runScript(t, owner, resetSequences)

	service := newLogin(t, owner, grantService)
	_, err := pgstore.Open(t.Context(), service)
	says(t, err, "copied without their sequences; run `msgflux migrate`")
	open(t, newLogin(t, owner, grantReading))
	open(t, url)
	if n := count(t, owner, `SELECT count(*) FROM msgflux.deliveries WHERE id > coalesce(pg_sequence_last_value('msgflux.deliveries_id_seq'), 0)`); n > 0 {
		t.Errorf("%d rows have ids that will be given out again", n)
	}

	got := newInbox()
	bus = start(t, open(t, service), got.register(t, "c", msgflux.AtLeastOnce, msgflux.Ordered()))
	check(t, bus.Publish(t.Context(), order{3}, msgflux.WithKey("k")))
	for id := range 4 {
		got.expect(t, id)
	}
}

func TestTheReaperWorksUnderSetRole(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	owner := newPool(t, url, 1)
	runScript(t, owner, must(pgstore.MigrationSQL()))
	login := newLogin(t, owner, `CREATE ROLE %[1]s_group; GRANT %[1]s_group TO %[1]s; ALTER ROLE %[1]s NOINHERIT; ALTER ROLE %[1]s SET role = %[1]s_group;`+
		strings.ReplaceAll(grantService, "%[1]s", "%[1]s_group"))
	// The superuser's session is not the reaper's to end, and must not stop it.
	for i, address := range []string{url, login} {
		tx := must(newPool(t, address, 1).Begin(t.Context()))
		defer func() { _ = tx.Rollback(t.Context()) }()
		must(tx.Exec(t.Context(), fmt.Sprintf(`SET LOCAL application_name = 'msgflux transaction'; SELECT pg_advisory_xact_lock(%d)`, i)))
	}
	start(t, open(t, login), newInbox().register(t, "c", msgflux.AtLeastOnce))
	eventually(t, "the stalled transaction ends", func() bool { return count(t, owner, `SELECT pg_try_advisory_xact_lock(1)::int`) == 1 })
	if count(t, owner, `SELECT pg_try_advisory_xact_lock(0)::int`) == 1 {
		t.Error("another role's session was ended")
	}
}
