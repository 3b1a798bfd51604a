// Package raft is the protocol of one replica. Section numbers such as §5.2 are those
// of the extended Raft paper (Ongaro and Ousterhout, 2014), and "thesis" is Ongaro's
// dissertation of the same year.
//
//	election.go     votes (§5.2, §5.4.1), PreVote (thesis §9.6), leader stickiness (thesis §4.2.3)
//	leader.go       a leader's term, and its check for a quorum (thesis §6.2)
//	replication.go  sending entries and committing them (§5.3, §5.4.2)
//	follower.go     receiving entries (§5.3)
//	membership.go   joint consensus (§6), whose configurations are in config.go
//	log.go          the log, and with it the configuration in effect
//	snapshot.go     installing snapshots (§7); catchup.go avoids them where it can
//	read.go         linearizable reads (thesis §6.4)
//	transfer.go     leadership transfer (thesis §3.10)
//	storage.go      what must be durable before a message may be sent (Figure 2)
//	sleep.go, split.go, removal.go   what many shards on one host need beyond the paper
//	force.go        the lossy way out when a quorum is gone for good, which is no part of Raft
//
// The package has no I/O, clock, goroutine or global randomness. A [Node] is driven by
// its owner:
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
