package commands

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/operator/insight"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
)

func hostCanStopCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "can-stop [NAME]",
		Short: "Say whether every shard would keep its quorum without a host",
		Long: `Say whether every shard would keep its quorum without a host.

The exit status is 0 if every shard, and the directory, has a majority of caught-up voters
on other hosts that reach one another, on both sides of a move. Otherwise it is 1, and
the message says why. Without NAME, the host is the one at the first endpoint.

A shard with one or two voters can spare neither, and --wait does not wait for it.
The command reserves nothing, so stop one host at a time.`,
		Args: cobra.MaximumNArgs(1),
	}
	wait := cmd.Flags().Bool("wait", false, "keep asking until the host can stop, or until --timeout")
	return withOperator(cmd, func(ctx context.Context, o operator, args []string) (err error) {
		ctx, cancel := context.WithTimeout(ctx, o.timeout)
		defer cancel()
		var name string
		if len(args) == 1 {
			name = args[0]
		} else if name, err = o.firstHost(ctx); err != nil {
			return err
		}
		if o, err = o.accepting(ctx); err != nil {
			return err
		}
		if err := o.canStop(ctx, name, *wait, cmd.ErrOrStderr()); err != nil {
			return err
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), "host", cmdline.Printable(name), "can stop")
		return err
	})
}

// firstHost returns the name of the host at the first endpoint.
func (o operator) firstHost(ctx context.Context) (string, error) {
	o.pool = o.pool.Only(o.pool.Endpoints()[0])
	res, err := o.inspect(ctx, &rafthostv1.InspectHostsRequest{})
	if err != nil || res.GetAnsweredBy() != "" {
		return res.GetAnsweredBy(), err
	}
	// A host of the first release names itself only to its console.
	overview, err := fetch[insight.Overview](ctx, o, insight.OverviewPath)
	return overview.From, err
}

// canStop returns why a host cannot stop, or nil. Even without wait it may look a few times,
// since one look cannot tell whether a voter keeps up with a load.
func (o operator) canStop(ctx context.Context, name string, wait bool, progress io.Writer) error {
	var refusal error
	for lr, looks, told := (looker{operator: o}), 1, false; ; looks++ {
		l, err := lr.next(ctx)
		if err != nil && refusal != nil && ctx.Err() != nil {
			return refusal
		} else if err != nil {
			return err
		}
		if _, member := l.troubles[name]; !member {
			return fmt.Errorf("the cluster has no host %q", name)
		}
		lasting, passing := l.needs(name)
		if len(lasting)+len(passing) == 0 {
			return nil
		}
		refusal = fmt.Errorf("host %s cannot stop:%v", cmdline.Printable(name), slices.Concat(lasting, passing))
		if len(passing) == 0 || !wait && looks > recentLooks {
			return refusal
		}
		// A caller may stop the host whatever the answer, so the other shards are still waited for.
		if wait && len(lasting) > 0 && !told {
			told = true
			fmt.Fprintf(progress, "waiting only for the other shards, since these can never spare %s:%v\n", cmdline.Printable(name), lasting)
		}
	}
}

// needs lists the shards that would have no quorum without a host: those that can never spare
// it with the voters that they have, and those that may in a while.
func (l look) needs(name string) (lasting, passing reasons) {
	for i := range l.shards {
		s := &l.shards[i]
		// A move that is not held ends by itself, and only its target lasts.
		final := [][]string{s.Voters, s.Outgoing}
		if s.changing() && !s.Hold {
			final = [][]string{s.Target}
		} else if s.Phase == phaseCatchUp {
			final = [][]string{s.Voters, s.Target}
		}
		if j := slices.IndexFunc(final, func(voters []string) bool { return len(voters) <= 2 && slices.Contains(voters, name) }); j >= 0 {
			lasting.addShard(s, fmt.Sprintf("it has only %s (%s), and can spare none", cmdline.Count(len(final[j]), "voter"), names(final[j])))
		} else {
			passing.addShard(s, l.lacksWithout(s, name))
		}
	}
	return lasting, passing
}

// lacksWithout says why a shard has no quorum of caught-up voters on the other hosts, or nothing.
func (l look) lacksWithout(s *shardReport, name string) string {
	if why := leaderless(s); why != "" {
		return why
	}
	if s.Phase == phaseStable && !s.ConfigCommitted {
		return "its new members are not yet committed" // so the joint configuration could come back
	}
	var left []string
	for _, voters := range [][]string{s.Voters, s.Outgoing} {
		fit, unfit := l.fit(s, voters, name)
		if len(voters) > 0 && len(fit) <= len(voters)/2 {
			return tooFew(len(fit), voters, unfit)
		}
		left = append(left, fit...)
	}
	if s.Phase == phaseCatchUp {
		// The shard may go joint just before the host stops. Its newcomers will then have caught up.
		staying := slices.DeleteFunc(slices.Clone(s.Target), func(host string) bool { return host != name && !slices.Contains(s.Voters, host) })
		fit, unfit := l.fit(s, staying, name)
		if n := len(fit) + len(s.Target) - len(staying); n <= len(s.Target)/2 {
			return "after its move, " + tooFew(n, s.Target, unfit)
		}
	}
	if left = slices.Compact(slices.Sorted(slices.Values(left))); !l.canElect(s, left) {
		return fmt.Sprintf("the voters %s would be left, and too few of them reach one another", names(left))
	}
	return ""
}

func tooFew(left int, voters, unfit []string) string {
	count := fmt.Sprintf("%d of the voters %s would be left, and it needs %d", left, names(voters), len(voters)/2+1)
	return strings.Join(append([]string{count}, unfit...), "; ")
}

// canElect reports whether one of some voters reaches enough of the others for a quorum.
// That the present leader reaches them all does not show it.
func (l look) canElect(s *shardReport, left []string) bool {
	return slices.ContainsFunc(left, func(candidate string) bool {
		wins := func(side []string) bool {
			votes := 0
			for _, voter := range side {
				if slices.Contains(left, voter) && l.connected(candidate, voter) {
					votes++
				}
			}
			return len(side) == 0 || votes > len(side)/2
		}
		return wins(s.Voters) && wins(s.Outgoing)
	})
}
