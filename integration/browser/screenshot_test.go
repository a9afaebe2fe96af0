package browser_test

import (
	"flag"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/google/uuid"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

var (
	screenshot = flag.Bool("screenshot", false, "rewrite docs/images/dashboard.png")
	gallery    = flag.String("gallery", "", "save every page, on both screens and in both colour schemes, in this directory")
)

const (
	placed  = "shop.OrderPlaced"
	paid    = "shop.OrderPaid"
	stock   = "shop.StockChanged"
	review  = "shop.ReviewRequested"
	timeout = `charge order: Post "https://pay.example.com/v1/charges": context deadline exceeded`
)

// shop is a store in which billing's payment provider has been slow.
type shop struct {
	seed.Store
	last int // order number
}

func (s *shop) make(msgType string, n int) []store.Message {
	msgs := make([]store.Message, n)
	for i := range msgs {
		s.last++
		msgs[i] = seed.Message(uuid.Must(uuid.NewV7()).String(), msgType, fmt.Sprint("order-", s.last), fmt.Sprintf(
			`{"id":"%d","customer":"c-2041","currency":"EUR","total_cents":8450,"gift":false,"items":[{"sku":"KETTLE-2L","quantity":1},{"sku":"MUG-BLUE","quantity":4}]}`, s.last))
		msgs[i].Tenant = []string{"eu-store", "eu-store", "us-store", "eu-store", "us-store", "wholesale"}[s.last%6]
		msgs[i].Headers, _ = codec.PackHeaders(map[string]string{"channel": "web", "traceparent": "00-7d1c0f3be2a94c58b6e01f92a4d37c15-3fa85f6457174562-01"})
	}
	return msgs
}

// newShop lets a shop trade for the hour that ends now, on a clock that is wound forward.
// Its busiest minute has about six times perMinute orders.
func newShop(t *testing.T, perMinute float64) *shop {
	s, opened := &shop{Store: seed.Store{Store: memstore.New()}, last: 8811}, time.Now().Add(-time.Hour)
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(opened))
		s.Order("shipping", store.Ordered)
		s.Order("search-index", store.LatestOnly)
		s.Define("daily-report", "shop.ReportDue", "CRON_TZ=Europe/Berlin 0 6 * * *")
		for consumer, msgType := range consumers {
			s.Route(consumer, msgType)
		}
		for minute := range 60 {
			time.Sleep(50 * time.Second)
			s.trade(t, float64(minute), perMinute)
			time.Sleep(10 * time.Second)
		}
	})
	var serves []store.Subscription
	for consumer, msgType := range consumers {
		serves = append(serves, store.Subscription{Consumer: consumer, Type: msgType})
	}
	for _, pod := range []string{"shop-7d9f6-2xkqp/1/KJ3M7Q", "shop-7d9f6-h8w4c/1/X2PA6D", "shop-7d9f6-zt5nr/1/B7RE4W"} {
		if err := s.Capabilities().Admin.Announce(t.Context(), store.AnnounceRequest{Process: pod, Serves: serves, Duration: time.Hour}); err != nil {
			t.Fatal(err)
		}
	}
	s.Publish(s.make(placed, 110)...)
	s.Fail(s.Take("billing", placed, 86), timeout, time.Minute)
	s.Take("billing", placed, 24)
	s.Complete(s.Take("analytics", placed, 110+int(perMinute/2)))
	s.Take("analytics", placed, 16)
	s.Complete(s.Take("email", placed, 107))
	s.Take("email", placed, 3)
	for i, msg := range s.make(review, 6) {
		msg.Key = fmt.Sprint("order-", 8812+i)
		s.Schedule(msg, time.Now().Add(time.Duration(i*i+1)*5*time.Hour))
	}
	return s
}

var consumers = map[string]string{"billing": placed, "email": placed, "analytics": placed, "shipping": paid, "search-index": stock}

