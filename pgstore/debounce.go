package pgstore

import (
	"context"
	"maps"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

// Publishers know nothing of a debounce. Claims apply it as they move the lines, in
// lineUpSQL and collapseSQL.

const setDebouncesSQL = `
	UPDATE {schema}.consumers c SET quiet = nullif(w.quiet, 0), max_wait = nullif(w.max_wait, 0)
	FROM unnest(@consumers::bigint[], @quiets::bigint[], @max_waits::bigint[]) w(consumer, quiet, max_wait)
	WHERE c.id BETWEEN w.consumer AND w.consumer AND (coalesce(c.quiet, 0), coalesce(c.max_wait, 0)) <> (w.quiet, w.max_wait)`

type debouncer struct{ *Store }

func (s debouncer) SetDebounces(ctx context.Context, debounces map[string]store.Debounce) error {
	names := slices.Sorted(maps.Keys(debounces))
	if set := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return debounces[name] == store.Debounce{} }); len(set) > 0 {
		if err := s.addConsumers(ctx, set); err != nil {
			return err
		}
	}
	t := s.begin(durable)
	t.lock(routesLock) // as everybody does who writes several consumers' rows
	t.add(setDebouncesSQL, params{
		"consumers": column(names, hash),
		"quiets":    column(names, func(name string) int64 { return micros(debounces[name].Quiet) }),
		"max_waits": column(names, func(name string) int64 { return micros(debounces[name].MaxWait) }),
	})
	return t.confirm(ctx, s.own, "record debounces")
}
