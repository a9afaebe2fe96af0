package main

import (
	"context"
	"errors"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// With a gateway that declines no card there is no dead letter to show.
func TestTheDemoFailsIfSomethingDoesNotHappen(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	lenient := func(ctx context.Context, o Order) error {
		err := pretendGateway(ctx, o)
		if errors.Is(err, errDeclined) {
			return nil
		}
		return err
	}
	var out strings.Builder
	watch := writerFunc(func(p []byte) (int, error) {
		if strings.Contains(string(p), "samovar") {
			time.AfterFunc(100*time.Millisecond, cancel)
		}
		return out.Write(p)
	})

	err := demonstrate(ctx, service{shop: shop{charge: lenient}, address: filepath.Join(t.TempDir(), "shop.db")}, watch)
	if err == nil || !strings.Contains(err.Error(), "never saw that billing gave it up") || strings.Contains(out.String(), "dead letter") {
		t.Errorf("got the error %v after:\n%s", err, &out)
	}
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }
