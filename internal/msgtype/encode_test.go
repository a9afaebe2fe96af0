package msgtype

import (
	"database/sql"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/big"
	"net"
	"net/netip"
	"net/url"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"
)

type (
	Money    struct{ cents int }
	Meta     struct{ ID string }
	Audit    struct{ ID string }
	base     struct{ ID string }
	ownTime  time.Time
	loop     *loop
	stamp    struct{ time.Time }
	lossyBox struct{ stamped }

	stamped struct {
		time.Time
		Order string
	}
	addressed struct {
		netip.Addr
		Order string
	}
	clashing struct {
		Meta
		Audit
	}
	shadowing struct {
		Meta
		ID string
	}
	node struct {
		Next *node
		Note any
	}
	Chain struct {
		*Chain
		N int
	}
	cached struct {
		sync.Mutex
		base
		Lock  sync.RWMutex
		Done  chan int `json:"-"`
		cache map[string]int
	}

	// Types with one method of a pair.
	status   int    // written as text
	level    int    // read from text
	password string // written as stars
	folded   string // read in lower case
	total    struct{ A, B int }
	priced   struct {
		Currency string
		cents    int
	}
	defaulted struct{ Name, Region string }
	strict    struct{ N int }
	timeout   struct{ time.Duration }
	date      struct{ time.Time }
	drawing   struct{ Shape fmt.Stringer }

	// Types with both.
	digest   string
	failing  struct{ N int }
	verbatim struct{ text string }
	receipt  struct {
		time.Time
		Order string
	}
)

func (status) MarshalText() ([]byte, error)   { return []byte("open"), nil }
func (*level) UnmarshalText([]byte) error     { return nil }
func (password) MarshalJSON() ([]byte, error) { return []byte(`"***"`), nil }
func (d date) MarshalJSON() ([]byte, error)   { return json.Marshal(d.Format(time.DateOnly)) }

func (f *folded) UnmarshalText(text []byte) error {
	*f = folded(strings.ToLower(string(text)))
	return nil
}

func (t total) MarshalJSON() ([]byte, error) {
	return json.Marshal(map[string]int{"A": t.A, "B": t.B, "Sum": t.A + t.B})
}

func (p priced) MarshalJSON() ([]byte, error) {
	return json.Marshal(map[string]any{"Currency": p.Currency, "Cents": p.cents})
}

func (d *defaulted) UnmarshalJSON(data []byte) error {
	type plain defaulted
	err := json.Unmarshal(data, (*plain)(d))
	if d.Region == "" {
		d.Region = "eu"
	}
	return err
}

func (*strict) UnmarshalJSON(data []byte) error { return fmt.Errorf("%w: %s", errOwn, data) }

func (t *timeout) UnmarshalJSON(data []byte) (err error) {
	t.Duration, err = time.ParseDuration(strings.Trim(string(data), `"`))
	return err
}

func (d *drawing) UnmarshalJSON(data []byte) error {
	var wire struct{ Shape time.Month }
	err := json.Unmarshal(data, &wire)
	d.Shape = wire.Shape
	return err
}

func (d digest) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, []byte(d)), nil }

func (d *digest) UnmarshalText(text []byte) error {
	raw, err := hex.AppendDecode(nil, text)
	*d = digest(raw)
	return err
}

var errOwn = errors.New("own error")

func (failing) MarshalJSON() ([]byte, error) { return nil, fmt.Errorf("%w: %s", errOwn, secret) }
func (*failing) UnmarshalJSON([]byte) error  { return nil }

func (v verbatim) MarshalJSON() ([]byte, error)     { return json.Marshal(v.text) }
func (v *verbatim) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, &v.text) }

func (r receipt) MarshalJSON() ([]byte, error) { return json.Marshal([]any{r.Time, r.Order}) }

func (r *receipt) UnmarshalJSON(data []byte) error {
	return json.Unmarshal(data, &[]any{&r.Time, &r.Order})
}

var noon = time.Date(2027, 3, 14, 12, 0, 0, 5, time.UTC)

type refusal struct {
	msg  any
	says []string
}

