package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/transport"
)

// What the snapshot command has its hosts do.
const (
	// orderFill stores the large shard's values, and orderCheck reads them all back.
	orderFill  order = "fill"
	orderCheck order = "check"
	// orderWatch starts to watch the memory, or starts again.
	orderWatch order = "watch"
	// orderSabotage arms the faults, and starts to count the bytes of the bulk lane.
	orderSabotage order = "sabotage"
	orderReport   order = "report"
)

// A storeHost runs the real key-value store, with one shard of one replica, which it never splits.
type storeHost struct {
	db      *kv.DB
	cluster *cluster.Cluster
	store   *kv.Store
	size    int64
	watch   sync.Once

	mu             sync.Mutex
	heap, resident rise
	armed          bool
	sabotage       childReport
	// doomed is the connection that is being cut, and lost what it has swallowed.
	doomed transport.Conn
	lost   int64
}

func openStoreHost(spec childSpec, t *tally) (_ *storeHost, err error) {
	h := &storeHost{size: spec.Bytes}
	if h.db, err = kv.OpenDB(filepath.Join(spec.Plan.hostDir(spec.Index), "store"), kv.Config{Logger: errorLog, SplitBytes: -1}); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, h.db.Close())
		}
	}()
	space, err := h.db.Space(1)
	if err != nil {
		return nil, err
	}
	config, err := spec.Plan.config(spec.Index, t, h.write)
	if err != nil {
		return nil, err
	}
	if h.cluster, err = cluster.Open(cluster.Config{Host: config, Spaces: []cluster.Space{space}, Replicas: 1}); err != nil {
		return nil, err
	}
	h.store = kv.NewStore(h.cluster, h.db)
	return h, nil
}

func (h *storeHost) close() error {
	return errors.Join(h.store.Close(), h.cluster.Close(), h.db.Close())
}

func (h *storeHost) obey(ctx context.Context, o order) (childReport, error) {
	switch o {
	case orderFill:
		return childReport{}, h.eachValue(ctx, func(key, value []byte) error {
			_, err := h.store.Put(ctx, key, value)
			return err
		})
	case orderCheck:
		return childReport{}, h.eachValue(ctx, func(key, value []byte) error {
			entry, err := h.store.Get(ctx, key)
			if err == nil && !bytes.Equal(entry.Value, value) {
				err = fmt.Errorf("the value of %s has changed", key)
			}
			return err
		})
	case orderWatch:
		h.watch.Do(func() { go h.watchMemory() })
		runtime.GC()
		defer h.readMemory()
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if o == orderWatch {
		h.heap, h.resident = rise{low: math.MaxInt64}, rise{low: math.MaxInt64}
	}
	h.armed = h.armed || o == orderSabotage
	report := h.sabotage
	report.HeapRise, report.ResidentRise = h.heap.most, h.resident.most
	return report, nil
}

const valueBytes = 64 << 10

// eachValue visits the large shard's keys, with values that are random but always the same.
func (h *storeHost) eachValue(ctx context.Context, visit func(key, value []byte) error) error {
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(64)
	for i := int64(0); i < h.size/valueBytes && ctx.Err() == nil; i++ {
		g.Go(func() error {
			// One slot keeps the keys in order, which spares the store compactions.
			key, value := fmt.Appendf(nil, "{large}%012d", i), make([]byte, valueBytes)
			var seed [32]byte
			copy(seed[:], key)
			_, _ = rand.NewChaCha8(seed).Read(value) // It never fails.
			return visit(key, value)
		})
	}
	return g.Wait()
}

// A rise is the most that readings have exceeded any earlier one, so that memory
// freed for other reasons cannot hide it.
type rise struct{ low, most int64 }

func (r *rise) note(n int64) {
	r.low = min(r.low, n)
	r.most = max(r.most, n-r.low)
}

// watchMemory forces collections, since only they tell the heap from garbage.
// It does so in the quiet span too, so they weigh on both latencies alike.
func (h *storeHost) watchMemory() {
	for range time.Tick(time.Second) {
		runtime.GC()
		h.readMemory()
	}
}

func (h *storeHost) readMemory() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.heap.note(liveHeap())
	if u, err := usageOf(os.Getpid()); err == nil {
		h.resident.note(u.resident)
	}
}

// write is the host's tap. Halfway through the large shard it flips a bit. At 90%
// it loses some bytes, as a dying link would, and then breaks the connection.
func (h *storeHost) write(conn transport.Conn, p []byte) (int, error) {
	if conn.Lane() != transport.Bulk {
		return conn.Write(p)
	}
	h.mu.Lock()
	s, size := &h.sabotage, int64(len(p))
	if h.armed {
		s.BulkBytes += size
	}
	// Only a chunk is this large.
	chunk := len(p) > 16<<10
	switch {
	case chunk && !s.Corrupted && s.BulkBytes >= h.size/2:
		s.Corrupted, p = true, slices.Clone(p)
		p[len(p)/2] ^= 1
	case chunk && !s.Cut && s.BulkBytes >= h.size*9/10:
		s.Cut, h.doomed = true, conn
	}
	doomed := conn == h.doomed
	if doomed {
		h.lost += size
	}
	broken := doomed && h.lost > min(1<<20, h.size/50)
	h.mu.Unlock()
	switch {
	case broken:
		return 0, errors.Join(errors.New("cut"), conn.Close())
	case doomed:
		return len(p), nil
	}
	return conn.Write(p)
}
