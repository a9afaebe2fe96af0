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

	"countBacklogsSQL":   "its work is to count all unfinished deliveries, once a minute",
	"firstDeadGroupsSQL": "it goes with deadGroupsSQL",
	"countDeadSQL":       "an operator asks it to count all dead letters",
	"countSchedulesSQL":  "an operator asks it to count all schedules",
	"countWaitingSQL":    "an operator asks it to count a consumer's backlog",
	"tenantsSQL":         "it goes with countWaitingSQL",
	"farRunsSQL":         "it looks through all unfinished deliveries where the next few did not fill an operator's page",
	"farKeySQL":          "it does the same for one key",
	"farDeadKeySQL":      "it does the same for one key's dead letters",
	"retainedSQL":        "it counts up to 100,000 messages, for the progress of a backfill",
	"eraseHoldErrorsSQL": "any hold may have an erased message's error",
	"namedBySQL":         "any note of touched keys may have an erased key",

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
	var files []*ast.File
	constants := map[string]ast.Expr{}
	for _, path := range must(filepath.Glob("../../pgstore/*.go")) {
		if !strings.HasSuffix(path, "_test.go") {
			files = append(files, must(parser.ParseFile(token.NewFileSet(), path, nil, 0)))
			ast.Inspect(files[len(files)-1], func(node ast.Node) bool {
				if spec, ok := node.(*ast.ValueSpec); ok && len(spec.Values) == 1 {
					constants[spec.Names[0].Name] = spec.Values[0]
				}
				return true
			})
		}
	}
	all, parts := statements{}, map[ast.Node]bool{}
	for name, value := range constants {
		if !strings.HasSuffix(name, "SQL") {
			continue
		}
		if sql := textOf(value, constants, parts); strings.Contains(sql, "{schema}.") {
			all[name] = regexp.MustCompile("^" + placeholder.ReplaceAllString(regexp.QuoteMeta(sql), ".+") + "$")
		}
	}
	for _, file := range files {
		ast.Inspect(file, func(node ast.Node) bool {
			if literal, ok := node.(*ast.BasicLit); ok && !parts[node] && strings.Contains(literal.Value, "{schema}.") {
				t.Errorf("this SQL must be part of a constant whose name ends in SQL: %s", literal.Value)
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

// textOf returns the value of a string constant, and adds the literals that it is made of to parts.
func textOf(value ast.Expr, constants map[string]ast.Expr, parts map[ast.Node]bool) string {
	switch value := value.(type) {
	case *ast.BasicLit:
		parts[value] = true
		return must(strconv.Unquote(value.Value))
	case *ast.BinaryExpr:
		return textOf(value.X, constants, parts) + textOf(value.Y, constants, parts)
	case *ast.Ident:
		return textOf(constants[value.Name], constants, parts)
	}
	return ""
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
