package plans_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

// unmeasured names the statements whose cost is not checked, and says why.
var unmeasured = map[string]string{
	"consumersSQL":   "its work is to count all unfinished deliveries, for an operator or a gauge",
	"deadGroupsSQL":  "an operator asks it to count all dead letters",
	"discardRunsSQL": "it looks through all unfinished deliveries when an operator unsubscribes a consumer",
	"runsLeftSQL":    "it goes with discardRunsSQL",

	"createVersionsSQL": "it is part of a migration",
	"defaultVersionSQL": "it is part of a migration",
	"recordVersionSQL":  "it is part of a migration",
	"setAsideIndexSQL":  "it is part of a migration",
	"dropIndexSQL":      "it is part of a migration",
	"restoreVersionSQL": "it mends a copied database, once",
	"advanceBlocksSQL":  "it mends a copied database, once",
}

// statements holds a pattern for each of pgstore's statements that names a table.
type statements map[string]*regexp.Regexp

var placeholder = regexp.MustCompile(`\\\{[a-z_]+\\\}|@[a-z_]+`)

// readStatements finds them in pgstore's source, so that a new one cannot be left out.
func readStatements(t *testing.T) statements {
	t.Helper()
	all := statements{}
	for _, path := range must(filepath.Glob("../../pgstore/*.go")) {
		if strings.HasSuffix(path, "_test.go") {
			continue
		}
		ast.Inspect(must(parser.ParseFile(token.NewFileSet(), path, nil, 0)), func(node ast.Node) bool {
			if spec, ok := node.(*ast.ValueSpec); ok && len(spec.Values) == 1 && strings.HasSuffix(spec.Names[0].Name, "SQL") {
				if sql, ok := namesTable(spec.Values[0]); ok {
					all[spec.Names[0].Name] = regexp.MustCompile("^" + placeholder.ReplaceAllString(regexp.QuoteMeta(sql), ".+") + "$")
					return false
				}
			}
			if sql, ok := namesTable(node); ok {
				t.Errorf("%s: this SQL must be the whole of a constant whose name ends in SQL: %s", path, sql)
			}
			return true
		})
	}
	for name := range unmeasured {
		if all[name] == nil {
			t.Errorf("%s is listed as unmeasured, and pgstore has no such statement", name)
		}
	}
	return all
}

func namesTable(node ast.Node) (sql string, ok bool) {
	literal, ok := node.(*ast.BasicLit)
	if !ok || literal.Kind != token.STRING {
		return "", false
	}
	sql = must(strconv.Unquote(literal.Value))
	return sql, strings.Contains(sql, "{schema}.")
}

// nameOf returns the name of the statement that the server ran as sql, if it is one of these.
func (all statements) nameOf(sql string) string {
	for name, pattern := range all {
		if pattern.MatchString(sql) {
			return name
		}
	}
	return ""
}
