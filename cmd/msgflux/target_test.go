package main

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"
)

// stall lets a client in and answers its pings, and nothing else.
func stall(conn net.Conn) {
	defer conn.Close()
	backend := pgproto3.NewBackend(conn, conn)
	first, _ := backend.ReceiveStartupMessage()
	if _, ok := first.(*pgproto3.StartupMessage); !ok {
		return
	}
	backend.Send(&pgproto3.AuthenticationOk{})
	backend.Send(&pgproto3.ReadyForQuery{TxStatus: 'I'})
	for backend.Flush() == nil {
		msg, err := backend.Receive()
		if _, leaving := msg.(*pgproto3.Terminate); leaving || err != nil {
			return
		}
		if query, ok := msg.(*pgproto3.Query); ok && query.String == "-- ping" {
			backend.Send(&pgproto3.EmptyQueryResponse{})
			backend.Send(&pgproto3.ReadyForQuery{TxStatus: 'I'})
		}
	}
}

func TestASlowMigrationIsNotAFailureToConnect(t *testing.T) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go stall(conn)
		}
	}()
	target, err := parseTarget("postgres://u@"+listener.Addr().String()+"/shop?sslmode=disable", "")
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if _, err := target.open(ctx, true); !errors.Is(err, context.DeadlineExceeded) || strings.Contains(err.Error(), "cannot connect") {
		t.Errorf("got %v, want a timeout that does not blame the connection", err)
	}
}
