package sqlitestore_test

import (
	"bytes"
	"database/sql"
	"log"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ncruces/go-sqlite3/vfs"

	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

func TestNoTemporaryFolderIsNeeded(t *testing.T) {
	dir := t.TempDir()
	for _, variable := range []string{"SQLITE_TMPDIR", "TMPDIR", "TMP"} {
		t.Setenv(variable, filepath.Join(dir, "missing"))
	}
	st := open(t, filepath.Join(dir, "bus.db"))
	subscribe(t, st)
	tx := begin(t, st.DB())
	for range 3 {
		_, _, err := bind(t, st, tx).Insert(t.Context(), batch(1000, func(int) string { return "key" }))
		check(t, err)
	}
	check(t, tx.Commit())
	execute(t, st, `PRAGMA cache_size = 10; CREATE TABLE sorted AS SELECT * FROM msgflux_messages ORDER BY random(); VACUUM`)
	if got := len(claim(t, st, 5000)); got != 3000 {
		t.Errorf("%d messages, want 3000", got)
	}
	check(t, st.Close())
	if left, err := os.ReadDir(dir); len(left) != 1 {
		t.Errorf("the folder holds %v (%v), want only the database", left, err)
	}
}

func TestAnOpenReaderThatMakesTheWALGrowIsReported(t *testing.T) {
	var logged bytes.Buffer
	defer log.SetOutput(log.Writer())
	log.SetOutput(&logged)
	st := newStore(t)
	st.WarnOfWALAt(1200)
	write := func(megabytes int) int {
		for range megabytes {
			req := batch(1, noKey)
			req.Messages[0].Payload = make([]byte, 1<<20)
			must(t, st.Insert, req)
		}
		return strings.Count(logged.String(), "a read transaction stays open")
	}
	if warnings := write(6); warnings != 0 {
		t.Errorf("%d warnings with no reader", warnings)
	}
	tx, err := st.DB().BeginTx(t.Context(), &sql.TxOptions{ReadOnly: true})
	check(t, err)
	defer func() { check(t, tx.Rollback()) }()
	check(t, tx.QueryRow(`SELECT count(*) FROM msgflux_messages`).Scan(new(int)))
	if warnings := write(7); warnings != 1 {
		t.Errorf("%d warnings with a reader, want 1", warnings)
	}
}

// syncCounter counts the syncs of the WAL.
type syncCounter struct {
	vfs.VFSFilename
	syncs *atomic.Int64
}

func (c syncCounter) OpenFilename(name *vfs.Filename, flags vfs.OpenFlag) (vfs.File, vfs.OpenFlag, error) {
	file, opened, err := c.VFSFilename.OpenFilename(name, flags)
	if err == nil && flags&vfs.OPEN_WAL != 0 {
		file = countedFile{file, c.syncs}
	}
	return file, opened, err
}

type countedFile struct {
	vfs.File
	syncs *atomic.Int64
}

func (f countedFile) Sync(flags vfs.SyncFlag) error {
	f.syncs.Add(1)
	return f.File.Sync(flags)
}

func TestACallThatFindsItsWorkDoneSyncs(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	var syncs atomic.Int64
	sqlitestore.WrapFiles(dir, func(inner vfs.VFSFilename) vfs.VFSFilename { return syncCounter{inner, &syncs} })
	st := open(t, filepath.Join(dir, "bus.db"))
	subscribe(t, st)
	ctx, caps := t.Context(), st.Capabilities()
	later := store.ScheduleRequest{Message: messages("later").Messages[0], At: time.Unix(1, 0)}
	for name, call := range map[string]func(){
		"Subscribe":   func() { subscribe(t, st) },
		"Insert":      func() { publish(t, st, "m") },
		"InTx":        func() { check(t, insertInTx(ctx, st, messages("m"))) },
		"Schedule":    func() { must(t, caps.Scheduler.Schedule, later) },
		"Cancel":      func() { must(t, caps.Scheduler.Cancel, "later") },
		"SetOrders":   func() { check(t, caps.Keys.SetOrders(ctx, map[string]store.Order{consumer: store.Ordered})) },
		"Declare":     func() { must(t, caps.Fleet.Declare, store.DeclareRequest{Process: "p"}) },
		"Define":      func() { must(t, caps.Periodic.Define, store.DefineRequest{Name: "tick"}) },
		"Fire":        func() { must(t, caps.Periodic.Fire, store.FireRequest{Name: "tick"}) },
		"Replay":      func() { must(t, caps.Admin.Replay, []store.DeliveryRef{{Consumer: consumer, Seq: 1}}) },
		"Unsubscribe": func() { must(t, caps.Admin.Unsubscribe, store.UnsubscribeRequest{Consumer: "nobody"}) },
	} {
		call()
		before := syncs.Load()
		if call(); syncs.Load() != before+1 {
			t.Errorf("a repeat of %s synced %d times, want once", name, syncs.Load()-before)
		}
	}
	before := syncs.Load()
	must(t, st.Subscribe, store.SubscribeRequest{})
	if check(t, caps.Wakeups.Notify(ctx, nil)); syncs.Load() != before {
		t.Error("a read or a wake-up synced")
	}
}
