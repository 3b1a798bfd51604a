package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sort"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// A split is recorded in the directory before the shard hears of it, and is struck
// out only when it is done, or refused for good. Every step can be repeated, so
// any host finishes what another began. The directory allows a shard one split at
// a time, so a state machine tells a repeat by its generation. Between the shard's
// entry and the directory's second step the parent refuses the child's keys, and
// routers wait for the new map.

const (
	// maxSplitKey keeps a child's parameters within their limit.
	maxSplitKey = 16 << 10
	// splitTimeout bounds one attempt at a split that no caller waits for.
	splitTimeout = 10 * time.Second
	// weighInterval is how often a host asks whether its shards are oversized.
	weighInterval = 10 * time.Second
)

// Split makes a key the first of its shard, and returns that shard. The keys from
// there on go to a new shard on the same hosts, while requests go on. The space's
// state machine must be a [shard.Splitter], and the directory must have a quorum.
// Split is safe to repeat.
//
// While the shard's members are changing, the error is [shard.ErrChangeUnderWay].
// After a [shard.ErrOutcomeUnknown] the cluster may finish the split by itself.
func (k *Keys) Split(ctx context.Context, key string) (shard.ID, error) {
	if len(key) > maxSplitKey {
		return 0, fmt.Errorf("a key of %d bytes is %w to split at: the limit is %d", len(key), shard.ErrTooLarge, maxSplitKey)
	}
	if err := k.ready(ctx); err != nil {
		return 0, err
	}
	c := k.cluster
	for acted := false; ; acted = true {
		err := c.catchUp(ctx)
		if err != nil && acted {
			return 0, fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, err)
		} else if err != nil {
			return 0, err
		}
		space := spaceOf(c.view.Load().directory, k.kind)
		i := holderOf(space, key)
		parent := space.Shards[i]
		switch {
		case string(parent.Start) == key:
			if acted {
				c.announce(ctx)
			}
			return shard.ID(parent.Id), nil
		case parent.Split == nil:
			err = c.beginSplit(ctx, k.kind, key, shard.ID(parent.Id))
		default:
			err = c.finishSplit(ctx, space, i)
			if string(parent.Split.Start) != key && errors.Is(err, shard.ErrRejected) {
				err = nil // another's split was in the way
			}
		}
		if err != nil {
			return 0, err
		}
	}
}

func (c *Cluster) beginSplit(ctx context.Context, kind, key string, parent shard.ID) error {
	status, err := c.host.Shard(parent).Status(ctx)
	if err != nil {
		return err
	}
	if phase := status.Membership.Phase; phase != shard.Stable {
		return fmt.Errorf("shard %d cannot be split: %w, in phase %v", parent, shard.ErrChangeUnderWay, phase)
	}
	return c.stepSplit(ctx, &directorypb.SplitStep{Kind: kind, Start: []byte(key)})
}

func (c *Cluster) stepSplit(ctx context.Context, step *directorypb.SplitStep) error {
	_, err := c.command(ctx, &directorypb.Command{Kind: &directorypb.Command_Split{Split: step}})
	return err
}

// finishSplit carries out the split that is recorded for a space's ith shard.
func (c *Cluster) finishSplit(ctx context.Context, space *directorypb.Space, i int) error {
	parent := space.Shards[i]
	params := &directorypb.Params{Start: parent.Split.Start, Generation: parent.Generation + 1}
	if i+1 < len(space.Shards) {
		params.End = space.Shards[i+1].Start
	}
	data, err := proto.Marshal(params)
	if err != nil {
		return err
	}
	child := shard.ID(parent.Split.Child)
	err = c.host.Shard(shard.ID(parent.Id)).Split(ctx, child, data)
	if errors.Is(err, shard.ErrChangeUnderWay) && c.exists(ctx, child) {
		err = nil // the change began after an earlier attempt had worked
	}
	refused := errors.Is(err, shard.ErrRejected)
	if err == nil || refused {
		step := &directorypb.SplitStep{Kind: space.Kind, Start: params.Start, Child: uint64(child), Refused: refused}
		if err = errors.Join(err, c.stepSplit(ctx, step)); refused {
			return err
		}
	}
	if err != nil {
		return fmt.Errorf("%w: the split of shard %d is recorded, and will be finished when it can be: %w", shard.ErrOutcomeUnknown, parent.Id, err)
	}
	return nil
}

