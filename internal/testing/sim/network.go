package sim

import (
	"bytes"
	"context"
	"errors"
	"hash/crc32"
	"io"
	"testing/iotest"
	"time"

	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

// network is worse than any transport may be: it also repeats and reorders frames.
type network struct {
	world *world
	// links has one for each direction between two hosts.
	links []link
	// These are the chances of each frame.
	loss, duplication, straggling float64
}

type link struct {
	cutUntil time.Duration
	// last is when each lane's latest orderly frame arrives.
	last [3]time.Duration
}

func (n *network) init(w *world) {
	n.world, n.links = w, make([]link, len(w.hosts)*len(w.hosts))
	n.changeWeather()
}

func (n *network) changeWeather() {
	w := n.world
	n.loss, n.duplication, n.straggling = pick(w, 0, 0, 0.01, 0.1), pick(w, 0, 0.02, 0.1), pick(w, 0, 0.02, 0.1)
	w.logf("the network loses %v, repeats %v and delays %v", n.loss, n.duplication, n.straggling)
}

func (n *network) link(from, to *host) *link {
	return &n.links[int(from.id-1)*len(n.world.hosts)+int(to.id-1)]
}

func (n *network) cut(from, to *host, d time.Duration) { n.link(from, to).cutUntil = n.world.now + d }

func (n *network) isCut(from, to *host) bool { return n.world.now < n.link(from, to).cutUntil }

func (n *network) heal() {
	n.loss, n.duplication, n.straggling = 0, 0, 0
	for i := range n.links {
		n.links[i].cutUntil = 0
	}
}

func (n *network) send(from, to *host, lane transport.Lane, frame []byte) {
	w, l := n.world, n.link(from, to)
	w.digest(uint64(crc32.ChecksumIEEE(frame)))
	from.checkLevel("sends", releasedFrame.check, frame)
	if lane == transport.Bulk {
		w.reach(PiecesSent)
	}
	if n.isCut(from, to) || w.chance(n.loss) {
		return
	}
	frame = bytes.Clone(frame)
	deliver := func(p *process) {
		if err := p.engine.Deliver(from.id, lane, frame); err != nil {
			w.failf("host %d refuses a frame from %d: %v", to.id, from.id, err)
		}
	}
	if w.chance(n.duplication) {
		to.receive(n.straggle(), deliver)
	}
	if w.chance(n.straggling) {
		to.receive(n.straggle(), deliver)
		return
	}
	l.last[lane] = max(l.last[lane], w.now+w.tuning.delay+w.upTo(2*time.Millisecond))
	to.receive(l.last[lane]-w.now, deliver)
}

func (n *network) straggle() time.Duration {
	return n.world.upTo(pick(n.world, 10*time.Millisecond, 300*time.Millisecond, 4*time.Second))
}

// receive runs fn in whichever process the host has by then.
func (h *host) receive(d time.Duration, fn func(*process)) {
	h.world.after(d, func() {
		switch p := h.process; {
		case p == nil:
		case h.world.now < h.pausedUntil:
			p.later(0, func() { fn(p) })
		default:
			fn(p)
			p.wakeStrands()
		}
	})
}

var errBroken = errors.New("the stream broke")

// A stream gathers a snapshot, and delivers it whole, in part or not at all.
type stream struct {
	bytes.Buffer
	ctx      context.Context
	from, to *host
	header   []byte
}

func (p *process) openStream(ctx context.Context, to shard.HostID, header []byte) (replica.Stream, error) {
	s := &stream{ctx: ctx, from: p.host, to: p.host.world.host(to), header: header}
	if s.to.process == nil {
		return nil, errBroken
	}
	return s, nil
}

func (s *stream) Close() error {
	w := s.from.world
	if s.ctx.Err() != nil || w.network.isCut(s.from, s.to) {
		return errBroken
	}
	s.from.checkLevel("sends", releasedFrame.check, s.header)
	s.from.checkLevel("sends", checkReleasedSnapshot, s.Bytes())
	w.reach(SnapshotStreamed)
	var body io.Reader = &s.Buffer
	var err error
	if !w.calm && w.chance(0.2) {
		body, err = io.MultiReader(io.LimitReader(body, int64(s.Len()/2)), iotest.ErrReader(errBroken)), errBroken
	}
	delay := w.upTo(20 * time.Millisecond)
	if w.chance(w.network.straggling) {
		delay = w.network.straggle()
	}
	s.to.receive(delay, func(p *process) {
		if p.engine.ReceiveSnapshot(s.from.id, s.header, body) == nil && err != nil {
			w.failf("host %d accepts half a snapshot", s.to.id)
		}
	})
	return err
}
