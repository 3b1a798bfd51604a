package main

import (
	"errors"
	"log/slog"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/daemon"
	"github.com/rafthost/raft-host/kv/ops"
)

// daemonFlags are the flags that serve and dev share.
type daemonFlags struct {
	cfg                  daemon.Config
	logLevel             slog.LevelVar
	logJSON              bool
	logMiB, snapshotRate int64
	splitMiB, cacheMiB   int64
	watchHistoryMiB      int64
	catchUpMiB           int64
	minFreeMiB           int64
	memoryMiB            int64
}

func addDaemonFlags(cmd *cobra.Command, logLevel slog.Level) *daemonFlags {
	f := new(daemonFlags)
	f.logLevel.Set(logLevel)
	cmd.Annotations = map[string]string{runsHosts: ""}
	flags := cmd.Flags()
	flags.StringVar(&f.cfg.Transport, "transport", "quic", "how hosts talk to each other: quic or tcp")
	flags.IntVar(&f.cfg.Shards, "shards", 16, "number of shards in a new cluster")
	flags.Int64Var(&f.splitMiB, "split-mib", 1024, "MiB on disk past which a shard is split; -1 is never")
	flags.IntVar(&f.cfg.Replicas, "replicas", 3, "voters of each shard in a new cluster")
	flags.DurationVar(&f.cfg.Host.ElectionTimeout, "election-timeout", time.Second, "how long a silent leader is waited for")
	flags.DurationVar(&f.cfg.Host.SlowRequest, "slow-request", 25*time.Millisecond, "latency from which a request is kept for 'why'; -1s keeps no records")
	flags.Int64Var(&f.logMiB, "raft-log-mib", 256, "MiB of Raft log on disk before it is collected")
	flags.Int64Var(&f.catchUpMiB, "catch-up-mib", 1024, "MiB more of Raft log on disk for replicas that lag; -1 is none")
	flags.Int64Var(&f.watchHistoryMiB, "watch-history-mib", 64, "MiB of its latest changes that a watched shard keeps for cursors")
	flags.Int64Var(&f.memoryMiB, "memory-mib", 0, "MiB of memory for the process; 0 is its container's limit, or else 2048 for each host")
	flags.Int64Var(&f.cacheMiB, "cache-mib", 0, "MiB of memory for the store's block cache; by default a 32nd of a host's memory")
	flags.Int64Var(&f.snapshotRate, "snapshot-rate-mib", 48, "MiB a second for snapshots, each way; -1 is no limit")
	flags.DurationVar(&f.cfg.ReplaceAfter, "replace-after", 5*time.Minute, "how long a host may be down before its replicas are made anew on others; -1s is never")
	flags.IntVar(&f.cfg.MaxMoves, "max-moves", 8, "how many shards balancing moves at once")
	flags.Int64Var(&f.minFreeMiB, "min-free-mib", 0, "MiB of free disk below which growth is refused; 0 is a tenth of the disk up to 1024, and -1 no limit")
	flags.Uint32Var(&f.cfg.Host.MaxLevel, "max-level", level.Max, "highest `LEVEL` to support; 1 lets the first release join a new cluster")
	flags.BoolVar(&f.cfg.RedisRedirect, "redis-redirect", false, "answer MOVED to Redis clients, in place of forwarding to a key's leader")
	flags.TextVar(&f.logLevel, "log-level", &f.logLevel, "least `LEVEL` to log: debug, info, warn or error")
	flags.BoolVar(&f.logJSON, "log-json", false, "log JSON, not text")
	return f
}

