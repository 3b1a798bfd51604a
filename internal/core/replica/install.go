package replica

import (
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/telemetry"
)

// Reserving reports whether a snapshot waits for its keys to be set aside.
func (r *Replica) Reserving() bool { return r.optional != nil && r.optional.reserving }

// offer installs a snapshot, once any keys that it claims are this replica's. To
// the leader, one that is turned down is lost, and it sends another.
func (c *checkpoints) offer(m *codec.Message) {
	switch {
	// A replica that has not been reopened since the start has yet to reserve its own keys.
	case c.r.HasPendingSplit() || c.r.Reserving() || len(m.Snapshot.Claim) > 0 && c.r.shared.Unopened.Load() > 0:
		c.r.shared.DiscardImage(m.Snapshot.Image)
		return
	case len(m.Snapshot.Claim) == 0:
		c.install(m)
		return
	}
	c.r.createMachine(m.Snapshot.Spec)
	c.r.ensureOptional().reserving = true
	kept, machine := *m, c.r.machine
	machine.enqueueFunc(func() {
		var granted bool
		machine.guard(func() error {
			err := machine.open()
			granted = err == nil && machine.reserve(kept.Snapshot.Claim)
			return err
		})
		c.r.worker.Post(func() {
			if c.r.optional.reserving = false; granted && !c.r.stopped && !c.r.HasPendingSplit() {
				c.install(&kept)
			} else {
				c.r.shared.DiscardImage(kept.Snapshot.Image)
			}
		})
	})
}

// install takes a snapshot from the leader. The log record that names its image
// is the one atomic step: before it the replica is wholly old, and after it a
// restart loads the image again unless the state machine has kept it.
func (c *checkpoints) install(m *codec.Message) {
	c.r.shared.Recorder.SnapshotsReceived.Add(m.Snapshot.Image.FileBytes + int64(len(m.Snapshot.Image.Inline)))
	before := c.r.Log().Evicted()
	c.r.node.Step(&m.Message)
	if c.r.Log().Evicted() == before {
		c.r.shared.DiscardImage(m.Snapshot.Image)
		return
	}
	c.r.createMachine(m.Snapshot.Spec)
	if t := telemetry.SnapshotTrace(m); t != nil {
		c.r.ensureOptional().imageTrace = t
	}
	c.restoring, c.installed, c.checkpointing = true, m.Snapshot.Meta.Index, 0
	c.replaceImage(m.Snapshot.Meta.Index, m.Snapshot.Image)
	c.claim = m.Snapshot.Claim
}

// restore has the machine load the image that the log now begins with.
func (c *checkpoints) restore() {
	snapshot, m, installed := c.snapshot(), c.r.machine, c.restoring
	c.r.queued, c.restoring = snapshot.Meta.Index, true
	c.forgetLargeInline()
	var trace *codec.Trace
	if c.r.optional != nil {
		trace, c.r.optional.imageTrace = c.r.optional.imageTrace, nil
	}
	load := func() {
		defer c.r.shared.Recorder.SnapshotStep("snapshot.restore", c.r.id, trace)(nil)
		if m.guard(func() error { return wrap("restoring a snapshot", m.load(snapshot)) }) {
			onDisk := m.durable != nil
			c.r.worker.Post(func() { c.restored(snapshot.Meta.Index, installed, onDisk) })
		}
	}
	if snapshot.Image.File != "" {
		m.enqueuePause(m.asJob(load))
	} else {
		m.enqueueFunc(load)
	}
}

func (c *checkpoints) restored(index uint64, installed, onDisk bool) {
	if c.r.stopped || index < c.installed {
		return
	}
	c.restoring = false
	c.r.node.Restored()
	if installed {
		c.r.notify(Event{Kind: SnapshotInstalled, Commit: index})
	}
	if onDisk && c.image.File != "" {
		c.Checkpoint() // the file is a second copy of the data
	}
}
