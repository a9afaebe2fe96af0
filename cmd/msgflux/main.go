// Command msgflux looks into a msgflux store and repairs it: it shows who is in
// trouble, finds and acts on messages, replays dead letters, pauses consumers and
// serves the dashboard. Run "msgflux help" for its commands.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
)

// The exit codes. Scripts rely on them.
const (
	exitFailure     = 1
	exitUsage       = 2
	exitNotFound    = 3
	exitRefused     = 4
	exitTrouble     = 5
	exitWrongState  = 6
	exitInterrupted = 130
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	os.Exit(run(ctx, os.Args[1:], os.Getenv("MSGFLUX_STORE"), os.Stdout, os.Stderr))
}

// invocation is one run of a command.
type invocation struct {
	options
	arg    string // the command's argument, if it takes one
	client *admin.Client
	out    *output
}

func run(ctx context.Context, args []string, defaultStore string, stdout, stderr io.Writer) int {
	in := &invocation{options: options{store: defaultStore}, out: &output{stdout: stdout, stderr: stderr}}
	err := in.run(ctx, args)
	if err == nil {
		err = in.out.err
	}
	if err == nil {
		return 0
	}
	code := exitCode(err)
	if code == exitFailure && ctx.Err() != nil {
		code, err = exitInterrupted, errors.New("interrupted")
	}
	text := strings.TrimPrefix(withoutSecrets(err.Error(), args), "admin: ")
	fmt.Fprintln(stderr, "msgflux:", human.Line(text))
	return code
}

func (in *invocation) run(ctx context.Context, args []string) error {
	cmd, err := in.parse(args)
	switch {
	case err != nil:
		return err
	case in.help:
		in.printHelp(cmd)
		return nil
	case cmd.opensStore:
		return cmd.run(in, ctx)
	}
	target, err := parseTarget(in.store, in.schema)
	if err != nil {
		return err
	}
	st, err := target.open(ctx, false)
	if err != nil {
		return err
	}
	defer st.Close()
	if in.client, err = admin.New(st); err != nil {
		return err
	}
	return explained(cmd.run(in, ctx))
}

// explained puts a plain sentence before the driver's words, if the store has failed.
func explained(err error) error {
	if _, ofStore := errors.AsType[admin.StoreError](err); !ofStore {
		return err
	}
	summary, detail := human.Failure(err)
	return exitError{exitFailure, summary + " Details: " + detail}
}

// exitError is an error of the command's own, with its exit code.
type exitError struct {
	code int
	text string
}

func (e exitError) Error() string { return e.text }

func usagef(format string, args ...any) error {
	return exitError{exitUsage, fmt.Sprintf(format, args...)}
}

// unconfirmed says what a command would have destroyed.
func unconfirmed(format string, args ...any) error {
	return exitError{exitRefused, fmt.Sprintf(format, args...) + "; add --yes to go ahead"}
}

func exitCode(err error) int {
	own, isOwn := errors.AsType[exitError](err)
	switch {
	case isOwn:
		return own.code
	case errors.Is(err, admin.ErrInvalid):
		return exitUsage
	case errors.Is(err, admin.ErrNotFound):
		return exitNotFound
	case errors.Is(err, admin.ErrServed):
		return exitRefused
	case errors.Is(err, admin.ErrWrongState):
		return exitWrongState
	}
	return exitFailure
}
