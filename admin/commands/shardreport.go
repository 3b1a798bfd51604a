package commands

import (
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
)

const (
	phaseUnknown = "unknown"
	phaseStable  = "stable"
	phaseCatchUp = "catch-up"
	phaseJoint   = "joint"
	// phaseUnlisted marks a shard of which only the ID is known. Scripts never see it.
	phaseUnlisted = "unlisted"
)

// storeKind is the kind of the store's shards.
const storeKind = "kv"

// A shardReport is a shard as scripts read it. Its lists are never null.
type shardReport struct {
	ID              uint64          `json:"id"`
	Kind            string          `json:"kind"`
	Name            string          `json:"name,omitempty"`
	Slots           []uint32        `json:"slots,omitempty"`
	Keys            *keysReport     `json:"keys,omitempty"`
	Leader          string          `json:"leader"`
	Term            uint64          `json:"term"`
	Voters          []string        `json:"voters"`
	Outgoing        []string        `json:"outgoing"`
	Learners        []string        `json:"learners"`
	Phase           string          `json:"phase"`
	Target          []string        `json:"target"`
	Hold            bool            `json:"hold"`
	ConfigIndex     uint64          `json:"config_index"`
	ConfigCommitted bool            `json:"config_committed"`
	CommitIndex     uint64          `json:"commit_index"`
	Quorum          bool            `json:"quorum"`
	Pinned          bool            `json:"pinned"`
	PinnedLeader    string          `json:"pinned_leader"`
	Asleep          bool            `json:"asleep"`
	OldSide         sideReport      `json:"old_side"`
	NewSide         sideReport      `json:"new_side"`
	Replicas        []replicaReport `json:"replicas"`
	// Bytes is about what its largest replica takes on disk, if any host can tell.
	Bytes *uint64 `json:"bytes,omitempty"`
}

// A keysReport is a range of keys. An empty End means that it has no end. A bound that
// is not UTF-8 is given in base64 instead.
type keysReport struct {
	Start       string `json:"start"`
	End         string `json:"end"`
	StartBase64 []byte `json:"start_base64,omitempty"`
	EndBase64   []byte `json:"end_base64,omitempty"`
}

func reportKeys(keys *rafthostv1.KeyRange) *keysReport {
	textOrBytes := func(key []byte) (string, []byte) {
		if utf8.Valid(key) {
			return string(key), nil
		}
		return "", key
	}
	r := new(keysReport)
	r.Start, r.StartBase64 = textOrBytes(keys.GetStart())
	r.End, r.EndBase64 = textOrBytes(keys.GetEnd())
	return r
}

func (r *keysReport) bounds() (start, end string) {
	return r.Start + string(r.StartBase64), r.End + string(r.EndBase64)
}

// fullName returns KIND/NAME, or nothing for a shard without a name.
func (s shardReport) fullName() string {
	if s.Name == "" {
		return ""
	}
	return s.Kind + "/" + s.Name
}

// title says in a sentence which shard this is.
func (s shardReport) title() string {
	if s.Name != "" {
		return fmt.Sprintf("shard %d (%s)", s.ID, cmdline.Printable(s.fullName()))
	}
	return fmt.Sprint("shard ", s.ID)
}

// holds says in a table which slots or keys a shard has.
func (s shardReport) holds() string {
	if s.Slots != nil {
		return fmt.Sprintf("%d-%d", s.Slots[0], s.Slots[1])
	} else if s.Keys == nil {
		return ""
	}
	start, end := s.Keys.bounds()
	if end == "" {
		return fmt.Sprintf("[%q,)", start)
	}
	return fmt.Sprintf("[%q,%q)", start, end)
}

type sideReport struct {
	Voters    uint32 `json:"voters"`
	Reachable uint32 `json:"reachable"`
	Majority  bool   `json:"majority"`
}

type replicaReport struct {
	Host        string `json:"host"`
	Reachable   bool   `json:"reachable"`
	Lag         uint64 `json:"lag"`
	Copying     bool   `json:"copying"`
	CopiedBytes uint64 `json:"copied_bytes"`
	Outpaced    bool   `json:"outpaced,omitempty"`
	Failure     string `json:"failure,omitempty"`
	Stuck       bool   `json:"stuck,omitempty"`
}

