package pgstore

import (
	"iter"
	"math/bits"
)

// Messages are numbered in blocks of 64, so that one 64-bit mask can name any set of
// messages within a block. In SQL, seq & -64 is a message's block, seq | 63 is the
// block's last number, and seq & 63 is the message's bit.
const blockSize = 64

func blockOf(seq int64) int64 { return seq &^ (blockSize - 1) }
func bitOf(seq int64) int64   { return 1 << (seq & (blockSize - 1)) }

// firstOf and lastOf return the lowest and highest number that a mask names.
func firstOf(block, mask int64) int64 { return block + int64(bits.TrailingZeros64(uint64(mask))) }
func lastOf(block, mask int64) int64  { return block + int64(bits.Len64(uint64(mask))) - 1 }

// seqsOf yields the numbers that a mask names in a block, rising.
func seqsOf(block, mask int64) iter.Seq[int64] {
	return func(yield func(int64) bool) {
		for rest := mask; rest != 0 && yield(firstOf(block, rest)); rest &= rest - 1 {
			continue
		}
	}
}
