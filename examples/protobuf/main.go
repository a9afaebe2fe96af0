// Command protobuf publishes protobuf messages beside ordinary ones. It is a module of its own,
// so that programs which do not use protobuf do not depend on it.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
)

// protobuf is a [msgflux.Codec] for generated types. It leaves all others to JSON.
type protobuf struct{}

func (protobuf) Name() string { return "protobuf" }

func (protobuf) Marshal(_ context.Context, msg any) ([]byte, error) {
	if m, ok := msg.(proto.Message); ok {
		return proto.Marshal(m)
	}
	return nil, errors.ErrUnsupported
}

func (protobuf) Unmarshal(_ context.Context, data []byte, msg any) error {
	if m, ok := msg.(proto.Message); ok {
		return proto.Unmarshal(data, m)
	}
	return fmt.Errorf("%T is not a protobuf message", msg)
}

// Greeting is an ordinary message.
type Greeting struct{ Text string }

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	bus, err := msgflux.New(msgflux.WithStore(memstore.New()), msgflux.WithCodec(protobuf{}))
	if err != nil {
		return err
	}
	// structpb.Value stands for a type of your own. It is generated code, and has a oneof.
	got := make(chan string)
	if err := errors.Join(
		msgflux.Register(bus, "printer", msgflux.AtLeastOnce, func(_ context.Context, v *structpb.Value) error {
			got <- fmt.Sprintf("protobuf: %T %v", v.GetKind(), v.AsInterface())
			return nil
		}),
		msgflux.Register(bus, "printer", msgflux.AtLeastOnce, func(_ context.Context, g Greeting) error {
			got <- "JSON: " + g.Text
			return nil
		}),
		bus.Start(ctx),
	); err != nil {
		return err
	}

	for _, msg := range []any{structpb.NewNumberValue(42), structpb.NewStringValue("tea"), Greeting{"hello"}} {
		// The second publish is a repeat, and delivers nothing.
		id := msgflux.WithID(fmt.Sprint(msg))
		if err := errors.Join(bus.Publish(ctx, msg, id), bus.Publish(ctx, msg, id)); err != nil {
			return err
		}
		fmt.Println(<-got)
	}
	return bus.Shutdown(ctx)
}
