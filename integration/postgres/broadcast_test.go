package postgres_test

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/store"
)

// newsLog is a store with a broadcast subscription, and one reader.
type newsLog struct {
	*pgstore.Store
	t      *testing.T
	db     *pgxpool.Pool
	cursor string
}

func newNewsLog(t *testing.T, url string) *newsLog {
	l := &newsLog{Store: open(t, url), t: t, db: newPool(t, url, 2)}
	must(l.Subscribe(t.Context(), store.SubscribeRequest{AddBroadcast: []store.Subscription{{Consumer: "cache", Type: "news"}}}))
	l.reads(0)
	return l
}

func news(payloads ...string) (req store.InsertRequest) {
	for _, payload := range payloads {
		req.Messages = append(req.Messages, store.Message{ID: rand.Text(), Type: "news", Payload: []byte(payload)})
	}
	return req
}

func (l *newsLog) put(payloads ...string) { must(l.Insert(l.t.Context(), news(payloads...))) }

// reads reads to the end, one broadcast at a time.
func (l *newsLog) reads(wantGaps int, want ...string) {
	l.t.Helper()
	var got []string
	gaps := 0
	for res := (store.ReadResult{More: true}); res.More; l.cursor = res.Cursor {
		res = must(l.Capabilities().Broadcasts.Read(l.t.Context(), store.ReadRequest{Cursor: l.cursor, Types: []string{"news"}, Limit: 1, MaxBytes: 100}))
		for _, b := range res.Broadcasts {
			got = append(got, string(b.Message.Payload))
		}
		if res.Gap {
			gaps++
		}
	}
	if !slices.Equal(got, want) || gaps != wantGaps {
		l.t.Fatalf("read %q with %d gaps, want %q with %d", got, gaps, want, wantGaps)
	}
}

func (l *newsLog) editCursor(field string, value any) {
	var fields map[string]json.RawMessage
	check(l.t, json.Unmarshal([]byte(l.cursor), &fields))
	fields[field] = must(json.Marshal(value))
	l.cursor = string(must(json.Marshal(fields)))
}

// purge makes one pass, and returns how many rows the log has left.
func (l *newsLog) purge() int {
	for res := (store.PurgeResult{More: true}); res.More; {
		res = must(l.Purge(l.t.Context(), store.PurgeRequest{Limit: 2, Cursor: res.Cursor}))
	}
	return count(l.t, l.db, `SELECT count(*) FROM msgflux.broadcasts`)
}

func (l *newsLog) outliveTheLog() {
	runScript(l.t, l.db, fmt.Sprintf(`UPDATE msgflux.broadcast_purge SET at = at - interval '%f seconds'`, store.BroadcastLife.Seconds()))
}

func TestAReaderHearsOfEachGapOnce(t *testing.T) {
	t.Parallel()
	l := newNewsLog(t, pgtest.URL(t))

	l.put("a", "b", "c")
	l.editCursor("SeenAt", time.Now().Add(-store.BroadcastLife-time.Minute).UnixMicro())
	l.reads(1, "a", "b", "c")

	l.put("d", "e")
	l.editCursor("Database", "the one before a restart")
	l.reads(1, "d", "e")

	l.editCursor("Seen", "90000000000:90000000000:")
	l.reads(1)
	l.put("f")
	l.reads(0, "f")

	_, err := l.Capabilities().Broadcasts.Read(t.Context(), store.ReadRequest{Cursor: "7", Types: []string{"news"}, Limit: 1, MaxBytes: 1})
	if !errors.Is(err, store.ErrRejected) {
		t.Fatalf("a foreign cursor gave %v", err)
	}
}

// This has a server of its own, since it depends on its transaction numbers.
func TestTheLogKeepsABroadcastForItsLifeAfterTheCommit(t *testing.T) {
	t.Parallel()
	l := newNewsLog(t, pgtest.Cluster(t, "autovacuum=off").URL())
	if l.purge(); count(t, l.db, `SELECT count(*) FROM msgflux.broadcast_purge`) != 0 {
		t.Fatal("the purge of an empty log wrote something")
	}
	l.put("a", "b", "c")
	l.put("d", "e")
	slow := must(l.db.Begin(t.Context()))
	_, _, err := must(l.Capabilities().Transactions.Bind(l.Tx(slow))).Insert(t.Context(), news("late"))
	check(t, err)
	l.reads(0, "a", "b", "c", "d", "e")
	if l.purge(); l.purge() != 5 || count(t, l.db, `SELECT count(*) FROM msgflux.messages`) != 0 {
		t.Fatal("a purge must remove the messages, and leave the young log alone")
	}

	l.outliveTheLog()
	check(t, slow.Commit(t.Context()))
	if left := l.purge(); left != 1 {
		t.Fatalf("the log has %d rows, want the one that has just been committed", left)
	}
	l.reads(0, "late")
	if l.outliveTheLog(); l.purge() != 0 {
		t.Fatal("the log keeps a row for ever")
	}

	// A restore from a busier server brings rows of transactions that are yet to come.
	const restored = `
		INSERT INTO msgflux.broadcasts (xid, seq, published, nonce, encoding, id, type, payload)
		VALUES ((pg_current_xact_id()::text::bigint + %d)::text::xid8, nextval('msgflux.blocks'), 0, 0, 0, 'old', 'news', 'restored')`
	runScript(t, l.db, fmt.Sprintf(restored, 2)+";"+fmt.Sprintf(restored, 1_000_000))
	for _, payload := range []string{"f", "g", "h"} {
		l.put(payload)
		l.reads(0, payload)
	}
	runScript(t, l.db, `UPDATE msgflux.broadcast_purge SET database = 'the other', low = '900000', high = '900000'`)
	l.purge()
	if l.outliveTheLog(); l.purge() != 0 {
		t.Fatal("the log keeps restored rows for ever")
	}
}
