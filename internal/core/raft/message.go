package raft

import "github.com/rafthost/raft-host/shard"

// A ReplicaID names a member within its shard. IDs rise, and one that a committed
// configuration has named is never reused. One whose entry is overwritten may be.
type ReplicaID uint64

// An Addr is a replica and the host to which it is bound.
type Addr struct {
	Replica ReplicaID
	Host    shard.HostID
}

// A Position is a place in a log.
type Position struct{ Index, Term uint64 }

// covers reports whether a log that ends at p is at least as up to date as one
// that ends at q (§5.4.1).
func (p Position) covers(q Position) bool {
	return p.Term > q.Term || p.Term == q.Term && p.Index >= q.Index
}

// An EntryKind says what an entry holds.
type EntryKind uint8

// The kinds of entry. The protocol looks only into EntryConfig.
const (
	EntryEmpty    EntryKind = iota // opens a leader's term
	EntryConfig                    // Config
	EntryCommands                  // Data: a run of commands
	EntryChecksum                  // asks every replica to hash its state
	EntrySplit                     // Data: a new shard, made of part of this one
)

// An Entry is one record of the log. Its Data and Config are never changed.
type Entry struct {
	Index, Term uint64
	Kind        EntryKind
	Data        []byte
	Config      *Config

	end int64 // in a log, the running byte count through this entry
}

// entryOverhead is about what an entry costs in memory besides its data.
const entryOverhead = 64

// Size is what the entry counts against byte budgets.
func (e *Entry) Size() int64 { return int64(len(e.Data)) + entryOverhead }

// A SnapshotMeta is the point of the log that a snapshot stands for.
type SnapshotMeta struct {
	Position
	// Config is the configuration as of Index, which may be joint.
	Config *Config
}

// A MessageKind says what a message asks or answers.
type MessageKind uint8

// The kinds of message, with the fields that each uses besides Term.
const (
	MsgPreVote        MessageKind = iota + 1 // Last; Term is the one that would be sought
	MsgPreVoteReply                          // Granted
	MsgVote                                  // Last, Transfer
	MsgVoteReply                             // Granted
	MsgAppend                                // Prev, Entries, Commit, MinMatch, Pinned
	MsgAccept                                // Match
	MsgReject                                // Prev as it was offered, Last
	MsgHeartbeat                             // Commit, MinMatch, Round
	MsgHeartbeatReply                        // Round
	MsgSnapshot                              // SnapshotMeta, Splits
	MsgTimeoutNow                            // Pinned
	MsgSleep                                 // Commit, MinMatch
	MsgWake                                  // Last, if it knows no leader; see onWake; To.Replica may be zero, for any
	MsgResign                                // the sender does not lead Term
	MsgRemoved                               // Splits, Last as far as is committed; a committed configuration has dropped To
)

// A Message goes from one replica to another. It may be lost, repeated or late.
type Message struct {
	Kind         MessageKind
	Granted      bool // the vote is given
	Transfer     bool // the election was ordered by a leader, so leader stickiness yields
	Pinned       bool // an operator chose the next leader, so balancing leaves it be; or an append is needed despite a low disk
	From, To     Addr
	Term         uint64
	Prev         Position // the entry before Entries
	Last         Position // the sender's last entry that could matter to the receiver
	Commit       uint64   // the receiver may commit up to here
	MinMatch     uint64   // every member holds the log up to here
	Match        uint64   // the sender durably holds the leader's log up to here
	Round        uint64   // the leader's read round
	Entries      []Entry
	SnapshotMeta *SnapshotMeta
	Splits       []Position // committed splits, which the receiver must not skip if it holds them
}

// CreatesReplica reports whether a message of this kind brings its receiver into being
// on a host that has never held it.
func (k MessageKind) CreatesReplica() bool {
	return k == MsgPreVote || k == MsgVote || k == MsgAppend || k == MsgHeartbeat
}

// fromLeader reports whether only the leader of the message's term sends this kind.
func (k MessageKind) fromLeader() bool {
	return k == MsgAppend || k == MsgHeartbeat || k == MsgSnapshot || k == MsgTimeoutNow || k == MsgSleep
}
