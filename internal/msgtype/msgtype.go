// Package msgtype decides which Go types can be messages, names them, and turns
// their values into JSON and back.
//
// Package encoding/json drops or changes some data without an error. This package
// refuses such a message, so that whatever is published arrives whole. A type is
// examined once, and a value only in those parts where its type leaves doubt.
//
// The errors name fields and types, and never quote a value. The functions call
// the message's own methods, and the caller must guard against a panic in those.
package msgtype

import (
	"cmp"
	"fmt"
	"reflect"
	"strings"
	"sync"

	"github.com/msgflux-go/msgflux/internal/text"
)

// maxIndirections stops at a pointer type that points to itself.
const maxIndirections = 8

// Type is a Go type that can be a message. It is safe for concurrent use.
type Type struct {
	// Name is what the type is stored under.
	Name string
	Go   reflect.Type
	// NotJSON says why JSON would not deliver the type whole, or is nil.
	NotJSON error

	shape        *shape
	needsPointer bool
	members      map[string]bool // the JSON names of a struct's fields
	defaults     func() any      // readDefaults, called at most once
}

type (
	keyed    interface{ MessageKey() string }
	tenanted interface{ MessageTenant() string }
	named    interface{ MessageType() string }
)

// Base strips pointers from t, since T and *T are one message type.
func Base(t reflect.Type) reflect.Type {
	for i := 0; t.Kind() == reflect.Pointer && i < maxIndirections; i++ {
		t = t.Elem()
	}
	return t
}

// Of examines t, and returns why it cannot be a message type if that is so.
func Of(t reflect.Type) (*Type, error) {
	mt, err := Examine(t)
	if err == nil && mt.NotJSON != nil {
		return nil, mt.NotJSON
	}
	return mt, err
}

// Examine is [Of] where a codec may write the type, so that it need not suit JSON.
func Examine(t reflect.Type) (*Type, error) {
	t = Base(t)
	if t.Kind() == reflect.Interface {
		return nil, fmt.Errorf("%v is an interface; use the concrete type of the message", t)
	}
	name, err := nameOf(t)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(messageKey.checkUsed(t), messageTenant.checkUsed(t)); err != nil {
		return nil, err
	}
	mt := &Type{Name: name, Go: t, needsPointer: needsPointer(t), members: map[string]bool{}}
	s, f := examine(t)
	if f != nil {
		mt.NotJSON = f
		return mt, nil
	}
	mt.shape = s
	mt.defaults = sync.OnceValue(mt.readDefaults)
	if t.Kind() == reflect.Struct {
		for _, field := range layoutOf(t).written {
			mt.members[field.name] = true
		}
		if t.NumField() > 0 && len(mt.members) == 0 && s.writer == byKind {
			mt.NotJSON = fmt.Errorf("%v has no field that JSON would write; export its fields", t)
		}
	}
	return mt, nil
}

func nameOf(t reflect.Type) (string, error) {
	name := t.String()
	if own, ok := reflect.New(t).Interface().(named); ok {
		if from, inherited := messageType.inheritedBy(t); inherited {
			return "", fmt.Errorf("it inherits MessageType from its embedded field %s, and would be taken for that message; "+
				"give it a MessageType() string method of its own", from.Name)
		}
		name = own.MessageType()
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

// checkUsed refuses a type that looks as if it had a key or a tenant, and would be published without one.
func (m method) checkUsed(t reflect.Type) error {
	p := reflect.PointerTo(t)
	if p.Implements(m.iface) {
		return nil
	}
	if _, ok := m.find(p); ok {
		return fmt.Errorf("its %s method would be ignored; declare it as %[1]s() string, or rename it", m.name)
	}
	if t.Kind() == reflect.Struct && m.embeddedIn(t) {
		return fmt.Errorf("it embeds a %s method and does not inherit it, as when two embedded fields have one; give it a %[1]s() string method of its own", m.name)
	}
	return nil
}

// needsPointer reports whether a value of type t must be addressable to behave as
// a pointer to it does, because it or a field has a method with a pointer receiver.
func needsPointer(t reflect.Type) bool {
	p := reflect.PointerTo(t)
	if p.NumMethod() > t.NumMethod() && (writerOf(p) != byKind || p.Implements(messageKey.iface) || p.Implements(messageTenant.iface)) {
		return true
	}
	switch t.Kind() {
	case reflect.Array:
		return needsPointer(t.Elem())
	case reflect.Struct:
		for field := range t.Fields() {
			if needsPointer(field.Type) {
				return true
			}
		}
	}
	return false
}

// Key returns what the MessageKey method of *msg returns, or "" if it has none.
func Key(msg any) string {
	v := reflect.ValueOf(msg)
	for v.Elem().Kind() == reflect.Pointer {
		v = v.Elem()
	}
	if k, ok := v.Interface().(keyed); ok {
		return k.MessageKey()
	}
	return ""
}

// Allocate returns a pointer to the message in *msg, which is a zero value of its type or a nil
// pointer to one.
func Allocate(msg any) any {
	v := reflect.ValueOf(msg)
	for v.Elem().Kind() == reflect.Pointer {
		v.Elem().Set(reflect.New(v.Elem().Type().Elem()))
		v = v.Elem()
	}
	return v.Interface()
}
