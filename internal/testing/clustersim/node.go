package clustersim

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/shard"
)

const storeDir = "store"

// A node is what outlasts a host's restarts.
type node struct {
	w               *world
	name, zone, dir string
	founder         bool
	disk            *disk

	// Guarded by the world's mutex:
	id      shard.HostID
	addr    string
	level   uint32
	process *process
	// gone is set for a host that is lost or expelled, and is not started again.
	gone bool
}

// addNode starts a new host, which takes the name and address of any that it replaces.
func (w *world) addNode(r *rand.Rand, replaced *node) {
	w.mu.Lock()
	defer w.mu.Unlock()
	i := len(w.nodes)
	n := &node{w: w, name: nameOf(i), addr: nameOf(i), dir: fmt.Sprint("/clustersim/", i), founder: i < w.founders, level: w.level}
	if w.zones > 0 {
		n.zone = fmt.Sprint("zone", i%w.zones)
	}
	if replaced != nil {
		n.name, n.addr = replaced.name, replaced.addr
	}
	if w.orders.upgrading.Load() {
		n.level = 2
	}
	n.disk = &disk{FS: memfs.New(), memTableBytes: w.memTableBytes}
	w.nodes = append(w.nodes, n)
	own := w.source(r.Uint64())
	w.supervisors.Go(func() { n.supervise(own, i == 0) })
}

func nameOf(i int) string { return string(rune('a' + i)) }

// supervise starts the host again after each stop, as a service manager would.
func (n *node) supervise(r *rand.Rand, first bool) {
	defer vfs.Mount(n.dir, n.disk)()
	for w := n.w; ; first = false {
		p, config := n.newProcess()
		if p == nil {
			return
		}
		if first && w.foundingCut > 0 {
			p.faults.cutAfter.Store(int64(w.foundingCut))
		}
		how := p.run(config)
		if how == powerCut {
			n.disk.Crash(r)
		} else {
			n.disk.Kill()
		}
		if first && how == powerCut && !p.wasReady() {
			w.reach(foundingCut)
		}
		sleep(w.storm, 100*time.Millisecond+upTo(r, w.longest))
		sleep(w.running, 10*time.Millisecond)
	}
}

// An ending is how a process stops.
type ending string

//nolint:errname // They are errors only so that they can be the cause of a context.
const (
	powerCut ending = "a power cut"
	killed   ending = "a kill" // unsynced writes stay visible, and stay unsynced
	closed   ending = "a close"
)

// A process is one run of a host.
type process struct {
	*node
	ctx      context.Context
	cancel   context.CancelCauseFunc
	endpoint *endpoint
	faults   diskFaults
	dead     atomic.Bool
	// stalledUntil is when the state machines go on, in Unix nanoseconds.
	stalledUntil atomic.Int64

	// open is set, under the world's mutex, once the fields after it are.
	open    bool
	db      *kv.DB
	cluster *cluster.Cluster
	host    *host.Host
	store   *kv.Store
}

func (e ending) Error() string { return string(e) }

// newProcess returns nil if the host is not to run again.
func (n *node) newProcess() (*process, host.Config) {
	w := n.w
	w.mu.Lock()
	defer w.mu.Unlock()
	if n.gone || w.running.Err() != nil {
		return nil, host.Config{}
	}
	listener, err := w.network.Listen(n.addr)
	if err != nil {
		panic(err) // its last holder has closed it
	}
	p := &process{node: n, endpoint: &endpoint{Transport: listener, network: w.network}}
	p.ctx, p.cancel = context.WithCancelCause(w.running)
	n.process = p
	config := host.Config{
		Name: n.name, Dir: n.dir, Transport: p.endpoint, MaxLevel: n.level, LogBytes: w.logBytes, MemoryBytes: w.logBytes,
		Logger: slog.New(slog.NewTextHandler(processLog{p}, nil)),
	}
	if n.zone != "" {
		config.Labels = map[string]string{cluster.ZoneLabel: n.zone}
	}
	if n.founder {
		config.Founders = map[string]string{}
		for i := range w.founders {
			config.Founders[nameOf(i)] = nameOf(i)
		}
		return p, config
	}
	for _, other := range w.nodes {
		if other != n && !other.gone {
			config.Join = append(config.Join, other.addr)
		}
	}
	return p, config
}

