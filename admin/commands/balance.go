package commands

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/client/remote"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
)

func balanceCommand() *cobra.Command {
	return cmdline.Family("balance", "Steer the automatic placement of replicas and leaders",
		balanceSwitchCommand("on", "Place replicas and leaders automatically, as a new cluster does"),
		balanceSwitchCommand("off", "Move no replica or leader unless told to, and replace no dead host"),
		balancePlanCommand())
}

func balanceSwitchCommand(state, short string) *cobra.Command {
	cmd := &cobra.Command{Use: state, Short: short, Args: cobra.NoArgs}
	return withOperator(cmd, func(ctx context.Context, o operator, _ []string) error {
		if _, err := ask(ctx, o, clusterAPI.SetBalance, &rafthostv1.SetBalanceRequest{On: state == "on"}); err != nil {
			return o.explainTimeout(ctx, err)
		}
		_, err := fmt.Fprintln(cmd.OutOrStdout(), "balancing is", state)
		return err
	})
}

type planReport struct {
	Balance bool         `json:"balance"`
	Steps   []stepReport `json:"steps"`
}

type stepReport struct {
	ID         uint64   `json:"id"`
	Reason     string   `json:"reason"`
	From       []string `json:"from"`
	To         []string `json:"to"`
	FromLeader string   `json:"from_leader"`
	ToLeader   string   `json:"to_leader"`
}

func balancePlanCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "plan", Short: "Show what balancing is doing and would do; changes nothing", Args: cobra.NoArgs}
	asJSON := cmdline.JSONFlag(cmd)
	return withOperator(cmd, func(ctx context.Context, o operator, _ []string) error {
		res, err := ask(ctx, o, clusterAPI.PlanBalance, &rafthostv1.PlanBalanceRequest{})
		if err != nil {
			return err
		}
		plan := planReport{res.GetBalance(), []stepReport{}}
		for _, s := range res.GetSteps() {
			plan.Steps = append(plan.Steps, stepReport{s.GetId(), s.GetReason(), s.GetFrom(), s.GetTo(), s.GetFromLeader(), s.GetToLeader()})
		}
		if *asJSON {
			return cmdline.PrintJSON(cmd, plan)
		}
		return plan.print(cmd.OutOrStdout())
	})
}

func (p planReport) print(w io.Writer) error {
	if !p.Balance {
		fmt.Fprintln(w, "balancing is off")
	}
	if len(p.Steps) == 0 {
		_, err := fmt.Fprintln(w, "nothing to move")
		return err
	}
	var rows [][]string
	for _, s := range p.Steps {
		id := fmt.Sprint(s.ID)
		if s.ID == uint64(cluster.DirectoryID) {
			id = directoryName
		}
		rows = append(rows, []string{id, s.Reason, names(s.From), names(s.To), s.FromLeader, s.ToLeader})
	}
	return cmdline.PrintTable(w, "SHARD REASON FROM TO LEADER NEW-LEADER", rows)
}

func replicasCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "replicas [N]",
		Short: "Show or change the replication factor",
		Long: `Show or change the replication factor.

The command waits until every shard that is not pinned has N voters, for as long
as the copy takes unless --timeout is given. The change goes on without it.`,
		Args: cobra.MaximumNArgs(1),
	}
	noWait := cmd.Flags().Bool("no-wait", false, "return once the factor is recorded")
	return withOperator(cmd, func(ctx context.Context, o operator, args []string) error {
		if len(args) == 1 {
			n, err := strconv.ParseUint(args[0], 10, 31)
			if err != nil || n == 0 {
				return cmdline.Usagef("%q is not a number of replicas", args[0])
			}
			return o.setReplicas(ctx, cmd, int(n), !*noWait)
		}
		res, err := ask(ctx, o, clusterAPI.ListHosts, &rafthostv1.ListHostsRequest{})
		if err == nil {
			_, err = fmt.Fprintln(cmd.OutOrStdout(), res.GetReplicas())
		}
		return err
	})
}

