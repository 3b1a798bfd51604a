package commands

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/client/remote"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
)

// shardsShown bounds the lines about single shards in a report on many.
const shardsShown = 20

func shardMoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "move ID... --to HOST,...",
		Short: "Move shards to other hosts, by one joint change each",
		Long: `Move shards to other hosts, by one joint change each, all at once.

The command waits for as long as the copy takes, unless --timeout is given.
Once started, a move goes on without it.`,
	}
	req := new(rafthostv1.MoveShardsRequest)
	flags := cmd.Flags()
	flags.StringSliceVar(&req.Voters, "to", nil, "all the `HOSTS` that should vote")
	flags.BoolVar(&req.Hold, "hold", false, "return once the joint configuration commits, and stay in it until 'shard finish'")
	flags.Uint64Var(&req.IfIndex, "if-index", 0, "refuse unless the shard's configuration has this `INDEX` (CONFIG in 'shard list')")
	all := flags.Bool("all", false, "move every shard")
	noWait := flags.Bool("no-wait", false, "return once each shard has committed its target")
	cmdline.Require(cmd, "to")
	return withOperator(cmd, func(ctx context.Context, o operator, args []string) (err error) {
		if req.Ids, err = o.shardIDs(ctx, args); err != nil {
			return err
		}
		switch {
		case *all == (len(args) > 0):
			return cmdline.Usagef("name the shards to move, or give --all")
		case flags.Changed("if-index") && (len(req.Ids) != 1 || req.IfIndex == 0):
			return cmdline.Usagef("--if-index takes one shard, and an index above 0")
		}
		for i, name := range req.Voters {
			req.Voters[i] = strings.TrimSpace(name)
		}
		ctx, cancel := o.longWork(ctx)
		defer cancel()
		m := &move{operator: o, req: req, progress: cmd.ErrOrStderr()}
		return m.run(ctx, cmd.OutOrStdout(), !*noWait)
	})
}

// A move starts changes in many shards and follows them.
type move struct {
	operator
	req      *rafthostv1.MoveShardsRequest
	progress io.Writer
	failures []error
	// unanswered are the shards among the failures that had not taken the move when time ran out.
	unanswered []uint64
	// held counts the shards that stay joint. One that already had the voters is not among them.
	held int
}

func (m *move) run(ctx context.Context, out io.Writer, wait bool) error {
	before, err := m.survey(ctx, m.req.GetIds())
	if err != nil {
		return fmt.Errorf("no move was started: %w", err)
	}
	oldIndex := map[uint64]uint64{}
	var ids []uint64
	for _, s := range before.shards {
		ids, oldIndex[s.ID] = append(ids, s.ID), s.ConfigIndex
	}
	total := len(ids)
	if ids, err = m.start(ctx, ids); err != nil {
		return err
	}
	state := "moving to"
	if wait {
		if err := m.follow(ctx, ids, oldIndex); err != nil {
			return errors.Join(err, m.failure(ctx))
		}
		state = "now on"
	}
	if m.held > 0 {
		fmt.Fprintln(out, cmdline.Count(m.held, "shard"), "held on the way to", names(m.req.GetVoters()))
	}
	if done := total - m.held - len(m.failures); done > 0 {
		fmt.Fprintln(out, cmdline.Count(done, "shard"), state, names(m.req.GetVoters()))
	}
	return m.failure(ctx)
}

// failure returns the errors of the first few shards that failed, or nil.
func (m *move) failure(ctx context.Context) error {
	errs := slices.Clone(m.failures[:min(len(m.failures), shardsShown)])
	if more := len(m.failures) - len(errs); more > 0 {
		errs = append(errs, fmt.Errorf("and %d more", more))
	}
	if len(m.unanswered) > 0 {
		errs = append(errs, m.undecided(ctx, m.unanswered))
	}
	return errors.Join(errs...)
}

