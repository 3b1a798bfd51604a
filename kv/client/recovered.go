package client

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

// A client keeps to the cluster that answered first, since an address, a loopback
// one above all, may lead elsewhere from where the client is. The one exception is
// a cluster that was recovered from it, which has a new identity.

// errRecovered ends the attempts of a write that began before a recovery. The new
// cluster may have lost the record by which a retry would be recognised.
var errRecovered = errors.New("the cluster was recovered from one of its hosts meanwhile")

// admit checks the greeting of the host at addr, and follows a recovery. The
// caller holds mu.
func (ls *links) admit(addr string, greeting *pb.PipelineResponse) error {
	known := ls.cluster.Load()
	if known != 0 && known != greeting.GetCluster() {
		refusal := &pb.Error{Message: fmt.Sprintf("%s belongs to cluster %016x, not %016x", addr, greeting.GetCluster(), known)}
		if !ls.descends(greeting) {
			return apiconv.RemoteError{Proto: refusal}
		}
		// A host may also be recovered beside a cluster that lives on, to export its keys.
		if !ls.allFailedBut(addr) {
			refusal.Reason = pb.Reason_REASON_UNAVAILABLE
			return apiconv.RemoteError{Proto: refusal}
		}
		ls.addresses = nil
		ls.routesVersion.Store(0)
		ls.staleRoutes.Notify()
	}
	ls.cluster.Store(greeting.GetCluster())
	if ls.addresses == nil { // until the routes are fetched, this host is all that is known
		ls.addresses = map[shard.HostID]string{shard.HostID(greeting.GetHost()): addr}
	}
	return nil
}

// descends reports whether another cluster was recovered from the client's. The
// survivor keeps its identity, and the hosts that it left behind count as removed.
func (ls *links) descends(greeting *pb.PipelineResponse) bool {
	wasMember := func(id uint64) bool {
		_, was := ls.addresses[shard.HostID(id)]
		return was
	}
	return wasMember(greeting.GetHost()) || slices.ContainsFunc(greeting.GetRemovedHosts(), wasMember)
}

// allFailedBut reports whether every other address has been dialled in vain since
// the last link to the client's cluster broke.
func (ls *links) allFailedBut(addr string) bool {
	others := slices.AppendSeq(slices.Clone(ls.pool.Endpoints()), maps.Values(ls.addresses))
	return len(ls.up) == 0 && !slices.ContainsFunc(others, func(other string) bool {
		d := ls.dials[other]
		return other != addr && (d == nil || d.failures < 2 || d.failedAt.Before(ls.brokeAt))
	})
}
