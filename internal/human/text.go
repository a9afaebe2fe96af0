// Package human turns stored values into what operators read, and what they type
// into values, so that the command and the dashboard speak alike.
package human

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/msgflux-go/msgflux/store"
)

// Line makes text safe to show on one line. Whatever could move a cursor, start
// an escape sequence or reorder its neighbours is spelled out. Compact JSON in
// UTF-8 stays JSON of the same value.
func Line(text string) string { return escape(text, "") }

// Lines is [Line], except that it keeps line breaks and tabs.
func Lines(text string) string { return escape(text, "\n\t") }

func escape(text, keep string) string {
	const joiners = "\u200c\u200d" // several scripts, and emoji, are spelled with these
	var b strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		switch {
		case r == utf8.RuneError && size == 1:
			fmt.Fprintf(&b, `\x%02x`, text[0])
		case unicode.IsGraphic(r) || strings.ContainsRune(keep, r) || strings.ContainsRune(joiners, r):
			b.WriteRune(r)
		case r == '\n':
			b.WriteString(`\n`)
		case r == '\t':
			b.WriteString(`\t`)
		default:
			for _, unit := range utf16.AppendRune(nil, r) {
				fmt.Fprintf(&b, `\u%04x`, unit)
			}
		}
		text = text[size:]
	}
	return b.String()
}

// Clip shortens text to at most the given number of characters, and marks the cut.
func Clip(text string, most int) string {
	count, cut := 0, 0
	for i := range text {
		if count++; count == most {
			cut = i
		} else if count > most {
			return text[:cut] + "…"
		}
	}
	return text
}

// The first pair keeps an escaped backslash from being read as the start of an escape.
var htmlEscapes = strings.NewReplacer(`\\`, `\\`, `\u0026`, "&", `\u003c`, "<", `\u003e`, ">")

// AsSent returns JSON of the same value in which &, < and > stand for themselves.
// encoding/json writes them as escapes, which the publisher never typed.
func AsSent(data []byte) []byte { return []byte(htmlEscapes.Replace(string(data))) }

// Payload lays JSON out for reading, as it was sent and escaped as by [Lines].
// JSON that is cut short or nested very deeply is not indented.
func Payload(data []byte) string {
	data = AsSent(data)
	// Indentation grows with the square of the depth.
	const deepest = 32
	var out bytes.Buffer
	if depth(data) > deepest || json.Indent(&out, data, "", "  ") != nil {
		return Lines(string(data))
	}
	return Lines(out.String())
}

func depth(data []byte) (deepest int) {
	level, quoted := 0, false
	for i := 0; i < len(data); i++ {
		switch c := data[i]; {
		case c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case quoted:
		case c == '[' || c == '{':
			level++
			deepest = max(deepest, level)
		case c == ']' || c == '}':
			level--
		}
	}
	return deepest
}

// Number writes a count with its thousands set apart.
func Number(n int64) string {
	if n < 1000 {
		return fmt.Sprint(n)
	}
	return fmt.Sprintf("%s,%03d", Number(n/1000), n%1000)
}

// Count writes a number of things, as in "1 dead letter" or "2 dead letters".
func Count(n int64, thing string) string {
	if n == 1 {
		return "1 " + thing
	}
	return Number(n) + " " + thing + "s"
}

// About writes a count that may be an estimate, and then says so.
func About(c store.Count) string {
	if c.Estimated {
		return "about " + Number(c.N)
	}
	return Number(c.N)
}

// Large marks as an estimate a number that a store need not have counted exactly.
func Large(n int64) store.Count { return store.Count{N: n, Estimated: n > store.ExactUpTo} }

// DeadLetters writes what [admin.Client.CountDead] has counted.
func DeadLetters(n int64) string {
	if Large(n).Estimated {
		return "about " + Count(n, "dead letter")
	}
	return Count(n, "dead letter")
}

// Matches writes how many messages a search has found.
func Matches(found int, more bool) string {
	if more {
		return "more than " + Count(int64(found), "message")
	}
	return Count(int64(found), "message")
}
