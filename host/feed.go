package host

import (
	"context"
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/core/feeds"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

// feedLevel is the level from which shards can be watched.
const feedLevel = 2

func (h *Host) newFeeds() *feeds.Hub {
	return feeds.New(feeds.Config{
		Self: h.mesh.ID(), ElectionTimeout: h.config.ElectionTimeout, HistoryBytes: uint64(h.config.FeedBytes), Call: h.mesh.Call,
		Hosts: func() []shard.HostID {
			return slices.DeleteFunc(h.belonging(), func(id shard.HostID) bool { return id != h.ID() && !h.engine.Live(id) })
		},
		Read: func(ctx context.Context, id shard.ID, query []byte) ([]byte, error) {
			return h.Shard(id).Read(ctx, query)
		},
		Write: func(ctx context.Context, id shard.ID, command []byte) ([]byte, error) {
			return h.Shard(id).Write(ctx, command)
		},
		ReportLeading: func(id shard.ID) {
			h.engine.VisitShard(id, func(r *replica.Replica, _ bool) { h.feeds.SetLeading(id, r != nil && r.Raft().Leading) })
		},
	})
}

func (h *Host) observeForFeeds(e replica.Event) {
	switch e.Kind {
	case replica.LeaderChanged:
		h.feeds.SetLeading(e.Shard, e.Leader == h.ID())
	case replica.Failed, replica.Removed, replica.ShardRemoved:
		h.feeds.SetLeading(e.Shard, false)
	}
}

func (h *Host) checkFeedLevel(ctx context.Context) error {
	if err := h.mesh.Ready(ctx); err != nil {
		return err
	}
	if h.Level() < feedLevel {
		return fmt.Errorf("watching needs level %d: %w", feedLevel, shard.ErrNeedsUpgrade)
	}
	return nil
}

// FeedHead returns the end of the shard's history of events, which is after every write
// acknowledged before the call. If the shard keeps no history, it starts one. Its state machine
// must be a [shard.Emitter].
func (s Shard) FeedHead(ctx context.Context) (feed.Head, error) {
	if err := s.host.checkFeedLevel(ctx); err != nil {
		return feed.Head{}, err
	}
	return s.host.feeds.Head(ctx, s.id)
}

// Watch follows the events of the shard, and of any that are split off it, from o.After or else
// from now. The context bounds only this call. The watcher must be closed.
func (s Shard) Watch(ctx context.Context, o feed.Options) (feed.Watcher, error) {
	if o.Space = ""; len(o.After.Places) == 0 {
		head, err := s.FeedHead(ctx)
		if err != nil {
			return nil, err
		}
		o.After = o.NewCursor(s.host.ClusterID())
		o.After.Set(head.Place)
	} else if o.After.Cluster == s.host.ClusterID() && !slices.ContainsFunc(o.After.Places, func(p feed.Place) bool { return p.Shard == s.id }) && o.Routed().Start == "" {
		// A split takes a shard's last keys, so a watch from the first key never leaves the shard.
		return nil, fmt.Errorf("%w: it is not of shard %d", feed.ErrBadCursor, s.id)
	}
	return s.host.Watch(ctx, o)
}

// Watch follows the events of the shards that o.After names, and of any that are split off them.
// It fails with a [feed.ErrCursorLost] unless they all still have what came after the cursor. The
// context bounds only this call. The watcher must be closed.
//
// It is for a caller that finds the shards of a key space by itself, as package cluster does.
// Others use [Shard.Watch].
func (h *Host) Watch(ctx context.Context, o feed.Options) (feed.Watcher, error) {
	if err := h.checkFeedLevel(ctx); err != nil {
		return nil, err
	}
	switch want := o.NewCursor(h.ClusterID()); {
	case len(o.After.Places) == 0:
		return nil, fmt.Errorf("%w: it names no shard", feed.ErrBadCursor)
	case o.After.Cluster != want.Cluster:
		return nil, fmt.Errorf("%w: it is from another cluster, or from before this one was restored or recovered", feed.ErrCursorLost)
	case o.After.Scope != want.Scope:
		return nil, otherScope(o)
	}
	return h.feeds.Watch(ctx, o)
}

// otherScope says, as far as a hash can, how a cursor differs from those of a watch.
func otherScope(o feed.Options) error {
	space := o.Space
	if o.Space = ""; space != "" && o.NewCursor(0).Scope == o.After.Scope {
		return fmt.Errorf("%w: it is from a watch of one shard, and not of the key space %q", feed.ErrBadCursor, space)
	}
	return fmt.Errorf("%w: it is from a watch of other keys, or of another key space", feed.ErrBadCursor)
}
