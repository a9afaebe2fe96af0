// Httpservice publishes and schedules from HTTP handlers, on PostgreSQL.
//
//	go run ./examples/httpservice -store postgres://localhost/mydb
//	curl -i localhost:8080/signups -d '{"email": "ada@example.com"}'
//	curl -i localhost:8080/reminders -d '{"text": "call Ada", "in": "30s"}'
//	curl -i -X DELETE localhost:8080/reminders/ID
//
// A burst of sign-ups gets 503 with Retry-After. So does a failure of the store,
// after which the message may be stored: an Idempotency-Key header makes a POST
// safe to repeat. SIGTERM or Ctrl-C stops it cleanly.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/examples/internal/web"
	"github.com/msgflux-go/msgflux/pgstore"
)

func main() {
	url := flag.String("store", "", "PostgreSQL `URL` (required)")
	addr := flag.String("addr", "127.0.0.1:8080", "`address` to listen on")
	flag.Parse()
	if *url == "" || flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(*url, *addr); err != nil {
		log.Fatal(err)
	}
}

func run(url, addr string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	starting, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return err
	}
	defer listener.Close()

	st, err := pgstore.Open(starting, url)
	if err != nil {
		return err
	}
	defer st.Close()
	bus, err := msgflux.New(msgflux.WithStore(st))
	if err != nil {
		return err
	}
	if err := register(bus); err != nil {
		return err
	}
	if err := bus.Start(starting); err != nil {
		return err
	}
	log.Printf("listening on http://%s", listener.Addr())

	// Stop in this order: requests, which publish; then the bus; then its store.
	err = web.Serve(ctx, listener, routes(bus))
	grace, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	return errors.Join(err, bus.Shutdown(grace))
}
