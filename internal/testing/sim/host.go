package sim

import (
	"encoding/binary"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

const (
	// The log and the inline snapshots are small, so that every run collects
	// logs and streams snapshots.
	logBytes    = 24 << 10
	inlineBytes = 300
)

// A host is a machine: its disks outlive its processes.
type host struct {
	world *world
	id    shard.HostID
	disk  *disk
	// stores are the disks of the durable state machines, by shard.
	stores []store
	epoch  uint64
	// level is the cluster's, as stored here.
	level uint32

	process *process // nil while it is down
	// tickGap and clockOffset are its clock's skew.
	tickGap, clockOffset time.Duration
	// These are the times until which the process, its log and its state
	// machines make no headway.
	pausedUntil, diskStuckUntil, applyStuckUntil time.Duration
	// powerless is set once the power has failed inside a disk operation.
	powerless bool
	// lost is set once it will never start again.
	lost bool
}

// A process is one boot of a host.
type process struct {
	host    *host
	engine  *engine.Engine
	strands []*strand
	calls   []*call
	// watches follow its replicas, by shard.
	watches  []watch
	logBytes int64
}

// A strand stands for a goroutine that sleeps on a signal. It runs only after the
// signal is notified, so a lost wake-up shows as a stall.
type strand struct {
	name   string
	signal <-chan struct{}
	step   func()
	busy   bool
}

func newHost(w *world, id shard.HostID) *host {
	shards := 2 * w.tuning.parents
	h := &host{world: w, id: id, stores: make([]store, shards), level: level.First, tickGap: heartbeat}
	h.disk = &disk{FS: memfs.New(), host: h, shards: make([]replica.Stored, shards), deleted: make(map[string]bool)}
	return h
}

func (h *host) start() {
	w := h.world
	if h.process != nil || h.lost {
		return
	}
	h.disk.following = false
	h.epoch++
	w.logf("host %d starts", h.id)
	p := &process{host: h, watches: make([]watch, len(w.groups))}
	var err error
	if p.engine, err = engine.Open(h.config(p)); err != nil {
		h.stopped(err)
		return
	}
	h.process = p
	h.disk.reread()
	for _, s := range p.engine.Stages() {
		p.addStrand(s.Name, s.Signal, s.Run)
	}
	for _, peer := range w.hosts {
		if peer != h {
			p.connect(peer)
		}
	}
	// An application creates its shards at every start.
	var specs []codec.NewShard
	for _, g := range w.groups {
		if !g.isChild && !g.removed {
			specs = append(specs, g.spec)
		}
	}
	p.engine.Create(specs, func(err error) {
		if err != nil && !slices.ContainsFunc(specs, func(s codec.NewShard) bool { return w.group(s.ID).removed }) {
			w.failf("host %d cannot create its shards: %v", h.id, err)
		}
	})
	p.inspect()
	p.noteDurable()
	p.tick()
}

func (h *host) config(p *process) engine.Config {
	w := h.world
	c := engine.Config{
		Host: h.id, Epoch: h.epoch, FS: h.disk, Dir: dataDir, Logger: slog.New(slog.DiscardHandler),
		Now:        func() time.Time { return time.Unix(1e9, 0).Add(w.now + h.clockOffset) },
		Level:      func() uint32 { return h.level },
		Factories:  map[string]shard.Factory{inMemory: h.openMachine, onDisk: h.openMachine},
		OpenStream: p.openStream, Redial: func(shard.HostID) {}, Observe: p.observe,
		Workers: w.tuning.workers, Appliers: 2, Senders: 1,
		CrowdedShards: w.tuning.crowdedShards, UnloadTicks: w.tuning.unloadTicks, ShardsAtStart: w.tuning.shardsAtStart,
		TicksPerWake: w.tuning.ticksPerWake,
		LogBytes:     logBytes, MemoryBytes: w.tuning.memoryBytes, InlineBytes: inlineBytes, PieceBytes: pieceBytes,
		KeepRemoved: 2 * time.Second, CatchUpBytes: w.tuning.catchUpBytes,
		MaxClients: w.tuning.maxClients, MaxResultBytes: 1 << 20,
	}
	binary.LittleEndian.PutUint64(c.Seed[:], w.random.Uint64())
	return c
}

func (p *process) connect(peer *host) {
	p.engine.AddPeer(peer.id)
	for _, lane := range []transport.Lane{transport.Control, transport.Log, transport.Bulk} {
		var spare []byte
		p.addStrand("wire", p.engine.Outgoing(peer.id, lane), func() bool {
			if spare = p.engine.NextFrame(peer.id, lane, spare); spare != nil {
				p.host.world.network.send(p.host, peer, lane, spare[engine.FramePrefixBytes:])
			}
			return spare != nil
		})
	}
}

// later runs fn in the process after a while, and then whatever that has woken.
// A pause puts it off, and a crash cancels it.
func (p *process) later(d time.Duration, fn func()) {
	w := p.host.world
	w.agenda.add(w.now+d, event{fn, p})
}

func (p *process) run(fn func()) {
	switch h, w := p.host, p.host.world; {
	case h.process != p:
	case w.now < h.pausedUntil:
		p.later(h.pausedUntil-w.now+w.upTo(5*time.Millisecond), fn)
	default:
		fn()
		p.wakeStrands()
	}
}

func (p *process) tick() {
	p.later(p.host.tickGap, func() {
		p.engine.Tick()
		p.tick()
	})
}

func (p *process) wakeStrands() {
	h := p.host
	if h.process != p {
		return
	}
	if h.powerless || p.engine.Err() != nil {
		h.stopped(p.engine.Err())
		return
	}
	for _, s := range p.strands {
		if !s.busy && len(s.signal) > 0 {
			<-s.signal
			p.schedule(s)
		}
	}
}

func (p *process) schedule(s *strand) {
	h, w := p.host, p.host.world
	delay := w.upTo(200 * time.Microsecond)
	switch s.name {
	case "log":
		delay = w.upTo(3*time.Millisecond) + max(0, h.diskStuckUntil-w.now)
	case "apply":
		delay += max(0, h.applyStuckUntil-w.now)
	case "job", "send":
		delay = w.upTo(pick(w, time.Millisecond, 10*time.Millisecond, 200*time.Millisecond))
	}
	if !w.calm && s.name != "wire" && w.chance(0.03) {
		delay += w.upTo(50 * time.Millisecond)
	}
	s.busy = true
	p.later(delay, s.step)
}

func (p *process) addStrand(name string, signal <-chan struct{}, run func() bool) {
	s := &strand{name: name, signal: signal}
	s.step = func() {
		worked := run()
		switch {
		case !worked:
		case name == "wire":
			for worked {
				worked = run()
			}
		case name == "worker":
			p.inspect()
			p.collectCalls()
		case name == "log":
			p.noteDurable()
			p.noteCollection()
		case name == "job":
			p.noteCollection()
		}
		if s.busy = false; worked {
			p.schedule(s)
		}
	}
	p.strands = append(p.strands, s)
}

// stopped handles an engine that gave up, which only an injected fault excuses.
func (h *host) stopped(err error) {
	if !h.powerless && !errors.Is(err, errDisk) {
		h.world.failf("host %d has stopped: %v", h.id, err)
	}
	h.crash()
}

// crash ends the process, perhaps with the machine, and has it start again later.
func (h *host) crash() {
	w := h.world
	powerCut := h.powerless || w.chance(0.7)
	w.logf("host %d crashes (power cut: %v)", h.id, powerCut)
	if p := h.process; p != nil {
		h.process = nil
		p.noteCrash()
		p.loseCalls()
	}
	h.disk.SetHook(nil)
	if powerCut {
		h.disk.Crash(w.random)
	} else {
		h.disk.Kill()
	}
	for i := range h.stores {
		h.stores[i].crash(w, powerCut)
	}
	h.powerless, h.pausedUntil = false, 0
	if !w.calm && w.chance(0.1) {
		h.cutPowerSoon() // during recovery, most likely
	}
	w.after(w.upTo(pick(w, 50*time.Millisecond, time.Second, 4*time.Second)), h.start)
}

// replicaFailed handles a replica that gave up, which only an injected fault
// excuses. It stays stopped until its host is restarted, as an operator would do.
func (p *process) replicaFailed(err error) {
	h, w := p.host, p.host.world
	switch {
	case h.powerless:
	case errors.Is(err, errDisk):
		w.after(w.upTo(2*time.Second), func() {
			if h.process == p {
				h.crash()
			}
		})
	default:
		w.failf("host %d: a replica failed: %v", h.id, err)
	}
}

func (p *process) observe(e replica.Event) {
	w := p.host.world
	switch e.Kind {
	case replica.Failed:
		p.replicaFailed(e.Err)
	case replica.Removed:
		w.reach(ReplicaRemoved)
		w.logf("host %d deletes its replica of shard %d", p.host.id, e.Shard)
	case replica.SnapshotInstalled:
		w.logf("host %d installs a snapshot of shard %d at %d", p.host.id, e.Shard, e.Commit)
		if w.group(e.Shard).committedConfig(e.Commit).Phase == shard.Joint {
			w.reach(SnapshotWhileJoint)
		}
		w.group(e.Shard).strike(p.host, snapshotInstalled)
	case replica.LeaderChanged:
		w.logf("host %d: shard %d is led by %d in term %d", p.host.id, e.Shard, e.Leader, e.Term)
	case replica.MembershipChanged:
		if w.options.Trace != nil {
			w.logf("host %d: shard %d has %s, commit %d", p.host.id, e.Shard, describe(e.Config), e.Commit)
		}
	}
}
