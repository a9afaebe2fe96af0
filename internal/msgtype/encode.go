package msgtype

import (
	"bytes"
	"encoding"
	"encoding/json"
	"math"
	"reflect"
	"unicode/utf8"
)

// maxDepth is how deeply encoding/json lets a payload nest when it decodes.
const maxDepth = 10_000

// Value is a message that is ready to be encoded.
type Value struct {
	t *Type
	v reflect.Value
	// Message is the value or a pointer to it, whichever has all its methods.
	Message any
}

// Value takes a value of the type or a pointer to one, which is not nil.
func (t *Type) Value(msg any) Value {
	v := reflect.ValueOf(msg)
	for v.Kind() == reflect.Pointer {
		v = v.Elem()
	}
	// Going through a pointer makes T and *T encode alike.
	if v.CanAddr() || t.needsPointer {
		v = addressable(v)
		msg = v.Addr().Interface()
	}
	return Value{t, v, msg}
}

// Key returns given, unless that is empty and the message has a MessageKey method.
func (m Value) Key(given string) string {
	if k, ok := m.Message.(keyed); ok && given == "" {
		return k.MessageKey()
	}
	return given
}

// Tenant returns given, unless that is empty and the message has a MessageTenant method.
func (m Value) Tenant(given string) string {
	if t, ok := m.Message.(tenanted); ok && given == "" {
		return t.MessageTenant()
	}
	return given
}

// JSON encodes the message.
func (m Value) JSON() (payload []byte, err error) {
	if m.t.NotJSON != nil {
		return nil, m.t.NotJSON
	}
	payload, err = json.Marshal(m.Message)
	valid := utf8.Valid(payload)
	walk := inspection{everything: err != nil || !valid || hasReplacement(payload)}
	f := walk.value(m.t.shape, m.v, 0)
	switch {
	case f != nil:
	case err != nil:
		f = faultf("cannot be encoded as JSON")
	case !valid:
		f = faultf("writes JSON that is not valid UTF-8")
	case isNull(payload):
		f = faultf("is written as null, which no handler is called with; publish a value, or wrap it in a struct")
	case len(payload) > 2*maxDepth && bytes.Count(payload, []byte("{"))+bytes.Count(payload, []byte("[")) > maxDepth && !json.Valid(payload):
		f = tooDeep()
	default:
		return payload, nil
	}
	if err != nil {
		f.cause = err
	}
	return nil, f
}

// hasReplacement reports whether JSON may have replaced bytes that are not UTF-8.
// Looking for its traces costs much less than looking at every string.
func hasReplacement(payload []byte) bool {
	return bytes.Contains(payload, []byte(`\ufffd`)) || bytes.Contains(payload, []byte("\ufffd"))
}

func addressable(v reflect.Value) reflect.Value {
	if v.CanAddr() {
		return v
	}
	copied := reflect.New(v.Type()).Elem()
	copied.Set(v)
	return copied
}

// asWritten returns v in the form in which JSON looks for its methods.
func asWritten(v reflect.Value) any {
	if v.CanAddr() {
		return v.Addr().Interface()
	}
	return v.Interface()
}

func tooDeep() *fault {
	return faultf("refers to itself, or nests more than %d levels deep; use ids or a flat list in place of the nesting", maxDepth)
}

func notUTF8(what string) *fault {
	return faultf("holds %s that is not valid UTF-8, which JSON would alter; use []byte for raw bytes, or encode them as hex", what)
}

// inspection looks for a part of a value that would not arrive whole.
type inspection struct {
	// everything extends it from the parts in doubt to all parts. It is set when
	// the payload shows that something may be wrong, in order to find the field.
	everything bool
}

func (in inspection) value(s *shape, v reflect.Value, depth int) *fault {
	switch {
	case !s.doubt && !in.everything:
		return nil
	case depth > maxDepth:
		return tooDeep()
	case in.everything && (s.writer != byKind || s.reader != byKind):
		if f := ownOutput(s.writer, v); f != nil {
			return f
		}
	}
	if s.trial != "" {
		if f := s.try(v); f != nil {
			return f
		}
	}
	if s.writer != byKind || s.reader != byKind {
		return nil
	}

	switch v.Kind() {
	case reflect.Interface:
		return in.untyped(v.Elem(), depth)
	case reflect.Pointer:
		if v.IsNil() || s.elem == nil && v.Elem().IsZero() {
			return nil
		}
		if s.elem == nil {
			return faultf(opaqueText, s.typ)
		}
		return in.value(s.elem, v.Elem(), depth)
	case reflect.Struct:
		return in.fields(s, v, depth)
	case reflect.Slice, reflect.Array, reflect.Map:
		return in.elements(v, func(elem reflect.Value) *fault { return in.value(s.elem, elem, depth+1) })
	}
	return plain(v)
}

