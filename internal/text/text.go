// Package text keeps out of a store any string that a database would refuse.
package text

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/msgflux-go/msgflux/store"
)

// Check reports why s cannot be stored as text of at most limit bytes.
func Check(s string, limit int) error {
	switch {
	case len(s) > limit:
		return fmt.Errorf("is %d bytes long, above the limit of %d", len(s), limit)
	case !utf8.ValidString(s):
		return fmt.Errorf("%.64q is not valid UTF-8", s)
	case strings.Contains(s, "\x00"):
		return fmt.Errorf("%.64q contains a NUL byte", s)
	}
	return nil
}

// CheckID reports why s cannot be a message's id.
func CheckID(s string) error {
	if s == "" {
		return errors.New("is empty")
	}
	return Check(s, store.MaxNameBytes)
}

// CheckName reports why s cannot name a consumer, a type or a header. People
// type and read names, so what they could not see is refused too.
func CheckName(s string) error {
	switch err := CheckID(s); {
	case err != nil:
		return err
	case strings.ContainsFunc(s, unicode.IsControl):
		return fmt.Errorf("%q contains a control character", s)
	case strings.TrimSpace(s) != s:
		return fmt.Errorf("%q starts or ends with white space", s)
	}
	return nil
}

// CleanError makes an error's text storable: not empty, valid UTF-8 without NUL
// and at most [store.MaxErrorBytes] long.
func CleanError(s string) string {
	const replacement, ellipsis = "\uFFFD", "…"
	if s == "" {
		return "(an error with no text)"
	}
	cut := len(s) > store.MaxErrorBytes
	s = strings.ToValidUTF8(s[:min(len(s), store.MaxErrorBytes)], replacement)
	s = strings.ReplaceAll(s, "\x00", replacement)
	if cut || len(s) > store.MaxErrorBytes {
		s = strings.ToValidUTF8(s[:min(len(s), store.MaxErrorBytes-len(ellipsis))], "") + ellipsis
	}
	return s
}

// ASCII rewrites the result of [CleanError] with an escape such as \u00e9 for every
// other character, so that a database in any encoding can hold it.
func ASCII(s string) string {
	var b strings.Builder
	for _, r := range s {
		quoted := strconv.QuoteRuneToASCII(r)
		if r < utf8.RuneSelf {
			b.WriteRune(r)
		} else {
			b.WriteString(quoted[1 : len(quoted)-1])
		}
	}
	return b.String()[:min(b.Len(), store.MaxErrorBytes)]
}
