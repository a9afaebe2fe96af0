// Bench measures MsgFlux at its default options beside tuned River and tuned
// Watermill, on a PostgreSQL that it starts itself, and prints Markdown tables.
//
//	go run .                          # everything
//	go run . -list                    # the workloads' names
//	go run . -run 'pub-|drain' -only msgflux -cpuprofile cpu.prof
//	go run . -chart chart.svg
//
// Each of these short trials has a fresh database and a warm-up, which also sizes
// it. A trial fails, and with it the command, unless every message is handled
// exactly once. A missed target is reported and is no failure.
//
// The steady workload runs one contestant for ten minutes on a stock PostgreSQL and
// writes a JSON file. Its report compares such files, and fails if MsgFlux misses a
// target.
//
//	go run . steady -contestant river -mode flat-out -snapshot -out results
//	go run . steady-report -chart steady.svg results/*.json
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"runtime/pprof"
	"slices"
	"strings"
	"time"
)

type config struct {
	pattern    string
	list       bool
	rounds     int
	scale      float64
	only       string
	cpuProfile string
	chart      string
}

func main() {
	serveIfChild()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := command(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func command(ctx context.Context, args []string) error {
	if len(args) > 0 {
		switch args[0] {
		case "steady":
			return steadyCommand(ctx, args[1:], os.Stderr)
		case "steady-report":
			return steadyReportCommand(args[1:], os.Stdout)
		}
	}
	var c config
	flag.StringVar(&c.pattern, "run", "", "run the workloads whose names match this `regexp`")
	flag.BoolVar(&c.list, "list", false, "list the workloads and exit")
	flag.IntVar(&c.rounds, "rounds", 3, "how often to run each contestant")
	flag.Float64Var(&c.scale, "scale", 1, "shrink sizes and times by this `factor`, for a smoke run")
	flag.StringVar(&c.only, "only", "", "`msgflux` skips the peers")
	flag.StringVar(&c.cpuProfile, "cpuprofile", "", "write a CPU profile, tagged by workload and entrant, to this `file`")
	flag.StringVar(&c.chart, "chart", "", "draw the headline results in this SVG `file`")
	flag.Parse()
	if flag.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q: choose workloads with -run, or begin with steady or steady-report", flag.Arg(0))
	}
	return run(ctx, c, os.Stdout, os.Stderr)
}

// choose checks the flags, and returns the workloads that they select.
func (c config) choose() ([]workload, error) {
	pattern, err := regexp.Compile(c.pattern)
	switch {
	case err != nil:
		return nil, fmt.Errorf("-run: %w", err)
	case c.rounds < 1:
		return nil, fmt.Errorf("-rounds is %d, and must be at least 1", c.rounds)
	case !(c.scale > 0 && c.scale <= 1):
		return nil, fmt.Errorf("-scale is %v, and must be above 0 and at most 1", c.scale)
	case c.only != "" && !strings.EqualFold(c.only, labelFlux):
		return nil, fmt.Errorf("-only is %q, and can only be msgflux", c.only)
	}
	chosen := slices.DeleteFunc(workloads(), func(w workload) bool { return !pattern.MatchString(w.name) })
	if len(chosen) == 0 {
		return nil, fmt.Errorf("-run %q matches no workload: see -list", c.pattern)
	}
	if c.only != "" {
		for i, w := range chosen {
			chosen[i].entrants = slices.DeleteFunc(w.entrants, func(e entrant) bool { return e.peer })
		}
	}
	return chosen, nil
}

func run(ctx context.Context, c config, report, progress io.Writer) (err error) {
	chosen, err := c.choose()
	if err != nil {
		return err
	}
	if c.list {
		for _, w := range chosen {
			fmt.Fprintf(report, "%-14s %s\n", w.name, w.title)
		}
		return nil
	}
	if c.cpuProfile != "" {
		file, err := os.Create(c.cpuProfile)
		if err != nil {
			return err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	l, err := openLab(ctx, c.scale, serverSettings...)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.close()) }()
	machine, err := describeMachine(ctx, l)
	if err != nil {
		return err
	}

	writeHeading(report, machine, c)
	var outcomes []outcome
	var failures error
	for _, w := range chosen {
		o, err := l.compete(ctx, w, c.rounds, progress)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		writeOutcome(report, o)
		outcomes, failures = append(outcomes, o), errors.Join(failures, err)
	}
	writeTargets(report, outcomes)
	if c.chart != "" {
		return errors.Join(failures, writeChart(c.chart, outcomes, machine))
	}
	return failures
}

// compete runs the entrants in turn, round after round, so that a slow minute of
// the machine's falls on all of them. Each round starts with another. An entrant
// that fails has no figures and is not tried again.
func (l *lab) compete(ctx context.Context, w workload, rounds int, progress io.Writer) (outcome, error) {
	o := outcome{workload: w, trials: map[string][]figures{}}
	var failures error
	for round := range rounds {
		for i := range w.entrants {
			e := w.entrants[(i+round)%len(w.entrants)]
			if len(o.trials[e.label]) < round {
				continue
			}
			pprof.Do(ctx, pprof.Labels("workload", w.name, "entrant", e.label), func(ctx context.Context) {
				start := time.Now()
				result, err := l.try(ctx, e)
				if err != nil {
					delete(o.trials, e.label)
					failures = errors.Join(failures, fmt.Errorf("%s, %s: %w", w.name, e.label, err))
					fmt.Fprintf(progress, "%s, %s: %v\n", w.name, e.label, err)
					return
				}
				o.trials[e.label] = append(o.trials[e.label], result)
				fmt.Fprintf(progress, "%s %d/%d, %s: %s %s (%.1f s)\n", w.name, round+1, rounds, e.label,
					number(result[w.metrics[0]]), w.metrics[0], time.Since(start).Seconds())
			})
		}
	}
	return o, failures
}
