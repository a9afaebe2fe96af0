package memstore_test

import (
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// BenchmarkBacklog passes one message through the store beside a backlog, whose
// size should hardly matter.
func BenchmarkBacklog(b *testing.B) {
	for _, kind := range []struct{ name, key string }{{"waiting", ""}, {"blocked", "stuck"}} {
		for _, size := range []int{100, 100_000} {
			b.Run(fmt.Sprintf("%s=%d", kind.name, size), func(b *testing.B) {
				f := newFixture(b)
				f.order(store.Ordered)
				n := 0
				for ; n < size; n++ {
					f.insert(message(strconv.Itoa(n), kind.key))
				}
				f.settle(f.claim(1)[0], store.Fail, time.Hour)
				for b.Loop() {
					n++
					f.insert(message(strconv.Itoa(n), ""))
					f.settle(f.claim(1)[0], store.Complete, 0)
					f.purge(0)
				}
			})
		}
	}
}
