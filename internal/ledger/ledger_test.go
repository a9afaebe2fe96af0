package ledger_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/msgflux-go/msgflux/internal/ledger"
)

// play runs a script against consumer "c". In it "(ab" begins a and b as one
// publish, "a)" confirms a, "a!" refuses it, "a?" doubts it, "a~" excuses it
// and "a" handles it. All share one key, but n has none and o another; t has
// another type.
func play(c ledger.Consumer, script string) ledger.Report {
	c.Name = "c"
	l := ledger.New(c)
	for word := range strings.FieldsSeq(script) {
		ids := strings.Split(strings.Trim(word, "()!?~"), "")
		if word[0] == '(' {
			var msgs []ledger.Message
			for _, id := range ids {
				m := ledger.Message{ID: id, Type: "usual", Key: "k"}
				switch id {
				case "n":
					m.Key = ""
				case "o":
					m.Key = "other"
				case "t":
					m.Type = "other"
				}
				msgs = append(msgs, m)
			}
			l.Begin(msgs...)
		}
		switch last := word[len(word)-1]; {
		case last == ')':
			l.Confirm(ids...)
		case last == '!':
			l.Refuse(ids...)
		case last == '?':
			l.Doubt(ids...)
		case last == '~':
			l.Excuse("c", ids[0])
		case word[0] != '(':
			l.Handled("c", word)
		}
	}
	return l.Check()
}

func TestVerdicts(t *testing.T) {
	var (
		plain   = ledger.Consumer{}
		picky   = ledger.Consumer{Types: []string{"usual"}}
		once    = ledger.Consumer{AtMostOnce: true}
		ordered = ledger.Consumer{Order: ledger.Ordered}
		latest  = ledger.Consumer{Order: ledger.LatestOnly}
	)
	for _, tc := range []struct {
		name     string
		consumer ledger.Consumer
		script   string
		want     string
	}{
		{"handled", plain, "(a) a", ""},
		{"handled before the publish returns", plain, "(a a a)", ""},
		{"lost", plain, "(a) (b) a", "1 lost [c/b]"},
		{"unconfirmed may go either way", plain, "(a (b a", ""},
		{"half a batch", plain, "(ab a", "1 lost [c/b]"},
		{"excused", plain, "(a) a~", ""},
		{"doubted", plain, "(a) a?", ""},
		{"never begun", plain, "a", "1 unexpected [c/a]"},
		{"cancelled", plain, "(a) a!", ""},
		{"cancelled and handled", plain, "(a) a a!", "1 unexpected [c/a]"},
		{"cancelled and begun again", plain, "(a) a! (a)", "1 lost [c/a]"},
		{"another's type is not owed", picky, "(t)", ""},
		{"another's type is not expected", picky, "(t) t", "1 unexpected [c/t]"},
		{"duplicated", plain, "(a) (a) a a", "1 duplicated [c/a]"},
		{"repeated", once, "(a) a a", "1 repeated despite at-most-once [c/a]"},
		{"no order promised", plain, "(a) (b) b a", ""},
		{"in order", ordered, "(a) (bc) a b c", ""},
		{"overtaken", ordered, "(a) (b) (c) c a b", "2 overtaken [c/a c/b]"},
		{"overtaken by another type", ordered, "(a) (t) t a", "1 overtaken [c/a]"},
		{"overtaken in an unconfirmed batch", ordered, "(abc c a b", "2 overtaken [c/a c/b]"},
		{"duplicate after its successor", ordered, "(a) (b) a b a", "1 overtaken [c/a]; 1 duplicated [c/a]"},
		{"overlapping publishes", ordered, "(a (b) a) b a", ""},
		{"unconfirmed commits late", ordered, "(a (b) b a", ""},
		{"other keys", ordered, "(a) (n) (o) o n a", ""},
		{"superseded", latest, "(a) (b) b", ""},
		{"superseded by an overlapping publish", latest, "(a (b) a) a", ""},
		{"latest skipped", latest, "(a) (b) a", "1 lost [c/b]"},
		{"not superseded by another type", latest, "(a) (t) t", "1 lost [c/a]"},
		{"older after newer", latest, "(a) (b) b a", "1 overtaken [c/a]"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			got := ""
			if err := play(tc.consumer, tc.script).Err(ledger.NoFaults); err != nil {
				got = strings.TrimPrefix(err.Error(), "ledger: ")
			}
			if got != tc.want {
				t.Errorf("%s: got %q, want %q", tc.script, got, tc.want)
			}
		})
	}
}

func TestFaultsExcuseOnlyDuplicates(t *testing.T) {
	ordered := ledger.Consumer{Order: ledger.Ordered}
	if err := play(ordered, "(a) a a").Err(ledger.WithFaults); err != nil {
		t.Error(err)
	}
	for _, script := range []string{"(a)", "a", "(a) (b) b a"} {
		if play(ordered, script).Err(ledger.WithFaults) == nil {
			t.Errorf("%s passed", script)
		}
	}
	if play(ledger.Consumer{AtMostOnce: true}, "(a) a a").Err(ledger.WithFaults) == nil {
		t.Error("a second at-most-once call passed")
	}
}

func TestOneConsumerProvesTheCommitToAnother(t *testing.T) {
	l := ledger.New(ledger.Consumer{Name: "first"}, ledger.Consumer{Name: "second"})
	l.Begin(ledger.Message{ID: "a"})
	l.Handled("first", "a")
	l.Handled("stranger", "a")
	r := l.Check()
	if got := fmt.Sprint(r.Lost, r.Unexpected); got != "[second/a] [stranger/a]" {
		t.Errorf("lost and unexpected are %s", got)
	}
}

func TestCounts(t *testing.T) {
	got := play(ledger.Consumer{}, "(abc) (d (e e! a a b").String()
	const want = "3 confirmed, 1 unconfirmed, 1 refused; 3 handled, 1 lost, 0 unexpected, 1 duplicated, 0 overtaken"
	if got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}