func (f *daemonFlags) config(cmd *cobra.Command) (daemon.Config, error) {
	const maxMiB = 1 << 30
	cfg := f.cfg
	cfg.Transport = strings.ToLower(cfg.Transport)
	switch {
	case cfg.Transport != "quic" && cfg.Transport != "tcp":
		return cfg, cmdline.Usagef("--transport must be quic or tcp, not %q", f.cfg.Transport)
	case cfg.Shards < 1 || cfg.Shards > ops.Slots:
		return cfg, cmdline.Usagef("--shards must be from 1 to %d", ops.Slots)
	case cfg.Replicas < 1:
		return cfg, cmdline.Usagef("--replicas must be at least 1")
	case cfg.Host.ElectionTimeout <= 0:
		return cfg, cmdline.Usagef("--election-timeout must be positive")
	case f.logMiB < 1 || f.logMiB > maxMiB:
		return cfg, cmdline.Usagef("--raft-log-mib must be from 1 to %d", maxMiB)
	case f.catchUpMiB < -1 || f.catchUpMiB == 0 || f.catchUpMiB > maxMiB:
		return cfg, cmdline.Usagef("--catch-up-mib must be from 1 to %d, or -1", maxMiB)
	case f.watchHistoryMiB < 1 || f.watchHistoryMiB > maxMiB:
		return cfg, cmdline.Usagef("--watch-history-mib must be from 1 to %d", maxMiB)
	case f.splitMiB < -1 || f.splitMiB == 0 || f.splitMiB > maxMiB:
		return cfg, cmdline.Usagef("--split-mib must be from 1 to %d, or -1", maxMiB)
	case cfg.ReplaceAfter == 0:
		return cfg, cmdline.Usagef("--replace-after must be positive, or -1s for never")
	case cfg.Host.MaxLevel < level.First || cfg.Host.MaxLevel > level.Max:
		return cfg, cmdline.Usagef("--max-level must be from %d to %d", level.First, level.Max)
	case cfg.MaxMoves < 1:
		return cfg, cmdline.Usagef("--max-moves must be at least 1")
	case f.minFreeMiB < -1 || f.minFreeMiB > maxMiB:
		return cfg, cmdline.Usagef("--min-free-mib must be from -1 to %d", maxMiB)
	case f.snapshotRate < -1 || f.snapshotRate == 0 || f.snapshotRate > maxMiB:
		return cfg, cmdline.Usagef("--snapshot-rate-mib must be from 1 to %d, or -1", maxMiB)
	case f.memoryMiB != 0 && (f.memoryMiB < daemon.MinMemoryBytes>>20 || f.memoryMiB > maxMiB):
		return cfg, cmdline.Usagef("--memory-mib must be from %d to %d, or 0", daemon.MinMemoryBytes>>20, maxMiB)
	case f.memoryMiB != 0 && f.cacheMiB > f.memoryMiB/2:
		return cfg, cmdline.Usagef("--cache-mib must be at most half of --memory-mib")
	case f.cacheMiB < 0 || f.cacheMiB == 0 && cmd.Flags().Changed("cache-mib") || f.cacheMiB > maxMiB:
		return cfg, cmdline.Usagef("--cache-mib must be from 1 to %d", maxMiB)
	}
	cfg.SplitBytes, cfg.CacheBytes, cfg.MemoryBytes = f.splitMiB<<20, f.cacheMiB<<20, f.memoryMiB<<20
	cfg.Host.LogBytes, cfg.Host.SnapshotBytesPerSecond = f.logMiB<<20, f.snapshotRate<<20
	cfg.MinFreeBytes, cfg.Host.CatchUpBytes = f.minFreeMiB<<20, f.catchUpMiB<<20
	cfg.Host.FeedBytes = f.watchHistoryMiB << 20
	cfg.Host.Logger = processOf(cmd).logger(&f.logLevel, f.logJSON)
	return cfg, nil
}

func serveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve --name NAME --dir DIR --key-file FILE",
		Short: "Run one host",
		Long: `Run one host.

On an empty DIR, --bootstrap founds a cluster with other hosts and --join enters
one; with neither, the host founds a cluster alone. SIGTERM hands its
leaderships over and stops it. SIGHUP reloads its credentials and log level.`,
		Args: cobra.NoArgs,
	}
	f := addDaemonFlags(cmd, slog.LevelInfo)
	flags, cfg := cmd.Flags(), &f.cfg
	flags.String("config", "", "TOML `FILE` whose keys are these flags' names")
	common := cmdline.AddHostFlags(cmd, &cfg.Host)
	flags.StringVar(&cfg.Redis, "redis", "", "`ADDR` for Redis clients; by default there is none")
	flags.StringVar(&cfg.RedisAdvertise, "redis-advertise", "", "`ADDR` that Redis clients dial, if not --redis")
	removedStatus := flags.Uint8("removed-exit-status", cmdline.ExitFailed, "exit `STATUS` of a host that was removed from its cluster, which no restart can help")

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if cfg.Redis == "" && (cfg.RedisRedirect || cfg.RedisAdvertise != "") {
			return cmdline.Usagef("--redis-redirect and --redis-advertise need --redis")
		}
		if err := common.Check(cfg.Redis, cfg.RedisAdvertise); err != nil {
			return err
		}
		cfg.Zone, cfg.Listen = common.Zone, common.Listen
		cfg.API, cfg.APIAdvertise, cfg.Access = common.API, common.APIAdvertise, common.Access
		cfg, err := f.config(cmd)
		if err != nil {
			return err
		}
		if cfg.Identity, err = cmdline.LoadIdentity(cmd); err != nil {
			return err
		}
		if err = serve(cmd, f, cfg); errors.Is(err, daemon.ErrRemoved) {
			return cmdline.StatusError{Err: err, Status: int(*removedStatus)}
		}
		return err
	}
	return cmd
}

func serve(cmd *cobra.Command, f *daemonFlags, cfg daemon.Config) error {
	limitMemory(&cfg, 1)
	defer spaceCollections()()
	s, err := daemon.Start(cfg)
	if err != nil {
		return err
	}
	defer processOf(cmd).onHangup(func() { reload(cmd, f, s, cfg.Host.Logger) })()
	if err = s.Wait(cmd.Context()); err == nil {
		cfg.Host.Logger.Info("stopping")
		s.Resign()
	}
	return errors.Join(err, s.Close())
}
