package engine_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

// timeout is the election timeout, in ticks.
const timeout = raft.ElectionTicks

// A cluster is whole engines on one goroutine. Work takes no time: between two
// ticks every stage runs, and every frame is carried, until nothing is left.
type cluster struct {
	t      testing.TB
	hosts  []*host
	random *rand.Rand
	ticks  int
	cut    map[[2]*host]bool
	// lose and loseReply see all that is carried, and may have it dropped.
	lose      func(*codec.Message) bool
	loseReply func(*codec.Reply) bool
	// wires, unless nil, carry the frames in place of carry, and take time.
	wires *wires
	// watch is called after every round of the stages.
	watch func()
}

type host struct {
	*engine.Engine // nil while it is down
	cluster        *cluster
	id             shard.HostID
	config         engine.Config
	fs             *memfs.FS
	machines       testmachine.Machines
	stages         []engine.Stage
	// stalled names the stages that do not run.
	stalled map[string]bool
	events  []replica.Event
}

// newCluster starts hosts a, b, c and so on, which have heard of one another.
func newCluster(t testing.TB, hosts int, tune ...func(*engine.Config)) *cluster {
	c := &cluster{t: t, random: rand.New(rand.NewPCG(1, 2)), cut: map[[2]*host]bool{}}
	for i := range hosts {
		h := &host{cluster: c, id: shard.HostID(i + 1), fs: memfs.New(), stalled: map[string]bool{}}
		h.machines.FS = h.fs
		h.config = engine.Config{
			Host: h.id, FS: h.fs, Dir: "data", Factories: h.machines.Factories(), Logger: slog.New(slog.DiscardHandler),
			Now:        func() time.Time { return time.Unix(int64(c.ticks), 0) },
			OpenStream: h.openStream, Redial: func(shard.HostID) {},
			Observe: func(e replica.Event) { h.events = append(h.events, e) },
			Workers: 2, Appliers: 1, Senders: 1,
			LogBytes: 256 << 10, MemoryBytes: 64 << 20, InlineBytes: 1 << 10, MaxClients: 64, MaxResultBytes: 1 << 20,
		}
		for _, fn := range tune {
			fn(&h.config)
		}
		c.hosts = append(c.hosts, h)
	}
	for _, h := range c.hosts {
		h.start()
	}
	c.tick(1)
	return c
}

func (c *cluster) abc() (_, _, _ *host) { return c.hosts[0], c.hosts[1], c.hosts[2] }

