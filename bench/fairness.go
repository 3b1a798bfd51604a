package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"strings"
	"sync"
	"time"

	kvload "github.com/rafthost/raft-host/internal/daemon/load"
	"github.com/rafthost/raft-host/internal/testing/harness/netns"
)

// defaultShards is how many shards 'raft-host serve' founds.
const defaultShards = 16

func fairnessCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	d := flags.Duration("duration", 20*time.Second, "how long to measure each load")
	chosen := linksFlag(flags, "long", "lossy", "narrow", "shallow")
	mib := positiveFlag(flags, "mib", 4, "the `SIZE` of the large writes, in MiB")
	binary := flags.String("binary", "", binaryUsage)
	return func(ctx context.Context, e *env) error {
		if e.profiled {
			return errNoProfile
		}
		network, err := netns.New(hostCount)
		if err != nil {
			return err
		}
		defer network.Close()
		program, err := e.daemon(ctx, *binary)
		if err != nil {
			return err
		}
		rows, card := table{{"link", "transport", "small write, p50", "p99", "beside large writes, p50", "p99", "large write, p50"}}, newScorecard()
		for _, link := range *chosen {
			for _, kind := range []string{"quic", "tcp"} {
				e.progress("%s link, %s", link.name, kind)
				if err := e.fresh(func(dir string) error {
					c := &bridgedCluster{network: network, program: program, dir: dir, transport: kind}
					defer c.close()
					f, err := c.measureFairness(ctx, link.Link, *mib<<20, *d)
					if err != nil {
						return err
					}
					ms := func(v float64) string { return fmt.Sprintf("%.0f ms", v) }
					rows.add(link.name, kind, ms(f.quiet.P50Millis), ms(f.quiet.P99Millis), ms(f.beside.P50Millis), ms(f.beside.P99Millis), ms(f.large.P50Millis))
					card.atMost(fmt.Sprintf("%s, %s link: a small write's p99 against its quiet p99", kind, link.name), f.beside.P99Millis/f.quiet.P99Millis, 3)
					return nil
				}); err != nil {
					return err
				}
			}
		}
		return card.printAfter(e.out, rows)
	}
}

type fairnessFigures struct{ quiet, beside, large kvload.Report }

// measureFairness times small writes to one shard, alone and then beside large writes
// to another. One host leads both, so that they use the same links.
func (c *bridgedCluster) measureFairness(ctx context.Context, link netns.Link, largeBytes int, d time.Duration) (f fairnessFigures, _ error) {
	if err := c.found(ctx); err != nil {
		return f, err
	}
	for id := 1; id <= defaultShards; id++ {
		if _, err := c.command(ctx, "shard", "lead", fmt.Sprint(id), "--to", "host0"); err != nil {
			return f, err
		}
	}
	if err := c.network.SetLink(link); err != nil {
		return f, err
	}
	// The two tags lie in different shards.
	write := func(tag string, bytes int, d time.Duration, r *kvload.Report) error {
		out, err := c.command(ctx, "bench", "--json", "--clients", "1", "--keys", "1", "--prefix", tag,
			"--value-size", fmt.Sprint(bytes), "--duration", d.String(), "--timeout", "1m")
		if err != nil {
			return err
		}
		return json.Unmarshal([]byte(out), r)
	}
	// The first writes after the link has changed are slow, and would flatter the ratio.
	for _, d := range []time.Duration{2 * time.Second, d} {
		if err := write("{a}", 256, d, &f.quiet); err != nil {
			return f, err
		}
	}
	var large sync.WaitGroup
	var largeErr error
	large.Go(func() { largeErr = write("{big}", largeBytes, d, &f.large) })
	err := write("{a}", 256, d, &f.beside)
	large.Wait()
	return f, errors.Join(err, largeErr)
}

// command runs raft-host on the hub, against the first host, and returns what it prints.
func (c *bridgedCluster) command(ctx context.Context, args ...string) (string, error) {
	client := prepare(ctx, c.program, append(args, "--endpoints", c.network.Machines[0].IP+":7400")...)
	var stdout, stderr strings.Builder
	client.Stdout, client.Stderr = &stdout, &stderr
	if err := c.network.Hub.Do(client.Run); err != nil {
		return "", fmt.Errorf("raft-host %s: %w: %s", args[0], err, &stderr)
	}
	return stdout.String(), nil
}
