package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math"
	"slices"
	"strings"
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
	large := positiveFlag(flags, "overload-bytes", 1024, "also overload with writes of `N` bytes")
	return func(ctx context.Context, e *env) (err error) {
		if max(*size, *large) > 64<<10 {
			return errors.New("a write can be at most 65536 bytes")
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
		growth(card, "full load", "second half against first", full[:periods/2], full[periods/2:])
		card.zero("full load: elections", elections)

		for _, size := range slices.Compact([]int{*size, *large}) {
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
			growth(card, name, "second half against all before", slices.Concat(full, over[:2]), over[2:])
			card.zero(name+": elections", elections)
		}
		card.zero("failed writes", s.writes.failed)
		if err := errors.Join(verify(ctx, c, s.writes), e.profileMemory()); err != nil {
			return err
		}
		return card.printAfter(e.out, s.table)
	}
}

// growth compares peaks. Heap and disk rise and fall with each collection of the
// log, so the earlier part must be long enough to hold one.
func growth(card *scorecard, name, parts string, earlier, later []period) {
	var heap, disk [2]int64
	for i, part := range [][]period{earlier, later} {
		for _, p := range part {
			heap[i], disk[i] = max(heap[i], p.heap), max(disk[i], p.disk)
		}
	}
	card.atMost(name+": peak heap, "+parts, float64(heap[1])/float64(heap[0]), 1.2)
	card.atMost(name+": peak disk, "+parts, float64(disk[1])/float64(disk[0]), 1.2)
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
		s.progress("%s", strings.Join(s.table[len(s.table)-1], "  "))
	}
	after, err := s.ours.terms(ctx)
	return all, after - before, err
}

// period samples every second, so that its own latencies take little of the heap.
func (s *soak) period(ctx context.Context, g *generator, d time.Duration) (p period, _ error) {
	before, began := g.outcomes(), time.Now()
	for time.Since(began) < d {
		if err := pause(ctx, d/(d/time.Second+1)); err != nil {
			return p, err
		}
		if latencies := g.takeLatencies(); len(latencies) > 0 {
			_, p99 := percentiles(latencies)
			p.p99 = max(p.p99, p99)
		}
		disk, err := diskBytes(s.dir)
		if err != nil {
			return p, err
		}
		p.heap, p.disk = max(p.heap, liveHeap()), max(p.disk, disk)
	}
	after := g.outcomes()
	p.rate, p.refused = float64(after.succeeded-before.succeeded)/time.Since(began).Seconds(), after.refused-before.refused
	return p, nil
}