func refused(msg any, says ...string) refusal { return refusal{msg, says} }

func TestTypesThatLoseDataAreRefused(t *testing.T) {
	tagged := reflect.StructOf([]reflect.StructField{
		{Name: "N", Type: reflect.TypeFor[int]()},
		{Name: "id", PkgPath: "p", Type: reflect.TypeFor[string](), Tag: `json:"id"`},
	})
	_, f := examine(tagged)
	says(t, tagged, f, "field id has a json tag but is unexported")

	for _, c := range []refusal{
		refused(stamped{}, "field Order would be lost", "inherits MarshalJSON from its embedded field Time", "give that field a name"),
		refused(addressed{}, "field Order would be lost", "MarshalText"),
		refused(lossyBox{}, "field stamped.Order would be lost"),
		refused(in([]*stamped{}), "field F[].Order would be lost"),
		refused(in(struct{ *big.Int }{}), "field F", "big.Int"),
		refused(in(struct {
			time.Time
			big.Int
		}{}), "field F.Time is an embedded time.Time"),
		refused(in(struct {
			Money
			N int
		}{}), "field F.Money", "give the field a name"),
		refused(with[error]{}, "field F is the interface error", "a string"),
		refused(in(map[string][]fmt.Stringer{}), "field F[][] is the interface fmt.Stringer"),
		refused(in(struct{ error }{}), "field F.error is an embedded error"),
		refused(in(Money{cents: 5}), "field F is a msgtype.Money", "export its fields"),
		refused(in([]Money{}), "field F[]"),
		refused(in(ownTime{}), "field F is a msgtype.ownTime"),
		refused(new(with[atomic.Int64]), "field F is a atomic.Int64"),
		refused(new(with[sync.Map]), "field F is a sync.Map"),
		refused(clashing{}, "field Audit.ID has the same JSON name as field Meta.ID", "json tag"),
		refused(in(struct{ *base }{}), "field F.base is an embedded pointer to an unexported struct"),
		refused(Chain{}, "field Chain embeds the struct that it is in"),
		refused(with[chan int]{}, "field F is a chan int", `json:"-"`),
		refused(with[func()]{}, "field F is a func()"),
		refused(with[[]complex128]{}, "field F[] is a complex128"),
		refused(with[loop]{}, "field F", "cannot be encoded"),
		refused(in(map[float64]int{}), "field F has keys of type float64"),
		refused(in(map[any]int{}), "has keys of type"),
		refused(in(map[Meta]int{}), "has keys of type"),
		refused(in(map[status]int{}), "has keys of type"),
		refused(in(map[*big.Int]int{}), "has keys of type"),
		refused(in(status(1)), "field F", "give it an UnmarshalText method"),
	} {
		_, err := Of(reflect.TypeOf(c.msg))
		says(t, c.msg, err, c.says...)
	}
}

