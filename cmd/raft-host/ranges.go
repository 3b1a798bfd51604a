package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
)

// boundsFlags adds --from and --end, and returns what makes a range of them and a prefix.
func boundsFlags(cmd *cobra.Command) func(prefix string) (ops.Range, error) {
	from := cmd.Flags().String("from", "", "leave out the keys before `KEY`")
	end := cmd.Flags().String("end", "", "leave out `KEY` and the keys after it")
	cmdline.NotFromEnvironment(cmd, "from", "end")
	return func(prefix string) (ops.Range, error) {
		if *end != "" && *from > *end {
			return ops.Range{}, cmdline.Usagef("--from %.80q is after --end %.80q; it is the lower bound in either order", *from, *end)
		}
		return ops.Range{Prefix: []byte(prefix), From: []byte(*from), End: []byte(*end)}, nil
	}
}

func scanCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "scan [PREFIX]",
		Short: "List keys in order, one a line",
		Long: `List keys in order, one a line.

A key or value that is not plain text on one line is printed in quotes, with Go's
escapes. With --json, each line is a JSON object.`,
		Args: cobra.MaximumNArgs(1),
	}
	values := cmd.Flags().Bool("values", false, "print each value too, after a tab")
	limit := cmd.Flags().Uint("limit", 0, "stop after `N` keys; 0 is no limit")
	stale := cmd.Flags().Bool("stale", false, "read replicas as they are; needs no quorum")
	reverse := cmd.Flags().Bool("reverse", false, "list from the last key to the first")
	bounds := boundsFlags(cmd)
	asJSON := cmdline.JSONFlag(cmd)
	return withStore(cmd, func(ctx context.Context, s *client.Client, args []string) error {
		keys, err := bounds(strings.Join(args, ""))
		if err != nil {
			return err
		}
		scan := keys.Scan()
		scan.KeysOnly, scan.Bare = !*values, !*values && !*asJSON
		scan.Reverse, scan.Stale, scan.Limit = *reverse, *stale, ops.MaxPageEntries
		if *limit != 0 {
			scan.Limit = int(min(*limit, ops.MaxPageEntries))
		}
		out := bufio.NewWriter(cmd.OutOrStdout())
		lines, printed := cmdline.JSONLines(out), uint(0)
		for entry, err := range s.Entries(ctx, scan) {
			switch {
			case err != nil:
			case *asJSON:
				err = lines.Encode(newRecord(entry, *values))
			case *values:
				_, err = fmt.Fprintf(out, "%s\t%s\n", cmdline.Printable(string(entry.Key)), cmdline.Printable(string(entry.Value)))
			default:
				_, err = fmt.Fprintln(out, cmdline.Printable(string(entry.Key)))
			}
			if printed++; err != nil || printed == *limit {
				return errors.Join(err, out.Flush())
			}
		}
		return out.Flush()
	})
}

func countCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "count [PREFIX]", Short: "Print the number of keys", Args: cobra.MaximumNArgs(1)}
	bounds := boundsFlags(cmd)
	asJSON := cmdline.JSONFlag(cmd)
	return withStore(cmd, func(ctx context.Context, s *client.Client, args []string) error {
		keys, err := bounds(strings.Join(args, ""))
		if err != nil {
			return err
		}
		n, err := s.Count(ctx, keys)
		if err != nil {
			return err
		} else if *asJSON {
			return cmdline.JSONLines(cmd.OutOrStdout()).Encode(map[string]int64{"keys": n})
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), n)
		return err
	})
}

func delCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "del KEY",
		Short: "Delete a key, or a range of keys",
		Long: `Delete a key, and fail if it does not exist.

With --prefix, --from, --end or --all in place of KEY, delete every such key and print
how many there were. They go one by one, and after a failure it is safe to run again.`,
	}
	prefix := cmd.Flags().String("prefix", "", "delete the keys that start with this")
	bounds := boundsFlags(cmd)
	all := cmd.Flags().Bool("all", false, "delete every key")
	cmdline.NotFromEnvironment(cmd, "prefix", "all")
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		ranged := false
		for _, name := range []string{"prefix", "from", "end"} {
			// An empty one, as from an unset variable, would widen the range.
			if f := cmd.Flag(name); f.Changed && f.Value.String() == "" {
				return cmdline.Usagef("--%s is empty; to delete every key, use --all", name)
			}
			ranged = ranged || cmd.Flag(name).Changed
		}
		if ranged && *all || (ranged || *all) && len(args) > 0 {
			return cmdline.Usagef("give only one of a key, a range and --all")
		} else if ranged || *all {
			return nil
		}
		return cobra.ExactArgs(1)(cmd, args)
	}
	return withStore(cmd, func(ctx context.Context, s *client.Client, args []string) error {
		if len(args) == 1 {
			found, err := s.Delete(ctx, []byte(args[0]))
			if err == nil && !found {
				err = ops.ErrNotFound
			}
			return aboutKey(args[0], err)
		}
		keys, err := bounds(*prefix)
		if err != nil {
			return err
		}
		n, err := s.DeleteRange(ctx, keys)
		if err != nil {
			return fmt.Errorf("after deleting %s: %w", cmdline.Count(int(n), "key"), err)
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), n)
		return err
	})
}
