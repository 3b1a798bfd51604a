package replica

import (
	"bytes"
	"fmt"
	"io"
	"slices"

	"github.com/rafthost/raft-host/internal/base/kinds"
	"github.com/rafthost/raft-host/internal/base/packing"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/wal"
	"github.com/rafthost/raft-host/shard"
)

// A Packed is a replica that is not in memory as such. It takes a few hundred bytes that
// the garbage collector need not scan, and has one of two forms:
//
//   - A replica that went to sleep is a checkpoint at the end of its log, and then the rest
//     of its state. Unpacking gives the replica back as it was.
//   - One that has not run since the host started is its records, as the log has them.
//     Unpacking restarts it.
type Packed struct {
	data []byte
	// state is nil if the state machine is not open.
	state shard.StateMachine
	link  *kinds.Link
	// recordBytes is how much of data is records. With no more than those, it has not run.
	recordBytes uint32
	// current is set if the records are what a checkpoint would store now.
	current bool
}

// maxPackedResults is the largest table of results that is worth packing at each sleep.
const maxPackedResults = 4 << 10

// AddRecord adds an encoded record to a replica that has not run. A checkpoint replaces the others.
func (p *Packed) AddRecord(kind codec.RecordKind, record []byte) {
	if kind == codec.RecordCheckpoint {
		const usualUpdates = 128
		p.data, p.current = slices.Grow(p.data[:0], len(record)+usualUpdates), true
	}
	p.data = append(p.data, record...)
	p.recordBytes = uint32(len(p.data))
}

// HasRun reports whether the replica has been in memory since the host started.
func (p *Packed) HasRun() bool { return int(p.recordBytes) < len(p.data) }

// Records returns encoded records that begin with a checkpoint and give the replica's stored
// state. It returns nil if a checkpoint needs the state machine's help.
func (p *Packed) Records() []byte {
	if !p.current {
		return nil
	}
	return p.data[:p.recordBytes]
}

// Close closes the state machine. Nothing else of the host may be running.
func (p *Packed) Close(shared *Shared, id shard.ID) error {
	if _, ok := p.state.(io.Closer); !ok {
		return nil
	}
	m := newMachine(shared, nil, id, 0, codec.ShardSpec{})
	m.state = p.state
	return m.close()
}

// Settled reports whether the replica sleeps, and has nothing to do for its shard. Only a
// message or a call can make it so.
func (r *Replica) Settled() bool {
	return !r.stopped && r.opening == nil && r.node.Settled() && r.queued == r.Log().Last() && !r.checkpoints.restoring
}

// Shrink frees the buffers of a replica that sleeps.
func (r *Replica) Shrink() {
	r.node.Shrink()
	r.retention.index.extents.Shrink()
	r.writes.shrink()
	r.reads.unconfirmed.Shrink()
	r.reads.confirmed.Shrink()
	if r.machine != nil {
		r.machine.shrink()
	}
}

// An Unloading is how an attempt to pack a replica ended.
type Unloading uint8

// The outcomes.
const (
	// Unloaded means that the replica is packed, and has stopped without a trace.
	Unloaded Unloading = iota
	// NotYet means that something is in progress, which will end by itself.
	NotYet
	// TooLarge means that packing would save little.
	TooLarge
)

// Unload packs a settled replica. If its state machine may be closed, the first call only
// begins that. The scratch buffer is reused.
func (r *Replica) Unload(scratch *[]byte) (Packed, Unloading) {
	m := r.machine
	switch {
	case r.inProgress() || !m.idle():
		return Packed{}, NotYet
	case m.table.Bytes() > maxPackedResults:
		return Packed{}, TooLarge
	case m.closeWhileAsleep():
		return Packed{}, NotYet
	}
	k, last := &r.checkpoints, r.Log().Last()
	if k.index != last && k.image.File == "" {
		k.image, k.forgotten = codec.Image{}, true // The next checkpoint will have another.
	}
	record := k.record(codec.Snapshot{Spec: r.spec, Meta: r.Log().MetaAt(last), Image: k.image, Claim: k.claim}, nil)
	*scratch = codec.AppendRecord((*scratch)[:0], &record)
	p := Packed{state: m.state, link: m.link.Load(), recordBytes: uint32(len(*scratch))}
	// The record may gain the splits when the level rises.
	p.current = k.index == last && k.isWhole() && (record.Splits != nil || !r.Log().HasSplit(0, last))
	c := packing.Packer(*scratch)
	r.pack(c)
	*scratch = c.Packed()
	p.data = bytes.Clone(*scratch)
	r.retention.account(0, 0)
	r.stopped, r.unloaded = true, true
	return p, Unloaded
}

