// Shop is a small service on msgflux, with a demonstration that places orders
// through it and checks what becomes of them.
//
//	go run ./examples/shop                                   # on SQLite, in a temporary folder
//	go run ./examples/shop -store postgres://localhost/mydb  # the same on PostgreSQL
//	go run ./examples/shop -serve                            # then keep running, with the dashboard
//
// shop.go is the part to read and copy from, and shop_test.go tests it with no
// database. demo.go only drives it.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/msgflux-go/msgflux/admin"
)

const demoTime = 12 * time.Second

func main() {
	address := flag.String("store", "", "PostgreSQL URL or SQLite `path` (default: a file in a temporary folder)")
	keepServing := flag.Bool("serve", false, "keep running after the demonstration, for curl and the dashboard")
	port := flag.Int("port", 0, "loopback `port` to listen on (default: a free one)")
	flag.Parse()
	if flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(strings.TrimSpace(*address), *port, *keepServing); err != nil {
		fmt.Fprintln(os.Stderr, "shop:", err)
		os.Exit(1)
	}
}

func run(address string, port int, keepServing bool) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if address == "" {
		dir, err := os.MkdirTemp("", "msgflux-shop-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(dir)
		address = filepath.Join(dir, "shop.db")
	}
	s := service{shop: shop{charge: pretendGateway}, address: address, port: port}

	limited, cancel := context.WithTimeout(ctx, demoTime)
	defer cancel()
	if err := demonstrate(limited, s, os.Stdout); err != nil || !keepServing {
		return err
	}

	s.log, s.dashboard, s.remindAfter = slog.Default(), true, time.Minute
	s.report = func(id, event string) { log.Printf("order %s: %s", id, event) }
	return s.run(ctx, func(url string, _ *admin.Client) error {
		fmt.Printf(`
Serving on %[1]s until Ctrl-C. Try the cards "flaky" and "declined" too.
  curl %[1]s/orders -d '{"item": "teapot", "card": "visa"}'
  curl -i -X POST %[1]s/orders/ID/review   # within a minute, this cancels the reminder
  Dashboard: %[1]s/dashboard/
`, url)
		<-ctx.Done()
		return nil
	})
}
