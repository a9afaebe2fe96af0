package cronspec

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// field is one of the five fields of an expression.
type field struct {
	name        string
	first, size int
	takes       string
}

const dayOfWeek = 4

var (
	fields = [...]field{
		{"minute", 0, 60, "0 to 59"},
		{"hour", 0, 24, "0 to 23"},
		{"day of month", 1, 31, "1 to 31, L, L-2, LW or 15W"},
		{"month", 1, 12, "1 to 12, or jan to dec"},
		{"day of week", 0, 7, "0 to 7, sun to sat, fri#2 or friL"},
	}
	longName = regexp.MustCompile(`\b(?:january|february|march|april|june|july|august|sept|september|october|november|december|` +
		`sunday|monday|tues|tuesday|wednesday|thur|thurs|thursday|friday|saturday)\b`)
	lastWeekday = regexp.MustCompile(`^(\d|[a-z]{3})l$`)
)

// translate rewrites five fields into the forms that the parser takes. It finds
// mistakes itself, since the parser's errors name no field and suggest options
// that a user of the bus cannot set.
func translate(typed []string) (string, error) {
	translated := make([]string, len(typed))
	for i, text := range typed {
		items := strings.FieldsFunc(text, func(r rune) bool { return r == ',' })
		if len(items) == 0 {
			return "", unreadable(i, text)
		}
		for j, item := range items {
			var err error
			if items[j], err = translateItem(i, item); err != nil {
				return "", err
			}
		}
		translated[i] = strings.Join(items, ",")
	}
	return strings.Join(translated, " "), nil
}

// translateItem handles one item of the list in field i.
func translateItem(i int, typed string) (string, error) {
	item := longName.ReplaceAllStringFunc(typed, func(name string) string { return name[:3] })
	if i == dayOfWeek {
		item = lastWeekday.ReplaceAllString(item, "$1#l")
	}
	if parses(i, item) {
		return item, nil
	}

	// The parser refuses a step that leaves only the start of its range, as in */24.
	f := fields[i]
	span, digits, _ := strings.Cut(item, "/")
	start, _, _ := strings.Cut(span, "-")
	step, err := strconv.Atoi(digits)
	switch {
	case err != nil || !parses(i, start) || !parses(i, span+"/1"):
		return "", unreadable(i, typed)
	case step < 1:
		return "", fmt.Errorf("the step of %q in the %s field must be at least 1", typed, f.name)
	case step > f.size:
		return "", fmt.Errorf("the step of %q is above %d, where the %s field starts again; for a longer interval use @every, as in @every 90m or @every 48h",
			typed, f.size, f.name)
	case span[0] == '*' || span[0] == '?':
		return strconv.Itoa(f.first), nil
	}
	return start, nil
}

// parses reports whether the parser takes item as field i.
func parses(i int, item string) bool {
	probe := []string{"*", "*", "*", "*", "*"}
	probe[i] = item
	_, err := parser.Parse(strings.Join(probe, " "))
	return err == nil
}

func unreadable(i int, typed string) error {
	return fmt.Errorf("the %s field cannot take %q; it takes %s, as well as *, lists (1,2), ranges (1-5) and steps (*/2)",
		fields[i].name, typed, fields[i].takes)
}
