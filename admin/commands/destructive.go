package commands

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/cmdline"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
)

// forceTimeout is the default time for a force, which first waits for every silent host.
const forceTimeout = time.Minute

// acceptFlag adds --accept-data-loss, which no variable can set.
func acceptFlag(cmd *cobra.Command, usage string) *bool {
	accept := cmd.Flags().Bool("accept-data-loss", false, usage)
	cmdline.NotFromEnvironment(cmd, "accept-data-loss")
	return accept
}

func shardDeleteCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "delete KIND NAME --accept-data-loss", Short: "Remove a named shard, with its data", Args: cobra.ExactArgs(2)}
	accept := acceptFlag(cmd, "confirm that the shard's data is to be deleted for good")
	return withOperator(cmd, func(ctx context.Context, o operator, args []string) error {
		if !*accept {
			return cmdline.Usagef("this deletes the shard's data for good, so give --accept-data-loss")
		}
		var res *rafthostv1.DeleteShardResponse
		err := o.change(ctx, func(api applicationAPI) (err error) {
			ctx, cancel := context.WithTimeout(ctx, o.timeout)
			defer cancel()
			res, err = api.DeleteShard(ctx, &rafthostv1.DeleteShardRequest{Kind: args[0], Name: args[1]})
			return err
		})
		if err == nil {
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "shard %d: %s %q is deleted\n", res.GetId(), cmdline.Printable(args[0]), args[1])
		}
		return err
	})
}

func shardForceCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "force ID [--accept-data-loss]",
		Short: "Go on with a shard's surviving replicas, after its quorum is lost for good",
		Long: `Go on with a shard's surviving replicas, after its quorum is lost for good.

Writes that the survivors did not get are lost, even if they were acknowledged.
Every host that does not answer is removed from the cluster, and can never rejoin.
Without --accept-data-loss the command prints its plan and exits with 1.`,
		Args: cobra.ExactArgs(1),
	}
	accept := acceptFlag(cmd, "carry out the plan")
	lost := cmd.Flags().StringSlice("lost", nil, "`HOSTS` that are gone for good, besides the shard's own members")
	cmdline.NotFromEnvironment(cmd, "lost")
	return withOperator(cmd, func(ctx context.Context, o operator, args []string) error {
		ids, err := parseShardIDs(args)
		if err != nil {
			return err
		}
		timeout := forceTimeout
		if o.timeoutGiven {
			timeout = o.timeout
		}
		run := o.once
		if *accept {
			run = o.change
		}
		var plan *rafthostv1.ForceShardResponse
		err = run(ctx, func(api applicationAPI) (err error) {
			ctx, cancel := context.WithTimeout(ctx, timeout)
			defer cancel()
			plan, err = api.ForceShard(ctx, &rafthostv1.ForceShardRequest{Id: ids[0], AcceptDataLoss: *accept, Lost: *lost})
			return err
		})
		if err != nil {
			return err
		}
		printForcePlan(cmd.OutOrStdout(), plan)
		if !*accept {
			return errors.New("nothing was changed; if those hosts are gone for good, run this again with --accept-data-loss")
		}
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "shard %d: forced\n", ids[0])
		return err
	})
}

func printForcePlan(w io.Writer, plan *rafthostv1.ForceShardResponse) {
	fmt.Fprintf(w, "Host %s has the most complete log. Any write after its index %d is lost.\n", cmdline.Printable(plan.GetSurvivor()), plan.GetLastIndex())
	if plan.GetCommitIndex() < plan.GetLastIndex() {
		fmt.Fprintf(w, "Its entries after index %d take effect, although their callers may have seen an error.\n", plan.GetCommitIndex())
	}
	list := func(title string, hosts []string) {
		if len(hosts) > 0 {
			fmt.Fprintf(w, "%s: %s\n", title, cmdline.Printable(names(hosts)))
		}
	}
	list("Voters afterwards", plan.GetVoters())
	list("Learners afterwards", plan.GetLearners())
	list("Hosts that can never rejoin", plan.GetExpelled())
	list("Live hosts whose replicas are deleted", plan.GetDeleted())
}
