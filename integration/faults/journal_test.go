//go:build unix

package faults

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"os"
	"time"

	"github.com/msgflux-go/msgflux/internal/ledger"
)

// event is one line of the journal, a file to which every process of a test
// appends. That puts all their events in one order, and survives kill -9.
type event struct {
	Kind kind
	Who  string
	At   time.Time // the order of events is that of their lines, which may differ
	// What is a consumer, or the method of a store call.
	What string `json:",omitzero"`
	ID   string `json:",omitzero"`
	Text string `json:",omitzero"`
}

type kind string

const (
	opening kind = "opening" // a bus is about to open its store
	ready   kind = "ready"   // its Start has returned
	logged  kind = "logged"

	begun     kind = "begun" // Text is the key
	confirmed kind = "confirmed"
	errored   kind = "errored"

	started     kind = "started" // only for a task that is held
	handled     kind = "handled"
	interrupted kind = "interrupted"
	died        kind = "died"
	gap         kind = "gap" // a broadcast consumer's gap handler was called

	// A call to the partner begins and ends. Text is the tenant. A batch is entered too.
	entered kind = "entered"
	left    kind = "left"
	refused kind = "refused" // the call met the outage

	called     kind = "called" // a store call succeeded
	callFailed kind = "call failed"
	charged    kind = "charged" // it was asked to fail or bury a delivery
	stale      kind = "stale"   // it reported a stale lease
)

func (e event) String() string {
	return fmt.Sprintf("{%s %s %s %s %.200q}", e.Who, e.Kind, e.What, e.ID, e.Text)
}

// matches reports whether e has every field that is set in the pattern.
func (e event) matches(pattern event) bool {
	is := func(got, want string) bool { return want == "" || got == want }
	return e.Kind == pattern.Kind && is(e.Who, pattern.Who) && is(e.What, pattern.What) && is(e.ID, pattern.ID) && is(e.Text, pattern.Text)
}

func (e event) enter(l *ledger.Ledger) {
	switch e.Kind {
	case begun:
		l.Begin(ledger.Message{ID: e.ID, Key: e.Text})
	case confirmed:
		l.Confirm(e.ID)
	case errored:
		l.Excuse(inMemory, e.ID) // it may be stored, but was not queued
	case handled:
		l.Handled(e.What, e.ID)
	}
}

// journal is one bus's way into the file.
type journal struct {
	who  string
	file *os.File
}

func (j journal) add(e event) {
	e.Who, e.At = j.who, time.Now()
	if err := json.NewEncoder(j.file).Encode(e); err != nil {
		panic(err)
	}
}

// readEvents returns the whole lines that have been added since the last call.
func readEvents(file *os.File) ([]event, error) {
	data, err := io.ReadAll(file)
	if err != nil {
		return nil, err
	}
	whole := bytes.LastIndexByte(data, '\n') + 1
	if _, err := file.Seek(int64(whole-len(data)), io.SeekCurrent); err != nil {
		return nil, err
	}
	var events []event
	for line := range bytes.Lines(data[:whole]) {
		// A kill can cut a line short where it crosses a page. Whatever it was to
		// record has then not happened, and the next event follows it directly.
		line = line[max(0, bytes.LastIndex(line, []byte(`{"Kind":`))):]
		var e event
		if err := json.Unmarshal(line, &e); err != nil {
			return nil, err
		}
		events = append(events, e)
	}
	return events, nil
}

// logHandler puts a bus's log in the journal.
type logHandler struct {
	slog.Handler
	journal journal
}

func (logHandler) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelInfo }

func (h logHandler) Handle(_ context.Context, r slog.Record) error {
	text := r.Message
	r.Attrs(func(a slog.Attr) bool {
		text += " " + a.String()
		return true
	})
	h.journal.add(event{Kind: logged, Text: text})
	return nil
}
