// Package turns has the arithmetic that a store needs for [store.Sharing]: token
// buckets, and the order in which tenants take turns. It reads no clock and takes no lock.
package turns

import (
	"math"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// MaxWait is the longest wait that a bucket reports. It can be added to the present
// time in Unix nanoseconds without overflow.
const MaxWait = 100 * 365 * 24 * time.Hour

// Bucket is the state of one rate. The zero Bucket is full, so a store need not keep
// one that has filled up. Under a limit without a rate, a bucket never runs out.
type Bucket struct {
	// Tokens is what it held at the time At. It is negative in debt.
	Tokens float64
	At     time.Time
}

// Available returns how many whole tokens the bucket holds, up to [math.MaxInt32].
func (b Bucket) Available(l store.Limit, now time.Time) int {
	if l.PerSecond == 0 {
		return math.MaxInt32
	}
	return int(max(0, min(b.level(l, now), math.MaxInt32)))
}

// Take removes n tokens. It takes them even if that puts the bucket in debt.
func (b *Bucket) Take(l store.Limit, now time.Time, n int) {
	if l.PerSecond == 0 {
		return
	}
	b.Tokens = b.level(l, now) - float64(n)
	if now.After(b.At) { // a clock that was set back must not earn the same time twice
		b.At = now
	}
}

// UntilToken returns the time until the bucket holds a whole token. It is zero only
// if the bucket holds one now.
func (b Bucket) UntilToken(l store.Limit, now time.Time) time.Duration {
	return b.until(l, now, 1)
}

// UntilFull returns the time until the bucket is as good as a new one.
func (b Bucket) UntilFull(l store.Limit, now time.Time) time.Duration {
	return b.until(l, now, l.Capacity())
}

// Spend is [store.Sharing.Spend] on the two buckets.
func Spend(share store.Share, consumer, tenant *Bucket, now time.Time) store.SpendResult {
	ofConsumer, ofTenant := consumer.UntilToken(share.Consumer, now), tenant.UntilToken(share.Tenant, now)
	if share.Consumer.PerSecond > 0 && ofTenant > ofConsumer+store.SpendLead {
		return store.SpendResult{Wait: ofTenant - store.SpendLead, Unpaid: true}
	}
	consumer.Take(share.Consumer, now, 1)
	tenant.Take(share.Tenant, now.Add(ofConsumer), 1)
	return store.SpendResult{Wait: max(ofConsumer, ofTenant)}
}

// level returns the tokens that the bucket holds at the given time.
func (b Bucket) level(l store.Limit, now time.Time) float64 {
	if b.At.IsZero() {
		return l.Capacity()
	}
	// The conversion forbids a fused multiply-add, so that all processors round alike.
	gained := float64(max(0, now.Sub(b.At).Seconds()) * l.PerSecond)
	return min(b.Tokens+gained, l.Capacity())
}

func (b Bucket) until(l store.Limit, now time.Time, tokens float64) time.Duration {
	if l.PerSecond == 0 || b.level(l, now) >= tokens {
		return 0
	}
	nanoseconds := (tokens-b.Tokens)/l.PerSecond*float64(time.Second) - float64(now.Sub(b.At))
	wait := time.Duration(max(1, min(nanoseconds, float64(MaxWait))))
	// Rounding may have left the wait a little short, and the token must be there after it.
	for step := time.Nanosecond; wait < MaxWait && b.level(l, now.Add(wait)) < tokens; step *= 2 {
		wait += step
	}
	return min(wait, MaxWait)
}
