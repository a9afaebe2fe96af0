package usercode_test

import (
	"context"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/msgflux-go/msgflux/internal/usercode"
)

func TestIsolateSurvivesEveryFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stuck := make(chan struct{})
		defer close(stuck)
		for want, misdeed := range map[string]func(){
			"panic: kaput": func() { panic("kaput") }, "Goexit": runtime.Goexit, "did not return in time": func() { <-stuck },
		} {
			err := usercode.Isolate(t.Context(), func(context.Context) error { misdeed(); return nil })
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %q", err, want)
			}
		}
	})
}
