// Package codec defines the stored form of payloads and headers.
//
// A payload is JSON, either as it is ([Plain]) or in a frame ([Brotli]): the
// JSON's length and its CRC-32C, each four bytes big-endian, then the Brotli
// stream. Brotli has no checksum and no bound on expansion; the frame adds both.
// A payload that a user's codec wrote is [Named]: one byte for the length of the codec's
// name, the name, one byte that is Plain or Brotli, and the codec's output in that form.
// Headers are a JSON object of strings, or nothing.
package codec

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
	"sync"

	"github.com/andybalholm/brotli"
)

// The values of store.Message.Encoding. They are stored, and never change.
const (
	Plain  uint8 = 0
	Brotli uint8 = 1
	Named  uint8 = 2
)

// MaxPayload is the most JSON that any message may hold.
const MaxPayload = 16 << 20

const (
	frameHeader = 8
	// Higher qualities cost several times the memory for a tenth off the size.
	quality = 1
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	writers    = sync.Pool{New: func() any { return brotli.NewWriterLevel(nil, quality) }}
	readers    = sync.Pool{New: func() any { return brotli.NewReader(nil) }}
)

// Pack returns the stored form of JSON, compressed if it is longer than above.
func Pack(data []byte, above int) (payload []byte, encoding uint8, err error) {
	if len(data) <= above {
		return data, Plain, nil
	}
	frame := make([]byte, frameHeader, frameHeader+len(data)/4+64)
	binary.BigEndian.PutUint32(frame, uint32(len(data)))
	binary.BigEndian.PutUint32(frame[4:], crc32.Checksum(data, castagnoli))
	buf := bytes.NewBuffer(frame)

	w := writers.Get().(*brotli.Writer)
	w.Reset(buf)
	_, err = w.Write(data)
	if err = errors.Join(err, w.Close()); err != nil {
		return nil, 0, fmt.Errorf("compress payload: %w", err)
	}
	writers.Put(w)
	return buf.Bytes(), Brotli, nil
}

// Name wraps what Pack returned for the output of a user's codec, whose name has 1 to 255 bytes.
func Name(name string, payload []byte, encoding uint8) ([]byte, uint8) {
	return slices.Concat([]byte{byte(len(name))}, []byte(name), []byte{encoding}, payload), Named
}

// NameOf returns the name of the user's codec that wrote a payload. It is empty for JSON, and
// for a payload that is corrupt.
func NameOf(payload []byte, encoding uint8) string {
	if encoding != Named || len(payload) == 0 || len(payload) < int(payload[0])+2 {
		return ""
	}
	return string(payload[1 : 1+int(payload[0])])
}

// Known reports whether [Unpack] can read an encoding. A later release may add others.
func Known(encoding uint8) bool { return encoding <= Named }

// Unpack returns the JSON of a stored payload, or what the codec that [NameOf] gives wrote.
// The result may share the payload's memory.
// Whatever the input, it expands no more than [MaxPayload].
func Unpack(payload []byte, encoding uint8) ([]byte, error) {
	switch encoding {
	case Plain:
		return payload, nil
	case Brotli:
		return decompress(payload)
	case Named:
		size := len(NameOf(payload, encoding))
		if size == 0 || payload[1+size] > Brotli {
			return nil, errors.New("the codec's name on the payload is corrupt")
		}
		return Unpack(payload[2+size:], payload[1+size])
	default:
		return nil, fmt.Errorf("payload has unknown encoding %d", encoding)
	}
}

// Size returns the length of what [Unpack] would return, unless the payload is corrupt.
func Size(payload []byte, encoding uint8) int {
	if name := len(NameOf(payload, encoding)); name > 0 {
		payload, encoding = payload[2+name:], payload[1+name]
	}
	if encoding == Brotli && len(payload) >= frameHeader {
		return int(min(binary.BigEndian.Uint32(payload), MaxPayload))
	}
	return len(payload)
}

func decompress(frame []byte) ([]byte, error) {
	if len(frame) < frameHeader {
		return nil, errors.New("compressed payload is cut short")
	}
	size := binary.BigEndian.Uint32(frame)
	if size > MaxPayload {
		return nil, fmt.Errorf("compressed payload claims %d bytes, above the limit of %d", size, MaxPayload)
	}
	// A reader that met bad data may have grown a large window, so only one that
	// succeeds goes back to the pool.
	r := readers.Get().(*brotli.Reader)
	if err := r.Reset(bytes.NewReader(frame[frameHeader:])); err != nil {
		return nil, fmt.Errorf("decompress payload: %w", err)
	}
	data := make([]byte, size+1)
	if _, err := io.ReadFull(r, data[:size]); err != nil {
		return nil, fmt.Errorf("compressed payload is corrupt: %w", err)
	}
	if _, err := io.ReadFull(r, data[size:]); err == nil {
		return nil, fmt.Errorf("compressed payload expands beyond its stated %d bytes", size)
	} else if !errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("compressed payload is corrupt: %w", err)
	}
	data = data[:size]
	if crc32.Checksum(data, castagnoli) != binary.BigEndian.Uint32(frame[4:]) {
		return nil, errors.New("compressed payload is corrupt: wrong checksum")
	}
	readers.Put(r)
	return data, nil
}

// PackHeaders returns the stored form of headers.
func PackHeaders(headers map[string]string) ([]byte, error) {
	if len(headers) == 0 {
		return nil, nil
	}
	return json.Marshal(headers)
}

// UnpackHeaders reads stored headers into a new map, nil if there are none.
func UnpackHeaders(data []byte) (map[string]string, error) {
	if len(data) == 0 {
		return nil, nil
	}
	var headers map[string]string
	if err := json.Unmarshal(data, &headers); err != nil {
		return nil, fmt.Errorf("headers are corrupt: %w", err)
	}
	return headers, nil
}
