package dashboard

import (
	"cmp"
	"regexp"
	"strings"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
)

// maxShownPayload keeps a page light. It is four times the default payload limit.
const maxShownPayload = 256 << 10

type resultsPage struct {
	Text     string
	Messages []admin.Message
	More     bool
}

type messagePage struct {
	admin.Message
	Size     int64
	Tokens   []token
	Clipped  bool
	Withheld bool
}

// message shows the one message that matches, or lists them if there are several.
func (v *visit) message() error {
	text := v.query.Get("q")
	q := admin.Query{ID: cmp.Or(v.query.Get("id"), text), Key: cmp.Or(v.query.Get("key"), text)}
	if q == (admin.Query{}) {
		return render(v, "results", frame[resultsPage]{Title: "Find a message"}, nil)
	}
	msgs, more, err := v.client.Find(v.r.Context(), q)
	for i := range msgs {
		v.redact(&msgs[i])
	}
	if len(msgs) != 1 {
		page := resultsPage{Text: cmp.Or(q.Key, q.ID), Messages: msgs, More: more}
		return render(v, "results", frame[resultsPage]{Title: "Find a message", Body: page}, err)
	}

	msg := msgs[0]
	page := messagePage{Message: msg, Size: int64(len(msg.Payload)), Withheld: msg.PayloadErr != nil && len(v.redactors) > 0}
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
