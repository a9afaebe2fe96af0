package mysqlstore

import (
	"fmt"
	"math"
)

// queue has the two queries with which lockDue takes rows from a table.
//
// A single SELECT ... FOR UPDATE SKIP LOCKED would do the same work. But it would touch the
// uncommitted rows of applications' transactions, and InnoDB then records a lock for each.
// When a page splits, such a lock can become a gap lock that stops every publisher.
type queue struct {
	// find reads the key, due time and seq of the committed rows after a given one, in order.
	find string
	// lock locks those of the keys that are still due, and reads each row followed by its key.
	lock string
}

// lockDue locks up to limit rows of the given types, the earliest first. It passes over rows
// that others have locked. K is the type of the key, and args fill the placeholders before the types.
func lockDue[K comparable, T any](q *session, from queue, fields func(*T) []any, types []string, limit int, args ...any) (taken []T) {
	type row struct {
		key     K
		at, seq int64
		value   T
	}
	for _, name := range types {
		args = append(args, name)
	}
	typeList, last := marks("?", len(types)), row{at: math.MinInt64}
	for len(types) > 0 && len(taken) < limit {
		room := limit - len(taken)
		found := query(q, func(r *row) []any { return []any{&r.key, &r.at, &r.seq} },
			fmt.Sprintf(from.find, typeList), append(args, last.at, last.at, last.seq, room)...)
		locked := map[K]T{}
		lists(found, "?", func(r row) []any { return []any{r.key} }, func(list string, keys []any) {
			for _, r := range query(q, func(r *row) []any { return append(fields(&r.value), &r.key) },
				fmt.Sprintf(from.lock, typeList, list), append(args, keys...)...) {
				locked[r.key] = r.value
			}
		})
		for _, last = range found {
			if value, ok := locked[last.key]; ok {
				taken = append(taken, value)
			}
		}
		if len(found) < room {
			break
		}
	}
	return taken
}
