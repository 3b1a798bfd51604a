package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/transport"
)

// idleFigures describes three hosts with some number of groups.
type idleFigures struct {
	groups int
	// create and restart last until every group has taken a write.
	create, restart time.Duration
	// quiet is from the last of the first writes until the hosts have nothing left to do.
	quiet time.Duration
	// firstServed is from the start of the restart until the first write has succeeded.
	firstServed time.Duration
	// cores is the share of one core. collector is what the garbage collection
	// that Go forces every two minutes adds to it, on average.
	cores, collector float64
	heap             int64
	goroutines       int
	bytesPerSecond   float64

	first, warm time.Duration
	// busy has the throughput of each of busyLoads.
	busy []float64
}

const busyGroups = 48

var busyLoads = []load{blocking(busyGroups, 256), pipelined(busyGroups, 16)}

type idleBench struct {
	*env
	sleep, window, busy time.Duration
	runs                int
}

func idleCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	groups := sizes{100, 100000, 1000000}
	flags.Var(&groups, "groups", "the `NUMBERS` of groups; targets apply to the largest")
	sleep := flags.Duration("sleep", 7*time.Second, "how long the groups sleep before anything is measured")
	window := flags.Duration("duration", 4*time.Second, "how long to watch the idle hosts")
	busy := flags.Duration("busy", time.Second, "how long each run of the busy groups measures")
	runs := positiveFlag(flags, "runs", 3, "take the median of `N` runs of the busy groups")
	return func(ctx context.Context, e *env) error {
		if groups[0] < busyGroups {
			return fmt.Errorf("--groups must all be at least %d", busyGroups)
		}
		b := idleBench{e, *sleep, *window, *busy, *runs}
		var all []idleFigures
		var alone [][]float64
		for i, n := range groups {
			largest := i == len(groups)-1
			// The busy groups run alone both before and after, to cancel the machine's drift.
			if largest {
				rates, err := b.busyAlone(ctx)
				if err != nil {
					return err
				}
				alone = append(alone, rates)
			}
			f := idleFigures{groups: n}
			if err := e.fresh(func(dir string) error { return b.measure(ctx, dir, &f, largest) }); err != nil {
				return fmt.Errorf("%d groups: %w", n, err)
			}
			all = append(all, f)
		}
		rates, err := b.busyAlone(ctx)
		if err != nil {
			return err
		}
		return printIdle(e, all, append(alone, rates))
	}
}

func (b idleBench) measure(ctx context.Context, dir string, f *idleFigures, largest bool) (err error) {
	p, err := newPlan(b.env, dir, hostCount)
	if err != nil {
		return err
	}
	var sent atomic.Int64
	countBytes := func(conn transport.Conn, p []byte) (int, error) {
		sent.Add(int64(len(p)))
		return conn.Write(p)
	}
	var writes outcomes
	// session opens the hosts, has every group take a write, and runs the rest before it closes them.
	session := func(create bool, elapsed *time.Duration, rest func(*ours) error) (err error) {
		began := time.Now()
		c, err := openOurs(ctx, p, hostCount, countBytes)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, c.close()) }()
		if c.spread(f.groups); create {
			if err := c.create(ctx, f.groups); err != nil {
				return err
			}
		} else {
			if _, err := c.hosts[0].Shard(c.shardOf(f.groups-1)).Write(ctx, payload(16)); err != nil {
				return err
			}
			f.firstServed = time.Since(began)
			b.progress("%d groups: the first write came %s after the restart", f.groups, seconds(f.firstServed))
			writes.succeeded++
		}
		o, err := writeAll(ctx, c, f.groups)
		if err != nil {
			return err
		}
		*elapsed = time.Since(began)
		b.progress("%d groups: all took a write %s after the hosts started", f.groups, seconds(*elapsed))
		writes.add(o)
		if err := rest(c); err != nil {
			return err
		}
		return verify(ctx, c, writes)
	}

	noise()
	heap, goroutines := collectedHeap(), runtime.NumGoroutine()
	err = session(true, &f.create, func(c *ours) error {
		began := time.Now()
		if err := b.settle(ctx, c); err != nil {
			return err
		}
		var lasting time.Duration
		if f.groups >= largeLogGroups {
			lasting = lastCollection
		}
		quietAt, err := awaitQuiet(ctx, lasting)
		if err != nil {
			return err
		}
		f.quiet = quietAt.Sub(began)
		b.progress("%d groups: quiet after %s", f.groups, seconds(f.quiet))
		if err := errors.Join(b.watch(ctx, f, &sent), b.profileMemory()); err != nil {
			return err
		}
		f.heap -= heap
		f.goroutines -= goroutines
		b.progress("%d groups: idle at %s of a core and %s for collections, with %d B a replica", f.groups, percent(f.cores), percent(f.collector), f.replicaBytes())
		return wake(c, f, &writes)
	})
	if err != nil {
		return err
	}
	collectedHeap()
	// The busy runs come last, so that the restart does not replay them.
	return session(false, &f.restart, func(c *ours) (err error) {
		if largest {
			f.busy, err = b.busyRates(ctx, c, &writes)
		}
		return err
	})
}

