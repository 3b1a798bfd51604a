// Package engine runs many replicas on few goroutines.
//
//	Submit ─┐                 ┌─► log writer ──┐ synced
//	        ├─► worker turn ──┼─► peer's lane  │
//	Deliver ┘        ▲        └─► apply pool ──┤ replies
//	                 └─────────────────────────┘
//
// Each shard belongs to one worker, which takes everything in its inbox, steps
// the replicas concerned, and hands the results on in bulk: one append to the
// log and one to each peer's queue. A worker never waits.
//
// The engine starts no goroutine and reads no clock of its own. Its work is a
// set of [Stage] functions, plus Tick, Deliver and NextFrame. In production Run
// calls the stages from goroutines, and a simulator can call the same ones in
// any order that it likes.
package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/internal/core/wal"
	"github.com/rafthost/raft-host/shard"
)

// Config is everything that an engine depends on. Few of its fields have defaults.
type Config struct {
	Host shard.HostID
	// Epoch is the host's boot count.
	Epoch uint64
	// Seed must differ between hosts and between boots.
	Seed      [32]byte
	FS        vfs.FS
	Dir       string
	Now       func() time.Time
	Factories map[string]shard.Factory
	Logger    *slog.Logger
	// Telemetry may be zero. If it is not, call [Engine.StartRecorder].
	Telemetry telemetry.Config

	// Level and AppVersion are as in [replica.Shared]. If nil, they give 1 and 0.
	Level, AppVersion func() uint32

	// OpenStream starts sending a large snapshot, which the peer's engine is to
	// get through ReceiveSnapshot.
	OpenStream func(ctx context.Context, to shard.HostID, header []byte) (replica.Stream, error)
	// Redial is told of a peer that has been silent for an election timeout.
	Redial func(peer shard.HostID)
	// HostName, unless nil, returns the name by which logs and errors call a host.
	HostName func(shard.HostID) string
	// Observe is told of events, on the workers' goroutines. It must not wait.
	Observe func(replica.Event)
	// Publish is as in [replica.Shared].
	Publish func(shard.ID, shard.Feed)

	// Workers, Appliers and Senders size the pools for replicas, for state
	// machines, and for snapshots on their way out.
	Workers, Appliers, Senders int
	// Readers sizes the pool for long queries. With zero, they run in line with writes.
	Readers int
	// LogBytes is how much the log grows between collections.
	LogBytes int64
	// CatchUpBytes bounds the collected log that stays on disk for lagging members. With
	// zero, they are caught up only from memory. FreeBytes, unless nil, returns the
	// room on the log's disk.
	CatchUpBytes int64
	FreeBytes    func() (int64, error)
	// MemoryBytes is the scale of the budgets for entries, requests and queues.
	MemoryBytes int64
	// InlineBytes is the largest snapshot that needs no file or stream.
	InlineBytes int
	// PieceBytes, unless zero, replaces the size of the pieces in which large items are
	// sent. It is also what a shard may put on a long link's log lane in a tick.
	PieceBytes int
	// CrowdedShards, unless zero, replaces the number of awake replicas from which a worker
	// prefetches them, and ticks the busy ones less often.
	CrowdedShards int
	// UnloadTicks, unless zero, replaces how long a replica sleeps before it is unloaded.
	UnloadTicks int
	// TicksPerWake, unless zero, has a worker wake only one replica in so many ticks, so that
	// a few wait for their turns as very many would.
	TicksPerWake int
	// ShardsAtStart, unless zero, replaces the number of replicas that Open brings back
	// itself, and may be negative for none. The rest are left unloaded, and
	// come back in the background or when asked for.
	ShardsAtStart int
	// KeepRemoved is as in [replica.RemovedCopies].
	KeepRemoved time.Duration
	// MaxClients and MaxResultBytes bound the table of results of new shards.
	MaxClients, MaxResultBytes uint64
}

// The folders of an engine's files, within Config.Dir.
const (
	LogDir   = "log"
	ImageDir = "snapshots"
)

// An Engine is the replicas of one host. Its methods are safe for concurrent use.
type Engine struct {
	config   Config
	shared   *replica.Shared
	workers  []*worker
	log      *logWriter
	recorder *telemetry.Recorder
	// client identifies this boot's own writes in the shards' tables of results.
	client uint64

	// requests counts the calls that this host is carrying out, and queued the
	// frames that wait for its peers.
	requests, queued replica.Budget
	sendTurns        *sendTurns

	peersMu sync.Mutex
	peers   atomic.Pointer[[]*peer] // by ID, copied on write

	ticks uint64 // belongs to Tick
	// behindAt is the present tick if a worker did not keep up with the last one, and otherwise zero.
	behindAt atomic.Uint64

	collector  collector
	hangs      hangs
	appliers   atomic.Int64 // how many have been made
	removals   removals
	leaving    atomic.Bool
	unbalanced atomic.Bool

	stop context.CancelCauseFunc
}