func reportShard(s *rafthostv1.Shard) shardReport {
	list := func(hosts []string) []string { return append([]string{}, hosts...) }
	side := func(s *rafthostv1.Side) sideReport {
		return sideReport{s.GetVoters(), s.GetReachable(), s.GetReachable() > s.GetVoters()/2}
	}
	r := shardReport{
		ID: s.GetId(), Kind: s.GetKind(), Name: s.GetName(), Leader: s.GetLeader(), Term: s.GetTerm(),
		Voters: list(s.GetVoters()), Outgoing: list(s.GetOutgoing()), Learners: list(s.GetLearners()),
		Phase: phaseUnknown, Target: list(s.GetTarget()), Hold: s.GetHold(),
		ConfigIndex: s.GetConfigIndex(), ConfigCommitted: s.GetConfigCommitted(), CommitIndex: s.GetCommitIndex(),
		Quorum: s.GetQuorum(), Asleep: s.GetAsleep(), OldSide: side(s.GetOldSide()), NewSide: side(s.GetNewSide()),
		Pinned: s.GetPinned(), PinnedLeader: s.GetPinnedLeader(), Replicas: []replicaReport{},
	}
	switch {
	case s.GetKind() == "" && r.ID == uint64(cluster.DirectoryID):
	case s.GetKind() == "": // the first release has only the store's shards
		r.Kind = storeKind
		fallthrough
	case s.GetSlotted():
		r.Slots = []uint32{s.GetFirstSlot(), s.GetLastSlot()}
	case s.GetKeys() != nil:
		r.Keys = reportKeys(s.GetKeys())
	}
	switch s.GetPhase() {
	case rafthostv1.Phase_PHASE_STABLE:
		r.Phase = phaseStable
	case rafthostv1.Phase_PHASE_CATCH_UP:
		r.Phase = phaseCatchUp
	case rafthostv1.Phase_PHASE_JOINT:
		r.Phase = phaseJoint
	}
	for _, m := range s.GetReplicas() {
		r.Replicas = append(r.Replicas, replicaReport{m.GetHost(), m.GetReachable(), m.GetLag(), m.GetCopying(), m.GetCopiedBytes(), m.GetOutpaced(), m.GetFailure(), m.GetStuck()})
	}
	return r
}

func (s shardReport) changing() bool { return s.Phase == phaseCatchUp || s.Phase == phaseJoint }

func (s shardReport) stable() bool { return s.Phase == phaseStable && s.ConfigCommitted }

// mayInclude reports whether a host is a member, or may have been until a
// configuration that has yet to commit.
func (s shardReport) mayInclude(host string) bool {
	return !s.ConfigCommitted && s.Phase == phaseStable || slices.Contains(slices.Concat(s.Voters, s.Outgoing, s.Learners), host)
}

// missingQuorum returns an error that names the missing hosts, if the shard lacks a
// majority of its voters.
func (s shardReport) missingQuorum() error {
	if s.Phase == phaseUnknown || s.OldSide.Majority && (s.Phase != phaseJoint || s.NewSide.Majority) {
		return nil
	}
	var missing []string
	for _, r := range s.Replicas {
		if !r.Reachable && !slices.Contains(s.Learners, r.Host) {
			missing = append(missing, r.Host)
		}
	}
	return fmt.Errorf("shard %d: no quorum: the replicas on %s do not answer", s.ID, strings.Join(missing, ", "))
}

// pins names what an operator chose.
func (s shardReport) pins() string {
	var pins []string
	if s.Pinned {
		pins = append(pins, "voters")
	}
	if s.PinnedLeader != "" {
		pins = append(pins, "leader")
	}
	return names(pins)
}

// electing reports a shard that has the voters for a leader, and none yet.
func (s shardReport) electing() bool {
	return !s.Quorum && s.OldSide.Majority && (s.Phase != phaseJoint || s.NewSide.Majority)
}

// notes says in words what is under way and what is wrong. It is empty for a
// shard that is well and at rest.
func (s shardReport) notes() string {
	var notes []string
	note := func(format string, args ...any) { notes = append(notes, fmt.Sprintf(format, args...)) }
	switch {
	case s.Phase == phaseUnknown:
		return "no replica answers"
	case s.Phase == phaseUnlisted:
		return "a split is under way, or a replica is yet to be deleted"
	case s.Phase == phaseCatchUp:
		note("catch-up, %s to %s", names(s.Voters), names(s.Target))
	case s.Phase == phaseJoint && s.Hold && s.ConfigCommitted:
		note("held joint, %s to %s", names(s.Outgoing), names(s.Voters))
	case s.Phase == phaseJoint:
		note("joint, %s to %s", names(s.Outgoing), names(s.Voters))
	}
	if s.changing() {
		note("old side %s", s.OldSide)
		note("new side %s", s.NewSide)
	} else if !s.OldSide.Majority {
		note("the shard %s", s.OldSide)
	}
	if s.Leader == "" {
		note("no leader")
	}
	for _, r := range s.Replicas {
		switch {
		case r.Failure != "":
			note("%s has stopped: %s", r.Host, r.Failure)
		case !r.Reachable:
			note("%s unreachable", r.Host)
		case r.Stuck:
			note("the state machine on %s is stuck", r.Host)
		case r.Outpaced:
			note("%s cannot catch up: the shard is written faster than it is copied (%s sent, lag %d)", r.Host, cmdline.ByteSize(r.CopiedBytes), r.Lag)
		case r.Copying:
			note("%s copying: %s sent, lag %d", r.Host, cmdline.ByteSize(r.CopiedBytes), r.Lag)
		case slices.Contains(s.Learners, r.Host):
			note("%s learning: %s sent, lag %d", r.Host, cmdline.ByteSize(r.CopiedBytes), r.Lag)
		}
	}
	return strings.Join(notes, "; ")
}

func (s sideReport) String() string {
	if !s.Majority {
		return fmt.Sprintf("lacks a majority (%d of %d reachable)", s.Reachable, s.Voters)
	}
	return fmt.Sprintf("%d of %d reachable", s.Reachable, s.Voters)
}

func names(hosts []string) string { return strings.Join(hosts, ",") }