// settle waits until the groups have their last leaders, and have slept for a while on quiet hosts.
func (b idleBench) settle(ctx context.Context, c *ours) error {
	if err := c.findLeaders(ctx); err != nil {
		return err
	}
	b.progress("%d groups: the leaders are spread", len(c.leaders))
	if err := c.awaitSleep(ctx); err != nil || len(c.leaders) <= busyGroups {
		return err
	}
	_, err := awaitQuiet(ctx, b.sleep)
	return err
}

// watch measures hosts whose groups have gone to sleep.
func (b idleBench) watch(ctx context.Context, f *idleFigures, sent *atomic.Int64) error {
	f.heap = collectedHeap()
	cpu := cpuTime()
	runtime.GC()
	f.collector = float64(cpuTime()-cpu) / float64(2*time.Minute)

	began, cpu, bytes := time.Now(), cpuTime(), sent.Load()
	err := pause(ctx, b.window)
	elapsed := time.Since(began)
	f.cores = float64(cpuTime()-cpu) / float64(elapsed)
	f.bytesPerSecond = float64(sent.Load()-bytes) / elapsed.Seconds()
	f.goroutines = runtime.NumGoroutine()
	return err
}

// wake times two writes in a row to each of some sleeping groups.
func wake(c *ours, f *idleFigures, writes *outcomes) error {
	client := c.client(1, false)
	var pairs [][2]time.Duration
	for _, group := range rand.Perm(f.groups)[:min(f.groups, 300)] {
		var pair [2]time.Duration
		for i := range pair {
			began := time.Now()
			if err := errors.Join(client.submit(0, group, payload(16)), client.wait(0)); err != nil {
				return err
			}
			pair[i] = time.Since(began)
			writes.succeeded++
		}
		pairs = append(pairs, pair)
	}
	f.first = medianOf(pairs, func(p [2]time.Duration) time.Duration { return p[0] })
	f.warm = medianOf(pairs, func(p [2]time.Duration) time.Duration { return p[1] })
	return nil
}

func (b idleBench) busyRates(ctx context.Context, c *ours, writes *outcomes) ([]float64, error) {
	if err := b.settle(ctx, c); err != nil {
		return nil, err
	}
	rates, err := sampleBusy(ctx, c, b.busy, b.runs, writes)
	b.progress("%d busy among %d groups: %.0f writes a second", busyGroups, len(c.leaders), rates)
	return rates, err
}

