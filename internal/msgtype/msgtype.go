// Package msgtype decides which Go types can be messages, and names them.
package msgtype

import (
	"encoding"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"

	"github.com/msgflux-go/msgflux/internal/text"
)

// maxIndirections stops at a pointer type that points to itself.
const maxIndirections = 8

// Base strips pointers from t, since T and *T are one message type.
func Base(t reflect.Type) reflect.Type {
	for i := 0; t.Kind() == reflect.Pointer && i < maxIndirections; i++ {
		t = t.Elem()
	}
	return t
}

// Name returns the stored name of the message type t, or why t cannot be one.
// It calls the type's MessageType method, and does not guard against a panic.
func Name(t reflect.Type) (string, error) {
	t = Base(t)
	switch t.Kind() {
	case reflect.Interface:
		return "", fmt.Errorf("%v is an interface; use the concrete type of the message", t)
	case reflect.Chan, reflect.Func, reflect.Pointer, reflect.UnsafePointer, reflect.Complex64, reflect.Complex128:
		if !marshalsItself(t) {
			return "", fmt.Errorf("%v cannot be encoded as JSON", t)
		}
	case reflect.Struct:
		if t.NumField() > 0 && !marshalsItself(t) && !writesAField(t, map[reflect.Type]bool{}) {
			return "", fmt.Errorf("%v has no field that JSON would write; export its fields", t)
		}
	}

	name := t.String()
	if named, ok := reflect.New(t).Interface().(interface{ MessageType() string }); ok {
		name = named.MessageType()
	} else if t.Name() == "" {
		return "", fmt.Errorf("%v is an anonymous type; declare a named type for the message", t)
	} else if strings.Contains(t.Name(), "[") {
		return "", fmt.Errorf("%v is a generic type; give it a MessageType() string method", t)
	}
	if err := text.CheckName(name); err != nil {
		return "", fmt.Errorf("the message type name of %v %w", t, err)
	}
	return name, nil
}

// NeedsPointer reports whether a value of type t must be addressable to behave as
// a pointer to it does, because it or a field has a method with a pointer receiver.
func NeedsPointer(t reflect.Type) bool {
	if reflect.PointerTo(t).NumMethod() > t.NumMethod() && (marshalsItself(t) || reflect.PointerTo(t).Implements(reflect.TypeFor[Keyed]())) {
		return true
	}
	switch t.Kind() {
	case reflect.Array:
		return NeedsPointer(t.Elem())
	case reflect.Struct:
		for field := range t.Fields() {
			if NeedsPointer(field.Type) {
				return true
			}
		}
	}
	return false
}

// Keyed is a message that names its own key.
type Keyed interface{ MessageKey() string }

func marshalsItself(t reflect.Type) bool {
	p := reflect.PointerTo(t)
	return p.Implements(reflect.TypeFor[json.Marshaler]()) || p.Implements(reflect.TypeFor[encoding.TextMarshaler]())
}

func writesAField(t reflect.Type, seen map[reflect.Type]bool) bool {
	if seen[t] {
		return false
	}
	seen[t] = true
	for field := range t.Fields() {
		tag := field.Tag.Get("json")
		inner := Base(field.Type)
		embedded := field.Anonymous && inner.Kind() == reflect.Struct
		switch {
		case tag == "-":
		case embedded && (tag == "" || tag[0] == ','):
			if writesAField(inner, seen) {
				return true
			}
		case embedded || field.IsExported():
			return true
		}
	}
	return false
}
