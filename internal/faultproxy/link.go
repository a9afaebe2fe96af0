package faultproxy

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync/atomic"
)

// maxMessage is PostgreSQL's own limit.
const maxMessage = 1 << 30

// message is one message of the wire protocol: a type, a length and a body.
type message []byte

// The types of message that the proxy tells apart.
const (
	bind          = 'B'
	parse         = 'P'
	query         = 'Q'
	describe      = 'D'
	execute       = 'E'
	readyForQuery = 'Z'
)

func (m message) runsStatement() bool {
	// pgx checks an idle connection with this comment.
	return m[0] == bind || m[0] == query && !bytes.Contains(m, []byte("-- ping"))
}

// awaitsMore reports whether a client's message is not the last of its request.
func (m message) awaitsMore() bool {
	return m[0] == parse || m[0] == bind || m[0] == describe || m[0] == execute
}

func (m message) listens() bool {
	return (m[0] == query || m[0] == parse) && bytes.Contains(m, []byte("LISTEN "))
}

// endsTransaction reports whether a reply says that none is open.
func (m message) endsTransaction() bool { return m[0] == readyForQuery && m[len(m)-1] == 'I' }

// read returns the next message, whose length comes after typeBytes. A client's
// first message has no type.
func read(r io.Reader, typeBytes int) (message, error) {
	head := make(message, typeBytes+4)
	if _, err := io.ReadFull(r, head); err != nil {
		return nil, err
	}
	length := binary.BigEndian.Uint32(head[typeBytes:])
	if length < 4 || length > maxMessage {
		return nil, errors.New("faultproxy: not PostgreSQL's protocol")
	}
	m := append(head, make([]byte, length-4)...)
	_, err := io.ReadFull(r, m[len(head):])
	return m, err
}

// link is one proxied connection.
type link struct {
	client, server net.Conn
	silent         atomic.Bool
	listens        atomic.Bool
	committing     atomic.Pointer[trap] // springs when the transaction ends
}

func (l *link) close() {
	_ = l.client.Close()
	_ = l.server.Close()
}

func (l *link) pumpRequests(takeTrap func(message) *trap) {
	r := bufio.NewReader(l.client)
	underWay := false // the server has part of a request
	for m, err := read(r, 0); err == nil; m, err = read(r, 1) {
		if l.silent.Load() && !underWay {
			return
		}
		if m.listens() {
			l.listens.Store(true)
		}
		if t := takeTrap(m); t != nil && t.moment == afterCommit {
			l.committing.Store(t)
		} else if t != nil {
			l.silent.Store(true)
			if close(t.sprung); t.moment == midRequest {
				return
			}
		}
		if _, err := l.server.Write(m); err != nil {
			return
		}
		underWay = m.awaitsMore()
	}
}

func (l *link) pumpReplies() {
	r := bufio.NewReader(l.server)
	var held []byte
	for {
		m, err := read(r, 1)
		if err != nil {
			return
		}
		t := l.committing.Load()
		if t != nil && m.endsTransaction() {
			l.silent.Store(true)
			l.committing.Store(nil)
			close(t.sprung)
		}
		if l.silent.Load() {
			continue
		}
		// Only the end of a reply tells whether it is the one to withhold.
		if held = append(held, m...); m[0] != readyForQuery && (t != nil || r.Buffered() > 0) {
			continue
		}
		if _, err := l.client.Write(held); err != nil {
			return
		}
		held = held[:0]
	}
}
