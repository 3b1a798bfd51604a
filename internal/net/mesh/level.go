package mesh

import (
	"fmt"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
)

// Each host has three sets of versions, and each covers the next:
//
//   - What it supports depends on its binary, and may fall at a restart.
//   - What it has promised is stored, and it refuses to start with less.
//   - What is agreed has been promised by every member, and only that is used.
//
// So a host that has not yet heard of an agreement can still take in whatever the
// others send under it, and no older binary will find that in its directory.

const maxReleaseBytes = 128

// Agreed returns the cluster's versions as stored on this host. It takes no lock.
func (m *Mesh) Agreed() level.Versions { return *m.agreed.Load() }

// promise binds this host never to run with less than v.
func (s *state) promise(v level.Versions) error {
	self := s.self()
	if !self.supports.Covers(v) {
		return fmt.Errorf("host %q supports only %v, not %v", self.name, self.supports, v)
	}
	if !self.promised.Covers(v) {
		self.promised = self.promised.Max(v)
		s.put(self)
	}
	return nil
}

// agree records that every member has promised v.
func (s *state) agree(v level.Versions) error {
	if s.agreed.Covers(v) {
		return nil
	}
	if err := s.promise(v); err != nil {
		return err
	}
	s.agreed = s.agreed.Max(v)
	s.revision++
	return nil
}

// checkSupport refuses a host that supports less than the cluster needs.
func checkSupport(r record, needed level.Versions) *meshpb.Refusal {
	if r.supports.Covers(needed) {
		return nil
	}
	return refuse(meshpb.Reason_REASON_VERSION, "host %q supports only %v, and `upgrade finish` or its founders have bound the cluster to %v: run a newer release on that host",
		r.name, r.supports, needed)
}

// versionsOf reads versions, which a host of the first level leaves out.
func versionsOf(v *meshpb.Versions) level.Versions {
	return level.Versions{Level: max(v.GetLevel(), level.First), App: v.GetApp()}
}

func encodeVersions(v level.Versions) *meshpb.Versions {
	if level.Oldest.Covers(v) {
		return nil
	}
	return &meshpb.Versions{Level: v.Level, App: v.App}
}
