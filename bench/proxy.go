package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// proxy stands on loopback before the benchmark's own PostgreSQL. It counts the
// statements that clients run, and delays the replies as a network would.
//
// The whole round trip is added in one direction because Go's timers do not
// keep much less than a millisecond.
type proxy struct {
	listener   net.Listener
	server     string
	delay      time.Duration
	statements atomic.Int64
	cancel     context.CancelFunc
	running    sync.WaitGroup
}

func startProxy(ctx context.Context, server string, delay time.Duration) (*proxy, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	p := &proxy{listener: listener, server: server, delay: delay}
	ctx, p.cancel = context.WithCancel(ctx)
	p.running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.running.Go(func() { p.carry(ctx, client) })
		}
	})
	return p, nil
}

func (p *proxy) close(context.Context) error {
	err := p.listener.Close()
	p.cancel()
	p.running.Wait()
	return err
}

// carry serves one connection. Its client sees any failure as a hang-up.
func (p *proxy) carry(ctx context.Context, client net.Conn) {
	defer client.Close()
	server, err := new(net.Dialer).DialContext(ctx, "tcp", p.server)
	if err != nil {
		return
	}
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	context.AfterFunc(ctx, func() { server.Close() })
	p.running.Go(func() {
		defer hangUp()
		p.countStatements(bufio.NewReaderSize(io.TeeReader(client, server), 64<<10))
	})
	p.delayReplies(client, server)
}

// countStatements reads a client's side of PostgreSQL's protocol to its end.
// Every packet but the first starts with its kind; all then give their length.
func (p *proxy) countStatements(from *bufio.Reader) {
	const query, execute = 'Q', 'E'
	var header [5]byte
	for next := header[1:]; ; next = header[:] {
		if _, err := io.ReadFull(from, next); err != nil {
			return
		}
		if header[0] == query || header[0] == execute {
			p.statements.Add(1)
		}
		if _, err := from.Discard(int(binary.BigEndian.Uint32(header[1:])) - 4); err != nil {
			return
		}
	}
}

// delayReplies keeps reading while earlier bytes wait, so the delay does not
// limit the bandwidth.
func (p *proxy) delayReplies(client, server net.Conn) {
	type chunk struct {
		bytes []byte
		due   time.Time
	}
	underWay := make(chan chunk, 256)
	p.running.Go(func() {
		defer close(underWay)
		buffer := make([]byte, 64<<10)
		for {
			n, err := server.Read(buffer)
			if err != nil {
				return
			}
			underWay <- chunk{slices.Clone(buffer[:n]), time.Now().Add(p.delay)}
		}
	})
	for c := range underWay {
		time.Sleep(time.Until(c.due))
		if _, err := client.Write(c.bytes); err != nil {
			server.Close()
		}
	}
}
