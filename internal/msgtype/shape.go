package msgtype

import (
	"fmt"
	"reflect"
	"slices"
)

// shape is what the examination of a type has found out about one part of it.
type shape struct {
	typ            reflect.Type
	writer, reader way

	// A part that has methods of its own is not looked into, and has none of these.
	layout *layout  // of a struct
	fields []*shape // for each of layout.written
	elem   *shape   // of a pointer, slice, array or map

	// trial is set if the part is written in one way and read in another. It says
	// so, with the cure. Only decoding a value shows whether that value survives.
	trial string
	// doubt is whether the type leaves open that a value here or below arrives whole.
	doubt bool
}

// place is a type together with whether JSON can take the address of its values,
// which it needs to call a method with a pointer receiver.
type place struct {
	typ         reflect.Type
	addressable bool
}

// examiner holds the shapes found so far, which ends the walk of a recursive type.
type examiner map[place]*shape

const (
	skipCure   = `tag it json:"-" if it need not arrive`
	opaqueText = "is a %v, which has no field that JSON would write; export its fields, give it MarshalJSON and UnmarshalJSON methods, or " + skipCure
)

func examine(t reflect.Type) (*shape, *fault) {
	e := examiner{}
	root, f := e.shapeOf(place{t, true})
	if f != nil {
		return nil, f
	}
	inDoubt := func(s *shape) bool { return s != nil && s.doubt }
	for spread := true; spread; {
		spread = false
		for _, s := range e {
			if !s.doubt && (inDoubt(s.elem) || slices.ContainsFunc(s.fields, inDoubt)) {
				s.doubt, spread = true, true
			}
		}
	}
	return root, nil
}

func (e examiner) shapeOf(p place) (s *shape, f *fault) {
	if known := e[p]; known != nil {
		return known, nil
	}
	t := p.typ
	s = &shape{typ: t}
	e[p] = s
	if t.Kind() != reflect.Pointer && t.Kind() != reflect.Interface {
		s.writer, s.reader = writerOf(t), readerOf(t)
		if p.addressable {
			s.writer = writerOf(reflect.PointerTo(t))
		}
		if s.writer != byKind || s.reader != byKind {
			return s, s.examineMethods()
		}
	}

	switch t.Kind() {
	case reflect.Chan, reflect.Func, reflect.UnsafePointer, reflect.Complex64, reflect.Complex128:
		return nil, faultf("is a %v, which cannot be encoded as JSON; use another type, or %s", t, skipCure)
	case reflect.Interface:
		if t.NumMethod() > 0 {
			return nil, faultf("is the interface %v, which JSON cannot decode; use a concrete type, such as a string for an error's text, or %s", t, skipCure)
		}
		s.doubt = true
	case reflect.Pointer:
		if Base(t).Kind() == reflect.Pointer {
			return nil, faultf("is a %v, which cannot be encoded as JSON; use another type, or %s", t, skipCure)
		}
		// Such a pointer is often nil, as User is in most values of url.URL.
		if isOpaque(t.Elem()) {
			s.doubt = true
			break
		}
		s.elem, f = e.shapeOf(place{t.Elem(), true})
	case reflect.Map:
		if f = s.examineKey(); f != nil {
			break
		}
		fallthrough
	case reflect.Slice, reflect.Array:
		s.elem, f = e.shapeOf(place{t.Elem(), t.Kind() == reflect.Slice || t.Kind() == reflect.Array && p.addressable})
		f = f.in(element)
	case reflect.Struct:
		f = e.examineFields(s, p.addressable)
	}
	return s, f
}

// isOpaque reports whether JSON writes every value of t as {}, though it holds data.
func isOpaque(t reflect.Type) bool {
	return t.Kind() == reflect.Struct && writerOf(reflect.PointerTo(t)) == byKind && readerOf(t) == byKind && layoutOf(t).opaque
}

