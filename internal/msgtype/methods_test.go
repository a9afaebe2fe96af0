package msgtype

import (
	"reflect"
	"testing"
)

type (
	order    struct{ ID string }
	ptrOrder struct{ ID string }
	marker   struct{}

	refund        struct{ order }
	refundByPtr   struct{ *Order }
	refundOfPtr   struct{ ptrOrder }
	refundOfIface struct{ named }
	marked        struct {
		N int
		marker
	}
	deepRefund struct {
		Why string
		refund
	}
	boxedRefund[T any] struct {
		order
		V T
	}

	Order           struct{ ID string }
	ownName         struct{ order }
	ownByPtr        struct{ order }
	sameName        struct{ order }
	delegating      struct{ order }
	ownBoxed[T any] struct {
		order
		V T
	}
	ownBoxedByPtr[T any] struct {
		order
		V T
	}
	box[T any] struct{ V T }
)

func (order) MessageType() string             { return "order" }
func (Order) MessageType() string             { return "order" }
func (*ptrOrder) MessageType() string         { return "order" }
func (marker) MessageType() string            { return "marker" }
func (ownName) MessageType() string           { return "own" }
func (*ownByPtr) MessageType() string         { return "own" }
func (sameName) MessageType() string          { return "order" }
func (d delegating) MessageType() string      { return d.order.MessageType() }
func (ownBoxed[T]) MessageType() string       { return "own" }
func (*ownBoxedByPtr[T]) MessageType() string { return "own" }
func (box[T]) MessageType() string            { return "own" }

func TestInheritedNameIsRefused(t *testing.T) {
	for field, msg := range map[string][]any{
		"order":    {refund{}, &refund{}, boxedRefund[int]{}, struct{ order }{}},
		"Order":    {refundByPtr{}},
		"ptrOrder": {refundOfPtr{}},
		"named":    {refundOfIface{}},
		"marker":   {marked{}},
		"refund":   {deepRefund{}},
	} {
		for _, msg := range msg {
			_, err := Of(reflect.TypeOf(msg))
			says(t, msg, err, "inherits MessageType from its embedded field "+field, "of its own")
		}
	}
}

func TestDeclaredNameIsUsed(t *testing.T) {
	for want, msgs := range map[string][]any{
		"own":   {ownName{}, ownByPtr{}, ownBoxed[int]{}, ownBoxed[*order]{}, ownBoxedByPtr[string]{}, box[int]{}},
		"order": {order{}, ptrOrder{}, sameName{}, delegating{}},
	} {
		for _, msg := range msgs {
			if mt, err := Of(reflect.TypeOf(msg)); err != nil || mt.Name != want {
				t.Errorf("%T: got %+v and %v, want the name %q", msg, mt, err, want)
			}
		}
	}
}

type (
	account   struct{ Account string }
	parcel    struct{ Parcel string }
	numberKey struct{ N int }
	statement struct{ account }
	twoKeys   struct {
		account
		parcel
	}
)

func (a *account) MessageKey() string { return a.Account }
func (p parcel) MessageKey() string   { return p.Parcel }
func (n numberKey) MessageKey() int   { return n.N }

func TestInheritedKeyIsUsed(t *testing.T) {
	msg := statement{account{"a"}}
	for given, want := range map[string]string{"": "a", "given": "given"} {
		if key := typeOf(t, msg).Value(msg).Key(given); key != want {
			t.Errorf("with the key %q: got %q, want %q", given, key, want)
		}
	}
	if value, pointer := Key(&msg), Key(new(&msg)); value != "a" || pointer != "a" {
		t.Errorf("got %q for a value and %q for a pointer, want a", value, pointer)
	}
}

func TestKeyThatWouldBeIgnoredIsRefused(t *testing.T) {
	for _, msg := range []any{numberKey{}, twoKeys{}} {
		_, err := Of(reflect.TypeOf(msg))
		says(t, msg, err, "MessageKey() string")
	}
}
