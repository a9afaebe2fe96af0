package msgtype

import (
	"encoding/json"
	"math/rand/v2"
	"reflect"
	"testing"
)

// randomStruct draws from so few names that fields often clash or hide each other.
func randomStruct(r *rand.Rand, depth int) reflect.Type {
	tags := []reflect.StructTag{"", "", "", `json:"A"`, `json:"a"`, `json:"B,omitempty"`, `json:",omitempty"`}
	var fields []reflect.StructField
	for _, i := range r.Perm(4)[:1+r.IntN(3)] {
		field := reflect.StructField{Name: "ABCD"[i : i+1], Type: reflect.TypeFor[int](), Tag: tags[r.IntN(len(tags))]}
		if depth > 0 && r.IntN(2) == 0 {
			field.Type, field.Anonymous = randomStruct(r, depth-1), r.IntN(4) > 0
		}
		fields = append(fields, field)
	}
	return reflect.StructOf(fields)
}

func fill(v reflect.Value, next *int64) {
	if v.Kind() == reflect.Int {
		*next++
		v.SetInt(*next)
		return
	}
	for _, part := range v.Fields() {
		fill(part, next)
	}
}

func TestStructIsRefusedExactlyWhenJSONLosesAField(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	outcomes := map[bool]int{}
	for range 2000 {
		typ := randomStruct(r, 2)
		sent, got := reflect.New(typ), reflect.New(typ)
		fill(sent.Elem(), new(int64))
		payload, err := json.Marshal(sent.Interface())
		whole := err == nil && json.Unmarshal(payload, got.Interface()) == nil && got.Elem().Equal(sent.Elem())

		s, f := examine(typ)
		if f == nil {
			f = inspection{}.value(s, sent.Elem(), 0)
		}
		if whole != (f == nil) {
			t.Fatalf("%v is written as %s; it arrives whole: %v; the refusal: %v", typ, payload, whole, f)
		}
		outcomes[whole]++
	}
	if outcomes[true] < 200 || outcomes[false] < 200 {
		t.Errorf("got the outcomes %v, want many of each", outcomes)
	}
}
