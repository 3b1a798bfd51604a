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

// sendSnapshot starts a transfer, unless one to that follower is under way.
func (r *Replica) sendSnapshot(to raft.Addr) {
	parent := r.worker.Observer().ChangeTrace(r.id)
	r.noteLeadership()
	x := r.extra()
	if slices.ContainsFunc(x.sendings, func(s *sending) bool { return s.to == to }) {
		return
	}
	if r.worker.Ticks() < x.graceUntil {
		r.worker.Post(func() { r.node.SnapshotSent(to, 0, 0) })
		return
	}
	s := &sending{to: to, recorder: r.shared.Recorder}
	s.ctx, s.cancel = context.WithCancel(r.shared.Context)
	x.sendings = append(x.sendings, s)
	m := codec.Message{Shard: r.id, Message: raft.Message{Kind: raft.MsgSnapshot, From: r.Raft().Self, To: to, Term: r.Raft().Term}}
	r.worker.WhenSendSlot(to.Host, func(free func()) {
		if s.ctx.Err() != nil {
			free()
			return
		}
		m.Splits = r.Log().Splits(r.handed)
		m.FitSplits(r.shared.Level())
		r.machine.withView(r.shared.Sends, func(v *view) {
			end := r.shared.Recorder.SendSnapshot(&m, parent)
			err := r.stream(s, &m, v)
			end(s.bytes.Load(), err)
			r.worker.Post(func() {
				free()
				r.finishSending(s, m, err)
			})
		})
	})
}

// stream runs on the send pool. It fills in m.Snapshot, with the image if it is small.
func (r *Replica) stream(s *sending, m *codec.Message, v *view) error {
	if v == nil {
		return errFailed
	}
	m.Snapshot = &codec.Snapshot{Spec: r.spec, Meta: v.cut, Claim: v.claim}
	out := spill{limit: r.shared.InlineBytes, open: func() (_ io.Writer, err error) {
		s.stream, err = r.shared.OpenStream(s.ctx, s.to.Host, codec.AppendMessage(nil, m))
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

func (r *Replica) finishSending(s *sending, m codec.Message, err error) {
	r.noteLeadership()
	i := slices.Index(r.rare.sendings, s)
	if i < 0 {
		return
	}
	r.rare.sendings = slices.Delete(r.rare.sendings, i, i+1)
	s.cancel()
	if err != nil {
		r.node.SnapshotSent(s.to, 0, s.bytes.Load())
		return
	}
	if m.Snapshot.Image.Exists() {
		r.worker.Send(m)
	}
	r.node.SnapshotSent(s.to, m.Snapshot.Meta.Index, s.bytes.Load())
}

func (r *Replica) cancelSendings(hopeless func(*sending) bool) {
	if r.rare == nil {
		return
	}
	r.rare.sendings = slices.DeleteFunc(r.rare.sendings, func(s *sending) bool {
		if !hopeless(s) {
			return false
		}
		s.cancel()
		if r.Raft().Term == r.leadTerm {
			r.node.SnapshotSent(s.to, 0, s.bytes.Load())
		}
		return true
	})
}

func (r *Replica) describeSendings(members []shard.Progress) {
	if r.rare == nil {
		return
	}
	for _, s := range r.rare.sendings {
		for i := range members {
			if members[i].Host == s.to.Host {
				members[i].CopiedBytes += s.bytes.Load()
			}
		}
	}
}

// install takes a snapshot from the leader. The log record that names its image
// is the one atomic step: before it the replica is wholly old, and after it a
// restart loads the image again unless the state machine has kept it.
func (r *Replica) install(m *codec.Message) {
	r.shared.Recorder.SnapshotsReceived.Add(m.Snapshot.Image.FileBytes + int64(len(m.Snapshot.Image.Inline)))
	before := r.Log().Evicted()
	r.node.Step(&m.Message)
	if r.Log().Evicted() == before {
		r.shared.DiscardImage(m.Snapshot.Image)
		return
	}
	r.adopt(m.Snapshot.Spec)
	if t := telemetry.SnapshotTrace(m); t != nil {
		r.extra().imageTrace = t
	}
	r.disk.restoring, r.disk.installed, r.disk.checkpointing = true, m.Snapshot.Meta.Index, 0
	r.replaceImage(m.Snapshot.Meta.Index, m.Snapshot.Image)
	r.disk.claim = m.Snapshot.Claim
}

// restore has the machine load the image that the log now begins with.
func (r *Replica) restore() {
	base, m, installed := r.base(), r.machine, r.disk.restoring
	r.handed, r.disk.restoring = base.Meta.Index, true
	r.forgetLargeInline()
	var trace *codec.Trace
	if r.rare != nil {
		trace, r.rare.imageTrace = r.rare.imageTrace, nil
	}
	load := func() {
		defer r.shared.Recorder.SnapshotStep("snapshot.restore", r.id, trace)(nil)
		if m.guard(func() error { return wrap("restoring a snapshot", m.load(base)) }) {
			onDisk := m.durable != nil
			r.worker.Post(func() { r.restored(base.Meta.Index, installed, onDisk) })
		}
	}
	if base.Image.File != "" {
		m.enqueuePause(m.asJob(load))
	} else {
		m.enqueueFunc(load)
	}
}

func (r *Replica) restored(index uint64, installed, onDisk bool) {
	if r.stopped || index < r.disk.installed {
		return
	}
	r.disk.restoring = false
	r.node.Restored()
	if installed {
		r.notify(Event{Kind: SnapshotInstalled, Commit: index})
	}
	if onDisk && r.disk.image.File != "" {
		r.Checkpoint() // the file is a second copy of the data
	}
}
