package codec

import (
	"errors"

	"github.com/rafthost/raft-host/internal/base/sets"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

// EncodeRemoval encodes a request to remove shards, which may ask for a [RemovalReport].
func EncodeRemoval(ids []shard.ID, report bool) []byte {
	return marshal(&wire.Removal{Shards: sets.Convert[uint64](ids), Report: report})
}

// DecodeRemoval reverses EncodeRemoval.
func DecodeRemoval(b []byte) (ids []shard.ID, report bool, err error) {
	var w wire.Removal
	err = unmarshal(b, &w)
	return sets.Convert[shard.ID](w.GetShards()), w.GetReport(), err
}

// A RemovalReport is what a host held of some shards when it removed them.
type RemovalReport struct {
	// States lacks the shards of which the host no longer knows.
	States map[shard.ID]raft.FinalState
	// Hosts are all that it knows to belong to the cluster.
	Hosts []shard.HostID
}

// EncodeRemovalReport begins with a zero byte, which the text of a refusal never does.
func EncodeRemovalReport(r RemovalReport) []byte {
	w := &wire.RemovalReport{Hosts: sets.Convert[uint64](r.Hosts)}
	for id, s := range r.States {
		w.States = append(w.States, finalStateToWire(id, s))
	}
	return append([]byte{0}, marshal(w)...)
}

// DecodeRemovalReport reads the reply to a removal. That of a level 1 host is an empty
// report, and a refusal is an error.
func DecodeRemovalReport(b []byte) (RemovalReport, error) {
	if len(b) == 0 {
		return RemovalReport{}, nil
	} else if b[0] != 0 {
		return RemovalReport{}, errors.New(string(b))
	}
	var w wire.RemovalReport
	if err := unmarshalBounded(b[1:], &w, 1, maxSpecs, len(b)); err != nil {
		return RemovalReport{}, err
	}
	r := RemovalReport{States: make(map[shard.ID]raft.FinalState), Hosts: sets.Convert[shard.HostID](w.GetHosts())}
	for _, state := range w.GetStates() {
		s, err := finalStateFromWire(state)
		if err != nil {
			return RemovalReport{}, err
		}
		r.States[shard.ID(state.GetShard())] = s
	}
	return r, nil
}

func finalStateToWire(id shard.ID, s raft.FinalState) *wire.FinalState {
	w := &wire.FinalState{Shard: uint64(id), Deleted: uint64(s.Deleted), LastIndex: s.Last.Index, LastTerm: s.Last.Term}
	if s.Config != nil {
		w.Config = configToWire(s.Config)
	}
	return w
}

func finalStateFromWire(w *wire.FinalState) (s raft.FinalState, err error) {
	s = raft.FinalState{Deleted: raft.ReplicaID(w.GetDeleted()), Last: raft.Position{Index: w.GetLastIndex(), Term: w.GetLastTerm()}}
	if w.GetConfig() != nil {
		s.Config, err = configFromWire(w.GetConfig())
	}
	return s, err
}
