package cluster

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
)

// guard is a shell that waits for the end of its input, then stops the server
// and removes its folder. Only this process holds the other end of that pipe, so
// Close, a panic, a timeout and kill -9 all clean up in the same way.
type guard struct {
	// release ends the input and waits for the cleaning.
	release func() error
}

func startGuard(c *Cluster) (*guard, error) {
	cmd := guardCommand()
	cmd.Dir = filepath.Dir(c.dir)
	cmd.Env = append(os.Environ(), "PG_CTL="+filepath.Join(c.bin, "pg_ctl"), "PGDATA="+c.data(), "CLUSTER_DIR="+c.dir)
	cmd.SysProcAttr = c.owner.attributes()
	input, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return &guard{release: sync.OnceValue(func() error { return errors.Join(input.Close(), cmd.Wait()) })}, nil
}
