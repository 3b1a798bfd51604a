package codec

import (
	"fmt"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/core/quorum"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

// A ShardSpec is what a shard is created with. It never changes.
type ShardSpec struct {
	Kind   string
	Params []byte
	// MaxClients and MaxResultBytes bound the table of results. They travel
	// with the shard, because every replica must evict alike.
	MaxClients, MaxResultBytes uint64
	// Imported is a digest of the snapshot that the shard began with, or zero.
	Imported uint64
}

// An Image is the bytes of a snapshot, either inline or in a file. The zero
// Image is none.
type Image struct {
	Inline    []byte
	File      string
	FileBytes int64
	FileCRC   uint32
}

// Exists reports whether there is an image. One is never empty, since it begins
// with the table of results.
func (i Image) Exists() bool { return len(i.Inline) > 0 || i.File != "" }

// A Snapshot is a shard's state as of one log index.
type Snapshot struct {
	Spec  ShardSpec
	Meta  raft.SnapshotMeta
	Image Image
	// Claim is the keys that must be reserved before Image is loaded, if any.
	Claim []byte
}

// appendMessage appends a generated message as a nested field.
func appendMessage(b []byte, num protowire.Number, m proto.Message) []byte {
	return AppendSized(appendTag(b, num, protowire.BytesType), marshal(m))
}

// marshal cannot fail: the only cause would be a string that is not UTF-8, and
// callers make sure of theirs.
func marshal(m proto.Message) []byte {
	b, _ := proto.Marshal(m)
	return b
}

func unmarshal(b []byte, m proto.Message) error {
	if err := proto.Unmarshal(b, m); err != nil {
		return fmt.Errorf("%w: %w", ErrMalformed, err)
	}
	return nil
}

// maxMembersBytes is ample for the members of a configuration or of a status.
const maxMembersBytes = 2 * raft.MaxMembers * 128

// unmarshalBounded first refuses a message with too much in one field. The
// generated code turns two bytes of a list into a whole struct, without limit.
func unmarshalBounded(b []byte, m proto.Message, num protowire.Number, maxItems, maxBytes int) error {
	for c := NewCursor(b); c.More(); {
		if n, _, item := c.field(); n == num {
			maxItems, maxBytes = maxItems-1, maxBytes-len(item)
		}
		if c.Err() != nil || maxItems < 0 || maxBytes < 0 {
			return fmt.Errorf("%w: %s is cut short or over its limits", ErrMalformed, proto.MessageName(m))
		}
	}
	return unmarshal(b, m)
}

func snapshotToWire(b *Snapshot) *wire.Base {
	c := b.Spec
	w := &wire.Base{
		Charter: &wire.Charter{Kind: c.Kind, Params: c.Params, MaxClients: c.MaxClients, MaxResultBytes: c.MaxResultBytes, Imported: c.Imported},
		Index:   b.Meta.Index,
		Term:    b.Meta.Term,
		Claim:   b.Claim,
	}
	if b.Meta.Index != 0 {
		w.Config = configToWire(b.Meta.Config)
	}
	if i := b.Image; i.Exists() {
		w.Image = &wire.Image{Inline: i.Inline, File: i.File, FileBytes: i.FileBytes, FileCrc32C: i.FileCRC}
	}
	return w
}

func decodeSnapshot(b []byte) (*Snapshot, error) {
	var w wire.Base
	if err := unmarshalBounded(b, &w, 4, 1, maxMembersBytes); err != nil {
		return nil, err
	}
	c, i := w.GetCharter(), w.GetImage()
	base := &Snapshot{
		Spec:  ShardSpec{c.GetKind(), c.GetParams(), c.GetMaxClients(), c.GetMaxResultBytes(), c.GetImported()},
		Meta:  raft.SnapshotMeta{Position: raft.Position{Index: w.GetIndex(), Term: w.GetTerm()}},
		Image: Image{i.GetInline(), i.GetFile(), i.GetFileBytes(), i.GetFileCrc32C()},
		Claim: w.GetClaim(),
	}
	if strings.ContainsAny(base.Image.File, `/\`) || w.GetConfig().GetIndex() > w.GetIndex() {
		return nil, fmt.Errorf("%w: base at index %d", ErrMalformed, w.GetIndex())
	}
	if w.GetIndex() == 0 {
		return base, nil
	}
	var err error
	base.Meta.Config, err = configFromWire(w.GetConfig())
	return base, err
}

func configToWire(c *raft.Config) *wire.Config {
	w := &wire.Config{Index: c.Index, Phase: uint32(c.Phase), Hold: c.Hold, NextReplica: uint64(c.Next), FeatureLevel: c.Level}
	for _, m := range c.Members {
		w.Members = append(w.Members, &wire.Member{
			Replica: uint64(m.Replica), Host: uint64(m.Host), Before: uint32(m.Before), After: uint32(m.After),
		})
	}
	return w
}

func decodeConfig(b []byte) (*raft.Config, error) {
	var w wire.Config
	if err := unmarshalBounded(b, &w, 4, 2*raft.MaxMembers, maxMembersBytes); err != nil {
		return nil, err
	}
	return configFromWire(&w)
}

// configFromWire refuses whatever would break the protocol's assumptions.
func configFromWire(w *wire.Config) (*raft.Config, error) {
	ok := w.GetPhase() <= uint32(shard.Joint) && len(w.GetMembers()) <= 2*raft.MaxMembers
	c := &raft.Config{
		Index: w.GetIndex(), Phase: shard.Phase(w.GetPhase()), Hold: w.GetHold(),
		Next: raft.ReplicaID(w.GetNextReplica()), Level: w.GetFeatureLevel(),
	}
	var before, after int
	for i := 0; ok && i < len(w.GetMembers()); i++ {
		wm := w.GetMembers()[i]
		m := raft.Member{
			Addr:   raft.Addr{Replica: raft.ReplicaID(wm.GetReplica()), Host: shard.HostID(wm.GetHost())},
			Before: raft.Role(wm.GetBefore()), After: raft.Role(wm.GetAfter()),
		}
		_, twice := c.On(m.Host)
		ok = !twice && m.Host != 0 && m.Replica != 0 && m.Replica < c.Next &&
			max(wm.GetBefore(), wm.GetAfter()) <= uint32(raft.Voter)
		if m.Before == raft.Voter {
			before++
		}
		if m.After == raft.Voter {
			after++
		}
		c.Members = append(c.Members, m)
	}
	if !ok || min(before, after) == 0 || max(before, after) > quorum.MaxVoters {
		return nil, fmt.Errorf("%w: configuration at index %d", ErrMalformed, c.Index)
	}
	return c, nil
}
