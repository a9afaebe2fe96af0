// Package testkit has the helpers that the tests of several packages share.
package testkit

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"
)

// Equal ends the test unless got and want print the same, so that a slice can be
// compared with its text.
func Equal(t *testing.T, what string, got, want any) {
	t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// Pass lets fake time go by in a synctest bubble, and waits until every other goroutine
// is blocked.
func Pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}
