package sqlitestore

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/ncruces/go-sqlite3"
)

// statement is one of the application's statements on [Store.DB].
type statement struct {
	conn     *conn
	prepared *sqlite3.Stmt
}

func (c *conn) Prepare(query string) (driver.Stmt, error) {
	return c.PrepareContext(context.Background(), query)
}

func (c *conn) PrepareContext(ctx context.Context, query string) (driver.Stmt, error) {
	var first *sqlite3.Stmt
	var rest string
	err := c.run(ctx, func() (err error) {
		first, rest, err = c.raw.Prepare(query)
		return err
	})
	if err != nil {
		return nil, err
	}
	if first == nil {
		return nil, errors.New("sqlitestore: the query is empty")
	}
	if rest != "" {
		// Spaces and comments prepare to nothing.
		if second, _, err := c.raw.Prepare(rest); second != nil || err != nil {
			several := errors.New("sqlitestore: only an Exec without arguments can run several statements")
			return nil, errors.Join(several, second.Close(), first.Close())
		}
	}
	return statement{c, first}, nil
}

func (s statement) Close() error { return s.prepared.Close() }

// NumInput lets database/sql count the arguments, unless they go by name or number.
func (s statement) NumInput() int {
	for i := range s.prepared.BindCount() {
		if s.prepared.BindName(i+1) != "" {
			return -1
		}
	}
	return s.prepared.BindCount()
}

// CheckNamedValue keeps database/sql from taking a ZeroBlob for a number.
func (statement) CheckNamedValue(arg *driver.NamedValue) error {
	if _, ok := arg.Value.(sqlite3.ZeroBlob); ok {
		return nil
	}
	return driver.ErrSkip
}

func (s statement) bind(args []driver.NamedValue) error {
	err := s.prepared.ClearBindings()
	for _, arg := range args {
		if arg.Name == "" {
			err = errors.Join(err, bindValue(s.prepared, arg.Ordinal, arg.Value))
			continue
		}
		for _, sign := range ":@$" {
			if param := s.prepared.BindIndex(string(sign) + arg.Name); param > 0 {
				err = errors.Join(err, bindValue(s.prepared, param, arg.Value))
			}
		}
	}
	return err
}

// optional is text that is stored as NULL when empty.
type optional string

func bindValue(to *sqlite3.Stmt, param int, arg any) error {
	switch v := arg.(type) {
	case int64:
		return to.BindInt64(param, v)
	case int:
		return to.BindInt(param, v)
	case string:
		return to.BindText(param, v)
	case optional:
		if v == "" {
			return to.BindNull(param)
		}
		return to.BindText(param, string(v))
	case []byte:
		return to.BindBlob(param, v)
	case bool:
		return to.BindBool(param, v)
	case float64:
		return to.BindFloat(param, v)
	case time.Time:
		return to.BindTime(param, v, sqlite3.TimeFormatDefault)
	case sqlite3.ZeroBlob:
		return to.BindZeroBlob(param, int64(v))
	case nil:
		return to.BindNull(param)
	}
	return fmt.Errorf("%w: cannot store a %T", sqlite3.MISMATCH, arg)
}

func (s statement) ExecContext(ctx context.Context, args []driver.NamedValue) (driver.Result, error) {
	if err := s.bind(args); err != nil {
		return nil, err
	}
	return s.conn.change(ctx, s.prepared.Exec)
}

func (s statement) QueryContext(ctx context.Context, args []driver.NamedValue) (driver.Rows, error) {
	if err := s.bind(args); err != nil {
		return nil, err
	}
	return &resultRows{ctx: ctx, statement: s}, nil
}

// Exec and Query complete [driver.Stmt]. database/sql calls the two above instead.
func (statement) Exec([]driver.Value) (driver.Result, error) { return nil, errors.ErrUnsupported }
func (statement) Query([]driver.Value) (driver.Rows, error)  { return nil, errors.ErrUnsupported }

type resultRows struct {
	ctx       context.Context
	statement statement
	declared  []string // the columns' types, read when first needed
}

func (r *resultRows) Close() error { return r.statement.prepared.Reset() }

func (r *resultRows) Columns() []string {
	names := make([]string, r.statement.prepared.ColumnCount())
	for i := range names {
		names[i] = r.statement.prepared.ColumnName(i)
	}
	return names
}

// ColumnTypeDatabaseTypeName gives the declared type without its size, or "" for
// an expression.
func (r *resultRows) ColumnTypeDatabaseTypeName(column int) string {
	for len(r.declared) <= column {
		name, _, _ := strings.Cut(r.statement.prepared.ColumnDeclType(len(r.declared)), "(")
		r.declared = append(r.declared, strings.ToUpper(strings.TrimSpace(name)))
	}
	return r.declared[column]
}

func (r *resultRows) Next(values []driver.Value) error {
	row, found := r.statement.prepared, false
	err := r.statement.conn.run(r.ctx, func() error {
		found = row.Step()
		return row.Err()
	})
	if err != nil {
		return err
	}
	if !found {
		return io.EOF
	}
	for i := range values {
		values[i] = asDeclared(columnValue(row, i), r.ColumnTypeDatabaseTypeName(i))
	}
	return nil
}

func columnValue(row *sqlite3.Stmt, column int) driver.Value {
	switch row.ColumnType(column) {
	case sqlite3.INTEGER:
		return row.ColumnInt64(column)
	case sqlite3.FLOAT:
		return row.ColumnFloat(column)
	case sqlite3.TEXT:
		return row.ColumnText(column)
	case sqlite3.BLOB:
		return row.ColumnBlob(column, []byte{})
	default:
		return nil
	}
}

// asDeclared gives back the times and booleans for which SQLite has no type.
func asDeclared(value driver.Value, declared string) driver.Value {
	if text, ok := value.(string); ok && declared != "TEXT" && len(text) <= len(time.RFC3339Nano) {
		// This is how a time is stored, whatever the column. database/sql turns it
		// into the same text again for a caller that scans a string.
		if t, err := time.Parse(time.RFC3339Nano, text); err == nil && t.Format(time.RFC3339Nano) == text {
			return t
		}
	}
	switch declared {
	case "BOOLEAN":
		if value == int64(0) || value == int64(1) {
			return value == int64(1)
		}
	case "DATE", "DATETIME", "TIME", "TIMESTAMP":
		if t, err := sqlite3.TimeFormatAuto.Decode(value); err == nil {
			return t
		}
	}
	return value
}
