package examples_test

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux/internal/pgtest"
)

const demonstration = `(?s)at most once +analytics counted it.*at least once +billing charged.*chained +shipping.*cancelled .*` +
	`timed out.*retried +billing charged.*dead letter .*declined.*is down.*restart .*survived +billing charged.*asked for a review`

func TestShop(t *testing.T) {
	t.Parallel()
	shop := build(t, "shop")
	for name, test := range map[string]func(*testing.T, string){
		"SQLite": shopOnSQLite, "PostgreSQL": shopOnPostgreSQL, "serve": shopServes, "bad stores": shopRefusesBadStores,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, shop)
		})
	}
}

func shopOnSQLite(t *testing.T, shop string) {
	p := start(t, shop)
	p.wantExit(0)
	p.await(demonstration)
	if left, err := os.ReadDir(p.tmp); err != nil || len(left) > 0 {
		t.Errorf("left in the temporary folder: %v, %v", left, err)
	}
}

func shopOnPostgreSQL(t *testing.T, shop string) {
	url := pgtest.URL(t)
	for range 2 { // the second run finds the first one's tables and messages
		p := start(t, shop, "-store", url)
		p.wantExit(0)
		p.await(demonstration)
	}

	conn, err := pgx.Connect(t.Context(), url)
	check(t, err)
	defer conn.Close(t.Context())
	var unshipped string
	check(t, conn.QueryRow(t.Context(), `SELECT string_agg(item, ' ') FROM shop_orders WHERE status <> 'shipped'`).Scan(&unshipped))
	if unshipped != "samovar samovar" {
		t.Errorf("not shipped: %s; want only the two declined samovars", unshipped)
	}
}

func shopServes(t *testing.T, shop string) {
	p := start(t, shop, "-serve", "-store", filepath.Join(t.TempDir(), "my shop.db"))
	url := p.await(`Serving on (http://127\.0\.0\.1:\d+) `)

	id := expect(t, http.StatusAccepted, "POST", url+"/orders", `{"item": " thé ", "card": "visa"}`).ID
	p.await("order " + id + ": shipping sent it")
	expect(t, http.StatusNoContent, "POST", url+"/orders/"+strings.ToLower(id)+"/review", "")
	expectRefusals(t, url, []badRequest{
		{"POST", "/orders/" + id + "/review", "", 404, "no reminder"},
		{"POST", "/orders/%00/review", "", 400, "the id must be"},
		{"POST", "/orders", "", 400, "it is empty"},
		{"POST", "/orders", "item=teapot", 400, "JSON"},
		{"POST", "/orders", `{"item": "teapot"}`, 400, `"card"`},
		{"POST", "/orders", `{"item": "a\u0000b", "card": "visa"}`, 400, "one line"},
		{"POST", "/orders", `{"itme": "teapot", "card": "visa"}`, 400, "itme"},
		{"POST", "/orders", `{"item": "` + strings.Repeat("x", 20_000) + `"}`, 413, "larger than"},
	})
	expect(t, http.StatusMethodNotAllowed, "GET", url+"/orders", "")

	if page := expect(t, http.StatusOK, "GET", url+"/dashboard", "").body; !strings.Contains(page, "billing") {
		t.Errorf("the dashboard does not show billing:\n%s", page)
	}
	p.terminate()
}

func shopRefusesBadStores(t *testing.T, shop string) {
	for address, cause := range map[string]string{
		"postgress://ada:secret@localhost/shop":       "postgres:// URL",
		filepath.Join(t.TempDir(), "missing", "x.db"): "missing",
	} {
		p := start(t, shop, "-store", address)
		p.wantExit(1)
		p.await(cause)
		if strings.Contains(p.output(), "secret") {
			t.Errorf("the password is in the output: %s", p.output())
		}
	}
}
