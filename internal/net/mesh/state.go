package mesh

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/shard"
)

const (
	// maxMembers bounds admissions, counting removed hosts.
	maxMembers = 4096
	// maxRecords leaves room for hosts admitted at once through different
	// contacts, so that a full list still converges.
	maxRecords = 2 * maxMembers
)

// A record is what is known of one host. Its labels are never changed in place.
type record struct {
	id         shard.HostID
	name       string
	epoch      uint64
	boot       uint64
	addr       string
	labels     map[string]string
	removed    bool
	generation uint64
	joined     int64
	release    string
	supports   level.Versions
	promised   level.Versions

	// revision is the state's revision when the record last changed. It is
	// neither stored nor sent.
	revision uint64
}

// A state is the contents of the identity file.
type state struct {
	id          shard.HostID
	cluster     uint64
	founders    []*meshpb.Founder
	established bool
	agreed      level.Versions
	members     map[shard.HostID]record
	revision    uint64
}

func (s *state) self() record { return s.members[s.id] }

func (s *state) clone() *state {
	c := *s
	c.members = maps.Clone(s.members)
	return &c
}

func (s *state) put(r record) {
	s.revision++
	r.revision = s.revision
	s.members[r.id] = r
}

// merge takes in what is news in records. Each field only moves one way, so
// hosts that exchange records in any order end with the same list.
func (s *state) merge(records ...record) error {
	before := s.revision
	for _, r := range records {
		old, known := s.members[r.id]
		if !known {
			s.put(r)
			continue
		}
		if r.name != old.name {
			return fmt.Errorf("host %v is named %q, not %q", r.id, old.name, r.name)
		}
		next := old
		if r.epoch > old.epoch {
			next.epoch, next.boot, next.addr, next.labels = r.epoch, r.boot, r.addr, r.labels
			next.supports, next.release = r.supports, r.release
		} else if r.epoch == old.epoch && r.boot == old.boot {
			// One of the two may have come through a host of level 1, which drops these.
			next.supports, next.release = old.supports.Max(r.supports), max(old.release, r.release)
		}
		if r.id != s.id { // only a host itself makes its promises
			next.promised = old.promised.Max(r.promised)
		}
		next.removed = old.removed || r.removed
		next.generation = max(old.generation, r.generation)
		next.joined = max(old.joined, r.joined)
		if next.epoch != old.epoch || next.removed != old.removed || next.generation != old.generation || next.joined != old.joined ||
			next.supports != old.supports || next.release != old.release || next.promised != old.promised {
			s.put(next)
		}
	}
	if len(s.members) > maxRecords {
		return fmt.Errorf("the member list is over the limit of %d hosts", maxRecords)
	}
	if s.revision != before {
		s.settleNames()
	}
	return nil
}

// settleNames leaves each name one holder: the latest to take it over, or of
// two that were admitted unaware of each other, the earlier.
func (s *state) settleNames() {
	holders := make(map[string]record, len(s.members))
	for _, r := range s.members {
		if r.removed {
			continue
		}
		rival, contested := holders[r.name]
		if contested {
			if cmp.Or(cmp.Compare(rival.generation, r.generation), cmp.Compare(r.joined, rival.joined), cmp.Compare(r.id, rival.id)) > 0 {
				r, rival = rival, r
			}
			rival.removed = true
			s.put(rival)
		}
		holders[r.name] = r
	}
}

// since returns the records that changed after a revision, by identity.
func (s *state) since(revision uint64) []*meshpb.Member {
	var out []*meshpb.Member
	for _, r := range s.members {
		if r.revision > revision {
			out = append(out, r.encode())
		}
	}
	slices.SortFunc(out, func(a, b *meshpb.Member) int { return cmp.Compare(a.GetId(), b.GetId()) })
	return out
}

func (r record) encode() *meshpb.Member {
	return &meshpb.Member{
		Id: uint64(r.id), Name: r.name, Epoch: r.epoch, Boot: r.boot, Addr: r.addr, Labels: r.labels,
		Removed: r.removed, Generation: r.generation, JoinedUnixNanos: r.joined,
		Supports: encodeVersions(r.supports), Release: r.release, Promised: encodeVersions(r.promised),
	}
}

// recordOf converts a member that checkMember has passed.
func recordOf(m *meshpb.Member) record {
	return record{
		id: shard.HostID(m.GetId()), name: m.GetName(), epoch: m.GetEpoch(), boot: m.GetBoot(), addr: m.GetAddr(), labels: m.GetLabels(),
		removed: m.GetRemoved(), generation: m.GetGeneration(), joined: m.GetJoinedUnixNanos(),
		supports: versionsOf(m.GetSupports()), release: plain(m.GetRelease(), maxReleaseBytes), promised: versionsOf(m.GetPromised()),
	}
}

func checkMember(m *meshpb.Member) error {
	if m.GetId() == 0 || m.GetEpoch() == 0 {
		return errors.New("a member has no identity or no epoch")
	}
	return cmp.Or(CheckName(m.GetName()), checkAddr(m.GetAddr()), checkLabels(m.GetLabels()))
}

func decodeRecords(members []*meshpb.Member) ([]record, error) {
	if len(members) > maxRecords {
		return nil, fmt.Errorf("%d members are over the limit of %d", len(members), maxRecords)
	}
	records := make([]record, len(members))
	for i, m := range members {
		if err := checkMember(m); err != nil {
			return nil, err
		}
		records[i] = recordOf(m)
	}
	return records, nil
}

// clusterOf derives a cluster's identity from its founders, in order.
func clusterOf(founders []*meshpb.Founder) uint64 {
	var b []byte
	for _, f := range founders {
		b = binary.BigEndian.AppendUint64(b, f.GetId())
		b = append(append(b, f.GetName()...), 0)
		b = binary.BigEndian.AppendUint64(b, f.GetRecovery())
	}
	sum := sha256.Sum256(b)
	return max(binary.BigEndian.Uint64(sum[:]), 1)
}
