package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// The directory is made anew even where a replica of it survived. That replica may
// be ahead of the host's other shards, or behind them, by any number of splits.

const (
	// versionGap puts the new map past any that a client of the old cluster holds.
	versionGap = 1 << 32
	// idGap skips the shard IDs that the old cluster may have given out unseen.
	idGap = 1000
	// applyPollInterval paces the wait for the replicas to apply their logs.
	applyPollInterval = 10 * time.Millisecond
	// releaseTimeout bounds the wait for a dropped replica to give up its keys.
	releaseTimeout = time.Minute
)

// Recovery is what [Recover] could not bring back.
type Recovery struct {
	// Lost lists, by kind, the new and empty shards that stand in for keys of which
	// the host had no replica.
	Lost map[string][]router.Range
	// Failed lists the replicas that could not run, and were dropped.
	Failed []shard.Status
	// LostNames lists, by kind, the names of shards of which the host had no replica.
	// They are free to be created again.
	LostNames map[string][]string
	// Settled lists the transactions that were in doubt, once for each shard that had voted. One is
	// committed if the host had all its votes, or a shard that had committed it.
	Settled []Doubt
}

// Recover is [Open] for a data directory that [host.Recover] has just written,
// without [DirectoryID]. It applies the replicas' logs, and founds the cluster's
// directory anew from the ranges that they then hold, which held reports for each
// kind. The replication factor is that of the old map, if the caller has copied the
// file cluster.map. After an error or a crash, begin again with host.Recover.
//
// Named shards keep their names. Copy the file cluster.names too: without it, adopted
// shards must be adopted again, and no lost name is reported. A cluster without key
// spaces may give nil for held.
func Recover(ctx context.Context, cfg Config, held func(kind string) []router.Range) (*Cluster, Recovery, error) {
	collector := &nameCollector{names: map[shard.ID]string{}}
	cfg.Named, cfg.Host.Machines = collector.watch(cfg.Named), collector.watch(cfg.Host.Machines)
	c, err := open(cfg)
	if err != nil {
		return nil, Recovery{}, err
	}
	var r Recovery
	b := &bootstrap{c.host, c.directory, cfg}
	if r.Failed, err = b.awaitApplied(ctx, held); err == nil {
		err = b.recreateDirectory(ctx, held, collector.take(), &r)
	}
	if err == nil {
		r.Settled, err = c.settleAll(ctx)
	}
	if err != nil {
		return nil, Recovery{}, errors.Join(err, c.closeHost())
	}
	c.start(cfg)
	return c, r, nil
}

// awaitApplied waits until every replica has applied its log, and the children of its
// splits theirs, and drops those that fail.
func (b *bootstrap) awaitApplied(ctx context.Context, held func(string) []router.Range) (failed []shard.Status, err error) {
	if err := b.host.Ready(ctx); err != nil {
		return nil, err
	}
	// A listing can miss a child that is split off meanwhile, but the next has it.
	for settled, busy := -1, time.Now(); peers.Sleep(ctx, b.host, applyPollInterval); {
		replicas, err := b.host.Replicas(ctx)
		if err != nil {
			return nil, err
		}
		running := map[shard.ID]bool{}
		for _, s := range replicas {
			switch {
			case s.ID == DirectoryID || len(s.Membership.Voters) > 1:
				return nil, errors.New("the data directory is not one that host.Recover wrote without cluster.DirectoryID")
			case s.Failure != "" && slices.ContainsFunc(b.cfg.Spaces, func(space Space) bool { return space.Kind == s.Kind }):
				if err := b.host.Remove(ctx, s.ID); err != nil {
					return nil, err
				}
				failed = append(failed, s)
			case s.Failure != "" || s.Leader != 0 && s.Applied == s.Last:
				running[s.ID] = true
			}
		}
		orphan := b.orphanedShard(held, running)
		switch {
		case len(running) < len(replicas):
			settled, busy = -1, time.Now()
		case orphan != 0 && time.Since(busy) > releaseTimeout:
			return nil, fmt.Errorf("shard %d has data here but no log: recover from another host", orphan)
		case orphan != 0:
		case settled == len(replicas):
			return failed, nil
		default:
			settled = len(replicas)
		}
	}
	return nil, cmp.Or(ctx.Err(), b.host.Err(), shard.ErrClosed)
}

