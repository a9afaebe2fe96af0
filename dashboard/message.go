package dashboard

import (
	"cmp"
	"errors"
	"regexp"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

// maxShownPayload keeps a page light. It is four times the default payload limit.
const maxShownPayload = 256 << 10

type resultsPage struct {
	Text     string
	Messages []admin.Message
	// Key is the key that was found, if any was.
	Key string
	// First is what the key's messages may be waiting for, if the page leaves some out.
	First        []store.OpenDelivery
	FirstProblem *problem
	Pager        pager
}

type messagePage struct {
	admin.Message
	Size      int64
	ExpiresAt time.Time
	Tokens    []token
	Clipped   bool
	Withheld  bool
}

// message shows the one message that matches, or lists them if there are several.
func (v *visit) message() error {
	text := v.query.Get("q")
	q := admin.Query{ID: cmp.Or(v.query.Get("id"), text), Key: cmp.Or(v.query.Get("key"), text)}
	if q == (admin.Query{}) {
		return render(v, "results", frame[resultsPage]{Title: "Find a message"}, nil)
	}
	q.Cursor = v.query.Get("cursor")
	msgs, more, err := v.client.Find(v.r.Context(), q)
	if errors.Is(err, admin.ErrNotFound) && v.query.Get("done") == "erase" {
		err = nil
	}
	if len(msgs) != 1 || q.Cursor != "" {
		return v.results(q, msgs, more, err)
	}

	msg := msgs[0]
	v.redact(&msg)
	page := messagePage{
		Message: msg, Size: int64(len(msg.Payload)), ExpiresAt: msg.DueAt.Add(msg.TTL),
		Withheld: msg.PayloadErr != nil && len(v.redactors) > 0,
	}
	if msg.Codec != "" {
		page.Size, msg.Payload = int64(msg.Size), nil
	}
	shown := msg.Payload[:min(len(msg.Payload), maxShownPayload)]
	if page.Clipped = len(shown) < len(msg.Payload); msg.PayloadErr != nil {
		page.Tokens = []token{{Text: human.Lines(string(shown))}}
	} else if page.Clipped {
		page.Tokens = []token{{Text: human.Payload(shown)}}
	} else {
		page.Tokens = highlight(human.Payload(shown))
	}
	if !v.showCredentials {
		page.Headers = human.Headers(msg.Headers)
	}
	return render(v, "message", frame[messagePage]{Title: msg.Type, Body: page}, nil)
}

func (v *visit) results(q admin.Query, msgs []admin.Message, more bool, err error) error {
	page := resultsPage{Text: cmp.Or(q.Key, q.ID), Messages: msgs}
	var next string
	if len(msgs) > 0 {
		// The key is the visitor's own text, so it needs no hiding.
		last := msgs[len(msgs)-1]
		if page.Key = last.Key; more {
			next = last.Cursor
		}
		if strings.TrimSpace(page.Key) != strings.TrimSpace(q.Key) {
			page.Key = ""
		}
	}
	for i := range msgs {
		v.redact(&msgs[i])
	}
	if more && page.Key != "" {
		first, err := v.client.FirstInLine(v.r.Context(), page.Key)
		if err = cmp.Or(err, v.redactDeliveries(first)); err == nil {
			page.First = first
		} else if !errors.Is(err, errors.ErrUnsupported) {
			page.FirstProblem = problemOf(err)
		}
	}
	if page.Pager = v.pager(next); !more && q.Cursor == "" && len(msgs) > 0 {
		page.Pager = page.Pager.counted(store.Count{N: int64(len(msgs))}, nil)
	}
	return render(v, "results", frame[resultsPage]{Title: "Find a message", Body: page}, err)
}

// token is a run of a payload's text. The template escapes it like any other.
type token struct{ Class, Text string }

var jsonToken = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|[\w.+-]+`)

// highlight colours the start of a JSON text, which is all that most have.
func highlight(text string) []token {
	const mostColoured = 5000
	var tokens []token
	end := 0
	for _, at := range jsonToken.FindAllStringIndex(text, mostColoured) {
		class := "literal"
		if strings.HasPrefix(text[at[1]:], ":") {
			class = "name"
		} else if text[at[0]] == '"' {
			class = "string"
		}
		tokens = append(tokens, token{Text: text[end:at[0]]}, token{class, text[at[0]:at[1]]})
		end = at[1]
	}
	return append(tokens, token{Text: text[end:]})
}
