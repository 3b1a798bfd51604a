// Package load is the load generator behind "raft-host bench".
package load

import (
	"cmp"
	"context"
	crand "crypto/rand"
	"math"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/kv/client"
)

// Config describes a load: Clients that each wait for one request at a time.
type Config struct {
	Clients, Keys, ValueBytes, ReadPercent int
	Duration                               time.Duration
	Prefix                                 string
}

// A Report counts only the requests that succeeded, but for Errors.
type Report struct {
	Puts       int     `json:"puts"`
	Gets       int     `json:"gets"`
	Errors     int     `json:"errors"`
	Seconds    float64 `json:"seconds"`
	PerSecond  float64 `json:"per_second"`
	P50Millis  float64 `json:"p50_ms"`
	P99Millis  float64 `json:"p99_ms"`
	MaxMillis  float64 `json:"max_ms"`
	FirstError error   `json:"-"`
}

// Run measures a load. If ctx ends early, it reports on what was done.
func Run(ctx context.Context, c *client.Client, cfg Config) (Report, error) {
	// Values are windows on noise, so that the store cannot compress them.
	noise := make([]byte, cfg.ValueBytes+16<<20)
	crand.Read(noise)
	key := func(i int) []byte { return strconv.AppendInt([]byte(cfg.Prefix), int64(i), 10) }
	put := func(ctx context.Context, i int) error {
		_, err := c.Put(ctx, key(i), noise[rand.N(len(noise)-cfg.ValueBytes):][:cfg.ValueBytes])
		return err
	}

	// One put shows that the cluster is there. Gets need every key.
	prepared := 1
	if cfg.ReadPercent > 0 {
		prepared = cfg.Keys
	}
	preparing, prepareCtx := errgroup.WithContext(ctx)
	preparing.SetLimit(max(cfg.Clients, 64))
	for i := 0; i < prepared && prepareCtx.Err() == nil; i++ {
		preparing.Go(func() error { return put(prepareCtx, i) })
	}
	if err := cmp.Or(preparing.Wait(), ctx.Err()); err != nil {
		return Report{}, err
	}

	var (
		r       Report
		mu      sync.Mutex
		clients sync.WaitGroup
	)
	latencies, start := new(histogram), time.Now()
	for range cfg.Clients {
		clients.Go(func() {
			var own Report
			for began := time.Since(start); began < cfg.Duration; {
				var err error
				tally := &own.Puts
				if rand.N(100) < cfg.ReadPercent {
					_, err = c.Get(ctx, key(rand.N(cfg.Keys)))
					tally = &own.Gets
				} else {
					err = put(ctx, rand.N(cfg.Keys))
				}
				now := time.Since(start)
				if err == nil {
					latencies.add(now - began)
				} else if ctx.Err() != nil {
					break
				} else {
					tally, own.FirstError = &own.Errors, cmp.Or(own.FirstError, err)
				}
				*tally, began = *tally+1, now
			}
			mu.Lock()
			defer mu.Unlock()
			r.Puts, r.Gets, r.Errors, r.FirstError = r.Puts+own.Puts, r.Gets+own.Gets, r.Errors+own.Errors, cmp.Or(r.FirstError, own.FirstError)
		})
	}
	clients.Wait()
	done := r.Puts + r.Gets
	r.Seconds = time.Since(start).Seconds()
	r.PerSecond = float64(done) / r.Seconds
	r.P50Millis, r.P99Millis, r.MaxMillis = latencies.millisAt((done+1)/2), latencies.millisAt((99*done+99)/100), latencies.millisAt(done)
	return r, nil
}

// bucketsPerDoubling keeps a histogram's error at about 1%.
const bucketsPerDoubling = 64

// A histogram counts durations in buckets of equal relative width.
type histogram [64 * bucketsPerDoubling]atomic.Int64

func (h *histogram) add(d time.Duration) {
	h[int(math.Log2(float64(max(d, 1)))*bucketsPerDoubling)].Add(1)
}

// millisAt returns the upper edge of the bucket of the rank-th shortest duration.
func (h *histogram) millisAt(rank int) float64 {
	for i := 0; i < len(h) && rank > 0; i++ {
		if rank -= int(h[i].Load()); rank <= 0 {
			return math.Exp2(float64(i+1)/bucketsPerDoubling) / 1e6
		}
	}
	return 0
}
