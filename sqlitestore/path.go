package sqlitestore

import (
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

var (
	// connectionString matches what a database driver takes and nobody names a file.
	connectionString = regexp.MustCompile(`(?is)` + strings.Join([]string{
		`^\s*(postgres|postgresql|mysql|sqlserver|sqlite3?|jdbc|file):`,
		`:.*@`, // user:password@host
		`(^|[\s;&"'/\\])(host|hostaddr|port|server|service|dbname|database|data source|user|user id|username|uid|ssl\w+)\s*=`,
		`(password|passwd|pwd)\s*=`,
	}, "|"))

	// driverOptions matches the end of shop.db?_busy_timeout=5000.
	driverOptions = regexp.MustCompile(`\?\w+=`)
)

// location is where a database is, or is to be made.
type location struct {
	path   string // absolute
	exists bool
	// secret is set when the path may hold a password, and so must not be printed.
	secret bool
	typed  string
}

// notAPath is the reason why a text was refused. It matches [fs.ErrInvalid].
type notAPath string

func (e notAPath) Error() string      { return string(e) }
func (notAPath) Is(target error) bool { return target == fs.ErrInvalid }

// locate refuses a text that is not meant as a path. It goes by the part that does
// not exist yet, so a file or a folder may have any name once it is there.
func locate(text string) (location, error) {
	switch {
	case strings.TrimSpace(text) == "":
		return location{}, notAPath("the path is empty")
	case text == ":memory:":
		return location{}, notAPath("the store needs a file; memstore keeps messages in memory")
	case strings.HasPrefix(text, "file:") || strings.Contains(text, "://"):
		return location{}, notAPath("give a file's path, not a URI")
	}
	// Later connections must find the same file after a change of directory.
	path, err := filepath.Abs(text)
	if err != nil {
		return location{}, err
	}
	_, err = os.Stat(path)
	l := location{path: path, typed: text, exists: err == nil}
	whole := text[len(filepath.VolumeName(text)):]
	missing := whole
	if _, err := os.Stat(filepath.Dir(path)); err == nil {
		missing = filepath.Base(path)
	}
	l.secret = connectionString.MatchString(whole) || driverOptions.MatchString(whole) || !l.exists && strings.ContainsAny(missing, ":=@")
	switch {
	case l.exists:
	case connectionString.MatchString(missing):
		return l, notAPath("give a file's path, not a connection string (which is not repeated here, in case it holds a password)")
	case driverOptions.MatchString(missing):
		return l, notAPath("give a file's path without the ? and the options after it; the store chooses its own settings")
	case !errors.Is(err, fs.ErrNotExist):
		return l, l.explain(err)
	}
	return l, nil
}

// uri is what SQLite opens. With mode=rw, a file that was removed is an error and not
// a new database.
func (l location) uri() string {
	files := strings.ReplaceAll(url.QueryEscape(registerFiles(filepath.Dir(l.path))), "+", "%20")
	return "file:" + (&url.URL{Path: filepath.ToSlash(l.path)}).EscapedPath() + "?mode=rw&vfs=" + files
}

// String names the file for an error or the log.
func (l location) String() string {
	if l.secret {
		return "a file whose path may hold a password"
	}
	return strconv.Quote(l.typed)
}

// explain names the file in an error, or takes a secret path out of it.
func (l location) explain(err error) error {
	if l.secret {
		err = hiddenPath{err, l.path}
	}
	return fmt.Errorf("%v: %w", l, err)
}

type hiddenPath struct {
	error
	path string
}

func (h hiddenPath) Unwrap() error { return h.error }

func (h hiddenPath) Error() string {
	// An error may name the file, or any folder above it.
	var pairs []string
	for path := h.path; path != filepath.Dir(path); path = filepath.Dir(path) {
		pairs = append(pairs, path, "<path>")
	}
	return strings.NewReplacer(pairs...).Replace(h.error.Error())
}