func (e examiner) examineFields(s *shape, addressable bool) *fault {
	s.layout = layoutOf(s.typ)
	if flaw := s.layout.flaw; flaw != nil {
		return faultf("%s", flaw.problem).in(flaw.path)
	}
	if s.layout.opaque {
		return faultf(opaqueText, s.typ)
	}
	s.doubt = len(s.layout.hidden) > 0
	for _, field := range s.layout.written {
		part, f := e.shapeOf(place{field.typ, addressable || field.indirect})
		if f != nil {
			return f.in(field.path)
		}
		s.fields = append(s.fields, part)
	}
	return nil
}

func (s *shape) examineKey() *fault {
	key := s.typ.Key()
	zero := reflect.Zero(key)
	isString := key.Kind() == reflect.String
	// JSON writes a key of a string type as it is, even if it has MarshalText.
	writes := !isString && key.Implements(writers[asText].iface)
	reads := reflect.PointerTo(key).Implements(readers[asText].iface)
	switch {
	case writes && reads:
	case writes, !isString && !zero.CanInt() && !zero.CanUint():
		return faultf("has keys of type %v, which JSON cannot both write and read; use strings, integers, or a type with MarshalText and UnmarshalText", key)
	case reads:
		s.trial = fmt.Sprintf("JSON writes keys of type %v as they are, and reads them with UnmarshalText; use plain strings as keys", key)
		s.doubt = true
	}
	return nil
}

// examineMethods judges a type that writes or reads itself. A pair of methods that
// were written for each other is trusted.
func (s *shape) examineMethods() *fault {
	t, writer, reader := s.typ, writers[s.writer], readers[s.reader]
	var sources [2]string
	for i, m := range []method{writer, reader} {
		from, inherited := m.inheritedBy(t)
		if !inherited {
			continue
		}
		sources[i] = from.Name
		for _, field := range slices.Concat(layoutOf(t).written, layoutOf(t).hidden) {
			if field.index[0] != from.Index[0] {
				return faultf("would be lost, because %v inherits %s from its embedded field %s; give that field a name, "+
					"or give the struct MarshalJSON and UnmarshalJSON methods of its own", t, m.name, from.Name).in(field.path)
			}
		}
		if kind := from.Type.Kind(); m.name == reader.name && (kind == reflect.Pointer || kind == reflect.Interface) {
			return faultf("is nil when JSON calls the %s that %v inherits from it; give the field a name", m.name, t).in(from.Name)
		}
		// What the embedded type would lose, the struct loses too.
		if inner := Base(from.Type); inner.Kind() == reflect.Struct && i == 0 {
			embedded := &shape{typ: inner, writer: s.writer, reader: readerOf(inner)}
			if f := embedded.examineMethods(); f != nil {
				return f.in(from.Name)
			}
			s.trial = embedded.trial
		}
	}

	const both = "give it both MarshalJSON and UnmarshalJSON"
	switch {
	case s.writer == s.reader && sources[0] == sources[1]:
	case s.reader == byKind && (s.writer == asText && t.Kind() != reflect.String || t.Kind() == reflect.Struct && layoutOf(t).opaque):
		return faultf("is a %v, which has %s and cannot be decoded; give it an %s method", t, writer.name, readers[s.writer].name)
	case s.reader == byKind:
		s.trial = fmt.Sprintf("%v has %s and no %s; add that method", t, writer.name, readers[s.writer].name)
	case s.writer == byKind && writerOf(reflect.PointerTo(t)) != byKind:
		s.trial = fmt.Sprintf("JSON cannot call the pointer methods of %v on a map's values; store pointers in the map", t)
	case s.writer == byKind:
		s.trial = fmt.Sprintf("%v has %s and no %s; add that method", t, reader.name, writers[s.reader].name)
	default:
		s.trial = fmt.Sprintf("the %s and the %s of %v are not a pair; %s", writer.name, reader.name, t, both)
	}
	s.doubt = s.trial != ""
	return nil
}
