package main

import (
	"errors"
	"log"
	"net/http"
	"net/mail"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/examples/internal/web"
)

func routes(bus *msgflux.Bus) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("POST /signups", signUp(bus))
	mux.Handle("POST /reminders", setReminder(bus))
	mux.Handle("DELETE /reminders/{id}", cancelReminder(bus))
	mux.HandleFunc("GET /ready", func(w http.ResponseWriter, r *http.Request) {
		if err := bus.Health(r.Context()); err != nil {
			unavailable(w, err)
		}
	})
	return mux
}

func signUp(bus msgflux.Publisher) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var req struct{ Email string }
		if !web.Read(w, r, &req) {
			return
		}
		to, err := mail.ParseAddress(req.Email)
		if err != nil || len(to.Address) > 254 {
			web.Refuse(w, http.StatusBadRequest, `"email" must be an address such as ada@example.com, of at most 254 bytes`)
			return
		}
		opts, ok := idempotency(w, r)
		if !ok {
			return
		}

		err = bus.Publish(r.Context(), UserSignedUp{Email: to.Address}, append(opts, msgflux.NoWait())...)
		switch {
		case errors.Is(err, msgflux.ErrFull):
			w.Header().Set("Retry-After", "1")
			web.Refuse(w, http.StatusServiceUnavailable, "sign-ups cannot be taken just now; this one was not stored")
		case err != nil:
			notAccepted(w, err)
		default:
			w.WriteHeader(http.StatusAccepted) // it is committed
		}
	}
}

func setReminder(bus msgflux.Scheduler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var req struct{ Text, In string }
		if !web.Read(w, r, &req) {
			return
		}
		wait, err := time.ParseDuration(strings.TrimSpace(req.In))
		if err != nil || wait < 0 {
			web.Refuse(w, http.StatusBadRequest, `"in" must be a wait in hours, minutes or seconds, such as "72h" or "1m30s"`)
			return
		}
		if strings.TrimSpace(req.Text) == "" || len(req.Text) > 1000 {
			web.Refuse(w, http.StatusBadRequest, `"text" must have 1 to 1000 bytes`)
			return
		}
		opts, ok := idempotency(w, r)
		if !ok {
			return
		}

		id, err := bus.Schedule(r.Context(), ReminderDue{Text: req.Text}, time.Now().Add(wait), opts...)
		if err != nil {
			notAccepted(w, err)
			return
		}
		web.Accept(w, id)
	}
}

func cancelReminder(bus msgflux.Scheduler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		switch stopped, err := bus.CancelScheduled(r.Context(), r.PathValue("id")); {
		case errors.Is(err, msgflux.ErrInvalid):
			web.Refuse(w, http.StatusBadRequest, "the id must be one that POST /reminders returned")
		case err != nil:
			unavailable(w, err)
		case stopped:
			w.WriteHeader(http.StatusNoContent)
		default:
			web.Refuse(w, http.StatusNotFound, "no such reminder is waiting: it is unknown, cancelled or already on its way")
		}
	}
}

const badKey = "the Idempotency-Key must be at most 200 bytes of UTF-8"

// idempotency makes the request's Idempotency-Key, if it has one, the message's
// id. If it cannot, it answers the request and reports false.
func idempotency(w http.ResponseWriter, r *http.Request) ([]msgflux.PublishOption, bool) {
	switch key := r.Header.Get("Idempotency-Key"); {
	case key == "":
		return nil, true
	case len(key) > 200: // an id has 255 bytes at most, and consumers make longer ones from this
		web.Refuse(w, http.StatusBadRequest, badKey)
		return nil, false
	default: // the prefix keeps a client from taking an id that the service would use
		return []msgflux.PublishOption{msgflux.WithID("request-" + key)}, true
	}
}

// notAccepted answers for a publish or a schedule that returned an error.
func notAccepted(w http.ResponseWriter, err error) {
	switch {
	case errors.Is(err, msgflux.ErrInvalid): // the body has been checked, which leaves the key
		web.Refuse(w, http.StatusBadRequest, badKey)
	case errors.Is(err, msgflux.ErrDuplicate):
		web.Refuse(w, http.StatusConflict, "the Idempotency-Key belongs to a different request, or to a reminder that has been sent")
	default: // it may be stored, so only a retry with the same key is sure to make no duplicate
		unavailable(w, err)
	}
}

func unavailable(w http.ResponseWriter, err error) {
	log.Print(err)
	w.Header().Set("Retry-After", "5")
	web.Refuse(w, http.StatusServiceUnavailable, "the service is unavailable")
}
