// Package formats_test guards the stored formats. testdata has a dump of each SQL
// store at each schema version, with messages in every state, and the current code
// must open and drain them all.
//
// After adding a migration, write that version's dumps, and keep the older ones:
//
//	go test ./integration/formats -update
//
// If a released version's dump stops passing, the code is wrong, not the dump.
package formats_test

import (
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/pgtest"
)

var update = flag.Bool("update", false, "write the dumps of the current schema versions")

func TestMain(m *testing.M) { pgtest.Main(m) }

// patience bounds every wait for something that must happen.
const patience = time.Minute

// body is every message. Label repeats its id, to tie a payload to its row.
type body struct{ Label, Filler string }

type (
	parcel body // for the consumers "plain" and "second"
	step   body // for "ordered"
	level  body // for "latest"
	note   body // for "paused"
	tick   body // for "plain", from Every
)

func (parcel) MessageType() string { return "parcel" }
func (step) MessageType() string   { return "step" }
func (level) MessageType() string  { return "level" }
func (note) MessageType() string   { return "note" }
func (tick) MessageType() string   { return "tick" }

func defineYearly(bus *msgflux.Bus) error {
	return msgflux.Every(bus, "new-year", "@yearly", func(time.Time) tick { return tick{Label: "new-year"} })
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startBus(t *testing.T, bus *msgflux.Bus) {
	t.Helper()
	check(t, bus.Start(t.Context()))
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		check(t, bus.Shutdown(ctx))
	})
}

func TestFormats(t *testing.T) {
	for name, d := range map[string]dialect{"postgres": postgres{}, "sqlite": sqlite{}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			fresh := d.open(t, "")
			var version int
			check(t, fresh.db.QueryRow(`SELECT max(version) FROM `+fresh.migrations).Scan(&version))
			current := filepath.Join("testdata", fmt.Sprintf("%s-v%d.sql", name, version))
			if *update {
				populate(t, fresh)
				check(t, os.WriteFile(current, []byte(preamble+backdate(d.dump(t, fresh))), 0o644))
			} else if _, err := os.Stat(current); err != nil {
				t.Errorf("the current schema has no dump; write it with -update: %v", err)
			}

			dumps, err := filepath.Glob(filepath.Join("testdata", name+"-v*.sql"))
			check(t, err)
			for _, path := range dumps {
				t.Run(filepath.Base(path), func(t *testing.T) {
					script, err := os.ReadFile(path)
					check(t, err)
					var written int
					_, err = fmt.Sscanf(filepath.Base(path), name+"-v%d.sql", &written)
					check(t, err)
					drain(t, d.open(t, string(script)).store, written)
				})
			}
		})
	}
}
