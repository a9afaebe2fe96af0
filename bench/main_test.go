package main

import (
	"encoding/json"
	"encoding/xml"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux/internal/pgtest/cluster"
)

func TestMain(m *testing.M) {
	serveIfChild()
	m.Run()
}

func requireServer(t *testing.T, err error) {
	t.Helper()
	if errors.Is(err, cluster.ErrNotInstalled) && os.Getenv("CI") != "true" {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
}

// TestEveryWorkload shows that each one runs and has its messages handled. It says
// nothing about speed.
func TestEveryWorkload(t *testing.T) {
	t.Parallel()
	chart := filepath.Join(t.TempDir(), "chart.svg")
	var report strings.Builder
	requireServer(t, run(t.Context(), config{rounds: 1, scale: 0.002, chart: chart}, &report, io.Discard))

	for _, w := range workloads() {
		if !strings.Contains(report.String(), "## "+w.name+":") {
			t.Errorf("the report lacks %s", w.name)
		}
	}
	for _, mark := range []string{"not run", "failed", "NaN", "Inf"} {
		if strings.Contains(report.String(), mark) {
			t.Errorf("the report says %q:\n%s", mark, &report)
		}
	}

	svg, err := os.ReadFile(chart)
	if err != nil {
		t.Fatal(err)
	}
	var drawn struct {
		Bars []struct{} `xml:"g>g>rect"`
	}
	if err := xml.Unmarshal(svg, &drawn); err != nil || len(drawn.Bars) != 8*3 {
		t.Errorf("the chart has %d bars, want three in each of eight panels; error: %v", len(drawn.Bars), err)
	}
}

func TestProxyCountsStatements(t *testing.T) {
	t.Parallel()
	l, err := openLab(t.Context(), 1)
	requireServer(t, err)
	defer l.close()
	p, err := startProxy(t.Context(), l.server.Addr(), 0)
	if err != nil {
		t.Fatal(err)
	}
	conn, err := pgx.Connect(t.Context(), databaseURL(p.listener.Addr().String(), "postgres"))
	if err != nil {
		t.Fatal(err)
	}
	_, simpleErr := conn.Exec(t.Context(), "SELECT 1")
	_, longErr := conn.Exec(t.Context(), "SELECT length($1::text)", strings.Repeat("Q", 1<<20))
	_, lastErr := conn.Exec(t.Context(), "SELECT $1::int", 1)
	if err := errors.Join(simpleErr, longErr, lastErr, conn.Close(t.Context()), p.close(t.Context())); err != nil {
		t.Fatal(err)
	}
	if got := p.statements.Load(); got != 3 {
		t.Errorf("counted %d statements, want 3", got)
	}
}

func TestMessageSize(t *testing.T) {
	for _, size := range []int{usualSize, 4000, 60_000} {
		for _, id := range []int64{firstID, firstID + 987_654_321} {
			if encoded, err := json.Marshal(newMessage(id, size)); len(encoded) != size {
				t.Errorf("message %d has %d bytes, want %d; error: %v", id, len(encoded), size, err)
			}
		}
	}
}

func TestFlags(t *testing.T) {
	for want, c := range map[string]config{
		"-run: ":              {rounds: 1, scale: 1, pattern: "("},
		"matches no workload": {rounds: 1, scale: 1, pattern: "nothing"},
		"-rounds":             {scale: 1},
		"-scale":              {rounds: 1, scale: 2},
		"-only":               {rounds: 1, scale: 1, only: "river"},
	} {
		_, err := c.choose()
		wantError(t, err, want)
	}
	chosen, err := config{rounds: 1, scale: 1, pattern: "^pub-64$", only: "msgflux"}.choose()
	if err != nil || len(chosen) != 1 || len(chosen[0].entrants) != 1 || chosen[0].entrants[0].label != labelFlux {
		t.Errorf("-run and -only chose %+v; error: %v", chosen, err)
	}
}
