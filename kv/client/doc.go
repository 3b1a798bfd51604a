// Package client is the Go client of the key-value store.
//
// A [Client] sends each request straight to its shard's leader, or to any host
// that it can reach, and retries through elections, moves and restarts until
// its context ends. A write takes effect once however often it is retried.
// Calls that are made at the same time share a message to each host, so the
// way to high throughput is one Client and many goroutines.
//
// [Client.Watch] follows the changes of keys. On top of it, [Client.Lock],
// [Client.Campaign] and [Client.Register] each give a [Lease].
//
// After an error that is a [shard.ErrOutcomeUnknown], a write may have taken
// effect, or may yet. After any other error it certainly did not. The store's
// own refusals are the [ops.Refusal] values.
package client
