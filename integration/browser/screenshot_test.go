package browser_test

import (
	"flag"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/google/uuid"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

var (
	screenshot = flag.Bool("screenshot", false, "watch a shop for 75 s, then rewrite docs/images/dashboard.png")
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
		msgs[i].Headers, _ = codec.PackHeaders(map[string]string{"tenant": "eu-store", "traceparent": "00-7d1c0f3be2a94c58b6e01f92a4d37c15-3fa85f6457174562-01"})
	}
	return msgs
}

func (s *shop) work(consumer, msgType string, n int) { s.Complete(s.Take(consumer, msgType, n)) }

func newShop(t *testing.T) *shop {
	s := &shop{Store: seed.Store{Store: memstore.New()}, last: 8811}
	s.Order("shipping", store.Ordered)
	s.Order("search-index", store.LatestOnly)
	for consumer, types := range map[string][]string{
		"billing": {placed}, "email": {placed, review}, "shipping": {paid}, "search-index": {stock},
	} {
		s.Route(consumer, types...)
		for pod := range 3 {
			s.Serve(fmt.Sprint(consumer, pod), consumer, types...)
		}
	}

	first := s.make(placed, 1)
	s.Publish(first...)
	s.Fail(s.Take("billing", placed, 1), "charge order: the payment provider answered 503 Service Unavailable", 0)
	s.Bury(s.Take("billing", placed, 1), timeout)
	s.Dead("billing", timeout, s.make(placed, 127)...)
	s.Dead("billing", "charge order: card declined: insufficient funds", s.make(placed, 14)...)
	s.work("email", placed, 5000)
	s.Publish(s.make(placed, 2500)...)
	s.Fail(s.Take("billing", placed, 86), timeout, time.Hour)
	s.Take("billing", placed, 24)
	s.Take("email", placed, 6)
	s.work("email", placed, 5000)

	stuck, behind := s.make(paid, 3), s.make(paid, 3)
	for i := range behind {
		behind[i].Key = stuck[i].Key
	}
	s.Dead("shipping", "book courier: postcode is outside the delivery area", stuck...)
	s.Publish(behind...)
	s.Publish(s.make(paid, 4)...)
	s.Take("shipping", paid, 4)
	s.Route("loyalty-v1", paid)
	if _, err := s.Capabilities().Admin.SetPaused(t.Context(), "search-index", true); err != nil {
		t.Fatal(err)
	}
	for i, msg := range s.make(review, 6) {
		if i == 0 {
			msg.Key = first[0].Key
		}
		s.Schedule(msg, time.Now().Add(time.Duration(i*i+1)*5*time.Hour))
	}
	return s
}

// trade runs the shop for a second of a rush that billing cannot keep up with.
func (s *shop) trade(second float64) {
	rush := math.Exp(-(second - 34) * (second - 34) / 225)
	s.work("email", placed, 62)
	s.work("shipping", paid, 100)
	s.work("billing", placed, int(8+second*second/75))
	s.Publish(s.make(placed, int(16+70*rush+7*math.Sin(second/1.7)))...)
	s.Publish(s.make(paid, int(4+3*math.Sin(second/3)))...)
	if second > 40 {
		s.Publish(s.make(stock, 9)...)
	}
}

func TestEveryPageFitsBothScreens(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.trade(50)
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
		"held": "?page=held&consumer=billing",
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

func TestScreenshot(t *testing.T) {
	if !*screenshot {
		t.Skip("rewrites the picture in the docs; ask for it with -screenshot")
	}
	s := newShop(t)
	b := serve(t, s)
	b.do(chromedp.EmulateViewport(desktop.width, desktop.height, chromedp.EmulateScale(2)))
	b.open("")
	tick := time.Tick(time.Second)
	for second := range 75 {
		<-tick
		s.trade(float64(second))
	}
	b.wantText("tbody", "behind", "unserved", "paused")
	b.save("../../docs/images/dashboard.png")
}

func (b *tab) save(path string) {
	b.t.Helper()
	if err := os.WriteFile(path, run(b, chromedp.FullScreenshot(100)), 0o644); err != nil {
		b.t.Fatal(err)
	}
}
