package commands

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

// forceTimeout is the default time for a force, which first waits for every silent host.
const forceTimeout = time.Minute

// plansAtOnce is how many plans are asked for together, since each waits for the silent hosts.
const plansAtOnce = 32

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
		Use:   "force ID|--all [--accept-data-loss]",
		Short: "Go on with a shard's surviving replicas, after its quorum is lost for good",
		Long: `Go on with a shard's surviving replicas, after its quorum is lost for good.

Writes that the survivors did not get are lost, even if they were acknowledged.
Their versions and fencing tokens are given out again.
Every host that does not answer is removed from the cluster, and can never rejoin.
Without --accept-data-loss the command prints its plan and exits with 1.`,
		Args: cobra.MaximumNArgs(1),
	}
	accept := acceptFlag(cmd, "carry out the plan")
	lost := cmd.Flags().StringSlice("lost", nil, "`HOSTS` that are gone for good, besides the shard's own members")
	all := cmd.Flags().Bool("all", false, "force every shard that has no quorum, the directory first")
	cmdline.NotFromEnvironment(cmd, "lost", "all")
	return withOperator(cmd, func(ctx context.Context, o operator, args []string) error {
		if *all == (len(args) > 0) {
			return cmdline.Usagef("name the shard to force, or give --all")
		}
		if *accept {
			defer o.reportSettling(ctx, cmd.OutOrStdout())()
		}
		if *all {
			return o.forceAll(ctx, cmd.OutOrStdout(), *accept, *lost)
		}
		ids, err := o.shardIDs(ctx, args)
		if err != nil {
			return err
		}
		plan, err := o.force(ctx, ids[0], *accept, *lost)
		if err != nil {
			return err
		}
		printForcePlan(cmd.OutOrStdout(), plan)
		if !*accept {
			return errOnlyPlanned
		}
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "shard %d: forced\n", ids[0])
		return err
	})
}

var errOnlyPlanned = errors.New("nothing was changed; if those hosts are gone for good, run this again with --accept-data-loss")

// force returns the plan for one shard, and carries it out if that is accepted.
func (o operator) force(ctx context.Context, id uint64, accept bool, lost []string) (plan *rafthostv1.ForceShardResponse, err error) {
	timeout := forceTimeout
	if o.timeoutGiven {
		timeout = o.timeout
	}
	run := o.once
	if accept {
		run = o.change
	}
	var asked bool
	err = run(ctx, func(api applicationAPI) (err error) {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		asked = true
		plan, err = api.ForceShard(ctx, &rafthostv1.ForceShardRequest{Id: id, AcceptDataLoss: accept, Lost: lost})
		return err
	})
	// The API has no reason of its own for a missed deadline.
	if asked && err != nil && !errors.Is(err, shard.ErrOutcomeUnknown) && strings.HasSuffix(err.Error(), context.DeadlineExceeded.Error()) {
		err = fmt.Errorf("%w; the shard was not changed: a force first waits for every silent host, so give a longer --timeout", err)
	}
	return plan, err
}

// forceAll forces each shard that has no quorum, or only prints the plans.
func (o operator) forceAll(ctx context.Context, w io.Writer, accept bool, lost []string) error {
	s, err := o.settledSurvey(ctx, nil, shardReport.electing)
	if err != nil {
		return err
	}
	s.directory.ID = uint64(cluster.DirectoryID)
	shards := slices.DeleteFunc(append([]shardReport{s.directory}, s.shards...), func(s shardReport) bool { return s.Quorum })
	if len(shards) == 0 {
		_, err := fmt.Fprintln(w, "every shard has a quorum")
		return err
	}
	together := plansAtOnce
	if accept {
		together = 1
	}
	failed := 0
	for batch := range slices.Chunk(shards, together) {
		plans, errs := make([]*rafthostv1.ForceShardResponse, len(batch)), make([]error, len(batch))
		var asking sync.WaitGroup
		for i, s := range batch {
			asking.Go(func() { plans[i], errs[i] = o.force(ctx, s.ID, accept, lost) })
		}
		asking.Wait()
		for i, s := range batch {
			title, isDirectory := s.title(), s.ID == uint64(cluster.DirectoryID)
			if isDirectory {
				title = "the directory"
			}
			if errs[i] != nil {
				// Without the directory, no other shard would regain its replicas.
				if accept && isDirectory || ctx.Err() != nil {
					return fmt.Errorf("%s: %w", title, errs[i])
				}
				failed++
				fmt.Fprintf(w, "%s: %v\n\n", title, errs[i])
				continue
			}
			fmt.Fprintf(w, "%s:\n", title)
			printForcePlan(w, plans[i])
			fmt.Fprintln(w)
			if accept {
				lost = nil // they are expelled, so the cluster no longer knows their names
			}
		}
	}
	switch {
	case failed > 0 && accept:
		return fmt.Errorf("forcing failed for %d of %s", failed, cmdline.Count(len(shards), "shard"))
	case failed > 0:
		return fmt.Errorf("nothing was changed, and there is no plan for %d of %s", failed, cmdline.Count(len(shards), "shard"))
	case !accept:
		return errOnlyPlanned
	}
	_, err = fmt.Fprintln(w, cmdline.Count(len(shards), "shard"), "forced")
	return err
}

func printForcePlan(w io.Writer, plan *rafthostv1.ForceShardResponse) {
	fmt.Fprintf(w, "Host %s has the most complete log. Any write after its index %d is lost.\n", cmdline.Printable(plan.GetSurvivor()), plan.GetLastIndex())
	if plan.GetCommitIndex() < plan.GetLastIndex() {
		fmt.Fprintf(w, "Its entries after index %d take effect, although their callers may have seen an error.\n", plan.GetCommitIndex())
	}
	fmt.Fprintln(w, "The versions and fencing tokens of lost writes will be given out again.")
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