// trade runs the shop for a minute. There is a rush that analytics cannot keep up with, and
// near the end billing's payment provider begins to time out.
func (s *shop) trade(t *testing.T, minute, perMinute float64) {
	orders := int(perMinute * (2 + 4*math.Exp(-(minute-28)*(minute-28)/90) + 0.25*math.Sin(minute/1.3)))
	s.Publish(s.make(placed, orders)...)
	s.Publish(s.make(paid, orders/3)...)
	s.Publish(s.make(stock, int(perMinute/4))...)
	tallies := map[string]store.Tally{}
	work := func(consumer string, n int, end func([]store.Delivery), count func(*store.Tally) *int64) {
		taken, tally := s.Take(consumer, consumers[consumer], n), tallies[consumer]
		end(taken)
		*count(&tally) += int64(len(taken))
		for _, d := range taken {
			tally.Dispatches, tally.Waited, tally.Ran = tally.Dispatches+1, tally.Waited+store.Seconds(d.Waited.Seconds()+0.01), tally.Ran+0.12
		}
		tallies[consumer] = tally
	}
	bury := func(consumer string, n int, cause string) {
		work(consumer, n, func(taken []store.Delivery) {
			for i, d := range taken {
				s.Bury(taken[i:i+1], strings.Replace(cause, "order", d.Message.Key, 1))
			}
		}, func(t *store.Tally) *int64 { return &t.Dead })
	}
	switch {
	case minute >= 52:
		work("billing", orders/2, func(taken []store.Delivery) { s.Fail(taken, timeout, 0) }, func(t *store.Tally) *int64 { return &t.Failed })
		bury("billing", orders/5, timeout)
	case minute == 0:
		bury("billing", 14, "charge order: card declined: insufficient funds")
	case minute == 40:
		bury("shipping", 3, "book courier for order: postcode is outside the delivery area")
	case minute == 47:
		if _, err := s.Capabilities().Admin.SetPaused(t.Context(), "search-index", true); err != nil {
			t.Fatal(err)
		}
	}
	for consumer := range consumers {
		most := 1 << 20
		if consumer == "analytics" {
			most = int(3.2 * perMinute)
		}
		work(consumer, most, s.Complete, func(t *store.Tally) *int64 { return &t.Completed })
	}
	for consumer, tally := range tallies {
		s.Record(consumer, tally)
	}
}

func TestEveryPageFitsBothScreens(t *testing.T) {
	t.Parallel()
	if testing.Short() {
		t.Skip("-short leaves out the tests that need a browser")
	}
	s := newShop(t, 10)
	restrain(t, s, timeout, "", "acme", "Globex Corporation", "initech-eu")
	b := serve(t, s)
	b.open("?page=letters")
	message := run(b, chromedp.Evaluate[string](`document.querySelector(".lead a").search`))
	b.open("?page=dead")
	group := run(b, chromedp.Evaluate[string](`document.querySelector(".tally").search`))

	schemes := []string{"light"}
	if *gallery != "" {
		schemes = append(schemes, "dark")
	}
	for name, query := range map[string]string{
		"consumers": "", "groups": "?page=dead", "group": group, "letters": "?page=letters&error=declined", "message": message,
		"search": "?page=message&q=order-8812", "schedules": "?page=schedules", "confirm": group + "&do=discard", "error": "?page=dead&consumer=biling",
		"held": "?page=held&consumer=billing", "consumer": "?page=consumer&consumer=billing", "week": "?page=consumer&consumer=analytics&span=week",
		"retrying": "?page=deliveries&consumer=billing&state=retrying", "tenants": "?page=tenants&consumer=analytics", "periodic": "?page=periodic",
		"processes": "?page=processes", "backfill": "?do=backfill&step=form&consumer=shipping", "erase": "?do=erase&key=order-8812",
	} {
		b.open(query)
		for _, size := range []screen{desktop, phone} {
			for _, scheme := range schemes {
				b.look(size, scheme)
				if b.holds(overflows) {
					t.Errorf("%s is wider than a %s", name, size.name)
				}
				if *gallery != "" {
					b.save(filepath.Join(*gallery, fmt.Sprintf("%s-%s-%s.png", name, size.name, scheme)))
				}
			}
		}
	}
}

// This rewrites the picture in the README:
//
//	go test ./integration/browser -run Screenshot -screenshot
func TestScreenshot(t *testing.T) {
	if !*screenshot {
		t.Skip("rewrites the picture in the docs; ask for it with -screenshot")
	}
	b := serve(t, newShop(t, 400))
	b.do(chromedp.EmulateViewport(desktop.width, desktop.height, chromedp.EmulateScale(2)))
	b.open("")
	b.wantText("tbody", "dying", "failing", "behind", "blocked", "paused")
	b.save("../../docs/images/dashboard.png")
}

func (b *tab) save(path string) {
	b.t.Helper()
	if err := os.WriteFile(path, run(b, chromedp.FullScreenshot(100)), 0o644); err != nil {
		b.t.Fatal(err)
	}
}

// shoot adds the present page to the gallery, if one is wanted.
func (b *tab) shoot(name string) {
	b.t.Helper()
	if *gallery != "" {
		b.save(filepath.Join(*gallery, name+".png"))
	}
}
