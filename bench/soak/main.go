// Soak runs mixed load with faults on several buses and a PostgreSQL that it
// starts itself. It fails unless nothing is lost, key order holds, the heap and
// the goroutines stay flat and the tables do not grow past their retention.
//
//	go run ./soak            # ten minutes
//	go run ./soak -for 40s
//
// The time is cut into rounds. Each has one fault and a ledger of its own, which
// is checked and dropped before the heap is measured.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"time"
)

const (
	shortestSoak = 30 * time.Second
	longestRound = 15 * time.Second
	// overtime bounds the start, the last round's settling and the last purge.
	overtime = 3 * time.Minute
	maxRate  = 10_000
)

func main() {
	length := flag.Duration("for", 10*time.Minute, "how long to run")
	rate := flag.Int("rate", 200, "operations a second; each is about two messages")
	verbose := flag.Bool("v", false, "show the buses' logs")
	flag.Parse()
	log := slog.New(slog.DiscardHandler)
	if *verbose {
		log = slog.Default()
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := fmt.Errorf("unexpected argument %q: give the time with -for", flag.Arg(0))
	if flag.NArg() == 0 {
		err = soak(ctx, *length, *rate, log, os.Stdout)
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "soak: FAILED:", err)
		os.Exit(1)
	}
	fmt.Println("soak: passed")
}

func soak(ctx context.Context, length time.Duration, rate int, log *slog.Logger, out io.Writer) (err error) {
	if length < shortestSoak {
		return fmt.Errorf("-for is %v, and a trend needs at least %v", length, shortestSoak)
	}
	if rate < 1 || rate > maxRate {
		return fmt.Errorf("-rate is %d, and must be from 1 to %d", rate, maxRate)
	}
	ctx, cancel := context.WithTimeout(ctx, length+overtime)
	defer cancel()
	f, err := startFleet(ctx, log)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.close()) }()

	var samples []sample
	var confirmed, handled, duplicated int
	start := time.Now()
	for number := 1; time.Since(start) < length || len(samples) < leastSamples; number++ {
		fault := faults[(number-1)%len(faults)]
		report, err := f.play(ctx, number, fault, min(length/10, longestRound), rate)
		if err != nil {
			return fmt.Errorf("round %d (%s): %w", number, fault.name, err)
		}
		s, err := f.sample(ctx)
		if err != nil {
			return err
		}
		samples = append(samples, s)
		confirmed, handled, duplicated = confirmed+report.Confirmed, handled+report.Handled, duplicated+len(report.Duplicated)
		fmt.Fprintf(out, "%6s  %-22s  %s | %s\n", time.Since(start).Round(time.Second), fault.name, report, s)
	}
	fmt.Fprintf(out, "\n%d rounds, each with a fault: %d messages confirmed and %d handler calls succeeded; none lost, unexpected or out of order.\n",
		len(samples), confirmed, handled)
	fmt.Fprintf(out, "Faults made %d duplicates, and %d deliveries came after their round.\n", duplicated, f.books.late.Load())
	return errors.Join(checkTrends(out, samples), f.checkPurged(ctx, out))
}
