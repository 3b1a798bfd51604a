package host

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/base/cursor"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

// The calls of a capture. Each request is a list of uvarints, and the first is the capture's token.
const (
	// captureCall has a step, and for a hold its own token.
	captureCall = "host/capture"
	// snapshotsCall has a number of its own, and pairs of a shard and an index. Its reply has a byte for each, which is 1 if
	// the host now keeps a snapshot that includes the index.
	snapshotsCall = "host/capture-snapshots"
	// sendCapturedCall has a shard, the number of the call that took its snapshot, and the token of an export.
	sendCapturedCall = "host/capture-send"
)

// The steps of a captureCall.
const (
	stepRenew = iota
	stepClose
	stepHold
	stepRelease
)

// snapshotLease is how many election timeouts a host keeps the snapshots of a silent capture.
const snapshotLease = 10

func encodeNumbers(numbers ...uint64) (b []byte) {
	for _, n := range numbers {
		b = binary.AppendUvarint(b, n)
	}
	return b
}

// captured holds this host's snapshots for the captures of any host.
type captured struct {
	host *Host

	mu      sync.Mutex
	byToken map[uint64]*capturedSet
	closed  bool
	// dropping counts the sets whose snapshots are being closed.
	dropping sync.WaitGroup
}

type capturedSet struct {
	snapshots map[shard.ID]keptSnapshot
	lease     *time.Timer
}

// A keptSnapshot names its call, since a call that was given up may replace it with a later one.
type keptSnapshot struct {
	replica.Export
	call uint64
}

func (c *captured) open(h *Host) {
	c.host, c.byToken = h, map[uint64]*capturedSet{}
	h.mesh.Handle(captureCall, c.serveStep)
	h.mesh.Handle(snapshotsCall, c.serveSnapshots)
	h.mesh.Handle(sendCapturedCall, c.serveSend)
}

// close must come before the engine's.
func (c *captured) close() {
	c.mu.Lock()
	c.closed = true
	var tokens []uint64
	for token := range c.byToken {
		tokens = append(tokens, token)
	}
	c.mu.Unlock()
	for _, token := range tokens {
		c.drop(token)
	}
	c.dropping.Wait()
}

func (c *captured) drop(token uint64) {
	c.mu.Lock()
	set := c.byToken[token]
	if delete(c.byToken, token); set == nil {
		c.mu.Unlock()
		return
	}
	c.dropping.Add(1)
	c.mu.Unlock()
	defer c.dropping.Done()
	set.lease.Stop()
	for _, e := range set.snapshots {
		discard(e)
	}
}

// discard lets go of a snapshot unread.
func discard(e keptSnapshot) { _ = e.Send(context.Background(), refusingWriter{}) }

type refusingWriter struct{}

func (refusingWriter) Write([]byte) (int, error) { return 0, io.ErrClosedPipe }

// renew keeps a capture's snapshots for another lease. With begin, it also makes room for the first.
func (c *captured) renew(token uint64, begin bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	lease := snapshotLease * c.host.config.ElectionTimeout
	if set := c.byToken[token]; set != nil {
		set.lease.Reset(lease)
	} else if begin && !c.closed {
		c.byToken[token] = &capturedSet{map[shard.ID]keptSnapshot{}, time.AfterFunc(lease, func() { c.drop(token) })}
	}
}

func (c *captured) take(token uint64, id shard.ID) (e keptSnapshot, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if set := c.byToken[token]; set != nil {
		e, ok = set.snapshots[id]
		delete(set.snapshots, id)
	}
	return e, ok
}

// keep refuses a second snapshot of a shard, which only a request that was given up can bring.
func (c *captured) keep(token uint64, id shard.ID, e keptSnapshot) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	set := c.byToken[token]
	if set == nil {
		return false
	}
	_, has := set.snapshots[id]
	if !has {
		set.snapshots[id] = e
	}
	return !has
}

func (c *captured) serveStep(_ context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	in := cursor.New(request)
	switch token, step, hold := in.Uint(), in.Uint(), in.Uint(); {
	case in.Err() != nil:
	case step == stepRenew:
		c.renew(token, false)
	case step == stepClose:
		c.drop(token)
	default:
		c.host.gate.set(hold, step == stepHold, c.host.config.ElectionTimeout)
	}
	return nil, in.Err()
}

func (c *captured) serveSnapshots(ctx context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	type outcome struct {
		place int
		kept  bool
	}
	in := cursor.New(request)
	token, call, outcomes, n := in.Uint(), in.Uint(), make(chan outcome, len(request)/2), 0
	c.renew(token, true)
	for ; in.More(); n++ {
		id, index, place := shard.ID(in.Uint()), in.Uint(), n
		if old, ok := c.take(token, id); ok {
			discard(old)
		}
		keep := func(e replica.Export) bool {
			kept := ctx.Err() == nil && c.keep(token, id, keptSnapshot{e, call})
			outcomes <- outcome{place, kept}
			return kept
		}
		c.host.engine.VisitShard(id, func(r *replica.Replica, _ bool) {
			if r == nil || !r.Export(index, keep) {
				outcomes <- outcome{place: place}
			}
		})
	}
	reply := make([]byte, n)
	for range n {
		select {
		case o := <-outcomes:
			if o.kept {
				reply[o.place] = 1
			}
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return reply, in.Err()
}

func (c *captured) serveSend(ctx context.Context, from shard.HostID, request []byte) ([]byte, error) {
	in := cursor.New(request)
	token, id, call, sink := in.Uint(), shard.ID(in.Uint()), in.Uint(), in.Uint()
	e, ok := c.take(token, id)
	if ok && e.call != call {
		discard(e)
	}
	if !ok || e.call != call {
		return nil, errors.Join(in.Err(), fmt.Errorf("host %s no longer has the snapshot", c.host.config.Name))
	}
	out := &partWriter{ctx: ctx, copies: c.host.copies, to: from, part: wire.ExportPart{Token: sink}}
	err := e.Send(ctx, out)
	return out.part.GetData(), err
}
