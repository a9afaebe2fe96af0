package store

// Expiry marks a store that keeps [Message.TTL] and [Message.DueAt], and that takes the
// [Expire] action. A message with a TTL expires at DueAt plus TTL, by the store's clock.
//
// [Store.Claim] never returns a delivery whose message has expired. When it meets one that
// it could otherwise lease, it ends it as [Expired], which moves its key's line on, and
// counts it in [ClaimResult.Expired]. Such a delivery takes no token and no place of a
// [Limit], so live work does not wait for a backlog of expired work to pass a rate. A store
// may end only some of them in one claim, and then reports [ClaimResult.More].
//
// A dead letter does not expire. Once it has been replayed, that delivery never does.
type Expiry interface {
	// KeepsExpiry does nothing.
	KeepsExpiry()
}
