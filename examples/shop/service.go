package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/dashboard"
	"github.com/msgflux-go/msgflux/examples/internal/web"
)

// service is a shop with what it needs to run.
type service struct {
	shop
	address   string // of the database
	port      int
	log       *slog.Logger
	dashboard bool
}

// run starts the service on loopback, calls during, and then stops it: first the
// requests, then the bus, then the database.
func (s service) run(ctx context.Context, during func(url string, ops *admin.Client) error) error {
	starting, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	listener, err := net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", s.port))
	if err != nil {
		return err
	}
	defer listener.Close()
	db, err := openDatabase(starting, s.address)
	if err != nil {
		return err
	}
	defer func() { _ = db.close() }()
	ops, err := admin.New(db.store)
	if err != nil {
		return err
	}

	s.orders = db
	if s.bus, err = msgflux.New(msgflux.WithStore(db.store), msgflux.WithLogger(s.log)); err != nil {
		return err
	}
	if err := s.register(); err != nil {
		return err
	}
	if err := s.bus.Start(starting); err != nil {
		return err
	}

	mux := s.routes()
	if s.dashboard {
		// It has no login, so it answers only under these host names. In production,
		// mount it behind your own authentication.
		pages := dashboard.New(ops, dashboard.WithActions())
		mux.Handle("127.0.0.1/dashboard/", pages)
		mux.Handle("localhost/dashboard/", pages)
	}
	serving, stopServing := context.WithCancel(ctx)
	served := make(chan error, 1)
	go func() { served <- web.Serve(serving, listener, mux) }()

	err = during("http://"+listener.Addr().String(), ops)

	stopServing()
	err = errors.Join(err, <-served)
	grace, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	return errors.Join(err, s.bus.Shutdown(grace))
}
