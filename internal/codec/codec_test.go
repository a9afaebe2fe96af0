package codec

import (
	"bytes"
	"encoding/binary"
	"maps"
	"runtime"
	"strings"
	"testing"
)

func packed(t testing.TB, data []byte) []byte {
	payload, encoding, err := Pack(data, -1)
	if err != nil || encoding != Brotli {
		t.Fatalf("Pack: encoding %d, error %v", encoding, err)
	}
	return payload
}

func TestEveryDamageIsNoticed(t *testing.T) {
	data := []byte(strings.Repeat(`{"sku":"A-17","count":3},`, 40))
	frame := packed(t, data)
	for bit := range len(frame) * 8 {
		damaged := bytes.Clone(frame)
		damaged[bit/8] ^= 1 << (bit % 8)
		if got, err := Unpack(damaged, Brotli); err == nil && !bytes.Equal(got, data) {
			t.Fatalf("flipping bit %d gave other data and no error", bit)
		}
	}
	for n := range len(frame) {
		if _, err := Unpack(frame[:n], Brotli); err == nil {
			t.Fatalf("cutting the frame to %d bytes gave no error", n)
		}
	}
}

func TestExpansionIsBounded(t *testing.T) {
	bomb := packed(t, make([]byte, 8*MaxPayload))
	for _, claimed := range []uint32{0, MaxPayload, 8 * MaxPayload} {
		binary.BigEndian.PutUint32(bomb, claimed)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := Unpack(bomb, Brotli)
		runtime.ReadMemStats(&after)
		if used := after.TotalAlloc - before.TotalAlloc; err == nil || used > 3*MaxPayload {
			t.Fatalf("a frame claiming %d bytes took %d, with error %v", claimed, used, err)
		}
	}
}

func FuzzPayload(f *testing.F) {
	f.Add([]byte(`{"N":1}`), Plain)
	f.Add(packed(f, []byte(`{"N":1}`)), Brotli)
	f.Add([]byte("\xff\xff\xff\xff\x00\x00\x00\x00\x1b"), Brotli)
	f.Add([]byte{}, uint8(7))
	for _, named := range []string{"", "\x00\x00", "\x03ge", "\x03gob", "\x03gob\x00", "\x03gob\x02\x01a\x00", "\x03gob\x01" + string(packed(f, []byte("data")))} {
		f.Add([]byte(named), Named)
	}
	f.Fuzz(func(t *testing.T, data []byte, encoding uint8) {
		got, err := Unpack(data, encoding)
		if size := Size(data, encoding); max(size, len(got)) > max(len(data), MaxPayload) || err == nil && size != len(got) {
			t.Fatalf("it expanded to %d bytes, and Size gave %d", len(got), size)
		}
		if name := NameOf(data, encoding); err == nil && (name != "") != (encoding == Named) {
			t.Fatalf("the encoding %d was read with the name %q", encoding, name)
		}
		frame := packed(t, data)
		if got, err := Unpack(frame, Brotli); err != nil || !bytes.Equal(got, data) {
			t.Fatalf("the round trip gave %q, %v", got, err)
		}
		name := strings.Repeat("n", max(int(encoding), 1))
		for inner, payload := range [][]byte{Plain: data, Brotli: frame} {
			named, outer := Name(name, payload, uint8(inner))
			if got, err := Unpack(named, outer); err != nil || !bytes.Equal(got, data) || NameOf(named, outer) != name || Size(named, outer) != len(data) {
				t.Fatalf("the round trip under a name gave %q, %v", got, err)
			}
		}
	})
}

func FuzzHeaders(f *testing.F) {
	for _, seed := range []string{``, `null`, `{"a":"é<\u0000"}`, `{"a":1}`, `[`, "{\"\xff\":\"\"}"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		headers, err := UnpackHeaders(data)
		if err != nil {
			return
		}
		stored, err := PackHeaders(headers)
		if err != nil {
			t.Fatal(err)
		}
		if again, err := UnpackHeaders(stored); err != nil || !maps.Equal(again, headers) {
			t.Fatalf("%v came back as %v, %v", headers, again, err)
		}
	})
}
