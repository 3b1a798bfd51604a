package shard

import "fmt"

// An ID names a shard: one Raft group. IDs are chosen by the application, are
// not zero, and are never used again once the shard is removed.
type ID uint64

// A HostID is the random identity of one host's data directory. A host that
// loses its disk comes back with another HostID, whatever its name. Zero means
// no host.
type HostID uint64

// String returns the identity as 16 hexadecimal digits.
func (h HostID) String() string { return fmt.Sprintf("%016x", uint64(h)) }

// A RequestID identifies a write across retries that the caller makes itself,
// perhaps through different hosts, so that it takes effect once.
type RequestID struct {
	// Client is a random, non-zero number that the caller keeps for its life.
	Client uint64
	// Seq is different for each of the client's writes, and starts at 1.
	Seq uint64
	// Floor is the lowest Seq whose result the client still awaits. The shard
	// forgets the results below it.
	Floor uint64
	// Since is a committed index of this shard, learned before the write was first
	// sent, such as the index of an earlier write. An index that has not committed, or
	// one of another shard, can let a retry run twice. Since must stay the same once
	// any attempt may have run. Zero is valid: see [ExpiredError].
	Since uint64
}
