// Package replica is one shard on one host. It joins the protocol to the
// application: it gathers writes into entries, queues reads, feeds the state
// machine, and takes, sends and installs snapshots.
//
// A replica has two halves. The [Replica] belongs to one worker of the engine
// and never waits. Its [Machine] runs the application's code, on the apply pool
// and, for whatever may take long, on a job pool. Work goes from the first to
// the second through the machine's queue, and comes back through [Worker.Post].
package replica

import (
	"context"
	"io"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/shard"
)

// Worker is what one replica needs of the worker that runs it.
type Worker interface {
	Peers
	Disk
	Scheduler
	// Notify reports an event.
	Notify(e Event)
	// Observer returns the worker's telemetry.
	Observer() *telemetry.ShardObserver
}

// Peers is a replica's way to other hosts. Most of it is as in [raft.Env].
type Peers interface {
	Send(m codec.Message)
	// Reply answers a request, which may be this host's own.
	Reply(r codec.Reply)
	// ContextOf returns a context that ends when a request's caller has left. That is
	// known only of the callers on this host.
	ContextOf(c codec.Caller) context.Context
	HasRoom(h shard.HostID, bytes int64) bool
	Silence(h shard.HostID) int
	Leaving(h shard.HostID) bool
	ToggleSleep(peer shard.HostID, term uint64, leading bool)
	// WhenSendSlot calls start once a snapshot may be sent to a peer. The slot is
	// taken until free is called, on the worker.
	WhenSendSlot(to shard.HostID, start func(free func()))
}

// Disk is a replica's way to the host's log.
type Disk interface {
	// Store queues a record for the log. Once it is durable the worker passes
	// seq, unless zero, to Synced, and calls then, unless nil.
	Store(r codec.Record, seq uint64, then func())
	// ReadLog plans a read, runs it on the job pool, and then calls done on the worker.
	// If it cannot now, it reports false, and flushes the replica when it can.
	ReadLog(plan func() LogRead, done func(LogRead, []raft.Entry, error)) bool
	// CreateChild starts a split's child on this host, and calls done, on any worker,
	// once that is durable or needless. It may be called from any goroutine.
	CreateChild(c Child, done func(error))
}

// Scheduler is a replica's time and its way between goroutines.
type Scheduler interface {
	// Ticks returns how many times the worker has ticked.
	Ticks() uint64
	// Random returns a number in [0, n).
	Random(n int) int
	// Schedule has the machine run after this turn.
	Schedule(m *Machine)
	// Resume has the machine run again. It may be called from any goroutine.
	Resume(m *Machine)
	// Accounts returns the worker's.
	Accounts() *Accounts
	// Post runs fn on the worker, and then flushes the replica. It and
	// PostReplies may be called from any goroutine.
	Post(fn func())
	PostReplies(replies []codec.Reply)
}

// Shared is what all the replicas of a host have in common.
type Shared struct {
	Host shard.HostID
	// Epoch is the host's boot count.
	Epoch uint64
	// Context ends when the host stops.
	Context   context.Context
	Factories map[string]shard.Factory
	Now       func() time.Time
	Recorder  *telemetry.Recorder
	HostName  func(shard.HostID) string
	Logger    *slog.Logger
	Watchdog  Watchdog
	// Publish, unless nil, takes the new events of a state machine after each of its turns.
	Publish func(shard.ID, shard.Feed)

	// Level and AppVersion return what the cluster has agreed on, as stored on this
	// host. They are cheap, safe on any goroutine, and only rise. They limit what
	// the host originates, not what it accepts: a peer may hear of a rise first.
	// For that reason nothing that applies an entry may depend on them.
	Level, AppVersion func() uint32

	// FS and ImageDir hold the snapshots of more than InlineBytes.
	FS          vfs.FS
	ImageDir    string
	InlineBytes int
	// OpenStream starts sending a large snapshot to a peer.
	OpenStream func(ctx context.Context, to shard.HostID, header []byte) (Stream, error)

	// Apply holds the machines that have work. Jobs holds work that waits for
	// the disk, and Sends work that waits for a peer.
	Apply       *runq.Lanes[*Machine]
	Jobs, Sends *runq.Queue[func()]
	// Reads holds the long queries. If it is nil, they run in line with the entries.
	Reads *runq.Queue[func()]

	// Retained counts the log in memory. Uncommitted counts what leaders have
	// yet to commit, Unapplied what waits for a state machine, and Unsynced
	// what waits for the disk.
	Retained, Uncommitted, Unapplied, Unsynced Budget

	// LowDisks is nil while every host has room.
	LowDisks atomic.Pointer[LowDisks]
	// KeepsLogOnDisk is whether lagging members are caught up from the log on disk.
	KeepsLogOnDisk bool
	// Unopened counts the stored replicas whose state machines have yet to be reopened.
	Unopened atomic.Int64
	// Removed holds what is kept of replicas that were moved away.
	Removed RemovedCopies

	images atomic.Uint64 // numbers the image files of this boot
}

// A Stream carries one snapshot to a peer. Close returns nil once the peer has
// stored it whole. Ending its context gives it up.
type Stream = io.WriteCloser

// An EventKind says what happened to a replica.
type EventKind uint8

// The kinds of event.
const (
	LeaderChanged EventKind = iota + 1
	MembershipChanged
	SnapshotInstalled
	Failed
	Removed
	Stuck
	Recovered
	Added
	// ShardRemoved is about the shard as a whole. It may repeat, and needs no replica.
	ShardRemoved
)

// An Event is something that happened to a replica.
type Event struct {
	Kind   EventKind
	Shard  shard.ID
	Leader shard.HostID
	Term   uint64
	// Commit is the commit index, or the index of an installed snapshot.
	Commit uint64
	Config *raft.Config
	Err    error
}
