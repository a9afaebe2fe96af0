package main

import (
	"errors"
	"flag"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

const defaultPort = 8484

// options holds every command's flags. One set serves them all, so that flags
// can be read before the command is known.
type options struct {
	store, schema, dialect, key, prefix  string
	tenant                               *string // nil unless given, since the empty name is a tenant too
	filter                               admin.DeadFilter
	page                                 admin.Page
	port                                 int
	help, json, yes, force, sql, actions bool
	showCredentials, check               bool
	state                                store.State
}

func (o *options) flagSet() *flag.FlagSet {
	flags := flag.NewFlagSet("msgflux", flag.ContinueOnError)
	flags.SetOutput(io.Discard)

	// An unset shell variable or a second value would silently change what a
	// filter selects, so both are refused.
	once := func(name, usage string, set func(string) error) {
		given := false
		flags.Func(name, usage, func(text string) error {
			switch {
			case given:
				return errors.New("the flag is given twice")
			case strings.HasPrefix(text, "--") && flags.Lookup(text[2:]) != nil:
				return errors.New("its value is missing")
			}
			given = true
			return set(text)
		})
	}
	value := func(name, usage string, set func(string) error) {
		once(name, usage, func(text string) error {
			if text == "" {
				return errors.New("it is empty")
			}
			return set(text)
		})
	}
	text := func(to *string, name, usage string) {
		value(name, usage, func(text string) error { *to = text; return nil })
	}
	now := time.Now()
	moment := func(to *time.Time, name, usage string) {
		value(name, usage, func(text string) (err error) { *to, err = human.ParseTime(text, now); return err })
	}

	text(&o.store, "store", "the `STORE`: a PostgreSQL URL or key=value settings, or a SQLite path (default $MSGFLUX_STORE)")
	text(&o.schema, "schema", "the PostgreSQL schema's `NAME` (default msgflux)")
	text(&o.dialect, "dialect", "the `KIND` of SQL to print without a store: postgres or sqlite")
	text(&o.key, "key", "only messages with this `KEY`")
	text(&o.filter.ID, "id", "only the message with this `ID`")
	text(&o.filter.Consumer, "consumer", "only the consumer with this `NAME`")
	text(&o.filter.Type, "type", "only messages of the type with this `NAME`")
	text(&o.filter.ErrorContains, "error", "only those whose last error contains this `TEXT`, in the same case")
	text(&o.filter.Group, "group", "only the group with this `ID`, from \"dead groups\"")
	text(&o.prefix, "prefix", "only tenants whose name starts with this `TEXT`")
	once("tenant", "only the tenant with this `NAME`; \"\" is that of messages without one", func(text string) error { o.tenant = &text; return nil })
	text(&o.page.Cursor, "cursor", "continue from the `CURSOR` that the run before gave")
	moment(&o.filter.Since, "since", "only from this `TIME` on")
	moment(&o.filter.Until, "until", "only before this `TIME`")
	value("state", "only those in this `STATE`: waiting, running, retrying, blocked or dead", func(text string) (err error) {
		o.state, err = human.ParseState(text)
		return err
	})
	value("limit", "show at most `N` (default 50, up to 1000; for messages 20, up to 100)", func(text string) (err error) {
		if o.page.Limit, err = strconv.Atoi(strings.TrimSpace(text)); err != nil || o.page.Limit < 1 {
			return errors.New("it must be a whole number from 1, in digits alone")
		}
		return nil
	})
	flags.IntVar(&o.port, "port", defaultPort, "listen on this `PORT`, or on any free one if 0 (default "+strconv.Itoa(defaultPort)+")")
	flags.BoolVar(&o.filter.All, "all", false, "take every dead letter when there is no filter")
	flags.BoolVar(&o.json, "json", false, "print JSON, for scripts")
	flags.BoolVar(&o.yes, "yes", false, "confirm what cannot be undone")
	flags.BoolVar(&o.check, "check", false, "exit with code 5 if any consumer is in trouble")
	flags.BoolVar(&o.force, "force", false, "go ahead although a live process serves it")
	flags.BoolVar(&o.sql, "sql", false, "print the SQL, without opening the store")
	flags.BoolVar(&o.actions, "actions", false, "allow changes, such as replaying, pausing, cancelling and erasing")
	flags.BoolVar(&o.showCredentials, "show-credentials", false, "show headers such as Authorization, which are otherwise hidden")
	flags.BoolVar(&o.help, "help", false, "")
	flags.BoolVar(&o.help, "h", false, "")
	return flags
}

// parse reads the command line. The command is nil only if help is wanted.
func (in *invocation) parse(args []string) (*command, error) {
	flags := in.flagSet()
	words, err := parseAnywhere(flags, args)
	if err != nil {
		return nil, usagef(`%v; see "msgflux help"`, err)
	}
	if len(words) > 0 && words[0] == "help" {
		in.help, words = true, words[1:]
	}
	if len(words) == 0 {
		if in.help = in.help || len(args) == 0; in.help {
			return nil, nil
		}
		return nil, usagef(`name a command; see "msgflux help"`)
	}
	cmd, rest, err := findCommand(words)
	if in.help {
		return cmd, nil
	}
	if err != nil {
		return nil, err
	}

	flags.Visit(func(f *flag.Flag) {
		if !slices.Contains(cmd.flagNames(), f.Name) {
			err = usagef(`%s has no flag --%s; see "msgflux help %[1]s"`, cmd.name, f.Name)
		}
	})
	// A stray word may be part of an unquoted password, so it is not repeated.
	switch {
	case len(rest) > 1 || len(rest) == 1 && cmd.arg == "":
		return nil, usagef(`too many arguments: the form is "msgflux %s [flags]"; see "msgflux help %s"`, cmd.usage(), cmd.name)
	case len(rest) == 1:
		in.arg = rest[0]
	}
	return cmd, err
}

// parseAnywhere reads flags wherever they stand, up to "--", and returns the
// other words.
func parseAnywhere(flags *flag.FlagSet, args []string) ([]string, error) {
	var words, literal []string
	if end := slices.Index(args, "--"); end >= 0 {
		args, literal = args[:end], args[end+1:]
	}
	for {
		if err := flags.Parse(args); err != nil {
			return nil, err
		}
		if flags.NArg() == 0 {
			return append(words, literal...), nil
		}
		words, args = append(words, flags.Arg(0)), flags.Args()[1:]
	}
}

// subject returns what a command acts on, be it given as the argument or by the
// flag that other commands use for it.
func (in *invocation) subject(what, byFlag string) (string, error) {
	if (in.arg == "") == (byFlag == "") {
		return "", usagef("name the %s, once", what)
	}
	return in.arg + byFlag, nil
}
