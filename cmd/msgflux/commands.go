package main

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"strings"
)

type command struct {
	name    string
	arg     string // the name of its argument, if it takes one
	summary string
	details string
	flags   string // the names of its flags, besides commonFlags
	// opensStore is set for a command that needs no admin client.
	opensStore bool
	run        func(*invocation, context.Context) error
}

const (
	commonFlags = "store schema json"
	filterFlags = "consumer type error group id since until"

	timeHelp = `

A TIME is a duration ago (90s, 15m, 2h, 3d, 1w), a date, which means 00:00 UTC
(2026-03-14), or a time with its zone (2026-03-14T09:30:00+01:00).`
)

var commands = []command{{
	name: "stats", summary: "Show who is in trouble, and each consumer's backlog, rates, limits and holds",
	details: `Trouble comes first: dying (it has given messages up in the last 5 minutes),
failing, unserved (no live process handles one of its types), held (it waits for
a partner that is down), blocked (a dead letter holds a key) or behind (a message
has been due for a minute). The other statuses are paused, unsubscribed and ok.
Example: msgflux stats --check`,
	flags: "check", run: (*invocation).stats,
}, {
	name: "history", arg: "[CONSUMER]", summary: "Show what consumers have done, by the minute or the hour",
	details: `It shows the last hour, or up to 8 days with --since.
Example: msgflux history billing --since 1w` + timeHelp,
	flags: "consumer since", run: (*invocation).history,
}, {
	name: "deliveries", arg: "[CONSUMER]", summary: "List waiting, running, retrying and blocked messages, with their last errors",
	details: `They come in publish order. It needs a consumer or --key.
Example: msgflux deliveries billing --state retrying`,
	flags: "consumer key state limit cursor", run: (*invocation).deliveries,
}, {
	name: "tenants", arg: "CONSUMER", summary: "List the tenants that have the most waiting",
	details: `Example: msgflux tenants webhooks --limit 10`,
	flags:   "consumer limit", run: (*invocation).tenants,
}, {
	name: "periodic", summary: "List periodic messages, with their last and next run",
	details: `One that stays overdue is no longer defined by any running process.`,
	run:     (*invocation).periodic,
}, {
	name: "processes", summary: "List the live processes, and what each serves",
	details: `A name is the host, the process id and a random text.`,
	run:     (*invocation).processes,
}, {
	name: "held", arg: "CONSUMER", summary: "List a consumer's held tenants, by name",
	details: `A hold on the whole consumer is shown by "msgflux stats".
Example: msgflux held webhooks --prefix acme`,
	flags: "consumer prefix limit cursor", run: (*invocation).held,
}, {
	name: "show", arg: "ID-OR-KEY", summary: "Show a message and what each consumer has made of it",
	details: `A key shows its newest messages first, and then what they may be waiting for.
Finished messages are found until they are purged.
Example: msgflux show order-8812`,
	flags: "id key limit cursor show-credentials", run: (*invocation).show,
}, {
	name: "cancel", arg: "ID", summary: "Stop a scheduled, waiting, retrying or running message for good",
	details: `It stops for every consumer, or for one --consumer. A running handler has its
context cancelled. Example: msgflux cancel export-77 --yes`,
	flags: "id consumer yes", run: (*invocation).cancel,
}, {
	name: "run-now", arg: "ID", summary: "Make a retrying or scheduled message due now",
	details: `Example: msgflux run-now order-8812 --consumer billing`,
	flags:   "id consumer", run: (*invocation).runNow,
}, {
	name: "erase", summary: "Remove every message with an id or a key, and all that is stored about them",
	details: `It needs --id or --key. Running handlers are cancelled. If it is interrupted, run
it again. Example: msgflux erase --key customer-2041 --yes`,
	flags: "id key yes", run: (*invocation).erase,
}, {
	name: "backfill", arg: "CONSUMER", summary: "Give retained messages to one consumer, whether it has had them or not",
	details: `They go in publish order, and --since and --until bound the time of publishing.
If it is interrupted, it prints the flags that continue it.
Example: msgflux backfill search-index --since 3d --yes` + timeHelp,
	flags: "consumer type since until cursor yes", run: (*invocation).backfill,
}, {
	name: "dead groups", summary: "Count dead letters by consumer, type and cause",
	details: `A cause is the last error with its ids, numbers, addresses and times masked.
Give a group's id to the other dead commands as --group.
Example: msgflux dead groups --since 2h` + timeHelp,
	flags: filterFlags + " limit", run: (*invocation).deadGroups,
}, {
	name: "dead list", summary: "List dead letters, in publish order",
	details: `Example: msgflux dead list --consumer billing --error timeout` + timeHelp,
	flags:   filterFlags + " limit cursor", run: (*invocation).deadList,
}, {
	name: "dead replay", summary: "Deliver dead letters again",
	details: `Each goes, under its own id, only to the consumer that gave it up. It needs a
filter or --all, but no confirmation: --yes is accepted and changes nothing.
Example: msgflux dead replay --consumer billing` + timeHelp,
	flags: filterFlags + " all yes", run: (*invocation).deadReplay,
}, {
	name: "dead discard", summary: "Give up dead letters for good",
	details: `It needs a filter or --all. Without --yes it only counts them.
Example: msgflux dead discard --consumer billing --until 30d --yes` + timeHelp,
	flags: filterFlags + " all yes", run: (*invocation).deadDiscard,
}, {
	name: "scheduled list", summary: "List waiting scheduled messages, soonest first",
	details: `Example: msgflux scheduled list --type shop.ReviewRequested`,
	flags:   "type limit cursor", run: (*invocation).scheduledList,
}, {
	name: "scheduled cancel", arg: "ID", summary: "Stop a scheduled message for good",
	details: `Example: msgflux scheduled cancel review-8812 --yes`,
	flags:   "id yes", run: (*invocation).scheduledCancel,
}, {
	name: "pause", arg: "CONSUMER", summary: "Stop a consumer in every process",
	details: `Its messages go on being stored. Each process hands back those that it has fetched
but not started, so only running handlers finish.
Example: msgflux pause billing`,
	flags: "consumer", run: (*invocation).pause,
}, {
	name: "resume", arg: "CONSUMER", summary: "Let a paused or held consumer go on, or one held tenant",
	details: `Without --tenant it ends the pause and the hold on the whole consumer, and its held
tenants stay held. With --tenant it lifts only that tenant's hold.
Example: msgflux resume webhooks --tenant acme`,
	flags: "consumer tenant", run: (*invocation).resume,
}, {
	name: "unsubscribe", arg: "CONSUMER", summary: "End a consumer's subscriptions and discard its waiting work",
	details: `Its dead letters go too. It is refused while a live process serves the consumer.
Example: msgflux unsubscribe old-billing --yes`,
	flags: "consumer type force yes", run: (*invocation).unsubscribe,
}, {
	name: "migrate", summary: "Create or upgrade the store's tables, or print the SQL that does",
	details: `No other command creates or changes a schema or a file.
Example: msgflux migrate --sql --dialect postgres > msgflux.sql`,
	flags: "sql dialect", opensStore: true, run: (*invocation).migrate,
}, {
	name: "dashboard", summary: "Serve the dashboard on this machine only, until interrupted",
	details: `It listens on 127.0.0.1. The address that it prints holds a random token, which
is new at each start; whoever has that address can use the dashboard.
Example: msgflux dashboard --actions`,
	flags: "port actions show-credentials", run: (*invocation).dashboard,
}}

