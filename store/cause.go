package store

import (
	"net/http"
	"regexp"
	"strconv"
	"strings"
)

// MaxCauseBytes bounds the result of [Cause].
const MaxCauseBytes = 255

// These are tried in order at each place in the text. A group that is named keep is left as it is.
var varying = regexp.MustCompile(strings.Join([]string{
	`(?P<keep>\bSQLSTATE \w{5}\b|\bx509\b|\bhttp2\b)`,
	`(?P<keep>(?i:\b(?:HTTP(?:/[\d.]+)?|status(?:[ _]?code)?|code|returned|responded(?: with)?|answered|got)\b["':= ]{0,4})[1-5]\d\d\b)`,
	`(?P<status>\b[1-5]\d\d [A-Z][a-z]+)`,
	`(?P<address>\b[a-z][a-z\d+]*://[^\s"'<>]*[^\s"'<>:,.;)]|[\w.+-]+@[\w-]+(?:\.[\w-]+)+)`,
	`(?P<address>\[[\da-fA-F:.%\w]*:[\da-fA-F:.%\w]*\](?::\d+)?|\b(?:[a-z\d-]+\.)+[a-z\d-]+:\d+\b|\b\d+(?:\.\d+){3}\b|\b(?:[a-z\d-]+\.)+(?:com|net|org|io|dev|local|internal|example|test)\b|\b(?:[a-z\d-]+\.){2,}[a-z]{2,}\b)`,
	`(?P<time>(?:\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? )?\b(?:\d\d? )?(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) +\d[\d ]*(?::\d\d)*(?: [A-Z]{3,4}\b)?)`,
	`(?P<time>\b\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[\d:.]*(?:Z| ?[+-]\d\d:?\d\d)?(?: [A-Z]{3,4}\b)?(?: m=[+-]\d+\.\d+)?)?)`,
	`(?P<n>[\pL\d_]*(?:-[\pL\d_]+)*?-?\d[\pL\d_]*(?:[-.,:][\pL_]*\d[\pL\d_]*|-[a-f]{4}\b|-[a-f]{12}\b)*|\b[a-z]{2,8}_[a-z]*[A-Z][A-Za-z]{7,}\b|\b[a-f]{8,}\b)`,
}, "|"))

// Cause returns what an error's text has in common with those of other messages that failed in the
// same way. Ids, numbers, addresses and times are masked, but an HTTP status is kept. The result is
// not empty, and has at most [MaxCauseBytes].
func Cause(text string) string {
	var cause strings.Builder
	names, end := varying.SubexpNames(), 0
	for _, at := range varying.FindAllStringSubmatchIndex(text, MaxCauseBytes) {
		group := 1
		for at[2*group] < 0 {
			group++
		}
		cause.WriteString(text[end:at[0]] + mask(names[group], text[at[0]:at[1]]))
		end = at[1]
	}
	whole := cause.String() + text[end:]
	if whole == "" {
		return "(no text)"
	}
	return strings.ToValidUTF8(whole[:min(len(whole), MaxCauseBytes)], "")
}

func mask(kind, found string) string {
	switch kind {
	case "keep":
		return found
	case "status":
		if code, _ := strconv.Atoi(found[:3]); strings.HasPrefix(http.StatusText(code), found[4:]) {
			return found
		}
		return "<n>" + found[3:]
	}
	return "<" + kind + ">"
}
