package codec

import (
	"encoding/binary"
	"fmt"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

// EncodeSplit encodes the data of an OpSplit, which is also that of its entry.
func EncodeSplit(child shard.ID, params []byte) []byte {
	return marshal(&wire.Split{Child: uint64(child), Params: params})
}

// DecodeSplit reverses EncodeSplit.
func DecodeSplit(b []byte) (child shard.ID, params []byte, err error) {
	var w wire.Split
	if err = unmarshal(b, &w); err == nil && w.GetChild() == 0 {
		err = fmt.Errorf("%w: a split names no child", ErrMalformed)
	}
	return shard.ID(w.GetChild()), w.GetParams(), err
}

// SplitsLevel is the level from which messages and checkpoints list a shard's splits.
const SplitsLevel = 2

// FitSplits makes a message fit for a cluster's level. Below SplitsLevel only the
// latest split is sent, in Prev, which a snapshot or a removal has no other use for.
func (m *Message) FitSplits(level uint32) {
	if len(m.Splits) > 0 && level < SplitsLevel {
		m.Prev, m.Splits = m.Splits[len(m.Splits)-1], nil
	}
}

// expandSplits reverses FitSplits, as far as it can.
func (m *Message) expandSplits() {
	if (m.Kind == raft.MsgSnapshot || m.Kind == raft.MsgRemoved) && m.Prev.Index != 0 && m.Splits == nil {
		m.Prev, m.Splits = raft.Position{}, []raft.Position{m.Prev}
	}
}

// appendPositions appends a packed field that holds each index and then its term.
func appendPositions(b []byte, num protowire.Number, positions []raft.Position) []byte {
	if len(positions) == 0 {
		return b
	}
	b, start := open(b, num)
	for _, p := range positions {
		b = binary.AppendUvarint(binary.AppendUvarint(b, p.Index), p.Term)
	}
	return finish(b, start)
}

func decodePositions(b []byte) (positions []raft.Position, err error) {
	c := NewCursor(b)
	for c.More() {
		positions = append(positions, raft.Position{Index: c.Uint(), Term: c.Uint()})
	}
	return positions, c.Err()
}
