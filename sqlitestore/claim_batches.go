package sqlitestore

// A claim's picks are one list, in which a batch is a candidate and those that join it.
// Without [store.Want.Batch], each candidate is a batch of its own.

// joinBatch keeps a new lease from counting as running.
const joinBatch = `UPDATE OR FAIL msgflux_queues SET joins = 1` + thisTenant + ` AND route = ?3 AND due = ?4 AND seq = ?5 AND state = ` + leased

func (g *gated) batchSize() int { return min(max(g.want.Batch, 1), maxClaim) }

// inBatches makes up to n batches, each of one route. They go by the due time of their first
// members. due is by due time, and has n times size of each route if there are so many.
func inBatches(due []candidate, size, n int) []candidate {
	if size == 1 {
		return firstOf(due, n)
	}
	var batches [][]candidate
	filling := map[int64]int{} // by route
	for _, c := range due {
		if i, ok := filling[c.route]; ok && len(batches[i]) < size {
			c.joins = true
			batches[i] = append(batches[i], c)
		} else if len(batches) < n {
			filling[c.route] = len(batches)
			batches = append(batches, []candidate{c})
		}
	}
	var picks []candidate
	for _, batch := range batches {
		picks = append(picks, batch...)
	}
	return picks
}

func firstBatches(picks []candidate, n int) []candidate {
	for i, pick := range picks {
		if pick.joins {
			continue
		}
		if n--; n < 0 {
			return picks[:i]
		}
	}
	return picks
}
