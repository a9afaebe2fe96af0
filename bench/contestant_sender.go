package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/msgflux-go/msgflux"
)

const (
	// senderSlots is the parallelism of each sender, which is the default on up to 32 CPUs.
	senderSlots = 32
	// Ids from firstSideID belong to sideTenant. They are load beside that which is
	// measured, and need not all be handled.
	firstSideID = 5 * firstID
	sideTenant  = "customer-besides"
)

// sender is MsgFlux in a service that calls a partner for its tenants. It travels to
// a child process as JSON.
type sender struct {
	// Tenants is the number of tenants that messages take in turn, 1 if unset.
	Tenants           int64
	Fair              bool
	Shared, PerTenant msgflux.Limit
	// Work is how long a call takes.
	Work time.Duration
	// FailEvery makes the first call fail for one in so many messages.
	FailEvery int64
	Outage    outage
}

// outage is a time in which all calls for one tenant fail.
type outage struct {
	Tenant string
	// File exists for as long as the outage lasts.
	File string
	// Takes is how long a call takes to fail.
	Takes    time.Duration
	Remedy   remedy
	Cooldown time.Duration
}

// remedy is the way in which a sender has its work held during an outage.
type remedy string

const (
	byUnavailable       remedy = "Unavailable"
	byTenantUnavailable remedy = "TenantUnavailable"
	byBreaker           remedy = "WithBreaker"
)

// breakAfter is the number of failures that a sender's breaker counts to.
const breakAfter = 5

// The handlers of a sender, by index. Those after the first may be left out.
const (
	onSuccess = iota
	onBegin
	onFailure
)

var errPartner = errors.New("the partner fails on purpose")

// tenantMessage is a message whose customer is its tenant.
type tenantMessage message

func (m tenantMessage) MessageTenant() string { return m.Customer }

func (s sender) tenantOf(id int64) string {
	if id >= firstSideID {
		return sideTenant
	}
	return fmt.Sprintf("customer-%07d", id%max(1, s.Tenants))
}

// open starts one consumer, which tells the handlers how its calls go.
func (s sender) open(ctx context.Context, target string, handlers ...handler) (queue, error) {
	// The warnings would only be about failures that the workload has asked for.
	logger := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))
	f := flux{options: []msgflux.Option{msgflux.WithMaxParallelism(senderSlots), msgflux.WithLogger(logger)}}
	tell := func(index int, id int64) {
		if index < len(handlers) {
			handlers[index](id, time.Now())
		}
	}
	consume := func(ctx context.Context, m tenantMessage) error {
		tell(onBegin, m.ID)
		if err := s.call(ctx, m); err != nil {
			tell(onFailure, m.ID)
			return err
		}
		tell(onSuccess, m.ID)
		return nil
	}
	if len(handlers) > 0 {
		f.prepare = func(bus *msgflux.Bus) error {
			return msgflux.Register(bus, consumerName(0), msgflux.AtLeastOnce, consume, s.options()...)
		}
	}
	q, err := f.start(ctx, target)
	if err != nil {
		return nil, err
	}
	return &splitQueue{closers{q.close}, func(ctx context.Context, msgs []message) error {
		owned := make([]tenantMessage, len(msgs))
		for i, m := range msgs {
			m.Customer = s.tenantOf(m.ID)
			owned[i] = tenantMessage(m)
		}
		return msgflux.PublishBatch(ctx, q.bus, owned)
	}}, nil
}

func (s sender) options() (options []msgflux.ConsumerOption) {
	if s.Fair {
		options = append(options, msgflux.Fair())
	}
	if s.Shared != (msgflux.Limit{}) {
		options = append(options, msgflux.WithSharedLimit(s.Shared))
	}
	if s.PerTenant != (msgflux.Limit{}) {
		options = append(options, msgflux.WithTenantLimit(s.PerTenant))
	}
	if s.Outage.Remedy == byBreaker {
		options = append(options, msgflux.WithBreaker(breakAfter, s.Outage.Cooldown))
	}
	return options
}

func (s sender) call(ctx context.Context, m tenantMessage) error {
	if m.Customer == s.Outage.Tenant {
		if _, err := os.Stat(s.Outage.File); err == nil {
			return s.Outage.fail()
		}
	}
	time.Sleep(s.Work)
	if s.FailEvery > 0 && m.ID%s.FailEvery == 0 {
		if d, _ := msgflux.DeliveryFromContext(ctx); d.Attempt == 1 {
			return errPartner
		}
	}
	return nil
}

func (o outage) begin() error { return os.WriteFile(o.File, nil, 0o600) }

func (o outage) fail() error {
	time.Sleep(o.Takes)
	switch o.Remedy {
	case byUnavailable:
		return msgflux.Unavailable(o.Cooldown, errPartner)
	case byTenantUnavailable:
		return msgflux.TenantUnavailable(o.Cooldown, errPartner)
	default:
		return errPartner
	}
}
