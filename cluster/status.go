package cluster

import (
	"bytes"
	"cmp"
	"context"
	"encoding/gob"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

const (
	callReplicas = "cluster.replicas"
	// fanOut bounds the requests that one listing or check has in flight.
	fanOut = 64
	// listTimeOfShard is the extra time that a host gets to list one replica.
	listTimeOfShard = 200 * time.Microsecond
)

// ShardStatus is what the directory and the replicas say about one shard.
type ShardStatus struct {
	// Kind names its space.
	Kind string
	// Range is its keys, and in Hosts the voters that are wanted.
	Range router.Range
	// Pinned reports that an operator chose those hosts.
	Pinned bool
	// PinnedLeader is the voter that an operator chose to lead, or zero.
	PinnedLeader shard.HostID
	// Failures says why replicas have stopped, by host.
	Failures map[shard.HostID]string
	// Status is the leader's view. When no leader answered, it is the most
	// advanced replica's, with a zero Leader. When none did, Host is zero too.
	Status shard.Status
}

// HasQuorum reports whether the shard has a leader that can commit.
func (s ShardStatus) HasQuorum() bool {
	return s.Status.Leader != 0 && s.Status.OldSide.HasMajority() &&
		(s.Status.Membership.Phase != shard.Joint || s.Status.NewSide.HasMajority())
}

// Shards lists the shards of every space, each space in key order. It asks each
// live host once, needs no quorum, and wakes no shard.
func (c *Cluster) Shards(ctx context.Context) ([]ShardStatus, error) {
	v, views, err := c.survey(ctx)
	if err != nil {
		return nil, err
	}
	var list []ShardStatus
	for _, space := range v.directory.Spaces {
		for i, r := range v.maps[space.Kind].Ranges("", "") {
			list = append(list, views.describe(space.Kind, r, space.Shards[i].Placement))
		}
	}
	return list, nil
}

// Directory describes the directory's own shard, as Shards does the others.
func (c *Cluster) Directory(ctx context.Context) (ShardStatus, error) {
	v, views, err := c.survey(ctx, DirectoryID)
	if err != nil {
		return ShardStatus{}, err
	}
	p := v.directory.Placement
	return views.describe(directoryKind, rangeAt(DirectoryID, p), p), nil
}

// rangeAt is a range without its keys.
func rangeAt(id shard.ID, p *directorypb.Placement) router.Range {
	return router.Range{Shard: id, Hosts: hostIDs(p.GetVoters())}
}

// sightings are what the hosts that answered say of each shard.
type sightings struct {
	best     map[shard.ID]*shard.Status
	failures map[shard.ID]map[shard.HostID]string
	// byHost has an entry for each host that answered.
	byHost map[shard.HostID][]shard.Status
}

func (seen sightings) add(s *shard.Status) {
	if best := seen.best[s.ID]; best == nil || better(s, best) {
		seen.best[s.ID] = s
	}
	if s.Failure != "" {
		if seen.failures[s.ID] == nil {
			seen.failures[s.ID] = map[shard.HostID]string{}
		}
		seen.failures[s.ID][s.Host] = s.Failure
	}
}

func (seen sightings) describe(kind string, r router.Range, p *directorypb.Placement) ShardStatus {
	s := ShardStatus{
		Kind: kind, Range: r, Pinned: p.GetPinned(), PinnedLeader: shard.HostID(p.GetLeader()),
		Failures: seen.failures[r.Shard], Status: shard.Status{ID: r.Shard, Kind: kind},
	}
	if view := seen.best[r.Shard]; view != nil {
		s.Status = *view
		if !leads(view) {
			s.Status.Leader = 0
		}
		// A stopped replica does not hear that it was removed.
		maps.DeleteFunc(s.Failures, func(id shard.HostID, _ string) bool {
			return id != view.Host && !slices.ContainsFunc(view.Members, func(p shard.Progress) bool { return p.Host == id })
		})
	}
	return s
}

func leads(s *shard.Status) bool { return s.Leader == s.Host && s.Failure == "" }

// better reports whether a is the more current of two views of one shard.
func better(a, b *shard.Status) bool {
	if a.Term == b.Term && leads(a) != leads(b) {
		return leads(a)
	}
	return cmp.Or(cmp.Compare(a.Term, b.Term), cmp.Compare(a.Last, b.Last), cmp.Compare(b.Host, a.Host)) > 0
}

// survey returns the best view of each shard, or of only the given one, among
// the hosts that answer.
func (c *Cluster) survey(ctx context.Context, only ...shard.ID) (*view, sightings, error) {
	v, err := c.awaitView(ctx)
	if err != nil {
		return nil, sightings{}, err
	}
	var request bytes.Buffer
	if err := gob.NewEncoder(&request).Encode(only); err != nil {
		return nil, sightings{}, err
	}
	timeout := callTimeout + time.Duration(v.directory.NextShard)*listTimeOfShard
	if deadline, ok := ctx.Deadline(); ok {
		// A silent host must not use up the caller's time.
		timeout = min(timeout, time.Until(deadline)*3/4)
	}
	var mu sync.Mutex
	seen := sightings{map[shard.ID]*shard.Status{}, map[shard.ID]map[shard.HostID]string{}, map[shard.HostID][]shard.Status{}}
	var g errgroup.Group
	g.SetLimit(fanOut)
	for _, m := range c.liveHosts() {
		g.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, timeout)
			defer cancel()
			reply, err := c.host.Call(ctx, m.ID, callReplicas, request.Bytes())
			if err != nil && m.ID != c.host.ID() {
				return nil // its replicas show as unreachable in the others' views
			} else if err != nil {
				return err
			}
			var views []shard.Status
			if err := gob.NewDecoder(bytes.NewReader(reply)).Decode(&views); err != nil {
				return err
			}
			mu.Lock()
			defer mu.Unlock()
			seen.byHost[m.ID] = views
			for i := range views {
				seen.add(&views[i])
			}
			return nil
		})
	}
	return v, seen, cmp.Or(g.Wait(), ctx.Err())
}

func (c *Cluster) serveReplicas(ctx context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	var only []shard.ID
	if err := gob.NewDecoder(bytes.NewReader(request)).Decode(&only); err != nil {
		return nil, err
	}
	views, err := c.host.Replicas(ctx)
	if err != nil {
		return nil, err
	}
	if len(only) > 0 {
		views = slices.DeleteFunc(views, func(s shard.Status) bool { return !slices.Contains(only, s.ID) })
	}
	var reply bytes.Buffer
	err = gob.NewEncoder(&reply).Encode(views)
	return reply.Bytes(), err
}
