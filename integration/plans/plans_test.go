// Package plans_test checks that what pgstore's statements cost does not depend on
// rows that are not their work. It counts rows and buffers, and never time.
package plans_test

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"testing"
	"time"
)

// Rows of each kind of ballast.
const small, large = 200, 10_000

// within fails if a statement cost more than twice what it did in base. Indexes get
// deeper as they grow, which the test allows for with bufferFactor. A cost may also
// be a little higher in any case, since it includes the dead rows of earlier rounds.
func (c costs) within(t *testing.T, state string, base costs, bufferFactor float64) {
	t.Helper()
	for name, got := range c {
		if want := base[name]; got.rows > 2*want.rows+50 || got.buffers > bufferFactor*want.buffers+30 {
			t.Errorf("%s: %s took %.0f rows and %.0f buffers, against %.0f and %.0f. Its plan:\n%s",
				state, name, got.rows, got.buffers, want.rows, want.buffers, got.plan)
		}
	}
}

func TestCostsDoNotDependOnTablesOrStatistics(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		statistics string
		takenAt    int // rows of ballast; -1 for never
		payload    int
	}{
		{"missing", -1, 20},
		{"missing", -1, 1000},
		{"of empty tables", 0, 20},
		{"of empty tables", 0, 1000},
		{"of small tables", small, 20},
		{"of small tables", small, 1000},
	} {
		t.Run(fmt.Sprintf("statistics %s, payloads of %d bytes", c.statistics, c.payload), func(t *testing.T) {
			t.Parallel()
			db := newDatabase(t, c.payload)
			if c.takenAt == 0 {
				db.start().work()
				db.exec(`VACUUM ANALYZE`)
			}
			old := db.start()
			whenEmpty := old.work()
			db.grow(small)
			if c.takenAt == small {
				db.exec(`VACUUM ANALYZE`)
			}
			old.work() // so that the base, too, steps over the dead rows of a round before it
			base := old.work()
			whenEmpty.within(t, "empty tables", base, 2)

			db.grow(large)
			old.work().within(t, "large tables, with plans cached earlier", base, 4)
			db.start().work().within(t, "large tables, with new plans", base, 4)
			db.exec(`ANALYZE`)
			old.work().within(t, "large tables, with fresh statistics", base, 4)
		})
	}
}

func TestPlansForLargeTablesSuitSmallOnes(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, 20)
	db.grow(small)
	p := db.start()
	base := p.work()
	db.grow(large)
	db.exec(`ANALYZE`)
	p.work()
	db.exec(`DELETE FROM messages; DELETE FROM deliveries; DELETE FROM history; DELETE FROM finished; DELETE FROM touched_keys; DELETE FROM tx_marks`)
	db.exec(`DELETE FROM tenants; DELETE FROM holds; DELETE FROM broadcasts`)
	db.exec(`VACUUM`)
	p.work().within(t, "emptied tables, with the statistics of large ones", base, 4)
}

// With MSGFLUX_TEST_LARGE=1 this compares 100,000 rows of each kind with a million,
// which takes some minutes and 4 GB of disk. Run it with -v to see the figures.
func TestCostsStayFlatAsTablesGrowTenfold(t *testing.T) {
	t.Parallel()
	size := 3_000
	if os.Getenv("MSGFLUX_TEST_LARGE") != "" {
		size = 100_000
	}
	db := newDatabase(t, 20)
	p := db.start()
	measure := func(size int) costs {
		db.grow(size)
		db.exec(`VACUUM ANALYZE`)
		return p.work()
	}
	before, after := measure(size), measure(10*size)
	after.within(t, "ten times the rows", before, 2)
	for _, name := range slices.Sorted(maps.Keys(after)) {
		t.Logf("%-22s rows %5.0f → %5.0f, buffers %5.0f → %5.0f", name, before[name].rows, after[name].rows, before[name].buffers, after[name].buffers)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func eventually(t *testing.T, what string, cond func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !cond(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("it never happened that %s", what)
		}
	}
}