// findCommand takes a command's name off the front of words.
func findCommand(words []string) (*command, []string, error) {
	var alike []string
	for i, cmd := range commands {
		name := strings.Fields(cmd.name)
		if len(words) >= len(name) && slices.Equal(words[:len(name)], name) {
			return &commands[i], words[len(name):], nil
		}
		if name[0] == words[0] {
			alike = append(alike, name[1])
		}
	}
	if len(alike) > 0 {
		return nil, nil, usagef("%q is followed by one of: %s", words[0], strings.Join(alike, ", "))
	}
	return nil, nil, usagef(`there is no command %q; see "msgflux help"`, words[0])
}

func (c *command) flagNames() []string { return strings.Fields(c.flags + " " + commonFlags) }

func (c *command) usage() string { return strings.TrimSpace(c.name + " " + c.arg) }

const overviewHelp = `
Flags go before or after the command. "msgflux help COMMAND" lists a command's own.
Times are shown in UTC.

Exit codes:
  0  done                  3  no such consumer, type, message, group or schedule
  1  the store failed      4  refused: it needs --yes or --force
  2  wrong usage           5  stats --check found trouble
130  interrupted           6  the message has ended, or the action does not apply
`

// printHelp describes one command, or all of them if cmd is nil.
func (in *invocation) printHelp(cmd *command) {
	if cmd != nil {
		in.out.verbatim(fmt.Sprintf("%s.\n\nUsage: msgflux %s [flags]\n\n%s\n", cmd.summary, cmd.usage(), cmd.details))
		in.printFlags(cmd.flagNames())
		return
	}
	in.out.verbatim("msgflux looks into a MsgFlux store and repairs it.\n\nUsage: msgflux COMMAND [flags]\n\nCommands:\n")
	var rows [][]string
	for _, c := range commands {
		rows = append(rows, []string{"  " + c.usage(), c.summary})
	}
	in.out.table(rows)
	in.printFlags(strings.Fields(commonFlags))
	in.out.verbatim(overviewHelp)
}

func (in *invocation) printFlags(names []string) {
	flags := new(options).flagSet()
	var rows [][]string
	for _, name := range names {
		value, usage := flag.UnquoteUsage(flags.Lookup(name))
		rows = append(rows, []string{"  --" + name + " " + value, usage})
	}
	in.out.verbatim("\nFlags:\n")
	in.out.table(rows)
}
