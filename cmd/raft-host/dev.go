package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/internal/daemon"
	"github.com/rafthost/raft-host/transport/identity"
)

const (
	devNames = "abcdefghijklmnopqrstuvwxyz"
	// These are how far a host's other ports are above its API port.
	devRedisOffset, devPeerOffset = 100, 200
)

func devCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "dev",
		Short: "Run a whole cluster on loopback, in one process",
		Long: `Run a whole cluster on loopback, in one process, over real sockets and disk.

The hosts are a, b, c and so on. Host i, from 0, has its API on PORT+i, Redis on
PORT+100+i and its peer address on PORT+200+i.`,
		Args: cobra.NoArgs,
	}
	f := addDaemonFlags(cmd, slog.LevelWarn)
	hosts := cmd.Flags().Int("hosts", 3, "number of hosts")
	dir := cmd.Flags().String("dir", "", "keep the data in `DIR`; by default it is deleted at the end")
	port := cmd.Flags().Int("port", 7400, "the first host's API `PORT`")
	redis := cmd.Flags().Bool("redis", true, "serve Redis clients")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		base, err := f.config(cmd)
		switch {
		case err != nil:
			return err
		case *hosts < 1 || *hosts > len(devNames):
			return cmdline.Usagef("--hosts must be from 1 to %d", len(devNames))
		case *port < 1 || *port > 65536-devPeerOffset-*hosts:
			return cmdline.Usagef("--port must be from 1 to %d", 65536-devPeerOffset-*hosts)
		}
		if *dir == "" {
			if *dir, err = os.MkdirTemp("", "raft-host-dev-"); err != nil {
				return err
			}
			defer func() { err = errors.Join(err, os.RemoveAll(*dir)) }()
		}
		limitMemory(&base, *hosts)
		configs, err := devConfigs(base, *dir, *hosts, *port)
		if err != nil {
			return err
		}
		if *redis {
			for i := range configs {
				configs[i].Redis = fmt.Sprint("127.0.0.1:", *port+devRedisOffset+i)
			}
		}
		ctx, stop := context.WithCancel(cmd.Context())
		defer stop()
		process := processOf(cmd)
		defer process.onHangup(func() {
			if !process.onTerminal {
				base.Host.Logger.Warn("ignoring SIGHUP: dev has no files to reload")
				return
			}
			// The cluster must not outlive its terminal, holding the ports and the data.
			base.Host.Logger.Warn("stopping on SIGHUP")
			stop()
		})()
		return runDev(ctx, cmd.OutOrStdout(), configs)
	}
	return cmd
}

// devConfigs makes every host a founder of a new cluster. Hosts beyond those
// that dir already has join them.
func devConfigs(base daemon.Config, dir string, hosts, port int) ([]daemon.Config, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	exists := func(name string) bool {
		_, err := os.Stat(filepath.Join(dir, name))
		return err == nil
	}
	stored := 0
	for stored < len(devNames) && exists(devNames[stored:][:1]) {
		stored++
	}
	if hosts < stored {
		return nil, fmt.Errorf("%s holds %d hosts: give --hosts %d", dir, stored, stored)
	}
	keyFile := filepath.Join(dir, "cluster.key")
	err := identity.CreateKeyFile(keyFile)
	if err == nil || errors.Is(err, os.ErrExist) {
		base.Identity, err = identity.FromKeyFile(keyFile)
	}
	if err != nil {
		return nil, err
	}
	founders := map[string]string{}
	configs := slices.Repeat([]daemon.Config{base}, hosts)
	for i := range configs {
		cfg, name := &configs[i], devNames[i:][:1]
		cfg.Host.Name, cfg.Host.Dir = name, filepath.Join(dir, name)
		cfg.API, cfg.Listen = fmt.Sprint("127.0.0.1:", port+i), fmt.Sprint("127.0.0.1:", port+devPeerOffset+i)
		if stored == 0 || i < stored {
			founders[name], cfg.Host.Founders = cfg.Listen, founders
		} else {
			cfg.Host.Join = []string{configs[0].Listen}
		}
	}
	return configs, nil
}

func runDev(ctx context.Context, out io.Writer, configs []daemon.Config) (err error) {
	servers := make([]*daemon.Server, len(configs))
	defer func() {
		var closing errgroup.Group
		for _, s := range servers {
			if s != nil {
				closing.Go(s.Close)
			}
		}
		err = errors.Join(err, closing.Wait())
	}()
	var starting errgroup.Group
	for i, cfg := range configs {
		starting.Go(func() (err error) {
			if servers[i], err = daemon.Start(cfg); err != nil {
				return fmt.Errorf("host %s: %w", cfg.Host.Name, err)
			}
			return nil
		})
	}
	if err := starting.Wait(); err != nil {
		return err
	}
	running, ctx := errgroup.WithContext(ctx)
	for _, s := range servers {
		running.Go(func() error { return s.Wait(ctx) })
	}
	running.Go(func() error {
		shards, err := awaitLeaders(ctx, servers)
		if err == nil {
			return printWelcome(out, configs, shards)
		} else if ctx.Err() != nil {
			return nil
		}
		return err
	})
	return running.Wait()
}

func awaitLeaders(ctx context.Context, servers []*daemon.Server) (shards int, err error) {
	for _, s := range servers {
		if err := s.Ready(ctx); err != nil {
			return 0, err
		}
	}
	for attempt := 2; ; attempt++ {
		list, err := servers[0].Cluster().Shards(ctx)
		if err == nil && !slices.ContainsFunc(list, func(s cluster.ShardStatus) bool { return !s.HasQuorum() }) {
			return len(list), nil
		}
		if err := remote.Pause(ctx, attempt); err != nil {
			return 0, err
		}
	}
}

func printWelcome(out io.Writer, configs []daemon.Config, shards int) error {
	var endpoints, hosts []string
	for _, cfg := range configs {
		endpoints, hosts = append(endpoints, cfg.API), append(hosts, cfg.Host.Name)
	}
	// The move must differ from where shard 1 starts, on the first hosts.
	target := hosts[max(len(hosts)-3, min(1, len(hosts)-1)):]
	try := []string{"raft-host put greeting hello", "raft-host get greeting", "raft-host shard list", "raft-host shard move 1 --to " + strings.Join(target, ","), "raft-host status"}
	if _, port, ok := strings.Cut(configs[0].Redis, ":"); ok {
		try = append(try, "redis-cli -c -p "+port+" get greeting")
	}
	if endpoints[0] != remote.DefaultEndpoint {
		try = slices.Insert(try, 0, "export "+cmdline.EnvName("endpoints")+"="+strings.Join(endpoints, ","))
	}
	_, err := fmt.Fprintf(out, "ready: %s and %s over %s, API at %s\n\nTry, in another terminal:\n  %s\n",
		cmdline.Count(len(hosts), "host"), cmdline.Count(shards, "shard"), configs[0].Transport, strings.Join(endpoints, ","), strings.Join(try, "\n  "))
	return err
}
