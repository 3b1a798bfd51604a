package shard

import "strconv"

// A Phase is how far a change of members has come.
type Phase uint8

// The phases, in the order in which a change passes through them.
const (
	// Stable means that no change is under way.
	Stable Phase = iota
	// CatchUp means that a change is recorded and its newcomers are copying
	// the shard as learners. The old voters still decide alone.
	CatchUp
	// Joint means that every decision needs a majority of the old voters and a
	// majority of the new.
	Joint
)

// String returns "stable", "catch-up" or "joint".
func (p Phase) String() string {
	switch p {
	case Stable:
		return "stable"
	case CatchUp:
		return "catch-up"
	case Joint:
		return "joint"
	}
	return "phase " + strconv.Itoa(int(p))
}

// Membership is a shard's configuration.
type Membership struct {
	// Index is the log entry that holds the configuration.
	Index uint64
	// Committed is false while that entry could still be overwritten. The
	// configuration is in effect all the same.
	Committed bool
	// Phase is the stage of the change under way.
	Phase Phase
	// Voters are the hosts that vote. While Joint they are the new side.
	Voters []HostID
	// Outgoing is all of the old side while Joint, and otherwise empty.
	Outgoing []HostID
	// Learners get the log and do not vote. They include a change's newcomers.
	Learners []HostID
	// Target is where the change under way leads. It is zero while Stable.
	Target Change
}

// A Change names all the members that a shard should have. Hosts that it leaves
// out are removed.
type Change struct {
	// Voters is the new set of voters. It cannot be empty.
	Voters []HostID
	// Learners is the new set of learners.
	Learners []HostID
	// Hold keeps the shard joint until the change is finished by a call.
	Hold bool
	// IfIndex, unless zero, refuses the change when the shard's
	// Membership.Index is another. A change that is under way or done already
	// is not refused, so that a retry succeeds.
	IfIndex uint64
}

// Status is one replica's view of its shard.
type Status struct {
	// ID is the shard.
	ID ID
	// Kind names its state machine.
	Kind string
	// Host is the host whose view this is.
	Host HostID
	// Leader is the leader's host, or zero when none is known.
	Leader HostID
	// Term is the replica's Raft term.
	Term uint64
	// Last, Commit and Applied are the last log indexes that the replica
	// holds, knows to be committed, and has applied.
	Last, Commit, Applied uint64
	// Asleep reports that the shard is idle and costs no timer or message.
	Asleep bool
	// Membership is the configuration in effect.
	Membership Membership
	// Members has a row for each member.
	Members []Progress
	// OldSide is the reachability of the voters from before the change under
	// way, and NewSide of those after it. While Stable the two are equal.
	OldSide, NewSide Side
	// Failure says why the replica has stopped. It is empty while it runs.
	Failure string
	// StuckIn names the method of the state machine, such as "Apply", whose call
	// is overdue. It is empty unless the replica is stuck.
	StuckIn string
}

// Progress is how far one member has come. Only a leader knows more than Host,
// Reachable and Stuck.
type Progress struct {
	// Host is the member's host.
	Host HostID
	// Reachable reports whether the member was heard from lately, and has not failed.
	Reachable bool
	// Stuck reports that a call into the member's state machine is overdue.
	Stuck bool
	// Lag is the number of the leader's log entries that the member lacks.
	Lag uint64
	// Copying reports that a snapshot is on its way to the member.
	Copying bool
	// CopiedBytes counts the snapshot bytes that this leader has sent to the
	// member, and the log bytes that it sent while the member was a newcomer.
	CopiedBytes int64
	// Outpaced reports that the member is catching up more slowly than the shard
	// is written to, so that it will not get there. It is set from level 2.
	Outpaced bool
}

// A Side is the reachability of one set of voters.
type Side struct {
	// Voters is the size of the set, and Reachable how many of them answer.
	Voters, Reachable int
}

// HasMajority reports whether enough of the side is reachable to decide.
func (s Side) HasMajority() bool { return s.Reachable > s.Voters/2 }