// start returns the shards that have committed the target. It tries the others
// until a whole timeout has passed with no progress.
func (m *move) start(ctx context.Context, ids []uint64) (started []uint64, err error) {
	giveUp := time.Now().Add(m.timeout)
	for attempt := 0; len(ids) > 0; attempt++ {
		m.req.Ids = ids
		res, err := ask(ctx, m.operator, clusterAPI.MoveShards, m.req)
		if err != nil {
			return nil, m.explainTimeout(ctx, err, ids...)
		}
		failed := map[uint64]*rafthostv1.Error{}
		for _, e := range res.GetErrors() {
			failed[e.GetId()] = e.GetError()
		}
		if len(failed) < len(ids) {
			giveUp = time.Now().Add(m.timeout)
		}
		again := time.Now().Before(giveUp) && remote.Pause(ctx, attempt) == nil
		ids = slices.DeleteFunc(ids, func(id uint64) bool {
			switch err := (apiconv.RemoteError{Proto: failed[id]}); {
			case err.Proto == nil:
				started = append(started, id)
			case err.Temporary() && again:
				return false
			case err.Temporary():
				m.unanswered = append(m.unanswered, id)
				fallthrough
			default:
				m.failures = append(m.failures, fmt.Errorf("shard %d: %w", id, err))
			}
			return true
		})
	}
	return started, nil
}

// follow reports on the shards until each has arrived or gone another way.
func (m *move) follow(ctx context.Context, ids []uint64, oldIndex map[uint64]uint64) error {
	total, shown, shownAt := len(ids), "", time.Time{}
	var pending []shardReport
	for attempt := 3; len(ids) > 0; attempt++ {
		s, err := m.survey(ctx, ids)
		if err == nil {
			pending = slices.DeleteFunc(s.shards, func(s shardReport) bool { return m.ended(s, oldIndex[s.ID]) })
			ids = ids[:0]
			for _, s := range pending {
				ids = append(ids, s.ID)
			}
			if len(ids) == 0 {
				break
			}
			text := fmt.Sprintf("%d of %s done\n%s", total-len(ids), cmdline.Count(total, "shard"), listNotes(pending))
			if text != shown && time.Since(shownAt) >= time.Second {
				shown, shownAt = text, time.Now()
				fmt.Fprint(m.progress, text)
			}
			err = remote.Pause(ctx, attempt)
		}
		if err != nil {
			return fmt.Errorf("stopped waiting for %s, still on the way: %w\n%s", cmdline.Count(len(ids), "shard"), err, strings.TrimRight(listNotes(pending), "\n"))
		}
	}
	return nil
}

// ended reports whether there is nothing more to wait for in a shard.
func (m *move) ended(s shardReport, oldIndex uint64) bool {
	wanted := func(hosts []string) bool {
		return slices.Equal(slices.Sorted(slices.Values(hosts)), slices.Sorted(slices.Values(m.req.GetVoters())))
	}
	switch {
	case !s.ConfigCommitted:
		return false
	case s.Phase == phaseStable && wanted(s.Voters):
		return true
	case wanted(s.Target):
		held := s.Phase == phaseJoint && m.req.GetHold()
		if held {
			m.held++
		}
		return held
	case s.ConfigIndex <= oldIndex: // the view of a replica that has not heard of the move
		return false
	}
	m.failures = append(m.failures, fmt.Errorf("shard %d: the move was cancelled or superseded; the voters are %s", s.ID, names(s.Voters)))
	return true
}

// listNotes gives an indented line to each of the first few shards.
func listNotes(shards []shardReport) string {
	var b strings.Builder
	for _, s := range shards[:min(len(shards), shardsShown)] {
		notes := s.notes()
		if notes == "" {
			notes = "committing"
		}
		fmt.Fprintf(&b, "  %s: %s\n", s.title(), cmdline.Printable(notes))
	}
	if more := len(shards) - shardsShown; more > 0 {
		fmt.Fprintf(&b, "  and %d more\n", more)
	}
	return b.String()
}
