package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux"
)

// The steady workload's settings.
const (
	steadyLength    = 10 * time.Minute
	longestSteady   = 24 * time.Hour
	steadySize      = 1024
	steadyConsumers = 2
	steadyRetention = time.Minute
	steadyPurge     = 5 * time.Second
	// steadyWindow is the time between two points of the chart.
	steadyWindow = 5 * time.Second

	// pacedRate is in messages a second. At most pacedPublishers calls are under way
	// at once, and a message that has to wait for one of them counts the wait as lag.
	pacedRate       = 2000
	pacedPublishers = 1000
	// Flat out, the publishers pause while flatOutBacklog messages are unhandled.
	// They could otherwise take the CPU from the consumers and only fill the disk.
	flatOutPublishers = 64
	flatOutBacklog    = 10_000
)

// The modes of a steady run.
const (
	paced   = "paced"
	flatOut = "flat-out"
)

// steadyLabels has the contestants in the report's order.
var steadyLabels = []string{labelFlux, labelRiver, labelWatermill}

var steadyContestants = map[string]struct {
	contestant
	// setup tells the report's reader how it serves two consumers and removes messages.
	setup string
}{
	labelFlux: {
		flux{options: []msgflux.Option{msgflux.WithPurge(steadyRetention, steadyPurge)}},
		"has its default options, except that it keeps messages for a minute and purges every 5 s.",
	},
	labelRiver: {
		// With the workers' pool, this stays within a stock server's 100 connections.
		tunedRiver{consumers: steadyConsumers, retention: steadyRetention, insertPool: 56},
		"gives a job to one worker, so each publish inserts two jobs in one statement. " +
			"It keeps them for a minute, and its cleaner runs every 30 s, which is not a setting.",
	},
	labelWatermill: {
		tunedWatermill{},
		"has two consumer groups. Its schema for those has no retention, so it deletes nothing and spends no time on that.",
	},
}

// steadyCase is one cell of the comparison.
type steadyCase struct {
	Contestant string
	Mode       string
	// Snapshot is whether a REPEATABLE READ transaction is open from start to end.
	Snapshot bool
}

// name is for files and messages.
func (c steadyCase) name() string {
	name := strings.ToLower(c.Contestant) + "-" + c.Mode
	if c.Snapshot {
		name += "-snapshot"
	}
	return name
}

func (c steadyCase) check() error {
	switch {
	case !slices.Contains(steadyLabels, c.Contestant):
		return fmt.Errorf("the contestant is %q, and must be msgflux, river or watermill", c.Contestant)
	case c.Mode != paced && c.Mode != flatOut:
		return fmt.Errorf("the mode is %q, and must be %s or %s", c.Mode, paced, flatOut)
	}
	return nil
}

// steadyResult is one run's JSON file.
type steadyResult struct {
	steadyCase
	Machine []string
	// Failure says why the run stopped early or did not account for every message.
	Failure string `json:",omitempty"`
	// Confirmed counts the publishes that succeeded. Lost counts those of them that a
	// consumer never got, and Repeated the handler calls beyond a consumer's first.
	Confirmed, Lost, Repeated int64
	// Unsent counts the messages of a paced run whose turn had not come by its end,
	// because the publishers were behind.
	Unsent int64
	// Vacuums and RowsDeleted are the server's own counts, over all tables.
	Vacuums, RowsDeleted int64
	Minutes, Windows     []period
}

// period is a stretch of a run.
type period struct {
	// From and To are in seconds since the start.
	From, To float64
	// Rate is the messages a second that had their last handler call in the period.
	Rate float64
	// P99 is of the lag of the period's handler calls, in milliseconds. It is zero if
	// there were none.
	P99 float64
	// Megabytes is the largest size that the database was seen at, without its
	// write-ahead log.
	Megabytes float64
}

func steadyCommand(ctx context.Context, args []string, progress io.Writer) error {
	run := steadyRun{window: steadyWindow, patience: 2 * patience, progress: progress}
	flags := flag.NewFlagSet("bench steady", flag.ExitOnError)
	flags.StringVar(&run.Contestant, "contestant", "msgflux", "msgflux, river or watermill")
	flags.StringVar(&run.Mode, "mode", paced, fmt.Sprintf("%s, at %s messages a second, or %s", paced, number(pacedRate), flatOut))
	flags.BoolVar(&run.Snapshot, "snapshot", false, "hold a snapshot of the database from start to end")
	flags.DurationVar(&run.length, "duration", steadyLength, "how long to publish")
	out := flags.String("out", "results", "write the JSON file, which is named after the run, in this `folder`")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if i := slices.IndexFunc(steadyLabels, func(label string) bool { return strings.EqualFold(label, run.Contestant) }); i >= 0 {
		run.Contestant = steadyLabels[i]
	}
	switch err := run.check(); {
	case flags.NArg() > 0:
		return fmt.Errorf("unexpected argument %q: see steady -help", flags.Arg(0))
	case err != nil:
		return err
	case run.length < time.Second || run.length > longestSteady:
		return fmt.Errorf("-duration is %v, and must be from 1s to %v", run.length, longestSteady)
	}
	if err := os.MkdirAll(*out, 0o755); err != nil {
		return err
	}

	run.publisher = steadyContestants[run.Contestant].contestant
	result, err := run.measure(ctx)
	if result == nil {
		return err
	}
	// A run that failed part of the way is written too, to show what led up to it.
	path := filepath.Join(*out, run.name()+".json")
	encoded, encodeErr := json.MarshalIndent(result, "", "\t")
	if writeErr := errors.Join(encodeErr, os.WriteFile(path, append(encoded, '\n'), 0o644)); writeErr != nil {
		return errors.Join(err, writeErr)
	}
	fmt.Fprintf(progress, "%s: %d confirmed, %d lost, %d repeated, %d unsent\n", path, result.Confirmed, result.Lost, result.Repeated, result.Unsent)
	return err
}
