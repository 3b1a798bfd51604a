package explain

import (
	"time"

	"github.com/rafthost/raft-host/internal/core/journal"
	"github.com/rafthost/raft-host/shard"
)

const (
	// A shard floods the log if it has most of the bytes, and so many in a second.
	// Fewer are enough to fill a link that is congested.
	floodRate, linkFloodRate = 4 << 20, 1 << 20
	// A shard is blamed for a wait outside its state machine if it has most of the requests,
	// and so many in a second.
	hotRate = 1000
)

// A load is what the cluster served in a few seconds.
type load struct {
	journal.Interval
	// active is the part of the interval in which anything was served.
	active time.Duration
	total  journal.Load
	shards map[shard.ID]shardLoad
	// busiest has the most requests, and heaviest the most bytes.
	busiest, heaviest shardLoad
}

type shardLoad struct {
	journal.Load
	// host served the most of it in one second, which was so many requests.
	host *witness
	peak int64
}

// load returns the load of the three seconds around the middle of an interval.
func (q *inquiry) load(i journal.Interval) *load {
	second := secondAround(i)
	if l := q.loads[second.Start]; l != nil {
		return l
	}
	l := &load{Interval: second.Widen(time.Second), shards: make(map[shard.ID]shardLoad)}
	for _, h := range q.hosts {
		var active time.Duration
		for s := range h.seconds.during(l.Widen(-time.Second / 2)) {
			if s.Served.Requests > 0 {
				active += min(time.Second, time.Duration(h.Records.Now-s.Start))
			}
			l.total.Requests, l.total.Bytes = l.total.Requests+s.Served.Requests, l.total.Bytes+s.Served.Bytes
			for _, busy := range s.Busiest {
				l.add(h, busy)
			}
		}
		l.active = max(l.active, active, time.Second/4)
	}
	q.loads[second.Start] = l
	return l
}

func (l *load) add(h *witness, busy journal.Load) {
	sum := l.shards[busy.Shard]
	sum.Load = journal.Load{Shard: busy.Shard, Requests: sum.Requests + busy.Requests, Bytes: sum.Bytes + busy.Bytes}
	if busy.Requests > sum.peak {
		sum.host, sum.peak = h, busy.Requests
	}
	if l.shards[busy.Shard] = sum; sum.Requests > l.busiest.Requests {
		l.busiest = sum
	}
	if sum.Bytes > l.heaviest.Bytes {
		l.heaviest = sum
	}
}

// server returns the host that served a shard, or nil if the shard was not among the busy.
func (l *load) server(id shard.ID) *witness { return l.shards[id].host }

func (l *load) bytesPerSecond(id shard.ID) float64 {
	return float64(l.shards[id].Bytes) / l.active.Seconds()
}

func (l *load) flood(stage string, leastRate float64) (blame, bool) {
	s := l.heaviest
	b := blame{cause: Flood, stage: stage, host: s.host, culprit: s.Shard, share: float64(s.Bytes) / float64(max(1, l.total.Bytes)), rate: l.bytesPerSecond(s.Shard)}
	return b, b.share > .5 && b.rate >= leastRate
}

func (l *load) hot(stage string, leastRate float64) (blame, bool) {
	s := l.busiest
	b := blame{cause: HotShard, stage: stage, host: s.host, culprit: s.Shard, share: float64(s.Requests) / float64(max(1, l.total.Requests))}
	b.rate = float64(s.Requests) / l.active.Seconds()
	// Among many shards, one that is far ahead of the rest need not have half.
	return b, b.rate >= leastRate && (b.share > .5 || leastRate == 0 && b.share > .2)
}

// blame finds a shard whose load may have made everything slow.
func (l *load) blame(stage string) (blame, bool) {
	if b, found := l.flood(stage, floodRate); found {
		return b, true
	}
	return l.hot(stage, hotRate)
}
