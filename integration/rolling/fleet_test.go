package rolling_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/internal/ledger"
)

// patience bounds every wait for something that must happen.
const patience = 2 * time.Minute

// fleet is one database, the workers on it, and the journal that they share.
type fleet struct {
	t       *testing.T
	store   string
	journal string
}

func newFleet(t *testing.T, store string) *fleet {
	f := &fleet{t: t, store: store, journal: filepath.Join(t.TempDir(), "journal")}
	check(t, os.WriteFile(f.journal, nil, 0o600))
	return f
}

// worker is a running process.
type worker struct {
	*fleet
	name    string
	cmd     *exec.Cmd
	input   io.WriteCloser
	answers *bufio.Scanner
	log     string // the file that has its standard error
}

// start runs a worker with these flags, and returns once its bus has started.
func (f *fleet) start(p program, name string, flags ...string) *worker {
	f.t.Helper()
	ctx, kill := context.WithTimeout(f.t.Context(), 3*patience)
	f.t.Cleanup(kill)
	w := &worker{fleet: f, name: name, log: filepath.Join(f.t.TempDir(), "log")}
	w.cmd = exec.CommandContext(ctx, p.path, slices.Concat(p.flags, flags, []string{"-name", name, "-store", f.store, "-journal", f.journal})...)
	log, err := os.Create(w.log)
	check(f.t, err)
	defer log.Close()
	w.cmd.Stderr = log
	w.input, err = w.cmd.StdinPipe()
	check(f.t, err)
	output, err := w.cmd.StdoutPipe()
	check(f.t, err)
	w.answers = bufio.NewScanner(output)
	check(f.t, w.cmd.Start())
	f.t.Cleanup(func() {
		_ = w.cmd.Wait() // stop has checked the result, unless the test failed first
		if lines := w.complaints(); f.t.Failed() && len(lines) > 0 {
			f.t.Logf("%s logged:\n%s", name, strings.Join(lines[max(0, len(lines)-10):], ""))
		}
	})
	w.answer("start")
	return w
}

// complaints returns the warnings and errors in the log, but for those that the traffic asks for.
func (w *worker) complaints() []string {
	log, err := os.ReadFile(w.log)
	check(w.t, err)
	return slices.DeleteFunc(slices.Collect(strings.Lines(string(log))), func(line string) bool {
		return strings.Contains(line, "level=INFO") || strings.Contains(line, "planned failure")
	})
}

func (w *worker) answer(command string) string {
	w.t.Helper()
	if !w.answers.Scan() {
		w.t.Fatalf("%s ended before it could %s", w.name, command)
	}
	return w.answers.Text()
}

// do gives the worker commands, and returns its answer to the last.
func (w *worker) do(commands ...string) (answer string) {
	w.t.Helper()
	for _, command := range commands {
		_, err := fmt.Fprintln(w.input, command)
		check(w.t, err)
		answer = w.answer(command)
	}
	return answer
}

// stop shuts the worker down. It must have logged no error.
func (w *worker) stop() {
	w.t.Helper()
	check(w.t, w.input.Close())
	if err := w.cmd.Wait(); err != nil {
		w.t.Fatalf("%s: %v", w.name, err)
	}
	if slices.ContainsFunc(w.complaints(), func(line string) bool { return strings.Contains(line, "level=ERROR") }) {
		w.t.Errorf("%s logged an error", w.name)
	}
}

func (w *worker) until(what string, done func() bool) {
	w.t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			w.t.Fatalf("gave up waiting until %s %s; the consumers are %s", w.name, what, w.do("describe"))
		}
	}
}

// event is one line of the journal. Its detail is a key or a consumer.
type event struct{ who, kind, id, detail string }

func (f *fleet) events() (all []event) {
	f.t.Helper()
	text, err := os.ReadFile(f.journal)
	check(f.t, err)
	for line := range strings.Lines(string(text)) {
		if line, whole := strings.CutSuffix(line, "\n"); whole {
			field := strings.Split(line, "\t")
			all = append(all, event{field[0], field[1], field[2], field[3]})
		}
	}
	return all
}

// works waits until, from now on, the worker has published, has buried a message,
// and has run each consumer on messages from each of the publishers.
func (w *worker) works(publishers ...*worker) {
	w.t.Helper()
	since := len(w.events())
	did := func(what, kind, publisher, detail string, times int) {
		w.t.Helper()
		w.until(what, func() bool {
			return len(slices.DeleteFunc(w.events()[since:], func(e event) bool {
				return e.who != w.name || e.kind != kind || !strings.HasPrefix(e.id, publisher) || e.detail != detail
			})) >= times
		})
	}
	did("publishes", "confirmed", "", "", 40)
	did("buries a message", "buried", "", "plain", 1)
	for _, p := range publishers {
		for _, consumer := range []string{"plain", "ordered", "latest"} {
			did("runs "+consumer+" for "+p.name, "handled", p.name+"-", consumer, 1)
		}
	}
}

// finishes has the worker replay dead letters until no work is left.
func (w *worker) finishes() {
	w.t.Helper()
	w.until("finishes the work", func() bool { return w.do("replay", "unfinished") == "0" })
}

// purges waits until the store has no messages.
func (w *worker) purges() {
	w.t.Helper()
	w.until("purges every message", func() bool { return w.do("count") == "0" })
}

// judge requires that each confirmed message was handled once, whole and in order.
func (f *fleet) judge() {
	f.t.Helper()
	l := ledger.New(ledger.Consumer{Name: "plain"}, ledger.Consumer{Name: "ordered", Order: ledger.Ordered}, ledger.Consumer{Name: "latest", Order: ledger.LatestOnly})
	for _, e := range f.events() {
		switch e.kind {
		case "begun":
			l.Begin(ledger.Message{ID: e.id, Key: e.detail})
		case "confirmed":
			l.Confirm(e.id)
		case "refused":
			l.Refuse(e.id)
		case "handled":
			l.Handled(e.detail, e.id)
		case "damaged":
			f.t.Errorf("%s got %s with the wrong key or payload", e.who, e.id)
		}
	}
	report := l.Check()
	f.t.Log(report)
	if err := report.Err(ledger.NoFaults); err != nil || report.Handled == 0 {
		f.t.Errorf("%v: %v", report, err)
	}
}
