package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rafthost/raft-host/host"
)

// busyRuns is how many runs of each busy load the names benchmark takes the median of.
const busyRuns = 3

// restart stops all the hosts, starts them again, and times the first read by name.
func (n *namedShards) restart(ctx context.Context, card *scorecard) error {
	if err := n.close(); err != nil {
		return err
	}
	collectedHeap()
	began := time.Now()
	if err := n.open(ctx); err != nil {
		return err
	}
	err := n.hosts[0].Names(counterKind).Do(ctx, n.names[0], func(ctx context.Context, s host.Shard) error {
		_, err := s.Read(ctx, nil)
		return err
	})
	if err != nil {
		return err
	}
	card.within("restart, and one serves a linearizable read", time.Since(began), 5*time.Second)
	quietAt, err := awaitQuiet(ctx, 0)
	card.note("restart: quiet after", seconds(quietAt.Sub(began)))
	return err
}

// busyRates returns the throughput of each of busyLoads on the first names, which one call created.
func (n *namedShards) busyRates(ctx context.Context, d time.Duration) ([]float64, error) {
	c := &ours{tallies: n.tallies, ctx: ctx}
	for _, h := range n.hosts {
		c.hosts = append(c.hosts, h.Host())
	}
	for group, name := range n.names[:busyGroups] {
		id, err := n.hosts[0].Names(counterKind).Find(ctx, name)
		if err != nil {
			return nil, err
		}
		if group == 0 {
			c.base = id - 1
		}
		if id != c.shardOf(group) {
			return nil, fmt.Errorf("the busy shards need consecutive IDs, but name %d has ID %d", group, id)
		}
	}
	c.spread(busyGroups)
	writes, err := writeAll(ctx, c, busyGroups)
	if err != nil {
		return nil, err
	}
	// The cluster spreads the leaders of all its shards, and not those of these few.
	for group := range c.leaders {
		s, err := c.hosts[0].Shard(c.shardOf(group)).Status(ctx)
		if err != nil {
			return nil, err
		}
		c.leaders[group] = c.hosts[max(0, slices.IndexFunc(c.hosts, func(h *host.Host) bool { return h.ID() == s.Leader }))]
	}
	rates, err := sampleBusy(ctx, c, d, busyRuns, &writes)
	if err != nil {
		return nil, err
	}
	return rates, verify(ctx, c, writes)
}

// busyNamesAlone is busyRates on a cluster that has no other names.
func busyNamesAlone(ctx context.Context, e *env, d time.Duration) (rates []float64, err error) {
	err = e.fresh(func(dir string) error {
		n, err := foundNamed(ctx, e, dir)
		if err != nil {
			return err
		}
		if _, err = n.create(ctx, busyGroups); err == nil {
			rates, err = n.busyRates(ctx, d)
		}
		return errors.Join(err, n.close())
	})
	return rates, err
}
