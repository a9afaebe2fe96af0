package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"time"
)

// childVariable holds a childSpec, and turns this program into that consumer.
const childVariable = "MSGFLUX_BENCH_CHILD"

// childReady is a child's first line. All that follows it is handlerCalls.
const childReady = "ready\n"

// childContestants is what a child can run, by label.
var childContestants = map[string]contestant{
	labelFlux: flux{}, labelRiver: tunedRiver{}, labelWatermill: tunedWatermill{},
	labelBroadcast: flux{broadcast: true}, labelEndless: endless{},
}

type childSpec struct {
	Contestant string
	Target     string
	// Work is how long the handler takes.
	Work time.Duration
	// Steady runs the contestant as the steady workload sets it up.
	Steady bool
	// Sender, if set, runs in place of Contestant.
	Sender *sender
	// Gather is how long handler calls may wait to share one write to the parent.
	Gather time.Duration
	// Consumers is set by startChild.
	Consumers int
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

// startChild returns once the child runs a consumer for each handler. The child is
// killed when ctx ends.
func startChild(ctx context.Context, spec childSpec, handlers ...handler) (stop func(context.Context) error, err error) {
	spec.Consumers = len(handlers)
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
	calls := bufio.NewReader(output)
	if line, _ := calls.ReadString('\n'); line != childReady {
		return nil, errors.Join(errors.New("the child process did not start"), input.Close(), cmd.Wait())
	}
	relayed := make(chan error, 1)
	go func() { relayed <- relay(calls, handlers) }()
	return func(context.Context) error { return errors.Join(input.Close(), <-relayed, cmd.Wait()) }, nil
}

// handlerCall is what a child writes for each call of a handler: the consumer's
// index, the message's id, and the time by the clock that both processes share.
type handlerCall [1 + 8 + 8]byte

func relay(calls io.Reader, handlers []handler) error {
	var call handlerCall
	for {
		if _, err := io.ReadFull(calls, call[:]); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("read from the child process: %w", err)
		}
		id, at := binary.BigEndian.Uint64(call[1:]), binary.BigEndian.Uint64(call[9:])
		handlers[call[0]](int64(id), time.Unix(0, int64(at)))
	}
}

// callWriter is the child's end of relay.
type callWriter struct {
	gather time.Duration
	mu     sync.Mutex
	// out keeps its first error, which the last flush returns.
	out *bufio.Writer
}

func (w *callWriter) handler(consumer int) handler {
	return func(id int64, at time.Time) {
		call := handlerCall{byte(consumer)}
		binary.BigEndian.PutUint64(call[1:], uint64(id))
		binary.BigEndian.PutUint64(call[9:], uint64(at.UnixNano()))
		w.mu.Lock()
		defer w.mu.Unlock()
		first := w.out.Buffered() == 0
		_, _ = w.out.Write(call[:])
		if w.gather == 0 {
			_ = w.out.Flush()
		} else if first {
			time.AfterFunc(w.gather, func() { _ = w.flush() })
		}
	}
}

func (w *callWriter) flush() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.out.Flush()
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
	c := childContestants[spec.Contestant]
	if spec.Steady {
		c = steadyContestants[spec.Contestant].contestant
	} else if spec.Sender != nil {
		c = spec.Sender
	}
	calls := &callWriter{gather: spec.Gather, out: bufio.NewWriter(os.Stdout)}
	handlers := make([]handler, spec.Consumers)
	for i := range handlers {
		handlers[i] = calls.handler(i).taking(spec.Work)
	}
	q, err := c.open(context.Background(), spec.Target, handlers...)
	if err != nil {
		return err
	}
	fmt.Print(childReady)
	_, err = io.Copy(io.Discard, os.Stdin)
	ctx, cancel := context.WithTimeout(context.Background(), cleanupLimit)
	defer cancel()
	return errors.Join(err, q.close(ctx), calls.flush())
}
