package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/dashboard"
)

func (in *invocation) dashboard(ctx context.Context) error {
	if in.port < 0 || in.port > 65535 {
		return usagef("--port must be from 0 to 65535")
	}
	listener, err := net.Listen("tcp", net.JoinHostPort("127.0.0.1", strconv.Itoa(in.port)))
	if err != nil {
		return fmt.Errorf("%w; choose another --port", err)
	}
	defer listener.Close()

	var opts []dashboard.Option
	mode := "read-only; --actions allows changes"
	if in.actions {
		opts, mode = append(opts, dashboard.WithActions()), "actions are on"
	}
	mux := http.NewServeMux()
	mux.Handle("/{$}", dashboard.New(in.client, opts...))
	server := &http.Server{Handler: localOnly(mux), ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(ctx, func() { server.Close() })()

	address := "http://" + listener.Addr().String() + "/"
	if !in.json {
		in.out.linef("The dashboard is at %s (%s). Ctrl-C stops it.", address, mode)
	} else if err := writeJSON(in.out, map[string]string{"url": address}); err != nil {
		return err
	}
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// localOnly refuses other host names. Any web site can point its own name at
// 127.0.0.1, and the browser would then let it read these pages. The port is
// free to differ, as it does through a tunnel.
func localOnly(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch strings.ToLower((&url.URL{Host: r.Host}).Hostname()) {
		case "localhost", "127.0.0.1", "::1":
			next.ServeHTTP(w, r)
		default:
			http.Error(w, "msgflux: the dashboard answers only as localhost or 127.0.0.1", http.StatusForbidden)
		}
	})
}
