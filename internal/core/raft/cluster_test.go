package raft

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/rafthost/raft-host/shard"
)

// hostNames are the hosts of a test cluster, whose IDs count from one.
const hostNames = "ABCDEL"

func nameOf(h shard.HostID) string {
	if h == 0 {
		return "none"
	}
	return hostNames[h-1 : h]
}

// A cluster plays the engine, the network and the disks for one shard.
type cluster struct {
	packings int // how often a settled node was checked
	fatalf   func(format string, args ...any)
	hosts    []*testHost
	// random, if set, draws the timeouts and reorders the messages.
	random *rand.Rand

	queue, held []Message
	rules       []rule
	cut         map[link]bool

	leaders   map[uint64]Addr
	committed map[uint64]commitment
	highest   uint64 // the last index committed anywhere

	tracing    bool
	transcript strings.Builder
}

type link struct{ from, to shard.HostID }

// A rule holds or drops the shard's messages. Unlike a cut, it lets the hosts'
// own heartbeats through.
type rule struct {
	hold     bool
	from, to string
	kinds    []string // any, if empty
	carrying uint64   // if set, only appends that carry this entry or a later one
}

func (r rule) matches(m Message) bool {
	return strings.Contains(r.from, nameOf(m.From.Host)) && strings.Contains(r.to, nameOf(m.To.Host)) &&
		(len(r.kinds) == 0 || slices.Contains(r.kinds, kindNames[m.Kind])) &&
		(r.carrying == 0 || len(m.Entries) > 0 && m.Entries[len(m.Entries)-1].Index >= r.carrying)
}

// A testHost is the Env of at most one replica.
type testHost struct {
	c    *cluster
	id   shard.HostID
	node *Node // nil while the host is down or has no replica
	down bool

	// These outlive a crash.
	replica  ReplicaID
	minMatch ReplicaID // replicas up to this one are gone for good
	stored   Stored

	stalled  bool
	unsynced []pendingWrite

	silence   [len(hostNames) + 1]int
	restarted [len(hostNames) + 1]bool // the peer's next heartbeat has a new epoch
	sleepsOn  map[sleepPact]bool
	leaving   bool

	reads    []*testRead
	sent     map[string]int
	installs int
	told     map[string]string // what the transcript last said of it
}

type pendingWrite struct {
	Write
	base SnapshotMeta
}

type sleepPact struct {
	peer    shard.HostID
	term    uint64
	leading bool
}

type testRead struct {
	name, result string
	ticket       ReadTicket
	term         uint64
	mustSee      uint64 // what was committed when it began
}

func newCluster(fatalf func(string, ...any)) *cluster {
	c := &cluster{fatalf: fatalf, cut: map[link]bool{}, leaders: map[uint64]Addr{}, committed: map[uint64]commitment{}}
	for i := range len(hostNames) {
		c.hosts = append(c.hosts, &testHost{c: c, id: shard.HostID(i + 1), sent: map[string]int{}})
	}
	return c
}

func (c *cluster) say(format string, args ...any) { fmt.Fprintf(&c.transcript, format+"\n", args...) }

func (h *testHost) String() string { return nameOf(h.id) }

func (h *testHost) Send(m Message) {
	h.checkPromise(m)
	m.Entries = slices.Clone(m.Entries)
	h.sent[kindNames[m.Kind]]++
	if m.To.Host != 0 {
		h.c.queue = append(h.c.queue, m)
		return
	}
	for _, peer := range h.c.hosts {
		if m.To.Host = peer.id; peer != h {
			h.c.queue = append(h.c.queue, m)
		}
	}
}

// ReadEntries is never called, since these hosts forget what they trim.
func (h *testHost) ReadEntries(Addr, uint64) bool { return false }

func (h *testHost) SendSnapshot(to Addr) {
	n := h.node
	cut := n.log.MetaAt(max(n.log.Evicted(), n.log.Appliable()))
	h.Send(Message{Kind: MsgSnapshot, From: n.Status().Self, To: to, Term: n.Status().Term, SnapshotMeta: &cut})
}

func (h *testHost) HasRoom(shard.HostID, int64) bool { return true }
func (h *testHost) Silence(peer shard.HostID) int    { return h.silence[peer] }
func (h *testHost) Leaving(peer shard.HostID) bool   { return h.c.hosts[peer-1].leaving }

func (h *testHost) ToggleSleep(peer shard.HostID, term uint64, leading bool) {
	if p := (sleepPact{peer, term, leading}); h.sleepsOn[p] {
		delete(h.sleepsOn, p)
	} else {
		h.sleepsOn[p] = true
	}
}

// Random makes hosts time out in the order of their names, in a script.
func (h *testHost) Random(n int) int {
	if h.c.random != nil {
		return h.c.random.IntN(n)
	}
	return int(h.id-1) * n / len(hostNames)
}

// boot starts the replica from what was synced.
func (h *testHost) boot() {
	h.sleepsOn, h.unsynced = map[sleepPact]bool{}, nil
	h.node = NewNode(h, Addr{h.replica, h.id}, 0, h.stored)
}

func (h *testHost) crash() {
	h.node, h.down, h.unsynced, h.stalled = nil, true, nil, false
	h.serveReads()
}

func (h *testHost) restart() {
	h.down = false
	for _, peer := range h.c.hosts {
		peer.restarted[h.id], h.restarted[peer.id] = true, true
	}
	if h.replica != 0 {
		h.boot()
	}
}

func (h *testHost) deleteReplica() {
	h.node.Halt()
	h.c.say("  %v deletes replica %d", h, h.replica)
	h.minMatch, h.replica, h.node, h.stored, h.unsynced, h.told = h.replica, 0, nil, Stored{}, nil, nil
	h.serveReads()
}

