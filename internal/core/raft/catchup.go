package raft

import "slices"

// A follower that lacks entries which the leader has evicted from memory is caught up
// from the leader's disk, for as long as the disk holds them. Only after that does it
// need a snapshot (§7). Evicted entries are committed, so they never change.

// diskAppends is how many appends from the disk may be unacknowledged at once.
const diskAppends = windowBytes / maxAppendBytes

// maxDiskAppendBytes is where entries from the disk are cut. An ordinary read fits, but
// one record may hold more than a frame can.
const maxDiskAppendBytes = 2 * maxAppendBytes

// fromDisk is the state of a follower that is being sent entries from the disk.
type fromDisk struct {
	reading bool
	// sent holds the last index of each append that is on its way.
	sent []uint64
	// unsent is the rest of a read that was too large for one append.
	unsent []Entry
}

// requestFromDisk asks for the next entries of a follower that is behind the log in memory.
func (n *Node) requestFromDisk(f *follower) {
	if f.disk == nil {
		f.disk = new(fromDisk)
	}
	d := f.disk
	d.sent = slices.DeleteFunc(d.sent, func(last uint64) bool { return last <= f.match || last >= f.next })
	for !d.reading && f.next <= n.log.evicted.Index && len(d.sent) < diskAppends && n.env.HasRoom(f.Host, maxDiskAppendBytes) {
		if len(d.unsent) == 0 || d.unsent[0].Index != f.next {
			d.unsent, d.reading = nil, n.env.ReadEntries(f.Addr, f.next-1)
			return
		}
		n.sendFromDisk(f, d.unsent)
	}
}

// sendFromDisk sends one append of entries that begin at f.next, and keeps the rest.
func (n *Node) sendFromDisk(f *follower, entries []Entry) {
	count := 1
	for bytes := entries[0].Size(); count < len(entries); count++ {
		if bytes += entries[count].Size(); bytes > maxDiskAppendBytes {
			break
		}
	}
	n.sendEntries(f, entries[:count])
	f.disk.sent, f.disk.unsent = append(f.disk.sent, f.next-1), nil
	if count < len(entries) {
		f.disk.unsent = entries[count:]
	}
}

// EntriesRead ends a read that Env.ReadEntries began. There are no entries if it failed.
func (n *Node) EntriesRead(to Addr, entries []Entry) {
	if n.lead == nil {
		return
	}
	f := n.lead.follower(to)
	if f == nil || f.disk == nil {
		return
	}
	f.disk.reading = false
	if len(entries) == 0 || f.mode != streaming || entries[0].Index != f.next || f.next <= n.log.compacted.Index {
		return // the follower, or the log, has moved on meanwhile
	}
	n.sendFromDisk(f, entries)
}

// CatchingUp reports whether this node leads a follower that answers, and that lacks
// entries which are no longer in memory.
func (n *Node) CatchingUp() bool {
	return n.lead != nil && slices.ContainsFunc(n.lead.followers, func(f follower) bool {
		return f.match < n.log.evicted.Index && n.answers(f.Addr)
	})
}

// paceTicks is the time over which what a lagging follower is sent is compared with
// what is written to its shard.
const paceTicks = 5 * ElectionTicks

// pace holds a follower's counts of bytes as of the start of that time.
type pace struct {
	ticks         int
	sent, written int64
}

// tickPace finds out whether a follower that is catching up will ever get there.
func (n *Node) tickPace(f *follower) {
	if f.mode != copying && f.match >= n.log.evicted.Index {
		f.pace, f.outpaced = nil, false
		return
	}
	now := pace{sent: f.sent, written: n.log.offset(n.log.Last())}
	if f.pace == nil {
		f.pace = &now
	}
	if f.pace.ticks++; f.pace.ticks < paceTicks {
		return
	}
	// A follower that is sent nothing is waiting for its turn, or is restoring.
	if sent := now.sent - f.pace.sent; sent > 0 {
		f.outpaced = sent < now.written-f.pace.written
	}
	*f.pace = now
}

// SnapshotProgress reports that more bytes of a snapshot have gone to a follower.
func (n *Node) SnapshotProgress(to Addr, bytes int64) {
	if n.lead == nil {
		return
	}
	if f := n.lead.follower(to); f != nil {
		f.sent += bytes
	}
}

// Outpaced returns a follower that is catching up more slowly than its shard is written
// to, or the zero Addr.
func (n *Node) Outpaced() Addr {
	if n.lead != nil {
		if i := slices.IndexFunc(n.lead.followers, func(f follower) bool { return f.outpaced }); i >= 0 {
			return n.lead.followers[i].Addr
		}
	}
	return Addr{}
}
