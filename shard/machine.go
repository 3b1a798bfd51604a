package shard

import (
	"io"
	"time"
)

// MaxCommandBytes is the size limit of a command, a query and a result.
const MaxCommandBytes = 9 << 20

// A StateMachine is the application's state for one replica of a shard. The
// host never calls two of its methods at once, so it needs no lock.
//
// A StateMachine that is not also [Durable] lives in memory: the host saves
// its snapshots and rebuilds it after a restart. One that is an [io.Closer] is
// closed when its replica stops.
//
// A panic in any method, or an error from any but Query, stops this replica
// alone until the host restarts. A call that does not return holds up this
// replica alone, which gives up its leadership meanwhile: see [ErrStuck].
type StateMachine interface {
	// Apply runs committed commands in order and sets each one's Result. It
	// must be deterministic. A command that the application rejects is not an
	// error: say so in its Result.
	Apply(commands []Command) error

	// Query answers a read. It changes nothing. The host keeps the answer.
	Query(query []byte) ([]byte, error)

	// Snapshot returns a view of the state as it is now. It should be quick:
	// the view is written out while Apply goes on.
	Snapshot() (Snapshot, error)

	// Restore replaces the whole state with what a Snapshot wrote.
	Restore(r io.Reader) error
}

// A Command is one committed write.
type Command struct {
	// Index is the log entry that holds the command. Commands that arrived
	// together share one.
	Index uint64
	// Number is unique in the shard, and above that of every earlier command, so it
	// can be a version or a fencing token. It is the same on every replica, is never
	// zero, and has gaps. A split's child goes on from its parent's numbers. Only when
	// writes are lost with a quorum, as when a shard is forced, do their numbers recur.
	// It is left out when a Command is encoded, so store it in a field of your own.
	Number uint64 `codec:"-" json:"-"`
	// Time is the leader's clock when it accepted the command. It is the same
	// on every replica and never goes back within a shard.
	Time time.Time
	// Data is what the caller wrote. Apply must not change it, and must copy
	// what it keeps.
	Data []byte
	// Result is set by Apply and returned to the caller. The host keeps it, so
	// the state machine must not change its bytes afterwards.
	Result []byte
	// AppVersion is the application's version in force at this command: at least
	// what the cluster had agreed on, as far as the caller's host knew, when the write
	// was made. It is the same on every replica and never goes back within a shard.
	// It is zero at level 1.
	AppVersion uint32 `codec:",omitempty" json:",omitempty"`
}

// A Snapshot is a state machine's state at one instant. The host calls WriteTo
// at most once, on another goroutine, and then Close. Apply and Restore may run
// meanwhile. Equal states must write
// equal bytes, because replicas are compared by a hash of them.
type Snapshot interface {
	io.WriterTo
	io.Closer
}

// Durable is a state machine that keeps its state on disk, so that a restart
// replays only the end of the log.
//
// Apply stages changes, which later calls of Apply see, and Commit stores them.
// The host calls Commit before any Query or Snapshot. Restore may write as it
// goes: after a crash the host runs it again, unless the Commit that follows
// it survived.
//
// Commit comes after about 1 MiB of commands at the latest. A state machine whose
// small commands can stage large changes should also have a method
// Staged() int, which returns the bytes that await Commit.
//
// One that has a method ClosesWhileAsleep() bool, which returns true, may be closed once its
// shard has slept for a while. The factory opens it again for the next request. It must
// then have all its commits, synced or not, and any keys that it had reserved.
type Durable interface {
	StateMachine

	// Commit stores the staged changes and the mark in one atomic write. It
	// need not sync, but a crash may only lose the latest commits, whole.
	Commit(mark Mark) error

	// Marks returns the Data of the stored marks, one for each slot, in any
	// order. A new state machine has none.
	Marks() ([][]byte, error)

	// Sync returns once the commit of the given index would survive a power
	// cut. Unlike the other methods, it may run while they do.
	Sync(index uint64) error

	// Destroy durably deletes the state and the marks, when the replica has
	// left this host. Close, if there is one, follows it.
	Destroy() error
}

// A Mark is the host's own record of a commit: how far the log is applied, and
// the results that make retries take effect once.
type Mark struct {
	// Index is the last log entry that the commit includes.
	Index uint64
	// Slot is a small number under which to store Data, in place of whatever
	// the slot held.
	Slot uint32
	// Data is opaque, and valid until Commit returns.
	Data []byte
}

// Info describes the shard for which a state machine is opened.
type Info struct {
	// ID is the shard.
	ID ID
	// Kind names the Factory.
	Kind string
	// Params is what the shard was created with. It never changes.
	Params []byte
}

// A Factory opens the state machine of one replica. It may be called for
// several shards at once.
type Factory func(Info) (StateMachine, error)
