package postgres_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	neturl "net/url"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/pgstore"
)

// saysInEveryLink looks for the password as an error reporter would find it.
func saysInEveryLink(t *testing.T, err error, part string) {
	t.Helper()
	says(t, err, part)
	var walk func(error)
	walk = func(link error) {
		if link == nil {
			return
		}
		says(t, link, "")
		walk(errors.Unwrap(link))
		if joined, ok := link.(interface{ Unwrap() []error }); ok {
			for _, inner := range joined.Unwrap() {
				walk(inner)
			}
		}
	}
	walk(err)
}

func TestNoErrorHoldsThePassword(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	cfg := must(pgconn.ParseConfig(url))
	at := net.JoinHostPort(cfg.Host, fmt.Sprint(cfg.Port))
	where := fmt.Sprintf("host=%s port=%d password='%s' ", cfg.Host, cfg.Port, cfg.Password)
	login := where + fmt.Sprintf("user=%s dbname=%s ", cfg.User, cfg.Database)

	for address, cause := range map[string]string{
		login + "password = hunter2 sslmode=requir":            "its sslmode is not valid",
		login + "password='a\\' hunter2' port=x":               "its port is not valid",
		login + "password=a hunter2 sslmode=disable":           "malformed",
		login + "password='hunter2":                            "malformed",
		login + "sslpassword = hunter2 pool_max_conns=0":       "its pool_max_conns is not valid",
		login + "connect_timeout= password=hunter2":            "its connect_timeout is not valid",
		login + "host= password=hunter2":                       "malformed",
		login + "dbname= password=hunter2":                     "the database does not exist",
		login + "user= password=hunter2":                       "SQLSTATE 28",
		login + "hunter2=rest":                                 "does not know one of the connection's parameters",
		login + "work_mem= password=hunter2":                   "a value that the server does not accept",
		"Host=" + cfg.Host + ";Password=hunter2 port=x":        "its port is not valid",
		"postgres://app:a@hunter2@" + at + "/shop":             "%40",
		"postgres://app:hunter2/a@" + at + "/shop":             "%2F",
		"postgres://app:hunter2%zz@" + at + "/shop":            "%25",
		"postgres://" + at + "/shop?password=a&hunter2":        "malformed",
		"postgres://" + at + "?password=hunter2&sslmode=on":    "its sslmode is not valid",
		"postgres:/app:hunter2@" + at + "/shop":                "malformed",
		"jdbc:postgresql://" + at + "?password=hunter2 port=x": "its port is not valid",
	} {
		_, err := pgstore.Open(t.Context(), address)
		saysInEveryLink(t, err, cause)

		st, err := pgstore.Open(t.Context(), url, pgstore.WithListenURL(address))
		if err == nil {
			err = st.Capabilities().Wakeups.Listen(t.Context(), func([]string) {})
			check(t, st.Close())
		}
		saysInEveryLink(t, err, cause)
	}

	pool := must(pgxpool.New(t.Context(), login+"dbname= password=hunter2"))
	defer pool.Close()
	_, err := pgstore.New(t.Context(), pool)
	saysInEveryLink(t, err, "the database does not exist")
	if refusal, ok := errors.AsType[*pgconn.PgError](err); !ok || refusal.Code != "3D000" {
		t.Errorf("errors.As does not find the server's refusal in %v", err)
	}
}

func TestOneAddressServesForEverything(t *testing.T) {
	t.Parallel()
	u := must(neturl.Parse(withParam(t, pgtest.URL(t), "pool_max_conns", "8")))
	u.Scheme = strings.ToUpper(u.Scheme)
	address := " " + u.String() + "\n"
	wakeups := open(t, address, pgstore.WithListenURL(address)).Capabilities().Wakeups

	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	var heard []string
	err := wakeups.Listen(ctx, func(consumers []string) {
		if heard = consumers; heard == nil {
			check(t, wakeups.Notify(ctx, []string{"billing"}))
		} else {
			cancel()
		}
	})
	if len(heard) != 1 {
		t.Fatalf("the listener heard %v and ended with %v", heard, err)
	}
}
