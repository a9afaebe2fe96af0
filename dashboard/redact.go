package dashboard

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

// A message's key and tenant usually come from its payload, and a handler's error
// often quotes it. So a value that the hooks take out of a message is also hidden in
// its key, its tenant and its error texts, on every page. Lists hold no payloads, and
// therefore look up the message behind each row.

// redact passes msg through the hooks. It returns a function that hides, in any
// text, the values that they took out.
func (v *visit) redact(msg *admin.Message) func(string) string {
	if len(v.redactors) == 0 {
		return func(text string) string { return text }
	}
	removed, opaque := valuesOf(msg), msg.Codec != ""
	for _, redact := range v.redactors {
		if msg.PayloadErr != nil {
			msg.Payload = nil
		}
		redact(v.r, msg)
	}
	for kept := range valuesOf(msg) {
		delete(removed, kept)
	}
	hide := func(text string) string {
		if opaque && text != "" { // nobody here can tell which of its values a text repeats
			return human.Hidden
		}
		return hideValues(text, removed)
	}

	msg.Key, msg.Tenant = hide(msg.Key), hide(msg.Tenant)
	for i := range msg.Deliveries {
		failures := slices.Clone(msg.Deliveries[i].Errors) // they may be the store's own
		for j := range failures {
			failures[j].Error = hide(failures[j].Error)
		}
		msg.Deliveries[i].Errors = failures
	}
	return hide
}

// redactRow hides, in the texts of one row of a list, what the hooks take out of
// the message with that id. If the message is gone, it hides the texts whole.
func (v *visit) redactRow(id string, texts ...*string) error {
	if len(v.redactors) == 0 || !slices.ContainsFunc(texts, func(text *string) bool { return *text != "" }) {
		return nil
	}
	hide := func(string) string { return human.Hidden }
	if id != "" {
		msgs, _, err := v.client.Find(v.r.Context(), admin.Query{ID: id})
		if err == nil {
			hide = v.redact(&msgs[0])
		} else if !errors.Is(err, admin.ErrNotFound) {
			return err
		}
	}
	for _, text := range texts {
		*text = hide(*text)
	}
	return nil
}

// redactHold treats a hold's error as that of a message that is gone, since a hold
// does not record which message raised it.
func (v *visit) redactHold(hold *store.Hold) error { return v.redactRow("", &hold.Error) }

func (v *visit) redactDeliveries(open []store.OpenDelivery) error {
	for i := range open {
		d := &open[i]
		if err := v.redactRow(d.ID, &d.Key, &d.Tenant, &d.Failure.Error); err != nil {
			return err
		}
	}
	return nil
}

// memberSearch bounds the time that one page spends on finding its groups' first dead letters.
const memberSearch = 600 * time.Millisecond

// redactGroups gives each group the error of its first dead letter, redacted, and makes the
// cause from that. A group whose first is not found in time has both hidden whole.
func (v *visit) redactGroups(f admin.DeadFilter, groups []admin.DeadGroup) error {
	if len(v.redactors) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(v.r.Context(), memberSearch)
	defer cancel()
	for i := range groups {
		g := &groups[i]
		first := v.firstOf(ctx, f, g.DeadGroup)
		g.Error = cmp.Or(first.Failure.Error, g.Error)
		if err := v.redactRow(first.ID, &g.Error); err != nil {
			return err
		}
		if g.Cause != "" {
			g.Cause = store.Cause(g.Error)
		}
	}
	return nil
}

// firstOf returns the zero value if it cannot find the dead letter.
func (v *visit) firstOf(ctx context.Context, f admin.DeadFilter, g store.DeadGroup) store.DeadLetter {
	f.Group, f.Consumer, f.Type, f.Cause = "", g.Consumer, g.Type, g.Cause
	page := admin.Page{Limit: 1}
	if g.Cause == "" { // such a store matches only part of an error
		f.ErrorContains = g.Error
	}
	for {
		letters, next, _ := v.client.DeadLetters(ctx, f, page)
		for _, letter := range letters {
			if g.Cause != "" || letter.Failure.Error == g.Error {
				return letter
			}
		}
		if page = (admin.Page{Cursor: next, Limit: 1000}); next == "" {
			return store.DeadLetter{}
		}
	}
}

// valuesOf returns the header values of a message and the strings and numbers of
// its payload, each as it is and as JSON and %q spell it. The payload need not
// be valid JSON.
func valuesOf(msg *admin.Message) map[string]bool {
	values := map[string]bool{}
	add := func(value string) {
		quoted := strconv.Quote(value)
		values[value], values[quoted[1:len(quoted)-1]] = true, true
	}
	for value := range maps.Values(msg.Headers) {
		add(value)
	}
	payload := string(msg.Payload)
	for _, at := range jsonToken.FindAllStringIndex(payload, -1) {
		literal, rest := payload[at[0]:at[1]], payload[at[1]:]
		if strings.HasPrefix(strings.TrimSpace(rest), ":") || literal == "true" || literal == "false" || literal == "null" {
			continue // a field's name, or a word that tells nothing
		}
		values[strings.Trim(literal, `"`)] = true
		var text string
		if json.Unmarshal([]byte(literal), &text) == nil {
			add(text)
		}
	}
	delete(values, "")
	return values
}

// hideValues replaces each stretch of text that holds one of the values.
func hideValues(text string, values map[string]bool) string {
	const short = 4 // a shorter value turns up inside other words by chance
	hidden := make([]bool, len(text))
	for value := range values {
		for start := 0; ; start++ {
			i := strings.Index(text[start:], value)
			if i < 0 {
				break
			}
			start += i
			if end := start + len(value); len(value) >= short || standsAlone(text, start, end) {
				copy(hidden[start:], slices.Repeat([]bool{true}, len(value)))
			}
		}
	}
	var out strings.Builder
	for i := range len(text) {
		if !hidden[i] {
			out.WriteByte(text[i])
		} else if i == 0 || !hidden[i-1] {
			out.WriteString(human.Hidden)
		}
	}
	return out.String()
}

func standsAlone(text string, start, end int) bool {
	before, _ := utf8.DecodeLastRuneInString(text[:start])
	after, _ := utf8.DecodeRuneInString(text[end:])
	return !unicode.In(before, unicode.Letter, unicode.Digit) && !unicode.In(after, unicode.Letter, unicode.Digit)
}
