package main

import (
	"context"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
)

func (in *invocation) pause(ctx context.Context) error {
	return in.setPaused(ctx, in.client.Pause, true, "Paused %s in every process. Running handlers finish, and its messages go on being stored.")
}

func (in *invocation) resume(ctx context.Context) error {
	if in.tenant != nil {
		return in.resumeTenant(ctx, *in.tenant)
	}
	return in.setPaused(ctx, in.client.Resume, false, "Resumed %s.")
}

func (in *invocation) setPaused(ctx context.Context, set func(context.Context, string) error, paused bool, outcome string) error {
	consumer, err := in.subject("consumer", in.filter.Consumer)
	if err != nil {
		return err
	}
	if err := set(ctx, consumer); err != nil {
		return err
	}
	if in.json {
		return writeJSON(in.out, struct {
			Consumer string `json:"consumer"`
			Paused   bool   `json:"paused"`
		}{consumer, paused})
	}
	in.out.linef(outcome, consumer)
	return nil
}

func (in *invocation) unsubscribe(ctx context.Context) error {
	consumer, err := in.subject("consumer", in.filter.Consumer)
	if err != nil {
		return err
	}
	from := "every type"
	if in.filter.Type != "" {
		from = in.filter.Type
	}
	if !in.yes {
		// This read finds a mistyped name before the user is asked to confirm it.
		if _, _, err := in.client.DeadLetters(ctx, admin.DeadFilter{Consumer: consumer}, admin.Page{Limit: 1}); err != nil {
			return err
		}
		return unconfirmed("this would unsubscribe %s from %s and discard, for good, those messages that it has not finished, dead letters included", consumer, from)
	}
	progress := in.out.progress()
	req := admin.UnsubscribeRequest{Consumer: consumer, Type: in.filter.Type, Force: in.force}
	discarded, err := in.client.Unsubscribe(ctx, req, func(n int64) {
		if n >= 500 {
			progress("Discarded %s so far…", human.Number(n))
		}
	})
	switch {
	case err != nil:
		return in.stopped(err, "Discarded", discarded)
	case in.json:
		return writeJSON(in.out, struct {
			Consumer  string `json:"consumer"`
			Discarded int64  `json:"discarded"`
		}{consumer, discarded})
	}
	in.out.linef("Unsubscribed %s from %s, and discarded %s.", consumer, from, human.Count(discarded, "unfinished message"))
	return nil
}

// stopped tells how far work in batches got before err ended it.
func (in *invocation) stopped(err error, did string, done int64) error {
	if done > 0 {
		in.out.notef("%s at least %s before stopping. Run the command again for the rest.", did, human.Number(done))
	}
	return err
}
