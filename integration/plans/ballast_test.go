package plans_test

import (
	"fmt"
	"hash/fnv"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/store"
)

// Ballast is rows that are no statement's work. It is written with SQL, since each
// message is to be a lone one, and a million commits would take too long. In each
// script, new has one row for each message to add.
var ballast = map[string]string{
	"retained messages": `
		INSERT INTO messages SELECT seq, now(), 0, 0, 0, false, 'retained ' || seq, 'archived', 'key ' || seq, int8send(ARCHIVE), NULL, PAYLOAD FROM new;
		INSERT INTO finished SELECT ARCHIVE, now(), seq, 1 FROM new;
		INSERT INTO history (seq, consumer, attempts, type) SELECT seq, ARCHIVE, 2, 'archived' FROM new;
		INSERT INTO tx_completions SELECT seq, ARCHIVE, 2 FROM new;
		INSERT INTO tx_marks (xid, at) SELECT pg_current_xact_id(), now() FROM new`,
	"another consumer's backlog": `
		INSERT INTO messages SELECT seq, now(), 0, 0, 0, false, 'waiting ' || seq, 'job', 'k' || seq, int8send(ABSENT), NULL, PAYLOAD FROM new;
		INSERT INTO deliveries (seq, mask, consumer, due, since, size, state, type, key)
		SELECT seq, 1, ABSENT, now(), now(), 1, (ARRAY[0, 0, 4, 6])[seq / 64 % 4 + 1], 'job', CASE seq / 64 % 4 WHEN 2 THEN 'k' END FROM new;
		INSERT INTO touched_keys (consumer, keys) SELECT ABSENT, '{k}' FROM new`,
	"an unserved type's backlog": `
		INSERT INTO messages SELECT seq, now(), 0, 0, 0, false, 'unserved ' || seq, 'renamed', NULL, int8send(WORKER), NULL, PAYLOAD FROM new;
		INSERT INTO deliveries (seq, mask, consumer, due, since, size, state, type) SELECT seq, 1, WORKER, now(), now(), 1, 0, 'renamed' FROM new`,
	"dead letters": `
		INSERT INTO messages SELECT seq, now(), 0, 0, 0, false, 'dead ' || seq, 'job', NULL, int8send(BROKEN), NULL, PAYLOAD FROM new;
		INSERT INTO deliveries (seq, mask, consumer, due, since, size, state, type) SELECT seq, 1, BROKEN, now(), now(), 1, 5, 'job' FROM new;
		INSERT INTO history SELECT seq, BROKEN, 1, 1, 'job', 'dead', '{boom}', '{1}', 'boom', 1 FROM new`,
	"earlier figures": `
		INSERT INTO figures (step, start, consumer) SELECT 60, (extract(epoch FROM now())::bigint / 60 - 10 - seq / 64 % 1000) * 60, 'gone ' || seq FROM new`,
	"waiting schedules": `
		INSERT INTO messages SELECT NULL, now() + (ARRAY[24, -1, -1])[seq / 64 % 3 + 1] * interval '1 hour', 0, 0, 0, seq / 64 % 3 = 2,
			'schedule ' || seq, (ARRAY['job', 'unheard', 'archived'])[seq / 64 % 3 + 1], NULL, NULL, NULL, PAYLOAD FROM new`,
	"retries that have a TTL": `
		INSERT INTO messages SELECT seq, now(), 0, 0, 0, false, 'expiring ' || seq, 'code', NULL, int8send(WORKER), NULL, PAYLOAD FROM new;
		INSERT INTO deliveries (seq, mask, consumer, due, since, size, state, type, expires)
		SELECT seq, 1, WORKER, now() + interval '1 day', now(), 1, 1, 'code', now() FROM new`,
	"broadcasts that have been read": `
		INSERT INTO broadcasts (xid, seq, published, nonce, encoding, id, type, key, payload)
		SELECT pg_current_xact_id(), seq, 0, 0, 0, 'heard ' || seq, 'news', 'key ' || seq, PAYLOAD FROM new`,
	"idle, limited and held tenants": tenantBallast,
}

