package engine_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

// fuzzCluster has host a lead shard 1 and follow in shard 2, each with a write behind it.
func fuzzCluster(t testing.TB) (c *cluster, a, b *host) {
	c = newCluster(t, 2, func(c *engine.Config) { c.Workers, c.LogBytes = 1, 64<<10 })
	a, b = c.hosts[0], c.hosts[1]
	c.create(plain, 1, 1, a, b)
	c.create(onDisk, 2, 2, b, a)
	a.write(1)
	a.write(2)
	return c, a, b
}

// FuzzFrame gives a running engine whatever decodes, as if from its peer. A frame
// that lies may ruin a shard, but not the host: it neither panics nor spins, and
// can read its own log afterwards.
func FuzzFrame(f *testing.F) {
	config, _ := raft.FirstConfig([]shard.HostID{2, 1})
	second := *config
	second.Index = 4
	commands := codec.AppendCommands(nil, 1, []codec.Command{{ID: shard.RequestID{Client: 1, Seq: 1}, Data: []byte("x")}})
	for id := range shard.ID(3) {
		var all []byte
		for kind := raft.MsgPreVote; kind <= raft.MsgRemoved; kind++ {
			m := codec.Message{Shard: id + 1, Message: raft.Message{
				Kind: kind, From: raft.Addr{Replica: 1}, To: raft.Addr{Replica: 2}, Term: 2, Granted: true,
				Prev: raft.Position{Index: 3, Term: 2}, Last: raft.Position{Index: 3, Term: 2}, Commit: 3, Match: 3, Round: 1,
			}}
			switch kind {
			case raft.MsgAppend:
				m.Entries = []raft.Entry{{Term: 2, Kind: raft.EntryConfig, Config: &second}, {Term: 2, Kind: raft.EntryCommands, Data: commands}}
			case raft.MsgSnapshot:
				m.Snapshot = &codec.Snapshot{
					Spec: codec.ShardSpec{Kind: plain.kind, MaxClients: 1}, Meta: raft.SnapshotMeta{Position: raft.Position{Index: 9, Term: 2}, Config: config},
					Image: codec.Image{Inline: append([]byte{2, 0, 0}, make([]byte, 16)...)},
				}
			}
			if id == 1 {
				f.Add(codec.AppendMessage(nil, &m))
			}
			if kind != raft.MsgRemoved {
				all = codec.AppendMessage(all, &m)
			}
		}
		f.Add(all)
	}
	change := codec.EncodeChange(shard.Change{Voters: []shard.HostID{2}, Learners: []shard.HostID{1}})
	for op := codec.OpWrite; op <= codec.OpChecksumAt; op++ {
		f.Add(codec.AppendRequest(nil, &codec.Request{Shard: 1, Op: op, Index: 2, Command: codec.Command{Data: change}}))
	}
	f.Add(codec.AppendBeat(codec.AppendReply(nil, &codec.Reply{Shard: 2, Caller: codec.Caller{Token: 1<<48 | 2<<24}, Code: codec.CodeNotLeader, Leader: 7}),
		codec.Beat{Sleepers: 1, Leaving: true}))

	f.Fuzz(func(t *testing.T, body []byte) {
		frame := append(codec.AppendHeader(nil, codec.Header{Epoch: 1, ToEpoch: 1, Sequence: 1 << 20}), body...)
		if new(codec.Frame).Decode(frame, 2, 1) != nil {
			return
		}
		c, a, b := fuzzCluster(t)
		a.startWrite(1, 8)
		a.startWrite(2, 8)
		c.must(a.Deliver(b.id, transport.Log, frame))
		c.settle()
		c.survives(a)
	})
}

var lies = flag.Uint64("lies", 400, "how many seeds of lying frames to run")

// Mutated bytes seldom make a message that is wrong in just the right way. These
// are well formed, with every number close to the truth.
func TestFramesThatLieDoNotBringTheHostDown(t *testing.T) {
	for seed := range *lies {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			c, a, b := fuzzCluster(t)
			for range 20 {
				var frame []byte
				for range 1 + random.IntN(4) {
					frame = codec.AppendMessage(frame, lie(random))
				}
				a.startWrite(shard.ID(1+random.IntN(3)), 8)
				c.must(a.Deliver(b.id, transport.Log, append(codec.AppendHeader(nil, codec.Header{Epoch: 1}), frame...)))
				c.round()
				c.tick(random.IntN(3))
			}
			c.survives(a)
		})
	}
}

func lie(random *rand.Rand) *codec.Message {
	n := random.Uint64N
	position := func() raft.Position { return raft.Position{Index: n(8), Term: n(5)} }
	config := func(index uint64) *raft.Config {
		c := &raft.Config{Index: index, Phase: shard.Phase(n(3)), Next: 4}
		for i, h := range random.Perm(3)[:1+n(3)] {
			m := raft.Member{Addr: raft.Addr{Replica: raft.ReplicaID(1 + n(3)), Host: shard.HostID(h + 1)}, Before: raft.Voter, After: raft.Voter}
			if i > 0 {
				m.Before, m.After = raft.Role(n(3)), raft.Role(n(3))
			}
			c.Members = append(c.Members, m)
		}
		return c
	}
	m := &codec.Message{Shard: shard.ID(1 + n(3)), Message: raft.Message{
		Kind: []raft.MessageKind{raft.MsgAppend, raft.MsgSnapshot, raft.MessageKind(n(15)), raft.MessageKind(n(15))}[n(4)],
		From: raft.Addr{Replica: raft.ReplicaID(n(3))}, To: raft.Addr{Replica: 2}, Term: n(5), Prev: position(), Last: position(),
		Commit: n(6), MinMatch: n(8), Match: n(8), Round: n(3), Granted: n(2) == 0, Transfer: n(2) == 0,
	}}
	switch m.Kind {
	case raft.MsgAppend:
		for i := range n(4) {
			e := raft.Entry{Term: 1 + n(4), Kind: raft.EntryKind(n(4)), Data: []byte{0, 0, 1, 0}}
			if e.Kind == raft.EntryConfig {
				e.Config = config(m.Prev.Index + i + 1)
			}
			m.Entries = append(m.Entries, e)
		}
	case raft.MsgSnapshot:
		at := raft.Position{Index: 1 + n(8), Term: n(5)}
		m.Snapshot = &codec.Snapshot{Spec: codec.ShardSpec{Kind: plain.kind}, Meta: raft.SnapshotMeta{Position: at, Config: config(n(at.Index + 1))}}
		if n(4) > 0 {
			m.Snapshot.Image.Inline = append([]byte{2, 0, 0}, make([]byte, 16)...)
		}
	}
	return m
}

func (c *cluster) survives(h *host) {
	c.tick(3 * timeout)
	c.must(h.Err())
	h.restart()
	c.tick(3)
}
