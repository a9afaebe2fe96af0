package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"time"
)

// childVariable holds a childSpec, and turns this program into that consumer.
const childVariable = "MSGFLUX_BENCH_CHILD"

// childReady is a child's first line. Each later one is the id of a handled
// message and the time, by the clock that both processes share.
const childReady = "ready"

// childContestants is what a child can run, by label.
var childContestants = map[string]contestant{labelFlux: flux{}, labelRiver: tunedRiver{}, labelWatermill: tunedWatermill{}}

type childSpec struct {
	Contestant string
	Target     string
	// Work is how long the handler takes.
	Work time.Duration
}

// elsewhere publishes in this process and consumes in a child.
type elsewhere struct {
	publisher contestant
	consumer  string
}

type splitQueue struct {
	closers
	publishFunc
}

func (e elsewhere) open(ctx context.Context, target string, handlers ...handler) (_ queue, err error) {
	q := &splitQueue{}
	defer q.closeOn(ctx, &err)
	stop, err := startChild(ctx, childSpec{Contestant: e.consumer, Target: target}, handlers[0])
	if err != nil {
		return nil, err
	}
	q.add(stop)
	local, err := e.publisher.open(ctx, target)
	if err != nil {
		return nil, err
	}
	q.add(local.close)
	q.publishFunc = local.publish
	return q, nil
}

func (q *splitQueue) publish(ctx context.Context, msgs []message) error {
	return q.publishFunc(ctx, msgs)
}

// startChild returns once the child consumes. The child is killed when ctx ends.
func startChild(ctx context.Context, spec childSpec, h handler) (stop func(context.Context) error, err error) {
	self, selfErr := os.Executable()
	encoded, specErr := json.Marshal(spec)
	cmd := exec.CommandContext(ctx, self)
	cmd.Env = append(os.Environ(), childVariable+"="+string(encoded))
	cmd.Stderr = os.Stderr
	input, inputErr := cmd.StdinPipe()
	output, outputErr := cmd.StdoutPipe()
	if err := errors.Join(selfErr, specErr, inputErr, outputErr); err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	lines := bufio.NewScanner(output)
	if !lines.Scan() || lines.Text() != childReady {
		return nil, errors.Join(errors.New("the child process did not start"), input.Close(), cmd.Wait())
	}
	relayed := make(chan error, 1)
	go func() { relayed <- relay(lines, h) }()
	return func(context.Context) error { return errors.Join(input.Close(), <-relayed, cmd.Wait()) }, nil
}

func relay(lines *bufio.Scanner, h handler) error {
	for lines.Scan() {
		var id, at int64
		if _, err := fmt.Sscan(lines.Text(), &id, &at); err != nil {
			return fmt.Errorf("the child process wrote %q: %w", lines.Text(), err)
		}
		h(id, time.Unix(0, at))
	}
	return lines.Err()
}

// serveIfChild does a child's whole job and exits, if this process is one.
func serveIfChild() {
	encoded := os.Getenv(childVariable)
	if encoded == "" {
		return
	}
	if err := serve(encoded); err != nil {
		fmt.Fprintln(os.Stderr, "bench: child process:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

// serve consumes until its input ends, which it also does if the parent dies.
func serve(encoded string) error {
	var spec childSpec
	if err := json.Unmarshal([]byte(encoded), &spec); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), trialLimit)
	defer cancel()
	report := handler(func(id int64, at time.Time) { fmt.Println(id, at.UnixNano()) })
	q, err := childContestants[spec.Contestant].open(ctx, spec.Target, report.taking(spec.Work))
	if err != nil {
		return err
	}
	fmt.Println(childReady)
	_, err = io.Copy(io.Discard, os.Stdin)
	return errors.Join(err, q.close(ctx))
}
