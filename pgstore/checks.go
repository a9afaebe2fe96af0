package pgstore

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// Open refuses what cannot work, and mends what a copy of the database left out.
// A standby, or a role that may only read, passes, since it serves for looking in.

const (
	oldestServer = 14

	serverVersionSQL = `SELECT current_setting('server_version_num')::integer / 10000`

	// A role may have fewer rights than the docs grant, such as one that only
	// publishes. What no publisher can do without is a table or sequence altogether.
	objectsSQL = `
		SELECT o.name, c.oid IS NOT NULL, coalesce(CASE c.relkind
			WHEN 'S' THEN has_sequence_privilege(c.oid, 'USAGE')
			ELSE has_table_privilege(c.oid, 'SELECT, INSERT, UPDATE, DELETE') END, false)
		FROM unnest($2::text[]) o(name)
		LEFT JOIN pg_catalog.pg_class c ON c.relname = o.name
			AND c.relnamespace = (SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = $1::text)`
	mayPublishSQL = `
		SELECT current_setting('transaction_read_only') = 'off' AND has_table_privilege(quote_ident($1::text) || '.messages', 'INSERT')`

	grantAdvice = "the role needs USAGE on the schema and its sequences, and SELECT, INSERT, UPDATE and DELETE on its tables"
)

var createStatement = regexp.MustCompile(`(?m)^CREATE (TABLE|SEQUENCE) \{schema\}\.(\w+)`)

// objectNames lists what the migrations create of one kind, TABLE or SEQUENCE.
func objectNames(kind string) []string {
	var names []string
	for _, match := range createStatement.FindAllStringSubmatch(strings.Join(migrations, "\n"), -1) {
		if match[1] == kind {
			names = append(names, match[2])
		}
	}
	return names
}

func (s *Store) checkServer(ctx context.Context) error {
	var version int
	err := s.withConn(ctx, s.own, func(conn *pgxpool.Conn) error {
		return conn.QueryRow(ctx, serverVersionSQL, pgx.QueryExecModeExec).Scan(&version)
	})
	if err != nil {
		return wrap("cannot reach the database", err)
	}
	if version < oldestServer {
		return fmt.Errorf("pgstore: the server is PostgreSQL %d, and the store needs %d or later; upgrade the server", version, oldestServer)
	}
	return s.checkExecMode(ctx)
}

// checkExecMode is for a borrowed pool, whose mode the store cannot replace.
func (s *Store) checkExecMode(ctx context.Context) error {
	if s.pool.Config().ConnConfig.DefaultQueryExecMode != pgx.QueryExecModeDescribeExec {
		return nil
	}
	conn, shared, err := openSession(ctx, s.detachConn)
	if err != nil {
		return wrap("cannot reach the database", err)
	}
	closeConn(conn)
	if shared {
		return errors.New("pgstore: behind a transaction pooler, describe_exec gives wrong answers; set the pool's default_query_exec_mode to cache_describe")
	}
	return nil
}

// checkSchema runs once the schema's version is current.
func (s *Store) checkSchema(ctx context.Context) error {
	err := s.interact(ctx, s.own, func(tx pgx.Tx) error {
		missing, denied, err := s.surveyObjects(ctx, tx)
		if err != nil {
			return err
		}
		if len(missing) > 0 {
			return fmt.Errorf("it lacks %s; restore the whole schema, or drop it to start with an empty store", strings.Join(missing, ", "))
		}
		var mayPublish bool
		if err := tx.QueryRow(ctx, mayPublishSQL, s.schema.name).Scan(&mayPublish); err != nil || !mayPublish {
			return err
		}
		if len(denied) > 0 {
			return fmt.Errorf("permission denied for %s; %s", strings.Join(denied, ", "), grantAdvice)
		}
		return s.mendCopy(ctx, tx)
	})
	return wrap(fmt.Sprintf("open schema %q", s.schema.name), err)
}

func (s *Store) surveyObjects(ctx context.Context, tx pgx.Tx) (missing, denied []string, err error) {
	rows, err := tx.Query(ctx, objectsSQL, s.schema.name, append(objectNames("TABLE"), objectNames("SEQUENCE")...))
	if err != nil {
		return nil, nil, err
	}
	var name string
	var exists, allowed bool
	_, err = pgx.ForEachRow(rows, []any{&name, &exists, &allowed}, func() error {
		if !exists {
			missing = append(missing, name)
		} else if !allowed {
			denied = append(denied, name)
		}
		return nil
	})
	return missing, denied, err
}