// stop ends the process. Unless it is closed in good order, nothing that it does from
// this instant on reaches its disk or its peers.
func (p *process) stop(how ending) {
	if how != closed {
		p.dead.Store(true)
		_ = p.endpoint.Close() // it never fails
	}
	p.cancel(how)
}

// run returns once the process has stopped and let go of everything.
func (p *process) run(config host.Config) ending {
	p.disk.SetHook(p.beforeDiskOp)
	defer p.disk.SetHook(nil)
	var watcher sync.WaitGroup
	err := p.start(config)
	if err == nil {
		events := p.host.Events(p.ctx)
		watcher.Go(func() { p.watch(events) })
		p.w.locked(func() { p.open, p.id = true, p.host.ID() })
		p.w.logf("%s: runs as %v at level %d", p.name, p.host.ID(), config.MaxLevel)
		select {
		case <-p.ctx.Done():
		case <-p.host.Done():
		case <-p.db.Done():
		}
		err = errors.Join(p.host.Err(), p.db.Err())
	}
	p.cancel(closed)
	err = errors.Join(err, p.close())
	watcher.Wait()
	how, ok := errors.AsType[ending](context.Cause(p.ctx))
	if !ok {
		how = closed
	}
	switch {
	case p.dead.Load():
		err = nil
	case err != nil && !p.excused():
		p.w.failf("error: host %s stopped: %w", p.name, err)
	case errors.Is(err, syscall.ENOSPC):
		p.w.reach(diskFilled)
	case errors.Is(err, syscall.EIO):
		p.w.reach(syncFailed)
	}
	p.w.logf("%s: stopped by %v (%v)", p.name, how, err)
	return how
}

func (p *process) start(config host.Config) (err error) {
	w := p.w
	p.db, err = kv.OpenDB(filepath.Join(p.dir, storeDir), kv.Config{CacheBytes: 64 << 10, SplitBytes: w.splitBytes, Logger: config.Logger})
	if err != nil {
		return err
	}
	space, err := p.db.Space(w.shards)
	if err != nil {
		return err
	}
	space.Machine = p.observed(space.Machine)
	p.cluster, err = cluster.Open(cluster.Config{
		Host: config, Spaces: []cluster.Space{space}, Replicas: w.replicas, ReplaceAfter: w.replaced, MaxMoves: w.maxMoves,
		Named: map[string]shard.Factory{roomKind.Name(): p.openRoom},
	})
	if err == nil {
		p.host, p.store = p.cluster.Host(), kv.NewStore(p.cluster, p.db)
	}
	return err
}

func (p *process) close() (err error) {
	if p.cluster != nil {
		err = errors.Join(p.store.Close(), p.cluster.Close())
	}
	if p.db != nil {
		err = errors.Join(err, p.db.Close())
	}
	return errors.Join(err, p.endpoint.Close())
}

// wasReady reports whether the process got a map of shards.
func (p *process) wasReady() bool { return p.cluster != nil && p.cluster.Keys(kv.Kind).Map() != nil }

// excused reports whether the process has been given a reason for errors.
func (p *process) excused() (gone bool) {
	p.w.locked(func() { gone = p.gone })
	return gone || p.dead.Load() || p.faults.failed.Load() || p.disk.full.Load()
}

// A processLog puts a host's log in the story. An error without a cause is a violation.
type processLog struct{ p *process }

func (l processLog) Write(record []byte) (int, error) {
	if l.p.dead.Load() {
		return len(record), nil
	}
	_, line, _ := strings.Cut(strings.TrimSpace(string(record)), " level=")
	l.p.w.logf("%s:   %s", l.p.name, line)
	for text, state := range loggedStates {
		if strings.Contains(line, text) {
			l.p.w.reach(state)
		}
	}
	stalled := l.p.stalledUntil.Load() != 0 && strings.Contains(line, "is stuck")
	if strings.HasPrefix(line, "ERROR") && !stalled && !l.p.excused() {
		l.p.w.failf("error: host %s logged %s", l.p.name, line)
	}
	return len(record), nil
}
