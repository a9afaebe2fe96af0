package sqlitestore_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/ncruces/go-sqlite3"
	"github.com/ncruces/go-sqlite3/ext/fts5"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/sqlitestore"
)

type OrderPlaced struct{ ID string }

// An order and its message are committed together, in one file.
func Example() {
	dir, err := os.MkdirTemp("", "shop")
	if err == nil {
		defer os.RemoveAll(dir)
		err = runShop(context.Background(), filepath.Join(dir, "shop.db"))
	}
	if err != nil {
		log.Print(err)
	}
	// Output: charged order 8812
}

func runShop(ctx context.Context, path string) error {
	st, err := sqlitestore.Open(ctx, path)
	if err != nil {
		return err
	}
	defer st.Close()
	bus, err := msgflux.New(msgflux.WithStore(st))
	if err != nil {
		return err
	}

	charged := make(chan string, 1)
	err = msgflux.Register(bus, "billing", msgflux.AtLeastOnce, func(_ context.Context, o OrderPlaced) error {
		charged <- o.ID
		return nil
	})
	if err != nil {
		return err
	}
	if _, err := st.DB().ExecContext(ctx, `CREATE TABLE orders (id TEXT PRIMARY KEY)`); err != nil {
		return err
	}
	if err := bus.Start(ctx); err != nil {
		return err
	}
	if err := placeOrder(ctx, st, bus, "8812"); err != nil {
		return err
	}
	fmt.Println("charged order", <-charged)
	return bus.Shutdown(ctx)
}

func placeOrder(ctx context.Context, st *sqlitestore.Store, bus *msgflux.Bus, id string) error {
	tx, err := st.DB().BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	if _, err := tx.ExecContext(ctx, `INSERT INTO orders (id) VALUES (?)`, id); err != nil {
		return err
	}
	if err := bus.Publish(ctx, OrderPlaced{ID: id}, msgflux.InTx(st.Tx(tx))); err != nil {
		return err
	}
	return tx.Commit()
}

// An extension is registered once, before the store is opened.
func ExampleStore_DB() {
	sqlite3.AutoExtension(fts5.Register)

	dir, err := os.MkdirTemp("", "shop")
	if err == nil {
		defer os.RemoveAll(dir)
		err = searchProducts(context.Background(), filepath.Join(dir, "shop.db"))
	}
	if err != nil {
		log.Print(err)
	}
	// Output: green teapot
}

func searchProducts(ctx context.Context, path string) error {
	st, err := sqlitestore.Open(ctx, path)
	if err != nil {
		return err
	}
	defer st.Close()
	_, err = st.DB().ExecContext(ctx, `
		CREATE VIRTUAL TABLE products USING fts5 (name);
		INSERT INTO products VALUES ('green teapot'), ('red kettle')`)
	if err != nil {
		return err
	}
	var name string
	if err := st.DB().QueryRowContext(ctx, `SELECT name FROM products WHERE products MATCH ?`, "tea*").Scan(&name); err != nil {
		return err
	}
	fmt.Println(name)
	return nil
}
