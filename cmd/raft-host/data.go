package main

import (
	"context"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
)

// aboutKey names the key in an error.
func aboutKey(key string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%.80q: %w", key, err)
}

func putCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "put KEY [VALUE]", Short: "Set a key; without VALUE, to standard input", Args: cobra.RangeArgs(1, 2)}
	var opts client.PutOptions
	flags := cmd.Flags()
	ifVersion := flags.Uint64("if-version", 0, "only if the key has version `N`")
	flags.BoolVar(&opts.IfAbsent, "if-absent", false, "only if the key does not exist")
	ttl := flags.Duration("ttl", 0, "let the key expire after this long, such as 90s")
	cmd.MarkFlagsMutuallyExclusive("if-version", "if-absent")
	asJSON := cmdline.JSONFlag(cmd)
	return withStore(cmd, func(ctx context.Context, s *client.Client, args []string) (err error) {
		if flags.Changed("if-version") {
			opts.ExpectVersion = ifVersion
		}
		if flags.Changed("ttl") {
			if opts.Expiry, err = expiryAfter(*ttl); err != nil {
				return err
			}
		}
		var value []byte
		if len(args) == 2 {
			value = []byte(args[1])
		} else if value, err = io.ReadAll(io.LimitReader(cmd.InOrStdin(), ops.MaxValueBytes+1)); err != nil {
			return err
		} else if len(value) > ops.MaxValueBytes {
			return aboutKey(args[0], ops.ErrValueTooLarge)
		}
		version, err := s.PutWith(ctx, []byte(args[0]), value, opts)
		if err == nil && *asJSON {
			return cmdline.JSONLines(cmd.OutOrStdout()).Encode(map[string]uint64{"version": version})
		}
		return aboutKey(args[0], err)
	})
}

func expiryAfter(ttl time.Duration) (ops.Expiry, error) {
	if ttl < time.Millisecond {
		return ops.Expiry{}, cmdline.Usagef("a time to live must be at least 1ms")
	}
	return ops.After(ttl), nil
}

func getCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "get KEY", Short: "Print a key's value", Args: cobra.ExactArgs(1)}
	stale := cmd.Flags().Bool("stale", false, "read one replica as it is; needs no quorum")
	asJSON := cmdline.JSONFlag(cmd)
	return withStore(cmd, func(ctx context.Context, s *client.Client, args []string) error {
		get := s.Get
		if *stale {
			get = s.GetStale
		}
		entry, err := get(ctx, []byte(args[0]))
		if err != nil {
			return aboutKey(args[0], err)
		}
		out := cmd.OutOrStdout()
		if *asJSON {
			return cmdline.JSONLines(out).Encode(newRecord(entry, true))
		}
		if cmdline.IsTerminal(out) {
			entry.Value = append(entry.Value, '\n')
		}
		_, err = out.Write(entry.Value)
		return err
	})
}

func incrCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "incr KEY [N]", Short: "Add N, or 1, to a counter and print it", Args: cobra.RangeArgs(1, 2)}
	return withStore(cmd, func(ctx context.Context, s *client.Client, args []string) (err error) {
		n := int64(1)
		if len(args) == 2 {
			if n, err = strconv.ParseInt(strings.TrimSpace(args[1]), 10, 64); err != nil {
				return cmdline.Usagef("%q is not a 64-bit integer", args[1])
			}
		}
		if n, err = s.Increment(ctx, []byte(args[0]), n); err == nil {
			_, err = fmt.Fprintln(cmd.OutOrStdout(), n)
		}
		return aboutKey(args[0], err)
	})
}

var negativeNumber = regexp.MustCompile(`^-[0-9][0-9.]*$`)

// protectNegatives lets "incr KEY -5" and "put KEY -5" through, which the flag
// parser would take for short flags, by moving the number behind a "--".
func protectNegatives(args []string) []string {
	i := slices.IndexFunc(args, negativeNumber.MatchString)
	if i < 2 || args[0] != "incr" && args[0] != "put" || slices.Contains(args, "--") || strings.HasPrefix(args[i-1], "-") {
		return args
	}
	// Only a last argument can be moved without changing their order.
	if i+1 < len(args) && !strings.HasPrefix(args[i+1], "--") {
		return args
	}
	return slices.Concat(args[:i], args[i+1:], []string{"--", args[i]})
}

func expireCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "expire KEY TTL|never", Short: "Set or remove a key's time to live, such as 90s", Args: cobra.ExactArgs(2)}
	return withStore(cmd, func(ctx context.Context, s *client.Client, args []string) error {
		var expiry ops.Expiry
		if args[1] != "never" {
			ttl, err := time.ParseDuration(args[1])
			if err != nil {
				return cmdline.UsageError{Err: err}
			}
			if expiry, err = expiryAfter(ttl); err != nil {
				return err
			}
		}
		found, err := s.Expire(ctx, []byte(args[0]), expiry)
		if err == nil && !found {
			err = ops.ErrNotFound
		}
		return aboutKey(args[0], err)
	})
}