// Open replays the log in the directory and brings its replicas back.
func Open(c Config) (*Engine, error) {
	recorder, err := telemetry.New(c.Telemetry, c.Host, c.Now, c.Logger)
	if err != nil {
		return nil, err
	}
	if c.Level == nil {
		c.Level = func() uint32 { return level.First }
	}
	if c.AppVersion == nil {
		c.AppVersion = func() uint32 { return 0 }
	}
	c.PieceBytes = cmp.Or(c.PieceBytes, defaultPieceBytes)
	c.CrowdedShards = cmp.Or(c.CrowdedShards, defaultCrowdedShards)
	c.UnloadTicks, c.ShardsAtStart = cmp.Or(c.UnloadTicks, defaultUnloadTicks), cmp.Or(c.ShardsAtStart, defaultShardsAtStart)
	if c.HostName == nil {
		c.HostName = shard.HostID.String
	}
	ctx, stop := context.WithCancelCause(context.Background())
	e := &Engine{config: c, recorder: recorder, stop: stop, sendTurns: newSendTurns(c.Senders)}
	e.peers.Store(new([]*peer))
	e.shared = &replica.Shared{
		Host: c.Host, Epoch: c.Epoch, Context: ctx, Factories: c.Factories, Now: c.Now, Recorder: recorder,
		HostName: c.HostName, Logger: c.Logger, Publish: c.Publish,
		FS: c.FS, ImageDir: filepath.Join(c.Dir, ImageDir), InlineBytes: c.InlineBytes, OpenStream: c.OpenStream,
		Level: c.Level, AppVersion: c.AppVersion,
		Apply: runq.NewLanes[*replica.Machine](c.Workers), Jobs: runq.New[func()](), Sends: runq.New[func()](),
	}
	if c.Readers > 0 {
		e.shared.Reads = runq.New[func()]()
	}
	e.shared.Removed.KeepFor, e.shared.KeepsLogOnDisk = c.KeepRemoved, c.CatchUpBytes > 0
	e.shared.Retained.Limit = c.MemoryBytes
	e.shared.Uncommitted.Limit = c.MemoryBytes / 2
	e.shared.Unapplied.Limit = c.MemoryBytes / 2
	// With their reserves, what awaits a sync must fit one batch, and calls their tokens.
	e.shared.Unsynced.Limit = min(c.MemoryBytes/4, wal.MaxPayloadBytes/4)
	e.requests.Limit = min(c.MemoryBytes/2, callOverhead<<slotBits/4)
	e.queued.Limit = c.MemoryBytes / 4

	random := rand.NewChaCha8(c.Seed)
	e.client = random.Uint64() | 1
	for i := range c.Workers {
		e.workers = append(e.workers, newWorker(e, i, rand.New(rand.NewPCG(random.Uint64(), random.Uint64()))))
	}
	if err := e.restart(); err != nil {
		stop(err)
		return nil, err
	}
	return e, nil
}

func (e *Engine) workerFor(id shard.ID) *worker {
	return e.workers[e.workerIndex(id)]
}

// workerIndex scatters IDs, so that a worker's share does not go with their
// leaders, which are spread by remainder.
func (e *Engine) workerIndex(id shard.ID) int {
	return int(uint64(id) * 0x9e3779b97f4a7c15 >> 32 * uint64(len(e.workers)) >> 32)
}

// Tick must be called once every heartbeat interval, from one goroutine.
func (e *Engine) Tick() {
	e.ticks++
	e.log.tick()
	e.recorder.Tick()
	e.noteBacklog()
	for _, p := range *e.peers.Load() {
		e.tickPeer(p)
	}
	e.tickCollector()
	e.tickWatchdog()
	e.shared.ExpireRemovedCopies()
	for _, w := range e.workers {
		w.inbox.postTick()
	}
	// The one goroutine that was woken may be held up in a slow state machine.
	e.shared.Apply.Recruit()
}

// Done is closed when the engine stops.
func (e *Engine) Done() <-chan struct{} { return e.shared.Context.Done() }

// Context ends when the engine stops.
func (e *Engine) Context() context.Context { return e.shared.Context }

// Err returns why the engine stopped, or nil. It is always a shard.ErrClosed.
func (e *Engine) Err() error { return context.Cause(e.shared.Context) }

// Fault returns Err, unless the stop was orderly.
func (e *Engine) Fault() error {
	if err := e.Err(); errors.Is(err, errFault) {
		return err
	}
	return nil
}

// errFault adds no words, since the cause may be a removal from the cluster.
var errFault = fmt.Errorf("%w", shard.ErrClosed)

// Stop ends all acknowledgements and has Run return. The cause is nil for an
// orderly stop.
func (e *Engine) Stop(cause error) {
	if cause == nil {
		e.stop(shard.ErrClosed)
	} else {
		e.stop(fmt.Errorf("%w: %w", errFault, cause))
	}
}

// Close fails the requests in flight, and closes the state machines and the
// log. No stage may be running.
func (e *Engine) Close() error {
	e.Stop(nil)
	// Jobs hold views of state machines. With the context ended they are quick.
	for runJob(e.shared.Jobs) || runJob(e.shared.Sends) || e.shared.Reads != nil && runJob(e.shared.Reads) {
	}
	var errs []error
	for _, w := range e.workers {
		errs = append(errs, w.close())
	}
	return errors.Join(append(errs, e.log.wal.Close())...)
}

// Usage is the bytes that the host holds against each of its bounds.
type Usage struct {
	Retained, Uncommitted, Unapplied, Unsynced, Requests, Queued int64
	// Log is the live part of the log on disk.
	Log int64
}

// Usage returns the bytes in use now.
func (e *Engine) Usage() Usage {
	s := e.shared
	return Usage{
		s.Retained.Used(), s.Uncommitted.Used(), s.Unapplied.Used(), s.Unsynced.Used(),
		e.requests.Used(), e.queued.Used(), e.log.wal.Extent().Bytes,
	}
}
