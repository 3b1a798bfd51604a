package commands

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/client/remote"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
)

func shardCommand() *cobra.Command {
	cmd := cmdline.Family("shard", "List, move, lead, split, repair and delete shards",
		shardListCommand(), shardMoveCommand(), shardFinishCommand(), shardCancelCommand(), shardLeadCommand(),
		shardSplitCommand(), shardUnpinCommand(), shardRepairCommand(), shardDeleteCommand(), shardForceCommand())
	cmd.Long = cmd.Short + ".\n\nIn place of an ID, give a named shard as KIND/NAME, or the word directory."
	return cmd
}

// directoryName stands for the ID of the directory's own group.
const directoryName = "directory"

// shardIDs returns the ID of each shard that args name, once. An argument is an ID,
// the word for the directory, or KIND/NAME.
func (o operator) shardIDs(ctx context.Context, args []string) ([]uint64, error) {
	var ids []uint64
	var named []string
	for _, arg := range args {
		if id, err := strconv.ParseUint(arg, 10, 64); err == nil {
			ids = append(ids, id)
		} else if arg == directoryName {
			ids = append(ids, uint64(cluster.DirectoryID))
		} else if strings.Contains(arg, "/") {
			named = append(named, arg)
		} else {
			return nil, cmdline.Usagef("%q is not a shard's ID or KIND/NAME; '%s shard list' shows them", arg, o.program)
		}
	}
	if len(named) > 0 {
		all, err := o.survey(ctx, nil)
		if err != nil {
			return nil, err
		}
		if all.keysHidden {
			return nil, errors.New("this token may not see the names of shards: give an ID")
		}
		byName := map[string][]uint64{}
		for _, s := range all.shards {
			byName[s.fullName()] = append(byName[s.fullName()], s.ID)
		}
		for _, name := range named {
			switch found := byName[name]; len(found) {
			case 0:
				return nil, fmt.Errorf("no shard is named %q", name)
			case 1:
				ids = append(ids, found[0])
			default: // a kind may have a slash too
				return nil, fmt.Errorf("%q names the shards %d: give an ID", name, found)
			}
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids), nil
}

// A survey is one look at the shards.
type survey struct {
	shards    []shardReport
	directory shardReport
	// keysHidden is set if the token may not read every key, and so sees no names or bounds.
	keysHidden bool
}

func (o operator) survey(ctx context.Context, ids []uint64) (survey, error) {
	return o.surveyFor(ctx, &rafthostv1.ListShardsRequest{Ids: ids})
}

func (o operator) surveyFor(ctx context.Context, req *rafthostv1.ListShardsRequest) (survey, error) {
	res, err := ask(ctx, o, clusterAPI.ListShards, req)
	s := survey{shards: []shardReport{}, directory: reportShard(res.GetDirectory()), keysHidden: res.GetKeysHidden()}
	s.directory.Slots = nil
	for _, shard := range res.GetShards() {
		s.shards = append(s.shards, reportShard(shard))
	}
	return s, err
}

// settledSurvey looks again while any shard is unsettled, and returns the last
// look when the timeout comes first.
func (o operator) settledSurvey(ctx context.Context, ids []uint64, unsettled func(shardReport) bool) (survey, error) {
	ctx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	last, err := o.survey(ctx, ids)
	for attempt := 4; err == nil && slices.ContainsFunc(last.shards, unsettled) && remote.Pause(ctx, attempt) == nil; attempt++ {
		if next, err := o.survey(ctx, ids); err == nil {
			last = next
		}
	}
	return last, err
}

func shardListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list [ID...]", Short: "Show each shard's slots, keys or name, leader, members, size and progress"}
	asJSON := cmdline.JSONFlag(cmd)
	return withOperator(cmd, func(ctx context.Context, o operator, args []string) error {
		ids, err := o.shardIDs(ctx, args)
		if err != nil {
			return err
		}
		s, err := o.settledSurvey(ctx, ids, shardReport.electing)
		if err != nil {
			return err
		}
		o.addSizes(ctx, s.shards)
		if *asJSON {
			return cmdline.PrintJSON(cmd, map[string][]shardReport{"shards": s.shards})
		}
		return printShards(cmd.OutOrStdout(), s.shards)
	})
}

func printShards(w io.Writer, shards []shardReport) error {
	// Scripts know the columns of a cluster that has only the store.
	onlyStore := len(shards) > 0 && !slices.ContainsFunc(shards, func(s shardReport) bool { return s.Slots == nil && s.ID != uint64(cluster.DirectoryID) })
	header := "ID KIND NAME KEYS"
	if onlyStore {
		header = "ID SLOTS"
	}
	var rows [][]string
	for _, s := range shards {
		row := []string{fmt.Sprint(s.ID), s.Kind, s.Name, s.holds()}
		if onlyStore {
			row = []string{fmt.Sprint(s.ID), s.holds()}
		}
		rows = append(rows, append(row,
			s.Leader, fmt.Sprint(s.Term), names(s.Voters), names(s.Outgoing), names(s.Learners), fmt.Sprint(s.ConfigIndex), s.pins(), s.size(), s.notes()))
	}
	return cmdline.PrintTable(w, header+" LEADER TERM VOTERS OUTGOING LEARNERS CONFIG PINNED SIZE NOTES", rows)
}

// onOneShard makes cmd do something to the shard that it names, and say so.
func onOneShard(cmd *cobra.Command, do func(ctx context.Context, o operator, id uint64) (done string, err error)) *cobra.Command {
	cmd.Args = cobra.ExactArgs(1)
	return withOperator(cmd, func(ctx context.Context, o operator, args []string) error {
		ids, err := o.shardIDs(ctx, args)
		if err != nil {
			return err
		}
		done, err := do(ctx, o, ids[0])
		prefix := fmt.Sprintf("shard %d: ", ids[0])
		if err != nil {
			if strings.HasPrefix(err.Error(), prefix) { // the host has named the shard
				return err
			}
			return fmt.Errorf("%s%w", prefix, err)
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), prefix+done)
		return err
	})
}

func shardFinishCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "finish ID", Short: "Leave a held joint configuration"}
	return onOneShard(cmd, func(ctx context.Context, o operator, id uint64) (string, error) {
		_, err := ask(ctx, o, clusterAPI.FinishMove, &rafthostv1.FinishMoveRequest{Id: id})
		return "move finished", o.withNotes(ctx, id, err)
	})
}

func shardCancelCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "cancel ID", Short: "Give up a move that is still in catch-up"}
	return onOneShard(cmd, func(ctx context.Context, o operator, id uint64) (string, error) {
		_, err := ask(ctx, o, clusterAPI.CancelMove, &rafthostv1.CancelMoveRequest{Id: id})
		return "move cancelled", o.withNotes(ctx, id, err)
	})
}

func shardLeadCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "lead ID --to HOST", Short: "Hand a shard's leadership to one of its voters"}
	to := cmd.Flags().String("to", "", "the new leader's `HOST`")
	cmdline.Require(cmd, "to")
	return onOneShard(cmd, func(ctx context.Context, o operator, id uint64) (string, error) {
		_, err := ask(ctx, o, clusterAPI.LeadShard, &rafthostv1.LeadShardRequest{Id: id, Host: *to})
		return "led by " + *to, o.withNotes(ctx, id, err)
	})
}
