package msgtype

import (
	"bytes"
	"encoding/json"
	"reflect"
)

// try encodes and decodes a part that is written in one way and read in another,
// and compares the result with v.
func (s *shape) try(v reflect.Value) *fault {
	if !v.CanInterface() {
		return faultf("is embedded under an unexported name, where JSON cannot call its methods; give the field a name")
	}
	out, err := json.Marshal(asWritten(v))
	if err != nil {
		return nil // Encode has this error too, and reports it.
	}
	got := reflect.New(s.typ)
	if err := unmarshal(out, got.Interface()); err != nil {
		return faultf("does not decode from its own JSON: %s", s.trial).because(err)
	}
	f := compare(v, got.Elem(), 0)
	// A method may also write fields that compare does not look at.
	if f == nil && s.writer != byKind && !sameJSON(v, got.Elem()) {
		f = new(fault)
	}
	if f != nil {
		f.problem = "would not arrive as it was sent: " + s.trial
	}
	return f
}

// compare returns the place where got lacks something that was sent. A decoder is
// free to fill in what was empty.
func compare(sent, got reflect.Value, depth int) *fault {
	// Only a value that refers to itself goes deeper, and all of it has been seen by then.
	if sent.IsZero() || depth > maxDepth {
		return nil
	}
	var same bool
	switch t, kind := sent.Type(), sent.Kind(); {
	case kind == reflect.Pointer || kind == reflect.Interface:
		switch {
		case got.IsNil():
		case sent.Elem().Type() == got.Elem().Type():
			return compare(sent.Elem(), got.Elem(), depth+1)
		default:
			same = inspection{}.untyped(sent, depth) == nil && sameJSON(sent, got)
		}
	case writerOf(reflect.PointerTo(t)) != byKind && readerOf(t) != byKind && sent.CanInterface():
		same = sameJSON(sent, got)
	case kind == reflect.Struct:
		return compareFields(sent, got, depth)
	case kind == reflect.Slice || kind == reflect.Array || kind == reflect.Map:
		if same = sent.Len() == got.Len(); same {
			return compareElements(sent, got, depth)
		}
	default:
		same = sent.Comparable() && sent.Equal(got)
	}
	if same {
		return nil
	}
	return new(fault)
}

func compareFields(sent, got reflect.Value, depth int) *fault {
	l := layoutOf(sent.Type())
	if l.opaque && sent.CanInterface() && !reflect.DeepEqual(sent.Interface(), got.Interface()) {
		return new(fault)
	}
	for _, fields := range [][]field{l.written, l.hidden} {
		for _, field := range fields {
			before, ok := field.of(sent)
			if !ok {
				continue
			}
			after, ok := field.of(got)
			if !ok {
				after = reflect.Zero(field.typ)
			}
			if f := compare(before, after, depth+1); f != nil {
				return f.in(field.path)
			}
		}
	}
	return nil
}

func compareElements(sent, got reflect.Value, depth int) *fault {
	for key, before := range sent.Seq2() {
		var after reflect.Value
		if sent.Kind() != reflect.Map {
			after = got.Index(int(key.Int()))
		} else if after = got.MapIndex(key); !after.IsValid() {
			return new(fault)
		}
		if f := compare(before, after, depth+1); f != nil {
			return f.in(element)
		}
	}
	return nil
}

func sameJSON(a, b reflect.Value) bool {
	first, err1 := json.Marshal(asWritten(addressable(a)))
	second, err2 := json.Marshal(asWritten(addressable(b)))
	return err1 == nil && err2 == nil && bytes.Equal(first, second)
}
