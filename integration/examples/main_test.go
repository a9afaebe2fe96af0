// Package examples_test builds the example programs and uses them as a reader
// would. It also runs the code that docs/transactions.md quotes.
package examples_test

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// patience bounds every wait for something that must happen.
const patience = time.Minute

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// build compiles an example and returns the program's path.
func build(t *testing.T, name string) string {
	t.Helper()
	if testing.Short() {
		t.Skip("-short leaves out the tests that build a program")
	}
	source := filepath.Join("..", "..", "examples", name)
	// Reading the folder tells go test's cache that the result depends on it.
	_, err := os.ReadDir(source)
	check(t, err)
	dir := t.TempDir()
	if out, err := exec.CommandContext(t.Context(), "go", "build", "-o", dir, source).CombinedOutput(); err != nil {
		t.Fatalf("go build: %v\n%s", err, out)
	}
	return filepath.Join(dir, name)
}

// process is a running example.
type process struct {
	t      *testing.T
	cmd    *exec.Cmd
	tmp    string // its TMPDIR
	exited chan struct{}
	wrote  chan struct{}

	mu  sync.Mutex
	out strings.Builder
}

func start(t *testing.T, program string, args ...string) *process {
	t.Helper()
	ctx, kill := context.WithTimeout(t.Context(), 2*patience)
	p := &process{t: t, cmd: exec.CommandContext(ctx, program, args...), tmp: t.TempDir(), exited: make(chan struct{}), wrote: make(chan struct{}, 1)}
	p.cmd.Stdout, p.cmd.Stderr, p.cmd.Env = p, p, append(os.Environ(), "TMPDIR="+p.tmp)
	t.Cleanup(kill)
	check(t, p.cmd.Start())
	go func() {
		defer close(p.exited)
		_ = p.cmd.Wait() // wantExit reads the result
	}()
	t.Cleanup(func() { <-p.exited })
	return p
}

func (p *process) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	select {
	case p.wrote <- struct{}{}:
	default:
	}
	return p.out.Write(b)
}

func (p *process) output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.out.String()
}

// await waits for the output to match, and returns the pattern's last group.
func (p *process) await(pattern string) string {
	p.t.Helper()
	re, deadline := regexp.MustCompile(pattern), time.After(patience)
	for over := false; ; {
		if m := re.FindStringSubmatch(p.output()); m != nil {
			return m[len(m)-1]
		} else if over {
			p.t.Fatalf("the output does not match %q:\n%s", pattern, p.output())
		}
		select {
		case <-p.wrote:
		case <-p.exited:
			over = true
		case <-deadline:
			over = true
		}
	}
}

func (p *process) wantExit(code int) {
	p.t.Helper()
	<-p.exited
	if got := p.cmd.ProcessState.ExitCode(); got != code {
		p.t.Fatalf("exit code %d, want %d:\n%s", got, code, p.output())
	}
}

func (p *process) terminate() {
	p.t.Helper()
	if runtime.GOOS == "windows" {
		p.t.Skip("the rest of this test needs SIGTERM, which a process on Windows cannot be sent")
	}
	check(p.t, p.cmd.Process.Signal(syscall.SIGTERM))
	p.wantExit(0)
}

type answer struct {
	status     int
	retryAfter string
	body       string
	ID, Error  string
}

// send makes a request, with these pairs of header name and value.
func send(ctx context.Context, method, url, body string, headers ...string) (answer, error) {
	req, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if err != nil {
		return answer{}, err
	}
	req.Close = true
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	res, err := http.DefaultClient.Do(req)
	if err != nil {
		return answer{}, err
	}
	defer res.Body.Close()
	data, err := io.ReadAll(res.Body)
	a := answer{status: res.StatusCode, retryAfter: res.Header.Get("Retry-After"), body: string(data)}
	if err == nil && res.Header.Get("Content-Type") == "application/json" {
		err = json.Unmarshal(data, &a)
	}
	return a, err
}

func expect(t *testing.T, status int, method, url, body string, headers ...string) answer {
	t.Helper()
	a, err := send(t.Context(), method, url, body, headers...)
	check(t, err)
	if a.status != status {
		t.Fatalf("%s %s %.80s: got %d %s, want %d", method, url, body, a.status, a.body, status)
	}
	return a
}

type badRequest struct {
	method, path, body string
	status             int
	says               string
}

func expectRefusals(t *testing.T, url string, requests []badRequest) {
	t.Helper()
	for _, r := range requests {
		if a := expect(t, r.status, r.method, url+r.path, r.body); !strings.Contains(a.Error, r.says) {
			t.Errorf("%s %s %.80s: the answer %s does not say %q", r.method, r.path, r.body, a.body, r.says)
		}
	}
}

func TestQuickstart(t *testing.T) {
	t.Parallel()
	p := start(t, build(t, "quickstart"))
	p.wantExit(0)
	p.await(`^welcome, ada@example.com\n$`)
}
