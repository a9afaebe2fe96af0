package sqlitestore_test

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

func TestMessagesThatFinishedBeforeTheUpgradeArePurged(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "bus.db")
	// Three messages have finished, at the ends and at the edge of a batch.
	runScript(t, path, sqlitestore.FirstMigration+`
		INSERT INTO msgflux_messages (seq, stored_at, consumers, id, type, nonce, published_at, encoding)
		SELECT value * 3, 1, '[1]', value, 't', 0, 0, 0 FROM generate_series(1, 10005);
		INSERT INTO msgflux_deliveries (seq, consumer, route, state, ordering)
		SELECT seq, 1, 1, 5, 0 FROM msgflux_messages WHERE id NOT IN ('1', '5', '10005')`)
	st := open(t, path)
	if res := must(t, st.Purge, store.PurgeRequest{Limit: 10}); res.Removed != 1 || !res.More {
		t.Errorf("the first call gave %+v, want one batch of the walk", res)
	}
	if removed := purgeAll(t, sibling(t, st), 0); removed != 2 {
		t.Errorf("the rest of the walk removed %d, want 2", removed)
	}

	// A replica of the first release finishes two more, and purges one of them itself.
	execute(t, st, `DELETE FROM msgflux_deliveries WHERE seq IN (6, 9); DELETE FROM msgflux_messages WHERE seq = 6`)
	if res := must(t, st.Purge, store.PurgeRequest{Limit: 10}); res.Removed != 1 || res.More {
		t.Errorf("got %+v, want one message and no second walk", res)
	}
}

func TestACopyOfTheSchemaAloneOpens(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "copy.db")
	runScript(t, path, value(t, newStore(t).DB(), `SELECT group_concat(sql, ';') FROM sqlite_schema`))
	st := open(t, path)
	subscribe(t, st)
	execute(t, st, `DELETE FROM msgflux_sequence`)
	publish(t, st, "a")
	publish(t, st, "b")
	wantIDs(t, claim(t, st, 10), "a", "b")
}

func TestRunningTheScriptAgainKeepsTheMarker(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "bus.db")
	script := sqlitestore.MigrationSQL()
	_, inTx, _ := strings.Cut(script, "\n")
	runScript(t, path, `BEGIN;`+inTx+`COMMIT`)
	st := open(t, path, sqlitestore.WithoutAutoMigrate())
	execute(t, st, `INSERT INTO msgflux_migrations VALUES (9, 2);`+script)
	if got := value(t, st.DB(), `SELECT group_concat(version || ':' || oldest) FROM msgflux_migrations`); got != "1:1,2:1,3:1,9:2" {
		t.Errorf("the record is %s", got)
	}
	subscribe(t, sibling(t, st))
}
