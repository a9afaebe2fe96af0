package msgtype

import (
	"reflect"
	"strings"
	"testing"
)

// secret stands for a value that no error may quote.
const secret = "4111111111111111"

// with is a message with one field of any type.
type with[T any] struct{ F T }

func (with[T]) MessageType() string { return "with" }

func in[T any](v T) with[T] { return with[T]{v} }

func says(t *testing.T, msg any, err error, parts ...string) {
	t.Helper()
	if err == nil {
		t.Errorf("%T: got no error, want one that says %q", msg, parts)
		return
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("%T: got %q, want it to say %q", msg, err, part)
		}
	}
	if strings.Contains(err.Error(), secret[:4]) {
		t.Errorf("%T: %q quotes the payload", msg, err)
	}
}

func typeOf(t *testing.T, msg any) *Type {
	t.Helper()
	mt, err := Of(reflect.TypeOf(msg))
	if err != nil {
		t.Fatalf("%T: %v", msg, err)
	}
	return mt
}
