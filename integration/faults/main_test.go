//go:build unix

// Package faults puts real servers and real processes through real faults, and
// has the ledger judge the result. Everything runs on loopback and is started by
// the tests; a worker process is this test binary, run again.
package faults

import (
	"flag"
	"fmt"
	"os"
	"testing"

	"github.com/msgflux-go/msgflux/internal/pgtest"
)

func TestMain(m *testing.M) {
	if encoded := os.Getenv(specVariable); encoded != "" {
		if err := workerMain(encoded); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	// These tests mostly wait for leases and deadlines, so more of them fit than
	// there are CPUs. The command line still overrides this.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	pgtest.Main(m)
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
