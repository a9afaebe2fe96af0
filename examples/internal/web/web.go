// Package web is the HTTP plumbing of the example services. Nothing in it is
// particular to msgflux.
package web

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"
)

const (
	maxBody     = 16 << 10
	requestTime = 15 * time.Second
)

// Read decodes the request's JSON body into v. If it cannot, it answers the
// request and reports false.
func Read(w http.ResponseWriter, r *http.Request, v any) bool {
	dec := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxBody))
	dec.DisallowUnknownFields()
	err := dec.Decode(v)
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		Refuse(w, http.StatusRequestEntityTooLarge, fmt.Sprintf("the body is larger than %d bytes", maxBody))
		return false
	}
	if errors.Is(err, io.EOF) {
		err = errors.New("it is empty")
	} else if err == nil && dec.More() {
		err = errors.New("more follows the first value")
	}
	if err != nil {
		Refuse(w, http.StatusBadRequest, "the body is not the expected JSON object: "+err.Error())
	}
	return err == nil
}

// Accept answers 202 with the id of what was accepted.
func Accept(w http.ResponseWriter, id string) { write(w, http.StatusAccepted, "id", id) }

// Refuse answers with an error status and its reason.
func Refuse(w http.ResponseWriter, status int, reason string) { write(w, status, "error", reason) }

func write(w http.ResponseWriter, status int, field, value string) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]string{field: value})
}

// Serve answers requests until ctx ends, and then finishes those under way.
func Serve(ctx context.Context, l net.Listener, h http.Handler) error {
	h = http.TimeoutHandler(http.NewCrossOriginProtection().Handler(h), requestTime, "the request timed out\n")
	server := &http.Server{Handler: h, ReadTimeout: requestTime}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(l) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.Background(), 2*requestTime)
	defer cancel()
	return server.Shutdown(grace)
}
