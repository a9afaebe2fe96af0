package examples_test

import (
	"os"
	"strconv"
	"strings"
	"testing"
)

func TestWebhooks(t *testing.T) {
	t.Parallel()
	p := start(t, build(t, "webhooks"))
	p.wantExit(0)

	// globex published after acme's backlog, and did not wait for it.
	p.await(`(?s)acme +800 webhooks published.*globex +5 webhooks published.*globex +all 5 delivered.*acme +all 800 delivered`)
	// Without a hold, each of the 50 webhooks would have called the failing endpoint at least once.
	for customer, status := range map[string]string{"initech": "503", "hooli": "429"} {
		refused, err := strconv.Atoi(p.await(`(?s)` + customer + ` +on hold: the endpoint answered ` + status + `.*` + customer + ` +all 50 delivered; calls refused: (\d+)`))
		if err != nil || refused == 0 || refused > 20 {
			t.Errorf("%s refused %d calls, want 1 to 20: %v", customer, refused, err)
		}
	}
	p.await("a dead letter: the endpoint answered 400")
	if strings.Count(p.output(), "dead letter") != 1 {
		t.Errorf("want only the bad webhook as a dead letter:\n%s", p.output())
	}
	if left, err := os.ReadDir(p.tmp); err != nil || len(left) > 0 {
		t.Errorf("left in the temporary folder: %v, %v", left, err)
	}
}
