package starve

import (
	"os"
	"path/filepath"
	"testing"
	"time"
)

// watch does what the renewal of a lease does, over and over: it sleeps, and writes
// to the disk. The function that it returns ends that, and reports the longest
// time by which a round was late.
func watch(t testing.TB) (longestStall func() time.Duration) {
	t.Helper()
	file, err := os.Create(filepath.Join(t.TempDir(), "pulse"))
	if err != nil {
		t.Fatal(err)
	}
	const interval = 100 * time.Millisecond
	stop, result := make(chan struct{}), make(chan time.Duration)
	go func() {
		var longest time.Duration
		for last, stopped := time.Now(), false; !stopped; {
			select {
			case <-stop:
				stopped = true
			case <-time.After(interval):
				// A write that fails is quick, and so excuses nothing.
				_, _ = file.WriteAt([]byte{1}, 0)
				_ = file.Sync()
			}
			now := time.Now()
			longest, last = max(longest, now.Sub(last)-interval), now
		}
		_ = file.Close()
		result <- longest
	}()
	return func() time.Duration {
		close(stop)
		return <-result
	}
}
