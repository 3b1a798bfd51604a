package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// A split is recorded in the directory before the shard hears of it, and is cleared
// only when it is done, or refused for good. Every step can be repeated, so
// any host finishes what another began. The directory allows a shard one split at
// a time, so a state machine tells a repeat by its generation. Between the shard's
// entry and the directory's second step the parent refuses the child's keys, and
// routers wait for the new map.

const (
	// maxSplitKey keeps a child's parameters within their limit.
	maxSplitKey = 16 << 10
	// splitTimeout bounds one attempt at a split that no caller waits for.
	splitTimeout = 10 * time.Second
	// sizeCheckInterval is how often a host asks whether its shards are oversized.
	sizeCheckInterval = 10 * time.Second
)

// A splitter takes splits through their steps.
type splitter struct {
	host      *host.Host
	log       *slog.Logger
	directory *directory.Client
	spaces    map[string]*Keys
}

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
	sp := k.cluster.splitter
	for acted := false; ; acted = true {
		err := sp.directory.Sync(ctx)
		if err != nil && acted {
			return 0, fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, err)
		} else if err != nil {
			return 0, err
		}
		if k.cluster.Restoring() {
			return 0, ErrRestoring
		}
		space := directory.SpaceOf(sp.directory.View().State, k.kind)
		i := directory.ShardIndex(space, key)
		parent := space.Shards[i]
		switch {
		case string(parent.Start) == key:
			if acted {
				sp.directory.Announce(ctx)
			}
			return shard.ID(parent.Id), nil
		case parent.Split == nil:
			err = sp.beginSplit(ctx, k.kind, key, shard.ID(parent.Id))
		default:
			err = sp.finishSplit(ctx, space, i)
			if string(parent.Split.Start) != key && errors.Is(err, shard.ErrRejected) {
				err = nil // another's split was in the way
			}
		}
		if err != nil {
			return 0, err
		}
	}
}

func (sp *splitter) beginSplit(ctx context.Context, kind, key string, parent shard.ID) error {
	status, err := sp.host.Shard(parent).Status(ctx)
	if err != nil {
		return err
	}
	if phase := status.Membership.Phase; phase != shard.Stable {
		return fmt.Errorf("shard %d cannot be split: %w, in phase %v", parent, shard.ErrChangeUnderWay, phase)
	}
	step := &directorypb.SplitStep{Kind: kind, Start: []byte(key)}
	if status.Membership.Committed && sp.host.Level() > level.First {
		step.ConfigIndex = status.Membership.Index
	}
	return sp.stepSplit(ctx, step)
}

func (sp *splitter) stepSplit(ctx context.Context, step *directorypb.SplitStep) error {
	_, err := sp.directory.Write(ctx, &directorypb.Command{Kind: &directorypb.Command_Split{Split: step}})
	return err
}

// finishSplit carries out the split that is recorded for a space's ith shard.
func (sp *splitter) finishSplit(ctx context.Context, space *directorypb.Space, i int) error {
	parent := space.Shards[i]
	keys := router.Range{Start: string(parent.Split.Start), Generation: parent.Generation + 1}
	if i+1 < len(space.Shards) {
		keys.End = string(space.Shards[i+1].Start)
	}
	child := shard.ID(parent.Split.Child)
	err := sp.host.Shard(shard.ID(parent.Id)).Split(ctx, child, directory.RangeParams(keys))
	if errors.Is(err, shard.ErrChangeUnderWay) && sp.exists(ctx, child) {
		err = nil // the change began after an earlier attempt had worked
	}
	refused := errors.Is(err, shard.ErrRejected)
	var after shard.Status
	if err == nil && sp.host.Level() > level.First {
		after, err = sp.host.Shard(shard.ID(parent.Id)).Status(ctx)
	}
	if err == nil || refused {
		step := &directorypb.SplitStep{Kind: space.Kind, Start: parent.Split.Start, Child: uint64(child), Refused: refused, Index: after.Commit}
		if err = errors.Join(err, sp.stepSplit(ctx, step)); refused {
			return err
		}
	}
	if err != nil {
		return fmt.Errorf("%w: the split of shard %d is recorded, and will be finished when it can be: %w", shard.ErrOutcomeUnknown, parent.Id, err)
	}
	return nil
}

func (sp *splitter) exists(ctx context.Context, id shard.ID) bool {
	ctx, cancel := context.WithTimeout(ctx, peers.CallTimeout)
	defer cancel()
	_, err := sp.host.Shard(id).Status(ctx)
	return err == nil
}

// run finishes the splits that others left, and begins those that are due.
func (sp *splitter) run(ctx context.Context, spaces []Space) {
	for checked := time.Now(); peers.Sleep(ctx, sp.host, refreshInterval); {
		sp.resumeSplits(ctx)
		if time.Since(checked) < sizeCheckInterval {
			continue
		}
		for _, space := range spaces {
			if err := sp.splitOversized(ctx, space); err != nil && ctx.Err() == nil {
				sp.log.Warn("A large shard was not split; trying again later", "error", err)
			}
		}
		checked = time.Now()
	}
}

func (sp *splitter) splitOversized(ctx context.Context, space Space) error {
	keys := sp.spaces[space.Kind]
	if space.Oversized == nil || keys.Map() == nil {
		return nil
	}
	// A timer for each of thousands of shards would cost an idle host more than the looks do.
	// So they share one, for as long as at least half of its time is left.
	looking, stop := context.WithTimeout(ctx, splitTimeout)
	defer func() { stop() }()
	check := func(r router.Range) error {
		if deadline, _ := looking.Deadline(); time.Until(deadline) < splitTimeout/2 {
			stop()
			looking, stop = context.WithTimeout(ctx, splitTimeout) //nolint:fatcontext // It replaces the last, and is not made from it.
		}
		s := sp.host.Shard(r.Shard)
		key, err := space.Oversized(looking, s, r)
		if err != nil || key == "" {
			return err
		}
		ctx, cancel := context.WithTimeout(ctx, splitTimeout)
		defer cancel()
		status, err := s.Status(ctx)
		if err != nil || status.Leader != sp.host.ID() || status.Membership.Phase != shard.Stable {
			return err
		}
		child, err := keys.Split(ctx, key)
		if err == nil {
			sp.log.Info("Split a large shard", "shard", r.Shard, "child", child)
		}
		return err
	}
	var errs []error
	for _, r := range keys.Map().Ranges("", "") {
		if slices.Contains(r.Hosts, sp.host.ID()) {
			if err := check(r); err != nil {
				errs = append(errs, &ShardError{r.Shard, err})
			}
		}
	}
	return errors.Join(errs...)
}

// resumeSplits finishes the recorded splits of shards that belong on this host.
func (sp *splitter) resumeSplits(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, splitTimeout)
	defer cancel()
	var g errgroup.Group
	g.SetLimit(peers.FanOut)
	for _, space := range sp.directory.View().State.Spaces {
		for i, s := range space.Shards {
			if s.Split != nil && slices.Contains(s.Placement.GetVoters(), uint64(sp.host.ID())) {
				g.Go(func() error { return sp.finishSplit(ctx, space, i) })
			}
		}
	}
	if err := g.Wait(); err != nil {
		sp.log.Debug("A split is not finished yet", "error", err)
	}
}
