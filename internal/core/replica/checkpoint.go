package replica

import (
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
)

// A checkpoint is a log record that holds all of a replica's state, so that its
// earlier records can be dropped. This describes the latest.
type checkpoint struct {
	// index is where the checkpoint's base stands, and image is its image.
	index uint64
	image codec.Image
	claim []byte
	// forgotten is set when the image was inline and too large to keep in memory.
	forgotten bool
	// replaced are the images to delete once the next checkpoint is durable.
	replaced []codec.Image

	// checkpointing is the index of the checkpoint being made, or zero.
	checkpointing uint64
	// installed is the index of the last snapshot from a leader, and restoring
	// is set until the machine has loaded it.
	installed uint64
	restoring bool
	// replayed is the log's last index at the host's start.
	replayed uint64
}

// keepInlineBytes is the largest image that stays in memory, so that an idle
// replica's checkpoint can be copied forward without asking its state machine.
const keepInlineBytes = 256

func (r *Replica) base() codec.Snapshot {
	return codec.Snapshot{Spec: r.spec, Meta: r.Log().MetaAt(r.disk.index), Image: r.disk.image, Claim: r.disk.claim}
}

func (r *Replica) replaceImage(index uint64, image codec.Image) {
	if r.disk.image.File != "" {
		r.disk.replaced = append(r.disk.replaced, r.disk.image)
	}
	r.disk.index, r.disk.image, r.disk.claim, r.disk.forgotten = index, image, nil, false
}

func (r *Replica) forgetLargeInline() {
	if len(r.disk.image.Inline) > keepInlineBytes {
		r.disk.image, r.disk.forgotten = codec.Image{}, true
	}
}

// dropImage deletes a file behind any restore that has yet to read it.
func (r *Replica) dropImage(image codec.Image) {
	if image.File != "" {
		r.machine.enqueueFunc(func() { r.shared.DiscardImage(image) })
	}
}

// store queues what the protocol needs written.
func (r *Replica) store() {
	w, ok := r.node.TakeWrite()
	switch {
	case !ok:
	case w.Reset:
		r.storeCheckpoint(r.base(), w.Entries, w.Seq)
	default:
		r.worker.Store(codec.Record{Shard: r.id, Replica: r.Raft().Self.Replica, State: w.State, Entries: w.Entries}, w.Seq, nil)
	}
}

func (r *Replica) storeCheckpoint(base codec.Snapshot, entries []raft.Entry, seq uint64) {
	var then func()
	if replaced := r.disk.replaced; replaced != nil {
		then = func() {
			for _, image := range replaced {
				r.dropImage(image)
			}
		}
	}
	r.disk.replaced = nil
	record := codec.Record{
		Shard: r.id, Replica: r.Raft().Self.Replica, Kind: codec.RecordCheckpoint,
		State: r.node.HardState(), Snapshot: &base, Entries: entries,
	}
	if r.shared.Level() >= codec.SplitsLevel {
		record.Splits = r.Log().Splits(base.Meta.Index)
	}
	r.worker.Store(record, seq, then)
}

// rewrite stores the present base again, with the log that follows it.
func (r *Replica) rewrite() {
	r.storeCheckpoint(r.base(), r.Log().Entries(r.disk.index, r.Log().Last()), 0)
}

// Checkpoint has a checkpoint stored, now or soon, without waking the shard. If
// the disk is full or the state machine is stuck none comes, and the caller may
// ask again or turn to CheckpointFromLog.
//
// The base moves up to the applied index, once a state machine on disk has
// synced that far, or one in memory has been saved.
func (r *Replica) Checkpoint() {
	d := &r.disk
	switch {
	case r.stopped || d.checkpointing != 0 || r.Replaying():
		return
	case r.handed < d.index || r.handed == d.index && !d.forgotten && d.image.File == "":
		r.rewrite()
		return
	}
	index, m, kept := r.handed, r.machine, codec.Image{}
	if index == d.index {
		kept = d.image
	}
	d.checkpointing = index
	done := func(image codec.Image, ok bool) {
		r.worker.Post(func() { r.finishCheckpoint(index, image, ok, image.File == kept.File) })
	}
	m.enqueueFunc(func() {
		switch {
		case m.durable != nil:
			m.sync(index, func(ok bool) { done(codec.Image{}, ok) })
		case kept.Exists():
			done(kept, true)
		default:
			m.lendView(r.shared.Jobs, func(v *view) {
				image, err := r.shared.saveImage(r.id, v)
				done(image, err == nil)
			})
		}
	})
}

func (m *Machine) sync(index uint64, done func(ok bool)) {
	durable := m.durable
	m.lend()
	m.shared.Jobs.Push(func() {
		defer m.giveBack()
		done(m.guard(func() error {
			return wrap("syncing the state machine", m.watched(JobPool, methodSync, func() error { return durable.Sync(index) }))
		}))
	})
}

// finishCheckpoint stores a checkpoint whose image is ready. With reused, any
// file in the image is the one that the last checkpoint had.
func (r *Replica) finishCheckpoint(index uint64, image codec.Image, ok, reused bool) {
	current := r.disk.checkpointing == index
	if current {
		r.disk.checkpointing = 0
	}
	if !current || !ok || r.stopped {
		if !reused {
			r.shared.DiscardImage(image)
		}
		return
	}
	if image.File == "" || !reused {
		r.replaceImage(index, image)
	}
	r.rewrite()
	if image.Exists() {
		r.preferSnapshot(image.FileBytes + int64(len(image.Inline)))
	}
	r.forgetLargeInline()
}

// CheckpointFromLog stores a checkpoint without the state machine's help, from the
// replica's records as read back from the log.
func (r *Replica) CheckpointFromLog(old *Stored) {
	n, base := r.node, old.Snapshot.Meta.Index
	if old.Replica != n.Status().Self.Replica || base != r.disk.index || base+uint64(len(old.Entries)) < n.Log().Evicted() {
		return // the replica has moved on since they were read
	}
	inMemory := max(base, n.Log().Evicted())
	trimmed := old.Entries[:inMemory-base]
	if len(trimmed) > 0 && trimmed[len(trimmed)-1].Term != n.Log().MetaAt(inMemory).Term {
		return // they end in entries that have since been overwritten
	}
	r.storeCheckpoint(old.Snapshot, slices.Concat(trimmed, n.Log().Entries(inMemory, n.Log().Last())), 0)
}
