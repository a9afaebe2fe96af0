package msgtype

import (
	"bytes"
	"encoding/json"
	"math/big"
	"reflect"
	"strconv"
)

// maxExact is the size up to which a float64 holds every integer.
const maxExact = 1 << 53

// untyped inspects what an any holds. The handler gets that as a bool, a string, a
// float64, a []any or a map[string]any, and so it must fit into those.
func (in inspection) untyped(v reflect.Value, depth int) *fault {
	if depth > maxDepth {
		return tooDeep()
	}
	switch v.Kind() {
	case reflect.Invalid:
		return nil
	case reflect.Interface:
		return in.untyped(v.Elem(), depth)
	case reflect.Pointer:
		return in.untyped(v.Elem(), depth+1)
	}
	t := v.Type()
	if t.PkgPath() != "" || t.Kind() == reflect.Struct {
		if v.CanAddr() {
			t = reflect.PointerTo(t)
		}
		if writer := writerOf(t); writer != byKind && !inheritsOverFields(writer, v.Type()) || v.Type() == reflect.TypeFor[json.Number]() {
			return in.selfWritten(writer, v)
		}
	}

	const cure = "give the field a concrete type, or use json.RawMessage"
	switch v.Kind() {
	case reflect.Struct:
		if v.Type().Size() > 0 {
			return faultf("is an any that holds a %v, which would not arrive as one; %s", v.Type(), cure)
		}
	case reflect.Chan, reflect.Func, reflect.UnsafePointer, reflect.Complex64, reflect.Complex128:
		return faultf("is an any that holds a %v, which cannot be encoded as JSON; use another type", v.Type())
	case reflect.Slice, reflect.Array, reflect.Map:
		if elem := v.Type().Elem(); v.Kind() == reflect.Slice && v.Len() > 0 && elem.Kind() == reflect.Uint8 && writerOf(reflect.PointerTo(elem)) == byKind {
			return faultf("is an any that holds a %v, which would arrive as base64 text; give the field that type, or use a string", v.Type())
		}
		return in.elements(v, func(elem reflect.Value) *fault { return in.untyped(elem, depth+1) })
	}
	if v.CanInt() && (v.Int() > maxExact || v.Int() < -maxExact) || v.CanUint() && v.Uint() > maxExact {
		return rounded()
	}
	if in.everything {
		return plain(v)
	}
	return nil
}

func rounded() *fault {
	return faultf("is an any that holds a number with more digits than the float64 that it would arrive as; give the field a concrete type, or use a string")
}

// selfWritten inspects a value in an any that chooses its own JSON.
func (in inspection) selfWritten(writer way, v reflect.Value) *fault {
	if in.everything && writer != byKind {
		if f := ownOutput(writer, v); f != nil {
			return f
		}
	}
	if writer == asText {
		return nil
	}
	out, err := json.Marshal(asWritten(v))
	if err != nil {
		return plain(v)
	}
	if out[0] == '"' {
		return nil
	}
	tokens := json.NewDecoder(bytes.NewReader(out))
	tokens.UseNumber()
	for token, err := tokens.Token(); err == nil; token, err = tokens.Token() {
		if number, ok := token.(json.Number); ok && !fitsFloat(number) {
			return rounded()
		}
	}
	return nil
}

// fitsFloat reports whether a number is still the same when a float64 of it is printed.
func fitsFloat(number json.Number) bool {
	f, err := number.Float64()
	if err != nil {
		return false
	}
	sent, ok := new(big.Rat).SetString(number.String())
	got, _ := new(big.Rat).SetString(strconv.FormatFloat(f, 'g', -1, 64))
	return ok && sent.Cmp(got) == 0
}

// inheritsOverFields reports whether t is a struct that is written by the method of
// an embedded field, and has other fields as well.
func inheritsOverFields(writer way, t reflect.Type) bool {
	if t.Kind() != reflect.Struct || t.NumField() < 2 || len(layoutOf(t).written) == 0 {
		return false
	}
	_, inherited := writers[writer].inheritedBy(t)
	return inherited
}
