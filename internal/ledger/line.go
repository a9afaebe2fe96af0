package ledger

import "sort"

// lineName identifies the messages among which a consumer keeps an order. The
// zero value stands for none.
type lineName struct{ key, typ string }

func (c Consumer) line(m Message) lineName {
	switch {
	case m.Key == "" || c.Order == Unordered:
		return lineName{}
	case c.Order == LatestOnly:
		return lineName{m.Key, m.Type}
	default:
		return lineName{key: m.Key}
	}
}

// line is the handled messages of one lineName, in the order of Begin.
type line []step

type step struct {
	*entry
	// earliest is when the first of this step and all later ones was handled, and
	// earliestInPublish the same within this step's publish.
	earliest, earliestInPublish int
}

func (l *Ledger) lines(c Consumer) map[lineName]line {
	lines := map[lineName]line{}
	for _, e := range l.entries {
		name := c.line(e.Message)
		if h, ok := l.handled[Delivery{c.Name, e.ID}]; ok && name != (lineName{}) {
			lines[name] = append(lines[name], step{e, h.first, h.first})
		}
	}
	for _, ln := range lines {
		for i := len(ln) - 2; i >= 0; i-- {
			s, next := &ln[i], ln[i+1]
			s.earliest = min(s.earliest, next.earliest)
			if s.begun == next.begun {
				s.earliestInPublish = min(s.earliestInPublish, next.earliestInPublish)
			}
		}
	}
	return lines
}

// overtakes reports whether a message that must follow e was handled before the
// given time.
func (ln line) overtakes(e *entry, at int) bool {
	i := sort.Search(len(ln), func(i int) bool { return ln[i].position > e.position })
	if i < len(ln) && ln[i].begun == e.begun && ln[i].earliestInPublish < at {
		return true
	}
	if e.confirmed == 0 {
		return false
	}
	i = sort.Search(len(ln), func(i int) bool { return ln[i].begun > e.confirmed })
	return i < len(ln) && ln[i].earliest < at
}

// supersedes reports whether a message was handled that may be newer than e.
func (ln line) supersedes(e *entry) bool {
	for i := len(ln) - 1; i >= 0; i-- {
		if !ln[i].before(e) {
			return true
		}
	}
	return false
}
