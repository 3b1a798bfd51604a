package codec

import (
	"strings"

	"github.com/rafthost/raft-host/internal/base/sets"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

// A NewShard describes a new shard.
type NewShard struct {
	ID     shard.ID
	Kind   string
	Params []byte
	Voters []shard.HostID
	// Limits is zero at level 1.
	Limits Limits
	// Imported is as in [ShardSpec]. A request to create shards never carries it.
	Imported uint64
}

// Limits are the parts of a spec that the library chooses, and that all founders must share.
type Limits struct {
	// Level is the feature level of the shard's entries.
	Level uint32
	// MaxClients and MaxResultBytes bound its table of results.
	MaxClients, MaxResultBytes uint64
}

const maxSpecs = 1 << 16

// EncodeSpecs encodes a request to create up to 65,536 shards.
func EncodeSpecs(specs []NewShard) []byte {
	var w wire.Creation
	for _, s := range specs {
		w.Specs = append(w.Specs, &wire.Spec{
			Shard: uint64(s.ID), Kind: s.Kind, Params: s.Params, Voters: sets.Convert[uint64](s.Voters),
			Level: s.Limits.Level, MaxClients: s.Limits.MaxClients, MaxResultBytes: s.Limits.MaxResultBytes,
		})
	}
	return marshal(&w)
}

// DecodeSpecs reverses EncodeSpecs.
func DecodeSpecs(b []byte) ([]NewShard, error) {
	var w wire.Creation
	err := unmarshalBounded(b, &w, 1, maxSpecs, len(b))
	specs := make([]NewShard, len(w.GetSpecs()))
	for i, s := range w.GetSpecs() {
		limits := Limits{s.GetLevel(), s.GetMaxClients(), s.GetMaxResultBytes()}
		specs[i] = NewShard{shard.ID(s.GetShard()), s.GetKind(), s.GetParams(), sets.Convert[shard.HostID](s.GetVoters()), limits, 0}
	}
	return specs, err
}

// EncodeChange encodes the data of an OpChange.
func EncodeChange(c shard.Change) []byte { return marshal(changeToWire(c)) }

// DecodeChange reverses EncodeChange.
func DecodeChange(b []byte) (shard.Change, error) {
	var w wire.Change
	err := unmarshal(b, &w)
	return changeFromWire(&w), err
}

func changeToWire(c shard.Change) *wire.Change {
	return &wire.Change{Voters: sets.Convert[uint64](c.Voters), Learners: sets.Convert[uint64](c.Learners), Hold: c.Hold, IfIndex: c.IfIndex}
}

func changeFromWire(w *wire.Change) shard.Change {
	return shard.Change{
		Voters: sets.Convert[shard.HostID](w.GetVoters()), Learners: sets.Convert[shard.HostID](w.GetLearners()),
		Hold: w.GetHold(), IfIndex: w.GetIfIndex(),
	}
}

// EncodeStatus encodes the result of an OpStatus.
func EncodeStatus(s shard.Status) []byte {
	m := s.Membership
	w := &wire.Status{
		Shard: uint64(s.ID), Kind: s.Kind, Host: uint64(s.Host), Leader: uint64(s.Leader), Term: s.Term,
		Last: s.Last, Commit: s.Commit, Applied: s.Applied, Asleep: s.Asleep,
		Membership: &wire.Membership{
			Index: m.Index, Committed: m.Committed, Phase: uint32(m.Phase), Target: changeToWire(m.Target),
			Voters: sets.Convert[uint64](m.Voters), Outgoing: sets.Convert[uint64](m.Outgoing), Learners: sets.Convert[uint64](m.Learners),
		},
		OldSide: sideToWire(s.OldSide), NewSide: sideToWire(s.NewSide), Failure: strings.ToValidUTF8(s.Failure, "?"),
		StuckIn: s.StuckIn,
	}
	for _, p := range s.Members {
		w.Members = append(w.Members, &wire.Progress{
			Host: uint64(p.Host), Reachable: p.Reachable, Lag: p.Lag, Copying: p.Copying, CopiedBytes: p.CopiedBytes,
			Stuck: p.Stuck, Outpaced: p.Outpaced,
		})
	}
	return marshal(w)
}

// DecodeStatus reverses EncodeStatus.
func DecodeStatus(b []byte) (shard.Status, error) {
	var w wire.Status
	err := unmarshalBounded(b, &w, 11, 2*raft.MaxMembers, maxMembersBytes)
	m := w.GetMembership()
	s := shard.Status{
		ID: shard.ID(w.GetShard()), Kind: w.GetKind(), Host: shard.HostID(w.GetHost()), Leader: shard.HostID(w.GetLeader()),
		Term: w.GetTerm(), Last: w.GetLast(), Commit: w.GetCommit(), Applied: w.GetApplied(), Asleep: w.GetAsleep(),
		Membership: shard.Membership{
			Index: m.GetIndex(), Committed: m.GetCommitted(), Phase: shard.Phase(m.GetPhase()), Target: changeFromWire(m.GetTarget()),
			Voters: sets.Convert[shard.HostID](m.GetVoters()), Outgoing: sets.Convert[shard.HostID](m.GetOutgoing()),
			Learners: sets.Convert[shard.HostID](m.GetLearners()),
		},
		OldSide: sideFromWire(w.GetOldSide()), NewSide: sideFromWire(w.GetNewSide()), Failure: w.GetFailure(),
		StuckIn: w.GetStuckIn(),
	}
	for _, p := range w.GetMembers() {
		s.Members = append(s.Members, shard.Progress{
			Host: shard.HostID(p.GetHost()), Reachable: p.GetReachable(), Lag: p.GetLag(),
			Copying: p.GetCopying(), CopiedBytes: p.GetCopiedBytes(), Stuck: p.GetStuck(), Outpaced: p.GetOutpaced(),
		})
	}
	return s, err
}

func sideToWire(s shard.Side) *wire.Side {
	return &wire.Side{Voters: int64(s.Voters), Reachable: int64(s.Reachable)}
}

func sideFromWire(w *wire.Side) shard.Side {
	return shard.Side{Voters: int(w.GetVoters()), Reachable: int(w.GetReachable())}
}
