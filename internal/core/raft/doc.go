// Package raft is the protocol of one replica: Raft with PreVote, the quorum
// check, ReadIndex, leadership transfer, and the paper's joint consensus, in
// which a configuration takes effect when it is appended.
//
// The package has no I/O, clock, goroutine, global randomness or map. A [Node]
// is driven by its owner:
//
//	Step, Tick, Propose, …   tell it what happened
//	Flush                    lets a leader send what has piled up
//	TakeWrite                gives what must be stored
//	Synced                   tells it that a write is durable
//
// and speaks through its [Env]. Whatever depends on a write, such as a vote or
// an acknowledgement, leaves only after Synced.
//
// What the Env says of hosts (who is live, who has room) steers timing alone.
// No safety rule depends on it.
package raft
