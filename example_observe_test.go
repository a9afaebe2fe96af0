package msgflux_test

import (
	"context"
	"fmt"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
)

func ExampleWithMiddleware() {
	ctx := context.Background()
	audit := func(next msgflux.Handler) msgflux.Handler {
		return func(ctx context.Context, msg any) error {
			err := next(ctx, msg)
			d, _ := msgflux.DeliveryFromContext(ctx)
			fmt.Printf("%s handled %+v, error %v\n", d.Consumer, msg, err)
			return err
		}
	}
	bus, err := msgflux.New(msgflux.WithMiddleware(audit))
	exitOn(err)
	exitOn(msgflux.Register(bus, "billing", msgflux.AtMostOnce, func(context.Context, OrderPlaced) error { return nil }))
	exitOn(bus.Start(ctx))

	exitOn(bus.Publish(ctx, OrderPlaced{ID: "8812"}))
	exitOn(bus.Shutdown(ctx))
	// Output: billing handled {ID:8812}, error <nil>
}

// A consumer's span is a child of the publish that caused it.
func ExampleWithTracerProvider() {
	ctx := context.Background()
	recorder := tracetest.NewSpanRecorder()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder))
	bus, err := msgflux.New(msgflux.WithTracerProvider(provider))
	exitOn(err)
	exitOn(msgflux.Register(bus, "archive", msgflux.AtMostOnce, func(context.Context, InvoiceIssued) error { return nil }))
	exitOn(bus.Start(ctx))

	exitOn(bus.Publish(ctx, InvoiceIssued{Number: 7}))
	exitOn(bus.Shutdown(ctx))

	send, process := recorder.Started()[0], recorder.Started()[1]
	fmt.Println(send.SpanKind(), "span:", send.Name())
	fmt.Println(process.SpanKind(), "span:", process.Name())
	fmt.Println("is its child:", process.Parent().SpanID() == send.SpanContext().SpanID())
	// Output:
	// producer span: send billing.invoice-issued
	// consumer span: process billing.invoice-issued
	// is its child: true
}

// Health serves a readiness probe. It also fails while the store does not answer.
func ExampleBus_Health() {
	ctx := context.Background()
	bus, err := msgflux.New(msgflux.WithStore(memstore.New()))
	exitOn(err)
	fmt.Println(bus.Health(ctx))
	exitOn(bus.Start(ctx))
	fmt.Println(bus.Health(ctx))
	exitOn(bus.Shutdown(ctx))
	fmt.Println(bus.Health(ctx))
	// Output:
	// msgflux: the bus is not started
	// <nil>
	// msgflux: the bus is shut down
}
