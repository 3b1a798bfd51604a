package mesh

import (
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
)

// Stored is the identity file of a host that is not running.
type Stored struct {
	Self Member
	// Members is as from [Mesh.Members].
	Members []Member
	// Cluster is zero unless founding or joining is complete.
	Cluster uint64

	state *state
}

// ReadStored reads a directory's identity file. Unless name is empty, it refuses
// that of another host.
func ReadStored(fs vfs.FS, dir, name string) (*Stored, error) {
	st, err := load(Config{FS: fs, Dir: dir, Name: name})
	if err != nil {
		return nil, err
	}
	s := &Stored{Self: st.self().member(), Members: st.list(), state: st}
	if st.established {
		s.Cluster = st.cluster
	}
	return s, nil
}

// ForceNewCluster writes, in another directory, the identity file of this host as the one
// founder of a new cluster. The other hosts stay on its list as removed, so that
// one which returns is told to stop.
func (s *Stored) ForceNewCluster(fs vfs.FS, dir string) error {
	st := s.state.clone()
	for id, r := range s.state.members {
		r.removed = id != st.id
		st.put(r)
	}
	st.founders = []*meshpb.Founder{{Name: s.Self.Name, Id: uint64(st.id), Recovery: random()}}
	st.cluster = clusterOf(st.founders)
	// What the host promised may be in use in its log, and no other member is left to ask.
	st.agreed = st.self().promised
	return store(Config{FS: fs, Dir: dir}, st)
}
