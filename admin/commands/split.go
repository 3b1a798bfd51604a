package commands

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
)

func shardSplitCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "split ID", Short: "Give the upper half of a shard's slots to a new shard"}
	return onOneShard(cmd, func(ctx context.Context, o operator, id uint64) (string, error) {
		s, err := o.survey(ctx, []uint64{id})
		switch {
		case err != nil:
			return "", err
		case len(s.shards) != 1:
			return "", errors.New("the directory cannot be split")
		}
		first, last := s.shards[0].Slots[0], s.shards[0].Slots[1]
		if first == last {
			return "", fmt.Errorf("it has only slot %d, and a slot cannot be split", first)
		}
		middle := (first + last + 1) / 2
		res, err := ask(ctx, o, clusterAPI.SplitShard, &rafthostv1.SplitShardRequest{Slot: middle})
		return fmt.Sprintf("keeps slots %d-%d; shard %d has %d-%d", first, middle-1, res.GetId(), middle, last), o.withNotes(ctx, id, err)
	})
}
