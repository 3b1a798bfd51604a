package engine

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

// Outgoing returns a channel that is signalled when NextFrame may have something.
func (e *Engine) Outgoing(id shard.HostID, lane transport.Lane) <-chan struct{} {
	if p := e.peer(id); p != nil {
		return p.lanes[lane].signal
	}
	return nil
}

// NextFrame takes the next frame for a peer on a lane, or nil.
// It begins with FramePrefixBytes free bytes. Spare is a buffer to reuse.
func (e *Engine) NextFrame(id shard.HostID, lane transport.Lane, spare []byte) []byte {
	p := e.peer(id)
	if p == nil {
		return nil
	}
	l := &p.lanes[lane]
	for {
		frame, sequence, requests := l.next(spare)
		if frame == nil {
			return nil
		}
		if l.wanted.Load() {
			l.wanted.Store(false)
			for _, w := range e.workers {
				w.inbox.wake()
			}
		}
		// A host that cannot write its log must not keep its peers waiting on it.
		if !e.log.stalled.Load() && e.Err() == nil {
			codec.AppendHeader(frame[:FramePrefixBytes], codec.Header{Epoch: e.config.Epoch, ToEpoch: p.epoch.Load(), Sequence: sequence})
			if lane == transport.Log {
				l.tracer.Sent(requests, frame[frameStart:], sequence)
			}
			return frame
		}
		spare = frame
	}
}

// Deliver takes a frame from a peer, without its prefix, and does not keep it.
// Calls for one peer and lane must not overlap.
func (e *Engine) Deliver(from shard.HostID, lane transport.Lane, frame []byte) error {
	p := e.peer(from)
	if p == nil {
		return shard.ErrUnknownHost
	}
	l := &p.lanes[lane]
	f := &l.received
	defer f.Reset()
	if err := f.Open(frame); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !e.heard(p, f.Header) {
		return nil
	}
	e.noteFrame(p, l, f)
	if f.HasBeat {
		e.takeBeat(p, f.Beat)
	}
	if lane == transport.Bulk {
		p.reassembly.takePieces(f, e.reassemblyRoom(p))
		e.distributeReady(p)
		return nil
	}
	// The protocol copes with repeats. A request must arrive at most once, or
	// else a refusal would not show that it had no effect.
	if lane == transport.Log && f.Sequence > l.lastReceived && f.ToEpoch == e.config.Epoch {
		l.lastReceived = f.Sequence
		if p.reassembly.affects(f) {
			p.reassembly.takeInOrder(f)
			e.distributeReady(p)
			return nil
		}
	} else {
		f.Items = slices.DeleteFunc(f.Items, func(item codec.Item) bool { return item.Kind == codec.ItemRequest })
	}
	e.distribute(p, lane, f.Items)
	return nil
}

// distributeReady posts what a peer's reassembly has ready. The caller holds p.mu.
func (e *Engine) distributeReady(p *peer) {
	r := &p.reassembly
	e.distribute(p, transport.Log, r.ready)
	r.ready = emptied(r.ready)
	r.published.Store(int64(r.bytes))
}

// inboxLimit leaves room for the control lane after the log lane has filled an inbox
// with its largest frame.
func (e *Engine) inboxLimit(lane transport.Lane) int64 {
	if lane == transport.Control {
		return e.queued.Limit + 2*laneLimitBytes
	}
	return e.queued.Limit
}

// distribute posts each worker's share of some items. The caller holds p.mu.
func (e *Engine) distribute(p *peer, lane transport.Lane, items []codec.Item) {
	if len(items) == 0 {
		return
	}
	arrived, limit := e.recorder.Now(), e.inboxLimit(lane)
	if len(e.workers) == 1 {
		e.workers[0].inbox.postItems(p.id, arrived, items, limit)
		return
	}
	for _, item := range items {
		i := e.workerIndex(item.Shard)
		p.shares[i] = append(p.shares[i], item)
	}
	for i, share := range p.shares {
		if len(share) > 0 {
			e.workers[i].inbox.postItems(p.id, arrived, share, limit)
			p.shares[i] = emptied(share)
		}
	}
}

// ReceiveSnapshot takes a stream that a peer began with Config.OpenStream. The
// reader must fail unless the snapshot is whole and undamaged. Nothing is
// installed until all of it is on disk.
func (e *Engine) ReceiveSnapshot(from shard.HostID, header []byte, r io.Reader) error {
	var f codec.Frame
	if err := f.Decode(header, from, e.config.Host); err != nil {
		return err
	}
	if len(f.Messages) != 1 || f.Messages[0].Kind != raft.MsgSnapshot {
		return errors.New("the stream's header is not a snapshot's")
	}
	m := f.Messages[0]
	end := e.noteSnapshot(&m)
	image, err := e.shared.SpoolImage(m.Shard, r)
	end(err)
	if err != nil {
		return fmt.Errorf("receiving a snapshot of shard %d: %w", m.Shard, err)
	}
	m.Snapshot.Image = image
	w := e.workerFor(m.Shard)
	w.inbox.post(func() { w.step(&m) })
	return nil
}
