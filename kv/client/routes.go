package client

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// refreshGap is the least time between two fetches of the routes.
const refreshGap = 200 * time.Millisecond

// routes is the client's [router.Directory]. Since any host takes any request,
// old routes cost a hop and nothing more, so only the first fetch is waited for.
type routes struct {
	links    *links
	router   *router.Router
	current  atomic.Pointer[router.Map]
	fetching chan struct{} // held during a fetch
}

func newRoutes(links *links) *routes {
	r := &routes{links: links, fetching: make(chan struct{}, 1)}
	r.router = router.New(r)
	links.work.Go(r.keepFresh)
	return r
}

func (r *routes) Map() *router.Map { return r.current.Load() }

func (r *routes) Refresh(context.Context) error {
	r.links.staleRoutes.Notify()
	return nil
}

func (r *routes) ensure(ctx context.Context) error {
	if r.Map() != nil {
		return nil
	}
	select {
	case r.fetching <- struct{}{}:
		defer func() { <-r.fetching }()
	case <-ctx.Done():
		return r.links.gaveUp(ctx)
	}
	if r.Map() != nil {
		return nil
	}
	return r.fetch(ctx)
}

func (r *routes) keepFresh() {
	ctx := r.links.life
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.links.staleRoutes:
		}
		if r.Map() != nil {
			attempt, cancel := context.WithTimeout(ctx, remote.FirstAttempt)
			_ = r.fetch(attempt) // Whatever showed that the routes are stale will show it again.
			cancel()
		}
		backoff.Sleep(ctx, refreshGap)
	}
}

func (r *routes) fetch(ctx context.Context) error {
	reply, err := r.links.askAny(ctx, 0, func() *pb.Call {
		return &pb.Call{Request: &pb.Call_Routes{Routes: &pb.RoutesRequest{KnownVersion: r.links.routesVersion.Load()}}}
	})
	if err != nil {
		return err
	}
	res := reply.GetRoutes()
	r.links.setAddresses(res.GetAddresses())
	if known := r.links.routesVersion.Load(); known != 0 && res.GetVersion() <= known {
		return nil
	}
	ranges := make([]router.Range, len(res.GetRanges()))
	for i, from := range res.GetRanges() {
		ranges[i].Shard = shard.ID(from.GetShard())
		for _, host := range from.GetHosts() {
			ranges[i].Hosts = append(ranges[i].Hosts, shard.HostID(host))
		}
		if i > 0 {
			ranges[i].Start = ops.SlotKey(int(min(from.GetFirstSlot(), ops.Slots)))
			ranges[i-1].End = ranges[i].Start
		}
		if from.GetLeader() != 0 {
			r.router.SetLeader(ranges[i].Shard, shard.HostID(from.GetLeader()))
		}
	}
	m, err := router.NewMap(res.GetVersion(), ranges)
	if err != nil {
		return fmt.Errorf("the host's routes: %w", err)
	}
	r.current.Store(m)
	r.links.routesVersion.Store(m.Version())
	return nil
}
