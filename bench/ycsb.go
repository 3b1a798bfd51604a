package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"math"
	"math/bits"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// A workload is one of the core workloads of the Yahoo! Cloud Serving Benchmark (Cooper and
// others, 2010). The requests that are not reads are updates, or with scans, inserts.
type workload struct {
	name  string
	reads float64
	scans bool
}

var workloads = []workload{{"A", 0.5, false}, {"B", 0.95, false}, {"C", 1, false}, {"E", 0.95, true}}

const (
	recordBytes = 1 << 10
	longestScan = 100
	zipfianSkew = 0.99
	// storeCacheBytes is the default size of each host's block cache.
	storeCacheBytes = 64 << 20
)

func ycsbCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	etcdProgram := flags.String("etcd", "", etcdUsage)
	binary := flags.String("binary", "", binaryUsage)
	clients := positiveFlag(flags, "clients", 256, "`N` blocking clients")
	records := positiveFlag(flags, "records", 4*storeCacheBytes/recordBytes, "`N` records of 1 KiB")
	runs := positiveFlag(flags, "runs", 3, "take the median of `N` runs")
	duration := flags.Duration("duration", 2*time.Second, "how long each run measures")
	return func(ctx context.Context, e *env) error {
		stores, err := e.startStores(ctx, *binary, func(s *store) error { return s.startEtcd(ctx, e, *etcdProgram) })
		defer stopAll(stores)
		if err != nil {
			return err
		}
		ranks := newZipfian(*records)
		var all []*dataset
		for _, s := range stores {
			d := &dataset{store: s, ranks: ranks}
			if err := d.fill(ctx, *clients); err != nil {
				return fmt.Errorf("%s: %w", s.name, err)
			}
			all = append(all, d)
		}
		t, card := table{{"workload", "store", "rate", "p50", "p99"}}, newScorecard()
		for _, w := range workloads {
			medians, err := e.takeTurns(ctx, w.name, stores, blocking(1, *clients), *runs, *duration, func(i int) client {
				return &ycsbClient{all[i], ctx, w}
			})
			if err != nil {
				return err
			}
			if t.addStores(w.name, stores, medians); len(stores) > 1 {
				card.atLeast(w.name+": rate, against etcd", medians[0].rate/medians[1].rate, 3)
				card.atMost(w.name+": p99, against etcd", medians[0].p99.Seconds()/medians[1].p99.Seconds(), 1)
			}
		}
		return card.printAfter(e.out, t)
	}
}

// A zipfian holds, for each rank, the sum of the weights up to it.
type zipfian []float64

func newZipfian(n int) zipfian {
	z, sum := make(zipfian, n), 0.0
	for i := range z {
		sum += math.Pow(float64(i+1), -zipfianSkew)
		z[i] = sum
	}
	return z
}

func (z zipfian) next() uint64 {
	rank, _ := slices.BinarySearch(z, rand.Float64()*z[len(z)-1])
	return uint64(rank)
}

// A dataset is the records in one store.
type dataset struct {
	*store
	ranks   zipfian
	records atomic.Uint64
}

// recordKey scatters the records, so that neither the popular nor the new are neighbours.
func recordKey(record uint64) []byte {
	return fmt.Appendf(nil, "user%016x", bits.RotateLeft64((record+1)*0x9e3779b97f4a7c15, 17))
}

// write gives a record a value that starts with its key.
func (d *dataset) write(ctx context.Context, record uint64) error {
	key, value := recordKey(record), bytes.Clone(payload(recordBytes))
	copy(value, key)
	return d.put(ctx, key, value)
}

func (d *dataset) fill(ctx context.Context, clients int) error {
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(clients)
	for range d.ranks {
		g.Go(func() error { return d.write(ctx, d.records.Add(1)-1) })
	}
	return g.Wait()
}

// A ycsbClient blocks in submit, and chooses its own requests.
type ycsbClient struct {
	*dataset
	ctx      context.Context
	workload workload
}

var errWrongRecord = errors.New("a read did not return the record that it asked for")

func (c *ycsbClient) submit(int, int, []byte) (err error) {
	record, reads := c.ranks.next(), rand.Float64() < c.workload.reads
	key := recordKey(record)
	var value []byte
	switch {
	case !reads && c.workload.scans:
		return c.write(c.ctx, c.records.Add(1)-1)
	case !reads:
		return c.write(c.ctx, record)
	case c.workload.scans:
		value, err = c.scan(c.ctx, key, 1+rand.IntN(longestScan))
	default:
		value, err = c.get(c.ctx, key)
	}
	if err == nil && (len(value) != recordBytes || !bytes.HasPrefix(value, key)) {
		return errWrongRecord
	}
	return err
}

func (*ycsbClient) wait(int) error { return nil }
