package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux"
)

const (
	consumer = "webhooks"
	// cooldown is short for the demonstration's sake. Half a minute suits a real service.
	cooldown = 500 * time.Millisecond
	// maxRetryAfter is the longest that an endpoint may ask us to stay away.
	maxRetryAfter = time.Hour
)

// Webhook is one event for one customer.
type Webhook struct{ Customer, Body string }

// MessageTenant makes each customer a tenant.
func (w Webhook) MessageTenant() string { return w.Customer }

// sender posts webhooks to customers' endpoints.
type sender struct {
	// If customers choose their own URLs, this client must refuse private addresses.
	client   *http.Client
	endpoint func(customer string) string
}

func (s sender) register(bus *msgflux.Bus) error {
	return msgflux.Register(bus, consumer, msgflux.AtLeastOnce, s.send,
		// Customers take turns, so one's backlog delays no other.
		msgflux.Fair(),
		// Each endpoint gets no more than this, however many replicas are sending.
		msgflux.WithTenantLimit(msgflux.Limit{Concurrency: 4, PerSecond: 200}),
		// When an endpoint keeps failing, its webhooks wait, and one tries it after each cooldown.
		msgflux.WithBreaker(5, cooldown))
}

func (s sender) send(ctx context.Context, w Webhook) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, s.endpoint(w.Customer), strings.NewReader(w.Body))
	if err != nil {
		return msgflux.Permanent(err)
	}
	// A webhook may arrive twice. Its id lets the customer tell.
	delivery, _ := msgflux.DeliveryFromContext(ctx)
	req.Header.Set("Webhook-Id", delivery.ID)
	res, err := s.client.Do(req)
	if err != nil {
		return err // the breaker counts this
	}
	defer res.Body.Close()
	_, _ = io.CopyN(io.Discard, res.Body, 4096) // so that the connection can be used again

	err = fmt.Errorf("the endpoint answered %d", res.StatusCode)
	switch {
	case res.StatusCode/100 == 2:
		return nil
	case res.StatusCode == http.StatusTooManyRequests:
		// All of this customer's webhooks wait, in every replica.
		return msgflux.TenantUnavailable(retryAfter(res.Header.Get("Retry-After")), err)
	case res.StatusCode/100 == 4:
		// Sending it again would not help, so it becomes a dead letter at once.
		return msgflux.Permanent(err)
	}
	return err // and the breaker counts this
}

// retryAfter reads a Retry-After header, which has a number of seconds or a date.
func retryAfter(header string) time.Duration {
	wait := cooldown
	if seconds, err := strconv.ParseUint(header, 10, 32); err == nil {
		wait = time.Duration(seconds) * time.Second
	} else if at, err := http.ParseTime(header); err == nil {
		wait = time.Until(at)
	}
	return min(wait, maxRetryAfter)
}