func (o operator) setReplicas(ctx context.Context, cmd *cobra.Command, n int, wait bool) error {
	ctx, cancel := o.longWork(ctx)
	defer cancel()
	if _, err := ask(ctx, o, clusterAPI.SetReplicas, &rafthostv1.SetReplicasRequest{Replicas: uint32(n)}); err != nil {
		return o.explainTimeout(ctx, err)
	}
	pinned, manual := 0, false
	err := o.await(ctx, cmd.ErrOrStderr(), "to resize", func(s survey, hosts *rafthostv1.ListHostsResponse) ([]shardReport, error) {
		if int(hosts.GetReplicas()) != n {
			return nil, fmt.Errorf("the replication factor has been changed to %d since", hosts.GetReplicas())
		}
		left := slices.DeleteFunc(s.shards, func(s shardReport) bool { return len(s.Voters) == n && s.stable() })
		all := len(left)
		left = slices.DeleteFunc(left, func(s shardReport) bool { return s.Pinned })
		if pinned, manual = all-len(left), !hosts.GetBalance(); manual || !wait {
			return nil, nil
		}
		return left, nil
	})
	if err != nil {
		return err
	}
	if manual {
		fmt.Fprintf(cmd.ErrOrStderr(), "no shard is resized until '%s balance on'\n", o.program)
	}
	if pinned > 0 {
		fmt.Fprintf(cmd.ErrOrStderr(), "%s placed by hand will not be resized until '%s shard unpin'\n", cmdline.Count(pinned, "shard"), o.program)
	}
	_, err = fmt.Fprintln(cmd.OutOrStdout(), "the replication factor is", n)
	return err
}

// await follows work that the cluster does by itself, until no shard is left or ctx ends.
func (o operator) await(ctx context.Context, progress io.Writer, work string, left func(survey, *rafthostv1.ListHostsResponse) ([]shardReport, error)) error {
	shown, shownAt := "", time.Time{}
	for attempt := 3; ; attempt++ {
		var hosts *rafthostv1.ListHostsResponse
		s, err := o.survey(ctx, nil)
		if err == nil {
			hosts, err = ask(ctx, o, clusterAPI.ListHosts, &rafthostv1.ListHostsRequest{})
		}
		if err == nil {
			shards, refusal := left(s, hosts)
			if len(shards) == 0 {
				return refusal
			}
			text := fmt.Sprintf("%s left %s\n", cmdline.Count(len(shards), "shard"), work)
			text += listNotes(slices.DeleteFunc(shards, func(s shardReport) bool { return s.notes() == "" }))
			if text != shown && time.Since(shownAt) >= time.Second {
				shown, shownAt = text, time.Now()
				fmt.Fprint(progress, text)
			}
			err = remote.Pause(ctx, attempt)
		}
		if err != nil {
			return fmt.Errorf("stopped waiting, but the cluster goes on: %w", err)
		}
	}
}

func shardRepairCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "repair ID --host HOST",
		Short: "Delete one replica, and copy it anew from the others",
		Long: `Delete one replica, and copy it anew from the others.

The command waits for as long as the copy takes, unless --timeout is given.
Once started, a repair goes on without it.`,
	}
	at := cmd.Flags().String("host", "", "the replica's `HOST`")
	cmdline.Require(cmd, "host")
	return onOneShard(cmd, func(ctx context.Context, o operator, id uint64) (string, error) {
		// This fails within the timeout if the cluster is out of reach.
		if _, err := o.settledSurvey(ctx, []uint64{id}, shardReport.electing); err != nil {
			return "", err
		}
		waiting, cancel := o.longWork(ctx)
		defer cancel()
		_, err := askWithTimeout(waiting, o, hashTimeout, clusterAPI.RepairShard, &rafthostv1.RepairShardRequest{Id: id, Host: *at})
		return "rebuilt on " + *at, o.withNotes(ctx, id, err)
	})
}

func shardUnpinCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "unpin ID...", Short: "Give shards that were moved or led by hand back to balancing"}
	all := cmd.Flags().Bool("all", false, "unpin every shard, and the directory")
	return withOperator(cmd, func(ctx context.Context, o operator, args []string) error {
		ids, err := o.shardIDs(ctx, args)
		if err != nil {
			return err
		}
		if *all == (len(ids) > 0) {
			return cmdline.Usagef("name the shards to unpin, or give --all")
		}
		if _, err := ask(ctx, o, clusterAPI.UnpinShards, &rafthostv1.UnpinShardsRequest{Ids: ids}); err != nil {
			return o.explainTimeout(ctx, err)
		}
		what := cmdline.Count(len(ids), "shard")
		if *all {
			what = "all shards"
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), what, "unpinned")
		return err
	})
}
