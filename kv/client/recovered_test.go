package client_test

import (
	"errors"
	"strings"
	"testing"

	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

func TestAClientFollowsOnlyARecoveryOfItsOwnCluster(t *testing.T) {
	for name, c := range map[string]struct {
		greeting *pb.PipelineResponse
		follows  bool
	}{
		"the survivor":            {&pb.PipelineResponse{Cluster: 8, Host: 1}, true},
		"a host that joined it":   {&pb.PipelineResponse{Cluster: 8, Host: 5, RemovedHosts: []uint64{1}}, true},
		"another cluster's hosts": {&pb.PipelineResponse{Cluster: 8, Host: 5, RemovedHosts: []uint64{6}}, false},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFakeCluster(t, 7)
			kv := f.client()
			inFlight := increment(t.Context(), kv, keyIn1)
			old := f.next()
			f.greeting.Store(c.greeting)
			old.dropAll()
			if err := <-inFlight; !errors.Is(err, shard.ErrOutcomeUnknown) || len(f.writes) > 0 {
				t.Fatalf("the write in flight got %v, and was sent %d more times", err, len(f.writes))
			}
			done := increment(t.Context(), kv, keyIn1)
			if !c.follows {
				if err := <-done; err == nil || !strings.Contains(err.Error(), "belongs to cluster") {
					t.Errorf("got %v", err)
				}
				return
			}
			w := f.next()
			if w.succeed(1); w.GetClient() == old.GetClient() {
				t.Error("the old cluster's session was used in the new one")
			}
			succeeds(t, done)
		})
	}
}

func TestAClientStaysWithAClusterThatOutlivesARecoveredHost(t *testing.T) {
	f := newFakeCluster(t, 7, 7)
	done := increment(t.Context(), f.client(), keyIn1)
	old := f.next()
	f.greeting.Store(&pb.PipelineResponse{Cluster: 8, Host: 1, RemovedHosts: []uint64{2}})
	old.dropAll()
	w := f.next()
	if w.succeed(2); w.host != 2 {
		t.Errorf("the write went to host %d", w.host)
	}
	succeeds(t, done)
}
