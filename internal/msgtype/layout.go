package msgtype

import (
	"cmp"
	"reflect"
	"slices"
	"strings"
	"sync"
	"unicode"
)

// layout is what encoding/json makes of a struct that it handles field by field.
type layout struct {
	written []field
	hidden  []field // another field has taken the JSON name
	opaque  bool    // it holds data, and all of that is in unexported fields
	flaw    *flaw   // the first field that can never arrive
}

// field is a field of a struct, or of a struct that is embedded in it.
type field struct {
	name     string // in JSON
	path     string // in Go, such as "Base.ID"
	index    []int
	typ      reflect.Type
	tagged   bool
	indirect bool   // it is reached through an embedded pointer
	rival    string // the path of the field that hides it
}

type flaw struct{ path, problem string }

// of returns the field's value in v, unless it lies behind a nil embedded pointer.
func (f *field) of(v reflect.Value) (reflect.Value, bool) {
	part, err := v.FieldByIndexErr(f.index)
	return part, err == nil
}

var layouts sync.Map // reflect.Type → *layout

func layoutOf(t reflect.Type) *layout {
	if known, ok := layouts.Load(t); ok {
		return known.(*layout)
	}
	l := new(layout)
	all := l.collect(t, field{}, nil)
	l.opaque = l.opaque && len(all) == 0

	// Of the fields with one name, the least deeply embedded wins, and then a tagged one.
	rank := func(f field) int {
		if f.tagged {
			return 2 * len(f.index)
		}
		return 2*len(f.index) + 1
	}
	slices.SortStableFunc(all, func(a, b field) int { return cmp.Compare(rank(a), rank(b)) })
	winners := map[string]field{}
	for _, f := range all {
		switch winner, taken := winners[f.name]; {
		case !taken:
			winners[f.name] = f
			l.written = append(l.written, f)
		case rank(f) == rank(winner):
			l.refuse(f.path, "has the same JSON name as field "+winner.path+", so JSON writes neither; give one of them another name in a json tag")
		default:
			f.rival = winner.path
			l.hidden = append(l.hidden, f)
		}
	}
	layouts.Store(t, l)
	return l
}

func (l *layout) refuse(path, problem string) {
	if l.flaw == nil {
		l.flaw = &flaw{path, problem}
	}
}

// collect lists the fields that JSON sees in t, which is the embedded field parent
// of the last struct in outer.
func (l *layout) collect(t reflect.Type, parent field, outer []reflect.Type) (all []field) {
	outer = append(slices.Clip(outer), t)
	for sf := range t.Fields() {
		tag, hasTag := sf.Tag.Lookup("json")
		if tag == "-" || sf.Name == "_" {
			continue
		}
		name := tagName(tag)
		f := field{
			name: cmp.Or(name, sf.Name), tagged: name != "", typ: sf.Type, indirect: parent.indirect,
			path:  strings.TrimPrefix(parent.path+"."+sf.Name, "."),
			index: slices.Concat(parent.index, sf.Index),
		}
		inner, pointer := Base(sf.Type), sf.Type.Kind() == reflect.Pointer
		switch {
		case sf.Anonymous && inner.Kind() == reflect.Struct:
			found := []field{f}
			if !f.tagged {
				f.indirect = f.indirect || pointer
				found = l.flatten(sf, f, outer)
			}
			if pointer && !sf.IsExported() && len(found) > 0 {
				l.refuse(f.path, "is an embedded pointer to an unexported struct, which JSON cannot fill; embed the struct itself, or export its type")
			}
			all = append(all, found...)
		case sf.IsExported(), sf.Anonymous && sf.Type == reflect.TypeFor[error]():
			if !sf.IsExported() {
				l.refuse(f.path, "is an embedded error, which JSON leaves out; use a string field for the error's text")
			}
			all = append(all, f)
		case hasTag:
			l.refuse(f.path, "has a json tag but is unexported, so JSON leaves it out; export it, or remove the tag")
		case holdsData(sf.Type) && holdsData(t):
			l.opaque = true
		}
	}
	return all
}

// flatten lists the fields that an embedded struct adds to the struct around it.
func (l *layout) flatten(sf reflect.StructField, f field, outer []reflect.Type) []field {
	inner := Base(sf.Type)
	if slices.Contains(outer, inner) {
		l.refuse(f.path, "embeds the struct that it is in, so JSON leaves it out; give the field a name")
		return nil
	}
	var own layout
	found := own.collect(inner, f, outer)
	l.flaw, l.opaque = cmp.Or(l.flaw, own.flaw), l.opaque || own.opaque
	if sf.IsExported() && own.opaque && len(found) == 0 {
		l.refuse(f.path, "is an embedded "+inner.String()+", which has no field that JSON would write; "+
			`give the field a name, or tag it json:"-" if it need not arrive`)
	}
	return found
}

// holdsData is false for markers and locks, which a message can do without.
func holdsData(t reflect.Type) bool {
	return t.Size() > 0 && (t.PkgPath() != "sync" || t.Name() == "Map")
}

// tagName returns the name that a json tag gives, or "" if JSON would not use it.
func tagName(tag string) string {
	name, _, _ := strings.Cut(tag, ",")
	unusable := func(r rune) bool {
		if r <= unicode.MaxASCII {
			return !unicode.IsPrint(r) || strings.ContainsRune("\"'`\\", r)
		}
		return !unicode.IsLetter(r) && !unicode.IsDigit(r)
	}
	if strings.ContainsFunc(name, unusable) {
		return ""
	}
	return name
}

// find returns the index of the written field that JSON decodes a member into, or -1.
func (l *layout) find(name string) int {
	if i := slices.IndexFunc(l.written, func(f field) bool { return f.name == name }); i >= 0 {
		return i
	}
	return slices.IndexFunc(l.written, func(f field) bool { return strings.EqualFold(f.name, name) })
}
