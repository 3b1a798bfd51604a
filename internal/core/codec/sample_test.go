package codec

import (
	"math/rand/v2"

	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

// The hosts between which the sample frames go.
const sender, receiver shard.HostID = 11, 12

// A sampler makes random values in pairs: the package's own, and the generated
// message that the schema says it is.
type sampler struct{ *rand.Rand }

func newSampler(seed uint64) sampler { return sampler{rand.New(rand.NewPCG(seed, 0))} }

// number is of any width, and often zero.
func (s sampler) number() uint64 { return s.Uint64() >> s.IntN(80) }

func (s sampler) index() uint64 { return s.number()>>2 + 1 }

func (s sampler) coin() bool { return s.IntN(2) == 0 }

func (s sampler) bytes() (b []byte) {
	for range s.IntN(3) * s.IntN(100) {
		b = append(b, byte(s.Uint32()))
	}
	return b
}

func (s sampler) config(index uint64) (*raft.Config, *wire.Config) {
	c := &raft.Config{Index: index, Phase: shard.Phase(s.IntN(3)), Hold: s.coin(), Next: 100, Level: s.Uint32()}
	w := &wire.Config{Index: index, Phase: uint32(c.Phase), Hold: c.Hold, NextReplica: 100, FeatureLevel: c.Level}
	before, after := raft.Voter, raft.Voter
	for i := range 1 + s.Uint64N(5) {
		c.Members = append(c.Members, raft.Member{Addr: raft.Addr{Replica: raft.ReplicaID(i + 1), Host: shard.HostID(^i)}, Before: before, After: after})
		w.Members = append(w.Members, &wire.Member{Replica: i + 1, Host: ^i, Before: uint32(before), After: uint32(after)})
		before, after = raft.Role(s.IntN(3)), raft.Role(s.IntN(3))
	}
	return c, w
}

func (s sampler) entries(first uint64) (own []raft.Entry, generated []*wire.Entry) {
	for i := range s.Uint64N(4) {
		e := raft.Entry{Index: first + i, Term: s.index(), Kind: raft.EntryKind(s.IntN(4)), Data: s.bytes()}
		w := &wire.Entry{Term: e.Term, Kind: uint32(e.Kind), Data: e.Data}
		if e.Kind == raft.EntryConfig {
			e.Config, w.Config = s.config(e.Index)
		}
		own, generated = append(own, e), append(generated, w)
	}
	return own, generated
}

func (s sampler) base(file bool) (*Snapshot, *wire.Base) {
	c := ShardSpec{Kind: "kind", Params: s.bytes(), MaxClients: s.number(), MaxResultBytes: s.number()}
	b := &Snapshot{Spec: c, Meta: raft.SnapshotMeta{Position: raft.Position{Index: s.index(), Term: s.index()}}}
	w := &wire.Base{
		Charter: &wire.Charter{Kind: c.Kind, Params: c.Params, MaxClients: c.MaxClients, MaxResultBytes: c.MaxResultBytes},
		Index:   b.Meta.Index, Term: b.Meta.Term,
	}
	b.Meta.Config, w.Config = s.config(s.Uint64N(b.Meta.Index + 1))
	if file {
		b.Image = Image{File: "1-2-3.snap", FileBytes: int64(s.index()), FileCRC: s.Uint32()}
		w.Image = &wire.Image{File: b.Image.File, FileBytes: b.Image.FileBytes, FileCrc32C: b.Image.FileCRC}
	} else if b.Image.Inline = s.bytes(); b.Image.Exists() {
		w.Image = &wire.Image{Inline: b.Image.Inline}
	}
	return b, w
}

func (s sampler) positions() (own []raft.Position, packed []uint64) {
	for range s.IntN(4) {
		p := raft.Position{Index: s.index(), Term: s.number()}
		own, packed = append(own, p), append(packed, p.Index, p.Term)
	}
	return own, packed
}

func (s sampler) message() (Message, *wire.Message) {
	w := &wire.Message{
		Shard: s.index(), Kind: 1 + s.Uint32N(uint32(raft.MsgRemoved)), FromReplica: s.number(), ToReplica: s.number(), Term: s.number(),
		PrevIndex: s.index(), PrevTerm: s.number(), LastIndex: s.number(), LastTerm: s.number(),
		Commit: s.number(), Floor: s.number(), Match: s.number(), Round: s.number(), Granted: s.coin(), Transfer: s.coin(), Pinned: s.coin(),
	}
	if s.coin() {
		w.Kind = uint32(raft.MsgAppend)
	}
	m := Message{Shard: shard.ID(w.Shard), Message: raft.Message{
		Kind: raft.MessageKind(w.Kind), Term: w.Term,
		From: raft.Addr{Replica: raft.ReplicaID(w.FromReplica), Host: sender}, To: raft.Addr{Replica: raft.ReplicaID(w.ToReplica), Host: receiver},
		Prev: raft.Position{Index: w.PrevIndex, Term: w.PrevTerm}, Last: raft.Position{Index: w.LastIndex, Term: w.LastTerm},
		Commit: w.Commit, MinMatch: w.Floor, Match: w.Match, Round: w.Round, Granted: w.Granted, Transfer: w.Transfer, Pinned: w.Pinned,
	}}
	if s.coin() {
		w.Health, w.HealthTicks = 1+s.Uint32N(uint32(Failed)), s.Uint32()
		m.Health, m.HealthTicks = Health(w.Health), w.HealthTicks
	}
	m.Traced, w.Marks = several(s, func() (TracedEntry, *wire.Mark) {
		mark := TracedEntry{Index: s.number(), Trace: Trace{3: 7, 24: byte(s.Uint32())}}
		return mark, &wire.Mark{Index: mark.Index, Trace: mark.Trace[:]}
	})
	switch m.Kind {
	case raft.MsgAppend:
		m.Entries, w.Entries = s.entries(m.Prev.Index + 1)
	case raft.MsgSnapshot:
		m.Snapshot, w.Snapshot = s.base(false)
		m.SnapshotMeta = &m.Snapshot.Meta
	}
	if m.Kind == raft.MsgSnapshot || m.Kind == raft.MsgRemoved {
		m.Prev, w.PrevIndex, w.PrevTerm = raft.Position{}, 0, 0
		m.Splits, w.Splits = s.positions()
	}
	return m, w
}

func (s sampler) command() Command {
	c := Command{ID: shard.RequestID{Client: s.number(), Seq: s.number(), Floor: s.number(), Since: s.number()}, After: s.number(), Data: s.bytes()}
	if s.coin() {
		c.Trace = &Trace{0: 1, 24: byte(s.Uint32())}
	}
	return c
}

func (s sampler) request() (Request, *wire.Request) {
	q := Request{Shard: shard.ID(s.number()), Caller: Caller{sender, s.number()}, Op: Op(s.IntN(20)), Index: s.number(), Command: s.command()}
	w := &wire.Request{
		Shard: uint64(q.Shard), Token: q.Caller.Token, Op: uint32(q.Op), Index: q.Index, After: q.After, Data: q.Data,
		Client: q.ID.Client, Seq: q.ID.Seq, Floor: q.ID.Floor, Since: q.ID.Since,
	}
	if q.Trace != nil {
		w.Trace = q.Trace[:]
	}
	return q, w
}

func (s sampler) reply() (Reply, *wire.Reply) {
	w := &wire.Reply{Shard: s.number(), Token: s.number(), Code: s.Uint32N(20), Index: s.number(), Leader: s.number(), Data: s.bytes()}
	return Reply{shard.ID(w.Shard), Caller{receiver, w.Token}, Code(w.Code), w.Index, shard.HostID(w.Leader), w.Data}, w
}

// several returns up to three pairs.
func several[Own, Generated any](s sampler, pair func() (Own, Generated)) (own []Own, generated []Generated) {
	for range s.IntN(4) {
		o, g := pair()
		own, generated = append(own, o), append(generated, g)
	}
	return own, generated
}

func (s sampler) frame() (*Frame, *wire.Frame) {
	w := &wire.Frame{Epoch: s.number(), ToEpoch: s.number(), Sequence: s.number()}
	f := &Frame{Header: Header{w.Epoch, w.ToEpoch, w.Sequence}, HasBeat: s.coin()}
	if f.HasBeat {
		f.Beat = Beat{s.number(), s.coin(), int64(s.number()), int64(s.number()), s.coin()}
		w.Beat = &wire.Beat{Sleepers: f.Beat.Sleepers, Leaving: f.Beat.Leaving, Sent: uint64(f.Beat.Sent), Echo: uint64(f.Beat.Echo), AwaitsPieces: f.Beat.AwaitsPieces}
	}
	f.Messages, w.Messages = several(s, s.message)
	f.Requests, w.Requests = several(s, s.request)
	f.Replies, w.Replies = several(s, s.reply)
	f.Placeholders, w.Placeholders = several(s, func() (Placeholder, *wire.Placeholder) {
		p := &wire.Placeholder{Shard: s.index(), Item: s.number()}
		return Placeholder{shard.ID(p.Shard), p.Item}, p
	})
	f.Pieces, w.Pieces = several(s, func() (Piece, *wire.Piece) {
		p := &wire.Piece{Shard: s.index(), Item: s.number(), Size: MaxItemBytes, Offset: s.Uint64N(1 << 20), Data: []byte("piece")}
		return Piece{shard.ID(p.Shard), p.Item, p.Size, p.Offset, p.Data}, p
	})
	f.SentBelow = s.number()
	w.SentBelow = f.SentBelow
	return f, w
}

func (s sampler) record() (Record, *wire.Record) {
	w := &wire.Record{Shard: s.index(), Replica: s.number(), Kind: s.Uint32N(4), Term: s.number(), Vote: s.number(), Commit: s.number()}
	r := Record{
		Shard: shard.ID(w.Shard), Replica: raft.ReplicaID(w.Replica), Kind: RecordKind(w.Kind),
		State: raft.HardState{Term: w.Term, Vote: raft.ReplicaID(w.Vote), Commit: w.Commit},
	}
	if r.Kind == RecordCheckpoint || r.Kind == RecordRemoval {
		r.Snapshot, w.Base = s.base(s.coin())
		r.Splits, w.Splits = s.positions()
	}
	if r.Entries, w.Entries = s.entries(s.index()); len(r.Entries) > 0 {
		w.FirstIndex = r.Entries[0].Index
	}
	return r, w
}
