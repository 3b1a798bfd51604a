package commands

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/cmdline"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
)

func waitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "wait",
		Short: "Wait until every host is up, and every shard is whole and caught up",
		Long: `Wait until every host is up, and every shard is whole and caught up.

The hosts must reach one another. Each shard, and the directory, must have a leader and
no move under way, and all its voters must hold what was committed a moment ago. If that
is not so by --timeout, the exit status is 1, and the message says what is missing.`,
		Args: cobra.NoArgs,
	}
	return withOperator(cmd, func(ctx context.Context, o operator, _ []string) error {
		ctx, cancel := context.WithTimeout(ctx, o.timeout)
		defer cancel()
		o, err := o.accepting(ctx)
		if err != nil {
			return err
		}
		var missing reasons
		for lr := (looker{operator: o}); ; {
			l, err := lr.next(ctx)
			now := l.missing()
			if err == nil && len(now) == 0 {
				now, err = o.recordedMoves(ctx)
			}
			switch {
			case err != nil && missing != nil && ctx.Err() != nil:
				return fmt.Errorf("the cluster is not whole and caught up:%v", missing)
			case err != nil:
				return err
			case len(now) == 0:
				_, err := fmt.Fprintf(cmd.OutOrStdout(), "the cluster is whole and caught up: %s, %s\n",
					cmdline.Count(len(l.troubles), "host"), cmdline.Count(len(l.shards)-1, "shard"))
				return err
			}
			missing = now
		}
	})
}

// missing lists what keeps the cluster from being whole and caught up.
func (l look) missing() (missing reasons) {
	for _, name := range slices.Sorted(maps.Keys(l.troubles)) {
		if l.troubles[name] != "" {
			missing = append(missing, cmdline.Printable("host "+name+" "+l.troubles[name]))
		}
		for _, peer := range l.unreachable[name] {
			if l.troubles[peer] == "" {
				missing = append(missing, cmdline.Printable("host "+name+" cannot reach "+peer))
			}
		}
	}
	for i := range l.shards {
		missing.addShard(&l.shards[i], l.lacks(&l.shards[i]))
	}
	return missing
}

func (l look) lacks(s *shardReport) string {
	switch {
	case !s.Quorum:
		return leaderless(s)
	case s.changing():
		return "a move is under way: " + s.notes()
	case !s.stable():
		return "its new members are not yet committed"
	}
	_, unfit := l.fit(s, s.Voters, "")
	return strings.Join(unfit, "; ")
}

// fit returns the voters other than without that are reachable and caught up, and says what is wrong with the rest.
func (l look) fit(s *shardReport, voters []string, without string) (fit, unfit []string) {
	for _, host := range voters {
		if host == without {
			continue
		}
		if why := l.unfit(s, host); why != "" {
			unfit = append(unfit, why)
		} else {
			fit = append(fit, host)
		}
	}
	return fit, unfit
}

// recordedMoves lists the moves that the directory has recorded, which their shards may not have begun.
func (o operator) recordedMoves(ctx context.Context) (moves reasons, _ error) {
	plan, err := ask(ctx, o, clusterAPI.PlanBalance, &rafthostv1.PlanBalanceRequest{})
	for _, step := range plan.GetSteps() {
		if step.GetReason() == "moving" {
			moves.addShard(&shardReport{ID: step.GetId()}, "a move is under way, to "+names(step.GetTo()))
		}
	}
	return moves, err
}