// sync makes the oldest writes durable.
func (h *testHost) sync(count int) {
	for _, w := range h.unsynced[:count] {
		s := &h.stored
		s.State = w.State
		if w.Reset {
			s.Snapshot, s.Entries = w.base, nil
		}
		if len(w.Entries) > 0 {
			s.Entries = append(s.Entries[:w.Entries[0].Index-s.Snapshot.Index-1], w.Entries...)
		}
		h.node.Synced(w.Seq)
	}
	h.unsynced = h.unsynced[count:]
	if h.node.log.Appliable() >= h.node.log.Evicted() {
		h.node.Restored()
	}
}

// compact snapshots what is applied, and drops it from memory and disk.
func (h *testHost) compact() {
	if index := h.node.log.Appliable(); index > h.node.log.Evicted() {
		h.stored.Entries = h.stored.Entries[index-h.stored.Snapshot.Index:]
		h.stored.Snapshot = h.node.log.MetaAt(index)
		h.node.Evict(index)
		h.node.Compact(index)
	}
}

// turn does what the engine does after anything has happened to a replica.
func (h *testHost) turn() {
	for h.node != nil {
		h.node.Flush()
		if w, ok := h.node.TakeWrite(); ok {
			w.Entries = slices.Clone(w.Entries)
			h.unsynced = append(h.unsynced, pendingWrite{w, h.node.log.MetaAt(h.node.log.Evicted())})
		}
		h.check()
		h.checkPacking()
		h.narrate()
		h.serveReads()
		switch {
		case h.node.Status().Removed:
			h.deleteReplica()
		case h.stalled || len(h.unsynced) == 0:
			return
		default:
			h.sync(len(h.unsynced))
		}
	}
}

func (h *testHost) serveReads() {
	for _, r := range h.reads {
		switch n := h.node; {
		case r.result != "waiting":
			continue
		case n == nil || !n.Status().Leading || n.Status().Term != r.term:
			r.result = "failed"
		case n.ConfirmedRound() < r.ticket.Round || n.log.Appliable() < r.ticket.Index:
			continue
		case n.log.Appliable() < r.mustSee:
			h.c.fatalf("%v serves a read at %d, though %d had committed", h, n.log.Appliable(), r.mustSee)
		default:
			r.result = h.c.valueAt(n.log.Appliable())
		}
		h.c.say("  %v ends read %s: %s", h, r.name, r.result)
	}
}

// settle runs until no message is left to deliver.
func (c *cluster) settle() {
	for _, h := range c.hosts {
		h.turn()
	}
	for steps := 0; len(c.queue) > 0; steps++ {
		if steps > 10_000 {
			c.fatalf("messages never stop: %s", describeMessage(c.queue[0]))
		}
		if c.random != nil {
			i := c.random.IntN(len(c.queue))
			c.queue[0], c.queue[i] = c.queue[i], c.queue[0]
		}
		m := c.queue[0]
		c.queue = c.queue[1:]
		i := slices.IndexFunc(c.rules, func(r rule) bool { return r.matches(m) })
		switch {
		case c.cut[link{m.From.Host, m.To.Host}] || i >= 0 && !c.rules[i].hold:
			c.endTransfer(m, false)
		case i >= 0:
			c.held = append(c.held, m)
		default:
			c.deliver(m)
		}
	}
}

func (c *cluster) deliver(m Message) {
	h := c.hosts[m.To.Host-1]
	if !h.down && m.Kind.CreatesReplica() && m.To.Replica > max(h.replica, h.minMatch) {
		if h.node != nil {
			h.deleteReplica()
		}
		h.replica = m.To.Replica
		h.boot()
	}
	arrives := h.node != nil && (m.To.Replica == 0 || m.To.Replica == h.replica)
	if arrives {
		if c.tracing {
			c.say("  %s", describeMessage(m))
		}
		base := h.node.log.Evicted()
		if h.node.Step(&m); h.node.log.Evicted() != base {
			h.installs++
			c.say("  %v installs a snapshot at %d", h, h.node.log.Evicted())
		}
		h.turn()
	}
	c.endTransfer(m, arrives)
}

// snapshotBytes is the size that every snapshot is said to have.
const snapshotBytes = 1000

func (c *cluster) endTransfer(m Message, arrived bool) {
	switch h := c.hosts[m.From.Host-1]; {
	case m.Kind != MsgSnapshot || h.node == nil || h.node.Status().Term != m.Term:
	case arrived:
		h.node.SnapshotSent(m.To, m.SnapshotMeta.Index, snapshotBytes)
	default:
		h.node.SnapshotSent(m.To, 0, 0)
	}
}

// tick passes one heartbeat interval on every host.
func (c *cluster) tick() {
	for _, h := range c.hosts {
		if !h.down {
			h.listen()
		}
	}
	for _, h := range c.hosts {
		if h.node != nil {
			h.node.Tick()
		}
		c.settle()
	}
}

// listen takes the peers' heartbeats, and tells the replica of any that have
// died, restarted or returned.
func (h *testHost) listen() {
	rouse := false
	for _, peer := range h.c.hosts {
		if peer == h {
			continue
		}
		var fell, rose bool
		if p := peer.id; peer.down || h.c.cut[link{p, h.id}] {
			h.silence[p]++
			fell = h.silence[p] == ElectionTicks
		} else {
			fell, rose = h.restarted[p], h.restarted[p] || h.silence[p] >= ElectionTicks
			h.silence[p], h.restarted[p] = 0, false
		}
		if h.node != nil && fell {
			rouse = h.node.PeerDown(peer.id) || rouse
		}
		if h.node != nil && rose {
			rouse = h.node.PeerUp(peer.id) || rouse
		}
	}
	if rouse {
		h.node.CheckLeader()
	}
}