func TestValuesThatLoseDataAreRefused(t *testing.T) {
	const raw = secret + "\xff"
	cycle := &node{}
	cycle.Next = cycle
	selfMap := map[string]any{}
	selfMap["a"], selfMap["b"] = selfMap, selfMap
	var deep *node
	for range maxDepth + 1 {
		deep = &node{Next: deep}
	}
	huge, _ := new(big.Int).SetString(secret+secret, 10)

	for _, c := range []refusal{
		refused(in(raw), "field F holds a string that is not valid UTF-8", "[]byte"),
		refused(in(map[string][]*Meta{secret: {nil, {raw}}}), "field F[][].ID holds a string"),
		refused(in(map[string]int{raw: 1}), "field F holds a key"),
		refused(in[any](map[string]any{secret: []string{raw}}), "field F[][] holds a string"),
		refused(in[any](map[string]any{raw: 1}), "field F holds a key"),
		refused(in(verbatim{raw}), "field F holds a string"),
		refused(in(defaulted{Name: raw}), "field F holds a string"),
		refused(in(json.RawMessage(`"`+raw+`"`)), "field F", "UTF-8"),
		refused(in(json.RawMessage(`{`+secret)), "field F", "invalid JSON"),
		refused(in(json.Number(secret+"x")), "field F is a json.Number"),
		refused(in(math.NaN()), "field F is NaN"),
		refused(in[any]([]float32{float32(math.Inf(1))}), "field F[] is NaN or infinite"),
		refused(in(noon.AddDate(41111, 0, 0)), "field F is a time.Time whose MarshalJSON"),
		refused(in(failing{}), "field F is a msgtype.failing whose MarshalJSON"),
		refused(cycle, "field Next.Next", "refers to itself"),
		refused(in(selfMap), "refers to itself"),
		refused(deep, "levels deep"),
		refused(json.RawMessage("null"), "written as null"),
		refused(shadowing{Meta{secret}, "b"}, "field Meta.ID is set, but field ID has taken its JSON name"),
		refused(in(url.URL{User: url.User(secret)}), "field F.User is a *url.Userinfo"),

		refused(in[any](int64(maxExact+1)), "field F is an any that holds a number", "concrete type"),
		refused(in(map[string]any{secret: uint64(math.MaxUint64)}), "field F[] is an any that holds a number"),
		refused(in[any]([]int{math.MinInt64 + 1}), "holds a number"),
		refused(in[any](huge), "holds a number"),
		refused(in[any](json.Number("0.1"+secret+secret)), "holds a number"),
		refused(in[any](json.RawMessage(`{"a":[1e999]}`)), "holds a number"),
		refused(in[any](errors.New(secret)), "holds a errors.errorString", "json.RawMessage"),
		refused(in[any](Meta{}), "holds a msgtype.Meta"),
		refused(in[any](stamped{noon, secret}), "holds a msgtype.stamped"),
		refused(in[any]([]byte(secret)), "base64"),
		refused(in[any](func() {}), "holds a func()"),
		refused(node{Next: &node{Note: Meta{}}}, "field Next.Note"),

		refused(in(password(secret)), "field F would not arrive as it was sent", "no UnmarshalJSON"),
		refused(priced{"EUR", 5}, "would not arrive", "no UnmarshalJSON"),
		refused(in(level(1)), "field F does not decode from its own JSON", "no MarshalText"),
		refused(in(strict{4111}), "field F does not decode", "no MarshalJSON"),
		refused(in(timeout{time.Second}), "field F does not decode"),
		refused(in(date{noon}), "field F does not decode", "not a pair"),
		refused(in(struct{ time.Time }{noon}), "field F"),
		refused(in(map[folded]int{"A": 1}), "field F would not arrive", "keys"),
		refused(in(map[string]big.Int{secret: *huge}), "field F[] does not decode", "store pointers in the map"),
	} {
		mt, err := Of(reflect.TypeOf(c.msg))
		if err == nil {
			_, err = mt.Value(c.msg).JSON()
		}
		says(t, c.msg, err, c.says...)
	}
}

func TestRefusalKeepsTheMethodsOwnError(t *testing.T) {
	for _, msg := range []any{in(failing{}), in(strict{})} {
		if _, err := typeOf(t, msg).Value(msg).JSON(); !errors.Is(err, errOwn) {
			t.Errorf("%T: got %v, want it to wrap the method's error", msg, err)
		}
	}
}

func roundTrip(t *testing.T, msg any) any {
	t.Helper()
	mt := typeOf(t, msg)
	payload, err := mt.Value(msg).JSON()
	if err != nil {
		t.Fatalf("%T: %v", msg, err)
	}
	got := reflect.New(reflect.TypeOf(msg))
	if err := mt.Decode(payload, got.Interface()); err != nil {
		t.Fatalf("%T: %v", msg, err)
	}
	return got.Elem().Interface()
}

