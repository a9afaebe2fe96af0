package storetest

import (
	"context"
	"fmt"
	"slices"
	"sync"
)

var wakeupRules = []rule{
	{"ListenStartsAndEnds", "Listen wakes every consumer as soon as it is listening, returns the cause when its context ends, and can be called again.", func(p *probe) {
		w := need(p, p.caps.Wakeups)
		for range 2 {
			l := p.listen()
			p.noError("Notify", w.Notify(p.ctx, []string{billing}))
			l.stop()
			l.task.wait()
			p.require(l.err != nil, "Listen returned nil")
		}
		p.noError("Notify with no listener", w.Notify(p.ctx, []string{billing}))
	}},

	{"ReachesEveryListener", "Notify wakes every listener for the consumers that it names, however many and whatever their names.", func(p *probe) {
		w := need(p, p.caps.Wakeups)
		listeners := []*listener{p.listen(), p.listen()}
		var many []string
		for i := range 100 {
			many = append(many, fmt.Sprintf("%0200d", i))
		}
		for _, consumers := range [][]string{{billing}, awkward, many} {
			// One wake-up may be lost, but not all.
			p.eventually("both listeners to be woken for "+show(consumers), func() bool {
				p.noError("Notify", w.Notify(p.ctx, consumers))
				return listeners[0].heard(consumers) && listeners[1].heard(consumers)
			})
			for _, l := range listeners {
				l.forget()
			}
		}
	}},
}

// listener records the wake-ups of one Listen call, after the first.
type listener struct {
	task task
	stop context.CancelFunc
	err  error // set when the task has ended

	mu    sync.Mutex
	calls [][]string
}

func (p *probe) listen() *listener {
	p.t.Helper()
	ctx, cancel := context.WithCancel(p.ctx)
	l := &listener{stop: cancel}
	l.task = p.start(func() {
		l.err = p.caps.Wakeups.Listen(ctx, func(consumers []string) {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.calls = append(l.calls, consumers)
		})
	})
	p.eventually("Listen's first call, with an empty list", func() bool {
		if l.task.ended() {
			p.failf("Listen returned before its context ended: %v", l.err)
		}
		return l.heard([]string{"any consumer at all"})
	})
	l.forget()
	return l
}

func (l *listener) heard(consumers []string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	everyone := slices.ContainsFunc(l.calls, func(names []string) bool { return len(names) == 0 })
	return everyone || len(without(consumers, slices.Concat(l.calls...))) == 0
}

func (l *listener) forget() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.calls = nil
}
