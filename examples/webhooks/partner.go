package main

import (
	"cmp"
	"io"
	"math"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	outage  = 2 * time.Second
	badBody = "not JSON"
)

// partner stands in for all the customers' endpoints, each under its customer's name.
// For the length of the outage after its first call, initech's is down and hooli's is
// over its quota. All of them refuse a bad body.
type partner struct {
	mu        sync.Mutex
	endpoints map[string]tally
}

// tally is what one endpoint has seen.
type tally struct {
	accepted, refused int
	first             time.Time
}

func (p *partner) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	customer := strings.TrimPrefix(r.URL.Path, "/")
	body, err := io.ReadAll(io.LimitReader(r.Body, 1024))
	p.mu.Lock()
	defer p.mu.Unlock()
	t := p.endpoints[customer]
	t.first = cmp.Or(t.first, time.Now())

	status := http.StatusNoContent
	switch left := outage - time.Since(t.first); {
	case err != nil || string(body) == badBody:
		status = http.StatusBadRequest
	case left > 0 && customer == "initech":
		status = http.StatusServiceUnavailable
	case left > 0 && customer == "hooli":
		w.Header().Set("Retry-After", strconv.Itoa(int(math.Ceil(left.Seconds()))))
		status = http.StatusTooManyRequests
	}
	if w.WriteHeader(status); status == http.StatusNoContent {
		t.accepted++
	} else {
		t.refused++
	}
	p.endpoints[customer] = t
}

func (p *partner) seen(customer string) tally {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.endpoints[customer]
}
