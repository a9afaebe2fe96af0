package msgtype

import (
	"fmt"
	"slices"
	"strings"
)

// maxPath is how many steps of a field's path an error shows.
const maxPath = 16

// element is the step into a slice, an array or a map. It leaves out which
// element, since a map's keys are part of the payload.
const element = "[]"

// fault is what is wrong with a part of a message, and where that part is.
type fault struct {
	path    []string // innermost step first
	problem string   // continues a sentence whose subject is the part
	cause   error    // may quote the payload, and so is not in the text
}

func faultf(format string, args ...any) *fault { return &fault{problem: fmt.Sprintf(format, args...)} }

func (f *fault) because(cause error) *fault {
	f.cause = cause
	return f
}

// in notes the field or element in which the fault was found. A nil fault stays nil.
func (f *fault) in(step string) *fault {
	if f != nil {
		f.path = append(f.path, step)
	}
	return f
}

func (f *fault) Error() string {
	if len(f.path) == 0 {
		return "it " + f.problem
	}
	steps := slices.Clone(f.path)
	slices.Reverse(steps)
	if len(steps) > maxPath {
		steps = append(steps[:maxPath], "..")
	}
	return "field " + strings.ReplaceAll(strings.Join(steps, "."), "."+element, element) + " " + f.problem
}

func (f *fault) Unwrap() error { return f.cause }