func (c *Cluster) exists(ctx context.Context, id shard.ID) bool {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := c.host.Shard(id).Status(ctx)
	return err == nil
}

// tendSplits finishes the splits that others left, and begins those that are due.
func (c *Cluster) tendSplits(ctx context.Context, spaces []Space) {
	for weighed := time.Now(); c.sleep(ctx, refreshInterval); {
		c.resumeSplits(ctx)
		if time.Since(weighed) < weighInterval {
			continue
		}
		for _, space := range spaces {
			if err := c.splitOversized(ctx, space); err != nil && ctx.Err() == nil {
				c.log.Warn("A large shard was not split; trying again later", "error", err)
			}
		}
		weighed = time.Now()
	}
}

func (c *Cluster) splitOversized(ctx context.Context, space Space) error {
	keys := c.Keys(space.Kind)
	if space.Oversized == nil || keys.Map() == nil {
		return nil
	}
	weigh := func(r router.Range) error {
		ctx, cancel := context.WithTimeout(ctx, splitTimeout)
		defer cancel()
		s := c.host.Shard(r.Shard)
		key, err := space.Oversized(ctx, s, r)
		if err != nil || key == "" {
			return err
		}
		status, err := s.Status(ctx)
		if err != nil || status.Leader != c.host.ID() || status.Membership.Phase != shard.Stable {
			return err
		}
		child, err := keys.Split(ctx, key)
		if err == nil {
			c.log.Info("Split a large shard", "shard", r.Shard, "child", child)
		}
		return err
	}
	var errs []error
	for _, r := range keys.Map().Ranges("", "") {
		if slices.Contains(r.Hosts, c.host.ID()) {
			if err := weigh(r); err != nil {
				errs = append(errs, &ShardError{r.Shard, err})
			}
		}
	}
	return errors.Join(errs...)
}

// resumeSplits finishes the recorded splits of shards that belong on this host.
func (c *Cluster) resumeSplits(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, splitTimeout)
	defer cancel()
	var g errgroup.Group
	g.SetLimit(fanOut)
	for _, space := range c.view.Load().directory.Spaces {
		for i, s := range space.Shards {
			if s.Split != nil && slices.Contains(s.Placement.GetVoters(), uint64(c.host.ID())) {
				g.Go(func() error { return c.finishSplit(ctx, space, i) })
			}
		}
	}
	if err := g.Wait(); err != nil {
		c.log.Debug("A split is not finished yet", "error", err)
	}
}

func spaceOf(d *directorypb.Directory, kind string) *directorypb.Space {
	for _, space := range d.Spaces {
		if space.Kind == kind {
			return space
		}
	}
	return nil
}

func holderOf(space *directorypb.Space, key string) int {
	return sort.Search(len(space.Shards), func(i int) bool { return string(space.Shards[i].Start) > key }) - 1
}

func (d *directory) split(step *directorypb.SplitStep) {
	space := spaceOf(d.state, step.Kind)
	if space == nil {
		return
	}
	i := holderOf(space, string(step.Start))
	parent := space.Shards[i]
	switch {
	case step.Child == 0 && parent.Split == nil && string(parent.Start) != string(step.Start):
		parent.Split = &directorypb.Split{Child: d.state.NextShard, Start: step.Start}
		d.state.NextShard++
	case step.Child == 0 || step.Child != parent.Split.GetChild():
		return
	case step.Refused:
		parent.Split = nil
	default:
		parent.Split = nil
		parent.Generation++
		child := &directorypb.Shard{Id: step.Child, Start: step.Start, Generation: parent.Generation, Placement: proto.CloneOf(parent.Placement)}
		child.Placement.Version = d.state.Version + 1
		space.Shards = slices.Insert(space.Shards, i+1, child)
	}
	d.state.Version++
}
