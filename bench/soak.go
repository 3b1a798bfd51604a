package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math"
	"slices"
	"time"
)

// A period is a part of a long run. Its sizes are the highest seen, over all three hosts.
type period struct {
	rate       float64
	p99        time.Duration
	heap, disk int64
	refused    uint64
}

const periods = 10

func soakCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	duration := flags.Duration("duration", 10*time.Minute, "how long to run at full load")
	overload := flags.Duration("overload", 10*time.Second, "how long to run at ten times the load, for each size of write")
	size := positiveFlag(flags, "bytes", 16, "write `N` bytes at full load")
	return func(ctx context.Context, e *env) (err error) {
		if *size > 1<<20 {
			return errors.New("--bytes must be at most 1048576")
		}
		c, err := startOurs(ctx, e, e.dir, busyGroups)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, c.close()) }()
		s := soak{env: e, ours: c, table: table{{"load", "writes", "worst p99", "peak heap", "peak disk", "refused"}}}
		card := newScorecard()

		full, elections, err := s.run(ctx, "full", pipelined(busyGroups, *size), periods, *duration/periods)
		if err != nil {
			return err
		}
		kept := full[periods-1].rate / full[1].rate
		card.check("throughput of the last tenth, against the second", times(kept), "0.8 to 1.2", math.Abs(kept-1) <= 0.2)
		growth(card, "full load", full)
		card.zero("full load: elections", elections)

		// Large writes too, since ten times as many small ones may fit the host's bounds.
		for _, size := range slices.Compact([]int{*size, 1024}) {
			l := pipelined(busyGroups, size)
			l.window *= 10
			name := fmt.Sprint("tenfold, ", size, " B")
			over, elections, err := s.run(ctx, name, l, 4, *overload/4)
			if err != nil {
				return err
			}
			var refused uint64
			for _, p := range over {
				refused += p.refused
			}
			card.note(name+": refused as busy", fmt.Sprint(refused))
			growth(card, name, over)
			card.zero(name+": elections", elections)
		}
		card.zero("failed writes", s.writes.failed)
		if err := errors.Join(verify(ctx, c, s.writes), e.profileMemory()); err != nil {
			return err
		}
		return card.printAfter(e.out, s.table)
	}
}

// growth compares the peaks of a run's halves. Heap and disk rise and fall with
// each collection of the log, so a half must be long enough to hold one.
func growth(card *scorecard, name string, run []period) {
	var heap, disk [2]int64
	for i, p := range run {
		half := i * 2 / len(run)
		heap[half], disk[half] = max(heap[half], p.heap), max(disk[half], p.disk)
	}
	card.atMost(name+": peak heap, second half against first", float64(heap[1])/float64(heap[0]), 1.2)
	card.atMost(name+": peak disk, second half against first", float64(disk[1])/float64(disk[0]), 1.2)
}

type soak struct {
	*env
	ours   *ours
	table  table
	writes outcomes
}

// run keeps one load going for n periods, and counts the elections meanwhile.
func (s *soak) run(ctx context.Context, name string, l load, n int, each time.Duration) (all []period, elections uint64, err error) {
	before, err := s.ours.terms(ctx)
	if err != nil {
		return nil, 0, err
	}
	g := l.start(s.ours.client)
	defer func() { s.writes.add(g.stop()) }()
	for i := range n {
		p, err := s.period(ctx, g, each)
		if err != nil {
			return nil, 0, err
		}
		all = append(all, p)
		s.table.add(fmt.Sprintf("%s, %d of %d", name, i+1, n), perSecond(p.rate), millis(p.p99), mebibytes(p.heap), mebibytes(p.disk), fmt.Sprint(p.refused))
		s.progress("%q", s.table[len(s.table)-1])
	}
	after, err := s.ours.terms(ctx)
	return all, after - before, err
}

// period samples every second, so that its own latencies take little of the heap.
func (s *soak) period(ctx context.Context, g *generator, d time.Duration) (p period, _ error) {
	before, began := g.outcomes(), time.Now()
	for time.Since(began) < d {
		second, err := g.measure(g.lasting(ctx, min(d, time.Second), 1))
		if err != nil {
			return p, err
		}
		disk, err := diskBytes(s.dir)
		if err != nil {
			return p, err
		}
		p.p99, p.heap, p.disk = max(p.p99, second.p99), max(p.heap, liveHeap()), max(p.disk, disk)
	}
	after := g.outcomes()
	p.rate, p.refused = float64(after.succeeded-before.succeeded)/time.Since(began).Seconds(), after.refused-before.refused
	return p, nil
}
