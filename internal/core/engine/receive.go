package engine

import (
	"cmp"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// A receiver decodes what peers have sent to a worker.
type receiver struct {
	w     *worker
	frame codec.Frame
	// requests are those that peers have forwarded in this turn.
	requests []codec.Request
	// warnedAt is the tick of the last warning, plus one.
	warnedAt uint64
}

// take steps the messages of a turn's input. It adds the replies to the input, and keeps the requests.
func (r *receiver) take(in *input) {
	w, f, start := r.w, &r.frame, 0
	for _, group := range in.groups {
		err := f.Decode(in.encoded[start:group.end], group.from, w.self)
		if start = group.end; err != nil || !r.ownsAll() {
			r.warn(group.from, cmp.Or(err, codec.ErrMalformed))
			continue
		}
		stampArrival(f, group.arrived)
		for i := range f.Messages {
			if w.crowded() && i%prefetchGroup == 0 {
				w.flush()
				w.prefetchMessages(groupAt(f.Messages, i))
			}
			w.step(&f.Messages[i])
		}
		in.replies, r.requests = append(in.replies, f.Replies...), append(r.requests, f.Requests...)
	}
	f.Reset()
}

// ownsAll reports whether the frame's messages are for this worker's shards, as their first
// fields said. Another worker's could make a second replica here.
func (r *receiver) ownsAll() bool {
	e := r.w.engine
	for i := range r.frame.Messages {
		if e.workerFor(r.frame.Messages[i].Shard) != r.w {
			return false
		}
	}
	return true
}

// warn writes at most one line in a tick.
func (r *receiver) warn(from shard.HostID, err error) {
	if c := &r.w.engine.config; r.warnedAt != r.w.ticks+1 {
		r.warnedAt = r.w.ticks + 1
		c.Logger.Warn("a peer has sent messages that cannot be read, and they are dropped", "peer", c.HostName(from), "error", err)
	}
}

// serve passes the turn's requests to their replicas.
func (r *receiver) serve() {
	for i := range r.requests {
		if r.w.crowded() && i%prefetchGroup == 0 {
			r.w.prefetchRequests(groupAt(r.requests, i))
		}
		r.w.serve(&r.requests[i])
	}
	r.requests = emptied(r.requests)
}
