package postgres_test

import (
	"context"
	"crypto/rand"
	"errors"
	neturl "net/url"
	"strings"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/store"
)

func awaitHealth(t *testing.T, bus *msgflux.Bus, want string) {
	t.Helper()
	eventually(t, "Health said "+want, func() bool {
		err := bus.Health(t.Context())
		return err == nil && want == "nothing" || err != nil && strings.Contains(err.Error(), want)
	})
}

func TestHealthOnADatabaseThatTakesNoWrites(t *testing.T) {
	const reconnect = "; SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'ROLE'"
	for name, c := range map[string]struct{ harm, cure, symptom string }{
		"read-only": {
			"ALTER ROLE ROLE SET default_transaction_read_only = on; COMMIT" + reconnect,
			"ALTER ROLE ROLE RESET ALL; COMMIT" + reconnect, "read-only",
		},
		"rights revoked": {
			"REVOKE INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA msgflux FROM ROLE",
			"GRANT ALL ON ALL TABLES IN SCHEMA msgflux TO ROLE", "permission denied",
		},
	} {
		t.Run(name, func(t *testing.T) {
			url, role := pgtest.URL(t), "health_"+strings.ToLower(rand.Text())
			open(t, url)
			owner := newPool(t, url, 1)
			run := func(sql string) {
				t.Helper()
				sql = strings.NewReplacer("ROLE ROLE", "ROLE "+role, "ROLE", role).Replace(sql)
				_, err := owner.Exec(context.Background(), sql)
				check(t, err)
			}
			run(`CREATE ROLE ROLE LOGIN PASSWORD 'secret'; GRANT USAGE ON SCHEMA msgflux TO ROLE;
				GRANT ALL ON ALL TABLES IN SCHEMA msgflux TO ROLE; GRANT ALL ON ALL SEQUENCES IN SCHEMA msgflux TO ROLE`)
			t.Cleanup(func() { run("DROP OWNED BY ROLE; DROP ROLE ROLE") })
			as := must(neturl.Parse(url))
			as.User = neturl.UserPassword(role, "secret")

			in := newInbox()
			consumer := start(t, open(t, as.String()), in.register(t, "c", msgflux.AtLeastOnce))
			// With no loop that runs, only its publishes can tell this bus that it is failing.
			publisher := start(t, open(t, as.String()), nil, msgflux.WithPromotionInterval(time.Hour))
			check(t, publisher.Publish(t.Context(), order{1}))
			in.expect(t, 1)
			eventually(t, "the first order was finished", func() bool { return count(t, owner, "SELECT count(*) FROM msgflux.deliveries") == 0 })

			run(c.harm)
			awaitHealth(t, consumer, c.symptom)
			eventually(t, "a publish failed", func() bool { return publisher.Publish(t.Context(), order{2}, msgflux.NoWait()) != nil })
			awaitHealth(t, publisher, c.symptom)
			if err := publisher.Health(t.Context()); err == nil || !strings.Contains(err.Error(), "failing to publish") {
				t.Fatalf("got %v, want Health to name publishing", err)
			}

			run(c.cure)
			awaitHealth(t, consumer, "nothing")
			awaitHealth(t, publisher, "nothing")
		})
	}
}

func TestHealthOnAStandby(t *testing.T) {
	primary := pgtest.Cluster(t)
	open(t, primary.URL())
	standby := must(primary.Standby(t.Context()))
	t.Cleanup(func() { check(t, standby.Close()) })

	bus := start(t, open(t, standby.URL()), nil)
	awaitHealth(t, bus, "read-only")
	check(t, standby.Promote(t.Context()))
	awaitHealth(t, bus, "nothing")
}

func TestErrorTextThatTheDatabaseCannotHold(t *testing.T) {
	url, name := pgtest.URL(t), "latin1_"+strings.ToLower(rand.Text())
	owner := newPool(t, url, 1)
	must(owner.Exec(t.Context(), "CREATE DATABASE "+name+" TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'"))
	t.Cleanup(func() { must(owner.Exec(context.Background(), "DROP DATABASE "+name+" WITH (FORCE)")) })
	latin1 := must(neturl.Parse(url))
	latin1.Path = "/" + name

	st, in := open(t, withParam(t, latin1.String(), "client_encoding", "UTF8")), newInbox()
	bus := start(t, st, func(bus *msgflux.Bus) {
		check(t, msgflux.Register(bus, "c", msgflux.AtLeastOnce, func(_ context.Context, o order) error {
			if in <- o.ID; o.ID == 2 {
				return msgflux.Permanent(errors.New("5 € short"))
			}
			return nil
		}))
	}, msgflux.WithLease(time.Hour))
	check(t, msgflux.PublishBatch(t.Context(), bus, []order{{1}, {2}, {3}}))
	in.expect(t, 1, 2, 3)

	admin := st.Capabilities().Admin
	eventually(t, "every outcome was stored", func() bool { return must(admin.Consumers(t.Context()))[0].Processing == 0 })
	dead := must(admin.DeadLetters(t.Context(), store.DeadLettersRequest{Limit: 10}))
	if len(dead) != 1 || dead[0].Failure.Error != `5 \u20ac short` {
		t.Fatalf("got the dead letters %+v", dead)
	}
}
