package replica

import (
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
)

// checkpoints writes a replica's records to the log, and installs snapshots. A checkpoint
// is a record with all of the replica's state: a snapshot and the entries after it. Once
// it is durable the earlier records can be dropped.
type checkpoints struct {
	r *Replica
	// index and image are those of the latest checkpoint's snapshot.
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
	// replayed is the commit index at the host's start. Entries past it may yet be replaced.
	replayed uint64
}

// keepInlineBytes is the largest image that stays in memory, so that an idle
// replica's checkpoint can be copied forward without asking its state machine.
const keepInlineBytes = 256

func (c *checkpoints) snapshot() codec.Snapshot {
	return codec.Snapshot{Spec: c.r.spec, Meta: c.r.Log().MetaAt(c.index), Image: c.image, Claim: c.claim}
}

func (c *checkpoints) replaceImage(index uint64, image codec.Image) {
	if c.image.File != "" {
		c.replaced = append(c.replaced, c.image)
	}
	c.index, c.image, c.claim, c.forgotten = index, image, nil, false
}

func (c *checkpoints) forgetLargeInline() {
	if len(c.image.Inline) > keepInlineBytes {
		c.image, c.forgotten = codec.Image{}, true
	}
}

// dropImage deletes a file behind any restore that has yet to read it.
func (c *checkpoints) dropImage(image codec.Image) {
	switch {
	case image.File == "":
	case c.r.unloaded:
		// No restore was queued, and the state machine is no longer this value's to use.
		c.r.shared.DiscardImage(image)
	default:
		c.r.machine.enqueueFunc(func() { c.r.shared.DiscardImage(image) })
	}
}

// store queues what the protocol needs written.
func (c *checkpoints) store() {
	w, ok := c.r.node.TakeWrite()
	switch {
	case !ok:
	case w.Reset:
		c.storeCheckpoint(c.snapshot(), w.Entries, w.Seq)
	default:
		c.r.worker.Store(codec.Record{Shard: c.r.id, Replica: c.r.Self(), State: w.State, Entries: w.Entries}, w.Seq, nil)
	}
}

func (c *checkpoints) storeCheckpoint(snapshot codec.Snapshot, entries []raft.Entry, seq uint64) {
	var then func()
	if replaced := c.replaced; replaced != nil {
		then = func() {
			for _, image := range replaced {
				c.dropImage(image)
			}
		}
	}
	c.replaced = nil
	c.r.worker.Store(c.record(snapshot, entries), seq, then)
}

func (c *checkpoints) record(snapshot codec.Snapshot, entries []raft.Entry) codec.Record {
	record := codec.Record{
		Shard: c.r.id, Replica: c.r.Self(), Kind: codec.RecordCheckpoint,
		State: c.r.node.HardState(), Snapshot: &snapshot, Entries: entries,
	}
	if c.r.shared.Level() >= codec.SplitsLevel {
		record.Splits = c.r.Log().Splits(snapshot.Meta.Index)
	}
	return record
}

// isWhole reports whether the latest checkpoint's snapshot is all in memory.
func (c *checkpoints) isWhole() bool { return !c.forgotten && c.image.File == "" }

// rewrite stores the present snapshot again, with the log that follows it.
func (c *checkpoints) rewrite() {
	c.storeCheckpoint(c.snapshot(), c.r.Log().Entries(c.index, c.r.Log().Last()), 0)
}

// Checkpoint has a checkpoint stored, now or soon, without waking the shard. If
// the disk is full or the state machine is stuck none comes, and the caller may
// ask again or turn to CheckpointFromLog.
//
// The snapshot moves up to the applied index, once a state machine on disk has
// synced that far, or one in memory has been saved.
func (c *checkpoints) Checkpoint() {
	switch {
	case c.r.stopped || c.r.opening != nil || c.checkpointing != 0 || c.r.Replaying():
		return
	case c.r.queued < c.index || c.r.queued == c.index && c.isWhole():
		c.rewrite()
		return
	}
	index, m, kept := c.r.queued, c.r.machine, codec.Image{}
	if index == c.index {
		kept = c.image
	}
	c.checkpointing = index
	done := func(image codec.Image, ok bool) {
		c.r.worker.Post(func() { c.finishCheckpoint(index, image, ok, image.File == kept.File) })
	}
	m.enqueueFunc(func() {
		switch {
		case m.durable != nil:
			m.sync(index, func(ok bool) { done(codec.Image{}, ok) })
		case kept.Exists():
			done(kept, true)
		default:
			m.takeView(c.r.shared.Jobs, func(v *view) {
				image, err := c.r.shared.saveImage(c.r.id, v)
				done(image, err == nil)
			})
		}
	})
}

func (m *Machine) sync(index uint64, done func(ok bool)) {
	durable := m.durable
	m.beginUse()
	m.shared.Jobs.Push(func() {
		defer m.endUse()
		done(m.guard(func() error {
			return wrap("syncing the state machine", m.monitored(JobPool, methodSync, func() error { return durable.Sync(index) }))
		}))
	})
}

// finishCheckpoint stores a checkpoint whose image is ready. With reused, any
// file in the image is the one that the last checkpoint had.
func (c *checkpoints) finishCheckpoint(index uint64, image codec.Image, ok, reused bool) {
	current := c.checkpointing == index
	if current {
		c.checkpointing = 0
	}
	if !current || !ok || c.r.stopped {
		if !reused {
			c.r.shared.DiscardImage(image)
		}
		return
	}
	if image.File == "" || !reused {
		c.replaceImage(index, image)
	}
	c.rewrite()
	if image.Exists() {
		c.r.retention.preferSnapshot(image.FileBytes + int64(len(image.Inline)))
	}
	c.forgetLargeInline()
}

// CheckpointFromLog stores a checkpoint without the state machine's help, from the
// replica's records as read back from the log.
func (c *checkpoints) CheckpointFromLog(old *Stored) {
	n, snapshot := &c.r.node, old.Snapshot.Meta.Index
	if old.Replica != n.Status().Self.Replica || snapshot != c.index || snapshot+uint64(len(old.Entries)) < n.Log().Evicted() {
		return // the replica has moved on since they were read
	}
	inMemory := max(snapshot, n.Log().Evicted())
	trimmed := old.Entries[:inMemory-snapshot]
	if len(trimmed) > 0 && trimmed[len(trimmed)-1].Term != n.Log().MetaAt(inMemory).Term {
		return // they end in entries that have since been overwritten
	}
	c.storeCheckpoint(old.Snapshot, slices.Concat(trimmed, n.Log().Entries(inMemory, n.Log().Last())), 0)
}
