package journal

import (
	"math/bits"
	"slices"
	"time"

	"github.com/rafthost/raft-host/shard"
)

// A Second is the counts of one second in which a host did something.
type Second struct {
	Interval
	// Latency counts every read and write that was made on the host, when it ended.
	Latency Histogram
	// Served is what the host's replicas served, and Busiest the shards with the most of it.
	Served  Load
	Busiest []Load
	// Elections counts the campaigns that its replicas won, and Moves the changes of
	// members that they began or took over as leaders.
	Elections, Moves int64
}

// A Load is requests and their bytes. Shard is zero in a total.
type Load struct {
	Shard           shard.ID
	Requests, Bytes int64
}

// maxBusiest bounds the shards that a second names.
const maxBusiest = 16

func (s *Second) addBusy(l Load) {
	switch i := slices.IndexFunc(s.Busiest, func(o Load) bool { return o.Shard == l.Shard }); {
	case i >= 0:
		s.Busiest[i].Requests += l.Requests
		s.Busiest[i].Bytes += l.Bytes
	case len(s.Busiest) < maxBusiest:
		s.Busiest = append(s.Busiest, l)
	}
}

// A Histogram counts latencies in four buckets for each doubling, from 16 µs to over two minutes.
type Histogram [88]uint32

const histogramUnitBits = 14

// Add counts one latency.
func (h *Histogram) Add(d time.Duration) {
	units := uint64(max(d, 0)) >> histogramUnitBits
	doublings := max(bits.Len64(units), 3) - 3
	h[min(4*doublings+int(units>>doublings), len(h)-1)]++
}

func bucketStart(i int) time.Duration {
	doublings := max(i/4, 1) - 1
	return time.Duration(i-4*doublings) << doublings << histogramUnitBits
}

// Merge adds another's counts.
func (h *Histogram) Merge(o *Histogram) {
	for i, n := range o {
		h[i] += n
	}
}

// Count returns how many latencies there are.
func (h *Histogram) Count() (total int64) {
	for _, n := range h {
		total += int64(n)
	}
	return total
}

// Quantile interpolates within a bucket. It is zero if there are no latencies.
func (h *Histogram) Quantile(q float64) time.Duration {
	rank := q * float64(h.Count())
	for i, n := range h {
		if n > 0 && rank <= float64(n) {
			return bucketStart(i) + time.Duration(float64(bucketStart(i+1)-bucketStart(i))*rank/float64(n))
		}
		rank -= float64(n)
	}
	return 0
}