func (c *cluster) must(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

func (h *host) String() string { return string(rune('a' + h.id - 1)) }

func (h *host) open() (err error) {
	h.config.Epoch++
	h.config.Seed = [32]byte{byte(h.id), byte(h.config.Epoch)}
	if h.Engine, err = engine.Open(h.config); err != nil {
		return err
	}
	h.stages = h.Stages()
	for _, peer := range h.cluster.hosts {
		h.AddPeer(peer.id)
	}
	return nil
}

func (h *host) start() {
	h.cluster.t.Helper()
	h.cluster.must(h.open())
}

// crash cuts the host's power, and repairs its disk's faults.
func (h *host) crash() {
	h.Engine = nil
	h.fs.SetHook(nil)
	h.fs.Crash(h.cluster.random)
	clear(h.stalled)
}

func (h *host) restart() {
	h.cluster.t.Helper()
	h.crash()
	h.start()
}

// cutPowerAt has the power fail just before the nth operation from now that
// changes the disk. The result reports whether it has.
func (h *host) cutPowerAt(n int) (wasCut func() bool) {
	h.fs.SetHook(func(op memfs.Op) error {
		if !slices.Contains([]memfs.OpKind{memfs.OpOpen, memfs.OpList, memfs.OpRead, memfs.OpSize}, op.Kind) {
			if n--; n == 0 {
				h.Engine = nil
				return memfs.ErrPowerCut
			}
		}
		return nil
	})
	return func() bool { return n <= 0 }
}

func (h *host) up() bool { return h.Engine != nil && h.Err() == nil }

// A stream is handed over whole when it is closed.
type stream struct {
	bytes.Buffer
	close func() error
}

func (s *stream) Close() error { return s.close() }

func (h *host) openStream(ctx context.Context, id shard.HostID, header []byte) (replica.Stream, error) {
	s, to := new(stream), h.cluster.hosts[id-1]
	s.close = func() error {
		if ctx.Err() != nil || !h.cluster.joined(h, to) {
			return errors.New("the stream broke")
		}
		return to.ReceiveSnapshot(h.id, header, s)
	}
	return s, nil
}

func (c *cluster) joined(from, to *host) bool {
	return from.up() && to.up() && !c.cut[[2]*host{from, to}]
}

// sever loses all frames between a host and the others named, or all others.
func (c *cluster) sever(h *host, others ...*host) {
	if len(others) == 0 {
		others = c.hosts
	}
	for _, o := range others {
		c.cut[[2]*host{h, o}], c.cut[[2]*host{o, h}] = true, true
	}
}

func (c *cluster) heal() {
	clear(c.cut)
	c.lose, c.loseReply = nil, nil
}

// round runs each stage once, and carries the frames. It reports whether anything happened.
func (c *cluster) round() (busy bool) {
	for _, h := range c.hosts {
		for _, s := range h.stages {
			busy = h.up() && !h.stalled[s.Name] && s.Run() || busy
		}
		for _, to := range c.hosts {
			busy = c.carry(h, to, transport.Control) || busy
			busy = c.carry(h, to, transport.Log) || busy
			busy = c.carry(h, to, transport.Bulk) || busy
		}
	}
	if c.watch != nil {
		c.watch()
	}
	return busy
}

func (c *cluster) carry(from, to *host, lane transport.Lane) (carried bool) {
	if c.wires != nil {
		return c.wires.carry(from, to, lane)
	}
	for frame := []byte(nil); from.up(); carried = true {
		if frame = from.NextFrame(to.id, lane, frame); frame == nil {
			break
		}
		if c.joined(from, to) {
			c.must(to.Deliver(from.id, lane, c.filter(frame[engine.FramePrefixBytes:], from, to)))
		}
	}
	return carried
}

func (c *cluster) filter(frame []byte, from, to *host) []byte {
	if c.lose == nil && c.loseReply == nil {
		return frame
	}
	var f codec.Frame
	if c.must(f.Decode(frame, from.id, to.id)); f.SentBelow != 0 || len(f.Placeholders) > 0 {
		return frame // large items are not filtered
	}
	kept := codec.AppendHeader(nil, f.Header)
	if f.HasBeat {
		kept = codec.AppendBeat(kept, f.Beat)
	}
	for _, m := range f.Messages {
		if c.lose == nil || !c.lose(&m) {
			kept = codec.AppendMessage(kept, &m)
		}
	}
	for _, q := range f.Requests {
		kept = codec.AppendRequest(kept, &q)
	}
	for _, r := range f.Replies {
		if c.loseReply == nil || !c.loseReply(&r) {
			kept = codec.AppendReply(kept, &r)
		}
	}
	return kept
}

// deliver hands over messages that were held back.
func (c *cluster) deliver(messages ...codec.Message) {
	c.t.Helper()
	for _, m := range messages {
		from, to := c.hosts[m.From.Host-1], c.hosts[m.To.Host-1]
		frame := codec.AppendHeader(nil, codec.Header{Epoch: from.config.Epoch, ToEpoch: to.config.Epoch})
		c.must(to.Deliver(from.id, transport.Control, codec.AppendMessage(frame, &m)))
		c.settle()
	}
}

func (c *cluster) settle() {
	c.t.Helper()
	for rounds := 0; c.round(); rounds++ {
		if rounds == 100_000 {
			c.t.Fatal("the hosts keep busy though no time passes")
		}
	}
}

func (c *cluster) tick(n int) {
	c.t.Helper()
	for range n {
		c.ticks++
		for _, h := range c.hosts {
			if h.up() {
				h.Tick()
			}
		}
		c.settle()
	}
}

// within ticks until a condition holds, and fails if that takes longer than a limit.
func (c *cluster) within(ticks int, what string, holds func() bool) {
	c.t.Helper()
	c.settle()
	for waited := 0; !holds(); waited++ {
		if waited == ticks {
			c.t.Fatalf("after %d ticks it is not yet so that %s; shard 1 is\n%s", ticks, what, c.describe(1))
		}
		c.tick(1)
	}
}
