package admin

import (
	"encoding/base64"
	"fmt"
	"strconv"
	"strings"
)

const (
	defaultLimit = 50
	maxLimit     = 1000
)

// Page selects a part of a list. The zero value is the first 50 entries.
type Page struct {
	// Cursor is empty for the first page, and then what the page before
	// returned. It is safe in a URL, and stays valid as entries come and go.
	Cursor string
	// Limit is the most entries to return: 50 if zero, and at most 1,000.
	Limit int
}

func checkLimit(limit, ifZero, most int) (int, error) {
	switch {
	case limit == 0:
		return ifZero, nil
	case limit < 0 || limit > most:
		return 0, fmt.Errorf("%w: the limit is %d, and must be from 1 to %d", ErrInvalid, limit, most)
	}
	return limit, nil
}

// position is the last entry of a page, in a list that sorts by a number and a name.
// Held tenants sort by name alone, and their position is the next page's first entry.
type position struct {
	number int64
	name   string
}

// A cursor names its list, so that one list's is refused by the others.
const (
	deadList     = "d"
	scheduleList = "s"
	heldList     = "h"
	openList     = "o"
	keyList      = "k"
	backfillList = "b"
)

func (p position) cursor(list string) string {
	return base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, "%s%d:%s", list, p.number, p.name))
}

// open returns where the page starts and how long it is.
func (p Page) open(list string) (after position, limit int, err error) {
	limit, err = checkLimit(p.Limit, defaultLimit, maxLimit)
	if err != nil || p.Cursor == "" {
		return position{}, limit, err
	}
	// Whatever fails to parse also fails to give the same cursor back.
	raw, _ := base64.RawURLEncoding.DecodeString(p.Cursor)
	number, name, _ := strings.Cut(strings.TrimPrefix(string(raw), list), ":")
	after.number, _ = strconv.ParseInt(number, 10, 64)
	after.name = name
	if after.cursor(list) != p.Cursor || requireName("cursor", name) != nil {
		return position{}, 0, errCursor
	}
	return after, limit, nil
}

var errCursor = fmt.Errorf("%w: the cursor does not come from this list; start again without one", ErrInvalid)
