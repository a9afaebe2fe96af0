package main

import (
	"net/http"
	"testing"
	"testing/synctest"
	"time"
)

func TestRetryAfter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for header, want := range map[string]time.Duration{
			"7": 7 * time.Second, time.Now().Add(time.Minute).UTC().Format(http.TimeFormat): time.Minute,
			"4000000000": maxRetryAfter, "": cooldown, "-1": cooldown, "soon": cooldown,
		} {
			if got := retryAfter(header); got != want {
				t.Errorf("Retry-After: %s gives %v, want %v", header, got, want)
			}
		}
	})
}
