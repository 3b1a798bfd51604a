// Package hashiraft runs a state machine that was written for github.com/hashicorp/raft,
// unchanged, as a shard. [NewKind] wraps the FSM, and [Import] starts a shard from the
// old cluster's last snapshot.
//
// It is a module of its own, so that other programs do not depend on hashicorp/raft.
package hashiraft
