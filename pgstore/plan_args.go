package pgstore

import (
	"bytes"
	"slices"
	"strings"
)

// This file turns a plan into a statement's parameters.

// single reports whether the plan is one message for one consumer.
func (p *plan) single() bool { return len(p.stored) == 1 && len(p.runs) == 1 }

// statement returns the SQL for the plan, given that for a single one.
func (p *plan) statement(forSingle string) (template string, args []any) {
	if p.single() {
		return forSingle, p.singleArgs()
	}
	return insertSQL, p.args()
}

// singleArgs returns the parameters of insertOneSQL.
func (p *plan) singleArgs() []any {
	m, r := &p.req.Messages[p.stored[0].index], p.runs[0]
	var token *int64
	var lease int64
	if r.state == stateLeased {
		token, lease = &p.req.Token, micros(p.req.Duration)
	}
	return []any{
		p.routes.version, m.PublishedAt.UnixMicro(), m.Nonce, int16(m.Encoding), m.ID, m.Type, m.Key, r.to.packed, m.Headers, m.Payload,
		r.consumer, r.size, r.state, token, lease,
	}
}

// args returns the parameters of insertSQL.
func (p *plan) args() []any {
	msgs, rows := p.req.Messages, p.stored
	if hasChosenID(msgs) {
		// Two groups with ids in common must take them in one order, or deadlock.
		rows = slices.SortedFunc(slices.Values(rows), func(a, b placed) int { return strings.Compare(msgs[a.index].ID, msgs[b.index].ID) })
	}
	return []any{
		p.routes.version, int32((len(rows) + blockSize - 1) / blockSize),
		column(rows, func(m placed) int32 { return m.place }),
		sparse(rows, func(m placed) int64 { return msgs[m.index].PublishedAt.UnixMicro() }, equal),
		sparse(rows, func(m placed) int64 { return msgs[m.index].Nonce }, equal),
		sparse(rows, func(m placed) int16 { return int16(msgs[m.index].Encoding) }, equal),
		column(rows, func(m placed) string { return msgs[m.index].ID }),
		sparse(rows, func(m placed) string { return msgs[m.index].Type }, equal),
		sparse(rows, func(m placed) string { return msgs[m.index].Key }, equal),
		sparse(rows, func(m placed) []byte { return m.to.packed }, bytes.Equal),
		sparse(rows, func(m placed) []byte { return msgs[m.index].Headers }, bytes.Equal),
		column(rows, func(m placed) []byte { return msgs[m.index].Payload }),
		column(p.runs, func(r run) int32 { return r.place }),
		column(p.runs, func(r run) int64 { return r.mask }),
		column(p.runs, func(r run) int64 { return r.consumer }),
		column(p.runs, func(r run) int32 { return r.size }),
		column(p.runs, func(r run) int16 { return r.state }),
		column(p.runs, func(r run) string { return r.typ }),
		p.req.Token, micros(p.req.Duration),
	}
}

// column returns one field of each row. It is never nil, which pgx sends as NULL.
func column[Row, T any](rows []Row, field func(Row) T) []T {
	values := make([]T, len(rows))
	for i, row := range rows {
		values[i] = field(row)
	}
	return values
}

// sparse is column, but gives only the first value if all are the same.
func sparse[T any](rows []placed, field func(placed) T, same func(a, b T) bool) []T {
	if len(rows) > 0 && !slices.ContainsFunc(rows[1:], func(row placed) bool { return !same(field(rows[0]), field(row)) }) {
		rows = rows[:1]
	}
	return column(rows, field)
}

func equal[T comparable](a, b T) bool { return a == b }
