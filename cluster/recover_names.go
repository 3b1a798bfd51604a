package cluster

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/shard"
)

// A nameCollector learns the names of a host's replicas as their state machines are opened,
// since the host's copy of the names may be behind its replicas.
type nameCollector struct {
	mu    sync.Mutex
	names map[shard.ID]string // It is nil once they are taken.
}

func (nc *nameCollector) watch(machines map[string]shard.Factory) map[string]shard.Factory {
	watched := maps.Clone(machines)
	for kind, open := range machines {
		if open != nil {
			watched[kind] = func(info shard.Info) (shard.StateMachine, error) {
				nc.note(info)
				return open(info)
			}
		}
	}
	return watched
}

func (nc *nameCollector) note(info shard.Info) {
	nc.mu.Lock()
	defer nc.mu.Unlock()
	if name, err := NameOf(info); err == nil && nc.names != nil && isRecordID(info.ID) {
		nc.names[info.ID] = name
	}
}

func (nc *nameCollector) take() (names map[shard.ID]string) {
	nc.mu.Lock()
	defer nc.mu.Unlock()
	names, nc.names = nc.names, nil
	return names
}

// isRecordID reports an ID that is given to a named shard, or to a shard of an added space.
func isRecordID(id shard.ID) bool { return id >= directory.FirstRecordID && id < DirectoryID }

// recoverNames gives the new directory the names of the shards that this host has replicas of,
// and returns the others. d is the rest of that directory.
func (b *bootstrap) recoverNames(ctx context.Context, d *directorypb.Directory, created map[shard.ID]string) (lost map[string][]string, err error) {
	replicas, err := b.host.Replicas(ctx)
	if err != nil || b.host.Level() == level.First {
		return nil, err
	}
	old := b.directory.Names
	next := old.NextShard()
	for s := range directory.Shards(d) {
		if isRecordID(shard.ID(s.Id)) {
			next = max(next, s.Id+1)
		}
	}
	var records []*directorypb.Record
	holders := map[[2]string]*directorypb.Record{}
	for _, s := range replicas {
		r := &directorypb.Record{Id: uint64(s.ID), Kind: s.Kind, Name: created[s.ID], State: directory.Abandoned}
		switch known := old.ByID(s.ID); {
		case known.GetName() != "":
			// A shard that was being created may have become ready, and taken writes.
			if r.Kind, r.Name = known.Kind, known.Name; known.State == directory.Creating || known.State == directory.Ready {
				r.State = directory.Ready
			}
		case r.Name == "":
			continue
		case known == nil && r.Id >= old.NextShard():
			r.State, next = directory.Ready, max(next, r.Id+1)
		}
		r.Placement = &directorypb.Placement{Voters: []uint64{uint64(b.host.ID())}}
		records = append(records, r)
		if r.State != directory.Ready {
			continue
		}
		// Of two shards with one name, the earlier was deleted. The later is one that the copy
		// lacks, and the replicas are in the order of their IDs.
		name := [2]string{r.Kind, r.Name}
		if rival := holders[name]; rival != nil && old.ByID(s.ID) != nil {
			r.State = directory.Abandoned
			continue
		} else if rival != nil {
			rival.State = directory.Abandoned
		}
		holders[name] = r
	}
	lost = map[string][]string{}
	for _, r := range old.All() {
		if r.State == directory.Ready && holders[[2]string{r.Kind, r.Name}] == nil {
			lost[r.Kind] = append(lost[r.Kind], r.Name)
		}
	}
	for _, names := range lost {
		slices.Sort(names)
	}
	return lost, b.directory.LoadNames(ctx, records, old.Version()+versionGap, next+idGap)
}
