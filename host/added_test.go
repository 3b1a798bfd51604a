package host_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
)

func TestReplicaAddedIsEachReplicasFirstEvent(t *testing.T) {
	withJournal(t, hosttest.Config{Hosts: []string{"a", "b", "c", "d"}}, func(t *testing.T, f apiFixture) {
		ctx, stop := context.WithCancel(f.ctx)
		events := f.Host("d").Events(ctx)
		f.ok(f.Host("a").Create(f.ctx, host.Spec{ID: 2, Kind: "journal", Voters: f.IDs("a", "d")}))
		for _, third := range []string{"d", "c", "d"} {
			f.ok(f.Host("a").Shard(1).Change(f.ctx, shard.Change{Voters: f.IDs("a", "b", third)}))
			time.Sleep(5 * time.Second)
		}
		stop()
		present, added := map[shard.ID]bool{}, []shard.ID{}
		for e := range events {
			if present[e.Shard] == (e.Kind == host.ReplicaAdded) {
				t.Fatalf("shard %d had the event %q, and was present: %v", e.Shard, e.Kind, present[e.Shard])
			}
			if present[e.Shard] = e.Kind != host.ReplicaRemoved; e.Kind == host.ReplicaAdded {
				added = append(added, e.Shard)
			}
		}
		if want := []shard.ID{2, 1, 1}; !slices.Equal(added, want) {
			t.Fatalf("the replicas of %v were added, want %v", added, want)
		}
	})
}