func TestOrdinaryMessagesArriveWhole(t *testing.T) {
	type (
		empty   struct{}
		ids     []string
		attrs   map[string]any
		count   int
		options struct {
			A int       `json:"a,omitempty"`
			B int64     `json:",string"`
			C time.Time `json:",omitzero"`
			D string    `json:"d-1,omitempty"`
		}
		twins struct{ ID, Id string } //nolint:revive // Names that differ only in case are the point.
	)
	var deep *node
	for range maxDepth - 1 {
		deep = &node{Next: deep}
	}
	for _, msg := range []any{
		empty{}, &empty{}, ids{"a"}, ids{}, count(0), attrs{"a": []any{1.5, true, nil, "x"}}, options{}, options{1, math.MaxInt64, noon, "d"},
		twins{"a", "b"}, shadowing{ID: "outer"}, deep, stamp{noon}, receipt{noon, "a"}, total{1, 2}, total{}, priced{Currency: "EUR"},
		defaulted{"a", "us"}, drawing{time.May}, json.RawMessage(`{"a":"\ufffd"}`),
		&cached{base: base{"a"}}, in(struct{ *Meta }{&Meta{"a"}}), in(struct{ *Meta }{}), in(map[string]struct{}{"a": {}}),
		in(noon), in(&noon), in(time.Second), in(uuid.New()), in(netip.MustParseAddr("::1")), in(net.ParseIP("::1")),
		in(&Money{}), in(*big.NewInt(7)), in([]big.Int{*big.NewInt(7)}), in(map[string]*big.Int{"a": big.NewInt(7)}),
		in(sql.NullTime{Time: noon, Valid: true}), in(&url.URL{Scheme: "https", Host: "example.com"}),
		in([]byte("\xff")), in([2]byte{1, 255}), in(json.Number("1e400")), in(json.RawMessage(`[1]`)), in(uint64(math.MaxUint64)),
		in("\ufffd and \\ufffd"), in(verbatim{"\ufffd"}), in([]any{"\ufffd"}), in(folded("a")), in(map[folded]int{"a": 1}),
		in(struct {
			Sum  digest
			Note string
		}{"\xff", "\ufffd"}),
		in(map[int]bool{-1: true}), in(map[uuid.UUID]int{uuid.New(): 1}), in(map[time.Time]int{noon: 1}), with[any]{},
	} {
		if got := roundTrip(t, msg); !reflect.DeepEqual(got, msg) {
			t.Errorf("%T: sent %+v, got %+v", msg, msg, got)
		}
	}
}

func TestDocumentedChangesAreAllowed(t *testing.T) {
	for _, c := range []struct{ sent, want any }{
		{&cached{base: base{"a"}, Done: make(chan int), cache: map[string]int{"b": 1}}, &cached{base: base{"a"}}},
		{defaulted{Name: "a"}, defaulted{"a", "eu"}},
		{
			in([]any{1, int64(maxExact), float32(0.1), json.Number("2.50"), big.NewInt(3), []string{"a"}, noon, &noon, uuid.Nil, struct{}{}}),
			in([]any{1.0, float64(maxExact), 0.1, 2.5, 3.0, []any{"a"}, noon.Format(time.RFC3339Nano), noon.Format(time.RFC3339Nano), uuid.Nil.String(), map[string]any{}}),
		},
	} {
		if got := roundTrip(t, c.sent); !reflect.DeepEqual(got, c.want) {
			t.Errorf("%T: got %+v, want %+v", c.sent, got, c.want)
		}
	}
}

type usual struct {
	ID    uuid.UUID
	At    time.Time
	Note  string
	Lines []struct {
		SKU   string
		Price float64
	}
	Extra json.RawMessage
}

func TestUsualMessageCostsOnlyItsJSON(t *testing.T) {
	var msg any = &usual{At: noon, Note: "a note"}
	mt := typeOf(t, msg)
	if mt.shape.doubt {
		t.Error("the type leaves no doubt, yet its values are inspected")
	}
	payload, _ := json.Marshal(msg)
	into := new(usual)
	plain := testing.AllocsPerRun(100, func() { _, _ = json.Marshal(msg); _ = json.Unmarshal(payload, into) })
	ours := testing.AllocsPerRun(100, func() { _, _ = mt.Value(msg).JSON(); _ = mt.Decode(payload, into) })
	// The race detector makes JSON's pools drop buffers at random.
	if ours > plain+1 {
		t.Errorf("got %v allocations, and JSON alone makes %v", ours, plain)
	}
}
