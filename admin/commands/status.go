package commands

import (
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/cmdline"
)

type statusReport struct {
	Cluster   string        `json:"cluster"`
	Healthy   bool          `json:"healthy"`
	Balance   bool          `json:"balance"`
	Replicas  uint32        `json:"replicas"`
	Pinned    int           `json:"pinned"`
	Hosts     []hostReport  `json:"hosts"`
	Shards    int           `json:"shards"`
	NoQuorum  []shardReport `json:"no_quorum"`
	Changing  []shardReport `json:"changing"`
	Degraded  []shardReport `json:"degraded"`
	Directory shardReport   `json:"directory"`
	Level     uint32        `json:"level"`
	Restore   *restoreMark  `json:"unfinished_restore,omitempty"`
	Restoring bool          `json:"restoring"`
	Warnings  []string      `json:"warnings"`
	Blocked   []doubtReport `json:"blocked"`

	versions upgradeReport
}

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show hosts, health and anything under way",
		Long: `Show hosts, health and anything under way.

The exit status is 1 when a shard still has no quorum at the timeout.`,
		Args: cobra.NoArgs,
	}
	asJSON := cmdline.JSONFlag(cmd)
	return withOperator(cmd, func(ctx context.Context, o operator, _ []string) error {
		s, err := o.settledSurvey(ctx, nil, func(s shardReport) bool { return !s.Quorum })
		if err != nil {
			return err
		}
		r := summarize(s)
		res, hosts, versions, err := o.hosts(ctx, s.shards)
		if err != nil {
			return err
		}
		r.Cluster, r.Balance, r.Replicas, r.Hosts = res.GetClusterId(), res.GetBalance(), res.GetReplicas(), hosts
		r.Level, r.versions = versions.Level, versions
		r.Warnings = zoneWarnings(hosts, s.shards)
		if isStore(res) && !s.keysHidden {
			r.Restore = o.unfinishedRestore(ctx)
		}
		r.Restoring = res.GetRestoring() || r.Restore != nil
		if r.Blocked = []doubtReport{}; r.Level > 1 && !s.keysHidden {
			r.Blocked, _ = o.doubts(ctx)
		}
		if *asJSON {
			err = cmdline.PrintJSON(cmd, r)
		} else {
			err = r.print(cmd.OutOrStdout(), o.program)
		}
		if err == nil && !r.Healthy {
			err = fmt.Errorf("no quorum in %d of %s", len(r.NoQuorum), cmdline.Count(r.Shards, "shard"))
		}
		return err
	})
}

func summarize(s survey) statusReport {
	r := statusReport{Shards: len(s.shards), Directory: s.directory, NoQuorum: []shardReport{}, Changing: []shardReport{}, Degraded: []shardReport{}}
	for _, s := range s.shards {
		if s.Pinned || s.PinnedLeader != "" {
			r.Pinned++
		}
		switch {
		case !s.Quorum:
			r.NoQuorum = append(r.NoQuorum, s)
		case s.changing():
			r.Changing = append(r.Changing, s)
		case s.notes() != "":
			r.Degraded = append(r.Degraded, s)
		}
	}
	r.Healthy = len(r.NoQuorum) == 0
	return r
}

func (r statusReport) print(w io.Writer, program string) error {
	fmt.Fprintf(w, "cluster %s: %d of %s have a quorum\n\n", r.Cluster, r.Shards-len(r.NoQuorum), cmdline.Count(r.Shards, "shard"))
	if err := printHosts(w, r.Hosts); err != nil {
		return err
	}
	fmt.Fprintln(w)
	r.versions.printLevel(w, program)
	if r.Restore != nil {
		fmt.Fprintf(w, "\nA restore is unfinished: the cluster has only part of %v.\nIf it was interrupted, run 'raft-host restore DIR --resume'.\n", r.Restore)
	} else if r.Restoring {
		fmt.Fprintf(w, "\nA restore is unfinished. If it was interrupted, run '%s restore DIR' again.\n", program)
	}
	for _, warning := range r.Warnings {
		fmt.Fprintf(w, "\n%s\n", warning)
	}
	if !r.Balance {
		fmt.Fprintf(w, "\nBalancing is off: no host is filled or replaced until '%s balance on'.\n", program)
	}
	if r.Pinned > 0 {
		fmt.Fprintf(w, "\nPlaced by hand, and left there until '%s shard unpin': %s.\n", program, cmdline.Count(r.Pinned, "shard"))
	}
	section := func(title string, shards []shardReport) {
		if len(shards) > 0 {
			fmt.Fprintf(w, "\n%s:\n%s", title, listNotes(shards))
		}
	}
	section("No quorum", r.NoQuorum)
	printDoubts(w, "Keys blocked by transactions in doubt", r.Blocked)
	section("Under way", r.Changing)
	section("Degraded", r.Degraded)
	if notes := r.Directory.notes(); notes != "" {
		fmt.Fprintf(w, "\nDirectory (data does not depend on it): %s\n", cmdline.Printable(notes))
	}
	return nil
}
