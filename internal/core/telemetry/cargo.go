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
	// maxRiders bounds the timed requests that wait for a stalled disk or peer.
	maxRiders = 1 << 14
	// framesPerSample is how many frames go by for each whose size is recorded.
	framesPerSample = 16
)

// A Rider is a timed request that waits for a sync or a frame.
type Rider struct {
	trace *codec.Trace
	stage Stage
	shard shard.ID
	// since is zero when the wait begins with the boarding.
	since Instant
}

// Riders are the timed requests in some bytes.
type Riders []Rider

func (rs *Riders) add(r Rider) { *rs = append(*rs, r) }

// Forward adds a request on its way to another host, if it is timed.
func (rs *Riders) Forward(q *codec.Request) {
	if q.Trace != nil {
		rs.add(Rider{q.Trace, Forward, q.Shard, q.Arrived})
	}
}

// A Hold keeps the riders of a numbered series of syncs, or of frames. Its
// owner's lock guards it.
type Hold struct {
	riders []boarded
	traced int // how many of them are
}

type boarded struct {
	Rider
	number uint64
}

// Board puts riders on the sync or the frame with a number, which never falls.
func (h *Hold) Board(r *Recorder, number uint64, riders Riders) {
	for _, rd := range riders {
		if len(h.riders) >= maxRiders {
			r.dropped.Add(1)
			continue
		}
		if rd.since == 0 {
			rd.since = r.Now()
		}
		if sampled(rd.trace) {
			h.traced++
		}
		h.riders = append(h.riders, boarded{rd, number})
	}
}

// Cargo is the riders of one sync or frame.
type Cargo struct {
	riders []boarded
	// traced is set if a traced request rides in it, or waits behind it.
	traced bool
}

// Unload takes the riders of the sync or the frame that has just ended.
func (h *Hold) Unload(number uint64) Cargo {
	c, n := Cargo{traced: h.traced > 0}, 0
	for ; n < len(h.riders) && h.riders[n].number <= number; n++ {
		if sampled(h.riders[n].trace) {
			h.traced--
		}
	}
	if c.riders, h.riders = h.riders[:n:n], h.riders[n:]; len(h.riders) == 0 {
		h.riders = nil
	}
	return c
}

// A Carrier reports the syncs of a log, or the frames to one peer. Only the
// goroutine that makes them may use it.
type Carrier struct {
	recorder *Recorder
	peer     shard.HostID // zero for the log
	tally    map[shard.ID]int64
	// ahead are the last trips for which some traced request waited. They
	// belong to the recorder's goroutine.
	ahead []*trip
}

// tripsAhead bounds how far back a neighbour is looked for.
const tripsAhead = 8

// NewCarrier returns the carrier of the frames to a peer, or with zero of the log.
func (r *Recorder) NewCarrier(peer shard.HostID) *Carrier { return &Carrier{recorder: r, peer: peer} }

// A trip is one sync or frame.
type trip struct {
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
func (c *Carrier) Synced(cargo Cargo, records []byte, start, end Instant) {
	if m := c.recorder.meters; m != nil && len(records) > 0 {
		m.syncs.Record(context.Background(), between(start, end).Seconds())
		m.batches.Record(context.Background(), int64(len(records)))
	}
	c.carry(cargo, records, trip{start: start, end: end})
}

// Sent reports a frame, without its header, that is being given to the transport.
func (c *Carrier) Sent(cargo Cargo, body []byte, sequence uint64) {
	if m := c.recorder.meters; m != nil && sequence%framesPerSample == 0 {
		m.frames.Record(context.Background(), int64(len(body)))
	}
	if cargo.traced || len(cargo.riders) > 0 {
		// A frame's span is its wait in the queue, as far as a rider saw it.
		t := trip{end: c.recorder.Now()}
		t.start = t.end
		for _, rd := range cargo.riders {
			t.start = min(t.start, rd.since)
		}
		c.carry(cargo, body, t)
	}
}

func (c *Carrier) carry(cargo Cargo, body []byte, t trip) {
	if !cargo.traced && len(cargo.riders) == 0 {
		return
	}
	kept := new(t)
	if cargo.traced && c.recorder.tracer != nil {
		c.weigh(kept, body)
	}
	c.recorder.later(func() { c.emit(kept, cargo.riders) })
}

// weigh finds the shards that filled a trip. It reads the bytes again, so that
// trips for which no trace waits need no accounts.
func (c *Carrier) weigh(t *trip, body []byte) {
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

func (c *Carrier) emit(t *trip, riders []boarded) {
	r := c.recorder
	if t.shards > 0 {
		c.ahead = append(slices.Delete(c.ahead, 0, len(c.ahead)/tripsAhead), t)
	}
	shared := c.emitShared(t, riders)
	for _, rd := range riders {
		var attrs []attribute.KeyValue
		if sampled(rd.trace) {
			attrs = append(make([]attribute.KeyValue, 0, 4), KeyBytes.Int64(0))
			if c.peer != 0 {
				attrs = append(attrs, KeyPeer.String(r.name(c.peer)))
			}
			total, n := c.neighbour(rd.Rider)
			if attrs[0] = KeyBytes.Int64(total); n.shard != 0 {
				attrs = append(attrs, KeyNeighbour.Int64(int64(n.shard)), KeyNeighbourBytes.Int64(n.bytes))
			}
		}
		r.stage(within(rd.trace), rd.stage, rd.since, t.end, shared, attrs...)
	}
}

// emitShared emits the trip's own span, and returns the link to it.
func (c *Carrier) emitShared(t *trip, riders []boarded) []trace.Link {
	r := c.recorder
	var links []trace.Link
	for _, rd := range riders {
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

// neighbour returns the bytes of the trips that ended while a rider waited, its
// own included, and the other shard with the most of them.
func (c *Carrier) neighbour(rd Rider) (total int64, heaviest share) {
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
