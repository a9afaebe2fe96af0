package main

import (
	"crypto/rand"
	"errors"
	"log"
	"net/http"
	"regexp"
	"strings"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/examples/internal/web"
)

var label = regexp.MustCompile(`^[^\p{Cc}]{1,200}$`)

func (s *shop) routes() *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /orders", s.postOrder)
	mux.HandleFunc("POST /orders/{id}/review", s.postReview)
	return mux
}

func (s *shop) postOrder(w http.ResponseWriter, r *http.Request) {
	var req struct{ Item, Card string }
	if !web.Read(w, r, &req) {
		return
	}
	o := Order{ID: rand.Text()[:8], Item: strings.TrimSpace(req.Item), Card: strings.TrimSpace(req.Card)}
	if !label.MatchString(o.Item) || !label.MatchString(o.Card) {
		web.Refuse(w, http.StatusBadRequest, `"item" and "card" must each be one line of 1 to 200 characters`)
		return
	}
	if err := s.place(r.Context(), o); err != nil {
		unavailable(w, err)
		return
	}
	web.Accept(w, o.ID)
}

func (s *shop) postReview(w http.ResponseWriter, r *http.Request) {
	switch cancelled, err := s.reviewed(r.Context(), strings.ToUpper(r.PathValue("id"))); {
	case errors.Is(err, msgflux.ErrInvalid):
		web.Refuse(w, http.StatusBadRequest, "the id must be one that POST /orders returned")
	case err != nil:
		unavailable(w, err)
	case cancelled:
		w.WriteHeader(http.StatusNoContent)
	default:
		web.Refuse(w, http.StatusNotFound, "no reminder is waiting for this order")
	}
}

func unavailable(w http.ResponseWriter, err error) {
	log.Print(err)
	w.Header().Set("Retry-After", "5")
	web.Refuse(w, http.StatusServiceUnavailable, "the shop is unavailable")
}
