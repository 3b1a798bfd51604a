package multishard

import (
	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

const (
	// MaxParts is how many parts a transaction may have.
	MaxParts = txnfmt.MaxParts
	// MaxRecordBytes bounds a [Participant]'s stored record. So it bounds the locks and effects
	// that one transaction has in one shard, unless it has no other.
	MaxRecordBytes = 32 << 20
)

// ErrLocked refuses a request that needs a key which a transaction has locked. The request has
// done nothing, and cluster.Keys tries it again.
const ErrLocked = shard.Rejection("a transaction has locked the key")

// A Machine is what a [Participant] needs of its state machine. Its methods must be
// deterministic, and an error from one stops the replica.
//
// If it locks keys in groups, it also has a method Group(key string) string, which returns the
// name of a key's lock. That must be a prefix of the key.
type Machine interface {
	// Keys returns the keys that the shard owns now. Only Start and End are used.
	Keys() router.Range
	// Prepare runs a part's command, and changes nothing that any request can see. It need not
	// look at locks: the answer is thrown away unless those that it names are free.
	//
	// Unless the part is alone, its command must use only data that a split keeps with its key.
	Prepare(part Part, alone bool, at shard.Stamp) (Prepared, error)
	// Commit applies the effects of one transaction's parts. It cannot refuse.
	Commit(effects [][]byte, at shard.Stamp) error
}

// A Part is a command for the shard that owns a key.
type Part struct {
	Key     string
	Command []byte
}

// Prepared is what a command would do. The participant keeps its slices.
type Prepared struct {
	// Locks cover all that the command has read and would write, even if it is refused.
	Locks []Lock
	// Result goes to the caller, and Effect, unless it is empty, to [Machine.Commit].
	Result, Effect []byte
	// Refused aborts the whole transaction.
	Refused bool
}

// A Lock covers one name, or a range of names. Names are the state machine's own, and are usually keys.
type Lock struct {
	// Key is the name. With Range it is the first, and End, unless empty, is the first after them.
	Key, End string
	Range    bool
	// Write excludes all other locks on those names. Without it, only those that have it are excluded.
	Write bool
	// Note is for the state machine's own use.
	Note uint64
}

func (l Lock) covers(name string) bool {
	if !l.Range {
		return l.Key == name
	}
	return l.Key <= name && (l.End == "" || name < l.End)
}

func (l Lock) overlaps(other Lock) bool { return l.covers(other.Key) || other.covers(l.Key) }

// A Transaction is some parts that take effect together at one instant, or not at all.
type Transaction struct {
	// Parts have different keys. No part sees what another does.
	Parts []Part
	// Then, unless nil, is for writes that depend on what other parts read. The parts' commands
	// are then run only for their results and their locks. While those are held, Then gives each
	// part the command that takes effect. It may be called more than once, and must be quick.
	Then func(results [][]byte) (commands [][]byte)
	// Provisional, unless nil, is shown the results of a refusal by some of several shards, which
	// says nothing of the others. If it returns true, the refusal is not kept for retries, so the
	// caller can look into it under the same ID.
	Provisional func(results [][]byte) bool
	// ID, unless zero, makes the caller's own retries take effect once, through any host, and get
	// the first outcome. They must have the same first part. Results of over 1 MiB are not kept, so
	// such a retry gets a [shard.ErrOutcomeUnknown].
	ID shard.RequestID
	// SinceShard is the shard whose index ID.Since is. If that does not own the first part's key,
	// zero is used in place of Since.
	SinceShard shard.ID
	// Turn, unless zero, is from cluster.Keys.Reserve. The transaction takes that place in the queues,
	// and unless it is refused gives it up in the shards of its parts.
	Turn uint64
}

// An Outcome is how a [Transaction] ended.
type Outcome struct {
	// Refused reports that it had no effect, because a state machine refused a part.
	Refused bool
	// Results has one for each part. After a refusal, only the parts that were refused have theirs.
	Results [][]byte
	// Shard owns the first part's key, and Index is a committed index of that shard.
	Shard shard.ID
	Index uint64
}
