package pgtest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/testcontainers/testcontainers-go"
	"github.com/testcontainers/testcontainers-go/modules/postgres"

	"github.com/msgflux-go/msgflux/internal/pgtest/cluster"
)

const (
	urlVariable    = "MSGFLUX_TEST_POSTGRES_URL"
	containerImage = "postgres:18-alpine"
	probeTimeout   = 10 * time.Second
)

// sharedSettings suit a server that no test crashes and many use at once.
var sharedSettings = []string{"fsync=off", "full_page_writes=off", "max_connections=400"}

// errUnavailable marks a source that this machine lacks, as opposed to one that
// it has and that failed.
var errUnavailable = errors.New("no PostgreSQL")

type server struct {
	url  string
	stop func() error // nil for a server that is not ours
}

// source is one way to get a server.
type source func(context.Context) (server, error)

// firstAvailable does not pass over a source that fails: tests would then run on
// another server than the one that was asked for.
func firstAvailable(ctx context.Context, sources ...source) (server, error) {
	var missing []error
	for _, start := range sources {
		s, err := start(ctx)
		if !errors.Is(err, errUnavailable) {
			return s, err
		}
		missing = append(missing, err)
	}
	return server{}, errors.Join(missing...)
}

func fromEnvironment(context.Context) (server, error) {
	address := strings.TrimSpace(os.Getenv(urlVariable))
	if address == "" {
		return server{}, fmt.Errorf("%w from the environment: set %s to a server's URL", errUnavailable, urlVariable)
	}
	return server{url: address}, nil
}

func fromBinaries(ctx context.Context) (server, error) {
	c, err := startCluster(ctx, sharedSettings...)
	if err != nil {
		return server{}, err
	}
	return server{url: c.URL(), stop: c.Close}, nil
}

func startCluster(ctx context.Context, settings ...string) (*cluster.Cluster, error) {
	c, err := cluster.Start(ctx, settings...)
	if errors.Is(err, cluster.ErrNotInstalled) {
		return nil, fmt.Errorf("%w from local binaries: %w", errUnavailable, err)
	}
	return c, err
}

// fromContainer relies on testcontainers' reaper to remove the container after a
// killed test binary.
func fromContainer(ctx context.Context) (server, error) {
	if err := probe(ctx, engineHealth); err != nil {
		return server{}, err
	}
	var args []string
	for _, setting := range sharedSettings {
		args = append(args, "-c", setting)
	}
	container, err := postgres.Run(ctx, containerImage, testcontainers.WithCmdArgs(args...), postgres.BasicWaitStrategies())
	return containerServer(ctx, container, err)
}

// containerServer takes the result of starting a container. One that was never
// created, as when its image cannot be pulled, counts as a missing server.
func containerServer(ctx context.Context, container *postgres.PostgresContainer, err error) (server, error) {
	if container == nil {
		return server{}, fmt.Errorf("%w from a container: Docker is up, but could not pull or create %s (%w)", errUnavailable, containerImage, err)
	}
	stop := func() error { return testcontainers.TerminateContainer(container) }
	var address string
	if err == nil {
		address, err = container.ConnectionString(ctx, "sslmode=disable")
	}
	if err != nil {
		return server{}, errors.Join(fmt.Errorf("start %s: %w", containerImage, err), stop())
	}
	return server{url: address, stop: stop}, nil
}

// probe shields the tests from a health check that panics or ignores its
// context, as testcontainers' search for an engine can.
func probe(ctx context.Context, health func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	result := make(chan error, 1)
	go func() {
		defer func() {
			if r := recover(); r != nil {
				result <- fmt.Errorf("%v", r)
			}
		}()
		result <- health(ctx)
	}()
	var err error
	select {
	case err = <-result:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		return fmt.Errorf("%w from a container: start Docker (%w)", errUnavailable, err)
	}
	return nil
}

func engineHealth(ctx context.Context) error {
	provider, err := testcontainers.NewDockerProvider()
	if err != nil {
		return err
	}
	defer provider.Close()
	return provider.Health(ctx)
}
