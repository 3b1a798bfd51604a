package harness

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rafthost/raft-host/kv/client"
)

// Counters is a checked load: writers that increment counters, two writers to
// each, and count what was acknowledged. Any error fails the test.
type Counters struct {
	t       testing.TB
	acked   []atomic.Int64
	stopped atomic.Bool
	writers sync.WaitGroup
}

// CounterKey returns the key of a counter.
func CounterKey(i int) []byte { return fmt.Append(nil, "counter/", i) }

// StartCounters starts the load. Each writer goes round every stride-th
// counter, so there are 2*stride writers.
func StartCounters(t testing.TB, kv *client.Client, counters, stride int) *Counters {
	c := &Counters{t: t, acked: make([]atomic.Int64, counters)}
	ctx := t.Context()
	for w := range 2 * stride {
		c.writers.Go(func() {
			for i := w % stride; !c.stopped.Load(); i = (i + stride) % counters {
				before := c.acked[i].Load()
				n, err := kv.Increment(ctx, CounterKey(i), 1)
				if err == nil && n <= before {
					err = fmt.Errorf("it came to %d after %d were acknowledged", n, before)
				}
				if err != nil {
					if ctx.Err() == nil {
						t.Errorf("increment of %s: %v", CounterKey(i), err)
					}
					return
				}
				c.acked[i].Add(1)
			}
		})
	}
	t.Cleanup(c.Stop)
	return c
}

// Acked returns how many increments of each counter have been acknowledged.
func (c *Counters) Acked() []int64 {
	counts := make([]int64, len(c.acked))
	for i := range counts {
		counts[i] = c.acked[i].Load()
	}
	return counts
}

// AwaitProgress waits until every counter has taken n more increments.
func (c *Counters) AwaitProgress(n int64) {
	c.t.Helper()
	before := c.Acked()
	Eventually(c.t, func() error {
		if c.t.Failed() {
			c.t.FailNow()
		}
		for i, now := range c.Acked() {
			if now < before[i]+n {
				return fmt.Errorf("%s has taken %d of %d increments", CounterKey(i), now-before[i], n)
			}
		}
		return nil
	})
}

// Stop lets each writer finish its increment.
func (c *Counters) Stop() {
	c.stopped.Store(true)
	c.writers.Wait()
}

// Check requires, after Stop, that each counter equals its acknowledged increments.
func (c *Counters) Check(ctx context.Context, kv *client.Client) {
	c.t.Helper()
	for i, acked := range c.Acked() {
		entry, err := kv.Get(ctx, CounterKey(i))
		if err != nil || string(entry.Value) != strconv.FormatInt(acked, 10) {
			c.t.Errorf("%s = %q, %v; %d increments were acknowledged", CounterKey(i), entry.Value, err, acked)
		}
	}
}
