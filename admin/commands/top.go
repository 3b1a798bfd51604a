package commands

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/units"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/operator/insight"
)

const clearScreen = "\x1b[H\x1b[2J"

func topCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Show latency by host, stage and shard, live",
		Long: `Show latency by host, stage and shard, live.

On a terminal it refreshes until interrupted. Otherwise it prints once.`,
		Args: cobra.NoArgs,
	}
	asJSON := cmdline.JSONFlag(cmd)
	once := cmd.Flags().Bool("once", false, "print once, even on a terminal")
	interval := cmd.Flags().Duration("interval", 2*time.Second, "time between refreshes")
	limit := cmd.Flags().Int("limit", 8, "how many of the slowest shards to list, and of the busiest")
	return withOperator(cmd, func(ctx context.Context, o operator, _ []string) error {
		if *interval <= 0 || *limit < 1 {
			return cmdline.Usagef("--interval and --limit must be positive")
		}
		out := cmd.OutOrStdout()
		for live := cmdline.IsTerminal(out) && !*once && !*asJSON; ; {
			overview, err := fetch[insight.Overview](ctx, o, insight.OverviewPath)
			switch {
			case live && ctx.Err() != nil:
				return nil
			case err != nil:
				return err
			case *asJSON:
				return cmdline.PrintJSON(cmd, overview)
			case !live:
				return printTop(out, &overview, *limit)
			}
			screen := bytes.NewBufferString(clearScreen)
			if err := printTop(screen, &overview, *limit); err != nil {
				return err
			}
			if _, err := screen.WriteTo(out); err != nil {
				return err
			}
			backoff.Sleep(ctx, *interval)
		}
	})
}

func printTop(out io.Writer, o *insight.Overview, limit int) error {
	duration := func(d time.Duration) string {
		if d == 0 {
			return ""
		}
		return units.Duration(d)
	}
	fmt.Fprintf(out, "%s: %s, %s, %s under way; hosts show p99\n\n", o.Time.Local().Format(time.TimeOnly),
		cmdline.Count(len(o.Hosts), "host"), cmdline.Count(len(o.Shards), "shard"), cmdline.Count(len(o.Changes), "change"))
	var hosts [][]string
	for _, h := range o.Hosts {
		row := []string{h.Name, fmt.Sprint(h.Leading), fmt.Sprintf("%.0f", h.Rate)}
		for _, stage := range []string{"write", "read", "queue", "log.sync", "send", "quorum", "apply"} {
			row = append(row, duration(h.Latency[stage].P99))
		}
		var notes []string
		if !h.Answered {
			row[1], row[2], notes = "", "", append(notes, "not answering")
		}
		if h.Draining {
			notes = append(notes, "draining")
		}
		if h.LowDisk {
			notes = append(notes, "low on disk")
		}
		hosts = append(hosts, append(row, strings.Join(notes, ", ")))
	}
	if err := cmdline.PrintTable(out, "HOST LEADS REQ/S WRITE READ QUEUE SYNC SEND QUORUM APPLY NOTE", hosts); err != nil {
		return err
	}
	printTroubles(out, o.Shards)
	active := slices.DeleteFunc(o.Shards, func(s insight.Shard) bool { return s.Latency == 0 })
	if len(active) == 0 {
		_, err := fmt.Fprintln(out, "\nNo shard has served a request in the last minute.")
		return err
	}
	list := func(title string, first func(a, b insight.Shard) int) error {
		slices.SortStableFunc(active, first)
		var rows [][]string
		for _, s := range active[:min(limit, len(active))] {
			rows = append(rows, []string{
				fmt.Sprint(s.ID), s.Leader, fmt.Sprintf("%.0f", s.Rate),
				duration(s.Latency), duration(s.Queue), duration(s.Sync), duration(s.Quorum), duration(s.Apply), s.Name,
			})
		}
		fmt.Fprintln(out)
		return cmdline.PrintTable(out, title+" LEADER REQ/S LATENCY QUEUE SYNC QUORUM APPLY NAME", rows)
	}
	if err := list("SLOWEST", func(a, b insight.Shard) int { return cmp.Compare(b.Latency, a.Latency) }); err != nil {
		return err
	}
	return list("BUSIEST", func(a, b insight.Shard) int { return cmp.Compare(b.Rate, a.Rate) })
}

func printTroubles(out io.Writer, shards []insight.Shard) {
	var noQuorum, degraded int
	for _, s := range shards {
		if s.NoQuorum {
			noQuorum++
		} else if len(s.Down) > 0 {
			degraded++
		}
	}
	if noQuorum+degraded > 0 {
		fmt.Fprintf(out, "\n%s without a quorum, and %d more with a member down. 'status' lists them.\n", cmdline.Count(noQuorum, "shard"), degraded)
	}
}
