package msgtype

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"runtime"
	"slices"
	"strings"

	"github.com/msgflux-go/msgflux/internal/usercode"
)

// Decode fills *msg, which is a zero value of the type or a nil pointer to it. It
// refuses a payload that would leave the message empty, or with only its
// defaults, because it is not one of this type.
func (t *Type) Decode(payload []byte, msg any) error {
	if isNull(payload) {
		return faultf("is null, which is no message; publish a value")
	}
	if err := unmarshal(payload, msg); err != nil {
		if !json.Valid(payload) {
			return faultf("is not valid JSON").because(err)
		}
		if t.shape == nil {
			return faultf("is JSON, which does not suit the type").because(err)
		}
		return t.shape.blame(payload, 0).because(err)
	}
	if t.isForeign(payload, msg) {
		return faultf("has none of the type's fields, so it is probably another type that is also named %q; "+
			"give one of the two a MessageType() string method with another name", t.Name)
	}
	return nil
}

func isNull(payload []byte) bool { return string(bytes.TrimSpace(payload)) == "null" }

// unmarshal is json.Unmarshal, but keeps the text of a panic to itself, since
// functions such as MustParse put their input there. The stack still shows its origin.
func unmarshal(data []byte, into any) error {
	defer func() {
		switch v := recover().(type) {
		case nil:
		case runtime.Error:
			panic(v)
		default:
			panic(fmt.Sprintf("cannot decode %v, because one of its methods panics", Base(reflect.TypeOf(into))))
		}
	}()
	return json.Unmarshal(data, into)
}

// isForeign reports whether the payload has members and the type has fields, and
// they have no name in common. An empty object is what omitempty makes of a zero value.
func (t *Type) isForeign(payload []byte, msg any) bool {
	if len(t.members) == 0 {
		return false
	}
	// Nearly every payload is cleared by its first name, or by having set a field.
	if rest, ok := bytes.CutPrefix(payload, []byte(`{"`)); ok {
		if end := bytes.IndexByte(rest, '"'); end >= 0 && t.members[string(rest[:end])] {
			return false
		}
	}
	v := reflect.ValueOf(msg)
	for v.Kind() == reflect.Pointer {
		v = v.Elem()
	}
	if !v.IsZero() && (t.shape.reader == byKind || !reflect.DeepEqual(v.Interface(), t.defaults())) {
		return false
	}
	sent, known := memberNames(payload), slices.Collect(maps.Keys(t.members))
	if t.shape.writer != byKind {
		// A type that writes itself may use names that its fields do not have.
		own, _ := json.Marshal(msg)
		known = append(known, memberNames(own)...)
	}
	return len(sent) > 0 && !slices.ContainsFunc(sent, func(name string) bool {
		return slices.ContainsFunc(known, func(field string) bool { return strings.EqualFold(name, field) })
	})
}

// readDefaults returns what the type's own method makes of an empty object, or nil
// if it refuses one. A payload that decodes to just that has set no field.
func (t *Type) readDefaults() any {
	v := reflect.New(t.shape.typ)
	if usercode.Protect(func() error { return json.Unmarshal([]byte("{}"), v.Interface()) }) != nil {
		return nil
	}
	return v.Elem().Interface()
}

// members returns the members of a JSON object, and none for any other value.
func members(data []byte) (found map[string]json.RawMessage) {
	_ = json.Unmarshal(data, &found)
	return found
}

func memberNames(data []byte) []string { return slices.Sorted(maps.Keys(members(data))) }

// blame finds the innermost part of data that does not decode, by decoding the parts
// one by one. The decoder's own error may quote the value, and often names no field.
func (s *shape) blame(data []byte, depth int) *fault {
	fails := func(t reflect.Type, data []byte) bool { return unmarshal(data, reflect.New(t).Interface()) != nil }
	switch kind := s.typ.Kind(); {
	case depth >= maxPath:
	case s.reader != byKind:
		return s.blameMethod(data)
	case s.layout != nil:
		found := members(data)
		for _, name := range slices.Sorted(maps.Keys(found)) {
			// The member is decoded within its struct, where its tag's options apply.
			alone, _ := json.Marshal(map[string]json.RawMessage{name: found[name]})
			if i := s.layout.find(name); i >= 0 && fails(s.typ, alone) {
				return s.fields[i].blame(found[name], depth+1).in(s.layout.written[i].path)
			}
		}
	case s.elem == nil:
	case kind == reflect.Pointer:
		return s.elem.blame(data, depth)
	default:
		var elems []json.RawMessage
		if kind == reflect.Map {
			elems = slices.Collect(maps.Values(members(data)))
		} else {
			_ = json.Unmarshal(data, &elems)
		}
		for _, elem := range elems {
			if fails(s.elem.typ, elem) {
				return s.elem.blame(elem, depth+1).in(element)
			}
		}
		if kind == reflect.Map && len(elems) > 0 {
			return faultf("has a key that does not fit the type %v; %s", s.typ.Key(), decodeCure)
		}
	}
	return faultf("is a JSON %s that does not fit the type %v; %s", kindOf(data), s.typ, decodeCure)
}

const decodeCure = "make the publisher's and the consumer's types agree"

// blameMethod names the type whose method refused data, and the field if the method
// passed on JSON's own error about one.
func (s *shape) blameMethod(data []byte) *fault {
	err := unmarshal(data, reflect.New(s.typ).Interface())
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && s.typ.Kind() == reflect.Struct {
		for name := range strings.SplitSeq(mismatch.Field, ".") {
			if l := layoutOf(s.typ); l.find(name) >= 0 {
				field := l.written[l.find(name)]
				return faultf("does not fit the type %v; %s", field.typ, decodeCure).in(field.path)
			}
		}
	}
	return faultf("is a JSON %s that the %s method of %v refuses; %s", kindOf(data), readers[s.reader].name, s.typ, decodeCure)
}

func kindOf(data []byte) string {
	switch bytes.TrimSpace(data)[0] {
	case '{':
		return "object"
	case '[':
		return "array"
	case '"':
		return "string"
	case 't', 'f':
		return "boolean"
	case 'n':
		return "null"
	}
	return "number"
}