// tenantBallast gives the fair consumer three tenants for each row of new.
const tenantBallast = `
	CREATE TEMPORARY TABLE kept ON COMMIT DROP AS
	SELECT seq + n AS seq, kind || ' ' || seq AS tenant, kind, (extract(epoch FROM now()) * 1000000)::bigint AS at
	FROM new, unnest('{idle,limited,held}'::text[]) WITH ORDINALITY k(kind, n);
	INSERT INTO tenants (consumer, tenant, version, turn, place, tokens, filled, head, types)
	SELECT FAIR, tenant, 1, at, at + 36e8, -1e9, at, now(), CASE kind WHEN 'idle' THEN '{}' ELSE '{hook}' END::text[] FROM kept;
	INSERT INTO holds (consumer, of_tenant, tenant, since, until, span, error) SELECT FAIR, true, tenant, at, at + 36e8, 36e8, 'down' FROM kept WHERE kind = 'held';
	INSERT INTO messages SELECT seq, now(), 0, 0, 0, false, tenant, 'hook', NULL, int8send(FAIR), NULL, PAYLOAD, tenant FROM kept WHERE kind <> 'idle';
	INSERT INTO deliveries (seq, mask, consumer, due, since, sorted, size, state, type, tenant)
	SELECT seq, 1::bigint << (seq & 63)::int, FAIR, now(), now(), now(), 1, 0, 'hook', tenant FROM kept WHERE kind <> 'idle'`

// fairShare has every limit, and none that the tests reach by accident.
var fairShare = store.Share{
	Fair:     true,
	Consumer: store.Limit{Concurrency: 1000, PerSecond: 1e4, Burst: 1000},
	Tenant:   store.Limit{Concurrency: 100, PerSecond: 1e3, Burst: 1000},
}

func consumerID(name string) string {
	h := fnv.New64a()
	_, _ = h.Write([]byte(name))
	return fmt.Sprintf("(%d)::bigint", int64(h.Sum64()))
}

// database is one whose statistics only the test changes.
type database struct {
	t       *testing.T
	url     string
	pool    *pgxpool.Pool
	meter   *meter
	payload int // bytes in each message
	size    int // rows of each kind of ballast
	rounds  int
}

// newDatabase starts a server for the test alone. On a shared one, other tests' open
// transactions would keep dead rows in the indexes, and those would count as costs.
func newDatabase(t *testing.T, payload int) *database {
	server := pgtest.Cluster(t, "fsync=off", "full_page_writes=off")
	db := &database{t: t, url: server.URL(), meter: newMeter(t), payload: payload}
	cfg := must(pgxpool.ParseConfig(db.url))
	cfg.ConnConfig.RuntimeParams["search_path"] = "msgflux"
	db.pool = must(pgxpool.NewWithConfig(t.Context(), cfg))
	t.Cleanup(db.pool.Close)

	st := must(pgstore.New(t.Context(), db.pool))
	defer func() { check(t, st.Close()) }()
	must(st.Subscribe(t.Context(), store.SubscribeRequest{Add: []store.Subscription{
		{Consumer: "archive", Type: "archived"}, {Consumer: "worker", Type: "renamed"},
		{Consumer: "absent", Type: "other"}, {Consumer: "broken", Type: "other"}, {Consumer: "fair", Type: "hook"},
	}}))
	check(t, st.Capabilities().Sharing.SetShares(t.Context(), map[string]store.Share{"fair": fairShare}))
	must(st.Capabilities().Fleet.Declare(t.Context(), store.DeclareRequest{
		Process: "archiver", Asks: map[string]store.Terms{"archive": {Retention: 24 * time.Hour}}, Duration: time.Hour,
	}))
	db.exec(`DO $$ DECLARE name text; BEGIN
		FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = 'msgflux' LOOP
			EXECUTE format('ALTER TABLE %I SET (autovacuum_enabled = false)', name);
		END LOOP;
	END $$`)
	return db
}

func (db *database) exec(sql string) {
	db.t.Helper()
	_, err := db.pool.Exec(db.t.Context(), sql)
	check(db.t, err)
}

// grow brings every kind of ballast up to size rows.
func (db *database) grow(size int) {
	db.t.Helper()
	db.add(size-db.size, slices.Collect(maps.Values(ballast))...)
	db.size = size
}

func (db *database) add(rows int, scripts ...string) {
	db.t.Helper()
	fill := strings.NewReplacer("PAYLOAD", fmt.Sprintf("repeat('x', %d)::bytea", db.payload),
		"ARCHIVE", consumerID("archive"), "ABSENT", consumerID("absent"), "WORKER", consumerID("worker"), "BROKEN", consumerID("broken"),
		"FAIR", consumerID("fair"))
	for _, script := range scripts {
		db.exec(fmt.Sprintf(`
			CREATE TEMPORARY TABLE new ON COMMIT DROP AS SELECT nextval('blocks') AS seq FROM generate_series(1, %d); %s`,
			rows, fill.Replace(script)))
	}
}