// orphanedShard returns a shard that holds keys and does not run, or zero.
func (b *bootstrap) orphanedShard(held func(string) []router.Range, running map[shard.ID]bool) shard.ID {
	for _, space := range b.cfg.Spaces {
		for _, r := range held(space.Kind) {
			if !running[r.Shard] {
				return r.Shard
			}
		}
	}
	return 0
}

// recreateDirectory creates the directory, and a shard for each run of keys that has none.
// It adds what was lost to the outcome.
func (b *bootstrap) recreateDirectory(ctx context.Context, held func(string) []router.Range, names map[shard.ID]string, outcome *Recovery) (err error) {
	old, self := &directorypb.Directory{}, []shard.HostID{b.host.ID()}
	if v := b.directory.View(); v != nil {
		old = v.State
	}
	d := &directorypb.Directory{Version: old.Version + versionGap, Open: true, Replicas: cmp.Or(old.Replicas, uint32(b.cfg.Replicas), defaultReplicas)}
	here := func() *directorypb.Placement {
		return &directorypb.Placement{Voters: directory.HostNumbers(self), Version: d.Version}
	}
	d.Placement, d.NextShard = here(), max(old.NextShard, 1)
	for _, s := range b.cfg.Spaces {
		for _, r := range held(s.Kind) {
			if !isRecordID(r.Shard) {
				d.NextShard = max(d.NextShard, uint64(r.Shard)+1)
			}
		}
	}
	d.NextShard += idGap
	lost := map[string][]router.Range{}
	specs := []host.Spec{{ID: DirectoryID, Kind: directory.Kind, Voters: self}}
	for _, s := range b.cfg.Spaces {
		ranges := withGaps(held(s.Kind))
		space := &directorypb.Space{Kind: s.Kind}
		for i := range ranges {
			r := &ranges[i]
			if r.Shard == 0 {
				r.Shard, r.Generation = shard.ID(d.NextShard), 1
				d.NextShard++
				specs, lost[s.Kind] = append(specs, host.Spec{ID: r.Shard, Kind: s.Kind, Params: directory.RangeParams(*r), Voters: self}), append(lost[s.Kind], *r)
			}
			space.Shards = append(space.Shards, &directorypb.Shard{Id: uint64(r.Shard), Start: []byte(r.Start), Generation: r.Generation, Placement: here()})
		}
		if _, err := router.NewMap(d.Version, ranges); err != nil {
			return fmt.Errorf("the ranges that this host holds of %q: %w", s.Kind, err)
		}
		d.Spaces = append(d.Spaces, space)
	}
	if err := b.host.Create(ctx, specs...); err != nil {
		return fmt.Errorf("creating the directory and the lost shards: %w", err)
	}
	if outcome.LostNames, err = b.recoverNames(ctx, d, names); err != nil {
		return err
	}
	if _, err := b.directory.Write(ctx, &directorypb.Command{Kind: &directorypb.Command_Found{Found: d}}); err != nil {
		return err
	}
	outcome.Lost = lost
	return b.directory.Install(d)
}

// withGaps sorts ranges, and adds one with no shard for each run of keys between.
func withGaps(held []router.Range) (all []router.Range) {
	next := ""
	for _, r := range slices.SortedFunc(slices.Values(held), func(a, b router.Range) int { return cmp.Compare(a.Start, b.Start) }) {
		if r.Start > next {
			all = append(all, router.Range{Start: next, End: r.Start})
		}
		all, next = append(all, r), r.End
	}
	if next != "" || len(all) == 0 {
		all = append(all, router.Range{Start: next})
	}
	return all
}
