// Package faultproxy stands between a test and its PostgreSQL server, and breaks
// the connections as networks do. It listens on loopback and reads the wire
// protocol, so clients must connect with sslmode=disable.
package faultproxy

import (
	"bytes"
	"fmt"
	"net"
	"slices"
	"sync"
)

// Proxy forwards connections to one server. It is safe for concurrent use.
type Proxy struct {
	upstream string
	listener net.Listener
	wg       sync.WaitGroup

	mu       sync.Mutex
	links    map[*link]struct{}
	traps    []*trap
	refusing bool
}

// trap waits for one request.
type trap struct {
	text   []byte
	moment moment
	sprung chan struct{}
}

// moment is when a trap silences its connection.
type moment int

const (
	midRequest moment = iota
	afterRequest
	afterCommit
)

func (t *trap) matches(m message) bool {
	return (m.runsStatement() || t.moment == midRequest) && bytes.Contains(m, t.text)
}

// Start listens on a free port, and forwards to upstream, a host and port.
func Start(upstream string) (*Proxy, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, fmt.Errorf("faultproxy: %w", err)
	}
	p := &Proxy{upstream: upstream, listener: listener, links: map[*link]struct{}{}}
	p.wg.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.wg.Go(func() { p.serve(client) })
		}
	})
	return p, nil
}

// Addr is the host and port to connect to.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// Close ends the proxy and all its connections.
func (p *Proxy) Close() {
	p.Refuse(true)
	_ = p.listener.Close()
	p.Cut()
	p.wg.Wait()
}

// Refuse sets whether new connections are closed at once.
func (p *Proxy) Refuse(refusing bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusing = refusing
}

// Cut closes every connection at both ends, silent ones included.
func (p *Proxy) Cut() { p.cut(func(*link) bool { return true }) }

// CutSilent closes only the silent connections.
func (p *Proxy) CutSilent() { p.cut(func(l *link) bool { return l.silent.Load() }) }

func (p *Proxy) cut(choose func(*link) bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		if choose(l) {
			l.close()
			delete(p.links, l)
		}
	}
}

// SilenceAll makes the present connections go silent, as when a firewall forgets
// them. No reply passes a silent connection, and neither end learns that the
// other has closed it. A request that is under way arrives whole. New connections
// work.
func (p *Proxy) SilenceAll() { p.silence(func(*link) bool { return true }) }

// SilenceListeners silences the connections that have sent LISTEN and are not
// silent yet, and returns their number.
func (p *Proxy) SilenceListeners() int {
	return p.silence(func(l *link) bool { return l.listens.Load() })
}

func (p *Proxy) silence(choose func(*link) bool) (n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		if choose(l) && !l.silent.Swap(true) {
			n++
		}
	}
	return n
}

// SilenceNext silences the next connection to run a statement that contains the
// text, in its parameters or, if it is a simple query, its SQL. The server still
// gets that statement. The channel is closed when this has happened.
func (p *Proxy) SilenceNext(text string) <-chan struct{} { return p.arm(text, afterRequest) }

// SilenceCommit is like SilenceNext, but lets the statement's transaction run to
// its end, explicit or not, and withholds only the last reply.
func (p *Proxy) SilenceCommit(text string) <-chan struct{} { return p.arm(text, afterCommit) }

// SilenceMidRequest silences the next connection to send the text in any message.
// The server gets the earlier messages of that request, and not the rest, as when
// the network fails between two packets.
func (p *Proxy) SilenceMidRequest(text string) <-chan struct{} { return p.arm(text, midRequest) }

func (p *Proxy) arm(text string, m moment) <-chan struct{} {
	t := &trap{text: []byte(text), moment: m, sprung: make(chan struct{})}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.traps = append(p.traps, t)
	return t.sprung
}

// takeTrap removes and returns the first trap that a request sets off, or nil.
func (p *Proxy) takeTrap(request message) *trap {
	p.mu.Lock()
	defer p.mu.Unlock()
	i := slices.IndexFunc(p.traps, func(t *trap) bool { return t.matches(request) })
	if i < 0 {
		return nil
	}
	t := p.traps[i]
	p.traps = slices.Delete(p.traps, i, i+1)
	return t
}

func (p *Proxy) serve(client net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.refusing {
		_ = client.Close()
		return
	}
	server, err := net.Dial("tcp", p.upstream)
	if err != nil {
		_ = client.Close()
		return
	}
	l := &link{client: client, server: server}
	p.links[l] = struct{}{}
	for _, pump := range []func(){l.pumpReplies, func() { l.pumpRequests(p.takeTrap) }} {
		p.wg.Go(func() {
			pump()
			p.mu.Lock()
			defer p.mu.Unlock()
			if !l.silent.Load() {
				l.close()
				delete(p.links, l)
			}
		})
	}
}
