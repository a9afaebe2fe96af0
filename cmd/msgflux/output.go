package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/msgflux-go/msgflux/internal/human"
)

// output is the one way to the terminal. All of its methods but verbatim escape
// what they are given, so no caller has to remember which text is stored text.
type output struct {
	stdout, stderr io.Writer
	err            error // the first failure to write a result
}

func (o *output) verbatim(text string) {
	if o.err == nil {
		_, o.err = io.WriteString(o.stdout, text)
	}
}

func (o *output) linef(format string, args ...any) {
	o.verbatim(human.Line(fmt.Sprintf(format, args...)) + "\n")
}

// notef writes a remark that is not part of the result.
func (o *output) notef(format string, args ...any) {
	fmt.Fprintln(o.stderr, human.Line(fmt.Sprintf(format, args...)))
}

// block writes text of several lines, indented so that none passes for one of
// the command's own.
func (o *output) block(indent, text string) {
	for line := range strings.SplitSeq(human.Lines(text), "\n") {
		o.verbatim(indent + line + "\n")
	}
}

func (o *output) table(rows [][]string) {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = human.Line(cell)
		}
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	w.Flush()
	o.verbatim(text.String())
}

// writeJSON writes v on one line. encoding/json leaves some control characters
// as they are, hence the second escape.
func writeJSON[T any](o *output, v T) error {
	var text strings.Builder
	enc := json.NewEncoder(&text)
	enc.SetEscapeHTML(false)
	if err := enc.Encode(v); err != nil {
		return err
	}
	o.linef("%s", strings.TrimSuffix(text.String(), "\n"))
	return nil
}

// progress returns a notef that speaks at once, then at most once a second.
func (o *output) progress() func(format string, args ...any) {
	var last time.Time
	return func(format string, args ...any) {
		if time.Since(last) >= time.Second {
			last = time.Now()
			o.notef(format, args...)
		}
	}
}

// optionalTime is null in JSON for the zero time, so that every field is always there.
func optionalTime(t time.Time) *time.Time {
	if t.IsZero() {
		return nil
	}
	return new(t.UTC())
}

// mapped converts a list, and gives [] rather than null in JSON for an empty one.
func mapped[From, To any](list []From, convert func(From) To) []To {
	out := make([]To, len(list))
	for i, item := range list {
		out[i] = convert(item)
	}
	return out
}

func orDash(text string) string {
	if text == "" {
		return "-"
	}
	return text
}
