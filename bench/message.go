package main

import (
	"math/rand/v2"
	"strings"
	"sync"
)

const (
	// firstID keeps every id ten digits long, and so every message one size.
	firstID = 1_000_000_000
	// usualSize is the length of a message's JSON unless a workload says otherwise.
	usualSize = 200
	// envelopeSize is the length of a message's JSON with an empty note.
	envelopeSize = 117
)

// message is what every contestant encodes, carries and decodes.
type message struct {
	ID       int64  `json:"id"`
	Customer string `json:"customer"`
	SKU      string `json:"sku"`
	Quantity int    `json:"quantity"`
	Cents    int64  `json:"cents"`
	Paid     bool   `json:"paid"`
	Note     string `json:"note"`
}

// newMessage returns a message whose JSON is size bytes long. It does not
// allocate, so a count of allocations is the contestant's alone.
func newMessage(id int64, size int) message {
	text, length := prose(), size-envelopeSize
	from := int(id * 7919 % int64(len(text)-length))
	return message{
		ID:       id,
		Customer: "customer-0048213",
		SKU:      "SKU-88120-XL",
		Quantity: 3,
		Cents:    12950,
		Paid:     true,
		Note:     text[from : from+length],
	}
}

// prose is made-up words, a few of them common, which compress about as real
// text does. A run of one letter would flatter whoever compresses.
var prose = sync.OnceValue(func() string {
	random := rand.New(rand.NewPCG(1, 2))
	words := make([]string, 5000)
	for i := range words {
		word := make([]byte, 2+random.IntN(8))
		for j := range word {
			word[j] = 'a' + byte(random.IntN(26))
		}
		words[i] = string(word) + " "
	}
	pick := rand.NewZipf(random, 1.1, 2, uint64(len(words)-1))
	var text strings.Builder
	for text.Len() < 1<<20 {
		text.WriteString(words[pick.Uint64()])
	}
	return text.String()
})
