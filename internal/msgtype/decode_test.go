package msgtype

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"testing"
	"time"

	"github.com/google/uuid"
)

type (
	created struct {
		OrderID string `json:"order_id"`
		Total   int    `json:"total,omitempty"`
	}
	sparse struct {
		A, B string `json:",omitempty"`
	}
	renaming struct{ N int }
	mustID   struct{ uuid.UUID }
	// member fills in a default, and reads a name that it used to have.
	member struct{ Name, Role string }
	// demanding reads only a name that none of its fields has, and panics without it.
	demanding struct{ N int }
)

func (r renaming) MarshalJSON() ([]byte, error) { return json.Marshal(map[string]int{"count": r.N}) }

func (r *renaming) UnmarshalJSON(data []byte) error {
	var wire struct{ Count, Legacy int }
	err := json.Unmarshal(data, &wire)
	r.N = wire.Count + wire.Legacy
	return err
}

func (m *member) UnmarshalJSON(data []byte) error {
	wire := struct{ Name, Login, Role string }{Role: "member"}
	err := json.Unmarshal(data, &wire)
	m.Name, m.Role = wire.Name+wire.Login, wire.Role
	return err
}

func (d *demanding) UnmarshalJSON(data []byte) error {
	var wire struct{ Count *int }
	err := json.Unmarshal(data, &wire)
	d.N = *wire.Count
	return err
}

func (m *mustID) UnmarshalText(text []byte) error { panic("bad id " + string(text)) }

func decodeAs(t *testing.T, msg any, payload string) error {
	t.Helper()
	return typeOf(t, msg).Decode([]byte(payload), reflect.New(reflect.TypeOf(msg)).Interface())
}

func TestPayloadOfAnotherTypeIsRefused(t *testing.T) {
	for _, msg := range []any{created{}, &created{}, sparse{}, renaming{}, member{}, &member{}} {
		says(t, msg, decodeAs(t, msg, `{"user":"`+secret+`","`+secret+`":0}`), "none of the type's fields", "MessageType()")
	}
	type (
		empty struct{}
		ids   []string
	)
	for _, msg := range []any{created{}, &created{}, empty{}, ids{}, stamp{}, json.RawMessage{}} {
		says(t, msg, decodeAs(t, msg, "null"), "is null")
		says(t, msg, decodeAs(t, msg, " null\n"), "is null")
	}
}

func TestPayloadOfAnotherVersionDecodes(t *testing.T) {
	type empty struct{}
	for payload, msg := range map[string]any{
		`{}`:                          created{},
		`{ }`:                         &sparse{},
		`{"total":0}`:                 created{},
		`{"added":1,"order_id":""}`:   &created{},
		`{"added":1,"total":2}`:       created{},
		`{ "ORDER_ID": null }`:        created{},
		`{"added":1,"\u0074otal":0}`:  created{},
		`{"added":1}`:                 empty{},
		`{"added":1,"ID":""}`:         cached{},
		`{"added":1,"role":"member"}`: member{},
		`{"login":"a"}`:               &member{},
		`{  }`:                        member{},
		`{"count":1}`:                 demanding{},
		`{"count":0}`:                 renaming{},
		`{"legacy":3}`:                renaming{},
		`"0001-01-01T00:00:00Z"`:      stamp{},
	} {
		if err := decodeAs(t, msg, payload); err != nil {
			t.Errorf("%s into %T: %v", payload, msg, err)
		}
	}
}

func TestDecodeErrorNamesTheFieldAndNotTheValue(t *testing.T) {
	type card struct {
		Number int8 `json:"no"`
		Code   int  `json:",string"`
	}
	for _, c := range []struct {
		msg         any
		value, says string
	}{
		{with[int8]{}, secret, "field F is a JSON number that does not fit the type int8"},
		{with[int]{}, secret + ".5", "field F is a JSON number"},
		{with[int]{}, `"` + secret + `"`, "field F is a JSON string"},
		{with[[]*card]{}, `[{"no":1},{"NO":` + secret + `}]`, "field F[].Number is a JSON number"},
		{with[card]{}, `{"no":1,"Code":"x` + secret + `"}`, "field F.Code is a JSON string"},
		{with[map[string]card]{}, `{"` + secret + `":{"no":true}}`, "field F[].Number is a JSON boolean"},
		{with[map[int8]int]{}, `{"` + secret + `":1}`, "field F has a key that does not fit the type int8"},
		{with[map[netip.Addr]int]{}, `{"` + secret + `":1}`, "field F has a key"},
		{with[time.Time]{}, `"` + secret + `"`, "field F is a JSON string that the UnmarshalJSON method of time.Time refuses"},
		{with[*netip.Addr]{}, `"` + secret + `"`, "UnmarshalText method of netip.Addr"},
		{with[strict]{}, `[` + secret + `]`, "field F is a JSON array that the UnmarshalJSON method of msgtype.strict"},
		{with[defaulted]{}, `{"Region":` + secret + `}`, "field F.Region does not fit the type string"},
		{with[json.Number]{}, `"x` + secret + `"`, "field F is a JSON string"},
		{with[[]byte]{}, `"!` + secret + `"`, "field F is a JSON string"},
		{with[any]{}, secret + "e999", "field F is a JSON number"},
		{with[card]{}, `{"no":` + secret + `,"no":1}`, "field F is a JSON object"},
		{with[int]{}, secret + "x", "it is not valid JSON"},
	} {
		says(t, c.msg, decodeAs(t, c.msg, `{"F":`+c.value+`}`), c.says)
	}
	if err := decodeAs(t, with[strict]{}, `{"F":1}`); !errors.Is(err, errOwn) {
		t.Errorf("got %v, want it to wrap the method's error", err)
	}
}

func TestDecoderPanicDoesNotQuoteTheValue(t *testing.T) {
	defer func() { says(t, mustID{}, fmt.Errorf("%v", recover()), "cannot decode msgtype.mustID") }()
	_ = decodeAs(t, mustID{}, `"`+secret+`"`)
}

func FuzzDecode(f *testing.F) {
	for _, seed := range []string{``, `null`, `{"`, `{"x":1}`, `{"F":{"1":[{"At":"x"}]}}`, `{"F":{"a":[]}}`, `[`} {
		f.Add([]byte(seed))
	}
	type message = with[map[int][]*usual]
	mt, err := Of(reflect.TypeFor[message]())
	if err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, payload []byte) {
		if mt.Decode(payload, new(message)) == nil && json.Unmarshal(payload, new(message)) != nil {
			t.Fatalf("%q was accepted, though it does not decode", payload)
		}
	})
}
