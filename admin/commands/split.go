package commands

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
)

func shardSplitCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "split ID [--at KEY]", Short: "Give the upper half of a shard's slots, or its keys from --at on, to a new shard"}
	at := cmd.Flags().String("at", "", "the new shard's first `KEY`, in a key space that is not divided by slots")
	cmdline.NotFromEnvironment(cmd, "at")
	return onOneShard(cmd, func(ctx context.Context, o operator, id uint64) (string, error) {
		s, err := o.survey(ctx, []uint64{id})
		switch {
		case err != nil:
			return "", err
		case len(s.shards) != 1 || id == uint64(cluster.DirectoryID):
			return "", errors.New("the directory cannot be split")
		case s.shards[0].Keys != nil:
			return o.splitKeys(ctx, s.shards[0], *at)
		case s.shards[0].Slots == nil:
			return "", errors.New("it is not part of a key space, so it cannot be split")
		case *at != "":
			return "", cmdline.Usagef("it is divided by slots, so leave out --at")
		}
		return o.splitSlots(ctx, s.shards[0])
	})
}

func (o operator) splitSlots(ctx context.Context, s shardReport) (string, error) {
	first, last := s.Slots[0], s.Slots[1]
	if first == last {
		return "", fmt.Errorf("it has only slot %d, and a slot cannot be split", first)
	}
	middle := (first + last + 1) / 2
	res, err := ask(ctx, o, clusterAPI.SplitShard, &rafthostv1.SplitShardRequest{Slot: middle})
	return fmt.Sprintf("keeps slots %d-%d; shard %d has %d-%d", first, middle-1, res.GetId(), middle, last), o.withNotes(ctx, s.ID, err)
}

func (o operator) splitKeys(ctx context.Context, s shardReport, at string) (string, error) {
	if start, end := s.Keys.bounds(); at <= start || end != "" && at >= end {
		return "", cmdline.Usagef("give --at with a key in %s, other than the first", s.holds())
	}
	res, err := ask(ctx, o, clusterAPI.SplitShard, &rafthostv1.SplitShardRequest{Kind: s.Kind, Key: []byte(at)})
	return fmt.Sprintf("keeps the keys below %q; shard %d has the rest", at, res.GetId()), o.withNotes(ctx, s.ID, err)
}
