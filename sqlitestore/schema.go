package sqlitestore

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/ncruces/go-sqlite3"
)

// selectObjects lists what has a name like the store's own, with a table's columns.
const selectObjects = `
	SELECT lower(name), type, iif(type = 'table', (SELECT group_concat(name || ',', '') FROM pragma_table_info(o.name)), '')
	FROM sqlite_schema o WHERE name LIKE 'msgflux\_%' ESCAPE '\'`

// object is a table, an index or a trigger. Each of its columns ends in a comma.
type object struct{ kind, columns string }

func readObjects(s *session) map[string]object {
	objects := map[string]object{}
	for row := range s.rows(selectObjects) {
		objects[row.ColumnText(0)] = object{row.ColumnText(1), row.ColumnText(2)}
	}
	return objects
}

// expectedObjects gives, for each version from 1, what the migrations up to it make.
var expectedObjects = sync.OnceValues(func() ([]map[string]object, error) {
	raw, err := sqlite3.Open(":memory:")
	if err != nil {
		return nil, err
	}
	s := &session{ctx: context.Background(), conn: &conn{raw: raw, statements: map[string]*sqlite3.Stmt{}}}
	var versions []map[string]object
	for _, migration := range migrations {
		s.script(migration)
		versions = append(versions, readObjects(s))
	}
	return versions, errors.Join(s.err, s.conn.Close())
})

// schemaVersion reads the file's version, and fails the session if this release
// cannot work with what the file holds.
func schemaVersion(s *session) int {
	expected, err := expectedObjects()
	s.fail(err)
	found := readObjects(s)
	if s.err != nil {
		return 0
	}
	version, oldest := 0, 0
	latest := expected[len(expected)-1]
	if record := found["msgflux_migrations"]; record.canBe(latest["msgflux_migrations"]) {
		version = int(s.integer(`SELECT max(version) FROM msgflux_migrations`))
		if strings.Contains(record.columns, ",oldest,") {
			oldest = int(s.integer(`SELECT max(oldest) FROM msgflux_migrations`))
		}
	}
	if oldest > len(migrations) {
		s.fail(fmt.Errorf("a newer release of msgflux has changed its tables, which need a release with schema version %d or later, "+
			"and this one has %d: upgrade msgflux", oldest, len(migrations)))
	}
	names := slices.Sorted(maps.Keys(latest))
	for _, name := range names {
		if got, ok := found[name]; ok && !got.canBe(latest[name]) {
			s.fail(fmt.Errorf("its %s %s is not the one that msgflux makes under that name: rename it, or give the store another file", got.kind, name))
		}
	}
	for _, name := range names {
		if version <= 0 {
			break
		}
		want, needed := expected[min(version, len(expected))-1][name]
		if got, ok := found[name]; needed && (!ok || !strings.HasPrefix(got.columns, want.columns)) {
			s.fail(fmt.Errorf("its table msgflux_migrations records version %d, but the %s %s is missing or incomplete: "+
				"if msgflux_migrations is the application's own, rename it; otherwise restore a backup", version, want.kind, name))
		}
	}
	return max(version, 0)
}

// canBe reports whether o is the other object at some version. Migrations add
// columns only at the end.
func (o object) canBe(other object) bool {
	return o.kind == other.kind && (strings.HasPrefix(o.columns, other.columns) || strings.HasPrefix(other.columns, o.columns))
}