// sampleBusy returns the median throughput of each of busyLoads.
func sampleBusy(ctx context.Context, c *ours, d time.Duration, runs int, writes *outcomes) (rates []float64, _ error) {
	for _, l := range busyLoads {
		var samples []sample
		for range runs {
			s, o, err := sampleLoad(ctx, l, c.client, d)
			if err != nil {
				return nil, err
			}
			writes.add(o)
			samples = append(samples, s)
		}
		rates = append(rates, median(samples).rate)
	}
	return rates, nil
}

// scoreBusy compares the rates of busyLoads beside idle groups with their rates alone, before and after.
func scoreBusy(card *scorecard, beside, before, after []float64) {
	for i, l := range busyLoads {
		mean := (before[i] + after[i]) / 2
		figure := fmt.Sprintf("%d busy groups, %d in flight: %s, against %s alone", busyGroups, l.clients*l.window, perSecond(beside[i]), perSecond(mean))
		card.atLeast(figure, beside[i]/mean, 0.95)
	}
}

func (b idleBench) busyAlone(ctx context.Context) (rates []float64, err error) {
	err = b.fresh(func(dir string) error {
		c, err := startOurs(ctx, b.env, dir, busyGroups)
		if err != nil {
			return err
		}
		var writes outcomes
		if rates, err = b.busyRates(ctx, c, &writes); err == nil {
			err = verify(ctx, c, writes)
		}
		return errors.Join(err, c.close())
	})
	return rates, err
}

func (f idleFigures) replicaBytes() int64 { return f.heap / int64(f.groups*hostCount) }

func printIdle(e *env, all []idleFigures, alone [][]float64) error {
	t := table{{"groups", "idle CPU", "periodic GC", "heap", "a replica", "goroutines", "network", "create+write", "then quiet", "restart+write", "first write", "warm write"}}
	for _, f := range all {
		t.add(fmt.Sprint(f.groups), percent(f.cores), percent(f.collector), mebibytes(f.heap), fmt.Sprint(f.replicaBytes(), " B"),
			fmt.Sprint(f.goroutines), fmt.Sprintf("%.0f B/s", f.bytesPerSecond), seconds(f.create), seconds(f.quiet), seconds(f.restart), millis(f.first), millis(f.warm))
	}
	few, f := all[0], all[len(all)-1]
	card := newScorecard()
	card.check(fmt.Sprint("share of a core at ", f.groups, " idle groups, with GC"), percent(f.cores+f.collector), "< 2%", f.cores+f.collector < 0.02)
	card.check("heap a replica", fmt.Sprint(f.replicaBytes(), " B"), "<= 512 B", f.replicaBytes() <= 512)
	level := func(what string, ratio float64) {
		card.check(fmt.Sprint(what, ", against ", few.groups, " groups"), times(ratio), "0.9 to 1.1", math.Abs(ratio-1) <= 0.1)
	}
	if len(all) > 1 {
		level("goroutines", float64(f.goroutines)/float64(few.goroutines))
		level("network bytes", f.bytesPerSecond/few.bytesPerSecond)
	}
	card.within("restart, and one takes a write", f.firstServed, 5*time.Second)
	perGroup := time.Duration(max(f.groups, 100000)) * 100 * time.Microsecond
	card.within("create, and all take a write", f.create, 3*perGroup)
	card.within("restart, and all take a write", f.restart, 2*perGroup)
	if i := slices.IndexFunc(all, func(g idleFigures) bool { return g.groups*10 == f.groups }); i >= 0 {
		card.atMost("ten times the groups: time to create", f.create.Seconds()/all[i].create.Seconds(), 12)
		card.atMost("ten times the groups: time to restart", f.restart.Seconds()/all[i].restart.Seconds(), 12)
		card.atMost("ten times the groups: heap", float64(f.heap)/float64(all[i].heap), 12)
	}
	scoreBusy(card, f.busy, alone[0], alone[1])
	card.atMost("a sleeping group's first write, against a warm one", f.first.Seconds()/f.warm.Seconds(), 2)
	return card.printAfter(e.out, t)
}
