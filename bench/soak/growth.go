package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux/store"
)

// sample is the state of things between two rounds.
type sample struct{ heapMB, goroutines, rows, diskMB float64 }

func (s sample) String() string {
	return fmt.Sprintf("heap %.1f MB, %.0f goroutines, %.0f rows in %.1f MB", s.heapMB, s.goroutines, s.rows, s.diskMB)
}

// measureTables counts the rows and bytes of whatever tables the store has.
const measureTables = `
	SELECT sum((xpath('//n/text()',
	               query_to_xml('SELECT count(*) AS n FROM ' || oid::regclass, false, true, '')))[1]::text::float8),
	       sum(pg_total_relation_size(oid))::float8 / 1e6
	FROM pg_class
	WHERE relnamespace = 'msgflux'::regnamespace AND relkind = 'r'`

func (f *fleet) sample(ctx context.Context) (sample, error) {
	runtime.GC()
	runtime.GC() // a sync.Pool is emptied in two steps
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	s := sample{heapMB: float64(memory.HeapAlloc) / 1e6, goroutines: float64(runtime.NumGoroutine())}
	err := f.inspect(ctx, func(conn *pgx.Conn) error { return conn.QueryRow(ctx, measureTables).Scan(&s.rows, &s.diskMB) })
	return s, err
}

// trends says how far each figure may rise. In ten minutes at the default rate, a
// leak of 20 bytes for each message, or of a goroutine for each fault, is too much.
var trends = []struct {
	name          string
	of            func(sample) float64
	factor, slack float64
}{
	{"heap, MB", func(s sample) float64 { return s.heapMB }, 1, 2},
	{"goroutines", func(s sample) float64 { return s.goroutines }, 1, 10},
	// These two vary with how far purge and vacuum have got.
	{"rows", func(s sample) float64 { return s.rows }, 2, 5000},
	{"tables on disk, MB", func(s sample) float64 { return s.diskMB }, 1.5, 8},
}

// leastSamples is one to warm up, and one for each third.
const leastSamples = 4

// checkTrends compares the medians of the first and the last third of the run.
func checkTrends(out io.Writer, samples []sample) error {
	samples = samples[1:]
	third := len(samples) / 3
	var err error
	for _, t := range trends {
		early, late := middle(samples[:third], t.of), middle(samples[len(samples)-third:], t.of)
		allowed := early*t.factor + t.slack
		fmt.Fprintf(out, "%-19s %8.1f early, %8.1f late, %8.1f allowed\n", t.name, early, late, allowed)
		if late > allowed {
			err = errors.Join(err, fmt.Errorf("%s grew from %.1f to %.1f", t.name, early, late))
		}
	}
	return err
}

func middle(samples []sample, of func(sample) float64) float64 {
	values := make([]float64, len(samples))
	for i, s := range samples {
		values[i] = of(s)
	}
	slices.Sort(values)
	return values[len(values)/2]
}

// standingRows is room for what outlives all messages: consumers, subscriptions,
// the replicas' announcements and the schema's version.
const standingRows = 50

// checkPurged waits for retention to run out on the last messages.
func (f *fleet) checkPurged(ctx context.Context, out io.Writer) error {
	// The proofs of commit that a fault left behind have a retention of an hour.
	if err := f.inspect(ctx, func(conn *pgx.Conn) error {
		aged, err := conn.Exec(ctx, `UPDATE msgflux.tx_marks SET at = at - $1::interval`, store.ReceiptLife)
		fmt.Fprintf(out, "%d proofs of commit are left, and made an hour older.\n", aged.RowsAffected())
		return err
	}); err != nil {
		return err
	}
	return await(ctx, retention+time.Minute, func(ctx context.Context) error {
		s, err := f.sample(ctx)
		if err != nil {
			return err
		}
		if s.rows > standingRows {
			return fmt.Errorf("%.0f rows have outlived their retention", s.rows)
		}
		fmt.Fprintf(out, "After retention, %.0f rows are left.\n", s.rows)
		return nil
	})
}
