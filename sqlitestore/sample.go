package sqlitestore

// seqHash scatters Seqs evenly over 32 bits, also those that recur at a fixed distance.
// The factor is 2^32 divided by the golden ratio.
const seqHash = `((seq & 0x7FFFFFFF) * 2654435769 & 0xFFFFFFFF)`

// sample stands for one row in so many. The same rows are chosen each time.
type sample int64

const everything sample = 1

// limit is what seqHash must be below for a row to be chosen, or zero if every row is.
func (n sample) limit() int64 {
	if n == everything {
		return 0
	}
	return 1 << 32 / int64(n)
}
