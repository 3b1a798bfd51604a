package replica

import (
	"context"
	"io"
	"slices"
	"sync/atomic"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/shard"
)

// A snapshotSender sends a leader's snapshots to its followers (§7).
type snapshotSender struct {
	r        *Replica
	sendings []*sending
	// graceUntil is the tick before which a split's child sends no snapshot.
	graceUntil uint64
}

// A sending is a snapshot on its way to a follower. A small one goes as a
// message on the log lane, and a large one as a stream on the bulk lane.
type sending struct {
	to       raft.Addr
	ctx      context.Context
	cancel   context.CancelFunc
	bytes    atomic.Int64
	reported int64 // the part of bytes that progress has returned
	stream   Stream
	recorder *telemetry.Recorder
}

func (s *sending) Write(p []byte) (int, error) {
	n, err := s.stream.Write(p)
	s.bytes.Add(int64(n))
	s.recorder.SnapshotsSent.Add(int64(n))
	return n, err
}

// progress returns the bytes that were sent since it was last called.
func (s *sending) progress() int64 {
	before := s.reported
	s.reported = s.bytes.Load()
	return s.reported - before
}

// send starts a transfer, unless one to that follower is under way.
func (ss *snapshotSender) send(to raft.Addr) {
	parent := ss.r.worker.Observer().ChangeTrace(ss.r.id)
	ss.r.noteLeadership()
	if slices.ContainsFunc(ss.sendings, func(s *sending) bool { return s.to == to }) {
		return
	}
	if ss.r.worker.Ticks() < ss.graceUntil {
		ss.r.worker.Post(func() { ss.r.node.SnapshotSent(to, 0, 0) })
		return
	}
	s := &sending{to: to, recorder: ss.r.shared.Recorder}
	s.ctx, s.cancel = context.WithCancel(ss.r.shared.Context)
	ss.sendings = append(ss.sendings, s)
	m := codec.Message{Shard: ss.r.id, Message: raft.Message{Kind: raft.MsgSnapshot, From: ss.r.Raft().Self, To: to, Term: ss.r.Term()}}
	ss.r.worker.WhenSendSlot(to.Host, func(free func()) {
		if s.ctx.Err() != nil {
			free()
			return
		}
		m.Splits = ss.r.Log().Splits(ss.r.queued)
		m.FitSplits(ss.r.shared.Level())
		ss.r.machine.withView(ss.r.shared.Sends, func(v *view) {
			end := ss.r.shared.Recorder.SendSnapshot(&m, parent)
			err := ss.stream(s, &m, v)
			end(s.bytes.Load(), err)
			ss.r.worker.Post(func() {
				free()
				ss.finish(s, m, err)
			})
		})
	})
}

// stream runs on the send pool. It fills in m.Snapshot, with the image if it is small.
func (ss *snapshotSender) stream(s *sending, m *codec.Message, v *view) error {
	if v == nil {
		return errFailed
	}
	m.Snapshot = &codec.Snapshot{Spec: ss.r.spec, Meta: v.meta, Claim: v.claim}
	out := spillWriter{limit: ss.r.shared.InlineBytes, open: func() (_ io.Writer, err error) {
		s.stream, err = ss.r.shared.OpenStream(s.ctx, s.to.Host, codec.AppendMessage(nil, m))
		return s, err
	}}
	err := out.fill(s.ctx, v)
	if out.out == nil {
		m.Snapshot.Image.Inline = out.inline
		s.bytes.Store(int64(len(out.inline)))
		s.recorder.SnapshotsSent.Add(int64(len(out.inline)))
		return err
	}
	if err != nil {
		s.cancel() // so that closing gives the stream up
	}
	if closeErr := s.stream.Close(); err == nil {
		err = closeErr
	}
	return err
}

func (ss *snapshotSender) finish(s *sending, m codec.Message, err error) {
	ss.r.noteLeadership()
	i := slices.Index(ss.sendings, s)
	if i < 0 {
		return
	}
	ss.sendings = slices.Delete(ss.sendings, i, i+1)
	s.cancel()
	if err != nil {
		ss.r.node.SnapshotSent(s.to, 0, s.bytes.Load())
		return
	}
	if m.Snapshot.Image.Exists() {
		ss.r.worker.Send(m)
	}
	ss.r.node.SnapshotSent(s.to, m.Snapshot.Meta.Index, s.bytes.Load())
}

func (ss *snapshotSender) cancel(giveUp func(*sending) bool) {
	ss.sendings = slices.DeleteFunc(ss.sendings, func(s *sending) bool {
		if !giveUp(s) {
			return false
		}
		s.cancel()
		if ss.r.Term() == ss.r.leadTerm {
			ss.r.node.SnapshotSent(s.to, 0, s.bytes.Load())
		}
		return true
	})
}

func (ss *snapshotSender) describe(members []shard.Progress) {
	for _, s := range ss.sendings {
		for i := range members {
			if members[i].Host == s.to.Host {
				members[i].CopiedBytes += s.bytes.Load()
			}
		}
	}
}

// tick reports progress, and gives up on the followers that have left or fallen silent.
func (ss *snapshotSender) tick() {
	ss.cancel(func(s *sending) bool {
		ss.r.node.SnapshotProgress(s.to, s.progress())
		m, _ := ss.r.Log().Config().On(s.to.Host)
		return m.Addr != s.to || ss.r.worker.Silence(s.to.Host) >= raft.ElectionTicks
	})
}
