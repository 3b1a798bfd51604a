package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

// writeAll has each of the groups take one write, with a bounded number in flight.
func writeAll(ctx context.Context, s system, groups int) (o outcomes, err error) {
	const window = 8192
	c := s.client(window, false)
	todo := make([]int, groups)
	for i := range todo {
		todo[i] = i
	}
	err = until(ctx, 10*time.Millisecond, func() error {
		var again []int
		var last error
		for batch := range slices.Chunk(todo, window) {
			errs := make([]error, len(batch))
			for slot, group := range batch {
				errs[slot] = c.submit(slot, group, payload(16))
			}
			for slot, err := range errs {
				if err == nil {
					err = c.wait(slot)
				}
				if o.note(err); err != nil {
					again, last = append(again, batch[slot]), err
				}
			}
		}
		todo = again
		return last
	})
	return o, err
}

// verify waits until every host has applied all the writes that succeeded, and no
// others but those whose outcome is unknown.
func verify(ctx context.Context, s system, o outcomes) error {
	var totals []uint64
	mismatch := func() error {
		return fmt.Errorf("%d writes succeeded and %d failed, but the hosts applied %v", o.succeeded, o.failed, totals)
	}
	err := until(ctx, 10*time.Millisecond, func() error {
		totals = s.applied()
		if low := slices.Min(totals); low < o.succeeded || low != slices.Max(totals) {
			return mismatch()
		}
		return nil
	})
	if err == nil && totals[0] > o.succeeded+o.failed {
		return mismatch()
	}
	return err
}

// A contender starts a system whose groups all have leaders.
type contender struct {
	name string
	open func(ctx context.Context, e *env, dir string, groups int) (system, error)
}

// trial starts a system afresh, takes n samples of a load on it, and checks its totals.
func (e *env) trial(ctx context.Context, c contender, l load, d time.Duration, n int) (samples []sample, err error) {
	err = e.fresh(func(dir string) (err error) {
		began := time.Now()
		sys, err := c.open(ctx, e, dir, l.groups)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, sys.close()) }()
		writes, err := writeAll(ctx, sys, l.groups)
		if err != nil {
			return err
		}
		startup := time.Since(began)
		for range n {
			s, o, err := sampleLoad(ctx, l, sys.client, d)
			if err != nil {
				return err
			}
			if errors.Is(o.failure, errStale) {
				return o.failure
			}
			if !l.reads {
				writes.add(o)
			}
			samples = append(samples, s)
			e.progress("  %-15s %9.0f/s  p50 %-9s p99 %-9s CPU %-9v %5.1f allocs  %d refused  %d failed  started in %s",
				c.name, s.rate, millis(s.p50), millis(s.p99), s.cpu, s.allocations, s.refused, o.failed, seconds(startup))
		}
		return errors.Join(verify(ctx, sys, writes), e.profileMemory())
	})
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.name, err)
	}
	return samples, nil
}
