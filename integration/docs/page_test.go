package docs_test

import (
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
)

var (
	fence      = regexp.MustCompile("^(```+|~~~+)\\s*(\\w*)")
	source     = regexp.MustCompile(`^<!-- from: (\S+) -->$`)
	inlineCode = regexp.MustCompile("`[^`]*`")
	link       = regexp.MustCompile(`\]\(([^)\s]+)|^\[[^\]^]+\]:\s+(\S+)|(?:src|srcset|href)="([^"]+)"`)
	heading    = regexp.MustCompile(`^#{1,6}\s+(.*)`)
	notInSlug  = regexp.MustCompile(`[^\pL\pN _-]`)
)

// page is a Markdown file, with every line trimmed.
type page struct {
	prose  []string // by line, and empty within a block
	blocks []block
}

type block struct {
	line     int
	language string
	before   string // the line above it
	code     []string
}

func readLines(fsys fs.FS, name string) ([]string, error) {
	data, err := fs.ReadFile(fsys, name)
	lines := strings.Split(string(data), "\n")
	for i, line := range lines {
		lines[i] = strings.TrimSpace(line)
	}
	return lines, err
}

func readPage(fsys fs.FS, name string) (page, error) {
	lines, err := readLines(fsys, name)
	p := page{prose: make([]string, len(lines))}
	for i := 0; i < len(lines); i++ {
		m := fence.FindStringSubmatch(lines[i])
		if m == nil {
			p.prose[i] = lines[i]
			continue
		}
		length := slices.Index(lines[i+1:], m[1])
		if length < 0 {
			return p, fmt.Errorf("%s:%d: the block is never closed", name, i+1)
		}
		p.blocks = append(p.blocks, block{line: i + 1, language: strings.ToLower(m[2]), before: lines[max(i-1, 0)], code: lines[i+1:][:length]})
		i += length + 1
	}
	return p, err
}

func checkPage(fsys fs.FS, name string) (problems []string) {
	p, err := readPage(fsys, name)
	if err != nil {
		return []string{err.Error()}
	}
	for _, b := range p.blocks {
		if b.language != "go" && b.language != "golang" {
			continue
		}
		if err := checkQuote(fsys, b); err != nil {
			problems = append(problems, fmt.Sprintf("%s:%d: %v", name, b.line, err))
		}
	}
	for i, line := range p.prose {
		for _, m := range link.FindAllStringSubmatch(inlineCode.ReplaceAllString(line, ""), -1) {
			target := m[1] + m[2] + m[3]
			if err := checkLink(fsys, name, target); err != nil {
				problems = append(problems, fmt.Sprintf("%s:%d: the link %s: %v", name, i+1, target, err))
			}
		}
	}
	return problems
}

func checkQuote(fsys fs.FS, b block) error {
	m := source.FindStringSubmatch(b.before)
	if m == nil {
		return errors.New("a go block needs <!-- from: path/to/file.go --> on the line above it")
	}
	name := m[1]
	lines, err := readLines(fsys, name)
	switch {
	case err != nil:
		return err
	case path.Ext(name) != ".go" || strings.Contains(name, "testdata/") || slices.Contains(lines, "//go:build ignore"):
		return fmt.Errorf("%s is not a Go file that is compiled", name)
	case len(b.code) == 0:
		return errors.New("the block is empty")
	}
	longest := 0
	for start := range lines {
		n := 0
		for n < len(b.code) && start+n < len(lines) && lines[start+n] == b.code[n] {
			n++
		}
		longest = max(longest, n)
	}
	if longest < len(b.code) {
		return fmt.Errorf("the block is not a run of lines from %s; it departs at its line %d, %q", name, longest+1, b.code[longest])
	}
	return nil
}

func checkLink(fsys fs.FS, from, target string) error {
	u, err := url.Parse(target)
	if err != nil || u.IsAbs() {
		return err
	}
	name := from
	if u.Path != "" {
		name = path.Join(path.Dir(from), u.Path)
	}
	if _, err := fs.Stat(fsys, name); err != nil || u.Fragment == "" || path.Ext(name) != ".md" {
		return err
	}
	p, err := readPage(fsys, name)
	if err != nil {
		return err
	}
	for _, line := range p.prose {
		if m := heading.FindStringSubmatch(line); m != nil && slug(m[1]) == u.Fragment {
			return nil
		}
	}
	return fmt.Errorf("%s has no such heading", name)
}

// slug is the anchor that GitHub gives a heading.
func slug(title string) string {
	return strings.ReplaceAll(notInSlug.ReplaceAllString(strings.ToLower(title), ""), " ", "-")
}
