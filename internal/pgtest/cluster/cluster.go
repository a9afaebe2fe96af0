// Package cluster runs throw-away PostgreSQL servers from the locally installed
// binaries, for tests and benchmarks. A server listens on a free loopback port,
// trusts every client, and is stopped and removed when this process ends,
// however it ends.
package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

const (
	host = "127.0.0.1"
	// portTries covers another process taking a port between our look and the
	// server's bind.
	portTries = 3
)

// Cluster is one server and its data. URL and Addr are safe at any time; the
// other methods must not overlap each other.
type Cluster struct {
	bin   string // folder of the server's programs
	dir   string // holds the data folder and the log
	owner account
	guard *guard
	port  int
}

// Start creates a cluster and returns once it accepts connections. Each setting
// has the form "fsync=off"; all others keep their stock values. Without server
// binaries the error wraps [ErrNotInstalled]. ctx bounds the start only.
func Start(ctx context.Context, settings ...string) (*Cluster, error) {
	for _, s := range settings {
		if !strings.Contains(s, "=") {
			return nil, fmt.Errorf("cluster: setting %q is not of the form name=value", s)
		}
	}
	bin, err := findBinaries()
	if err != nil {
		return nil, err
	}
	return launch(ctx, bin, settings, "initdb", "--username=postgres", "--auth=trust",
		"--encoding=UTF8", "--no-locale", "--no-sync")
}

// launch has program fill a new data folder, and starts a server on it.
func launch(ctx context.Context, bin string, settings []string, program string, args ...string) (_ *Cluster, err error) {
	c := &Cluster{bin: bin}
	if c.owner, err = serverAccount(); err != nil {
		return nil, fmt.Errorf("cluster: find a user to run the server: %w", err)
	}
	if c.dir, err = os.MkdirTemp("", "msgflux-pg-"); err != nil {
		return nil, fmt.Errorf("cluster: %w", err)
	}
	if err := c.owner.own(c.dir); err != nil {
		return nil, errors.Join(fmt.Errorf("cluster: %w", err), os.Remove(c.dir))
	}
	if c.guard, err = startGuard(c); err != nil {
		return nil, errors.Join(fmt.Errorf("cluster: start the guard: %w", err), os.Remove(c.dir))
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, c.Close())
		}
	}()
	if err := c.run(ctx, program, append(args, "--pgdata", c.data())...); err != nil {
		return nil, err
	}
	if err := c.configure(append([]string{"listen_addresses=" + host, "unix_socket_directories="}, settings...)...); err != nil {
		return nil, err
	}
	for try := 1; ; try++ {
		if c.port, err = freePort(); err != nil {
			return nil, err
		}
		if err := c.configure("port=" + strconv.Itoa(c.port)); err != nil {
			return nil, err
		}
		if err = c.start(ctx); err == nil {
			return c, nil
		}
		if try == portTries || ctx.Err() != nil {
			return nil, err
		}
	}
}

// Addr is the server's host and port.
func (c *Cluster) Addr() string { return net.JoinHostPort(host, strconv.Itoa(c.port)) }

// URL names the database "postgres", as the superuser "postgres".
func (c *Cluster) URL() string {
	return "postgres://postgres@" + c.Addr() + "/postgres?sslmode=disable"
}

// Crash stops the server in immediate mode, so that its next start recovers from
// the write-ahead log.
func (c *Cluster) Crash(ctx context.Context) error {
	return c.control(ctx, "stop", "--mode=immediate")
}

// Restart starts the server again on the same port, first stopping it in fast
// mode if it is running, and returns once it accepts connections.
func (c *Cluster) Restart(ctx context.Context) error {
	if c.control(ctx, "status") == nil {
		if err := c.control(ctx, "stop", "--mode=fast"); err != nil {
			return err
		}
	}
	return c.start(ctx)
}

// Close stops the server and removes its data. A repeat is harmless.
func (c *Cluster) Close() error {
	if err := c.guard.release(); err != nil {
		return fmt.Errorf("cluster: remove %s: %w", c.dir, err)
	}
	return nil
}

func (c *Cluster) data() string { return filepath.Join(c.dir, "data") }

func (c *Cluster) start(ctx context.Context) error {
	log := filepath.Join(c.dir, "server.log")
	if err := c.control(ctx, "start", "--log", log); err != nil {
		text, _ := os.ReadFile(log) // a server that never ran has no log
		return fmt.Errorf("%w\n%s", err, text[max(0, len(text)-2000):])
	}
	return nil
}

// configure appends to the file that the server reads last; its last line for a
// name wins.
func (c *Cluster) configure(settings ...string) error {
	file := filepath.Join(c.data(), "postgresql.auto.conf")
	text, err := os.ReadFile(file)
	if err != nil {
		return fmt.Errorf("cluster: %w", err)
	}
	escape := strings.NewReplacer(`'`, `''`, `\`, `\\`)
	for _, s := range settings {
		name, value, _ := strings.Cut(s, "=")
		text = fmt.Appendf(text, "%s = '%s'\n", name, escape.Replace(strings.TrimSpace(value)))
	}
	if err := os.WriteFile(file, text, 0o600); err != nil {
		return fmt.Errorf("cluster: %w", err)
	}
	return nil
}

func (c *Cluster) control(ctx context.Context, args ...string) error {
	return c.run(ctx, "pg_ctl", append(args, "--wait", "--pgdata", c.data())...)
}

func (c *Cluster) run(ctx context.Context, program string, args ...string) error {
	cmd := exec.CommandContext(ctx, filepath.Join(c.bin, program), args...)
	cmd.Dir = c.dir // the owner may be unable to enter our own folder
	cmd.SysProcAttr = c.owner.attributes()
	cmd.WaitDelay = time.Second // on Windows the server inherits pg_ctl's output
	out, err := cmd.CombinedOutput()
	if err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		return fmt.Errorf("cluster: %s %s: %w\n%s", program, args[0], errors.Join(err, ctx.Err()), out)
	}
	return nil
}

func freePort() (int, error) {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.ParseIP(host)})
	if err != nil {
		return 0, fmt.Errorf("cluster: find a free port: %w", err)
	}
	defer l.Close()
	return l.Addr().(*net.TCPAddr).Port, nil
}
