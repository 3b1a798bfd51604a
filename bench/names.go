package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/cluster"
)

// Each figure of the names benchmark is taken over so many calls or names.
const (
	namesPerBatch = 1000
	singleCreates = 100
	lookups       = 1_000_000
)

func namesCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	counts := sizes{1000, 10_000, 100_000}
	flags.Var(&counts, "names", "the `NUMBERS` of named shards to measure at, in rising order")
	idle := flags.Duration("idle", 15*time.Second, "how long the shards are left alone at the end, before their cost is measured for as long again")
	busy := flags.Duration("busy", time.Second, "how long each run of the busy shards measures")
	return func(ctx context.Context, e *env) (err error) {
		if counts[0] < busyGroups+singleCreates {
			return fmt.Errorf("--names must all be at least %d", busyGroups+singleCreates)
		}
		// The busy shards run alone both before and after, to cancel the machine's drift.
		before, err := busyNamesAlone(ctx, e, *busy)
		if err != nil {
			return err
		}
		heap := collectedHeap()
		n, err := foundNamed(ctx, e, e.dir)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, n.close()) }()
		rows := table{{"names", "created in batches, each", "its CPU", "created alone, p50", "its CPU", "found, of all", "of the first 1,000"}}
		var all []nameCosts
		for _, count := range counts {
			e.progress("%d names", count)
			c, err := n.growTo(ctx, count)
			if err != nil {
				return err
			}
			rows.add(fmt.Sprint(count), c.batched.String(), c.batchedCPU.String(), millis(c.alone), millis(c.aloneCPU), c.found.String(), c.foundHot.String())
			all = append(all, c)
		}
		first, last, card := all[0], all[len(all)-1], newScorecard()
		card.note("creating in batches, the last row against the first", times(last.batched.Seconds()/first.batched.Seconds()))
		card.note("creating one", times(last.alone.Seconds()/first.alone.Seconds()))
		card.note("finding one", times(last.found.Seconds()/first.found.Seconds()))
		card.note("finding one of the first 1,000", times(last.foundHot.Seconds()/first.foundHot.Seconds()))
		if err := n.watchIdle(ctx, *idle, heap, card); err != nil {
			return err
		}
		if err := e.profileMemory(); err != nil {
			return err
		}
		if err := n.restart(ctx, card); err != nil {
			return err
		}
		beside, err := n.busyRates(ctx, *busy)
		if err = errors.Join(err, n.close()); err != nil {
			return err
		}
		collectedHeap()
		after, err := busyNamesAlone(ctx, e, *busy)
		if err != nil {
			return err
		}
		scoreBusy(card, beside, before, after)
		return card.printAfter(e.out, rows)
	}
}

// namedShards is a cluster in this process, and the names that it has.
type namedShards struct {
	plan    plan
	hosts   []*cluster.Cluster
	tallies tallies
	names   []string
}

// nameCosts are for one name. The CPU is that of all the hosts.
type nameCosts struct{ batched, batchedCPU, alone, aloneCPU, found, foundHot time.Duration }

func foundNamed(ctx context.Context, e *env, dir string) (*namedShards, error) {
	p, err := newPlan(e, dir, hostCount)
	if err != nil {
		return nil, err
	}
	n := &namedShards{plan: p}
	return n, n.open(ctx)
}

// open starts all the hosts at once, and waits until they are ready.
func (n *namedShards) open(ctx context.Context) error {
	n.hosts, n.tallies = make([]*cluster.Cluster, hostCount), make(tallies, hostCount)
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	g, ctx := errgroup.WithContext(ctx)
	for i := range n.hosts {
		g.Go(func() error {
			config, err := n.plan.config(i, &n.tallies[i], nil)
			if err == nil {
				n.hosts[i], err = cluster.Open(cluster.Config{Host: config})
			}
			if err != nil {
				return err
			}
			return n.hosts[i].Ready(ctx)
		})
	}
	if err := g.Wait(); err != nil {
		return errors.Join(err, n.close())
	}
	return nil
}

func (n *namedShards) close() (err error) {
	for _, c := range n.hosts {
		if c != nil {
			err = errors.Join(err, c.Close())
		}
	}
	n.hosts, n.tallies = nil, nil
	return err
}

// create makes so many shards in one call, and returns how long that took.
func (n *namedShards) create(ctx context.Context, count int) (time.Duration, error) {
	for range count {
		n.names = append(n.names, fmt.Sprintf("tenant-%016x", rand.Uint64()))
	}
	began := time.Now()
	_, err := n.hosts[0].Names(counterKind).Create(ctx, n.names[len(n.names)-count:]...)
	return time.Since(began), err
}

// growTo creates shards until there are so many, the last of them one at a time.
func (n *namedShards) growTo(ctx context.Context, count int) (c nameCosts, _ error) {
	batched := max(count-len(n.names)-singleCreates, 1)
	cpu := cpuTime()
	for left := batched; left > 0; left -= namesPerBatch {
		took, err := n.create(ctx, min(left, namesPerBatch))
		if err != nil {
			return c, err
		}
		c.batched += took
	}
	c.batched, c.batchedCPU = c.batched/time.Duration(batched), (cpuTime()-cpu)/time.Duration(batched)

	// The new shards elect their leaders and fall asleep, which is no cost of the next ones.
	if err := pause(ctx, 2*time.Second); err != nil {
		return c, err
	}
	var alone []time.Duration
	cpu = cpuTime()
	for range singleCreates {
		took, err := n.create(ctx, 1)
		if err != nil {
			return c, err
		}
		alone = append(alone, took)
	}
	slices.Sort(alone)
	c.alone, c.aloneCPU = alone[len(alone)/2], (cpuTime()-cpu)/singleCreates

	var errAll, errHot error
	c.found, errAll = n.find(ctx, n.names)
	c.foundHot, errHot = n.find(ctx, n.names[:min(len(n.names), 1000)])
	return c, errors.Join(errAll, errHot)
}

// watchIdle measures what the shards cost while nobody uses them. The heap was so large without them.
func (n *namedShards) watchIdle(ctx context.Context, d time.Duration, heap int64, card *scorecard) error {
	replicas := int64(len(n.names) * hostCount)
	n.names = slices.Clone(n.names[:busyGroups]) // so that the heap holds only the hosts' copies
	began := time.Now()
	quietAt, err := awaitQuiet(ctx, d)
	if err != nil {
		return err
	}
	card.note("idle: quiet after", seconds(quietAt.Sub(began)))
	each := (collectedHeap() - heap) / replicas
	cpu, err := cpuTime(), pause(ctx, d)
	cores := float64(cpuTime()-cpu) / float64(d)
	card.check("idle: heap a replica, with its name", fmt.Sprint(each, " B"), "<= 512 B", each <= 512)
	card.check("idle: share of a core", percent(cores), "< 2%", cores < 0.02)
	return err
}

// find returns the time to look up one of some names, on another host than created them.
func (n *namedShards) find(ctx context.Context, among []string) (time.Duration, error) {
	names, began := n.hosts[1].Names(counterKind), time.Now()
	for range lookups {
		if _, err := names.Find(ctx, among[rand.N(len(among))]); err != nil {
			return 0, err
		}
	}
	return time.Since(began) / lookups, nil
}
