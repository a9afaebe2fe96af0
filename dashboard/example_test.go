package dashboard_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/dashboard"
	"github.com/msgflux-go/msgflux/memstore"
)

func ExampleNew() {
	client, err := admin.New(memstore.New())
	if err != nil {
		log.Fatal(err)
	}
	mux := http.NewServeMux()
	requireOperator := func(next http.Handler) http.Handler { return next } // your own authentication

	pages := dashboard.New(client,
		dashboard.WithActions(),
		dashboard.WithRedaction(func(_ *http.Request, msg *admin.Message) {
			if msg.Type == "shop.CardSaved" {
				msg.Payload = nil
			}
			delete(msg.Headers, "customer-email")
		}),
	)
	mux.Handle("/ops/msgflux/", requireOperator(pages))

	response := httptest.NewRecorder()
	mux.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/ops/msgflux/", nil))
	fmt.Println(response.Code)
	// Output: 200
}
