//go:build unix

package faults

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
)

const (
	specVariable = "MSGFLUX_FAULTS_WORKER"
	diskSize     = 1 << 20
)

// workerMain runs a service until its input ends, which it also does if the test
// binary is killed.
func workerMain(encoded string) error {
	var sp spec
	if err := json.Unmarshal([]byte(encoded), &sp); err != nil {
		return err
	}
	if sp.SmallDisk {
		if err := limitFiles(); err != nil {
			return err
		}
	}
	s, err := startService(context.Background(), sp)
	if err != nil {
		return err
	}
	stopLoad := s.runInBackground(context.Background(), sp.Load)
	_, err = io.Copy(io.Discard, os.Stdin)
	stopLoad()
	return errors.Join(err, s.stop())
}

func limitFiles() error {
	var usual syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_FSIZE, &usual); err != nil {
		return err
	}
	lift := make(chan os.Signal, 1)
	signal.Notify(lift, syscall.SIGUSR1)
	go func() {
		<-lift
		if err := syscall.Setrlimit(syscall.RLIMIT_FSIZE, &usual); err != nil {
			panic(err)
		}
	}()
	return syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: diskSize, Max: usual.Max})
}

// worker is the test's handle on a worker process.
type worker struct {
	name   string
	cmd    *exec.Cmd
	input  io.Closer
	exited chan struct{}
}

// launch starts a worker process, and does not wait for it to be ready. Any end
// but a clean one or SIGKILL fails the test.
func (r *rig) launch(sp spec) (*worker, error) {
	sp = r.complete(sp)
	encoded, err := json.Marshal(sp)
	if err != nil {
		return nil, err
	}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	var output bytes.Buffer
	w := &worker{name: sp.Name, cmd: exec.CommandContext(r.t.Context(), self), exited: make(chan struct{})}
	w.cmd.Env = append(os.Environ(), specVariable+"="+string(encoded), "GORACE=halt_on_error=1 atexit_sleep_ms=0")
	w.cmd.Stdout, w.cmd.Stderr = &output, &output
	if w.input, err = w.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	if err := w.cmd.Start(); err != nil {
		return nil, err
	}
	r.workers.Go(func() {
		defer close(w.exited)
		err := w.cmd.Wait()
		if status := w.cmd.ProcessState.Sys().(syscall.WaitStatus); status.ExitStatus() != 0 && status.Signal() != syscall.SIGKILL {
			r.t.Errorf("worker %s: %v\n%s", w.name, err, &output)
		}
	})
	return w, nil
}

// spawn starts n worker processes, and waits until all are ready.
func (r *rig) spawn(n int, sp spec) []*worker {
	r.t.Helper()
	workers := r.launchAll(n, sp)
	r.awaitEach(ready, workers)
	return workers
}

func (r *rig) launchAll(n int, sp spec) []*worker {
	r.t.Helper()
	workers := make([]*worker, n)
	for i := range workers {
		var err error
		workers[i], err = r.launch(sp)
		check(r.t, err)
	}
	return workers
}

func (r *rig) awaitEach(k kind, workers []*worker) {
	r.t.Helper()
	for _, w := range workers {
		r.await(1, event{Kind: k, Who: w.name})
	}
}

// supervise keeps n worker processes running until the test ends, and waits until
// as many have been ready.
func (r *rig) supervise(n int, sp spec) {
	r.t.Helper()
	before := r.count(event{Kind: ready})
	for range n {
		r.workers.Go(func() {
			for r.t.Context().Err() == nil && !r.t.Failed() {
				w, err := r.launch(sp)
				if err == nil {
					<-w.exited
				} else if r.t.Context().Err() == nil {
					r.t.Error(err)
				}
			}
		})
	}
	r.await(before+n, event{Kind: ready})
}

func (r *rig) signal(w *worker, sig syscall.Signal) {
	r.t.Helper()
	check(r.t, w.cmd.Process.Signal(sig))
}

func (r *rig) kill(workers ...*worker) {
	r.t.Helper()
	for _, w := range workers {
		r.signal(w, syscall.SIGKILL)
	}
	r.awaitExit(workers)
}

func (r *rig) shutDown(workers ...*worker) {
	r.t.Helper()
	for _, w := range workers {
		check(r.t, w.input.Close())
	}
	r.awaitExit(workers)
}

func (r *rig) awaitExit(workers []*worker) {
	r.t.Helper()
	for _, w := range workers {
		r.until(fmt.Sprintf("worker %s has exited", w.name), func() bool { return isClosed(w.exited) })
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
