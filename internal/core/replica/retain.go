package replica

import (
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/wal"
)

// A replica keeps an applied entry until every member holds it. It keeps it in memory
// while its share of the budget allows, and then only on disk, until the host needs the
// segment back. A member that lacks an entry after that gets a snapshot.

// retention is a replica's account of the entries that it keeps.
type retention struct {
	index logIndex
	// retained and uncommitted are this replica's parts of the host's budgets.
	retained, uncommitted int64
	// replaying is set while entries are read back for the state machine, or wait for it.
	replaying bool
}

// Stored reports that a record is durable, which replaces the entries from first on.
// The part is zero if it has no entries.
func (r *Replica) Stored(first uint64, part wal.Part) { r.kept.index.add(first, part) }

// trim drops the entries that nobody needs, and from memory those that do not fit.
func (r *Replica) trim() {
	n, floor := r.node, r.node.MinMatch()
	if r.Spare() > r.shared.Retained.Share() {
		r.Shed()
	} else {
		n.Evict(min(r.trimmable(), floor))
	}
	if !r.shared.KeepsLogOnDisk {
		floor = n.Log().Evicted()
	}
	r.forget(floor)
	var uncommitted int64
	if n.Status().Leading {
		uncommitted = n.Log().BytesAfter(r.handed)
	}
	r.account(n.Log().BytesAfter(0)+r.kept.index.memoryBytes(), uncommitted)
}

func (r *Replica) trimmable() uint64 {
	if r.disk.checkpointing != 0 {
		return min(r.handed, r.disk.checkpointing)
	}
	return r.handed
}

// forget gives up the entries on disk through an index, but for those that the state
// machine has yet to be given.
func (r *Replica) forget(index uint64) {
	n, x := r.node, &r.kept.index
	index = max(n.Log().Compacted(), min(index, r.reached()))
	x.dropThrough(index, n.Log().Durable())
	n.Compact(max(min(index, n.Log().Evicted()), x.before(0, n.Log().Evicted())))
}

// reached returns the last entry that the state machine has been given, or will get
// from the checkpoint's image.
func (r *Replica) reached() uint64 { return max(r.handed, r.disk.index) }

// Replaying reports whether the state machine has yet to be given entries that a restart
// left on disk.
func (r *Replica) Replaying() bool { return r.reached() < r.Log().Evicted() }

// Spare returns the bytes of memory that are used only for slower members.
func (r *Replica) Spare() int64 {
	spare := r.Log().BytesAfter(0) - r.Log().BytesAfter(r.trimmable())
	if r.Log().Compacted() < r.Log().Evicted() {
		spare += r.kept.index.memoryBytes()
	}
	return spare
}

// Shed drops the spare entries from memory. If there are none, or the index of those
// on disk has grown large, it gives up the older half of that.
func (r *Replica) Shed() {
	n, x := r.node, &r.kept.index
	if r.trimmable() <= n.Log().Evicted() || x.memoryBytes() > r.shared.Retained.Share()/2 {
		r.forget(x.before(x.extents.Len()/2+1, n.Log().Evicted()))
	}
	n.Evict(r.trimmable())
}

func (r *Replica) account(retained, uncommitted int64) {
	k := &r.kept
	r.shared.Retained.Add(retained - k.retained)
	r.shared.Uncommitted.Add(uncommitted - k.uncommitted)
	k.retained, k.uncommitted = retained, uncommitted
}

// OldestSegment first gives up the entries that lie before a segment of the log. It
// returns the oldest segment in which the replica still keeps any, or zero.
func (r *Replica) OldestSegment(giveUpBefore uint64) uint64 {
	x := &r.kept.index
	if n := x.inSegmentsBefore(giveUpBefore); n > 0 {
		r.forget(x.before(n, r.Log().Durable()))
	}
	if r.stopped || x.extents.Len() == 0 {
		return 0
	}
	return uint64(x.extents.Front().Segment)
}

// preferSnapshot gives up the log on disk once it is larger than a snapshot, unless a
// follower is being caught up from it, or will be when its snapshot has arrived.
func (r *Replica) preferSnapshot(snapshotBytes int64) {
	if r.kept.index.diskBytes > snapshotBytes && !r.node.CatchingUp() {
		r.forget(r.Log().Evicted())
	}
}

// readEntries reads entries back for a follower, as [raft.Env] asks.
func (r *Replica) readEntries(to raft.Addr, after uint64) bool {
	plan := func() LogRead { return r.kept.index.plan(after, r.Log().Evicted()) }
	return r.worker.ReadLog(plan, func(read LogRead, entries []raft.Entry, err error) {
		if err != nil {
			// The follower will get a snapshot. Damage shows again at the next start.
			r.forget(max(read.through, after+1))
			entries = nil
		}
		r.node.EntriesRead(to, entries)
	})
}

// replay gives the state machine the next of the entries that a restart left on disk.
// It has one read at a time in memory.
func (r *Replica) replay() {
	if r.kept.replaying {
		return
	}
	plan := func() LogRead { return r.kept.index.plan(r.handed, r.Log().Evicted()) }
	r.kept.replaying = r.worker.ReadLog(plan, func(read LogRead, entries []raft.Entry, err error) {
		switch {
		case r.stopped || r.handed != read.after || r.handed < r.disk.index: // a snapshot came first
		case err == nil:
			r.hand(entries)
		case slices.Equal(plan().parts, read.parts):
			r.fail(fmt.Errorf("reading entry %d back from the log: %w", r.handed+1, err))
		} // Otherwise a collection has moved the entries.
		r.machine.enqueueFunc(func() { r.worker.Post(func() { r.kept.replaying = false }) })
	})
}
