package main

import (
	"regexp"
	"strconv"
	"strings"
)

var mayHoldSecret = regexp.MustCompile(`(?is)://|:.*@|(pass\w*|pwd)\s*=`)

// withoutSecrets hides, in an error's text, any argument that looks like a
// connection string: one that was typed where a command or an id belongs, and
// that no store therefore gets to guard.
func withoutSecrets(text string, args []string) string {
	for _, arg := range args {
		// The flag package repeats a flag's name and its value apart.
		name, value, _ := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		for _, part := range []string{arg, name, value} {
			if mayHoldSecret.MatchString(part) || part == name && strings.Contains(part, ":") && mayHoldSecret.MatchString(arg) {
				text = strings.NewReplacer(strconv.Quote(part), "[hidden]", part, "[hidden]").Replace(text)
			}
		}
	}
	return text
}
