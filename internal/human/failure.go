package human

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"strings"

	"github.com/msgflux-go/msgflux/store"
)

// Failure words the error of a store. summary is a plain sentence, and detail is the
// driver's own text. A driver repeats that for each try to connect, and detail has it once.
func Failure(err error) (summary, detail string) {
	var lines []string
	for line := range strings.Lines(strings.TrimPrefix(err.Error(), "admin: ")) {
		if line = strings.TrimSpace(line); line != "" && !slices.Contains(lines, line) {
			lines = append(lines, line)
		}
	}
	_, ofNetwork := errors.AsType[*net.OpError](err)
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		summary = "The database did not answer in time. It may be overloaded or cut off."
	case ofNetwork || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		summary = "The database cannot be reached. Check that it is running."
	case errors.Is(err, store.ErrRejected):
		summary = "The database refused the request. Check that its tables are migrated, and that this user may use them."
	default:
		summary = "The database reported an error. Try again in a moment."
	}
	return summary, Clip(strings.Join(lines, " "), 2000)
}
