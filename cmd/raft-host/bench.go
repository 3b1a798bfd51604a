package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/daemon/load"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
)

func benchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Generate load, and report throughput and latency",
		Long: `Generate load, and report throughput and latency.

It writes keys under --prefix, over any that are there, and leaves them.`,
		Args: cobra.NoArgs,
	}
	var cfg load.Config
	flags := cmd.Flags()
	flags.IntVar(&cfg.Clients, "clients", 64, "requests in flight")
	flags.DurationVar(&cfg.Duration, "duration", 5*time.Second, "how long to measure")
	flags.IntVar(&cfg.Keys, "keys", 10_000, "number of keys, chosen at random")
	flags.IntVar(&cfg.ValueBytes, "value-size", 256, "bytes in a value")
	flags.IntVar(&cfg.ReadPercent, "reads", 0, "`PERCENT` of requests that are linearizable gets; the keys are then written first")
	flags.StringVar(&cfg.Prefix, "prefix", "bench/", "what the keys start with")
	asJSON := cmdline.JSONFlag(cmd)
	return withStore(cmd, func(ctx context.Context, s *client.Client, _ []string) error {
		switch {
		case cfg.Clients < 1 || cfg.Clients > 1<<16:
			return cmdline.Usagef("--clients must be from 1 to %d", 1<<16)
		case cfg.Keys < 1 || cfg.Duration <= 0:
			return cmdline.Usagef("--keys and --duration must be positive")
		case cfg.ValueBytes < 0 || cfg.ValueBytes > ops.MaxValueBytes:
			return cmdline.Usagef("--value-size must be from 0 to %d", ops.MaxValueBytes)
		case cfg.ReadPercent < 0 || cfg.ReadPercent > 100:
			return cmdline.Usagef("--reads must be from 0 to 100")
		}
		r, err := load.Run(ctx, s, cfg)
		if err != nil {
			return err
		}
		if *asJSON {
			err = cmdline.PrintJSON(cmd, r)
		} else {
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "%.0f requests a second: %d puts and %d gets in %.1f s\nlatency: p50 %.2f ms, p99 %.2f ms, max %.2f ms\n",
				r.PerSecond, r.Puts, r.Gets, r.Seconds, r.P50Millis, r.P99Millis, r.MaxMillis)
		}
		if r.Errors > 0 {
			return fmt.Errorf("%s failed, the first with: %w", cmdline.Count(r.Errors, "request"), r.FirstError)
		}
		return err
	})
}
