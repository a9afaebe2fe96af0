package main

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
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
	if in.showCredentials {
		opts = append(opts, dashboard.WithCredentialsShown())
	}
	token := rand.Text()
	server := &http.Server{Handler: localOnly(requireToken(token, dashboard.New(in.client, opts...))), ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(ctx, func() { server.Close() })()

	address := "http://" + listener.Addr().String() + "/" + token + "/"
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

// requireToken keeps out the machine's other users, by serving only the path that
// is the token. The dashboard's links keep their path, and it sends no Referer to
// other origins. A cookie would not do, since a browser sends it to every port of
// the host, and neither would a flag, which the process list shows.
func requireToken(token string, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if subtle.ConstantTimeCompare([]byte(strings.Trim(r.URL.Path, "/")), []byte(token)) != 1 {
			http.Error(w, `msgflux: open the whole address that "msgflux dashboard" printed; its token is new at each start`, http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// localOnly refuses other host names. Any web site can point its own name at
// 127.0.0.1, and the browser then takes these pages for that site's own. The
// port is free to differ, as it does through a tunnel.
func localOnly(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch strings.ToLower((&url.URL{Host: r.Host}).Hostname()) {
		case "localhost", "127.0.0.1", "::1":
			next.ServeHTTP(w, r)
		default:
			http.Error(w, "msgflux: the dashboard answers only as localhost or 127.0.0.1; from another machine, reach it through ssh -L", http.StatusForbidden)
		}
	})
}
