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
	r     *Replica
	index logIndex
	// retained and uncommitted are this replica's parts of the host's budgets.
	retained, uncommitted int64
	// replaying is set while entries are read back for the state machine, or wait for it.
	replaying bool
}

// Stored reports that a record is durable, which replaces the entries from first on.
// The part is zero if it has no entries.
func (k *retention) Stored(first uint64, part wal.Part) { k.index.add(first, part) }

// trim drops the entries that nobody needs, and from memory those that do not fit.
func (k *retention) trim() {
	n, floor := &k.r.node, k.r.node.MinMatch()
	if k.SpareBytes() > k.r.shared.Retained.Share() {
		k.FreeMemory()
	} else {
		n.Evict(min(k.evictable(), floor))
	}
	if !k.r.shared.KeepsLogOnDisk {
		floor = n.Log().Evicted()
	}
	k.compact(floor)
	var uncommitted int64
	if n.Leading() {
		uncommitted = n.Log().BytesAfter(k.r.queued)
	}
	k.account(n.Log().BytesAfter(0)+k.index.memoryBytes(), uncommitted)
}

func (k *retention) evictable() uint64 {
	if k.r.checkpoints.checkpointing != 0 {
		return min(k.r.queued, k.r.checkpoints.checkpointing)
	}
	return k.r.queued
}

// compact gives up the entries on disk through an index, but for those that the state
// machine has yet to be given.
func (k *retention) compact(index uint64) {
	n, x := &k.r.node, &k.index
	index = max(n.Log().Compacted(), min(index, k.r.reached()))
	x.dropThrough(index, n.Log().Durable())
	n.Compact(max(min(index, n.Log().Evicted()), x.before(0, n.Log().Evicted())))
}

// reached returns the last entry that the state machine has been given, or will get
// from the checkpoint's image.
func (r *Replica) reached() uint64 { return max(r.queued, r.checkpoints.index) }

// Replaying reports whether the state machine has yet to be given entries that a restart
// left on disk.
func (k *retention) Replaying() bool { return k.r.reached() < k.r.Log().Evicted() }

// SpareBytes returns the bytes of memory that are used only for slower members.
func (k *retention) SpareBytes() int64 {
	spare := k.r.Log().BytesAfter(0) - k.r.Log().BytesAfter(k.evictable())
	if k.r.Log().Compacted() < k.r.Log().Evicted() {
		spare += k.index.memoryBytes()
	}
	return spare
}

// FreeMemory drops the spare entries from memory. If there are none, or the index of those
// on disk has grown large, it gives up the older half of that.
func (k *retention) FreeMemory() {
	n, x := &k.r.node, &k.index
	if k.evictable() <= n.Log().Evicted() || x.memoryBytes() > k.r.shared.Retained.Share()/2 {
		k.compact(x.before(x.extents.Len()/2+1, n.Log().Evicted()))
	}
	n.Evict(k.evictable())
}

func (k *retention) account(retained, uncommitted int64) {
	accounts := k.r.worker.Accounts()
	accounts.Retained.Add(retained - k.retained)
	accounts.Uncommitted.Add(uncommitted - k.uncommitted)
	k.retained, k.uncommitted = retained, uncommitted
}

// OldestSegment first gives up the entries that lie before a segment of the log. It
// returns the oldest segment in which the replica still keeps any, or zero.
func (k *retention) OldestSegment(giveUpBefore uint64) uint64 {
	x := &k.index
	if n := x.inSegmentsBefore(giveUpBefore); n > 0 {
		k.compact(x.before(n, k.r.Log().Durable()))
	}
	if k.r.stopped || x.extents.Len() == 0 {
		return 0
	}
	return uint64(x.extents.Front().Segment)
}

// preferSnapshot gives up the log on disk once it is larger than a snapshot, unless a
// follower is being caught up from it, or will be when its snapshot has arrived.
func (k *retention) preferSnapshot(snapshotBytes int64) {
	if k.index.diskBytes > snapshotBytes && !k.r.node.CatchingUp() {
		k.compact(k.r.Log().Evicted())
	}
}

// readEntries reads entries back for a follower, as [raft.Env] asks.
func (k *retention) readEntries(to raft.Addr, after uint64) bool {
	plan := func() LogRead { return k.index.plan(after, k.r.Log().Evicted()) }
	return k.r.worker.ReadLog(plan, func(read LogRead, entries []raft.Entry, err error) {
		if err != nil {
			entries = nil
		}
		// A read also fails if a collection moves its entries, and is then made again.
		if err != nil && slices.Equal(plan().parts, read.parts) {
			k.r.shared.Logger.Warn("cannot read the log back for a follower, which will get a snapshot",
				"shard", k.r.id, "peer", k.r.shared.HostName(to.Host), "index", after+1, "error", err)
			k.compact(max(read.through, after+1))
		}
		k.r.node.EntriesRead(to, entries)
	})
}

// replay gives the state machine the next of the entries that a restart left on disk.
// It has one read at a time in memory.
func (k *retention) replay() {
	if k.replaying {
		return
	}
	plan := func() LogRead { return k.index.plan(k.r.queued, k.r.Log().Evicted()) }
	k.replaying = k.r.worker.ReadLog(plan, func(read LogRead, entries []raft.Entry, err error) {
		switch {
		case k.r.stopped || k.r.queued != read.after || k.r.queued < k.r.checkpoints.index: // a snapshot came first
		case err == nil:
			k.r.queueEntries(entries)
		case slices.Equal(plan().parts, read.parts):
			k.r.fail(fmt.Errorf("reading entry %d back from the log: %w", k.r.queued+1, err))
		} // Otherwise a collection has moved the entries.
		k.r.machine.enqueueFunc(func() { k.r.worker.Post(func() { k.replaying = false }) })
	})
}
