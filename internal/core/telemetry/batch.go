package telemetry

import (
	"cmp"
	"context"
	"slices"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

const (
	// namedShards is how many shards the span of a sync or a frame names.
	namedShards = 8
	// maxWaiting bounds the timed requests that wait for a stalled disk or peer.
	maxWaiting = 1 << 14
	// framesPerSample is how many frames go by for each whose size is recorded.
	framesPerSample = 16
)

// A WaitingRequest is a timed request that waits for a sync or a frame.
type WaitingRequest struct {
	trace *codec.Trace
	stage Stage
	shard shard.ID
	// since is when the request began to wait. Zero means when it was added to the batch.
	since Instant
}

// WaitingRequests are the timed requests in some bytes.
type WaitingRequests []WaitingRequest

func (rs *WaitingRequests) add(r WaitingRequest) { *rs = append(*rs, r) }

// Forward adds a request on its way to another host, if it is timed.
func (rs *WaitingRequests) Forward(q *codec.Request) {
	if q.Trace != nil {
		rs.add(WaitingRequest{q.Trace, Forward, q.Shard, q.Arrived})
	}
}

type numberedRequest struct {
	WaitingRequest
	number uint64
}

// Add notes the requests that wait for the sync or the frame with a number, which never falls.
func (c *BatchTracer) Add(number uint64, timed WaitingRequests) {
	r := c.recorder
	for _, rd := range timed {
		if len(c.timed) >= maxWaiting {
			r.dropped.Add(1)
			continue
		}
		if rd.since == 0 {
			rd.since = r.Now()
		}
		if sampled(rd.trace) {
			c.traced++
		}
		c.timed = append(c.timed, numberedRequest{rd, number})
	}
}

// BatchRequests is the timed requests of one sync or frame.
type BatchRequests struct {
	timed []numberedRequest
	// traced is set if a traced request is in it, or waits behind it.
	traced bool
}

// Take takes the timed requests of the sync or the frame that has just ended.
func (c *BatchTracer) Take(number uint64) BatchRequests {
	taken, n := BatchRequests{traced: c.traced > 0}, 0
	for ; n < len(c.timed) && c.timed[n].number <= number; n++ {
		if sampled(c.timed[n].trace) {
			c.traced--
		}
	}
	if taken.timed, c.timed = c.timed[:n:n], c.timed[n:]; len(c.timed) == 0 {
		c.timed = nil
	}
	return taken
}

// A BatchTracer reports the syncs of a log, or the frames to one peer, and how long
// requests waited for each. Its owner's lock guards Add and Take. Only the goroutine
// that makes the syncs or frames may call the rest.
type BatchTracer struct {
	timed  []numberedRequest
	traced int // how many of them are

	recorder *Recorder
	peer     shard.HostID // zero for the log
	tally    map[shard.ID]int64
	// ahead are the last batches for which some traced request waited. They
	// belong to the recorder's goroutine.
	ahead []*batch
}

// batchesAhead bounds how far back a neighbour is looked for.
const batchesAhead = 8

// NewBatchTracer returns the tracer of the frames to a peer, or with zero of the log.
func (r *Recorder) NewBatchTracer(peer shard.HostID) *BatchTracer {
	return &BatchTracer{recorder: r, peer: peer}
}

// A batch is one sync or frame.
type batch struct {
	start, end Instant
	bytes      int64
	shards     int
	heaviest   []share
}

type share struct {
	shard shard.ID
	bytes int64
}

func heavierFirst(a, b share) int {
	return cmp.Or(cmp.Compare(b.bytes, a.bytes), cmp.Compare(a.shard, b.shard))
}

// Synced reports a batch of records whose write began at start and has just ended.
func (c *BatchTracer) Synced(requests BatchRequests, records []byte, start, end Instant) {
	if m := c.recorder.meters; m != nil && len(records) > 0 {
		m.syncs.Record(context.Background(), between(start, end).Seconds())
		m.batches.Record(context.Background(), int64(len(records)))
	}
	c.report(requests, records, batch{start: start, end: end})
}

// Sent reports a frame, without its header, that is being given to the transport.
func (c *BatchTracer) Sent(requests BatchRequests, body []byte, sequence uint64) {
	if m := c.recorder.meters; m != nil && sequence%framesPerSample == 0 {
		m.frames.Record(context.Background(), int64(len(body)))
	}
	if requests.traced || len(requests.timed) > 0 {
		// A frame's span is its wait in the queue, as far as a request saw it.
		t := batch{end: c.recorder.Now()}
		t.start = t.end
		for _, rd := range requests.timed {
			t.start = min(t.start, rd.since)
		}
		c.report(requests, body, t)
	}
}

func (c *BatchTracer) report(requests BatchRequests, body []byte, t batch) {
	if !requests.traced && len(requests.timed) == 0 {
		return
	}
	kept := new(t)
	if requests.traced && c.recorder.tracer != nil {
		c.measureShares(kept, body)
	}
	c.recorder.later(func() { c.emit(kept, requests.timed) })
}

// measureShares finds the shards that filled a batch. It reads the bytes again, so that
// batches for which no trace waits need no accounts.
func (c *BatchTracer) measureShares(t *batch, body []byte) {
	if c.tally == nil {
		c.tally = make(map[shard.ID]int64)
	}
	for id, bytes := range codec.Shares(body) {
		c.tally[id] += int64(bytes)
	}
	t.bytes, t.shards, t.heaviest = int64(len(body)), len(c.tally), make([]share, 0, namedShards+1)
	for id, bytes := range c.tally {
		s := share{id, bytes}
		if len(t.heaviest) < namedShards || heavierFirst(s, t.heaviest[namedShards-1]) < 0 {
			i, _ := slices.BinarySearchFunc(t.heaviest, s, heavierFirst)
			t.heaviest = slices.Insert(t.heaviest, i, s)[:min(len(t.heaviest)+1, namedShards)]
		}
	}
	clear(c.tally)
}

func (c *BatchTracer) emit(t *batch, timed []numberedRequest) {
	r := c.recorder
	if t.shards > 0 {
		c.ahead = append(slices.Delete(c.ahead, 0, len(c.ahead)/batchesAhead), t)
	}
	shared := c.emitShared(t, timed)
	for _, rd := range timed {
		var attrs []attribute.KeyValue
		if sampled(rd.trace) {
			attrs = append(make([]attribute.KeyValue, 0, 4), KeyBytes.Int64(0))
			if c.peer != 0 {
				attrs = append(attrs, KeyPeer.String(r.name(c.peer)))
			}
			total, n := c.neighbour(rd.WaitingRequest)
			if attrs[0] = KeyBytes.Int64(total); n.shard != 0 {
				attrs = append(attrs, KeyNeighbour.Int64(int64(n.shard)), KeyNeighbourBytes.Int64(n.bytes))
			}
		}
		r.stage(within(rd.trace), rd.stage, rd.since, t.end, shared, attrs...)
	}
}

// emitShared emits the batch's own span, and returns the link to it.
func (c *BatchTracer) emitShared(t *batch, timed []numberedRequest) []trace.Link {
	r := c.recorder
	var links []trace.Link
	for _, rd := range timed {
		if sampled(rd.trace) {
			links = append(links, trace.Link{SpanContext: decode(rd.trace)})
		}
	}
	if r.tracer == nil || len(links) == 0 {
		return nil
	}
	var ids, bytes []int64
	for _, s := range t.heaviest {
		ids, bytes = append(ids, int64(s.shard)), append(bytes, s.bytes)
	}
	name, attrs := "log.sync", []attribute.KeyValue{
		KeyBytes.Int64(t.bytes), KeyShardCount.Int(t.shards), KeyShards.Int64Slice(ids), KeyShardBytes.Int64Slice(bytes),
	}
	if c.peer != 0 {
		name, attrs = "frame", append(attrs, KeyPeer.String(r.name(c.peer)))
	}
	_, span := r.start(context.Background(), name, t.start, links, attrs...)
	span.End(at(max(t.start, t.end)))
	return []trace.Link{{SpanContext: span.SpanContext()}}
}

// neighbour returns the bytes of the batches that ended while a request waited, its
// own included, and the other shard with the most of them.
func (c *BatchTracer) neighbour(rd WaitingRequest) (total int64, heaviest share) {
	others := make([]share, 0, 2*namedShards)
	for _, t := range c.ahead {
		if t.end < rd.since {
			continue
		}
		total += t.bytes
		for _, s := range t.heaviest {
			if i := slices.IndexFunc(others, func(o share) bool { return o.shard == s.shard }); i >= 0 {
				others[i].bytes += s.bytes
			} else if s.shard != rd.shard {
				others = append(others, s)
			}
		}
	}
	if len(others) == 0 {
		return total, share{}
	}
	return total, slices.MinFunc(others, heavierFirst)
}
