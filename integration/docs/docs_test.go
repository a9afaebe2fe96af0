// Package docs_test keeps the manual true: its Go is quoted from files that are
// compiled, and its links lead somewhere.
package docs_test

import (
	"io/fs"
	"os"
	"strings"
	"testing"
	"testing/fstest"
)

func TestManual(t *testing.T) {
	repository := os.DirFS("../..")
	pages, err := fs.Glob(repository, "docs/*.md")
	if err != nil || len(pages) == 0 {
		t.Fatalf("found no pages under docs: %v", err)
	}
	others, err := fs.Glob(repository, "*/README.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, name := range append(append(pages, others...), "README.md") {
		t.Run(name, func(t *testing.T) {
			for _, problem := range checkPage(repository, name) {
				t.Error(problem)
			}
		})
	}
}

func TestTheCheck(t *testing.T) {
	const from = "<!-- from: x/x.go -->\n"
	goBlock := func(code string) string { return "```go\n" + code + "\n```\n" }
	for name, c := range map[string]struct{ page, problem string }{
		"a true quote":        {from + goBlock("if a {\n\tb()\n}"), ""},
		"a quote in a list":   {"- item\n\n  " + from + "  ```go\n  b()\n  ```\n", ""},
		"good links":          {"[a](../x) [b](other.md#the-id--its-use) [c](https://example.com/x) ![d](../x/x.go \"t\")\n# Top\n[e](#top)", ""},
		"links in code":       {"`f[T](x)`\n```sh\n[a](nowhere)\n```\n", ""},
		"no source":           {goBlock("b()"), "page.md:1: a go block needs"},
		"another fence":       {"~~~golang\nb()\n~~~\n", "a go block needs"},
		"a missing source":    {"<!-- from: y.go -->\n" + goBlock("b()"), "y.go"},
		"not Go":              {"<!-- from: docs/other.md -->\n" + goBlock("b()"), "not a Go file that is compiled"},
		"an ignored source":   {"<!-- from: x/ignored.go -->\n" + goBlock("package x"), "not a Go file that is compiled"},
		"a changed line":      {from + goBlock("if a {\n\tc()\n}"), `"c()"`},
		"a skipped line":      {from + goBlock("if a {\n}"), "not a run of lines"},
		"part of a line":      {from + goBlock("if a"), "not a run of lines"},
		"an empty block":      {from + "```go\n```\n", "empty"},
		"an open block":       {"```sh\nls\n", "never closed"},
		"a missing file":      {"text\n[a](gone.md)", "page.md:2: the link gone.md"},
		"a missing heading":   {"[a](other.md#gone)", "no such heading"},
		"a wrapped link":      {"[one\ntwo](gone.md)", "gone.md"},
		"a reference":         {"[a]: gone.md", "gone.md"},
		"an image in HTML":    {`<img src="gone.png">`, "gone.png"},
		"out of the checkout": {"[a](../../x)", "../../x"},
	} {
		t.Run(name, func(t *testing.T) {
			got := strings.Join(checkPage(fstest.MapFS{
				"docs/page.md":  {Data: []byte(c.page)},
				"docs/other.md": {Data: []byte("## The `id` & its use\n")},
				"x/x.go":        {Data: []byte("package x\n\nfunc f() {\n\tif a {\n\t\tb()\n\t}\n}\n")},
				"x/ignored.go":  {Data: []byte("//go:build ignore\n\npackage x\n")},
			}, "docs/page.md"), "\n")
			if (got == "") != (c.problem == "") || !strings.Contains(got, c.problem) {
				t.Errorf("got the problems %q, want %q", got, c.problem)
			}
		})
	}
}
