package main

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/daemon/recovery"
	"github.com/rafthost/raft-host/internal/datadir"
)

func recoverCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "recover --dir DIR [--accept-data-loss]",
		Short: "Make a new cluster of one stopped host, after a quorum is lost for good",
		Long: `Make a new cluster of one stopped host, after a quorum is lost for good.

Writes that this host did not get are lost, even if they were acknowledged. The
other hosts can never rejoin: each stops for good when it reaches this one.
Without --accept-data-loss the command only prints its plan. It keeps the old
files, and is safe to interrupt and to run again.`,
		Args: cobra.NoArgs,
	}
	dir := cmd.Flags().String("dir", "", "data directory `DIR` of the host that survived")
	accept := cmd.Flags().Bool("accept-data-loss", false, "carry out the plan")
	asJSON := cmdline.JSONFlag(cmd)
	cmdline.Require(cmd, "dir")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *dir == "" {
			return cmdline.UsageError{Err: errors.New("--dir cannot be empty")}
		}
		r, err := recovery.Run(cmd.Context(), *dir, *accept, slog.New(slog.DiscardHandler))
		switch {
		case err != nil:
			return datadir.Advise(err)
		case *asJSON:
			return cmdline.PrintJSON(cmd, r)
		}
		return printRecovery(cmd.OutOrStdout(), r)
	}
	return cmd
}

func printRecovery(w io.Writer, r *recovery.Report) error {
	var err error
	switch {
	case !r.Needed:
		_, err = fmt.Fprintf(w, "Nothing to recover: host %s is the only member of its cluster and of every shard.\n", r.Host)
		return err
	case r.Resumed:
		fmt.Fprintln(w, "Finished the recovery that was interrupted.")
	default:
		if err := printRecoveryPlan(w, r); err != nil {
			return err
		}
	}
	if r.Kept == "" {
		_, err = fmt.Fprintln(w, "Nothing was changed. If the other hosts are gone for good, run this again with --accept-data-loss.")
	} else {
		_, err = fmt.Fprintf(w, "Recovered. The old files are in %s.\nStart this host as before, and join new hosts to it from empty directories.\n", r.Kept)
	}
	return err
}

func printRecoveryPlan(w io.Writer, r *recovery.Report) error {
	fmt.Fprintf(w, "Host %s becomes the only host of a new cluster, which grows to %s as hosts join.\n", r.Host, cmdline.Count(r.Replicas, "replica"))
	if len(r.LeftBehind) > 0 {
		fmt.Fprintf(w, "These hosts can never rejoin: %s.\n", strings.Join(r.LeftBehind, ","))
	}
	fmt.Fprintln(w)
	var rows [][]string
	var lostSlots int
	for _, s := range r.Shards {
		row := []string{fmt.Sprint(s.ID), fmt.Sprintf("%d-%d", s.Slots[0], s.Slots[1]), strings.Join(s.Voters, ","), "", "", "kept"}
		switch {
		case s.Lost:
			row[5] = "LOST: starts empty"
			lostSlots += s.Slots[1] - s.Slots[0] + 1
		case s.LastIndex == 0:
			row[5] = "kept, from a split in the log"
		default:
			row[3], row[4] = strconv.FormatUint(s.LastIndex, 10), strconv.FormatUint(s.Unconfirmed, 10)
		}
		rows = append(rows, row)
	}
	if err := cmdline.PrintTable(w, "SHARD SLOTS VOTERS LAST UNCONFIRMED DATA", rows); err != nil {
		return err
	}
	if len(r.Settled) > 0 {
		fmt.Fprintln(w, "\nTransactions that were in doubt:")
	}
	for _, s := range r.Settled {
		outcome := "aborted"
		if s.Committed {
			outcome = "committed"
		}
		fmt.Fprintf(w, "- shard %d: %.80q in transaction %s is %s\n", s.Shard, s.Keys, s.Transaction, outcome)
	}
	fmt.Fprintln(w, "\nWhat may be lost:")
	if lostSlots > 0 {
		fmt.Fprintf(w, "- Every key in %s, of which this host has no sound replica.\n", cmdline.Count(lostSlots, "slot"))
	}
	for _, failure := range r.Failures {
		fmt.Fprintf(w, "- A replica that cannot run: %s\n", cmdline.Printable(failure))
	}
	fmt.Fprint(w, `- Any write after a shard's LAST entry, even if it was acknowledged.
  Of a transaction across shards, that can be one shard's part alone.
- Unconfirmed entries take effect, even if their clients saw an error.
- Pins, drains and 'balance off' are forgotten.

`)
	return nil
}
