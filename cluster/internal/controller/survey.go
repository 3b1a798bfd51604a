package controller

import (
	"cmp"
	"context"
	"encoding/binary"
	"hash/maphash"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/shard"
)

const (
	// CallReplicas names the call that lists a host's replicas.
	CallReplicas = "cluster.replicas"
	callChanges  = "cluster.changes"
	// listTimeOfShard is the extra time that a host gets to list one replica.
	listTimeOfShard = 200 * time.Microsecond
)

// A Surveyor asks the hosts about their replicas, and answers for its own.
type Surveyor struct {
	host      *host.Host
	directory *directory.Client
	changes   atomic.Uint64
}

// NewSurveyor returns a surveyor that already answers its peers.
func NewSurveyor(h *host.Host, d *directory.Client) *Surveyor {
	sv := &Surveyor{host: h, directory: d}
	h.Handle(CallReplicas, sv.ServeReplicas)
	h.Handle(callChanges, sv.serveChanges)
	return sv
}

// A Survey is what the hosts that answered say of each shard.
type Survey struct {
	// Best has the most current replica's status.
	Best     map[shard.ID]*shard.Status
	failures map[shard.ID]map[shard.HostID]string
	// ByHost has an entry for each host that answered.
	ByHost map[shard.HostID][]shard.Status
}

func (seen Survey) add(s *shard.Status) {
	if best := seen.Best[s.ID]; best == nil || better(s, best) {
		seen.Best[s.ID] = s
	}
	if s.Failure != "" {
		if seen.failures[s.ID] == nil {
			seen.failures[s.ID] = map[shard.HostID]string{}
		}
		seen.failures[s.ID][s.Host] = s.Failure
	}
}

// Group joins what the hosts say of a shard with where it is wanted.
func (seen Survey) Group(id shard.ID, wanted *directorypb.Placement) *Group {
	g := &Group{ID: id, Wanted: wanted, Failures: seen.failures[id], Status: shard.Status{ID: id}}
	if view := seen.Best[id]; view != nil {
		g.Status = *view
		if !leads(view) {
			g.Status.Leader = 0
		}
		// A stopped replica does not hear that it was removed.
		maps.DeleteFunc(g.Failures, func(id shard.HostID, _ string) bool {
			return id != view.Host && !slices.ContainsFunc(view.Members, func(p shard.Progress) bool { return p.Host == id })
		})
	}
	return g
}

func leads(s *shard.Status) bool { return s.Leader == s.Host && s.Failure == "" }

// better reports whether a is the more current of two views of one shard.
func better(a, b *shard.Status) bool {
	if a.Term == b.Term && leads(a) != leads(b) {
		return leads(a)
	}
	return cmp.Or(cmp.Compare(a.Term, b.Term), cmp.Compare(a.Last, b.Last), cmp.Compare(b.Host, a.Host)) > 0
}

// Survey returns the best view of each shard, or of only the given one, among
// the hosts that answer. The listing is from before they were asked, and has records
// only if no shard is given.
func (sv *Surveyor) Survey(ctx context.Context, only ...shard.ID) (directory.Listing, Survey, error) {
	view, err := sv.directory.Await(ctx)
	if err != nil {
		return directory.Listing{}, Survey{}, err
	}
	v := directory.Listing{View: view}
	if len(only) == 0 {
		v = sv.directory.List()
	}
	q := listQuery{only: only, compressed: sv.host.Level() > level.First}
	request, err := q.encode()
	if err != nil {
		return v, Survey{}, err
	}
	timeout := peers.CallTimeout + time.Duration(int(v.State.NextShard)+sv.directory.Names.Len())*listTimeOfShard
	if deadline, ok := ctx.Deadline(); ok {
		// A silent host must not use up the caller's time.
		timeout = min(timeout, time.Until(deadline)*3/4)
	}
	var mu sync.Mutex
	seen := Survey{map[shard.ID]*shard.Status{}, map[shard.ID]map[shard.HostID]string{}, map[shard.HostID][]shard.Status{}}
	var g errgroup.Group
	g.SetLimit(peers.FanOut)
	for _, m := range peers.Live(sv.host) {
		g.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, timeout)
			defer cancel()
			reply, err := sv.host.Call(ctx, m.ID, CallReplicas, request)
			if err != nil && m.ID != sv.host.ID() {
				return nil // its replicas show as unreachable in the others' views
			} else if err != nil {
				return err
			}
			views, err := q.decodeReply(reply)
			if err != nil {
				return err
			}
			mu.Lock()
			defer mu.Unlock()
			seen.ByHost[m.ID] = views
			for i := range views {
				seen.add(&views[i])
			}
			return nil
		})
	}
	return v, seen, cmp.Or(g.Wait(), ctx.Err())
}

// ServeReplicas answers a peer's survey.
func (sv *Surveyor) ServeReplicas(ctx context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	q, err := decodeListQuery(request)
	if err != nil {
		return nil, err
	}
	views, err := sv.host.Replicas(ctx)
	if err != nil {
		return nil, err
	}
	if len(q.only) > 0 {
		views = slices.DeleteFunc(views, func(s shard.Status) bool { return !slices.Contains(q.only, s.ID) })
	}
	return q.encodeReply(views)
}

// CountChanges counts what happens to this host's replicas, for the controller.
func (sv *Surveyor) CountChanges(ctx context.Context) {
	// A host that restarts must not come back to the count that it had.
	sv.changes.Add(uint64(time.Now().UnixNano()))
	for range sv.host.Events(ctx) {
		sv.changes.Add(1)
	}
}

func (sv *Surveyor) serveChanges(context.Context, shard.HostID, []byte) ([]byte, error) {
	return binary.BigEndian.AppendUint64(nil, sv.changes.Load()), nil
}

// digestChanges returns a number that differs once any shard has another leader
// or other members.
func (sv *Surveyor) digestChanges(ctx context.Context, seed maphash.Seed) uint64 {
	var sum atomic.Uint64
	peers.CallAll(ctx, sv.host, callChanges, peers.CallTimeout, func(count []byte) { sum.Add(maphash.Bytes(seed, count)) })
	return sum.Load()
}
