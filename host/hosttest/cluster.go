package hosttest

import (
	"context"
	"io"
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/memory"
)

// The cluster's own waits look again after each pause, for at most waitTimeout.
const (
	pause       = 5 * time.Millisecond
	waitTimeout = time.Minute
)

// Config describes a cluster. Its zero value is three hosts with no state machines.
type Config struct {
	// Hosts names the founders. The default is a, b and c.
	Hosts []string
	// Machines is every host's [host.Config.Machines].
	Machines map[string]shard.Factory
	// Configure, if set, adjusts a host's configuration before each of its
	// starts. Dir is a real directory that outlasts restarts, for the
	// application's own files. Dir and Transport must stay as they are.
	Configure func(*host.Config)
	// Open, if set, takes the place of [host.Open], for an application that
	// wraps its host, as package cluster does. The closer must close the host.
	Open func(host.Config) (*host.Host, io.Closer, error)
	// Seed decides which unsynced writes each crash loses.
	Seed uint64
}

// A Cluster is a set of hosts, known by name. A method that cannot do its job
// fails the test, so call them on the test's goroutine. [Cluster.Host] and
// [Cluster.Names] may be called on any.
type Cluster struct {
	t       testing.TB
	config  Config
	dir     string
	network *memory.Network
	rng     *rand.Rand
	cut     bool

	mu    sync.Mutex // guards nodes, and each one's host
	nodes []*node
}

// A node is what outlasts a host's restarts.
type node struct {
	name    string
	dir     string
	disk    *memfs.FS
	unmount func()
	join    []string
	id      shard.HostID

	host      *host.Host // nil while down
	closer    io.Closer
	transport transport.Transport
}

// New founds a cluster, waits until it is ready, and closes it when the test ends.
func New(t testing.TB, config Config) *Cluster {
	t.Helper()
	if len(config.Hosts) == 0 {
		config.Hosts = []string{"a", "b", "c"}
	}
	if config.Open == nil {
		config.Open = func(c host.Config) (*host.Host, io.Closer, error) {
			h, err := host.Open(c)
			return h, h, err
		}
	}
	c := &Cluster{t: t, config: config, dir: t.TempDir(), network: memory.NewNetwork(), rng: rand.New(rand.NewPCG(config.Seed, 0))}
	t.Cleanup(func() {
		for _, n := range c.nodes {
			c.Stop(n.name)
			n.unmount()
		}
	})
	for _, name := range config.Hosts {
		c.add(name, nil)
	}
	for _, name := range config.Hosts {
		c.ready(name)
	}
	return c
}

// Add starts a new host, and waits until it has joined and, unless links are cut,
// until every running host knows of it.
func (c *Cluster) Add(name string) *host.Host {
	c.t.Helper()
	c.add(name, c.Names())
	h := c.ready(name)
	unaware := func(n *node) bool {
		if n.host == nil || n.host.Err() != nil {
			return false
		}
		_, err := n.host.Lookup(name)
		return err != nil
	}
	for start := time.Now(); !c.cut && slices.ContainsFunc(c.nodes, unaware); time.Sleep(pause) {
		if time.Since(start) > waitTimeout {
			c.t.Fatalf("hosttest: after %v, not every host knows of %q", waitTimeout, name)
		}
	}
	return h
}

func (c *Cluster) add(name string, join []string) {
	c.t.Helper()
	if slices.Contains(c.Names(), name) {
		c.t.Fatalf("hosttest: there is already a host %q", name)
	}
	// A name need not be a valid file name.
	n := &node{name: name, dir: filepath.Join(c.dir, strconv.Itoa(len(c.nodes))), disk: memfs.New(), join: join}
	c.check(name, "has no directory", vfs.OS.MkdirAll(n.dir))
	n.unmount = vfs.Mount(n.dir, n.disk)
	c.mu.Lock()
	c.nodes = append(c.nodes, n)
	c.mu.Unlock()
	c.Restart(name)
}

func (c *Cluster) ready(name string) *host.Host {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	h := c.Host(name)
	c.check(name, "is not ready", h.Ready(ctx))
	return h
}

func (c *Cluster) check(name, what string, err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatalf("hosttest: host %q %s: %v", name, what, err)
	}
}

// Names lists the hosts, up or down, in the order in which they were added.
func (c *Cluster) Names() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	names := make([]string, len(c.nodes))
	for i, n := range c.nodes {
		names[i] = n.name
	}
	return names
}