// WasUnloaded reports whether this value has stopped because the replica was packed.
func (r *Replica) WasUnloaded() bool { return r.unloaded }

// inProgress reports whether any part of the replica waits for something.
func (r *Replica) inProgress() bool {
	now, k := r.worker.Ticks(), &r.checkpoints
	if k.checkpointing != 0 || k.replaced != nil || r.retention.replaying || r.health.hang != nil ||
		r.writes.callers.Len()+r.reads.unconfirmed.Len()+r.reads.confirmed.Len() > 0 ||
		slices.ContainsFunc(r.health.notices, func(n notice) bool { return now < n.expires }) {
		return true
	}
	o := r.optional
	return o != nil && (o.reserving || o.splits.running > 0 || o.applied.asking ||
		len(o.admin.awaited)+len(o.sender.sendings)+len(o.applied.waiting) > 0 ||
		now < max(o.admin.transferAfter, o.sender.graceUntil) ||
		slices.ContainsFunc(o.checksums.latest, func(c checksum) bool { return !c.done }))
}

// pack codes what a checkpoint at the end of the log does not hold.
func (r *Replica) pack(c *packing.Coder) {
	r.node.Pack(c)
	k, m := &r.checkpoints, r.machine
	packing.Integers(c, &r.leadTerm, &r.seen.term, &k.index, &k.installed, &k.replayed, &m.marks.journal)
	packing.Integers(c, &m.marks.next)
	packing.Integers(c, &r.writes.versions.App)
	hasChecksums := r.optional != nil && len(r.optional.checksums.latest) > 0
	packing.Flags(c, &k.forgotten, &m.closed, &hasChecksums)
	if hasChecksums {
		all := &r.ensureOptional().checksums.latest
		packing.Length(c, all)
		for i := range *all {
			sum := &(*all)[i]
			packing.Integers(c, &sum.index)
			packing.Flags(c, &sum.done)
			packing.Bytes(c, &sum.sum)
		}
	}
	m.table.Pack(c)
}

// Load returns the replica, which takes over from p. If it has not run, its state machine
// is opened in the background.
func (p *Packed) Load(shared *Shared, w Worker, id shard.ID) *Replica {
	r, stored := p.unpack(shared, w, id)
	if !p.HasRun() {
		r.reopenLater(stored)
	}
	return r
}

// Copy returns a replica that shows the state of p, and must only be read.
func (p *Packed) Copy(shared *Shared, w Worker, id shard.ID) *Replica {
	r, _ := p.unpack(shared, inertWorker{w}, id)
	return r
}

// unpack also returns what the records say.
func (p *Packed) unpack(shared *Shared, w Worker, id shard.ID) (*Replica, *Stored) {
	s := new(Stored)
	err := codec.DecodeBatch(p.data[:p.recordBytes], func(record *codec.Record) error { return s.Fold(record, wal.Part{}) })
	if err != nil {
		r := fromStored(shared, w, id, new(Stored))
		r.fail(fmt.Errorf("reading its records: %w", err))
		return r, s
	}
	r := fromStored(shared, w, id, s)
	if !p.HasRun() {
		return r, s
	}
	m := r.machine
	r.pack(packing.Unpacker(p.data[p.recordBytes:]))
	r.queued, r.seen.leader = r.Log().Last(), r.Leader()
	m.setState(p.state)
	m.link.Store(p.link)
	m.moveTo(s.Snapshot.Meta)
	return r, s
}

// An inertWorker keeps a copy of a replica from acting on anything.
type inertWorker struct{ Worker }

func (inertWorker) Send(codec.Message)                     {}
func (inertWorker) Notify(Event)                           {}
func (inertWorker) ToggleSleep(shard.HostID, uint64, bool) {}
func (inertWorker) Random(int) int                         { return 0 }
