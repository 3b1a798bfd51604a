package codec

import (
	"github.com/rafthost/raft-host/internal/base/sets"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

// A ForceRequest is one step of forcing a shard. With only Shard set it changes nothing.
type ForceRequest struct {
	Shard shard.ID
	Expel []shard.HostID
	// If Surveyed is set, the replica must still be as it was then. It appends Config in
	// Term, or is deleted if Config is nil.
	Surveyed *raft.Survey
	Config   *raft.Config
	Term     uint64
}

// A ForceReply shows a host after a [ForceRequest].
type ForceReply struct {
	Survey raft.Survey
	// Live are the hosts that it hears from.
	Live    []shard.HostID
	Refusal string
}

// EncodeForceRequest encodes a request.
func EncodeForceRequest(q ForceRequest) []byte {
	w := &wire.ForceRequest{Shard: uint64(q.Shard), Expel: sets.Convert[uint64](q.Expel), Term: q.Term}
	if q.Surveyed != nil {
		w.Surveyed = surveyToWire(*q.Surveyed)
	}
	if q.Config != nil {
		w.Config = configToWire(q.Config)
	}
	return marshal(w)
}

// DecodeForceRequest reverses EncodeForceRequest.
func DecodeForceRequest(b []byte) (ForceRequest, error) {
	var w wire.ForceRequest
	err := unmarshal(b, &w)
	q := ForceRequest{Shard: shard.ID(w.GetShard()), Expel: sets.Convert[shard.HostID](w.GetExpel()), Term: w.GetTerm()}
	if err == nil && w.GetSurveyed() != nil {
		q.Surveyed = new(raft.Survey)
		*q.Surveyed, err = surveyFromWire(w.GetSurveyed())
	}
	if err == nil && w.GetConfig() != nil {
		q.Config, err = configFromWire(w.GetConfig())
	}
	return q, err
}

// EncodeForceReply encodes a reply.
func EncodeForceReply(r ForceReply) []byte {
	return marshal(&wire.ForceReply{Survey: surveyToWire(r.Survey), Live: sets.Convert[uint64](r.Live), Refusal: r.Refusal})
}

// DecodeForceReply reverses EncodeForceReply.
func DecodeForceReply(b []byte) (ForceReply, error) {
	var w wire.ForceReply
	if err := unmarshal(b, &w); err != nil {
		return ForceReply{}, err
	}
	survey, err := surveyFromWire(w.GetSurvey())
	return ForceReply{survey, sets.Convert[shard.HostID](w.GetLive()), w.GetRefusal()}, err
}

func surveyToWire(s raft.Survey) *wire.Survey {
	return &wire.Survey{State: finalStateToWire(0, s.FinalState), Replica: uint64(s.Replica), Term: s.Term, Commit: s.Commit, Failed: s.Failed}
}

func surveyFromWire(w *wire.Survey) (raft.Survey, error) {
	state, err := finalStateFromWire(w.GetState())
	return raft.Survey{FinalState: state, Replica: raft.ReplicaID(w.GetReplica()), Term: w.GetTerm(), Commit: w.GetCommit(), Failed: w.GetFailed()}, err
}