// Host returns the running host of that name, or nil. A restart makes a new one.
func (c *Cluster) Host(name string) *host.Host {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, n := range c.nodes {
		if n.name == name {
			return n.host
		}
	}
	return nil
}

func (c *Cluster) node(name string) *node {
	c.t.Helper()
	i := slices.Index(c.Names(), name)
	if i < 0 {
		c.t.Fatalf("hosttest: there is no host %q, only %q", name, c.Names())
	}
	return c.nodes[i]
}

func (c *Cluster) setHost(n *node, h *host.Host) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n.host = h
}

// IDs returns the identities of the named hosts, up or down.
func (c *Cluster) IDs(names ...string) []shard.HostID {
	c.t.Helper()
	ids := make([]shard.HostID, len(names))
	for i, name := range names {
		ids[i] = c.node(name).id
	}
	return ids
}

// Leader waits until a host leads the shard and has committed its whole log, and
// returns its name. If several think that they lead, it is the latest. A leader
// that is cut off counts until it steps down, or another is elected.
func (c *Cluster) Leader(id shard.ID) string {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	for ; ctx.Err() == nil; time.Sleep(pause) {
		var leader string
		var term uint64
		for _, n := range c.nodes {
			if n.host == nil {
				continue
			}
			replicas, _ := n.host.Replicas(ctx) // a host that has stopped leads nothing
			for _, r := range replicas {
				if r.ID == id && r.Leader == r.Host && r.Failure == "" && r.Commit == r.Last && r.Term > term {
					leader, term = n.name, r.Term
				}
			}
		}
		if leader != "" {
			return leader
		}
	}
	c.t.Fatalf("hosttest: shard %d has had no leader for %v", id, waitTimeout)
	return ""
}

// Cut silently holds back whatever one host sends to another, until HealAll. Open
// connections still carry bytes the other way.
func (c *Cluster) Cut(from, to string) {
	c.t.Helper()
	c.cut = true
	c.network.Cut(c.node(from).name, c.node(to).name)
}

// Partition cuts every link, both ways, between the named hosts and the rest.
// Earlier cuts stay.
func (c *Cluster) Partition(side ...string) {
	c.t.Helper()
	for _, other := range c.Names() {
		if slices.Contains(side, other) {
			continue
		}
		for _, name := range side {
			c.Cut(name, other)
			c.Cut(other, name)
		}
	}
}

// HealAll undoes every cut.
func (c *Cluster) HealAll() {
	c.cut = false
	c.network.HealAll()
}

// Stop closes a host in good order, if it is up.
func (c *Cluster) Stop(name string) {
	c.t.Helper()
	if n := c.node(name); n.host != nil {
		faulted := n.host.Err() != nil
		c.setHost(n, nil)
		if err := n.closer.Close(); err != nil && !faulted {
			c.t.Errorf("hosttest: closing host %q: %v", name, err)
		}
	}
}

// Crash cuts a host's power: its connections break, and whatever it had not
// synced may be lost or torn. That includes a database of package statedb inside the
// host's Dir. The application's other files are on a real disk and lose nothing, and
// its state machines are still closed.
func (c *Cluster) Crash(name string) {
	c.t.Helper()
	n := c.node(name)
	if n.host != nil {
		c.setHost(n, nil)
		n.disk.SetHook(func(memfs.Op) error { return memfs.ErrPowerCut })
		// With no power, failures to close are expected.
		_ = n.transport.Close()
		_ = n.closer.Close()
		n.disk.SetHook(nil)
	}
	n.disk.Crash(c.rng)
}

// Restart opens a host again on its disk, after a Stop if it is up.
func (c *Cluster) Restart(name string) *host.Host {
	c.t.Helper()
	c.Stop(name)
	n := c.node(name)
	listener, err := c.network.Listen(name)
	c.check(name, "cannot listen", err)
	config := host.Config{
		Name: name, Transport: listener, Dir: n.dir, Join: n.join, Machines: c.config.Machines,
		Logger: slog.New(slog.NewTextHandler(c.t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})),
	}
	if n.join == nil {
		config.Founders = make(map[string]string)
		for _, founder := range c.config.Hosts {
			config.Founders[founder] = founder
		}
	}
	if c.config.Configure != nil {
		c.config.Configure(&config)
	}
	h, closer, err := c.config.Open(config)
	c.check(name, "cannot open", err)
	n.id, n.closer, n.transport = h.ID(), closer, listener
	c.setHost(n, h)
	return h
}
