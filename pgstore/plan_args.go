package pgstore

import (
	"bytes"
	"slices"
	"strings"
)

// This file turns a plan into a statement's parameters.

// single reports whether the plan suits insertOneSQL.
func (p *plan) single() bool {
	return len(p.stored) == 1 && len(p.runs) == 1 && p.due == nil && p.heard == nil
}

// statement returns the SQL for the plan. flush is false within an application's
// transaction, whose settings are not the store's to change.
func (p *plan) statement(flush bool) (template string, _ params) {
	if p.single() {
		return insertOneSQL, p.singleParams(flush)
	}
	args := p.params()
	if p.heard == nil {
		return insertSQL, args
	}
	args["heard"] = p.heard
	args["listeners"] = column(p.heard, func(typ string) int64 { return hash(p.routes.byType[typ].listeners[0]) })
	return insertAndLogSQL, args
}

func (p *plan) singleParams(flush bool) params {
	m, r := &p.req.Messages[p.stored[0].index], p.runs[0]
	var token *int64
	var duration int64
	if r.state == stateLeased {
		token, duration = &p.req.Token, micros(p.req.Duration)
	}
	return params{
		"routes_version": p.routes.version, "database": p.routes.database, "flush": flush,
		"published": m.PublishedAt.UnixMicro(), "nonce": m.Nonce, "encoding": int16(m.Encoding), "id": m.ID, "type": m.Type,
		"key": m.Key, "tenant": m.Tenant, "consumers": r.to.packed, "headers": m.Headers, "payload": m.Payload,
		"consumer": r.consumer, "size": r.size, "state": int16(r.state), "token": token, "duration": duration, "ttl": microsOrNull(m.TTL),
	}
}

func (p *plan) params() params {
	msgs, rows := p.req.Messages, p.stored
	if hasChosenID(msgs) {
		// Two groups with ids in common must take them in one order, or deadlock.
		rows = slices.SortedFunc(slices.Values(rows), func(a, b placed) int { return strings.Compare(msgs[a.index].ID, msgs[b.index].ID) })
	}
	return params{
		"routes_version": p.routes.version, "database": p.routes.database,
		"token": p.req.Token, "duration": micros(p.req.Duration), "due": p.due,
		"block_count": int32((len(rows) + blockSize - 1) / blockSize),

		"places":    column(rows, func(m placed) int32 { return m.place }),
		"published": sparse(rows, func(m placed) int64 { return msgs[m.index].PublishedAt.UnixMicro() }, equal),
		"nonces":    sparse(rows, func(m placed) int64 { return msgs[m.index].Nonce }, equal),
		"encodings": sparse(rows, func(m placed) int16 { return int16(msgs[m.index].Encoding) }, equal),
		"ids":       column(rows, func(m placed) string { return msgs[m.index].ID }),
		"types":     sparse(rows, func(m placed) string { return msgs[m.index].Type }, equal),
		"keys":      sparse(rows, func(m placed) string { return msgs[m.index].Key }, equal),
		"tenants":   sparse(rows, func(m placed) string { return msgs[m.index].Tenant }, equal),
		"consumers": sparse(rows, func(m placed) []byte { return m.to.packed }, bytes.Equal),
		"headers":   sparse(rows, func(m placed) []byte { return msgs[m.index].Headers }, bytes.Equal),
		"ttls":      sparse(rows, func(m placed) int64 { return micros(msgs[m.index].TTL) }, equal),
		"payloads":  column(rows, func(m placed) []byte { return msgs[m.index].Payload }),

		"run_places":    column(p.runs, func(r run) int32 { return r.place }),
		"run_masks":     column(p.runs, func(r run) int64 { return r.mask }),
		"run_consumers": column(p.runs, func(r run) int64 { return r.consumer }),
		"run_sizes":     column(p.runs, func(r run) int32 { return r.size }),
		"run_states":    column(p.runs, func(r run) int16 { return int16(r.state) }),
		"run_ttls":      column(p.runs, func(r run) int64 { return micros(r.ttl) }),
		"run_types":     column(p.runs, func(r run) string { return r.typ }),
	}
}

// sparse is column, but gives only the first value if all are the same.
func sparse[T any](rows []placed, field func(placed) T, same func(a, b T) bool) []T {
	if len(rows) > 0 && !slices.ContainsFunc(rows[1:], func(row placed) bool { return !same(field(rows[0]), field(row)) }) {
		rows = rows[:1]
	}
	return column(rows, field)
}

func equal[T comparable](a, b T) bool { return a == b }