func (in inspection) fields(s *shape, v reflect.Value, depth int) *fault {
	for i := range s.layout.hidden {
		field := &s.layout.hidden[i]
		if part, ok := field.of(v); ok && !part.IsZero() {
			return faultf("is set, but field %s has taken its JSON name; give one of them another name in a json tag", field.rival).in(field.path)
		}
	}
	for i, shape := range s.fields {
		if !shape.doubt && !in.everything {
			continue
		}
		field := &s.layout.written[i]
		if part, ok := field.of(v); ok {
			if f := in.value(shape, part, depth+1); f != nil {
				return f.in(field.path)
			}
		}
	}
	return nil
}

func (in inspection) elements(v reflect.Value, inspect func(reflect.Value) *fault) *fault {
	if v.Kind() != reflect.Map {
		for i := range v.Len() {
			if f := inspect(v.Index(i)); f != nil {
				return f.in(element)
			}
		}
		return nil
	}
	for entry := v.MapRange(); entry.Next(); {
		if in.everything {
			if f := mapKey(entry.Key()); f != nil {
				return f
			}
		}
		if f := inspect(entry.Value()); f != nil {
			return f.in(element)
		}
	}
	return nil
}

func mapKey(key reflect.Value) *fault {
	var text []byte
	if key.Kind() == reflect.String {
		text = []byte(key.String())
	} else if own, ok := key.Interface().(encoding.TextMarshaler); ok {
		var err error
		if text, err = own.MarshalText(); err != nil {
			return faultf("has a key that the MarshalText method of %v refuses", key.Type())
		}
	}
	if !utf8.Valid(text) {
		return notUTF8("a key")
	}
	return nil
}

// plain inspects a string, a number or a bool.
func plain(v reflect.Value) *fault {
	switch {
	case v.Type() == reflect.TypeFor[json.Number]():
		if _, err := json.Marshal(json.Number(v.String())); err != nil {
			return faultf("is a json.Number that holds no number; use a string")
		}
	case v.Kind() == reflect.String && !utf8.ValidString(v.String()):
		return notUTF8("a string")
	case v.CanFloat() && (math.IsNaN(v.Float()) || math.IsInf(v.Float(), 0)):
		return faultf("is NaN or infinite, which JSON cannot hold; use a nil pointer for a missing number, or a string")
	}
	return nil
}

// ownOutput inspects what a part with methods of its own is written as.
func ownOutput(writer way, v reflect.Value) *fault {
	if !v.CanInterface() {
		return nil
	}
	var out []byte
	var err error
	if writer == asText {
		out, err = asWritten(v).(encoding.TextMarshaler).MarshalText()
	} else {
		out, err = json.Marshal(asWritten(v))
	}
	switch {
	case err != nil && writer == byKind:
		return faultf("is a %v that cannot be encoded as JSON", v.Type())
	case err != nil:
		return faultf("is a %v whose %s method fails or writes invalid JSON for this value; errors.As finds the cause", v.Type(), writers[writer].name)
	case !utf8.Valid(out):
		return faultf("writes its own JSON, as a json.RawMessage does, and that is not valid UTF-8; use []byte for raw bytes")
	case writer != asText && hasReplacement(out) && holdsBadString(v, map[uintptr]bool{}):
		return notUTF8("a string")
	}
	return nil
}

// holdsBadString looks for invalid UTF-8 anywhere in v, since a method may write any of it.
func holdsBadString(v reflect.Value, seen map[uintptr]bool) bool {
	switch v.Kind() {
	case reflect.Pointer, reflect.Map, reflect.Slice:
		if v.IsNil() || seen[v.Pointer()] {
			return false
		}
		seen[v.Pointer()] = true
	}
	switch v.Kind() {
	case reflect.String:
		return !utf8.ValidString(v.String())
	case reflect.Pointer, reflect.Interface:
		return holdsBadString(v.Elem(), seen)
	case reflect.Struct:
		for _, part := range v.Fields() {
			if holdsBadString(part, seen) {
				return true
			}
		}
	case reflect.Slice, reflect.Array, reflect.Map:
		for key, elem := range v.Seq2() {
			if holdsBadString(key, seen) || holdsBadString(elem, seen) {
				return true
			}
		}
	}
	return false
}
