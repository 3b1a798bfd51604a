package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// FeedHeads returns, in key order, the ends of the histories of the shards that own some keys, as
// [host.Shard.FeedHead] does. Together they cover those keys, even during a split.
func (k *Keys) FeedHeads(ctx context.Context, keys feed.Range) ([]feed.Head, error) {
	return gather(ctx, k, keys.Start, keys.End, func(ctx context.Context, s host.Shard, to router.Target) (feed.Head, error) {
		head, err := s.FeedHead(ctx)
		if err == nil && head.State.Generation > to.Generation {
			err = router.ErrWrongRange
		}
		return head, err
	})
}

// Watch follows the events of a range of keys across shards and through splits, from o.After or
// else from now. The context bounds only this call. The watcher must be closed.
//
// A cursor of other keys, of another space or of a watch of one shard is a [feed.ErrBadCursor].
func (k *Keys) Watch(ctx context.Context, o feed.Options) (feed.Watcher, error) {
	h, keys := k.cluster.host, o.Routed()
	if keys.End != "" && keys.End <= keys.Start {
		return nil, fmt.Errorf("there are no keys to watch from %q up to %q", keys.Start, keys.End)
	}
	if err := k.ready(ctx); err != nil {
		return nil, err
	}
	if o.Space = k.kind; len(o.After.Places) == 0 {
		heads, err := k.FeedHeads(ctx, keys)
		if err != nil {
			return nil, err
		}
		o.After = o.NewCursor(h.ClusterID())
		for _, head := range heads {
			o.After.Set(head.Place)
		}
	}
	return h.Watch(ctx, o)
}

// Watch follows the events of the shard that has a name, as [host.Shard.Watch] does, or returns
// an [ErrNoName]. A cursor of another name, or from before this one was deleted, is a [feed.ErrBadCursor].
func (n *Names) Watch(ctx context.Context, name string, o feed.Options) (w feed.Watcher, err error) {
	find := n.Find
	if len(o.After.Places) > 0 && o.After.Cluster == n.cluster.host.ClusterID() {
		find = func(ctx context.Context, name string) (shard.ID, error) {
			return n.findAmong(ctx, name, o.After.Places)
		}
	}
	err = n.do(ctx, name, find, func(ctx context.Context, s host.Shard) (err error) {
		w, err = s.Watch(ctx, o)
		return err
	})
	return w, err
}

// findAmong is Find for a shard that a cursor must name. This host may not have heard yet that the
// name has a new shard, so it asks the directory before it refuses.
func (n *Names) findAmong(ctx context.Context, name string, places []feed.Place) (shard.ID, error) {
	for synced := false; ; synced = true {
		id, err := n.Find(ctx, name)
		if err != nil || slices.ContainsFunc(places, func(p feed.Place) bool { return p.Shard == id }) {
			return id, err
		} else if synced {
			return 0, fmt.Errorf("%w: it is not of the shard that is now named %q", feed.ErrBadCursor, name)
		}
		if err := n.cluster.directory.Sync(ctx); err != nil {
			return 0, fmt.Errorf("finding the shard that is named %q: %w", name, err)
		}
	}
}

// Watch is [Names.Watch], but first creates the shard if there is none, as Write does.
func (t TypedNames[C, R, Q, A]) Watch(ctx context.Context, name string, o feed.Options) (feed.Watcher, error) {
	w, err := t.Names.Watch(ctx, name, o)
	if errors.Is(err, ErrNoName) && len(o.After.Places) == 0 {
		var id shard.ID
		if id, err = t.findOrCreate(ctx, name); err == nil {
			return t.cluster.host.Shard(id).Watch(ctx, o)
		}
	}
	return w, err
}
